# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities.exceptions import MisconfigurationException


def fit(tmp_path, model, ckpt_path=None, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = Trainer(default_root_dir=tmp_path, accelerator="cpu", **quiet, **flags)
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


class Noting(BoringModel):
    def __init__(self):
        super().__init__()
        self.validated = []

    def on_validation_end(self):
        self.validated.append(self.global_step)


class TwoStepsInABatch(Noting):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().step()
        self.optimizers().step()


def test_steps_are_no_duration():
    try:
        accepted = Trainer(val_check_interval={"steps": 5}).val_check_interval
    except TypeError as error:
        accepted = error
    assert accepted == {"steps": 5}


@pytest.mark.parametrize(
    ("kind", "accumulation", "steps"),
    [(Noting, 1, [5, 10, 15]), (Noting, 3, [5, 10, 15]), (TwoStepsInABatch, 1, [6, 10, 16])],
)
def test_validation_follows_the_steps_across_epochs(tmp_path, kind, accumulation, steps):
    flags = {"max_steps": 16, "limit_train_batches": 7, "limit_val_batches": 1, "accumulate_grad_batches": accumulation}
    fit(tmp_path, model := kind(), val_check_interval={"steps": 5}, **flags)
    assert model.validated == steps


def test_resumed_run_keeps_the_steps(tmp_path):
    flags = {"max_steps": 12, "limit_val_batches": 1, "val_check_interval": {"steps": 5}}
    fit(tmp_path, Noting(), callbacks=ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7), **flags)
    fit(tmp_path, model := Noting(), tmp_path / "step=7.ckpt", **flags)
    assert model.validated == [10]


@pytest.mark.parametrize("interval", [{"steps": 0}, {"steps": "5"}, {"steps": 5, "hours": 1}, {"step": 5}])
def test_bad_interval(interval):
    with pytest.raises(MisconfigurationException, match="val_check_interval"):
        Trainer(val_check_interval=interval)
