# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset


class GrowingModel(BoringModel):
    """Fits 16 samples in its first epoch, and 4 from then on."""

    batch_size = 2

    def training_step(self, batch, batch_idx):
        if len(batch) > (4 if self.current_epoch else 16):
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(batch, batch_idx)

    def train_dataloader(self):
        return DataLoader(RandomDataset(32, 96), batch_size=self.batch_size)


class EachEpoch(BatchSizeFinder):
    def on_fit_start(self, *_):
        self.found, self.steps = [], []

    def on_train_epoch_start(self, trainer, pl_module):
        self.scale_batch_size(trainer, pl_module)
        self.found.append(self.optimal_batch_size)
        assert self.found == [16, 4, 4][: len(self.found)]

    def on_train_epoch_end(self, trainer, pl_module):
        self.steps.append(trainer.global_step)


@pytest.mark.parametrize("max_steps", [-1, 1000])
def test_search_at_each_epoch_runs_trials_and_training_goes_on(tmp_path, max_steps):
    finder = EachEpoch(max_trials=5)
    trainer = Trainer(
        default_root_dir=tmp_path,
        max_epochs=3,
        max_steps=max_steps,
        limit_val_batches=1,
        callbacks=finder,
        logger=False,
    )
    trainer.fit(GrowingModel())
    assert finder.found == [16, 4, 4]
    assert finder.steps == [6, 30, 54]


@pytest.mark.parametrize(("mode", "batch_size"), [("power", 2), ("binsearch", 8)])
@pytest.mark.parametrize(
    "hook",
    [
        "on_train_epoch_start",
        "on_train_batch_start",
        "on_train_batch_end",
        "on_validation_start",
        "on_validation_batch_end",
        "on_validation_end",
        "on_train_epoch_end",
    ],
)
def test_every_epoch_has_each_sample_once(tmp_path, hook, batch_size, mode):
    samples = {0: [], 1: [], 2: []}
    validated = []

    class Model(BoringModel):
        def training_step(self, batch, batch_idx):
            if len(batch) > (4 if finder.is_searching and batch_size > 4 else 16):
                raise RuntimeError("CUDA out of memory.")
            assert self.training
            if not finder.is_searching:
                samples[self.current_epoch] += batch[:, 0].int().tolist()
            return super().training_step(batch, batch_idx)

        def on_validation_end(self):
            assert not self.training
            validated.extend([] if finder.is_searching else [self.current_epoch])

        def train_dataloader(self):
            return DataLoader(torch.arange(48.0)[:, None].expand(-1, 32), batch_size=self.batch_size)

    class Once(BatchSizeFinder):
        is_searching = has_searched = False

        def on_fit_start(self, *_):
            pass

        def search(self, trainer, model, *_):
            is_due = trainer.current_epoch == 1 and ("train_batch" not in hook or trainer.fit_loop.batch_idx == 2)
            if is_due and not self.has_searched:
                self.is_searching = self.has_searched = True
                self.scale_batch_size(trainer, model)
                self.is_searching = False

    finder = Once(mode, margin=0)
    setattr(finder, hook, finder.search)
    model = Model()
    model.batch_size = batch_size
    flags = {"limit_val_batches": 1, "num_sanity_val_steps": 0, "logger": False, "enable_checkpointing": False}
    trainer = Trainer(default_root_dir=tmp_path, max_epochs=3, callbacks=finder, **flags)
    trainer.fit(model)
    assert (samples, validated) == (dict.fromkeys(range(3), list(range(48))), [0, 1, 2])
    assert trainer.train_dataloader.batch_size == (4 if batch_size > 4 else 16)


def test_search_keeps_the_open_window_and_the_logged_values(tmp_path):
    class Model(GrowingModel):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_epoch=True, batch_size=1)
            return super().training_step(batch, batch_idx)

        def train_dataloader(self):
            return DataLoader(torch.ones(8, 32), batch_size=self.batch_size)

    class InAWindow(BatchSizeFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            if batch_idx == 0:
                self.scale_batch_size(trainer, pl_module)

    def run(*callbacks):
        torch.manual_seed(0)
        model = Model()
        flags = {"limit_val_batches": 0, "logger": False, "accumulate_grad_batches": 2}
        trainer = Trainer(default_root_dir=tmp_path, max_epochs=1, callbacks=list(callbacks), **flags)
        trainer.fit(model)
        return model.layer.weight.tolist(), trainer.callback_metrics["index_epoch"]

    assert run(InAWindow(max_trials=1)) == run()
