# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch
from torch.optim import lr_scheduler

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.demos.boring_classes import BoringModel


def warm_up_and_cosine(optimizer, lr):
    phases = lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 6, lr / 10)
    return lr_scheduler.SequentialLR(optimizer, phases, [2])


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer, lr: lr_scheduler.CosineAnnealingLR(optimizer, 8, eta_min=lr / 10),
        lambda optimizer, lr: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, eta_min=lr / 10),
        lambda optimizer, lr: lr_scheduler.ExponentialLR(optimizer, 0.9),
        lambda optimizer, lr: lr_scheduler.OneCycleLR(optimizer, lr, total_steps=10),
        lambda optimizer, lr: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, min_lr=lr / 20),
        warm_up_and_cosine,
    ],
)
def test_schedule_is_that_of_a_run_which_starts_with_the_found_rate(tmp_path, schedule):
    class Model(BoringModel):
        def training_step(self, batch, batch_idx):
            self.log("constant", 1.0)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
            return [optimizer], [{"scheduler": schedule(optimizer, self.lr), "interval": "step", "monitor": "constant"}]

    def fit(lr, *callbacks):
        seed_everything(0, verbose=False)
        model = Model()
        model.lr = lr
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(
            default_root_dir=tmp_path, max_steps=8, limit_val_batches=0, callbacks=list(callbacks), **quiet
        )
        trainer.fit(model)
        return model.lr, trainer.optimizers[0].param_groups[0]["lr"]

    found, last = fit(
        1.0, LearningRateFinder(min_lr=1e-4, max_lr=0.1, num_training_steps=60, early_stop_threshold=None)
    )
    assert found < 0.1
    assert last == pytest.approx(fit(found)[1])
