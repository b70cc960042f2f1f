# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A batch sampler is told the epoch, and each epoch has the length that the sampler then gives."""

import random
from unittest import mock

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

EPOCHS = 5
QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": False}


def packed(epoch):
    """Sample ``i`` has ``i % 7 + 1`` tokens, and a batch at most 12."""
    batches = [[]]
    for index in random.Random(6 - epoch).sample(range(40), 40):
        if sum(other % 7 + 1 for other in (*batches[-1], index)) > 12:
            batches.append([])
        batches[-1].append(index)
    return batches


class Shuffled:
    batches = packed(0)

    def shuffle(self, epoch):
        self.batches = packed(epoch)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class ByEpoch(Shuffled):
    set_epoch = Shuffled.shuffle


class Recording(BoringModel):
    def __init__(self):
        super().__init__()
        self.trained = [[] for _ in range(EPOCHS)]
        self.validated = [[] for _ in range(EPOCHS)]
        self.validated_after = []

    def training_step(self, batch, batch_idx):
        self.trained[self.current_epoch].append(batch.tolist())
        return self.layer.weight.sum()

    def on_validation_start(self):
        self.validated_after.append(len(self.trained[self.current_epoch]))

    def validation_step(self, batch, batch_idx):
        self.validated[self.current_epoch].append(batch.tolist())


def fit(model, sampler, **kwargs):
    trainer = Trainer(accelerator="cpu", max_epochs=EPOCHS, num_sanity_val_steps=0, **QUIET, **kwargs)
    loaders = [DataLoader(torch.arange(40), batch_sampler=batches) for batches in (sampler, ByEpoch())]
    trainer.fit(model, *loaders)
    return trainer


def test_each_epoch_has_its_own_batches_and_ends_with_a_step_and_validation():
    expected = [packed(epoch) for epoch in range(EPOCHS)]
    lengths = list(map(len, expected))
    assert min(lengths) < max(lengths) > lengths[0]
    model = Recording()
    trainer = fit(model, ByEpoch(), accumulate_grad_batches=4)
    assert model.trained == expected
    assert model.validated == [packed(0)] * EPOCHS
    assert model.validated_after == lengths
    assert trainer.global_step == sum(-(-length // 4) for length in lengths)


@pytest.mark.parametrize("limit", [0.5, 5])
def test_a_limit_applies_to_each_epochs_length(limit):
    model = Recording()
    fit(model, ByEpoch(), limit_train_batches=limit)
    expected = [packed(epoch) for epoch in range(EPOCHS)]
    assert model.trained == [batches[: 5 if limit == 5 else len(batches) // 2] for batches in expected]


def test_batches_that_a_hook_has_shuffled_are_all_used():
    sampler = Shuffled()

    class Shuffling(Recording):
        def on_train_epoch_start(self):
            sampler.shuffle(self.current_epoch)

    model = Shuffling()
    fit(model, sampler)
    assert model.trained == [packed(epoch) for epoch in range(EPOCHS)]


def test_a_distributed_sampler_gets_the_epoch_under_any_name():
    class Pairs:
        def __init__(self, sampler):
            self.base = sampler

        def __iter__(self):
            return iter(BatchSampler(self.base, 2, False))

    model = Recording()
    fit(model, Pairs(DistributedSampler(range(40), num_replicas=2, rank=0)))
    assert len({str(batches) for batches in model.trained}) == EPOCHS


def test_set_epoch_that_needs_more_arguments_is_left_to_the_program():
    class Curriculum(Shuffled):
        def set_epoch(self, epoch, max_epochs):
            self.shuffle(epoch)

    model = Recording()
    fit(model, Curriculum())
    assert model.trained == [packed(0)] * EPOCHS


def test_length_is_read_at_most_twice_an_epoch():
    sampler = Shuffled()
    calls = []

    class Counting(Recording):
        def on_train_epoch_end(self):
            calls.append(sum(call.args[0] is sampler for call in length.call_args_list))

    with mock.patch.object(Shuffled, "__len__", autospec=True, side_effect=Shuffled.__len__) as length:
        fit(Counting(), sampler)
    assert max(after - before for before, after in zip(calls, calls[1:])) <= 2
