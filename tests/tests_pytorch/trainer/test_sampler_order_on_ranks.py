# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The ranks take their turns from the order that the user's sampler gives."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from lightning.fabric.utilities.data import _replace_dunder_methods
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage

SAMPLES = torch.arange(8)
DOWNWARDS = SAMPLES.flip(0).tolist()


class Reversed(SequentialSampler):
    def __iter__(self):
        return iter(DOWNWARDS)


class OwnBatches(BatchSampler):
    pass


def prepared(loader, rank):
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    trainer.strategy.cluster_environment.set_global_rank(rank)
    trainer.strategy.cluster_environment.set_world_size(2)
    return trainer._data_connector._prepare_dataloader(loader, shuffle=True, mode=RunningStage.TRAINING)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": DOWNWARDS, "batch_size": 2},
        {"sampler": Reversed(SAMPLES), "batch_size": 2},
        {"batch_sampler": BatchSampler(DOWNWARDS, 2, False)},
        {"batch_sampler": OwnBatches(DOWNWARDS, 2, False)},
    ],
)
def test_a_samplers_order_is_kept(options):
    for rank, expected in enumerate([[[7, 5], [3, 1]], [[6, 4], [2, 0]]]):
        once = prepared(DataLoader(SAMPLES, **options), rank)
        assert [batch.tolist() for batch in once] == expected
        assert [batch.tolist() for batch in prepared(once, rank)] == expected


def test_a_sampler_is_kept_that_the_batch_sampler_does_not_show():
    class Listed(BatchSampler):
        def __init__(self, sampler):
            self.batches = list(BatchSampler(sampler, 2, False))

        def __iter__(self):
            return iter(self.batches)

    with _replace_dunder_methods(BatchSampler):  # as around a dataloader hook
        loader = DataLoader(SAMPLES, batch_sampler=Listed(sampler=DOWNWARDS[:4]))
    for rank, expected in enumerate([[[7, 5]], [[6, 4]]]):
        assert [batch.tolist() for batch in prepared(loader, rank)] == expected


@pytest.mark.parametrize(
    "sampler",
    [
        SequentialSampler(range(4)),
        RandomSampler(range(4)),
        RandomSampler(SAMPLES, num_samples=4),
        RandomSampler(SAMPLES, replacement=True),
    ],
)
def test_a_sampler_of_torchs_that_picks_samples_is_not_replaced(sampler):
    torch.manual_seed(0)
    order = list(sampler)
    for rank in range(2):
        loader = prepared(DataLoader(SAMPLES, sampler=sampler), rank)
        torch.manual_seed(0)
        assert list(loader.sampler) == order[rank::2]


def test_a_sampler_that_stands_for_an_endless_run_is_not_listed():
    endless = RandomSampler(SAMPLES, replacement=True, num_samples=10**10)
    with pytest.warns(UserWarning, match="draws 10000000000 samples.*one pass over the dataset's 8"):
        loader = prepared(DataLoader(SAMPLES, sampler=endless), 0)
    assert len(loader) == 4


def test_a_loader_without_a_sampler_is_still_shuffled():
    assert prepared(DataLoader(SAMPLES, 2, shuffle=True), 0).sampler.shuffle
