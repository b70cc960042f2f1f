# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_epoch_start"])
def test_dataloader_rebuilt_in_mid_epoch_is_used_in_that_epoch(tmp_path, hook):
    sizes = []

    class Model(BoringModel):
        batch_size = 8

        def rebuild(self, *_):
            if self.global_step == 3:
                self.batch_size = 4
                self.trainer.fit_loop._combined_loader = None
                self.trainer.fit_loop.setup_data()

        def on_train_batch_start(self, batch, batch_idx):
            assert batch_idx == len(sizes)
            sizes.append(len(batch))

        def train_dataloader(self):
            return DataLoader(RandomDataset(32, 64), batch_size=self.batch_size)

    model = Model()
    setattr(model, hook, model.rebuild)
    trainer = Trainer(default_root_dir=tmp_path, max_epochs=1, val_check_interval=3, limit_val_batches=1, logger=False)
    trainer.fit(model)
    assert sizes == [8] * 3 + [4] * (trainer.num_training_batches - 3)
    assert len(sizes) > 8
