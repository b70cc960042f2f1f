# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset


class GrowingModel(BoringModel):
    """Fits 16 samples in its first epoch, and 4 from then on."""

    batch_size = 2

    def training_step(self, batch, batch_idx):
        if len(batch) > (4 if self.current_epoch else 16):
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(batch, batch_idx)

    def train_dataloader(self):
        return DataLoader(RandomDataset(32, 96), batch_size=self.batch_size)


class EachEpoch(BatchSizeFinder):
    def on_fit_start(self, *_):
        self.found, self.steps = [], []

    def on_train_epoch_start(self, trainer, pl_module):
        self.scale_batch_size(trainer, pl_module)
        self.found.append(self.optimal_batch_size)
        assert self.found == [16, 4, 4][: len(self.found)]

    def on_train_epoch_end(self, trainer, pl_module):
        self.steps.append(trainer.global_step)


@pytest.mark.parametrize("max_steps", [-1, 1000])
def test_search_at_each_epoch_runs_trials_and_training_goes_on(tmp_path, max_steps):
    finder = EachEpoch(max_trials=5)
    trainer = Trainer(
        default_root_dir=tmp_path,
        max_epochs=3,
        max_steps=max_steps,
        limit_val_batches=1,
        callbacks=finder,
        logger=False,
    )
    trainer.fit(GrowingModel())
    assert finder.found == [16, 4, 4]
    assert finder.steps == [6, 30, 54]
