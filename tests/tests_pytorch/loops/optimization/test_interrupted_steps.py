# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A step that runs out of memory halfway cannot take back what it has switched or written so far."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from lightning.pytorch.callbacks import LambdaCallback
from tests_pytorch.helpers.blocks import deep, run_out_above
from tests_pytorch.helpers.steps import Stepping, contrastive, fit, labelled


@contextmanager
def frozen(model):
    model.net.requires_grad_(False)
    yield
    model.net.requires_grad_(True)


@contextmanager
def without_gradients(model):
    torch.set_grad_enabled(False)
    yield
    torch.set_grad_enabled(True)


@contextmanager
def with_the_teachers_layer(model):
    own = model.net[0]
    model.net[0] = model.teacher[0]
    yield
    model.net[0] = own


@pytest.mark.parametrize("switch", [frozen, without_gradients, with_the_teachers_layer])
def test_switch_without_a_finally_is_set_back(switch):
    def weights(size, room):
        def step(model, batch):
            loss = model.net(batch[0]).square().mean()
            with switch(model):
                other = model.net(batch[0] * model.scale)
                run_out_above(room, len(other))
            return loss + (model.net(batch[0]) - other / 2).square().mean()

        model = Stepping(step, dropout=0)
        assert fit(model, labelled(), size) == []
        return model.weights

    assert weights("auto", 4) == pytest.approx(weights(None, 16), abs=1e-6)


def test_freezing_in_on_before_zero_grad_outlasts_a_failed_attempt():
    class Freezing(Stepping):
        def on_before_zero_grad(self, optimizer):
            self.attention.requires_grad_(False)

    def step(model, batch):
        output = model.net(batch[0])
        output.register_hook(lambda _: run_out_above(8, len(batch[0])))
        return output.mean()

    model = Freezing(step)
    assert fit(model, labelled(16), "auto") == []
    assert not any(parameter.requires_grad for parameter in model.attention.parameters())


UPDATES = {
    "in place": lambda weight: weight.mul_(0.9),
    "through data": lambda weight: weight.data.mul_(0.9),
    "assigned": lambda weight: setattr(weight, "data", 0.9 * weight.data),
}


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_teacher_that_a_whole_batch_updates_twice_is_reported(update, in_parts):
    def step(model, batch):
        UPDATES[update](model.teacher[0].weight)
        return contrastive(model, batch, (lambda x: model.in_parts(model.net, x)) if in_parts else model.net)

    (message,) = fit(deep(step, nn.LayerNorm, 200), labelled(dtype=torch.float64), "auto")
    assert "`teacher.0.weight`, and ran again" in message


def test_weight_that_the_step_could_not_take_back_is_reported():
    def step(model, batch):
        weight = model.net[0].linear.weight.data
        kept = weight.clone()
        weight.zero_()
        loss = contrastive(model, batch)
        weight.copy_(kept)
        return loss

    (message,) = fit(deep(step, nn.LayerNorm, 200), labelled(dtype=torch.float64), "auto")
    assert "`net.0.linear.weight`, and ran again" in message


def test_teacher_in_a_batch_hook_is_updated_once():
    def weights(size, room):
        model = deep(contrastive, nn.LayerNorm, room)
        update = LambdaCallback(on_train_batch_start=lambda *_: UPDATES["in place"](model.teacher[0].weight))
        assert fit(model, labelled(dtype=torch.float64), size, callbacks=[update]) == []
        return model.weights

    assert weights("auto", 200) == weights(None, 10**9)
