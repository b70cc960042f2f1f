# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

EVERY_TEN_STEPS = [{"val_check_interval": 10, "check_val_every_n_epoch": None}, {"check_val_every_n_epoch": 5}]


class Improving(BoringModel):
    """Each validation is better than the one before."""

    def __init__(self, interval=None, monitor="val"):
        super().__init__()
        self.interval = interval
        self.monitor = monitor
        self.given = []

    def training_step(self, batch, batch_idx):
        self.log("step_value", float(self.global_step))
        self.log("epoch_value", float(self.current_epoch), on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val", -float(self.global_step))

    def lr_scheduler_step(self, scheduler, metric):
        self.given.append(int(metric))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        plateau = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": self.monitor}
        return [optimizer], [{**plateau, "interval": self.interval}] if self.interval else []


class ValidatesLessOften(Callback):
    def on_validation_end(self, trainer, model):
        trainer.val_check_batch = 8


def fit(tmp_path, model, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    flags = {"max_epochs": 15, "limit_train_batches": 2, "limit_val_batches": 1, **quiet, **flags}
    trainer = Trainer(default_root_dir=tmp_path, **flags)
    trainer.fit(model)
    return trainer


def test_plateau_scheduler_is_not_stepped_on_an_old_value(tmp_path):
    model = Improving("epoch")
    fit(
        tmp_path,
        model,
        max_epochs=4,
        val_check_interval=2,
        check_val_every_n_epoch=None,
        callbacks=ValidatesLessOften(),
    )
    assert model.given == [-2, -8]


@pytest.mark.parametrize("interval", ["epoch", "step"])
@pytest.mark.parametrize("flags", EVERY_TEN_STEPS)
def test_plateau_scheduler_waits_for_each_validation(tmp_path, flags, interval):
    model = Improving(interval)
    fit(tmp_path, model, **flags)
    assert model.given == [-10, -20, -30]


@pytest.mark.parametrize(
    ("interval", "monitor", "given"),
    [
        ("step", "step_value", [0, 1, 2, 3, 4, 5]),
        ("epoch", "step_value", [1, 3, 5]),
        ("epoch", "epoch_value", [0, 1, 2]),
    ],
)
def test_plateau_scheduler_on_a_training_metric(tmp_path, interval, monitor, given):
    model = Improving(interval, monitor)
    fit(tmp_path, model, max_epochs=3)
    assert model.given == given


@pytest.mark.parametrize("flags", EVERY_TEN_STEPS)
def test_early_stopping_counts_each_validation_once(tmp_path, flags):
    stopper = EarlyStopping("val", patience=2, check_on_train_epoch_end=True)
    assert fit(tmp_path, Improving(), callbacks=stopper, **flags).global_step == 30


@pytest.mark.parametrize("every", [2, 10])
@pytest.mark.parametrize("flags", [*EVERY_TEN_STEPS, {"max_epochs": 3, "limit_train_batches": 10}])
def test_checkpoint_is_ranked_by_its_own_validation(tmp_path, flags, every):
    saver = ModelCheckpoint(tmp_path, "{step}", monitor="val", save_top_k=20, every_n_train_steps=every)
    fit(tmp_path, Improving(), callbacks=saver, **flags)
    assert saver.best_k_models == {str(tmp_path / f"step={step}.ckpt"): -step for step in (10, 20, 30)}


@pytest.mark.parametrize("on_epoch_end", [None, True, False])
@pytest.mark.parametrize("interval", [1, 2])
def test_checkpoint_that_waits_for_its_value_is_saved(tmp_path, interval, on_epoch_end):
    saver = ModelCheckpoint(
        tmp_path, "{step}", monitor="val", save_top_k=-1, every_n_train_steps=4, save_on_train_epoch_end=on_epoch_end
    )
    fit(tmp_path, Improving(), callbacks=saver, max_epochs=2, limit_train_batches=10, val_check_interval=interval)
    assert saver.best_k_models == {str(tmp_path / f"step={step}.ckpt"): -step for step in (4, 8, 12, 16, 20)}


def test_early_stopping_reads_a_value_that_is_written_over_a_logged_one(tmp_path):
    class Writing(Improving):
        def validation_step(self, batch, batch_idx):
            if self.current_epoch == 0:
                self.log("val", 1.0)

        def on_train_epoch_end(self):
            self.trainer.callback_metrics["val"] = torch.tensor(1.0)

    assert fit(tmp_path, Writing(), callbacks=EarlyStopping("val", patience=2)).current_epoch == 3
