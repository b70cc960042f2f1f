# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""With manual optimization the batch stays whole, and a step that has stepped an optimizer can still run again."""

import pytest
import torch

from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.activations import ROOMY, Spread, images
from tests_pytorch.helpers.capped import needs_cpu_scaler, on_linux
from tests_pytorch.helpers.devices import only_on
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.steps import fit

pytestmark = pytest.mark.device


class Adversarial(Spread):
    """Its memory runs out from ``tight_from`` on, after the critic's optimizer has stepped."""

    def __init__(self, room, tight_from=0, has_blocks=False, order=(0, 1), accumulation=1):
        super().__init__(ROOMY, has_blocks)
        self.automatic_optimization = False
        self.rooms = lambda batch_idx: room if batch_idx >= tight_from else ROOMY
        self.order = order
        self.accumulation = accumulation

    def on_train_batch_start(self, batch, batch_idx):
        self.net.room = self.rooms(batch_idx)

    def training_step(self, batch, batch_idx):
        losses = (lambda: self.critic(batch).square().mean(), lambda: self.loss(batch))
        for index in self.order:
            optimizer = self.optimizers()[index]
            self.toggle_optimizer(optimizer)
            self.manual_backward(loss := losses[index]())
            if (batch_idx + 1) % self.accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
                self.lr_schedulers()[index].step()
            self.untoggle_optimizer(optimizer)
            self.log(f"loss {index}", loss, sync_dist=True, on_epoch=True)
        return {"latest": loss.detach()}

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters()) for part in (self.critic, self.net)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]


def outcome(model, size, batches=5, **flags):
    found = fit(model, images(batches), size, **flags)
    logged = {name: float(value) for name, value in model.trainer.callback_metrics.items()}
    return found, model.weights, model.global_step, logged, float(torch.rand(1))


@pytest.mark.parametrize("size", ["auto", "whole"])
@pytest.mark.parametrize("has_blocks", [False, True])
@pytest.mark.parametrize(("tight_from", "accumulation"), [(0, 1), (1, 1), (1, 2)])
def test_step_that_may_well_fail_is_undone_with_its_optimizers(tight_from, accumulation, has_blocks, size):
    options = {"has_blocks": has_blocks, "accumulation": accumulation}
    assert outcome(Adversarial(8, tight_from, **options), size) == outcome(Adversarial(ROOMY, **options), None)


@needs_cpu_scaler
def test_with_a_gradient_scaler():
    def run(room, size):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 128, growth_interval=1))
        return outcome(Adversarial(room), size, plugins=plugin), plugin.scaler.get_scale()

    assert run(8, "auto") == run(ROOMY, None)


def test_other_step_is_undone_if_no_optimizer_has_stepped():
    assert outcome(Adversarial(8, 3, order=(1, 0)), "auto") == outcome(Adversarial(ROOMY, order=(1, 0)), None)


@pytest.mark.parametrize(("accumulation", "reason"), [(1, "stepped an optimizer"), (8, "added to the gradients")])
def test_other_step_that_cannot_be_undone_says_why(accumulation, reason):
    with pytest.raises(torch.cuda.OutOfMemoryError, match=f"had {reason}.*which cannot be undone"):
        outcome(Adversarial(8, 3, accumulation=accumulation), "auto")


def test_batch_is_never_split():
    with pytest.raises(torch.cuda.OutOfMemoryError, match="manual optimization never splits it"):
        outcome(Adversarial(0), "auto")


def test_optimizers_step_that_runs_out_under_a_profiler():
    class Once(Adversarial):
        def on_before_optimizer_step(self, optimizer):
            if failures:
                raise failures.pop()

    failures = [torch.cuda.OutOfMemoryError("CUDA out of memory.")]
    assert outcome(Once(ROOMY), "auto", profiler="simple") == outcome(Adversarial(ROOMY), None)


@on_linux
@pytest.mark.timeout(120)
@only_on("cpu")
def test_one_rank_runs_out_alone():
    def run(size, room):
        return outcome(Adversarial(room), size, 8, devices=2, strategy=DDPStrategy(find_unused_parameters=True))

    assert on_ranks(2, lambda rank: run("auto", 8 if rank else ROOMY)) == on_ranks(2, lambda _: run(None, ROOMY))
