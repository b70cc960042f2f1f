# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Forward and backward hooks that a step registers act once, however often the Trainer runs the step."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import LayerNorm

from tests_pytorch.helpers.blocks import deep, run_out_above
from tests_pytorch.helpers.steps import Stepping, contrastive, cross_entropy, fit, labelled

REGISTER = {
    "forward": lambda layer: layer.register_forward_hook(lambda module, inputs, output: 2 * output),
    "keywords": lambda layer: layer.register_forward_pre_hook(lambda _, a, k: ((2 * a[0],), k), with_kwargs=True),
    "backward": lambda layer: layer.register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],)),
    "parameter": lambda layer: layer.weight.register_hook(lambda gradient: 2 * gradient),
}


def loss(model, batch):
    output = model.net(batch[0])
    run_out_above(model.room, len(output))
    return output.square().mean()


def weights(step, size, kind=Stepping, **flags):
    """Asserts that the run has no warning.

    With ``size``, only eight samples fit.

    """
    model = kind(step, dropout=0)
    model.room = 8 if size else 16
    assert fit(model, labelled(64), size, **flags) == []
    return model.weights


@pytest.mark.parametrize("size", ["auto", 8])
@pytest.mark.parametrize("kind", REGISTER)
def test_hook_that_the_first_step_registers(kind, size):
    def step(model, batch):
        layer = model.net[-1]
        if not hasattr(layer, "is_hooked"):
            REGISTER[kind](layer)
            layer.is_hooked = True
        return loss(model, batch)

    assert weights(step, size) == pytest.approx(weights(step, None), abs=1e-6)


@pytest.mark.parametrize("kind", ["forward", "keywords", "backward"])
def test_hook_that_a_failed_attempt_could_not_remove(kind):
    def step(model, batch):
        handle = REGISTER[kind](model.net[-1])
        value = loss(model, batch)
        handle.remove()
        return value

    assert weights(step, "auto") == pytest.approx(weights(step, None), abs=1e-6)


@pytest.mark.parametrize("kind", ["forward", "keywords"])
def test_replayed_batch_has_the_hooks_that_it_first_had(kind):
    class Hooking(Stepping):
        def on_train_batch_start(self, batch, batch_idx):
            self.is_second = batch_idx % 2
            self.handle = REGISTER[kind](self.net[-1 if self.is_second else 0])

        def on_train_batch_end(self, *_):
            self.handle.remove()

    def step(model, batch):
        output = model.net(batch[0])
        if model.is_second:
            output.register_hook(lambda _: run_out_above(model.room, len(batch[0])))
        return output.square().mean()

    runs = [weights(step, size, Hooking, accumulate_grad_batches=2) for size in ("auto", None)]
    assert runs[0] == pytest.approx(runs[1], abs=1e-6)


def test_hook_from_on_before_zero_grad_outlasts_a_failed_attempt():
    class Hooking(Stepping):
        def on_before_zero_grad(self, optimizer):
            if self.global_step == 0:
                REGISTER["parameter"](self.net[0])

    def step(model, batch):
        output = model.net(batch[0])
        output.register_hook(lambda _: run_out_above(model.room, len(batch[0])))
        return output.square().mean()

    assert weights(step, "auto", Hooking) == pytest.approx(weights(step, None, Hooking), abs=1e-6)


@pytest.mark.parametrize("in_parts", [False, True])
def test_recomputation_has_the_hook_that_the_forward_pass_had(in_parts):
    def run(size, room):
        def step(model, batch):
            with REGISTER["forward"](model.net[1].norm):
                encode = (lambda x: model.in_parts(model.net, x)) if in_parts else model.net
                return contrastive(model, batch, encode)

        model = deep(step, LayerNorm, room, dropout=0)
        assert fit(model, labelled(dtype=torch.float64), size) == []
        return model.weights

    assert run(4 if in_parts else "auto", 200) == pytest.approx(run(None, 10**9), abs=1e-12)


@pytest.mark.parametrize("size", ["auto", 8])
def test_hook_that_is_not_registered_again_is_reported(size):
    outside = SimpleNamespace(is_hooked=False)

    def step(model, batch):
        if not outside.is_hooked:
            REGISTER["parameter"](model.net[0])
            outside.is_hooked = True
        run_out_above(8, len(batch[0]))
        return cross_entropy(model, batch)

    (message,) = fit(Stepping(step, dropout=0), labelled(), size)
    assert "has not registered it again" in message
