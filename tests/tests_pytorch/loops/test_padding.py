# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""By default, logged means and metrics on several ranks equal those of one device."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics import CatMetric, MaxMetric, MeanMetric, Metric, MetricCollection, SumMetric

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader, RebatchedLoader
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer, warnings_with


class Listing(Metric):
    """Keeps one item for each batch, as detection metrics do."""

    def __init__(self):
        super().__init__()
        self.add_state("items", [], dist_reduce_fx=None)

    def update(self, batch):
        self.items.append(batch.sum())

    def compute(self):
        return torch.stack(self.items).sum()


class Summing(Callback):
    def __init__(self):
        self.total = SumMetric()

    def on_validation_batch_end(self, trainer, model, outputs, batch, *_):
        self.total.update(batch)

    def on_validation_epoch_end(self, trainer, model):
        model.log("in a callback", self.total.compute())
        self.total.reset()


class Measuring(TracedModel):
    def __init__(self):
        super().__init__()
        self.group = MetricCollection({"mean": MeanMetric(), "same": MeanMetric(), "max": MaxMetric()})
        self.listed = Listing()
        self.loose = {"values": CatMetric()}
        self.shapes = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.shapes.append(len(batch))
        self.all_gather(batch)
        batch = batch.float()
        self.log("value", batch.square().mean(), sync_dist=True, batch_size=len(batch))
        self.log("sum", batch.sum(), sync_dist=True, reduce_fx="sum")
        self.log("both", batch.mean(), sync_dist=True, on_step=True, batch_size=len(batch))
        self.listed.update(batch)
        self.loose["values"].update(batch)
        if dataloader_idx == 0:
            self.group.update(batch)
            self.log_dict(self.group)

    def on_validation_epoch_end(self):
        self.log("listed", self.listed.compute())
        self.log("count", float(self.loose["values"].compute().numel()))
        self.listed.reset()
        self.loose["values"].reset()


def ddp(ranks, **flags):
    return quiet_trainer(devices=ranks, strategy=DDPStrategy(), **flags)


def values(trainer, loaders, method="validate"):
    model = Measuring()
    if method == "fit":
        trainer.fit(model, DataLoader(range(6)), loaders)
    else:
        trainer.validate(model, loaders, verbose=False)
    return {name: float(value) for name, value in trainer.callback_metrics.items() if "_step" not in name}


@pytest.mark.parametrize("ranks", [2, 3])
def test_values_equal_one_devices(ranks):
    programs = [
        lambda: DataLoader(range(1, 8), 2),
        lambda: DataLoader(range(1, 12), 64),
        lambda: DataLoader(range(5, 6), 2),
        lambda: DataLoader(torch.arange(1, 8).reshape(7, 1), batch_size=None),
        lambda: DataLoader(range(20), 2, sampler=range(3, 14)),
        lambda: [DataLoader(range(1, 8), 2), DataLoader(range(3, 8), 3)],
    ]
    runs = [(make, "validate", {}) for make in programs]
    runs.append((programs[0], "fit", {"max_epochs": 2, "num_sanity_val_steps": 2}))
    runs.append((programs[1], "validate", {"micro_batch_size": "auto"}))

    def outcomes(make_trainer):
        return [values(make_trainer(callbacks=Summing(), **flags), make(), method) for make, method, flags in runs]

    for found in on_ranks(ranks, lambda _: outcomes(lambda **flags: ddp(ranks, **flags))):
        for own, expected in zip(found, outcomes(quiet_trainer)):
            assert own == pytest.approx(expected)


class ByLength(BatchSampler):
    """Sorts its sampler's indices in each pass."""

    def __iter__(self):
        return iter(BatchSampler(sorted(self.sampler, key=lambda index: index % 5), self.batch_size, self.drop_last))


class Prepared(BatchSampler):
    """Makes its batches once, and keeps no sampler."""

    def __init__(self, sampler, size):
        self.batches = list(BatchSampler(sorted(sampler, reverse=True), size, False))

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class Budgeted(BatchSampler):
    """Gives the ranks different numbers of batches."""

    def __init__(self, sampler, budget):
        self.sampler = sampler
        self.budget = budget

    def __len__(self):
        return sum(1 for _ in self)

    def __iter__(self):
        batch = []
        for index in self.sampler:
            if batch and sum(each % 2 * 8 + 1 for each in [*batch, index]) > self.budget:
                yield batch
                batch = []
            batch.append(index)
        yield batch


class Unsized(ByLength):
    def __len__(self):
        raise TypeError


class Hooked(Measuring):
    """Builds its loader in the hook, where Lightning records the arguments of a batch sampler."""

    def __init__(self, make):
        super().__init__()
        self.val_dataloader = make


