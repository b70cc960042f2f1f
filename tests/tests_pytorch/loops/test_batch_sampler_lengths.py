# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A batch sampler's ``len()`` may describe the last pass or the next one, or draw a pass in order to count it."""

import itertools
import random

import pytest
import torch
from torch.utils.data import BatchSampler

from lightning.pytorch.callbacks import BatchSizeScheduler
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.packing import SAMPLES, loader, packed
from tests_pytorch.helpers.ranks import fit_as_ranks, on_ranks
from tests_pytorch.helpers.resumed import Learner, assert_resumes_exactly
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer, warnings_with

pytestmark = pytest.mark.long

EPOCHS = 5


class Repacking:
    """Makes its batches as a pass begins.

    Until then its length is that of the pass before.

    """

    def __init__(self, budget=12, passes=0):
        self.budget = budget
        self.passes = passes
        self.batches = packed(0, budget)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.batches = packed(self.passes, self.budget)
        self.passes += 1
        return iter(self.batches)


class Foreseeing(Repacking):
    """Its length is that of the pass that would begin now."""

    def __len__(self):
        return len(packed(self.passes, self.budget))


def lazily(kind):
    def generate(self):
        yield from kind.__iter__(self)

    return type(f"Lazily{kind.__name__}", (kind,), {"__iter__": generate})


KINDS = [Repacking, Foreseeing, lazily(Repacking), lazily(Foreseeing)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("first", "second_is_longer"), [(0, True), (3, False)])
def test_each_epoch_has_all_its_batches_its_last_step_and_its_validation(kind, first, second_is_longer):
    expected = [packed(first + epoch) for epoch in range(EPOCHS)]
    assert len(expected[1]) - len(expected[0]) == (1 if second_is_longer else -1)
    model = TracedModel(loader=lambda _: loader(kind(passes=first)))
    trainer = quiet_trainer(max_epochs=EPOCHS, accumulate_grad_batches=4)
    with warnings_with("len()") as said:
        trainer.fit(model)
    assert ([model.batches(epoch) for epoch in range(EPOCHS)], said) == (expected, [])
    assert model.val_steps == list(itertools.accumulate(-(-len(batches) // 4) for batches in expected))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("at", [3, 20, 30, 31])
def test_resumes_exactly(kind, at):
    assert_resumes_exactly(lambda: Learner(lambda: loader(kind())), at, max_epochs=4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step", [20, 35])
def test_new_budget_loses_no_sample(kind, step):
    model = TracedModel(loader=lambda m: loader(kind(m.max_tokens)))
    model.max_tokens = 12
    quiet_trainer(max_epochs=4, callbacks=BatchSizeScheduler({0: 12, step: 24}, "max_tokens")).fit(model)
    assert [sorted(model.order(epoch)) for epoch in range(4)] == [list(range(SAMPLES))] * 4


class Counting:
    def __len__(self):
        return sum(1 for _ in self)

    def __iter__(self):
        return iter(BatchSampler(torch.randperm(SAMPLES).tolist(), 4, False))


class CountingWithItsOwnGenerator(Counting):
    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        return iter(BatchSampler(self.random.sample(range(SAMPLES), SAMPLES), 4, False))


@pytest.mark.parametrize("kind", [Counting, CountingWithItsOwnGenerator])
@pytest.mark.parametrize("at", [3, 10, 11])
def test_saving_and_resuming_draw_no_pass(kind, at):
    assert_resumes_exactly(lambda: Learner(lambda: loader(kind())), at)


class CountingInPlace(Counting):
    def __init__(self):
        self.batches = packed(0)

    def __iter__(self):
        random.shuffle(self.batches)
        yield from self.batches


@pytest.mark.parametrize("ranks", [1, 2])
def test_counting_does_not_shuffle_the_running_pass(ranks):
    shares = fit_as_ranks(ranks, TracedModel(loader=lambda _: loader(CountingInPlace())))
    assert {index for share in shares for batch in share for index in batch} == set(range(SAMPLES))


def test_a_length_that_a_hook_has_set_is_kept():
    model = TracedModel(loader=lambda _: loader(Counting()))
    model.on_train_epoch_start = lambda: setattr(model.trainer.fit_loop, "max_batches", 3)
    quiet_trainer(max_epochs=1).fit(model)
    assert len(model.batches()) == 3


class Endless:
    """Goes on where it was, and gives the length that an epoch is to have."""

    def __init__(self):
        self.drawn = 0

    def __len__(self):
        return 4

    def __iter__(self):
        while True:
            assert self.drawn < 1000, "an endless pass is being listed"
            self.drawn += 1
            yield [self.drawn % SAMPLES]


class Uncounted(Repacking):
    def __init__(self):
        super().__init__()
        self.batches = []


def test_ranks_share_a_pass_that_is_longer_than_its_length():
    def run(rank):
        models = [TracedModel(loader=lambda _, kind=kind: loader(kind())) for kind in (Endless, Uncounted)]
        with warnings_with("taken for endless") as said:
            for model in models:
                quiet_trainer(max_epochs=3, devices=2, strategy=DDPStrategy()).fit(model)
        assert len(said) == (rank == 0)
        return [[model.order(epoch) for epoch in range(3)] for model in models]

    (endless, uncounted), (others, more) = on_ranks(2, run)
    first, second, third = (sorted(own + other) for own, other in zip(endless, others))
    assert (first, second + third) == ([1, 2, 3, 4], list(range(second[0], second[0] + 8)))
    assert [set(own + other) for own, other in zip(uncounted, more)] == [set(range(SAMPLES))] * 3
