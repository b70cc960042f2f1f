# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""By default, logged means and metrics on several ranks equal those of one device."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MaxMetric, MeanMetric, Metric, MetricCollection, SumMetric

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer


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


def test_only_a_set_that_is_padded_gets_other_batches():
    def run(_):
        def shapes(samples, drop_last=False, **flags):
            model = Measuring()
            ddp(2, **flags).validate(model, DataLoader(range(samples), 3, drop_last=drop_last), verbose=False)
            return model.shapes

        return shapes(10), shapes(9), shapes(9, drop_last=True), shapes(9, limit_val_batches=2)

    assert on_ranks(2, run) == [([3, 2], [3, 1, 1], [3], [3, 2])] * 2


def test_padding_that_cannot_be_set_apart_is_reported():
    class Combining(TracedModel):
        def validation_step(self, batch, batch_idx):
            pass

    def run(_):
        loaders = CombinedLoader([DataLoader(range(7), 2), DataLoader(range(8), 2)], "min_size")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ddp(2).validate(Combining(), loaders, verbose=False)
        return sum("they count in logged values" in str(warning.message) for warning in caught)

    assert on_ranks(2, run)[0] == 1
