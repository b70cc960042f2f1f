# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import math
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import BatchSizeFinder, LambdaCallback
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.activations import REPORT, Spread, images
from tests_pytorch.helpers.searching import Limited, finder_at
from tests_pytorch.helpers.steps import Stepping
from tests_pytorch.helpers.traced import Stream, quiet_trainer, warnings_with

pytestmark = pytest.mark.device


def search(model, flags=None, **options):
    return Tuner(quiet_trainer(**{"max_epochs": 1, **(flags or {})})).scale_batch_size(model, **options)


class EachEpoch(BatchSizeFinder):
    def on_fit_start(self, *_):
        self.found = []

    def on_train_epoch_start(self, trainer, model):
        self.scale_batch_size(trainer, model)
        self.found.append((trainer.global_step, self.optimal_batch_size))


def test_search_at_each_epoch_runs_real_batches():
    finder = EachEpoch(max_trials=4)
    quiet_trainer(max_epochs=2, limit_train_batches=5, limit_val_batches=0, callbacks=finder).fit(Limited(8, 64))
    assert finder.found == [(0, 8), (5, 8)]


def test_search_at_each_epoch_empties_none():
    trainer = quiet_trainer(max_epochs=3, callbacks=EachEpoch(max_trials=4))
    trainer.fit(Limited(8, 48))
    assert trainer.global_step == 18


def test_after_a_finished_fit():
    model, trainer = Limited(16, 100), quiet_trainer(max_epochs=1)
    trainer.fit(model)
    optimizer = trainer.optimizers[0]
    assert Tuner(trainer).scale_batch_size(model) == 16
    assert (trainer.global_step, trainer.current_epoch, trainer.optimizers) == (50, 1, [optimizer])


EXACT = {"mode": "binsearch", "margin": 0}


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ({"fits": 40, "batch_size": 256}, EXACT, 40),
        ({"fits": 20}, {"init_val": 64}, 16),
        ({"fits": 70, "samples": 100}, {}, 64),
        ({"fits": 70, "samples": 100}, EXACT, 70),
        ({"fits": 70, "samples": 100}, {"mode": "binsearch"}, 66),
        ({"fits": 500, "samples": 100}, {}, 100),
        ({"fits": 500, "samples": 100}, {"init_val": 400}, 100),
        ({"fits": 500}, {"max_val": 12}, 12),
        ({"fits": 500}, {"max_val": 12, "init_val": 64}, 12),
        ({"fits": 64, "val_fits": 8}, {}, 8),
        ({"fits": 1}, {"init_val": 900, "max_trials": 1}, 1),
        ({"fits": 500, "loader": lambda m: DataLoader(Stream(50), m.batch_size)}, {}, 50),
        ({"fits": 500, "loader": lambda m: DataLoader(Stream(50), m.batch_size, drop_last=True)}, EXACT, 50),
        ({"fits": 500, "loader": lambda m: DataLoader(range(99), m.batch_size, sampler=range(30))}, {}, 30),
    ],
)
def test_answer(model, options, expected):
    model = Limited(**model)
    assert search(model, **options) == model.batch_size == expected
    assert model.trainer.train_dataloader.batch_size == expected
    assert max(size for _, size in model.tried if size <= model.fits) >= expected


@pytest.mark.parametrize(
    "flags",
    [
        {"val_check_interval": 100},
        {"max_steps": 1},
        {"max_epochs": 0},
        {"limit_train_batches": 1, "limit_val_batches": 1},
        {"check_val_every_n_epoch": 5},
        {"accumulate_grad_batches": 3},
        {"limit_val_batches": 0},
    ],
)
def test_trial_takes_its_steps_whatever_the_flags(flags):
    model = Limited(200, 256)
    assert search(model, flags, init_val=200, max_trials=1, steps_per_trial=4) == 200
    validation = [] if flags.get("limit_val_batches") == 0 else [("val", 200)] * 4
    assert model.tried == [("train", 200)] * 4 * flags.get("accumulate_grad_batches", 1) + validation


def test_trial_sees_the_real_epoch_and_step():
    seen = []

    class Watching(Limited):
        def on_train_batch_start(self, batch, batch_idx):
            if self.trainer.tuning:
                seen.append((self.current_epoch, self.global_step, batch_idx))

    finder = finder_at("on_train_batch_end", lambda trainer: trainer.global_step == 7, max_trials=1)
    quiet_trainer(max_epochs=2, callbacks=finder).fit(Watching(8, 10))
    assert seen == [(1, 7, 0), (1, 8, 1), (1, 9, 2)]


def test_manual_optimization_that_never_steps():
    class Idle(Limited):
        automatic_optimization = False

    assert search(Idle(4, 10), steps_per_trial=1) == 4


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_other_methods(method):
    model = Limited(20)
    assert search(model, method=method, **EXACT) == 20
    assert [size for _, size in model.tried].count(16) == 3


@pytest.mark.parametrize("method", ["test", "predict"])
@pytest.mark.parametrize(
    ("hook", "sizes"), [("start", [20, 20, 8]), ("epoch_start", [20, 20, 8]), ("batch_end", [2] * 24)]
)
def test_inside_an_evaluation_each_sample_counts_once(method, hook, sizes):
    model = Limited(20, 48)
    with warnings_with("applies from the next run on") as said:
        getattr(quiet_trainer(callbacks=finder_at(f"on_{method}_{hook}", **EXACT)), method)(model)
    assert (model.sizes(), model.order(), model.batch_size) == (sizes, list(range(48)), 20)
    assert len(said) == (hook == "batch_end")


