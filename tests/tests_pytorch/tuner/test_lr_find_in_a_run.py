# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import functools
import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities._state.rng import _generator_state, _plain_state
from tests_pytorch.helpers.searching import at_hook
from tests_pytorch.helpers.traced import TracedModel, fit_on_ranks, quiet_trainer
from tests_pytorch.helpers.untraced import Busy, plain, prepare, record_of


def finder_at(hook, when=lambda trainer: True, **options):
    return at_hook(LearningRateFinder, "lr_find", hook, when)(**{"num_training_steps": 30, **options})


BRIEF = {"num_training_steps": 5, "update_attr": False, "early_stop_threshold": None}


class Rated(TracedModel):
    lr = 0.5

    def __init__(self, scheduler=None):
        super().__init__(48, 8)
        self.scheduler, self.rates = scheduler, []

    def loss(self, batch):
        return super().loss(torch.full((1,), 50))

    def on_before_optimizer_step(self, optimizer):
        if not self.trainer.tuning:
            self.rates.append(float(optimizer.param_groups[0]["lr"]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        if self.scheduler is None:
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": self.scheduler(optimizer, self.lr), "interval": "step"},
        }


@pytest.mark.parametrize("setup", [{"accumulate_grad_batches": 3}, {"model_options": {"manual": True, "lazy": True}}])
@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
def test_run_equals_one_without_a_search(hook, setup):
    finder = finder_at(hook, **BRIEF)
    assert record_of(finder, **setup) == record_of(**setup)
    assert len(set(finder.optimal_lr.results["lr"])) == 5


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_every_rate_is_tried(epoch, accumulate):
    finder = finder_at("on_train_epoch_start", lambda trainer: trainer.current_epoch == epoch)
    quiet_trainer(max_epochs=2, accumulate_grad_batches=accumulate, callbacks=finder).fit(Rated())
    rates = finder.optimal_lr.results["lr"]
    assert (len(rates), rates[0], rates[-1]) == (30, 1e-8, pytest.approx(1))


@pytest.mark.parametrize("shift", [0, -50])
def test_only_a_diverging_loss_stops_it(shift):
    class Shifted(Rated):
        def loss(self, batch):
            return super().loss(batch) + shift

    def tried(max_lr):
        return len(Tuner(quiet_trainer(min_epochs=9)).lr_find(Shifted(), max_lr=max_lr, num_training=60).results["lr"])

    assert tried(0.1) == 60
    assert 30 < tried(1e5) < 60


SCHEDULERS = {
    "lambda": lambda optimizer, _: schedulers.LambdaLR(optimizer, lambda step: 0.9**step),
    "warm-up": lambda optimizer, _: schedulers.LambdaLR(optimizer, lambda step: min(step / 8, 1)),
    "cosine": lambda optimizer, _: schedulers.CosineAnnealingLR(optimizer, 20),
    "one cycle": lambda optimizer, lr: schedulers.OneCycleLR(optimizer, lr, total_steps=40),
    "sequence": lambda o, _: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.ExponentialLR(o, 0.9)], [9]
    ),
}


@functools.cache
def shape_of(name):
    """The schedule for a rate of 1."""
    model = Rated(SCHEDULERS[name])
    quiet_trainer(max_epochs=2).fit(model)
    return [rate / model.lr for rate in model.rates]


@pytest.mark.parametrize("name", list(SCHEDULERS))
def test_found_rate_is_the_schedules_base(name):
    model, finder = Rated(SCHEDULERS[name]), finder_at("on_fit_start")
    quiet_trainer(max_epochs=2, callbacks=finder).fit(model)
    assert model.lr == finder.optimal_lr.suggestion() != 0.5
    assert model.rates == pytest.approx([model.lr * share for share in shape_of(name)], rel=1e-9, abs=0)


@pytest.mark.parametrize(("name", "is_rising"), [("lambda", False), ("cosine", False), ("warm-up", True)])
def test_in_mid_run_the_schedule_goes_on_from_the_found_rate(name, is_rising):
    model = Rated(SCHEDULERS[name])
    quiet_trainer(max_epochs=2, callbacks=finder_at("on_train_batch_end", lambda t: t.global_step == 3)).fit(model)
    shape = shape_of(name)[3:]
    expected = [model.lr * share / (1 if is_rising else shape[0]) for share in shape]
    assert model.rates[3:] == pytest.approx(expected, rel=1e-9, abs=0)


def test_resume(tmp_path):
    quiet_trainer(max_epochs=1, enable_checkpointing=True, callbacks=ModelCheckpoint(tmp_path, "end")).fit(Busy())
    path = tmp_path / "end.ckpt"
    assert record_of(finder_at("on_fit_start"), ckpt_path=path) == record_of(ckpt_path=path)


def test_exception_keeps_the_callbacks():
    def tune(trainer, model):
        callbacks = list(trainer.callbacks)
        model.on_train_batch_end = lambda *_: 1 / (trainer.global_step - 3)
        with pytest.raises(ZeroDivisionError):
            Tuner(trainer).lr_find(model, early_stop_threshold=None)
        del model.on_train_batch_end
        assert trainer.callbacks == callbacks

    assert record_of(before_fit=tune) == record_of()


