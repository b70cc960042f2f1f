# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A model of repeated blocks on a device that counts the activations which autograd keeps."""

import weakref

import torch
from torch import nn

from tests_pytorch.helpers.steps import Stepping


def run_out_above(limit, amount):
    if amount > limit:
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")


def saves_activations():
    """Returns whether activations are being recomputed or offloaded, which both take hooks for saved tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("They are set."):
            return False
    except RuntimeError:
        return True


class Device:
    def __init__(self, room):
        self.room = room
        self.kept = weakref.WeakSet()

    def spend(self, x):
        device = self

        class Spend(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                run_out_above(device.room, sum(kept.numel() for kept in device.kept) + x.numel())
                device.kept.add(kept := x.detach().clone())
                ctx.save_for_backward(kept)
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                assert ctx.saved_tensors
                return gradient

        return Spend.apply(x)


class Block(nn.Module):
    def __init__(self, device, norm, dropout):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.norm = norm(4)
        self.dropout = nn.Dropout(dropout)
        self.spend = device.spend

    def forward(self, x):
        return x + self.spend(self.dropout(self.norm(self.linear(x)).tanh()))


def deep(step, norm, room, block=Block, dropout=0.1):
    """Each of its eight blocks keeps four numbers for each sample."""
    model = Stepping(step, dtype=torch.float64)
    device = Device(room)
    model.net = nn.Sequential(*(block(device, norm, dropout) for _ in range(8))).double()
    return model
