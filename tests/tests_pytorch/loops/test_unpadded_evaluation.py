# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import contextlib

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import CatMetric, MeanSquaredError, SpearmanCorrCoef

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import needs_fsdp2, on_ranks
from tests_pytorch.helpers.resumed import Learner
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = [on_linux, pytest.mark.timeout(120)]


class Correlation(SpearmanCorrCoef):
    def update(self, preds, target):
        super().update(preds, target)
        # torchmetrics 0.7 keeps a batch of one sample as a scalar, and then cannot gather it
        self.preds[-1] = torch.atleast_1d(self.preds[-1])
        self.target[-1] = torch.atleast_1d(self.target[-1])


class Measuring(Learner):
    def __init__(self, *sizes):
        super().__init__()
        self.sizes = sizes
        self.errors = torch.nn.ModuleList(MeanSquaredError() for _ in sizes)
        self.correlations = torch.nn.ModuleList(Correlation() for _ in sizes)
        self.all = CatMetric()
        self.register_buffer("offset", torch.ones(()))

    def val_dataloader(self):
        return [DataLoader(torch.arange(float(size)), 2) for size in self.sizes]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", batch.mean(), sync_dist=True)
        self.log("unsynced", batch.square().mean())
        self.log("largest", batch.max(), reduce_fx="max", sync_dist=True)
        self.log("count", float(len(batch)), reduce_fx="sum", sync_dist=True)
        self.errors[dataloader_idx].update(batch, batch % 3)
        self.correlations[dataloader_idx].update(batch, batch % 3)
        self.log("error", self.errors[dataloader_idx])
        self.log("correlation", self.correlations[dataloader_idx])
        self.all.update(1 + batch[:, None].expand(-1, 2))

    def on_validation_epoch_end(self):
        self.log("samples", float(len(self.all.compute())))
        self.all.reset()

    test_dataloader = val_dataloader
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end


def unpadded(ranks, **flags):
    return quiet_trainer(**{
        "devices": ranks,
        "strategy": DDPStrategy(),
        "use_distributed_sampler": "unpadded",
        **flags,
    })


@pytest.mark.parametrize("ranks", [2, 3])
def test_values_equal_one_devices(ranks):
    cases = [("validate", (size,)) for size in (1, 2, 5, 6, 7)] + [("test", (1, 7, 2))]
    expected = [getattr(quiet_trainer(), method)(Measuring(*sizes), verbose=False) for method, sizes in cases]

    def run(_):
        return [getattr(unpadded(ranks), method)(Measuring(*sizes), verbose=False) for method, sizes in cases]

    for found in on_ranks(ranks, run):
        assert found == [[pytest.approx(values) for values in case] for case in expected]


@pytest.mark.parametrize(
    "flags", [{}, {"val_check_interval": 1, "micro_batch_size": "auto", "enable_progress_bar": True}]
)
def test_fit_with_a_rank_that_has_no_validation_batch(flags):
    def run(_):
        def outcome(sampler, size):
            torch.manual_seed(0)
            model = Measuring(size)
            callbacks = [ModelCheckpoint(monitor="mean"), EarlyStopping("mean", patience=9)]
            options = {"max_epochs": 2, "num_sanity_val_steps": 1, "enable_checkpointing": True, **flags}
            unpadded(3, use_distributed_sampler=sampler, callbacks=callbacks, **options).fit(model)
            return model.seen, float(callbacks[0].best_model_score)

        assert outcome("unpadded", 2) == (outcome(True, 3)[0], 0.5)

    on_ranks(3, run)


class Syncing(Measuring):
    def validation_step(self, batch, batch_idx):
        self.log("mean", batch.mean(), sync_dist=True, on_step=True)


class Gathering(Measuring):
    def validation_step(self, batch, batch_idx):
        self.all_gather(batch)


@needs_fsdp2
def test_communication_inside_the_step_is_refused():
    def run(_):
        talking = Measuring(4)
        talking.errors[0].dist_sync_on_step = True
        sharded = type("Sharded", (Measuring,), {"configure_model": lambda self: None})(4)
        for model, flags, reason in [
            (Syncing(4), {}, "logs 'mean' with `on_step=True`"),
            (Gathering(4), {}, "`self.all_gather`"),
            (talking, {}, "dist_sync_on_step"),
            (sharded, {"strategy": ModelParallelStrategy(2, 1)}, "`ModelParallelStrategy` has the ranks communicate"),
        ]:
            with pytest.raises(MisconfigurationException, match=reason):
                unpadded(2, **flags).validate(model)

    on_ranks(2, run)


def test_users_own_padding_is_reported():
    def run(rank):
        loader = DataLoader(data := torch.arange(5.0), sampler=DistributedSampler(data, 2, rank, shuffle=False))
        with (
            pytest.warns(UserWarning, match="`DistributedSampler` of its own")
            if rank == 0
            else contextlib.nullcontext()
        ):
            unpadded(2).validate(Measuring(5), loader, verbose=False)

    on_ranks(2, run)


def test_other_text_is_reported():
    with pytest.warns(UserWarning, match="`use_distributed_sampler='false'` counts as `True`"):
        Trainer(use_distributed_sampler="false")
