# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A job for ``torchrun`` with the recipe of docs/preemption.md.

It writes to the working directory.

"""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging, ExactResume, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger


class Augmented(Dataset):
    def __len__(self):
        return 112

    def __getitem__(self, index):
        return torch.full((8,), index / 112) + torch.randn(8) / 10


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 8))
        self.ballast = nn.Parameter(torch.zeros(500_000), requires_grad=False)  # a save takes long enough to be hit

    def on_train_start(self):
        Path(f"{os.getpid()}.pid").touch()

    def training_step(self, batch):
        time.sleep(0.005)
        loss = (self.net(batch) - batch).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        time.sleep(0.005)
        self.log("val", (self.net(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}]


if __name__ == "__main__":
    seed_everything(0, verbose=False)
    model = Model()
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=6,
        accumulate_grad_batches=3,
        callbacks=[
            ExactResume(seed_samples=True),
            EMAWeightAveraging(decay=0.9),
            ModelCheckpoint("saved", every_n_train_steps=2, save_last=True),
            OnExceptionCheckpoint("saved"),
        ],
        logger=CSVLogger("logs", name="", version=0),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    train = DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=1)
    trainer.fit(model, train, DataLoader(torch.ones(16, 8), batch_size=2, num_workers=1), ckpt_path="last")
    if trainer.is_global_zero:
        torch.save({name: value.tolist() for name, value in model.net.state_dict().items()}, "weights.pt")
