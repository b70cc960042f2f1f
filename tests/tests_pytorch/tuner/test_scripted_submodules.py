# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A TorchScript submodule keeps its state outside its ``__dict__``, and that state is put back too."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch.tuner import Tuner
from tests_pytorch.helpers.blocks import run_out_above
from tests_pytorch.helpers.steps import Stepping, fit, labelled, quiet_trainer

pytestmark = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
COMPILERS = {
    "script": lambda net: torch.jit.script(net),
    "trace": lambda net: torch.jit.trace(net, torch.ones(2, 4), check_trace=False),
}


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("samples", torch.zeros(()))

    def forward(self, x):
        self.samples = self.samples + len(x)
        return nn.functional.linear(x, self.weight, self.bias)


class Scripted(Stepping):
    batch_size = 16
    lr = 0.1

    def __init__(self, room):
        super().__init__(Scripted.loss)
        self.room = room

    def loss(self, batch):
        output = self.net(batch[0])
        run_out_above(self.room, len(output) * (1 if self.training else 2))
        return output.square().mean()

    def train_dataloader(self):
        return DataLoader(labelled().dataset, self.batch_size)

    val_dataloader = train_dataloader

    def on_before_zero_grad(self, optimizer):
        self.has_stepped = True


@pytest.mark.parametrize("size", ["auto", 8])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_micro_batches(compiler, size):
    def weights(size, room):
        model = Scripted(room)
        model.net = COMPILERS[compiler](nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval()))
        assert fit(model, labelled(), size) == []
        return model.weights

    assert weights(size, 8) == pytest.approx(weights(None, 16), abs=1e-6)


def test_failed_attempt_that_replaces_a_buffer():
    model = Scripted(8)
    model.net = torch.jit.script(Counting())
    assert fit(model, labelled(32), "auto") == []
    assert model.net.samples == 32


@pytest.mark.parametrize(
    ("search", "options"), [("scale_batch_size", {}), ("scale_batch_size", {"mode": "estimate"}), ("lr_find", {})]
)
def test_search(search, options):
    model = Scripted(32)
    model.net = torch.jit.script(nn.Sequential(Counting(), nn.BatchNorm1d(4)))
    before = model.weights
    getattr(Tuner(quiet_trainer(max_epochs=1, num_sanity_val_steps=0)), search)(model, **options)
    assert model.weights == before
    assert all(module.training for module in model.net.modules())
    assert not any(module.training for module in model.net.eval().modules())
