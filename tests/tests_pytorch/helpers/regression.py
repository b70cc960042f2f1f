# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A model in double precision whose steps can be compared closely, and that runs out of memory where it is told to."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError, SumMetric

from lightning.pytorch import LightningModule
from tests_pytorch.helpers.capped import MIB
from tests_pytorch.helpers.traced import quiet_trainer


class Regression(LightningModule):
    """Fails beyond ``fits(self)`` samples, at ``where``: before or after the forward pass, or inside the backward
    pass."""

    def __init__(self, fits=lambda _: 10**9, where="forward", samples=88, noisy=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(3, 5).double(), torch.nn.Linear(5, 1).double()
        self.noise = torch.nn.Sequential(*[torch.nn.BatchNorm1d(5).double(), torch.nn.Dropout()] * noisy)
        self.data = TensorDataset(torch.randn(samples, 3).double(), torch.randn(samples, 1).double())
        self.count, self.error = SumMetric(), MeanSquaredError()
        self.fits, self.where, self.sizes, self.seen = fits, where, [], []

    def trip(self, where, samples):
        if where == self.where and samples > self.fits(self):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    def forward(self, x):
        self.trip("start", len(x))
        hidden = self.first(x.mul_(2))
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.trip("backward", len(x)))  # `second` has its gradients by then
        return self.second(self.noise(hidden).tanh())

    def step(self, batch, prefix):
        x, y = batch
        self.count.update(float(len(x)))
        prediction = self(x)
        loss = (prediction - y).square().mean()
        self.log(f"{prefix}loss", loss, sync_dist=True, on_step=True, on_epoch=True)
        self.log(f"{prefix}samples", float(len(x)), reduce_fx="sum")
        self.log(f"{prefix}largest", y.max(), reduce_fx="max")
        self.trip("forward", len(x))
        return {"loss": loss, "prediction": prediction.detach()}

    def training_step(self, batch, batch_idx):
        outputs = self.step(batch, "")
        self.error(outputs["prediction"], batch[1])
        self.log("error", self.error)
        self.sizes.append(len(batch[0]))
        return outputs

    def validation_step(self, batch, batch_idx):
        return self.step(batch, "val_")

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        prediction = self(batch[0])
        self.trip("forward", len(prediction))
        return prediction, [f"{value:.3f}" for value in batch[1].flatten()]

    def on_train_batch_end(self, outputs, *_):
        logged = sorted(self.trainer.callback_metrics.items())
        self.seen += [float(outputs["loss"]), *outputs["prediction"].flatten().tolist(), *(float(v) for _, v in logged)]

    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=16)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    @property
    def outcome(self):
        tensors = (
            value.full_tensor() if hasattr(value, "full_tensor") else value for value in self.state_dict().values()
        )
        return [*(x for value in tensors for x in value.flatten().tolist()), float(self.count.compute()), *self.seen]


class Tokens(Regression):
    """A sample has from 0 to 3 real tokens, and the loss is their mean."""

    def training_step(self, batch, batch_idx):
        x, y = batch
        return ((self(x) - y).square() * self.tokens(y)).sum() / self.tokens(y).sum()

    def micro_batch_weight(self, batch):
        return self.tokens(batch[1]).sum()

    @staticmethod
    def tokens(y):
        return (2 * y).round().clamp(0, 3)

    def on_train_batch_end(self, *_):
        pass


class Spend(torch.autograd.Function):
    """Really holds memory from the forward pass on, and really takes more in the backward pass."""

    @staticmethod
    def forward(ctx, value, held, later):
        ctx.save_for_backward(torch.ones(len(value) * held, dtype=torch.uint8, device=value.device))
        ctx.later = later
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        torch.ones(len(gradient) * ctx.later, dtype=torch.uint8, device=gradient.device)
        return gradient, None, None


class Spending(Regression):
    def __init__(self, seed, scale=MIB):
        super().__init__()
        rng = random.Random(seed)
        self.costs = [[rng.choice([0, 0, 2, 7, 16]) * scale for _ in range(4)] for _ in range(12)]

    def forward(self, x):
        costs = self.costs[self.trainer.fit_loop.total_batch_idx]
        return Spend.apply(self.second(Spend.apply(self.first(x), *costs[:2]).tanh()), *costs[2:])


def fitted(model, ckpt_path=None, **flags):
    quiet_trainer(**{"max_epochs": 2, **flags}).fit(model, ckpt_path=ckpt_path)
    return model


def close_to(outcome):
    return pytest.approx(outcome, rel=1e-5, abs=1e-9)  # metrics and logged values are in single precision
