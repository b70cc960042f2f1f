# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import MixedPrecision
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(min_torch="2.3.0")


class Skipping(BoringModel):
    def __init__(self, skipped):
        super().__init__()
        self.skipped = skipped

    def training_step(self, batch, batch_idx):
        return None if batch_idx in self.skipped else (self.layer.bias - batch_idx).square().sum()


@pytest.mark.parametrize("skipped", [{3}, {2, 3}, {0, 1, 2, 3}, {7}])
def test_window_is_kept_if_its_last_batch_is_skipped(skipped):
    def bias(*plugins):
        seed_everything(0, verbose=False)
        model = Skipping(skipped)
        flags = {"max_epochs": 1, "limit_train_batches": 8, "limit_val_batches": 0, "accumulate_grad_batches": 4}
        Trainer(accelerator="cpu", barebones=True, plugins=list(plugins), **flags).fit(model)
        return model.layer.bias.tolist()

    assert bias(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))) == bias()
