# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import itertools
import multiprocessing
import random
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler, WeightedRandomSampler

from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar, TQDMProgressBar
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.resizing import Resizing, SizedStatefulStream, StatefulStream
from tests_pytorch.helpers.traced import Stream, TracedModel, fit_on_ranks, quiet_trainer

given = pytest.importorskip("hypothesis").given
settings = pytest.importorskip("hypothesis").settings
st = pytest.importorskip("hypothesis.strategies")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


class PythonShuffle(Sampler):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(random.sample(range(self.samples), self.samples))

    def __len__(self):
        return self.samples


SAMPLERS = {
    "sequential": lambda n: {},
    "shuffled": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda n: {"sampler": WeightedRandomSampler([1.0] * n, n)},
    "distributed": lambda n: {"sampler": DistributedSampler(range(n), 1, 0)},
    "custom": lambda n: {"sampler": PythonShuffle(n)},
}


def loader(sampler="shuffled", kind=DataLoader, **options):
    return lambda model: kind(range(model.samples), model.batch_size, **SAMPLERS[sampler](model.samples), **options)


def fit(model, **flags):
    seed_everything(0, verbose=False)
    quiet_trainer(**{"max_epochs": 1, **flags}).fit(model)
    return model


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_epoch_start", "on_validation_end"])
def test_epoch_goes_on_with_the_new_size(hook):
    model = fit(Resizing({3: 5}, hook), max_epochs=2, val_check_interval={"steps": 3})
    assert model.sizes(0) == [8] * 3 + [5] * 8
    assert model.sizes(1) == [5] * 12 + [4]
    assert model.order() == list(range(64)) * 2
    assert [event[2] for event in model.events if event[0] == "train"] == [*range(11), *range(13)]
    assert model.lengths == [8] * 3 + [11] * 8 + [13] * 13
    assert model.val_steps == list(range(3, 25, 3))


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    samples=st.integers(9, 40),
    size=st.integers(1, 9),
    changes=st.dictionaries(st.integers(1, 6), st.integers(1, 9), min_size=1, max_size=3),
    accumulate=st.integers(1, 3),
    sampler=st.sampled_from(list(SAMPLERS)),
    kind=st.sampled_from([DataLoader, StatefulDataLoader]),
    drop_last=st.booleans(),
)
def test_each_sample_once_in_the_order_it_would_have_had(samples, size, changes, accumulate, sampler, kind, drop_last):
    control = fit(TracedModel(samples, size, loader(sampler, kind)))
    model = Resizing(changes, samples=samples, batch_size=size, loader=loader(sampler, kind, drop_last=drop_last))
    fit(model, accumulate_grad_batches=accumulate)

    expected, left = [], samples
    while left:
        size = changes.get(len(expected) // accumulate, size)
        if drop_last and left < size:
            break
        expected.append(min(size, left))
        left -= expected[-1]
        if drop_last and left < size:  # the batch was known to be the last
            break
    assert model.sizes() == expected
    assert model.order() == control.order()[: sum(expected)]
    assert model.val_steps == [-(-len(expected) // accumulate)]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("persistent", [False, True])
def test_prefetching_workers_lose_nothing_and_are_shut_down(kind, persistent):
    options = {"kind": kind, "num_workers": 2, "persistent_workers": persistent}
    control = fit(TracedModel(loader=loader(**options)), max_epochs=2)
    before, workers = set(multiprocessing.active_children()), []
    count = LambdaCallback(on_train_batch_start=lambda *_: workers.append(set(multiprocessing.active_children())))
    model = fit(Resizing({10: 5, 12: 7}, loader=loader(**options)), max_epochs=2, callbacks=count)
    assert model.order() == control.order()
    assert model.sizes(1) == [8, 8, 5, 5, 7, 7, 7, 7, 7, 3]
    assert max(len(alive - before) for alive in workers) == 2


def test_same_loader_object_with_persistent_workers():
    cached = DataLoader(range(64), 8, shuffle=True, num_workers=1, persistent_workers=True)
    model = fit(Resizing({3: 8}, loader=lambda _: cached), max_epochs=2)
    assert sorted(model.order(0)) == sorted(model.order(1)) == list(range(64))


@pytest.mark.parametrize(("announced", "sizes"), [(False, [8] * 4 + [5] * 2), (True, [8] * 3 + [5] * 3)])
def test_endless_sampler(announced, sizes):
    """It is read one batch ahead, which only a recorded order can take back."""

    class Endless(Sampler):
        def __iter__(self):
            return (index % 64 for index in itertools.count())

    model = Resizing({3: 5}, loader=lambda m: DataLoader(range(64), m.batch_size, sampler=Endless()))
    announce = LambdaCallback(on_train_start=lambda trainer, _: trainer.reload_dataloaders())
    fit(model, max_steps=6, callbacks=[announce] if announced else [])
    assert (model.sizes(), model.order()) == (sizes, list(range(sum(sizes))))


def test_two_ranks_keep_their_shards(tmp_path):
    flags = {"max_epochs": 2, "names": ["events"], "val_check_interval": {"steps": 2}}
    control = fit_on_ranks(TracedModel(loader=loader()), tmp_path, **flags)
    ranks = fit_on_ranks(Resizing({2: 5}, "on_validation_epoch_start", loader=loader()), tmp_path, **flags)
    for rank, expected in zip(ranks, control):
        batches, before = ([e[-1] for e in run["events"] if e[0] == "train"] for run in (rank, expected))
        assert [len(batch) for batch in batches[:6]] == [8, 8, 5, 5, 5, 1]
        assert sum(batches, []) == sum(before, [])


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start", "on_train_epoch_start"])
@pytest.mark.parametrize("workers", [0, 1])
def test_change_before_the_first_batch_equals_starting_with_that_size(hook, workers):
    class Early(Resizing):
        def change(self, *_, **__):
            super().change()

    control = fit(TracedModel(20, 5, loader(num_workers=workers)), max_epochs=2)
    model = fit(Early({0: 5}, hook, samples=20, loader=loader(num_workers=workers)), max_epochs=2)
    assert model.events == control.events


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_epoch_start", "on_train_batch_end"])
def test_change_between_epochs(hook):
    control, model = fit(TracedModel(loader=loader()), max_epochs=2), Resizing({8: 16}, hook, loader=loader())
    assert fit(model, max_epochs=2).sizes() == [8] * 8 + [16] * 4
    assert model.order() == control.order()


@pytest.mark.parametrize(
    ("flags", "sizes", "checks"),
    [
        ({"val_check_interval": 0.5}, [8, 8] + [4] * 12, [7, 14]),
        ({"limit_train_batches": 5}, [8, 8, 4, 4, 4], [5]),
        ({"limit_train_batches": 0.5}, [8, 8, 4, 4, 4, 4], [6]),
        ({"accumulate_grad_batches": 3}, [8] * 6 + [4] * 4, [4]),
    ],
)
def test_flags_follow_the_new_length(flags, sizes, checks):
    model = fit(Resizing({2: 4}), **flags)
    assert (model.sizes(), model.val_steps) == (sizes, checks)


def test_interval_longer_than_the_new_epoch():
    with pytest.warns(UserWarning, match="now has 2 batches, fewer than `val_check_interval=6`"):
        assert fit(Resizing({1: 32}), max_epochs=2, val_check_interval=6).val_steps == [3, 5]


@pytest.mark.parametrize(("size", "drop_last"), [(5, False), (50, True)])
def test_epoch_scheduler_steps_once_and_a_planned_one_warns(size, drop_last):
    class Scheduled(Resizing):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, self.trainer.estimated_stepping_batches)
            return [optimizer], [self.scheduler]

    model = Scheduled({3: size}, loader=loader(drop_last=drop_last))
    with pytest.warns(UserWarning, match=f"= 16 steps, but .* takes {4 if drop_last else 24}. Set the batch size"):
        fit(model, max_epochs=2)
    assert model.scheduler.last_epoch == len(model.val_steps) == 2


@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
def test_progress_bar_total(kind):
    bar, totals = kind(), []
    note = LambdaCallback(on_train_batch_end=lambda *_: totals.append(bar.train_progress_bar.total))
    fit(Resizing({3: 5}), enable_progress_bar=True, callbacks=[bar, note])
    assert totals == [8] * 3 + [11] * 8


def test_validation_loader_is_reloaded_only_on_request():
    class Both(TracedModel):
        def on_train_batch_end(self, *_):
            self.val_batches += 1
            self.trainer.reload_dataloaders(train=self.global_step == 1, val=self.global_step == 2)

    model = fit(Both(24), val_check_interval=1)
    assert [len(event[-1]) for event in model.events if event[0] == "val"] == [2, 4, 4]


@pytest.mark.parametrize(("val", "sizes"), [(False, [32] * 2), (True, [4] * 16)])
def test_validation_loader_that_was_passed_stays_whole(val, sizes):
    class Passed(TracedModel):
        def on_train_epoch_start(self):
            self.batch_size = 4
            self.trainer.reload_dataloaders(val=val)

        def validation_step(self, batch, batch_idx):
            found.append(len(batch))

    found = []
    quiet_trainer(max_epochs=1).fit(Passed(), DataLoader(range(64), 32), DataLoader(range(64), 32))
    assert found == sizes


class SizedStream(Stream):
    def __len__(self):
        return self.samples


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda m: DataLoader(range(20 if m.batch_size == 5 else 64), m.batch_size), "length has changed"),
        (lambda m: DataLoader(Stream(20), m.batch_size), "iterable dataset without"),
        (lambda m: StatefulDataLoader(SizedStream(20), m.batch_size), "dataset has no `state_dict"),
    ],
)
def test_position_that_cannot_be_carried(make, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fit(Resizing({1: 5}, loader=make))
    (message,) = (str(w.message) for w in caught if "reloaded" in str(w.message))
    assert "starts from its first batch, at `batch_idx=1`" in message
    assert reason in message
    assert (model.sizes(), sorted(model.order()[8:]), model.val_steps) == ([8, 5, 5, 5, 5], list(range(20)), [5])


@pytest.mark.parametrize("stream", [StatefulStream, SizedStatefulStream])
@pytest.mark.parametrize("workers", [0, 2])
def test_stateful_stream_carries_its_state(stream, workers):
    model = fit(Resizing({3: 5}, loader=lambda m: StatefulDataLoader(stream(64), m.batch_size, num_workers=workers)))
    assert sorted(model.order()) == list(range(64))
    assert model.sizes()[:6] == [8, 8, 8, 5 if stream is SizedStatefulStream else 8, 5, 5]  # 8 was read ahead
    assert model.val_steps == [len(model.sizes())]


def test_stream_without_a_length_changes_at_once_after_an_earlier_request():
    announce = LambdaCallback(on_train_start=lambda trainer, _: trainer.reload_dataloaders())
    model = Resizing({3: 5}, loader=lambda m: StatefulDataLoader(StatefulStream(64), m.batch_size))
    fit(model, callbacks=announce)
    assert (model.sizes(), model.order()) == ([8] * 3 + [5] * 8, list(range(64)))


class Unseeded(PythonShuffle):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(self.samples), self.samples))


