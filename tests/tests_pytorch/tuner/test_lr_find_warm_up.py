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
from lightning.pytorch.tuner import Tuner


@pytest.mark.parametrize("hook", ["optimizer_step", "on_train_batch_start"])
def test_optimizer_steps_with_the_reported_rates(tmp_path, hook):
    used = []

    class NotingSGD(torch.optim.SGD):
        def step(self, closure):
            closure()
            used.append(self.param_groups[0]["lr"])

    class WarmUp(BoringModel):
        def warm_up(self, now):
            if now == hook:
                self.trainer.optimizers[0].param_groups[0]["lr"] = (self.global_step + 1) / 500

        def on_train_batch_start(self, batch, batch_idx):
            self.warm_up("on_train_batch_start")

        def optimizer_step(self, *args):
            self.warm_up("optimizer_step")
            super().optimizer_step(*args)

        def configure_optimizers(self):
            return NotingSGD(self.parameters(), lr=0.1)

    tuner = Tuner(Trainer(default_root_dir=tmp_path, max_epochs=1, logger=False))
    finder = tuner.lr_find(WarmUp(), num_training=20, early_stop_threshold=None, update_attr=False)
    assert used == finder.results["lr"]
