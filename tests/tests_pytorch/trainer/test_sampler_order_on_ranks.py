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
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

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


def test_a_loader_without_a_sampler_is_still_shuffled():
    assert prepared(DataLoader(SAMPLES, 2, shuffle=True), 0).sampler.shuffle
