# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from tests_pytorch.helpers.runif import RunIf


def fit(tmp_path, model, ckpt_path=None, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = Trainer(default_root_dir=tmp_path, accelerator="cpu", **quiet, **flags)
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


class Tickets(IterableDataset):
    """Hands each item out once, as a queue does."""

    def __init__(self):
        self.next = multiprocessing.Value("i", 0)

    def __iter__(self):
        for _ in range(4):
            self.next.value += 1
            yield torch.full([32], float(self.next.value))


class Reading(BoringModel):
    def __init__(self, workers=0):
        super().__init__()
        self.tickets = Tickets()
        self.workers = workers
        self.seen = []

    def train_dataloader(self):
        return DataLoader(self.tickets, num_workers=self.workers)

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(int(batch[0, 0]))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=RunIf(linux_only=True))])
def test_reloads_lose_no_item(tmp_path, workers):
    fit(tmp_path, model := Reading(workers), max_epochs=3, reload_dataloaders_every_n_epochs=1, limit_val_batches=0)
    assert model.seen == list(range(1, 13))


def test_each_reload_still_draws_two_seeds(tmp_path):
    model = Reading()
    torch.manual_seed(0)
    fit(tmp_path, model, max_epochs=3, reload_dataloaders_every_n_epochs=1, limit_val_batches=0)
    after_the_run = torch.get_rng_state()
    torch.manual_seed(0)
    for _ in range(5):
        iter(DataLoader([0]))
    assert torch.equal(torch.get_rng_state(), after_the_run)
