# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import os
import threading

import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO


class SlowDisk(TorchCheckpointIO):
    """Writes nothing until training has ended."""

    def __init__(self, folder, full_at=None):
        self.folder = folder
        self.full_at = full_at
        self.is_free = threading.Event()
        self.listings = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.is_free.wait(60)
        self.listings.append(os.listdir(self.folder))
        if checkpoint["global_step"] == self.full_at:
            raise OSError("the disk is full")
        super().save_checkpoint(checkpoint, path)


def fit(disk):
    saver = ModelCheckpoint(disk.folder, "{step}", every_n_train_steps=1)
    release = LambdaCallback(on_train_end=lambda *_: disk.is_free.set())
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    Trainer(max_steps=3, callbacks=[saver, release], plugins=[AsyncCheckpointIO(disk)], **quiet).fit(BoringModel())


def test_each_checkpoint_stays_until_the_next_is_written(tmp_path):
    disk = SlowDisk(tmp_path)
    fit(disk)
    assert [*disk.listings, os.listdir(tmp_path)] == [[], ["step=1.ckpt"], ["step=2.ckpt"], ["step=3.ckpt"]]


def test_failed_save_keeps_the_checkpoint_before_it(tmp_path):
    with pytest.raises(OSError, match="the disk is full"):
        fit(SlowDisk(tmp_path, full_at=3))
    assert os.listdir(tmp_path) == ["step=2.ckpt"]
