# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""However the ranks are seeded, and whether or not a sampler shards itself, an epoch has each sample once."""

import random
from itertools import cycle, islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning.pytorch.callbacks import ExactResume, LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.resumed import Learner, fit, inexact_warnings
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer, warnings_with

ALL = list(range(24))
SUBSET = ALL[6:]


class Indices:
    def __init__(self, indices, generator=None):
        self.indices = list(indices)
        self.generator = generator

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.indices if self.generator is None else self.generator.sample(self.indices, len(self)))


class Chunks:
    """A batch sampler that takes no sampler."""

    def __init__(self, indices, trainer=None, drop_last=False):
        self.indices = indices
        self.trainer = trainer
        self.batch_size = 4
        self.drop_last = drop_last

    def __len__(self):
        return len(BatchSampler(self.indices, self.batch_size, self.drop_last))

    def __iter__(self):
        return iter(BatchSampler(self.indices, self.batch_size, self.drop_last))


class Batches(BatchSampler):
    pass


def ddp(ranks=2, **flags):
    return {"devices": ranks, "strategy": DDPStrategy(), **flags}


def by_rank(model):
    return random.Random(model.global_rank)


def shard(model, indices=ALL):
    return Indices(indices[model.global_rank :: model.trainer.world_size], by_rank(model))


LOADERS = {
    "own generator": (ALL, lambda m: DataLoader(ALL, 3, sampler=Indices(ALL, by_rank(m)))),
    "global generator": (ALL, lambda m: DataLoader(ALL, 3, sampler=Indices(ALL, random))),
    "subset": (SUBSET, lambda m: DataLoader(ALL, 3, sampler=SubsetRandomSampler(SUBSET))),
    "workers": (SUBSET, lambda m: DataLoader(ALL, 3, sampler=SubsetRandomSampler(SUBSET), num_workers=1)),
    "shard": (ALL, lambda m: DataLoader(ALL, 3, sampler=shard(m))),
    "shard of a subset": (SUBSET, lambda m: DataLoader(ALL, batch_sampler=Batches(shard(m, SUBSET), 3, False))),
    "shuffled in batches": (ALL, lambda m: DataLoader(ALL, batch_sampler=Batches(Indices(ALL, by_rank(m)), 3, False))),
    "distributed subset": (
        ALL[:18],
        lambda m: DataLoader(ALL, batch_sampler=Batches(DistributedSampler(ALL[:18]), 3, False)),
    ),
    "holds the trainer": (ALL, lambda m: DataLoader(ALL, batch_sampler=Chunks(ALL, m.trainer))),
    "sharded batches": (ALL, lambda m: DataLoader(ALL, batch_sampler=Chunks(shard(m)))),
    "shuffled batches": (ALL, lambda m: DataLoader(ALL, batch_sampler=Chunks(Indices(ALL, by_rank(m))))),
}


@pytest.mark.parametrize(("ranks", "mode"), [(2, True), (3, "unpadded")])
def test_each_sample_once_in_training_and_validation(ranks, mode):
    def run(rank):
        random.seed(rank)
        torch.manual_seed(rank)
        seen = {}
        for name, (_, make) in LOADERS.items():
            model = TracedModel(loader=make)
            model.val_dataloader = model.train_dataloader
            with warnings_with("different indices") as said:
                quiet_trainer(max_epochs=2, use_distributed_sampler=mode, **ddp(ranks)).fit(model)
            assert said == [], name
            seen[name] = [model.order(0), model.order(1), *(event[-1] for event in model.events if event[0] == "val")]
        return seen

    shares = on_ranks(ranks, run)
    for name, (expected, _) in LOADERS.items():
        passes = [sorted(sum(by_each, [])) for by_each in zip(*(own[name] for own in shares))]
        assert passes == [expected] * 4, name
    assert shares[0]["subset"][0] != shares[0]["subset"][1]


def test_short_shard_is_padded_and_a_small_draw_is_no_shard():
    def run(rank):
        torch.manual_seed(rank)
        uneven = TracedModel(loader=lambda m: DataLoader(ALL, 4, sampler=shard(m, ALL[:17])))
        drawn = TracedModel(loader=lambda _: DataLoader(range(999), sampler=RandomSampler(range(999), num_samples=4)))
        for model in (uneven, drawn):
            quiet_trainer(max_epochs=1, **ddp()).fit(model)
        return uneven.order(), drawn.order()

    (first, drawn), (second, _) = on_ranks(2, run)
    assert (set(first + second), len(first), len(second), len(drawn)) == (set(range(17)), 9, 9, 2)


def test_shards_that_overlap_are_reported():
    def run(rank):
        model = TracedModel(loader=lambda _: DataLoader(ALL, sampler=ALL[8 * rank :][:16]))
        with warnings_with("samplers give different indices") as said:
            quiet_trainer(max_epochs=1, **ddp()).fit(model)
        return len(said)

    assert on_ranks(2, run) == [1, 0]


