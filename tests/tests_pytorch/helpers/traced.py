# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A small model that writes down what the Trainer does with it.

A sample is its own index.

"""

import os
import pickle
import warnings
import zlib
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from tests_pytorch.helpers.devices import DEVICE


def quiet_trainer(ranks=None, **kwargs):
    """Returns a Trainer for the tests' device, and with ``ranks`` for DDP."""
    defaults = {
        **DEVICE.trainer_flags(ranks),
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    flags = {**defaults, **kwargs}
    if flags["devices"] > 1 and "enable_progress_bar" not in kwargs and (bar := _progress_bar()) is not None:
        callbacks = flags.get("callbacks") or []
        flags.update(
            enable_progress_bar=True, callbacks=[*(callbacks if isinstance(callbacks, list) else [callbacks]), bar()]
        )
    return Trainer(**flags)


@contextmanager
def warnings_with(text):
    """Yields a list that afterwards holds the warnings which contain ``text``."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if text in str(warning.message)]


def _progress_bar():
    """Only rank 0 has a bar, so each test on several ranks takes one or none.

    ``BAR=rich`` chooses for all.

    """
    bars = {"none": None, "tqdm": TQDMProgressBar, "rich": RichProgressBar if find_spec("rich") else None}
    turn = zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").rpartition("::")[2].encode()) % len(bars)
    return bars[os.environ.get("BAR") or list(bars)[turn]]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from range(self.samples)


class TracedModel(LightningModule):
    def __init__(self, samples=64, batch_size=8, loader=None, val_batches=2):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        torch.nn.init.ones_(self.layer.weight)
        torch.nn.init.zeros_(self.layer.bias)
        self.samples, self.batch_size, self.loader, self.val_batches = samples, batch_size, loader, val_batches
        self.events = []

    def loss(self, batch):
        return self.layer(batch.float().reshape(-1, 1) / 100).square().mean()

    def training_step(self, batch, batch_idx):
        self.events.append(("train", self.current_epoch, batch_idx, self.global_step, batch.tolist()))
        return self.loss(batch)

    def on_validation_start(self):
        self.val_seen = []

    def validation_step(self, batch, batch_idx):
        self.val_seen += batch.tolist()
        self.log("val_loss", self.loss(batch))

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.events.append(("val", self.current_epoch, self.global_step, self.val_seen))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return self.loader(self) if self.loader else DataLoader(range(self.samples), batch_size=self.batch_size)

    def val_dataloader(self):
        return DataLoader(range(self.val_batches))

    @property
    def val_steps(self):
        return [event[2] for event in self.events if event[0] == "val"]

    def batches(self, epoch=None):
        return [event[-1] for event in self.events if event[0] == "train" and epoch in (None, event[1])]

    def sizes(self, epoch=None):
        return [len(batch) for batch in self.batches(epoch)]

    def order(self, epoch=None):
        return [sample for batch in self.batches(epoch) for sample in batch]


class _SendBack(Callback):
    def __init__(self, folder, names):
        self.folder, self.names = folder, names

    def on_train_end(self, trainer, pl_module):
        values = {name: getattr(pl_module, name) for name in self.names}
        values["weights"] = [value.tolist() for value in pl_module.state_dict().values()]
        Path(self.folder, f"rank{trainer.global_rank}.pkl").write_bytes(pickle.dumps(values))


def fit_on_ranks(model, folder, ranks=2, names=("events",), ckpt_path=None, callbacks=(), **kwargs):
    """Fits in real processes, and returns each rank's weights and attributes ``names``."""
    kwargs.setdefault("strategy", "ddp_fork")
    trainer = quiet_trainer(devices=ranks, callbacks=[*callbacks, _SendBack(folder, names)], **kwargs)
    trainer.fit(model, ckpt_path=ckpt_path)
    return [pickle.loads(Path(folder, f"rank{rank}.pkl").read_bytes()) for rank in range(ranks)]
