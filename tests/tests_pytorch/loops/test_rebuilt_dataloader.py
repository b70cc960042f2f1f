# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from tests_pytorch.helpers.runif import RunIf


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


SAMPLERS = {
    "sequential": SequentialSampler,
    "random": RandomSampler,
    "subset": lambda data: SubsetRandomSampler(range(len(data))),
    "distributed": lambda data: DistributedSampler(data, 1, 0),
}


@pytest.mark.parametrize(
    ("sampler", "size", "workers", "accumulation"),
    [
        ("sequential", 5, 0, 1),
        ("random", 4, 0, 1),
        ("random", 50, 0, 3),
        ("subset", 16, 0, 2),
        ("distributed", 5, 0, 1),
        pytest.param("random", 3, 1, 1, marks=RunIf(linux_only=True)),
    ],
)
def test_reload_continues_with_the_unseen_samples(tmp_path, sampler, size, workers, accumulation):
    batches = [[], [], []]
    validated = []

    class Model(BoringModel):
        batch_size = 8

        def on_train_batch_end(self, outputs, batch, batch_idx):
            batches[self.current_epoch].append(batch[:, 0].int().tolist())
            if (self.current_epoch, batch_idx) == (1, 1):
                self.batch_size = size
                self.trainer.reload_dataloaders()

        def on_validation_end(self):
            validated.append(len(batches[self.current_epoch]))

        def train_dataloader(self):
            data = torch.arange(96.0)[:, None].expand(-1, 32)
            return DataLoader(data, batch_size=self.batch_size, sampler=SAMPLERS[sampler](data), num_workers=workers)

    flags = {"limit_val_batches": 1, "num_sanity_val_steps": 0, "logger": False, "enable_checkpointing": False}
    Trainer(default_root_dir=tmp_path, max_epochs=3, accumulate_grad_batches=accumulation, **flags).fit(Model())
    assert [sorted(sum(epoch, [])) for epoch in batches] == [list(range(96))] * 3
    assert (len(batches[1][-2]), len(batches[2][0])) == (size, size)
    assert validated == list(map(len, batches))


def test_reload_at_the_start_of_an_epoch_and_of_the_validation_dataloader(tmp_path):
    sizes = []

    class Model(BoringModel):
        batch_size = 8

        def on_train_epoch_start(self):
            self.batch_size //= 2
            self.trainer.reload_dataloaders(val=True)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            sizes.append(len(batch))
            return batch

        def train_dataloader(self):
            return DataLoader(RandomDataset(32, 4), batch_size=self.batch_size)

        val_dataloader = train_dataloader

    Trainer(default_root_dir=tmp_path, max_epochs=2, num_sanity_val_steps=0, logger=False).fit(Model())
    assert sizes == [4, 4, 2, 2, 2, 2]