def test_hook_may_change_the_sampler_and_read_the_loader_on_one_rank():
    def run(rank):
        def start_epoch(trainer, _):
            sampler.indices = ALL[trainer.current_epoch + 1 :][:8]
            if rank == 0:
                next(iter(trainer.train_dataloader))

        sampler = Indices(ALL[:8], random.Random(rank))
        model = TracedModel(loader=lambda _: DataLoader(ALL, 2, sampler=sampler))
        quiet_trainer(max_epochs=2, callbacks=[LambdaCallback(on_train_epoch_start=start_epoch)], **ddp()).fit(model)
        return model.order(0), model.order(1)

    assert [sorted(first + second) for first, second in zip(*on_ranks(2, run))] == [ALL[1:9], ALL[2:10]]


@pytest.mark.parametrize(("method", "hook"), [("validate", "on_validation_start"), ("predict", "on_predict_start")])
def test_hook_that_starts_an_evaluation_may_change_the_sampler(method, hook):
    def run(_):
        sampler = Indices(ALL[:8])
        model = TracedModel()
        seen = []
        model.validation_step = model.predict_step = lambda batch: seen.extend(batch.tolist())
        change = LambdaCallback(**{hook: lambda *_: setattr(sampler, "indices", ALL[8:16])})
        getattr(quiet_trainer(callbacks=[change], **ddp()), method)(model, DataLoader(ALL, 2, sampler=sampler))
        return seen

    assert sorted(sum(on_ranks(2, run), [])) == ALL[8:16]


def test_rank_draws_by_its_own_weights():
    def run(rank):
        sampler = WeightedRandomSampler([index % 12 < 8 if rank else index % 12 > 3 for index in ALL], 24)
        model = TracedModel(loader=lambda _: DataLoader(ALL, 2, sampler=sampler))
        quiet_trainer(max_epochs=3, **ddp()).fit(model)
        return [index for index in model.order() if not sampler.weights[index]]

    assert on_ranks(2, run) == [[], []]


class Windows:
    """Each pass takes the next eight indices, by a cursor in an object of its own."""

    def __init__(self):
        self.cursor = SimpleNamespace(start=0)

    def __len__(self):
        return 8

    def __iter__(self):
        self.cursor.start += 8
        return iter(ALL[self.cursor.start - 8 : self.cursor.start])


class Cycling(Windows):
    def __init__(self):
        self.indices = cycle(ALL)

    def __iter__(self):
        return islice(self.indices, 8)


@pytest.mark.parametrize("kind", [Windows, Cycling])
def test_comparing_the_ranks_does_not_use_up_a_pass(kind):
    def run(_):
        model = TracedModel(loader=lambda _: DataLoader(ALL, 2, sampler=kind()))
        quiet_trainer(max_epochs=3, **ddp()).fit(model)
        return [model.order(epoch) for epoch in range(3)]

    assert [sorted(first + second) for first, second in zip(*on_ranks(2, run))] == [ALL[:8], ALL[8:16], ALL[16:]]


def test_sampler_that_only_one_rank_has():
    def run(rank):
        model = TracedModel(loader=lambda _: DataLoader(ALL, 2, sampler=Indices(ALL) if rank else None))
        quiet_trainer(max_epochs=1, **ddp()).fit(model)
        return len(model.order())

    assert on_ranks(2, run, seconds=20) == [12, 12]


def test_padded_shards_are_reported_under_unpadded():
    def run(rank):
        with warnings_with("shards itself and pads") as said:
            trainer = quiet_trainer(use_distributed_sampler="unpadded", **ddp())
            trainer.validate(TracedModel(), DataLoader(ALL[:7], 2, sampler=[*ALL[:7], 0][rank::2]), verbose=False)
        return len(said)

    assert on_ranks(2, run) == [1, 0]


@pytest.mark.parametrize(
    ("name", "exact"), [("subset", False), ("workers", False), ("subset", True), ("own generator", True)]
)
def test_ranks_that_are_seeded_apart_resume_at_their_next_samples(name, exact):
    def run(rank):
        def seen(**options):
            model = Learner(lambda: LOADERS[name][1](model))
            reseed = LambdaCallback(on_fit_start=lambda *_: torch.manual_seed(rank + 10 * options.get("at", 0)))
            return fit(model, reseed, *[ExactResume()] * exact, seed=0, **options, **ddp()).seen

        whole = seen()
        for at in (5, 1):  # a resumed run overwrites the later checkpoints
            with inexact_warnings() as said:
                resumed = seen(at=at)
            compared = None if exact else 1  # later epochs follow the random state, which only `ExactResume` keeps
            assert (resumed[:compared], said) == (whole[at:][:compared], [])

    on_ranks(2, run)


class Prepared(Chunks):
    """Makes its batches as it is built."""

    def __init__(self, indices, drop_last):
        super().__init__(indices, drop_last=drop_last)
        self.batches = list(super().__iter__())

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("ranks", [1, 2])
def test_prediction_loses_no_tail_and_adds_nothing_to_a_subset(ranks):
    def run(_):
        model = TracedModel()
        model.predict_step = lambda batch: batch.tolist()
        samplers = (Chunks(ALL[:10], drop_last=True), Prepared(ALL[:10], drop_last=True), Batches(ALL[3:8], 2, True))
        trainer = quiet_trainer(**ddp() if ranks > 1 else {})
        return [sum(trainer.predict(model, DataLoader(ALL[:10], batch_sampler=each)), []) for each in samplers]

    assert [sorted(sum(shares, [])) for shares in zip(*on_ranks(ranks, run))] == [ALL[:10], ALL[:10], ALL[3:8]]