class OwnGenerator(PythonShuffle):
    def __init__(self, samples):
        self.samples, self.indices, self.generator = samples, list(range(samples)), random.Random()

    def __iter__(self):
        self.generator.shuffle(self.indices)
        yield from self.indices


@pytest.mark.parametrize(("sampler", "workers", "before"), [(OwnGenerator, 1, 3), (Unseeded, 0, 1), (Unseeded, 1, 3)])
def test_order_that_no_global_seed_gives(sampler, workers, before):
    """What workers were given of an order that was not recorded is trained on at the old size."""
    model = Resizing(
        {1: 4}, loader=lambda m: DataLoader(range(64), m.batch_size, sampler=sampler(64), num_workers=workers)
    )
    fit(model)
    assert model.sizes() == [8] * before + [4] * (16 - 2 * before)
    assert sorted(model.order()) == list(range(64))


class Ahead(DataLoader):
    def __iter__(self):
        yield from list(super().__iter__())


@pytest.mark.parametrize("workers", [0, 1])
def test_loader_that_reads_ahead_loses_nothing(workers):
    make = loader(kind=Ahead, num_workers=workers)
    model = fit(Resizing({3: 5}, loader=make), max_epochs=2)
    assert model.sizes(0) == [8] * 3 + [5] * 8
    assert model.order() == fit(TracedModel(loader=make), max_epochs=2).order()


