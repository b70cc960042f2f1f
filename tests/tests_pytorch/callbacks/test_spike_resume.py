# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch
from lightning_utilities.core.imports import RequirementCache

from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, SpikeDetection
from lightning.pytorch.demos.boring_classes import BoringModel

pytestmark = pytest.mark.skipif(not RequirementCache("torchmetrics>=1.0.0"), reason="needs `Running`")


class Scripted(BoringModel):
    def __init__(self, fifth_loss):
        super().__init__()
        self.losses = [1.0, 1.0, 1.0, 1.0, fifth_loss, 1.0]

    def training_step(self, batch, batch_idx):
        return self.layer.bias.sum() * 0 + self.losses[batch_idx]


def outcome(tmp_path, fifth_loss, ckpt_path=None):
    callbacks = [SpikeDetection(window=3), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(default_root_dir=tmp_path, max_steps=6, callbacks=callbacks, **quiet)
    try:
        trainer.fit(Scripted(fifth_loss), ckpt_path=ckpt_path)
    except (TrainingSpikeException, AttributeError) as error:
        return type(error)
    return trainer.global_step


@pytest.mark.parametrize(("fifth_loss", "expected"), [(1.5, 6), (9.0, TrainingSpikeException)])
def test_resumed_run_judges_as_the_first_one(tmp_path, fifth_loss, expected):
    assert [outcome(tmp_path, fifth_loss, path) for path in (None, tmp_path / "step=4.ckpt")] == [expected] * 2


def test_older_checkpoint_gives_no_false_spike(tmp_path):
    outcome(tmp_path, 1.5)
    checkpoint = torch.load(tmp_path / "step=4.ckpt", weights_only=True)
    del checkpoint["callbacks"]["SpikeDetection"]["window"]
    torch.save(checkpoint, tmp_path / "older.ckpt")
    assert outcome(tmp_path, 1.5, tmp_path / "older.ckpt") == 6
