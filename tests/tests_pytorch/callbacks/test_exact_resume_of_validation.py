# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A resumed run validates and ends as the uninterrupted one does."""

import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MetricCollection, SumMetric

from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ExactResume, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tests_pytorch.helpers.runif import RunIf
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

pytestmark = pytest.mark.filterwarnings(
    "error:The resumed run is not exact", "error:Training had changed `(?!events|val_)"
)


def fit(model, ckpt_path=None, ckpt_ignore=None, every=5, **flags):
    seed_everything(0, verbose=False)
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=every, save_top_k=-1, enable_version_counter=False)
    callbacks = [ExactResume(), saver, OnExceptionCheckpoint(".")]
    trainer = quiet_trainer(max_epochs=4, callbacks=callbacks, enable_checkpointing=True, **flags)
    trainer.fit(model, ckpt_path=ckpt_path, ckpt_ignore=ckpt_ignore)
    return model


class Shuffled(TracedModel):
    def train_dataloader(self):
        return DataLoader(range(32), 8, shuffle=True)


class Persistent(Shuffled):
    def val_dataloader(self):
        return DataLoader(range(2), num_workers=1, persistent_workers=True)


@RunIf(linux_only=True)
@pytest.mark.parametrize(
    "flags",
    [{}, {"num_sanity_val_steps": 2}, {"check_val_every_n_epoch": 2}, {"reload_dataloaders_every_n_epochs": 2}],
    ids=str,
)
def test_persistent_validation_workers(flags):
    whole = fit(Persistent(), **flags).batches()
    # the first of these also writes the checkpoint of step 6, before it has validated
    for step, every in ((5, 6), (6, 100), (10, 100)):
        assert fit(Persistent(), f"step={step}.ckpt", every=every, **flags).batches() == whole[step:]


def test_metric_collection_resumes_in_silence():
    class Collecting(Shuffled):
        def __init__(self):
            super().__init__()
            self.collection = MetricCollection({"a": MeanMetric(), "b": MeanMetric(), "c": SumMetric()})

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.collection.update(batch.float())

    whole = fit(Collecting()).collection.compute()
    assert fit(Collecting(), "step=5.ckpt").collection.compute() == whole


def test_ignoring_the_data_blames_no_hook_for_the_schedule():
    class Scheduled(Shuffled):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    fit(Scheduled())
    assert len(fit(Scheduled(), "step=5.ckpt", ["data"]).batches()) == 8


def test_hook_that_ends_validation_may_miss_the_training_batches():
    class Stacking(Shuffled):
        def on_validation_epoch_end(self):
            torch.stack([torch.tensor(batch) for batch in self.batches(self.current_epoch)])

    fit(Stacking(), every=4)
    with pytest.warns(UserWarning, match="on_validation_epoch_end` raised"):
        assert len(fit(Stacking(), "step=4.ckpt").batches()) == 12


@RunIf(linux_only=True)
def test_sigterm_in_the_last_batch_loses_no_end_of_training():
    class Finishing(Shuffled):
        def on_train_batch_end(self, *_):
            if self.global_step == 16:
                os.kill(os.getpid(), signal.SIGTERM)

        def on_train_end(self):
            self.layer.weight.data.fill_(7)

    with pytest.raises(SIGTERMException):
        fit(Finishing())
    assert fit(Finishing(), "last").layer.weight.item() == 7
