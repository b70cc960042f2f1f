# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.traced import Stream, TracedModel, fit_on_ranks, quiet_trainer


def validated_at(batches, model=None, **flags):
    model = model or TracedModel(batches, 1)
    quiet_trainer(**flags).fit(model)
    return model.val_steps


def test_short_last_window_does_not_shift_validation_or_checkpoints(tmp_path):
    steps = validated_at(
        67,
        accumulate_grad_batches=3,
        val_check_interval=15,
        check_val_every_n_epoch=None,
        max_steps=60,
        enable_checkpointing=True,
        callbacks=ModelCheckpoint(tmp_path, filename="{step}", save_top_k=-1),
    )
    assert steps == list(range(5, 61, 5))
    assert {path.name for path in tmp_path.glob("*.ckpt")} == {f"step={step}.ckpt" for step in steps}


@pytest.mark.parametrize(
    ("interval", "every_n_epoch", "accumulate", "expected"),
    [
        (3, None, 2, [2, 3, 5, 6, 8, 9]),
        (2, 1, 4, [1, 2, 3, 4, 5, 6]),
        (0.5, 1, 4, [2, 3, 5, 6]),
        (None, None, 4, [3, 6]),
        (1.0, 2, 4, [6]),
        (4, 1, 1, [4, 8, 14, 18]),
        (0.3, 1, 1, [3, 6, 9, 13, 16, 19]),
        (7, None, 1, [7, 14]),
        ({"steps": 4}, 1, 1, [4, 8, 12, 16, 20]),
        ({"steps": 2}, None, 4, [2, 4, 6]),
        ({"steps": 1}, 1, 4, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_two_epochs_of_ten_batches(interval, every_n_epoch, accumulate, expected):
    flags = {"val_check_interval": interval, "check_val_every_n_epoch": every_n_epoch}
    assert validated_at(10, max_epochs=2, accumulate_grad_batches=accumulate, **flags) == expected


@pytest.mark.parametrize(("accumulate", "expected"), [(1, [5, 10]), (4, [2])])
def test_time_interval_waits_for_the_step(accumulate, expected):
    model = TracedModel(10, 1)
    flags = {"max_epochs": 1, "val_check_interval": {"seconds": 5}, "accumulate_grad_batches": accumulate}
    with mock.patch("time.monotonic", side_effect=lambda: len(model.batches())):  # a second a batch
        assert validated_at(10, model, **flags) == expected


def test_steps_with_changing_accumulation():
    scheduler = GradientAccumulationScheduler({0: 4, 1: 1, 2: 3})
    assert validated_at(10, max_epochs=3, val_check_interval={"steps": 4}, callbacks=scheduler) == [4, 8, 12, 16]


def test_steps_with_a_stream():
    model = TracedModel(loader=lambda _: DataLoader(Stream(7)))
    assert validated_at(7, model, max_epochs=3, accumulate_grad_batches=2, val_check_interval={"steps": 5}) == [5, 10]


def test_steps_with_two_optimizers():
    class TwoOptimizers(TracedModel):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            if batch_idx != 2:
                for optimizer in self.optimizers():
                    optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([parameter], lr=0.1) for parameter in self.parameters()]

    assert validated_at(7, TwoOptimizers(7, 1), max_epochs=1, val_check_interval={"steps": 3}) == [4, 6, 10, 12]


def test_steps_under_ddp(tmp_path):
    flags = {"max_epochs": 2, "accumulate_grad_batches": 3, "val_check_interval": {"steps": 2}}
    for rank in fit_on_ranks(TracedModel(14, 1), tmp_path, names=["val_steps"], **flags):
        assert rank["val_steps"] == [2, 4, 6]


def test_steps_from_yaml(tmp_path):
    (tmp_path / "c.yaml").write_text("trainer:\n  logger: false\n  val_check_interval:\n    steps: 3\n  max_steps: 7\n")
    with mock.patch("sys.argv", ["train.py"]):
        cli = LightningCLI(BoringModel, args=["-c", str(tmp_path / "c.yaml")], run=False, save_config_callback=None)
    model = TracedModel(4, 1)
    cli.trainer.fit(model)
    assert model.val_steps == [3, 6]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"val_check_interval": {"steps": 2, "minutes": 1}}, "either steps or a duration"),
        ({"val_check_interval": {"step": 2}}, "unknown key 'step'. Use 'steps'"),
        *[({"val_check_interval": {"steps": n}}, "positive int") for n in (0, -1, 2.0, True, None, "3")],
        ({"val_check_interval": {"steps": 2}, "check_val_every_n_epoch": 2}, "Remove `check_val_every_n_epoch`"),
    ],
)
def test_bad_step_interval(flags, message):
    with pytest.raises(MisconfigurationException, match=message):
        quiet_trainer(**flags)


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
@pytest.mark.parametrize(
    ("flags", "checks"),
    [
        ({"val_check_interval": {"steps": 4}}, [4, 8, 12]),
        ({"val_check_interval": 8, "check_val_every_n_epoch": None}, [4, 8, 12]),
        ({"val_check_interval": 0.5}, [2, 3, 5]),
        ({"val_check_interval": timedelta(0)}, [1, 2, 3]),
    ],
)
def test_callbacks_and_plateau_follow_the_interval(tmp_path, bar, flags, checks):
    class Stuck(TracedModel):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1.0)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

    checkpoint = ModelCheckpoint(tmp_path, filename="{step}", monitor="val_loss", save_top_k=-1)
    callbacks = [bar(), checkpoint, EarlyStopping("val_loss", patience=2)]
    switches = {"enable_checkpointing": True, "enable_progress_bar": True, "callbacks": callbacks}
    trainer = quiet_trainer(max_epochs=9, accumulate_grad_batches=2, **switches, **flags)
    model = Stuck(6, 1)
    trainer.fit(model)
    assert model.val_steps == checks
    assert {path.name for path in tmp_path.glob("*.ckpt")} == {f"step={step}.ckpt" for step in checks}
    assert trainer.lr_scheduler_configs[0].scheduler.best == 1.0
