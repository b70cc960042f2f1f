# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import os
from datetime import timedelta

import pytest
import torch

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel


class BestAtStepFour(BoringModel):
    def validation_step(self, batch, batch_idx):
        self.log("val", abs(self.global_step - 4.0))


def step_of(path):
    return torch.load(path, weights_only=True)["global_step"] if os.path.exists(path) else None


def fit(*callbacks, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(
        max_epochs=3, limit_train_batches=4, limit_val_batches=1, callbacks=list(callbacks), **quiet, **flags
    )
    trainer.fit(BestAtStepFour())


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("ranking", [{"monitor": "val"}, {"save_top_k": 0}, {}])
@pytest.mark.parametrize(
    "trigger",
    [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 2}, {"train_time_interval": timedelta(0)}],
)
def test_last_checkpoint_follows_the_run(tmp_path, trigger, ranking, save_last):
    saver = ModelCheckpoint(tmp_path, save_last=save_last, **ranking, **trigger)
    steps = []
    fit(saver, LambdaCallback(on_train_epoch_start=lambda *_: steps.append(step_of(tmp_path / "last.ckpt"))))
    assert [*steps, step_of(tmp_path / "last.ckpt")] == [None, 4, 8, 12]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_best_checkpoint_is_not_overwritten_by_the_last(tmp_path, save_last):
    saver = ModelCheckpoint(tmp_path, monitor="val", save_last=save_last)
    fit(saver)
    assert sorted(map(step_of, tmp_path.iterdir())) == [4, 12]
    assert step_of(saver.best_model_path) == 4


def test_last_checkpoint_does_not_wait_for_the_first_validation(tmp_path):
    fit(ModelCheckpoint(tmp_path, monitor="val", save_last=True, every_n_train_steps=2), check_val_every_n_epoch=4)
    assert step_of(tmp_path / "last.ckpt") == 12


def test_link_never_leads_to_a_removed_file(tmp_path):
    steps = []

    class Watching(ModelCheckpoint):
        def _remove_checkpoint(self, trainer, filepath):
            super()._remove_checkpoint(trainer, filepath)
            steps.append(step_of(self.last_model_path))

    fit(Watching(tmp_path, save_last="link"))
    assert steps == [8, 12]
