# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
from unittest import mock

import pytest
from torch.utils.data import DataLoader

from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import BatchSizeScheduler, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer


@pytest.mark.parametrize(
    ("schedule", "accumulate", "sizes"),
    [
        ({0: 16, 2: 10, 5: 32}, 1, [16, 16, 10, 10, 10, 2, 32, 32]),
        ({1: 24}, 2, [8, 8, 24, 24, 24, 24, 16]),
    ],
)
def test_sizes_follow_the_schedule(schedule, accumulate, sizes):
    model = TracedModel()
    quiet_trainer(max_epochs=2, accumulate_grad_batches=accumulate, callbacks=BatchSizeScheduler(schedule)).fit(model)
    assert (model.sizes(), model.order()) == (sizes, list(range(64)) * 2)


def test_hparams_of_a_datamodule():
    class Data(LightningDataModule):
        def __init__(self, size=4):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return DataLoader(range(10), self.hparams.size)

    model, scheduler = TracedModel(), BatchSizeScheduler({1: 3}, batch_arg_name="size")
    quiet_trainer(max_epochs=1, callbacks=scheduler).fit(model, Data())
    assert model.sizes() == [4, 3, 3]


def test_resume(tmp_path):
    schedule, control = {0: 16, 2: 10, 4: 12}, TracedModel()
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet_trainer(max_epochs=2, enable_checkpointing=True, callbacks=[BatchSizeScheduler(schedule), saver]).fit(control)
    for step in range(1, 7):
        model = TracedModel()
        trainer = quiet_trainer(max_epochs=2, callbacks=BatchSizeScheduler(schedule))
        trainer.fit(model, ckpt_path=tmp_path / f"step={step}.ckpt")
        if step in (1, 6):  # nothing had changed in that epoch, so the plain loader starts again
            assert model.sizes()[:4] == control.sizes()[step : step + 4]
        else:
            assert model.batches() == control.batches()[step:]


def test_yaml(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "trainer:\n  logger: false\n  max_epochs: 1\n  callbacks:\n"
        "  - class_path: BatchSizeScheduler\n    init_args:\n      schedule:\n        0: 32\n        1: 16\n"
    )
    with mock.patch("sys.argv", ["train.py"]):
        cli = LightningCLI(BoringModel, args=["-c", str(tmp_path / "c.yaml")], run=False, save_config_callback=None)
    model = TracedModel()
    cli.trainer.fit(model)
    assert model.sizes() == [32, 16, 16]


@pytest.mark.parametrize("schedule", [{}, None, [8], {-1: 8}, {0: 0}, {0: 2.5}, {1.0: 8}, {"0": 8}, {0: True}])
def test_bad_schedule(schedule):
    with pytest.raises(ValueError, match="`schedule`"):
        BatchSizeScheduler(schedule)


def test_nothing_to_change():
    with pytest.raises(MisconfigurationException, match="found no `size`"):
        quiet_trainer(max_epochs=1, callbacks=BatchSizeScheduler({5: 4}, "size")).fit(TracedModel())
