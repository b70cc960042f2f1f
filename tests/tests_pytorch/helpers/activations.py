# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A model whose loss couples its samples, on a device that counts the activations whose memory is still in use."""

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from tests_pytorch.helpers.blocks import run_out_above

ROOMY = 10**9
REPORT = (
    r"weights 0\.\d MiB, gradients 0\.\d MiB, optimizer state \d\.\d MiB, batch 0\.1 MiB,"
    r" activations [1-9].*MiB\. To shrink the activations"
)
ROWS = 256


def images(batches, rows=ROWS):
    return DataLoader(torch.randn(batches, rows, 64, generator=torch.Generator().manual_seed(0)).unbind(), None)


class Tower(nn.Module):
    """Runs out of memory above ``room`` activations of a whole batch.

    Each of its layers keeps three.

    """

    def __init__(self, room, has_blocks, layers, dropout):
        super().__init__()
        self.room = room
        self.most = 0
        self.dropout = dropout
        held = []
        self.held = lambda: held  # a function, so that no rollback reaches it
        self.weights = nn.Parameter(torch.randn(layers, 64, 64) / 8)
        self.blocks = nn.ModuleList(Block(self.layer) for _ in range(layers * has_blocks))

    def keep(self, activation):
        held = self.held()
        held[:] = [pair for pair in held if not pair[0].expired()]
        held.append((StorageWeakRef(activation.untyped_storage()), len(activation) / ROWS))
        self.most = max(self.most, sum(size for _, size in held))
        run_out_above(self.room, sum(size for _, size in held))
        return activation

    def layer(self, x, weight, norm=None):
        hidden = self.keep(x @ weight)
        hidden = self.keep(norm(hidden) if norm else F.layer_norm(hidden, [64]))
        return self.keep(x + F.dropout(F.gelu(hidden), self.dropout))

    def forward(self, x):
        for index, weight in enumerate(self.weights):
            x = self.blocks[index](x, weight) if self.blocks else self.layer(x, weight)
        return x


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x, weight):
        return self.layer(x, weight, self.norm)


class Spread(LightningModule):
    def __init__(self, room, has_blocks=False, layers=24, dropout=0.1):
        super().__init__()
        torch.manual_seed(0)
        self.net = Tower(room, has_blocks, layers, dropout)
        self.critic = nn.Linear(64, 1)

    def loss(self, batch):
        return self.critic(self.net(batch)).std()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    @property
    def weights(self):
        return [x for value in self.state_dict().values() for x in value.flatten()[:300].tolist()]