def test_plot():
    pytest.importorskip("matplotlib").use("agg")
    finder = Tuner(quiet_trainer()).lr_find(Rated(), num_training=30)
    (axes,) = finder.plot(suggest=True).axes
    curve, mark = axes.lines
    assert (list(curve.get_xdata()), list(mark.get_xdata())) == (finder.results["lr"], [finder.suggestion()])
    assert axes.get_xscale() == "log"


class Sharded(Busy):
    def configure_optimizers(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.SGD, lr=self.lr, momentum=0.9)


def test_ddp_leaves_no_trace(tmp_path):
    def run(finder):
        model, flags = prepare(finder, {}, accumulate_grad_batches=2)
        return fit_on_ranks(model, tmp_path, names=["record"], **flags)

    assert run(finder_at("on_train_batch_end", **BRIEF)) == run(None)


def test_sharded_optimizer_is_put_back(tmp_path):
    def run(*callbacks):
        torch.manual_seed(0)
        seed = LambdaCallback(on_fit_start=lambda *_: prepare(None, {}))
        return fit_on_ranks(Sharded(), tmp_path, names=[], callbacks=[seed, *callbacks], max_epochs=1)

    finder = finder_at("on_train_epoch_start", **BRIEF)
    assert run(finder) == run()


def test_strategy_that_needs_a_checkpoint(tmp_path):
    with mock.patch("lightning.pytorch.tuner._lr.sweep._needs_checkpoint", return_value=True):
        assert record_of(finder_at("on_train_epoch_end", **BRIEF)) == record_of()
    assert list(tmp_path.iterdir()) == []


def unchanged_by_a_search(model, read):
    class Finder(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_batch_end(self, trainer, model, *_):
            seen.append(plain(read()))
            self.lr_find(trainer, model)
            seen.append(plain(read()))

    seen, finder = [], Finder(**BRIEF)
    trainer = quiet_trainer(max_steps=1, callbacks=finder)
    trainer.fit(model)
    assert len(finder.optimal_lr.results["lr"]) == 5
    return seen[0] == seen[1]


class Tally:
    count = 0


@pytest.mark.parametrize("in_place", [False, True])
def test_state_behind_the_checkpoint_hooks_is_put_back(in_place):
    class Averaged(Rated):
        def __init__(self):
            super().__init__()
            self.average, self.tally = {"weight": torch.zeros(2000)}, Tally()

        def on_train_batch_end(self, *_):
            old, self.tally.count = self.average["weight"], self.tally.count + 1
            self.average["weight"] = old.add_(1) if in_place else old + 1

        def on_save_checkpoint(self, checkpoint):
            checkpoint["own"] = (self.average, self.tally, checkpoint["state_dict"].pop("layer.bias").shape)

        def on_load_checkpoint(self, checkpoint):
            self.average, self.tally, _ = checkpoint["own"]

    model = Averaged()
    assert unchanged_by_a_search(model, lambda: (model.average, model.tally.count, model.state_dict()))


def test_state_behind_state_dict_is_put_back():
    class Tallying:
        def state_dict(self, *args, **kwargs):
            return {**super().state_dict(*args, **kwargs), "count": self.tally.count}

        def load_state_dict(self, state, **kwargs):
            self.tally.count = state.pop("count")
            return super().load_state_dict(state, **kwargs)

    class Optimizer(Tallying, torch.optim.Adam):
        tally = Tally()

        def step(self, closure):
            self.tally.count += 1
            Model.tally.count += 1
            return super().step(closure)

    class Model(Tallying, Rated):
        tally = Tally()

        def configure_optimizers(self):
            return Optimizer(self.parameters())

    model = Model()
    assert unchanged_by_a_search(model, lambda: (model.state_dict(), model.trainer.optimizers[0].state_dict()))


def test_generators_of_transforms_are_put_back():
    class Jitter:
        def __init__(self, generator):
            self.generator = generator

        def __call__(self, sample):
            return sample + self.generator.random()

    class Data(torch.utils.data.Dataset):
        pipeline = None

        def __len__(self):
            return 48

        def __getitem__(self, index):
            return sum(transform(index) for transform in self.pipeline.transforms)

    def collate(samples, generator):
        return torch.tensor(samples) + torch.rand(1, generator=generator)

    data, generators = Data(), (random.Random(0), np.random.default_rng(0), torch.Generator())
    data.pipeline = SimpleNamespace(transforms=[Jitter(generator) for generator in generators[:2]])
    model = Rated()
    model.loader = lambda _: DataLoader(data, 8, collate_fn=functools.partial(collate, generator=generators[2]))
    assert unchanged_by_a_search(model, lambda: [_plain_state(_generator_state(g)) for g in generators])


@pytest.mark.parametrize(
    ("rate", "warns"), [(lambda m: 0.001, True), (lambda m: m.lr, False), (lambda m: m.lr / 3, False)]
)
def test_optimizer_that_ignores_the_attribute(rate, warns, recwarn):
    class Model(BoringModel):
        lr = 0.001

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=rate(self))

    torch.manual_seed(0)
    assert Tuner(quiet_trainer(max_epochs=1)).lr_find(Model()).suggestion()
    assert any("`configure_optimizers` does not use it" in str(w.message) for w in recwarn) == warns
