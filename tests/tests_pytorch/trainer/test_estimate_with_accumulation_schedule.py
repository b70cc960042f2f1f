# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.demos.boring_classes import BoringModel


def fit(tmp_path, model, ckpt_path=None, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = Trainer(default_root_dir=tmp_path, accelerator="cpu", **quiet, **flags)
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("schedule", [{0: 4, 1: 2}, {1: 3}, {0: 2, 2: 5, 9: 1}])
@pytest.mark.parametrize("max_steps", [-1, 9])
def test_estimate_equals_the_steps_of_the_run(tmp_path, schedule, max_steps):
    class Planning(BoringModel):
        def configure_optimizers(self):
            self.planned = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    flags = {"max_epochs": 3, "max_steps": max_steps, "limit_train_batches": 8, "limit_val_batches": 0}
    trainer = fit(tmp_path, model := Planning(), callbacks=GradientAccumulationScheduler(schedule), **flags)
    assert model.planned == trainer.global_step