@pytest.mark.parametrize(("mode", "batches"), [("max_size_cycle", 11), ("min_size", 5), ("max_size", 11)])
def test_combined_loader(mode, batches):
    class Pairs(Resizing):
        def training_step(self, batch, batch_idx):
            self.events.append([None if part is None else part.tolist() for part in batch.values()])
            return self.loss(batch["long"])

    def make(m):
        parts = {"long": DataLoader(range(64), m.batch_size), "short": DataLoader(range(32), m.batch_size)}
        return CombinedLoader(parts, mode)

    long, short = zip(*fit(Pairs({3: 5}, loader=make), limit_val_batches=0).events)
    assert len(long) == batches
    assert sum(long, []) == list(range(24 + 5 * (batches - 3)))
    assert sum(short[:5], []) == list(range(32))


def test_dataloader_iter():
    class Manual(Resizing):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], 0)

    assert fit(Manual({3: 5})).sizes() == [8] * 3 + [5] * 8


def test_private_recipe():
    class Recipe(TracedModel):
        def on_validation_epoch_start(self):
            self.batch_size = 5
            self.trainer.fit_loop._combined_loader = None
            self.trainer.fit_loop.setup_data()

    model = fit(Recipe(), val_check_interval=3)
    assert (model.sizes(), model.order()) == ([8] * 3 + [5] * 8, list(range(64)))


def test_error_in_the_hook_is_the_users_own():
    with pytest.raises(ValueError, match="batch_size should be a positive"):
        fit(Resizing({3: -1}))
    assert "__old__init__" not in vars(DataLoader)


def test_outside_fit():
    trainer, model = quiet_trainer(max_epochs=1), Resizing({0: 5}, "on_validation_epoch_start")
    for call in (trainer.reload_dataloaders, lambda: trainer.validate(model), trainer.reload_dataloaders):
        with pytest.raises(MisconfigurationException, match="during `trainer.fit"):
            call()


@pytest.mark.parametrize("sampler", list(SAMPLERS))
@pytest.mark.parametrize("drop_last", [False, True])
def test_run_without_a_reload_draws_what_the_bare_loader_draws(sampler, drop_last):
    model = fit(TracedModel(20, 8, loader(sampler, drop_last=drop_last)), limit_val_batches=0)
    after_fit = torch.get_rng_state()
    seed_everything(0, verbose=False)
    assert model.batches() == [batch.tolist() for batch in loader(sampler, drop_last=drop_last)(model)]
    assert torch.equal(after_fit, torch.get_rng_state())
    assert model.trainer.fit_loop.state_dict()["state_dict"] == {}
