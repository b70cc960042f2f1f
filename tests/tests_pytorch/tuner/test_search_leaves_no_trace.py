# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import functools
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning.pytorch.callbacks import BatchSizeFinder, LambdaCallback, ModelCheckpoint, Timer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.profilers import SimpleProfiler
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.resizing import StatefulStream
from tests_pytorch.helpers.searching import Limited, finder_at
from tests_pytorch.helpers.traced import quiet_trainer
from tests_pytorch.helpers.untraced import Busy, plain, record_of

pytestmark = pytest.mark.long

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

HOOKS = {
    "on_fit_start": lambda t: True,
    "on_train_start": lambda t: True,
    "on_train_epoch_start": lambda t: t.current_epoch == 1,
    "on_train_batch_start": lambda t: t.fit_loop.batch_idx == 1,
    "on_train_batch_end": lambda t: t.fit_loop.batch_idx == 4,
    "on_train_epoch_end": lambda t: True,
    "on_validation_start": lambda t: True,
    "on_validation_epoch_start": lambda t: True,
    "on_validation_batch_start": lambda t: True,
    "on_validation_batch_end": lambda t: True,
    "on_validation_epoch_end": lambda t: True,
    "on_validation_end": lambda t: True,
}
SETUPS = {
    "plain": lambda: {},
    "accumulating": lambda: {"accumulate_grad_batches": 3},
    "manual": lambda: {"model_options": {"manual": True}},
    "workers": lambda: {"model_options": {"loader": "workers"}},
    "cached": lambda: {"model_options": {"loader": "cached"}},
    "stateful": lambda: {"model_options": {"loader": "stateful"}},
    "bf16": lambda: {"precision": "bf16-mixed"},
    "scaler": lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=2))},
    "compiled": lambda: {"model_options": {"compiled": True}},
    "lazy": lambda: {"model_options": {"lazy": True}},
}
if not hasattr(torch.amp, "GradScaler"):  # before torch 2.3 there is none for the CPU
    del SETUPS["scaler"]
MAIN_HOOKS = ("on_fit_start", "on_train_batch_start", "on_validation_batch_end")


@functools.cache
def control(setup):
    return record_of(**SETUPS[setup]())


@pytest.mark.parametrize(
    ("setup", "hook"),
    [(setup, hook) for setup in SETUPS for hook in (HOOKS if setup in ("accumulating", "manual") else MAIN_HOOKS)],
)
def test_run_equals_one_without_a_search(setup, hook):
    finder = finder_at(hook, HOOKS[hook])
    assert record_of(finder, **SETUPS[setup]()) == control(setup)
    assert [trial.outcome for trial in finder.report.trials] == ["passed", "passed", "out of memory"]


@pytest.mark.parametrize("setup", ["plain", "workers"])
@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_epoch_start"])
def test_run_equals_one_that_starts_with_the_size_found(setup, hook):
    start_small = {"before_fit": lambda _, model: setattr(model, "batch_size", 3)}
    record = record_of(finder_at(hook), **start_small, **SETUPS[setup]())
    assert bool(record[-2].pop("batch_size_finder", None)) == (hook != "on_fit_start")
    assert record == control(setup)


@pytest.mark.parametrize("method", ["fit", "validate"])
def test_tuner_before_fit(method):
    def tune(trainer, model):
        assert Tuner(trainer).scale_batch_size(model, method=method, max_val=4) == 4

    assert record_of(before_fit=tune) == control("plain")


def test_resume_with_a_finder(tmp_path):
    trainer = quiet_trainer(max_epochs=1, enable_checkpointing=True, callbacks=ModelCheckpoint(tmp_path, "end"))
    trainer.fit(Busy())
    path = tmp_path / "end.ckpt"
    record = record_of(finder_at("on_fit_start"), ckpt_path=path)
    assert record == record_of(ckpt_path=path)
    assert record[-2]["optimizer_states"][0]["state"][0]["step"] == record[-2]["global_step"] == 12


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["on_before_optimizer_step", "on_validation_batch_end"])
def test_exception_reaches_the_user_with_everything_put_back(error, place, tmp_path):
    def tune(trainer, model):
        def fail(*_):
            raise error

        callbacks, handler = list(trainer.callbacks), signal.getsignal(signal.SIGINT)
        setattr(model, place, fail)
        with pytest.raises(error):
            Tuner(trainer).scale_batch_size(model)
        delattr(model, place)
        assert (trainer.callbacks, model.batch_size, trainer.tuning) == (callbacks, 4, False)
        assert signal.getsignal(signal.SIGINT) == handler
        assert Tuner(trainer).scale_batch_size(model) == 4

    assert record_of(before_fit=tune) == control("plain")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("hook", ["on_before_backward", "on_before_zero_grad", "on_before_optimizer_step"])
def test_refused_inside_a_step(hook):
    with pytest.raises(MisconfigurationException, match=f"from `{hook}`.*`on_train_batch_start/end`"):
        quiet_trainer(max_epochs=1, callbacks=finder_at(hook)).fit(Limited(8))


