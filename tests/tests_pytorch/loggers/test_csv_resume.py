# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import csv

import fsspec
import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger


class Logging(BoringModel):
    def training_step(self, batch, batch_idx):
        self.log("train", float(self.global_step))
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val", 1.0, on_step=True, on_epoch=True)


def fit(folder, steps, ckpt_path=None, logger=None):
    """Returns the steps at which the file has a training value."""
    trainer = Trainer(
        max_steps=steps,
        limit_train_batches=4,
        limit_val_batches=12,
        log_every_n_steps=1,
        logger=logger or CSVLogger(folder, name="", version=0),
        callbacks=ModelCheckpoint(f"{folder}/saved", "{step}", every_n_train_steps=3, save_top_k=-1),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Logging(), ckpt_path=ckpt_path and f"{folder}/saved/step={ckpt_path}.ckpt")
    with fsspec.open(f"{folder}/version_0/metrics.csv", "r", newline="") as file:
        return [int(float(row["train"])) for row in csv.DictReader(file) if row["train"]]


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_resumed_run_has_each_row_once(tmp_path, protocol):
    folder = f"{protocol}{tmp_path}"
    fit(folder, 8)
    assert fit(folder, 10, ckpt_path=6) == list(range(10))


def test_rows_are_kept_by_a_logger_that_was_used_before_the_fit(tmp_path):
    fit(tmp_path, 8)
    logger = CSVLogger(tmp_path, name="", version=0)
    logger.log_hyperparams({"lr": 0.1})
    assert fit(tmp_path, 10, ckpt_path=6, logger=logger) == list(range(10))


def test_row_that_a_kill_has_cut_short_is_dropped(tmp_path):
    fit(tmp_path, 6)
    with open(tmp_path / "version_0" / "metrics.csv", "a") as file:
        file.write("1,")
    assert fit(tmp_path, 10, ckpt_path=6) == list(range(10))


def test_new_run_replaces_the_file(tmp_path):
    fit(tmp_path, 8)
    assert fit(tmp_path, 2) == [0, 1]
    assert [path.name for path in tmp_path.glob("version_0/metrics*")] == ["metrics.csv"]