class Apart(Hooked):
    """Does not communicate in its step."""

    def validation_step(self, batch, batch_idx):
        self.loose["values"].update(batch)
        self.log("value", batch.float().square().mean(), sync_dist=True, batch_size=len(batch))

    def on_validation_epoch_end(self):
        self.log("count", float(self.loose["values"].compute().numel()))
        self.loose["values"].reset()


def batched(kind, *args, indices=range(3, 14), **options):
    return lambda: DataLoader(range(20), batch_sampler=kind(indices, *args), **options)


@pytest.mark.parametrize("ranks", [2, 3])
def test_values_equal_one_devices_with_a_batch_sampler_that_takes_a_sampler(ranks):
    programs = [
        (Hooked, batched(ByLength, 4, False)),
        (Hooked, batched(ByLength, 2, False, num_workers=1, persistent_workers=True)),
        (Hooked, batched(Prepared, 4)),
        (Hooked, batched(Unsized, 4, False)),
        (Hooked, batched(Budgeted, 9, indices=[7])),
        (Apart, batched(Budgeted, 9)),
    ]

    def outcomes(make_trainer):
        found = []
        for kind, make in programs:
            trainer = make_trainer(max_epochs=2, num_sanity_val_steps=2)
            trainer.fit(kind(make))
            found.append({
                name: float(value) for name, value in trainer.callback_metrics.items() if name != "both_step"
            })
        return found

    expected = outcomes(quiet_trainer)
    for found in on_ranks(ranks, lambda _: outcomes(lambda **flags: ddp(ranks, **flags))):
        assert found == list(map(pytest.approx, expected))


def test_a_loader_can_be_used_again_and_shows_its_batch_sampler():
    class Predicting(TracedModel):
        def predict_step(self, batch):
            return batch

    def run(_):
        loaders = CombinedLoader([DataLoader(range(11), batch_sampler=ByLength(range(11), 4, False))], "sequential")
        counts = [values(ddp(2), loaders)["count"] for _ in range(2)]
        size = loaders.flattened[0].batch_sampler.batch_size
        return counts, size, len(ddp(2).predict(Predicting(), loaders))

    assert on_ranks(2, run) == [([11, 11], 4, 3)] * 2


def test_ranks_agree_whether_a_loader_is_changed():
    def run(rank):
        sized = Apart(lambda: DataLoader(range(7 + rank), 4))
        cut = Apart(batched(Budgeted, 9))
        runs = [ddp(2).validate(sized, verbose=False), ddp(2, limit_val_batches=3).validate(cut, verbose=False)]
        return [values["count"] for (values,) in runs]

    first, second = on_ranks(2, run, seconds=30)
    assert first == second
    assert first[0] == 8


def test_only_a_set_that_is_padded_gets_other_batches():
    def run(_):
        def shapes(samples, drop_last=False, **flags):
            model = Measuring()
            ddp(2, **flags).validate(model, DataLoader(range(samples), 3, drop_last=drop_last), verbose=False)
            return model.shapes

        full = [shapes(samples, drop_last=True) for samples in (9, 11)]
        return shapes(10), shapes(9), *full, shapes(9, limit_val_batches=2)

    assert on_ranks(2, run) == [([3, 2], [3, 1, 1], [3], [3, 3], [3, 2])] * 2


def test_padding_that_cannot_be_set_apart_is_reported():
    class Idle(TracedModel):
        def validation_step(self, batch, batch_idx):
            pass

    class Fetching(TracedModel):
        def validation_step(self, dataloader_iter):
            next(dataloader_iter)

    class Backwards(DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    def run(_):
        def reports(loader, kind=Idle):
            with warnings_with("they count in logged values") as said:
                ddp(2).validate(kind(), loader, verbose=False)
            return len(said)

        odd = range(7)
        return {
            "combined": reports(CombinedLoader([DataLoader(odd, 2), DataLoader(range(8), 2)], "min_size")),
            "fetching": reports(DataLoader(odd, 2), Fetching),
            "fetching dealt batches": reports(DataLoader(odd, batch_sampler=[[0], [1], [2]]), Fetching),
            "fetching single samples": reports(DataLoader(odd, batch_size=None), Fetching),
            "rebatched": reports(RebatchedLoader(DataLoader(odd, 2))),
            "another order": reports(DataLoader(odd, 2, sampler=Backwards(odd, 2, 0))),
            "full batches": reports(DataLoader(odd, 2, drop_last=True)),
            "not: dropped": reports(DataLoader(odd, 3, drop_last=True)),
            "not: even": reports(DataLoader(range(8), 2), Fetching),
            "not: set apart": reports(DataLoader(odd, 2)),
        }

    reported = on_ranks(2, run)[0]
    assert reported == {name: 0 if name.startswith("not") else 1 for name in reported}
