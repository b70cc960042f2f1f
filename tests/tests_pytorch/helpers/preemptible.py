# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A job with the manual's recipe, whose argument is "one rank", "ddp" (under ``torchrun``) or "ddp_spawn".

It writes to the working directory.

"""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanSquaredError

from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ExactResume, ModelCheckpoint, OnExceptionCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from tests_pytorch.helpers.devices import DEVICE


class Augmented(Dataset):
    def __len__(self):
        return 112

    def __getitem__(self, index):
        return torch.full((8,), index / 112) + torch.randn(8) / 10


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 8))
        self.frozen = nn.Sequential(*(nn.Linear(1, 1) for _ in range(200))).requires_grad_(False)
        self.ballast = nn.Parameter(torch.zeros(500_000), requires_grad=False)  # a save takes long enough to be hit
        self.error = MeanSquaredError()

    def on_train_start(self):
        Path(f"{os.getpid()}.pid").touch()

    def training_step(self, batch):
        time.sleep(0.005)
        loss = (self.net(batch) - batch).square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        if self.trainer.is_global_zero:
            with open("batches.txt", "a") as file:
                print(self.trainer.fit_loop.total_batch_idx, file=file)
        return loss

    def validation_step(self, batch):
        time.sleep(0.005)
        self.error(self.net(batch), batch)
        self.log("error", self.error)

    def on_fit_end(self):
        if self.trainer.is_global_zero:
            torch.save({name: value.tolist() for name, value in self.net.state_dict().items()}, "weights.pt")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}]


if __name__ == "__main__":
    seed_everything(0, verbose=False)
    launch = sys.argv[1]
    ranks = None if launch == "one rank" else 2
    trainer = Trainer(
        **{**DEVICE.trainer_flags(ranks), **({"strategy": launch} if launch == "ddp_spawn" else {})},
        max_epochs=5,
        accumulate_grad_batches=3,
        val_check_interval=6,
        callbacks=[
            ExactResume(seed_samples=True),
            WeightAveraging(use_buffers=False),  # on an accelerator, torch cannot average an integer buffer
            ModelCheckpoint("saved", every_n_train_steps=3, save_last=True),
            ModelCheckpoint("saved", "best-{step}", monitor="error", enable_version_counter=False),
            OnExceptionCheckpoint("saved"),
        ],
        logger=CSVLogger("logs", name="", version=0),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    train = DataLoader(Augmented(), batch_size=4 if ranks else 8, shuffle=True, **workers)
    trainer.fit(Model(), train, DataLoader(torch.ones(16, 8), batch_size=2, **workers), ckpt_path="last")
