# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Datamodules as libraries write them."""

import gc
import warnings
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import BatchSizeFinder, BatchSizeScheduler
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

EXACTLY = {"mode": "binsearch", "margin": 0.0}


class Model(TracedModel):
    """Takes its data from a datamodule."""

    train_dataloader = LightningModule.train_dataloader
    val_dataloader = LightningModule.val_dataloader

    def __init__(self, fits=20):
        super().__init__()
        del self.batch_size
        self.fits = fits

    def training_step(self, batch, batch_idx):
        if len(batch) > self.fits:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return self.loss(batch) if self.trainer.tuning else super().training_step(batch, batch_idx)


class Keeping(LightningDataModule):
    batch_size = 8
    loader = None

    def train_dataloader(self):
        self.loader = self.loader or DataLoader(range(128), self.batch_size)
        return self.loader


class BuiltInSetup(Keeping):
    def setup(self, stage):
        self.train_dataloader()


class Deriving(LightningDataModule):
    batch_size = 32

    def setup(self, stage):
        self.size_per_device = self.batch_size // self.trainer.world_size

    def train_dataloader(self):
        return DataLoader(range(128), self.size_per_device)

    def val_dataloader(self):
        return DataLoader(range(128), self.size_per_device)


class HardCoded(Keeping):
    def train_dataloader(self):
        return DataLoader(range(128), 64)


class Patches:
    """Draws more patches than its dataset has scenes."""

    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __len__(self):
        return max(100 // self.batch_size, 1)

    def __iter__(self):
        return iter([[0] * min(self.batch_size, 100)] * len(self))


class OneScene(Keeping):
    def train_dataloader(self):
        return DataLoader([0], self.batch_size, sampler=[0] * 100)


class OneSceneInBatches(Keeping):
    def train_dataloader(self):
        return DataLoader([0], batch_sampler=Patches(self.batch_size))


def search_and_fit(model, data, by_callback, **flags):
    """Returns the size that was found, and the largest batch of the fit."""
    finder = BatchSizeFinder(**EXACTLY)
    trainer = quiet_trainer(max_epochs=1, callbacks=[finder] * by_callback, **flags)
    found = None if by_callback else Tuner(trainer).scale_batch_size(model, datamodule=data, **EXACTLY)
    trainer.fit(model, datamodule=data)
    return finder.optimal_batch_size if by_callback else found, max(model.sizes())


@pytest.mark.parametrize("by_callback", [False, True])
@pytest.mark.parametrize("kind", [Keeping, BuiltInSetup, Deriving, HardCoded, OneScene, OneSceneInBatches])
def test_size_that_was_found_is_the_one_that_runs(kind, by_callback):
    assert search_and_fit(Model(), kind(), by_callback) == (20, 20)


@pytest.mark.parametrize("kind", [OneScene, OneSceneInBatches])
def test_size_is_at_most_what_the_sampler_draws(kind):
    assert search_and_fit(Model(fits=1000), kind(), by_callback=False) == (100, 100)


def test_size_that_setup_splits_among_ranks():
    def run(_):
        return search_and_fit(Model(), Deriving(), by_callback=True, devices=2, strategy=DDPStrategy())

    assert on_ranks(2, run) == [(41, 20)] * 2


@pytest.mark.parametrize("kind", [BuiltInSetup, Deriving])
def test_scheduler_resizes_them_too(kind):
    model = Model(fits=100)
    quiet_trainer(max_steps=4, callbacks=[BatchSizeScheduler({1: 4, 3: 6})]).fit(model, datamodule=kind())
    assert model.sizes() == [kind.batch_size, 4, 4, 6]


def test_hook_that_derives_its_size_is_left_alone():
    class Halving(Keeping):
        def train_dataloader(self):
            return DataLoader(range(128), self.batch_size // 2)

    assert search_and_fit(Model(), Halving(), by_callback=False) == (41, 20)


@pytest.mark.parametrize("kind", [Keeping, BuiltInSetup])
def test_kept_loader_is_as_it_was_if_nothing_fits(kind):
    data = kind()
    with pytest.warns(UserWarning, match="No batch size fits"):
        Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(Model(fits=0), datamodule=data)
    assert (data.batch_size, data.train_dataloader().batch_size) == (8, 8)


@pytest.mark.parametrize("declares", [True, False])
def test_loader_that_cannot_be_resized_is_refused(declares):
    class Batches(list):
        batch_size = 8 if declares else None

    class Listed(Keeping):
        def train_dataloader(self):
            return Batches(torch.arange(128).split(8))

    data = Listed()
    with pytest.raises(MisconfigurationException, match="hook ignores `batch_size`"):
        Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(Model(), datamodule=data, max_trials=3)
    assert data.batch_size == 8


def test_estimate_says_nothing_of_clipping():
    model = Model()
    model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Tuner(quiet_trainer(gradient_clip_val=1.0)).scale_batch_size(model, datamodule=Keeping(), mode="estimate")
    assert [str(each.message) for each in caught if "clip" in str(each.message)] == []


def test_earlier_run_takes_no_memory_in_a_trial():
    earlier = Model()
    quiet_trainer(max_steps=1).fit(earlier, datamodule=Keeping())
    weight = weakref.ref(earlier.layer.weight)
    del earlier
    model = Model()
    alive = []
    model.on_train_start = lambda: alive.append(weight() is not None)
    gc.disable()
    try:
        Tuner(quiet_trainer()).scale_batch_size(model, datamodule=Keeping(), max_trials=1)
    finally:
        gc.enable()
    assert alive == [False]


def test_rates_in_the_wrong_order_are_refused():
    with pytest.raises(ValueError, match="`min_lr` must not be above `max_lr`"):
        Tuner(quiet_trainer()).lr_find(Model(), datamodule=Keeping(), min_lr=1, max_lr=1e-3, update_attr=False)


def test_missing_private_name_is_explained(monkeypatch):
    def run(_):
        monkeypatch.delattr(torch._C, "_dispatch_get_all_op_names")
        with pytest.raises(RuntimeError, match="search on several ranks relies on a private name that torch 2"):
            search_and_fit(Model(), Deriving(), by_callback=True, devices=2, strategy=DDPStrategy())
        return True

    if torch.__version__ < "2.6":
        pytest.skip("collectives are not overridden")
    assert on_ranks(2, run) == [True, True]
