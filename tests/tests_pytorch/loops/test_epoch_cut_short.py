# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from tests_pytorch.helpers.runif import RunIf


def fit(tmp_path, model, ckpt_path=None, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = Trainer(default_root_dir=tmp_path, accelerator="cpu", **quiet, **flags)
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


class CutShort(BoringModel):
    """Ends each epoch at its fourth batch.

    A batch has a gradient of 1 on rank 0, and of 3 on rank 1.

    """

    def __init__(self, expected):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)
        self.expected = expected
        self.gradients = []

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None

    def training_step(self, batch, batch_idx):
        return self.layer.weight.sum() * (1 + 2 * self.global_rank)

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(self.layer.weight.grad.item())

    def on_train_end(self):
        assert self.gradients == self.expected
        assert self.lr_schedulers().last_epoch == self.global_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]


@pytest.mark.parametrize(("accumulation", "gradients"), [(1, [1, 1, 1]), (2, [1, 0.5]), (4, [0.75])])
def test_open_window_is_stepped_and_schedulers_follow_the_steps(tmp_path, accumulation, gradients):
    model = CutShort(gradients * 2)
    trainer = fit(tmp_path, model, max_epochs=2, accumulate_grad_batches=accumulation, limit_val_batches=0)
    assert trainer.global_step == 2 * len(gradients)


@RunIf(linux_only=True)
def test_held_gradients_are_averaged_over_the_ranks(tmp_path):
    flags = {"devices": 2, "strategy": "ddp_fork", "enable_checkpointing": False, "limit_val_batches": 0}
    assert fit(tmp_path, CutShort([1.5, 1.5]), max_epochs=2, accumulate_grad_batches=4, **flags).state.finished
