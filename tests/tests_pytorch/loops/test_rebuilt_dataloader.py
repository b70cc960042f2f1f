# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_epoch_start"])
def test_dataloader_rebuilt_in_mid_epoch_is_used_in_that_epoch(tmp_path, hook):
    sizes = []

    class Model(BoringModel):
        batch_size = 8

        def rebuild(self, *_):
            if self.global_step == 3:
                self.batch_size = 4
                self.trainer.fit_loop._combined_loader = None
                self.trainer.fit_loop.setup_data()

        def on_train_batch_start(self, batch, batch_idx):
            assert batch_idx == len(sizes)
            sizes.append(len(batch))

        def train_dataloader(self):
            return DataLoader(RandomDataset(32, 64), batch_size=self.batch_size)

    model = Model()
    setattr(model, hook, model.rebuild)
    trainer = Trainer(default_root_dir=tmp_path, max_epochs=1, val_check_interval=3, limit_val_batches=1, logger=False)
    trainer.fit(model)
    assert sizes == [8] * 3 + [4] * 10


@pytest.mark.parametrize("size", [4, 5, 16, 50])
@pytest.mark.parametrize("sampler", [SequentialSampler, lambda data: DistributedSampler(data, 1, 0)])
def test_fixed_order_goes_on_at_the_unseen_samples(tmp_path, sampler, size):
    samples = [[], [], []]
    validated = []

    class Model(BoringModel):
        batch_size = 8

        def on_train_batch_end(self, outputs, batch, batch_idx):
            samples[self.current_epoch] += batch[:, 0].int().tolist()
            if (self.current_epoch, batch_idx) == (1, 3):
                self.batch_size = size
                self.trainer.fit_loop._combined_loader = None
                self.trainer.fit_loop.setup_data()

        def on_validation_end(self):
            validated.append(len(samples[self.current_epoch]))

        def train_dataloader(self):
            data = torch.arange(64.0)[:, None].expand(-1, 32)
            return DataLoader(data, batch_size=self.batch_size, sampler=sampler(data))

    flags = {"limit_val_batches": 1, "num_sanity_val_steps": 0, "logger": False, "enable_checkpointing": False}
    Trainer(default_root_dir=tmp_path, max_epochs=3, **flags).fit(Model())
    assert [set(epoch) for epoch in samples] == [set(range(64))] * 3
    assert len(samples[1]) - size < len(samples[2]) == 64
    assert validated == list(map(len, samples))
