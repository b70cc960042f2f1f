# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from torchmetrics.retrieval import RetrievalMAP

from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.blocks import run_out_above
from tests_pytorch.helpers.capped import needs_cpu_scaler, on_linux
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.resumed import Learner
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = [pytest.mark.long, on_linux, pytest.mark.timeout(120)]


class Skipping(Learner):
    """Has three batches on each rank, and skips those for which ``skips(rank, epoch, batch_idx)`` holds."""

    def __init__(self, skips):
        super().__init__()
        self.skips = skips
        self.mean = MeanMetric()
        self.epochs = []

    def train_dataloader(self):
        return DataLoader(torch.arange(6.0) + 10 * self.global_rank, 2)

    def training_step(self, batch, batch_idx):
        if self.skips(self.global_rank, self.current_epoch, batch_idx):
            return None
        self.mean.update(batch)
        self.log("metric", self.mean, on_step=False, on_epoch=True)
        self.log("epoch_only", batch.mean(), on_step=False, on_epoch=True, sync_dist=True)
        self.log("both", batch.mean(), on_step=True, on_epoch=True, sync_dist=True)
        return (self.w - batch / 20).square().mean()

    def on_train_epoch_end(self):
        values = self.trainer.callback_metrics
        self.epochs.append([values[name].item() for name in ("metric", "epoch_only", "both_epoch")])


def fit(model, ranks, **flags):
    options = {"devices": ranks, "strategy": DDPStrategy(), "use_distributed_sampler": False, "max_epochs": 3}
    quiet_trainer(micro_batch_size="auto", **options, **flags).fit(model)
    return model


@pytest.mark.parametrize("ranks", [2, 3])
def test_an_epochs_values_are_those_of_the_batches_that_ran(ranks):
    def skips(rank, epoch, batch_idx):
        return [rank == 1, rank == batch_idx, rank == 0][epoch]

    expected = []
    for epoch in range(3):
        means = [10 * r + 2 * i + 0.5 for r in range(ranks) for i in range(3) if not skips(r, epoch, i)]
        expected.append(pytest.approx([sum(means) / len(means)] * 3))
    assert on_ranks(ranks, lambda _: fit(Skipping(skips), ranks).epochs, seconds=40) == [expected] * ranks


@needs_cpu_scaler
def test_a_rank_may_skip_before_its_gradient_scaler_has_scaled_a_loss():
    def run(_):
        def weight(**flags):
            return fit(Skipping(lambda rank, _, batch_idx: (rank, batch_idx) == (1, 0)), 2, **flags).weight

        return weight(plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4))), weight()

    for scaled, plain in on_ranks(2, run):
        assert scaled == pytest.approx(plain)


class Retrieving(Learner):
    def __init__(self, room):
        super().__init__(lambda: DataLoader(torch.arange(16.0), 4))
        self.room = room
        self.precision = RetrievalMAP()

    def training_step(self, batch, batch_idx):
        run_out_above(self.room, len(batch))
        self.precision.update(batch.sin(), batch % 3 == 0, indexes=batch.long() % 2)
        self.log("precision", self.precision, on_step=False, on_epoch=True)
        return (self.w - batch / 20).square().mean()


def test_a_metric_that_keeps_each_update_syncs_when_ranks_split_differently():
    def precision(room):
        trainer = quiet_trainer(micro_batch_size="auto", devices=2, strategy=DDPStrategy(), max_epochs=1)
        trainer.fit(Retrieving(room))
        return trainer.callback_metrics["precision"].item()

    for split, whole in on_ranks(2, lambda rank: (precision(2 if rank else 4), precision(4)), seconds=40):
        assert split == pytest.approx(whole)
