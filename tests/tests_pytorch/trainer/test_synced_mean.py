# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0

import torch
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule, Trainer
from tests_pytorch.helpers.runif import RunIf


class Mean(LightningModule):
    def validation_step(self, batch, batch_idx):
        self.log("mean", batch.mean(), sync_dist=True, batch_size=len(batch))

    def val_dataloader(self):
        return DataLoader(torch.arange(5.0)[self.global_rank :: 2], batch_size=2)


@RunIf(linux_only=True)
def test_synced_mean_of_unequal_counts(tmp_path):
    flags = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork", "use_distributed_sampler": False}
    assert Trainer(default_root_dir=tmp_path, logger=False, **flags).validate(Mean()) == [{"mean": 2.0}]
