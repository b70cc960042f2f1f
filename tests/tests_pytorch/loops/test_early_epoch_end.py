# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""An epoch that ends in an open accumulation window equals one that was limited to the same batches."""

import csv

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import EMAWeightAveraging, ExactResume, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from tests_pytorch.helpers.traced import Stream, TracedModel, quiet_trainer

BATCHES = 5


class Logging(TracedModel):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss)
        return loss


class Returning(Logging):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == BATCHES else None


class Promising(Stream):
    def __len__(self):
        return 1000


def short():
    return Logging(loader=lambda _: DataLoader(Promising(8 * BATCHES), 8))


def run(folder, model, accumulation, ckpt_path=None, **flags):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = quiet_trainer(
        max_epochs=4,
        accumulate_grad_batches=accumulation,
        callbacks=[saver, EMAWeightAveraging(decay=0.5), ExactResume()],
        enable_checkpointing=True,
        logger=CSVLogger(folder, name="", version=0),
        log_every_n_steps=2,
        **flags,
    )
    trainer.fit(model, ckpt_path=ckpt_path)
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    return model.layer.weight.item(), sorted(path.name for path in folder.glob("*.ckpt")), rows


@pytest.mark.parametrize("accumulation", [3, 8])
@pytest.mark.parametrize("make", [Returning, short])
def test_averages_checkpoints_and_loggers_follow_the_last_step(tmp_path, make, accumulation):
    limited = run(tmp_path / "limited", Logging(), accumulation, limit_train_batches=BATCHES)
    assert run(tmp_path / "cut", make(), accumulation) == limited
    weight, _, rows = run(tmp_path / "cut", make(), accumulation, ckpt_path=tmp_path / "cut" / "step=2.ckpt")
    assert (weight, rows) == (limited[0], limited[2])


@pytest.mark.parametrize("accumulation", [1, 3, 8])
def test_sweep_continues_in_the_next_epoch(accumulation):
    def sweep(model, **flags):
        tuner = Tuner(quiet_trainer(accumulate_grad_batches=accumulation, **flags))
        return tuner.lr_find(model, num_training=20, early_stop_threshold=None, update_attr=False).results

    assert sweep(Returning())["lr"] == sweep(Logging(), limit_train_batches=BATCHES)["lr"]


def test_trial_takes_the_step_of_a_window_that_never_fills():
    class FailingStep(Returning):
        def on_before_optimizer_step(self, optimizer):
            if self.batch_size > 20:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    tuner = Tuner(quiet_trainer(accumulate_grad_batches=8))
    assert tuner.scale_batch_size(FailingStep(samples=4000), max_val=256) == 16
