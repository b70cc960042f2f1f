# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A small run that saves every step to the working directory, and goes on from any of them."""

from contextlib import suppress

import torch
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import ExactResume, ModelCheckpoint
from tests_pytorch.helpers.traced import quiet_trainer, warnings_with


class Learner(LightningModule):
    """Its weight depends on every sample, on their order, and on torch's random numbers."""

    def __init__(self, loader=None, stop_at=None):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.batch_size = 3
        self.lr = 0.1
        self.seen = []
        self.loader = loader
        self.stop_at = stop_at

    @property
    def weight(self):
        return self.w.item()

    def train_dataloader(self):
        return self.loader() if self.loader else DataLoader(range(12), self.batch_size, shuffle=True)

    def on_train_batch_start(self, batch, batch_idx):
        if self.trainer.fit_loop.total_batch_idx == self.stop_at and not self.trainer.tuning:
            raise InterruptedError

    def forward(self, x):
        return x + torch.rand(()) / 100

    def training_step(self, batch, batch_idx):
        batch = (torch.cat(batch) if isinstance(batch, list) else torch.as_tensor(batch)).reshape(-1)
        self.seen.append(batch.tolist())
        return (self(self.w * torch.ones(len(batch), device=batch.device)) - batch / 12).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)


def fit(model, *callbacks, at=None, seed=None, **flags):
    """Goes on, with another seed, from the checkpoint that is named ``at``."""
    seed_everything(int(at is not None) if seed is None else seed, verbose=False)
    saver = ModelCheckpoint(
        "saved",
        "{step}",
        every_n_train_steps=1,
        save_top_k=-1,
        auto_insert_metric_name=False,
        enable_version_counter=False,
    )
    trainer = quiet_trainer(callbacks=[saver, *callbacks], enable_checkpointing=True, **{"max_epochs": 3, **flags})
    weights_only = torch.__version__ >= "2.13"  # in older ones, some schedulers pickle a method
    with suppress(InterruptedError):
        trainer.fit(model, ckpt_path=None if at is None else f"saved/{at}.ckpt", weights_only=weights_only)
    return model


def inexact_warnings():
    return warnings_with(" resum")


def assert_resumes_exactly(make_model, at, make_callbacks=list, **flags):
    plain = fit(make_model(), *make_callbacks(), **flags)
    with inexact_warnings() as caught:
        whole = fit(make_model(), ExactResume(), *make_callbacks(), **flags)
        resumed = fit(make_model(), ExactResume(), *make_callbacks(), at=at, **flags)
    assert (whole.seen, whole.weight) == (plain.seen, plain.weight), "saving has changed the run"
    assert 0 < len(resumed.seen) < len(whole.seen)
    assert (resumed.seen, resumed.weight, caught) == (whole.seen[-len(resumed.seen) :], whole.weight, [])
    return whole, resumed