def test_refused_inside_a_trial():
    model = Limited(8)
    model.on_train_start = lambda: Tuner(model.trainer).scale_batch_size(model)
    with pytest.raises(MisconfigurationException, match="inside a trial.*`trainer.tuning`"):
        quiet_trainer(max_epochs=1).fit(model)


def test_size_in_use_reloads_nothing_and_only_the_model_sees_trials():
    built, flags, profiler = [], [], SimpleProfiler()

    def loader(model):
        built.append(model.trainer.tuning)
        return DataLoader(range(32), model.batch_size)

    watcher = LambdaCallback(on_train_batch_start=lambda trainer, *_: flags.append(trainer.tuning))
    callbacks = [finder_at("on_train_batch_end"), watcher]
    quiet_trainer(max_epochs=1, callbacks=callbacks, profiler=profiler).fit(Limited(8, 32, 8, loader=loader))
    assert built == [False, True, True, True, True]
    assert flags == [False] * 4
    assert len(profiler.recorded_durations["run_training_batch"]) == 4


def test_stream_shared_with_the_run_keeps_its_position():
    stream = StatefulStream(32)
    model = Limited(8, 32, 8, loader=lambda m: StatefulDataLoader(stream, m.batch_size))
    positions = []
    note = LambdaCallback(on_train_batch_end=lambda *_: positions.append(stream.position))
    quiet_trainer(max_epochs=1, callbacks=[finder_at("on_train_batch_end"), note]).fit(model)
    assert (model.order(), positions) == (list(range(32)), [16, 24, 32, 32])


def test_any_hparams():
    model = Limited(8)
    model.hparams.update(path=Path("data"), scale=np.float64(2), function=lambda: None)
    assert Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(model) == 8


def test_odd_tensors_are_put_back_in_place():
    class Odd(Limited):
        def __init__(self):
            super().__init__(8)
            self.table = torch.nn.Embedding(1000, 4, sparse=True)
            self.register_buffer("image", torch.rand(4, 3, 16, 16).to(memory_format=torch.channels_last))
            self.register_buffer("strided", torch.rand(4000, dtype=torch.float64)[::2])
            self.register_buffer("expanded", torch.arange(3.0).expand(2000, 3))
            self.register_buffer("replaced", torch.rand(3000).bfloat16())

        def loss(self, batch):
            self.image += 1
            self.strided += 1
            self.replaced = self.replaced[1:] + 1
            return super().loss(batch) + self.table(batch).sum()

    def state(model):
        return plain(model.state_dict()), model.table.weight.grad.to_dense().tolist(), model.image.data_ptr()

    states = []
    note = [LambdaCallback(on_train_batch_end=lambda _, model, *__: states.append(state(model))) for _ in range(2)]
    quiet_trainer(max_steps=1, callbacks=[note[0], finder_at("on_train_batch_end"), note[1]]).fit(Odd())
    assert states[0] == states[1]


def test_timer_counts_a_search_once_and_the_validation_clock_not_at_all():
    model, timer = Limited(8, 48, 8), Timer()
    finder = finder_at("on_train_batch_end", max_trials=1, init_val=8)
    with mock.patch("time.monotonic", side_effect=lambda: len(model.tried) + len(model.batches())):
        quiet_trainer(max_epochs=1, val_check_interval={"seconds": 4}, callbacks=[finder, timer]).fit(model)
        assert timer.time_elapsed() == 6 + 6
    assert model.val_steps == [4]


def test_metric_counts_only_the_real_test_run():
    class Counting(Limited):
        def __init__(self):
            super().__init__(16, 48)
            self.count = SumMetric()

        def test_step(self, batch, batch_idx):
            self.count.update(len(batch))
            self.log("count", self.count)
            super().test_step(batch, batch_idx)

    assert quiet_trainer(callbacks=BatchSizeFinder()).test(Counting(), verbose=False) == [{"count": 48}]


@pytest.mark.parametrize("workers", [0, 2])
def test_litdata_dataset_shared_with_the_run(tmp_path, workers):
    litdata = pytest.importorskip("litdata")
    cache = litdata.streaming.cache.Cache(str(tmp_path), chunk_size=8)
    for index in range(64):
        cache[index] = index
    cache.done()
    cache.merge()

    def events(*callbacks):
        dataset = litdata.StreamingDataset(str(tmp_path), shuffle=True)
        model = Limited(
            8, 8, 8, loader=lambda m: litdata.StreamingDataLoader(dataset, batch_size=m.batch_size, num_workers=workers)
        )
        quiet_trainer(max_epochs=2, limit_val_batches=0, callbacks=list(callbacks)).fit(model)
        return model.events, model.trainer.fit_loop.state_dict()

    assert events(finder_at("on_train_batch_end", lambda trainer: trainer.global_step == 3, init_val=8)) == events()
