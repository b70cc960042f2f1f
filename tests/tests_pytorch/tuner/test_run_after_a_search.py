# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The size that a search finds leaves a run that works."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer


class SmallValidationSet(TracedModel):
    def val_dataloader(self):
        return DataLoader(range(20), self.batch_size, drop_last=True)


@pytest.mark.parametrize("mode", ["power", "binsearch", "estimate"])
@pytest.mark.parametrize(
    ("kind", "flags", "largest"),
    [
        (SmallValidationSet, {}, 20),
        (SmallValidationSet, {"limit_val_batches": 0.5}, 10),
        (TracedModel, {"limit_train_batches": 0.1}, 22),
    ],
)
def test_training_and_validation_keep_a_batch(kind, flags, largest, mode):
    model = kind(samples=200)
    trainer = quiet_trainer(max_epochs=1, **flags)
    assert largest / 2 < Tuner(trainer).scale_batch_size(model, mode=mode) <= largest
    model.events.clear()
    trainer.fit(model)
    assert model.batches()
    assert model.val_seen


@pytest.mark.parametrize("value", ["8", 8.0, [8, 16]])
def test_attribute_that_is_no_int(value):
    model = TracedModel(batch_size=value)
    with pytest.raises(MisconfigurationException, match="`batch_size` is .*, and the batch size finder needs an int"):
        Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(model)
    assert model.batch_size == value


@pytest.mark.parametrize("mode", ["power", "throughput"])
@pytest.mark.parametrize(
    "loader",
    [
        lambda model: DataLoader(range(50), batch_sampler=list(BatchSampler(range(50), model.batch_size, False))),
        lambda model: DataLoader(torch.arange(50), None, sampler=BatchSampler(range(50), model.batch_size, False)),
    ],
)
def test_search_stops_once_a_batch_holds_all_the_data(loader, mode):
    tuner = Tuner(quiet_trainer(max_epochs=1, limit_val_batches=0))
    tuner.scale_batch_size(TracedModel(loader=loader), mode=mode, init_val=8)
    assert max(trial.batch_size for trial in tuner.batch_size_report.trials) <= 64


def test_sweep_overrides_a_warm_up_in_the_last_hook_before_the_step():
    used = []

    class NotingSGD(torch.optim.SGD):
        def step(self, closure):
            closure()
            used.append(self.param_groups[0]["lr"])

    class WarmUp(TracedModel):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["lr"] = 1e-9

        def configure_optimizers(self):
            return NotingSGD(self.parameters(), lr=0.1)

    finder = Tuner(quiet_trainer()).lr_find(WarmUp(), num_training=20, update_attr=False)
    assert used == finder.results["lr"]
