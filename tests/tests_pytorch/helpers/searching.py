# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Models that run out of memory, really or by pretence, and a finder that searches from any hook."""

import contextlib

import torch
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.tuner import Tuner
from tests_pytorch.helpers.capped import MIB
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer


class Limited(TracedModel):
    """Pretends to run out of memory beyond ``fits`` samples.

    ``tried`` lists the batches of trials.

    """

    def __init__(self, fits, samples=1000, batch_size=2, val_fits=None, **kwargs):
        super().__init__(samples, batch_size, **kwargs)
        self.fits, self.val_fits, self.tried = fits, val_fits or fits, []

    def check(self, stage, batch, fits):
        if self.trainer.tuning:
            self.tried.append((stage, len(batch)))
        if len(batch) > fits:
            raise RuntimeError("CUDA out of memory.")

    def training_step(self, batch, batch_idx):
        self.check("train", batch, self.fits)
        return self.loss(batch) if self.trainer.tuning else super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.check("val", batch, self.val_fits)

    def on_validation_epoch_end(self):
        if not self.trainer.tuning:
            super().on_validation_epoch_end()

    def test_step(self, batch, batch_idx):
        self.check("test", batch, self.fits)
        if not self.trainer.tuning:
            self.events.append(("train", 0, batch_idx, 0, batch.tolist()))

    predict_step = test_step

    def val_dataloader(self):
        return DataLoader(range(self.samples), batch_size=self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader


def at_hook(finder_class, search, hook, when):
    """A subclass that calls its method ``search`` from ``hook`` only, the first time that ``when`` holds."""

    def run(self, trainer, model, *_, **__):
        if not trainer.sanity_checking and not self.runs and when(trainer):
            self.runs += 1
            getattr(self, search)(trainer, model)

    silent = dict.fromkeys(
        ("on_fit_start", "on_validation_start", "on_test_start", "on_predict_start"), lambda *_: None
    )
    return type("AtHook", (finder_class,), {**silent, hook: run, "runs": 0})


def finder_at(hook, when=lambda trainer: True, **options):
    return at_hook(BatchSizeFinder, "scale_batch_size", hook, when)(**options)


class Hungry(Limited):
    """Really takes a MiB for each sample."""

    def __init__(self, **kwargs):
        super().__init__(fits=10**9, **kwargs)

    def check(self, stage, batch, fits):
        super().check(stage, batch, fits)
        torch.ones(len(batch), MIB, dtype=torch.uint8, device=self.device)


class WithState(Limited):
    """Fits 64 samples until its optimizer has state, and 16 from then on.

    Its first gradients overflow.

    """

    def loss(self, batch):
        self.check("train", batch, 16 if self.trainer.optimizers[0].state else 64)
        return 1e36 * super().loss(batch + 100)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def search(model, flags=None, steps=3, **options):
    """Returns the report, after training has gone on at the size found."""
    trainer = quiet_trainer(**{"max_steps": steps, "limit_val_batches": 0, **(flags or {})})
    tuner = Tuner(trainer)
    with model.fake.in_use() if hasattr(model, "fake") else contextlib.nullcontext():
        tuner.scale_batch_size(model, **options)
    trainer.fit(model)
    return tuner.batch_size_report
