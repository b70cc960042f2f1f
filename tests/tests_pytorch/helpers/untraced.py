# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A run with every kind of state that a search could disturb, and a record of all that can be seen of it."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import CatMetric, MeanMetric

from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.loggers.logger import DummyLogger
from tests_pytorch.helpers.traced import quiet_trainer

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


class Noisy(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.rng.random()
        return index, (torch.rand(40) + noise).float()


class Busy(LightningModule):
    """Runs out of memory, after its backward pass, beyond the batch size of 4 that it starts with."""

    def __init__(self, manual=False, lazy=False, loader="plain", compiled=False):
        super().__init__()
        self.automatic_optimization, self.loader_kind, self.batch_size, self.lr = not manual, loader, 4, 0.01
        first = nn.LazyLinear(40) if lazy else nn.Linear(40, 40)
        self.net = nn.Sequential(first, nn.BatchNorm1d(40), nn.Dropout(), nn.Linear(40, 40), nn.Linear(40, 40))
        self.net[4].weight = self.net[3].weight
        self.frozen = nn.BatchNorm1d(40).eval()
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.mean, self.all, self.val_mean = MeanMetric(), CatMetric(), MeanMetric()
        self.data, self.generator, self.cached = Noisy(), torch.Generator().manual_seed(1), None
        if compiled:
            self.net.compile(backend="eager", dynamic=False)

    def loss(self, batch):
        self.seen = self.seen + 1
        return (self.frozen(self.net(batch[1])) * self.seen).square().mean() / 100

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean(loss.detach())
        self.all.update(loss.detach())
        self.log("mean", self.mean, on_epoch=True)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        if self.automatic_optimization:
            return loss
        self.toggle_optimizer(self.optimizers())
        self.manual_backward(loss)
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()
        self.untoggle_optimizer(self.optimizers())
        return loss

    def on_after_backward(self):
        if self.batch_size > 4:
            raise torch.cuda.OutOfMemoryError

    def on_train_epoch_end(self):
        self.log("sum", self.all.compute().sum())
        self.all.reset()

    def validation_step(self, batch, batch_idx):
        self.val_mean.update(self.loss(batch))
        self.log("val", self.val_mean)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=30)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self):
        if self.loader_kind == "cached":
            options = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
            self.cached = self.cached or DataLoader(self.data, 4, **options)
            return self.cached
        kind = StatefulDataLoader if self.loader_kind == "stateful" else DataLoader
        workers = int(self.loader_kind == "workers")
        return kind(self.data, self.batch_size, shuffle=True, generator=self.generator, num_workers=workers)

    def val_dataloader(self):
        return DataLoader(torch.utils.data.Subset(self.data, range(8)), self.batch_size)


def plain(value):
    """``value`` in a form that ``==`` compares bit for bit."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, (list, tuple)) else copy.copy(value)


class Logs(DummyLogger):
    def __init__(self, record):
        super().__init__()
        self.record = record

    def log_metrics(self, metrics, step):
        self.record.append(("log", step, metrics))


class Witness(Callback):
    def __init__(self):
        self.record = []

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        modes = [module.training for module in model.modules()]
        self.record.append((trainer.global_step, batch_idx, plain(batch), modes, plain(trainer.callback_metrics)))

    def on_validation_end(self, trainer, model):
        self.record.append(("val", trainer.global_step, plain(trainer.callback_metrics)))

    def on_train_end(self, trainer, model):
        self.record.append(plain(trainer._checkpoint_connector.dump_checkpoint(weights_only=False)))
        self.record.append((torch.rand(1).item(), random.random(), np.random.rand()))
        model.record = self.record


def prepare(finder, model_options, **flags):
    seed_everything(0, verbose=False)
    witness = Witness()
    flags = {"max_epochs": 2, "val_check_interval": 3, "log_every_n_steps": 1, **flags}
    callbacks = [witness] if finder is None else [finder, witness]
    return Busy(**model_options), {"callbacks": callbacks, "logger": Logs(witness.record), **flags}


def record_of(finder=None, model_options=None, before_fit=None, ckpt_path=None, **flags):
    model, flags = prepare(finder, model_options or {}, **flags)
    trainer = quiet_trainer(**flags)
    if before_fit is not None:
        before_fit(trainer, model)
    trainer.fit(model, ckpt_path=ckpt_path)
    assert finder is None or finder.runs == 1
    return model.record
