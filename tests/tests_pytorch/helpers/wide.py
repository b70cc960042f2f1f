# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A model for the tests on a device, whose activations really take memory."""

import signal

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import CatMetric, MeanMetric

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.plugins import MixedPrecision
from tests_pytorch.helpers.capped import MIB
from tests_pytorch.helpers.devices import DEVICE
from tests_pytorch.helpers.traced import quiet_trainer

BYTES_PER_SAMPLE = 8 * MIB  # far more than the slack of a real allocator, which reserves 20 MiB at a time
ROOM_FOR_FIVE = 6 * BYTES_PER_SAMPLE


class Ballast(torch.autograd.Function):
    """Saves ``size`` bytes for the backward pass, and computes nothing."""

    @staticmethod
    def forward(ctx, value, size):
        ctx.save_for_backward(value.new_empty(size, dtype=torch.uint8))
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert ctx.saved_tensors
        return gradient, None


class Wide(LightningModule):
    """Keeps ``ballast`` bytes for each sample, on its last rank.

    It gets SIGTERM in the batch ``stop_at``.

    """

    def __init__(self, ballast=0, dropout=0.0, stop_at=None, samples=96):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 1))
        self.data = TensorDataset(torch.randn(samples, 8), torch.randn(samples, 1))
        self.initial = self.weights
        self.mean = MeanMetric(nan_strategy=0.0)
        self.errors = CatMetric(nan_strategy=0.0)
        self.batch_size = 16
        self.ballast = ballast
        self.stop_at = stop_at

    @property
    def weights(self):
        return torch.cat([parameter.detach().cpu().flatten() for parameter in self.parameters()])

    def on_train_batch_start(self, *_):
        if self.trainer.fit_loop.total_batch_idx == self.stop_at:
            signal.raise_signal(signal.SIGTERM)

    def forward(self, x):
        prediction = self.net(x)
        is_last_rank = self.global_rank == self.trainer.world_size - 1
        return Ballast.apply(prediction, len(x) * self.ballast) if is_last_rank and self.ballast else prediction

    def training_step(self, batch):
        errors = (self(batch[0]).float() - batch[1]).square()
        self.mean.update(errors.detach())
        self.errors.update(errors.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return errors.mean()

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def fit(model, precision="32-true", seed=0, ckpt_path=None, **flags):
    seed_everything(seed, verbose=False)
    if precision == "16-mixed":  # the Trainer would take bfloat16 on a CPU, and with it no scaler
        flags["plugins"] = MixedPrecision(precision, DEVICE.name, torch.amp.GradScaler(DEVICE.name, init_scale=256))
    else:
        flags["precision"] = precision
    quiet_trainer(**{"max_epochs": 2, "accumulate_grad_batches": 2, **flags}).fit(model, ckpt_path=ckpt_path)
    return model


def assert_same_training(weights, expected, tolerance=1e-4):
    update = expected.weights - expected.initial
    assert (torch.as_tensor(weights) - expected.weights).norm() <= tolerance * update.norm()
