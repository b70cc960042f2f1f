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
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel


class TwoOptimizers(BoringModel):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.step(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], lr=0.01) for parameter in self.parameters()]


def fit(tmp_path, model, ckpt_path=None, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    Trainer(default_root_dir=tmp_path, **{"max_steps": 20, **quiet, **flags}).fit(model, ckpt_path=ckpt_path)


@pytest.mark.parametrize(
    ("model", "flags", "steps"),
    [
        (TwoOptimizers, {}, [6, 10, 16, 20]),
        (BoringModel, {"accumulate_grad_batches": 3, "limit_train_batches": 4}, [5, 10, 15, 20]),
    ],
)
def test_checkpoint_in_each_interval(tmp_path, model, flags, steps):
    def saved(folder, ckpt_path=None):
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1)
        fit(tmp_path, model(), ckpt_path, callbacks=saver, **flags)
        return sorted(int(path.stem.split("=")[1]) for path in folder.iterdir())

    assert saved(tmp_path / "first") == steps
    assert saved(tmp_path / "second", tmp_path / "first" / f"step={steps[0]}.ckpt") == steps[1:]


@pytest.mark.parametrize(("every", "steps"), [(2, [2, 4, 6, 8]), (4, [2, 6])])
def test_weight_averaging_with_two_optimizers(tmp_path, every, steps):
    average = EMAWeightAveraging(update_every_n_steps=every)
    updates = set()
    note = LambdaCallback(on_train_batch_end=lambda *_: updates.add(average._latest_update_step))
    fit(tmp_path, TwoOptimizers(), callbacks=[average, note], max_steps=8)
    assert sorted(updates) == steps


@pytest.mark.parametrize(
    "flags", [{"limit_train_batches": 2}, {"accumulate_grad_batches": 3}, {"limit_train_batches": 7}]
)
def test_scheduler_frequency_counts_optimizer_steps_across_epochs(tmp_path, flags):
    steps = []

    class Model(BoringModel):
        def configure_optimizers(self):
            (optimizer,), (scheduler,) = super().configure_optimizers()
            return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 6}]

        def lr_scheduler_step(self, *_):
            steps.append(self.global_step)

    fit(tmp_path, Model(), **flags)
    assert steps == [6, 12, 18]
