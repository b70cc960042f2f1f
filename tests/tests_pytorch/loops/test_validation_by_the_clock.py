# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import time
from types import SimpleNamespace

from lightning.pytorch import Trainer, loops
from lightning.pytorch.demos.boring_classes import BoringModel
from tests_pytorch.helpers.runif import RunIf


def fit(tmp_path, model, ckpt_path=None, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = Trainer(default_root_dir=tmp_path, accelerator="cpu", **quiet, **flags)
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


class Timed(BoringModel):
    """Each batch takes a second on the loops' clock, and a little less on rank 1."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.now = 0.0
        self.validated = []
        clock = SimpleNamespace(**{**vars(time), "monotonic": lambda: self.now})
        for module in (loops.fit_loop, loops.training_epoch_loop, loops.evaluation_loop):
            monkeypatch.setattr(module, "time", clock)

    def training_step(self, batch, batch_idx):
        self.now += 1 - self.global_rank / 1000
        return super().training_step(batch, batch_idx)

    def on_validation_end(self):
        self.validated.append(self.global_step)

    def on_train_end(self):
        assert self.validated == [10, 20, 30]


FLAGS = {"val_check_interval": {"seconds": 10}, "check_val_every_n_epoch": None, "limit_val_batches": 1}


def test_reloads_do_not_restart_the_clock(tmp_path, monkeypatch):
    flags = {"max_epochs": 8, "limit_train_batches": 4, "reload_dataloaders_every_n_epochs": 1}
    assert fit(tmp_path, Timed(monkeypatch), **flags, **FLAGS).global_step == 32


@RunIf(linux_only=True)
def test_ranks_validate_at_the_same_step(tmp_path, monkeypatch):
    flags = {"devices": 2, "strategy": "ddp_fork", "enable_checkpointing": False}
    assert fit(tmp_path, Timed(monkeypatch), max_epochs=1, **flags, **FLAGS).state.finished
