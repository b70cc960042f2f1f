# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A job with the manual's recipe keeps its progress and its logged values, and gets no false warning."""

import csv
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MinMaxMetric

from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ExactResume, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import fit_as_ranks, on_ranks
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer, warnings_with


def job(*callbacks, every=3, **flags):
    periodic = ModelCheckpoint("out", every_n_train_steps=every, save_last=True)
    listed = [ExactResume(), periodic, OnExceptionCheckpoint("out"), *callbacks]
    return quiet_trainer(enable_checkpointing=True, callbacks=listed, **{"max_epochs": 1, **flags})


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Measuring(TracedModel):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()
        self.extremes = MinMaxMetric(MeanMetric())

    def validation_step(self, batch, batch_idx):
        self.mean(float(self.global_step))
        self.extremes.update(float(self.global_step))
        self.log("mean", self.mean)

    def on_validation_epoch_end(self):
        self.log("least", self.extremes.compute()["min"])
        self.extremes.reset()


def test_validation_after_a_resume_counts_only_its_own_samples():
    def values(ckpt_path=None):
        found = []
        note = LambdaCallback(on_validation_end=lambda trainer, _: found.append(dict(trainer.callback_metrics)))
        callbacks = [ExactResume(), ModelCheckpoint(".", "{step}", save_top_k=-1), note]
        trainer = quiet_trainer(max_epochs=1, val_check_interval=2, enable_checkpointing=True, callbacks=callbacks)
        trainer.fit(Measuring(), ckpt_path=ckpt_path)
        return found

    whole = values()
    assert whole[1]["mean"] == 4
    assert values("step=2.ckpt") == whole[1:]