def test_evaluation_data_from_the_models_setup():
    class Late(Limited):
        def setup(self, stage):
            self.parts = [range(100)] * self.loaders

        def test_dataloader(self):
            return [DataLoader(part, self.batch_size) for part in self.parts]

    model = Late(20)
    model.loaders = 1
    assert search(model, method="test") == 16
    with pytest.raises(MisconfigurationException, match="ran no batch"):
        search(model, {"limit_test_batches": 0}, method="test")
    model.loaders, model.test_step = 2, lambda batch, batch_idx, dataloader_idx=0: None
    with pytest.raises(MisconfigurationException, match="multiple test dataloaders"):
        search(model, method="test")


def test_search_in_mid_epoch_applies_to_the_next_batch():
    model = Limited(16, 64, batch_size=8)
    quiet_trainer(max_epochs=1, callbacks=finder_at("on_train_batch_end", lambda t: t.global_step == 2)).fit(model)
    assert (model.sizes(), model.order()) == ([8, 8, 16, 16, 16], list(range(64)))


def test_tuner_from_a_hook():
    model, found = Limited(16, 64), []
    callback = LambdaCallback(on_train_epoch_end=lambda t, m: found.append(Tuner(t).scale_batch_size(m)))
    quiet_trainer(max_epochs=2, callbacks=callback).fit(model)
    assert (found, model.sizes(1)) == ([16, 16], [16] * 4)


@pytest.mark.parametrize("mode", ["power", "binsearch", "estimate", "throughput"])
def test_nothing_fits(mode):
    model = Limited(0, batch_size=7)
    with pytest.warns(UserWarning, match="No batch size fits in memory.*weights 0.0 MiB.*try"):
        assert search(model, mode=mode) is None
    assert model.batch_size == 7


def test_datamodule_that_saves_its_batch_size():
    class Data(LightningDataModule):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(range(100), self.batch_size)

        def state_dict(self):
            return {"batch_size": self.batch_size}

        def load_state_dict(self, state):
            self.batch_size = state["batch_size"]

    data = Data()
    assert search(Limited(16), {"limit_val_batches": 0}, datamodule=data) == data.batch_size == 16


@pytest.mark.parametrize(("size", "warns"), [(lambda m: 1, True), (lambda m: m.batch_size * 2, False)])
def test_loader_that_ignores_the_attribute(size, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        search(Limited(64, loader=lambda m: DataLoader(range(100), size(m))), max_trials=3)
    assert sum("seems to ignore `batch_size`: its batch size was 1" in str(w.message) for w in caught) == warns


class Skipping(Limited):
    def on_train_batch_start(self, *_):
        return -1


@pytest.mark.parametrize(
    "model",
    [
        Skipping(8),
        Limited(8, loader=lambda m: DataLoader([], m.batch_size)),
        Limited(8, loader=lambda m: DataLoader(Stream(0), m.batch_size)),
    ],
)
def test_trial_without_a_batch_is_an_error(model):
    with pytest.raises(MisconfigurationException, match="ran no batch"):
        search(model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, value) for name in ("init_val", "steps_per_trial", "max_val") for value in (0, -1, 2.5, None)],
        *[("max_trials", value) for value in (-1, 1.5, None)],
        *[("margin", value) for value in (-0.1, 1, None, math.nan)],
        *[("mode", value) for value in ("fastest", None)],
        ("batch_arg_name", None),
        ("worst_case", 3),
    ],
)
def test_bad_argument(name, value):
    model = Limited(8)
    with pytest.raises(ValueError, match=f"`{name}`"):
        search(model, **{name: value})
    assert model.tried == []


def test_no_trials():
    assert search(Limited(1), max_trials=0, init_val=5, mode="binsearch") == 5


class Failing(Limited):
    def check(self, stage, batch, fits):
        if len(batch) > fits:
            raise self.error


@pytest.mark.parametrize("init_val", [2, 64])
def test_ambiguous_error_counts_where_a_smaller_size_passed(init_val):
    model = Failing(8)
    model.error = RuntimeError("could not create a primitive")
    assert search(model, init_val=init_val) == 8
    model.fits = 0
    with pytest.raises(RuntimeError) as caught:
        search(model, init_val=init_val)
    assert caught.value is model.error


def test_is_oom_error_can_be_patched():
    model = Failing(8)
    model.error = KeyError("full")
    with mock.patch("lightning.pytorch.tuner.batch_size_scaling.is_oom_error", return_value=True):
        assert search(model) == 8


@pytest.mark.parametrize(("samples", "drop_last", "expected"), [(65, False, 15), (65, True, 16), (66, False, 16)])
def test_size_leaves_batch_norm_no_last_batch_of_one(samples, drop_last, expected):
    class Normalised(Stepping):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(torch.rand(samples, 4), self.batch_size, drop_last=drop_last)

    model = Normalised(lambda model, batch: model.norm(model.net(batch)).square().mean()).train()
    trainer = quiet_trainer(max_epochs=1, limit_val_batches=0)
    assert Tuner(trainer).scale_batch_size(model, max_val=16) == expected
    trainer.fit(model)


def test_warning_says_what_took_the_memory():
    model = Spread(20)
    model.batch_size = 2
    model.loss = lambda batch, loss=model.loss: loss(batch[0])
    model.train_dataloader = lambda: DataLoader(images(4).dataset, model.batch_size)
    with pytest.warns(UserWarning, match=f"No batch size fits.*{REPORT}.*micro_batch_size='auto'"):
        Tuner(quiet_trainer(limit_val_batches=0)).scale_batch_size(model)