@on_linux
def test_sigterm_before_the_first_batch_keeps_the_row_of_val_at_start():
    def run(*callbacks):
        logger = CSVLogger("logs", name="", version=0)
        trainer = job(*callbacks, devices=2, strategy=DDPStrategy(), val_at_start=True, logger=logger)
        try:
            trainer.fit(TracedModel(), ckpt_path="last")
        except SIGTERMException:
            return trainer.global_step

    stop = LambdaCallback(on_train_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    assert on_ranks(2, lambda _: run(stop)) == [0, 0]
    on_ranks(2, lambda _: run())
    rows = csv.DictReader(Path("logs/version_0/metrics.csv").read_text().splitlines())
    assert [row["step"] for row in rows if row["val_loss"]] == ["0", "3"]


@on_linux
@pytest.mark.parametrize("receiver", [os.getpid, os.getppid], ids=["rank", "parent"])
def test_only_the_ranks_of_a_spawning_strategy_save(receiver):
    def terminate(trainer, *_):
        if trainer.global_step == 4 and trainer.is_global_zero:
            os.kill(receiver(), signal.SIGTERM)
            while not trainer.received_sigterm:
                time.sleep(0.01)

    handler = signal.getsignal(signal.SIGTERM)
    trainer = job(LambdaCallback(on_train_batch_end=terminate), devices=2, strategy="ddp_fork")
    with pytest.raises(SIGTERMException) as raised:
        trainer.fit(TracedModel(batch_size=4))
    assert (raised.value.code, signal.getsignal(signal.SIGTERM)) == (143, handler)
    assert torch.load("out/on_exception.ckpt", weights_only=True)["global_step"] == 4


@on_linux
def test_parent_of_spawned_ranks_exits_for_sigterm_after_their_last_vote():
    def terminate(trainer, *_):
        if trainer.is_global_zero:
            os.kill(os.getppid(), signal.SIGTERM)
        while not trainer.received_sigterm:
            time.sleep(0.01)
        trainer.strategy.barrier()

    with pytest.raises(SIGTERMException):
        job(LambdaCallback(on_train_end=terminate), devices=2, strategy="ddp_fork").fit(TracedModel())


class Preempted(TracedModel):
    """Gets SIGTERM in its fifth step, or raises in the hook ``broken``."""

    def __init__(self, is_stopped=False, broken=None):
        super().__init__(batch_size=4)
        self.is_stopped, self.broken, self.lr = is_stopped, broken, 0.01

    def fail(self, hook):
        if hook == self.broken:
            raise OSError("The data is not mounted.")

    def setup(self, stage):
        self.fail("setup")

    def on_train_start(self):
        self.fail("on_train_start")

    def training_step(self, batch, batch_idx):
        self.fail("step")
        if self.is_stopped and self.global_step == 4:
            signal.raise_signal(signal.SIGTERM)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.fail("step")


BEFORE_FIT = {
    "scale_batch_size": lambda trainer, model: Tuner(trainer).scale_batch_size(model, init_val=4, max_val=4, margin=0),
    "lr_find": lambda trainer, model: Tuner(trainer).lr_find(model, num_training=12, update_attr=False),
    "validate": lambda trainer, model: trainer.validate(model),
}
ONE_AND_TWO_RANKS = [{}, pytest.param({"devices": 2, "strategy": "ddp_fork"}, marks=[on_linux, pytest.mark.long])]


def preempt(**flags):
    """Leaves a periodic checkpoint of step 3 and SIGTERM's of step 5, and returns the files."""
    with pytest.raises(SIGTERMException):
        job(**flags).fit(Preempted(is_stopped=True))
    assert torch.load("out/on_exception.ckpt", weights_only=True)["global_step"] == 5
    return checkpoint_files()


def checkpoint_files():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


@pytest.mark.parametrize("flags", ONE_AND_TWO_RANKS)
@pytest.mark.parametrize("call", BEFORE_FIT)
def test_call_before_fit_keeps_the_checkpoint_until_fit_has_finished(call, flags):
    files = preempt(**flags)
    trainer, model = job(**flags), Preempted()
    BEFORE_FIT[call](trainer, model)
    assert checkpoint_files() == files

    trainer.fit(model, ckpt_path="last")
    assert not Path("out/on_exception.ckpt").exists()
    whole = Preempted()
    quiet_trainer(max_epochs=1, **flags).fit(whole)
    assert model.layer.weight == whole.layer.weight


@pytest.mark.parametrize("flags", ONE_AND_TWO_RANKS)
@pytest.mark.parametrize("call", BEFORE_FIT)
def test_error_before_fit_does_not_replace_the_checkpoint(call, flags):
    files = preempt(**flags)
    with pytest.raises(Exception, match="not mounted"):
        BEFORE_FIT[call](job(**flags), Preempted(broken="step"))
    assert checkpoint_files() == files


def test_error_before_the_checkpoint_is_restored_does_not_replace_it():
    files = preempt()
    with pytest.raises(OSError, match="not mounted"):
        job().fit(Preempted(broken="setup"), ckpt_path="last")
    assert checkpoint_files() == files


def test_error_before_the_first_batch_or_after_fit_still_saves():
    trainer = job()
    with pytest.raises(OSError, match="not mounted"):
        trainer.fit(Preempted(broken="on_train_start"))
    trainer.validate(Preempted())
    assert torch.load("out/on_exception.ckpt", weights_only=True)["global_step"] == 0

    trainer = job()
    trainer.fit(Preempted())
    with pytest.raises(OSError, match="not mounted"):
        trainer.validate(Preempted(broken="step"))
    assert torch.load("out/on_exception.ckpt", weights_only=True)["global_step"] == 16


@on_linux
def test_stateful_loader_from_a_hook_works_on_two_ranks():
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    model = TracedModel(loader=lambda _: loaders.StatefulDataLoader(range(8), 2, True))
    assert sorted(sample for rank in fit_as_ranks(2, model) for batch in rank for sample in batch) == list(range(8))


class Tokenizer:
    """Notes which warnings it has given, as those of Transformers do."""

    def __init__(self):
        self.deprecation_warnings = {}

    def pad(self, samples):
        self.deprecation_warnings["Asking-to-pad-a-fast-tokenizer"] = True
        return torch.tensor(samples)


class Data(LightningDataModule):
    def setup(self, stage):
        self.tokenizer = Tokenizer()

    def train_dataloader(self):
        return DataLoader(range(8), 2, collate_fn=self.tokenizer.pad)


class Forgetful(TracedModel):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def test_unchanged_program_resumes_in_silence():
    job(every=4, limit_val_batches=0).fit(Forgetful(), Data())
    with warnings_with("checkpoint") as caught:
        job(every=4, limit_val_batches=0, max_epochs=2).fit(Forgetful(), Data(), ckpt_path="last")
    assert [message for message in caught if "had changed" in message or "not exact" in message] == []
