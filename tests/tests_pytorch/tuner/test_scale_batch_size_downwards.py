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
from lightning.pytorch.tuner import Tuner


class LimitedModel(BoringModel):
    """Runs out of memory beyond ``fits`` samples."""

    def __init__(self, fits, batch_size):
        super().__init__()
        self.fits, self.batch_size = fits, batch_size

    def training_step(self, batch, batch_idx):
        if len(batch) > self.fits:
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(batch, batch_idx)

    def train_dataloader(self):
        return DataLoader(RandomDataset(32, 48), batch_size=self.batch_size)


def _search(tmp_path, model, **kwargs):
    trainer = Trainer(default_root_dir=tmp_path, max_epochs=1, limit_val_batches=0, logger=False)
    return Tuner(trainer).scale_batch_size(model, margin=0, **kwargs)


@pytest.mark.parametrize(("mode", "least"), [("power", 10), ("binsearch", 20)])
@pytest.mark.parametrize(("batch_size", "init_val"), [(256, 2), (64, 64)])
def test_start_beyond_the_dataset_comes_down(tmp_path, mode, least, batch_size, init_val):
    model = LimitedModel(20, batch_size)
    assert least <= _search(tmp_path, model, mode=mode, init_val=init_val) == model.batch_size <= 20


@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_nothing_fits(tmp_path, mode):
    model = LimitedModel(0, batch_size=7)
    with pytest.warns(UserWarning, match="No batch size fits in memory"):
        assert _search(tmp_path, model, mode=mode) is None
    assert model.batch_size == 7


@pytest.mark.parametrize("mode", ["power", "binsearch"])
@pytest.mark.parametrize("fits", [1, 15, 16, 20, 48])
@pytest.mark.parametrize(
    "options",
    [
        {"init_val": 64},
        {"init_val": 32, "max_val": 32},
        {"init_val": 40, "max_val": 16},
        {"max_val": 21},
        {"init_val": 32, "max_trials": 1},
    ],
    ids=str,
)
def test_size_that_is_returned_fits(tmp_path, mode, fits, options):
    found = _search(tmp_path, LimitedModel(fits, batch_size=8), mode=mode, **options)
    assert min(fits, options.get("max_val", 32)) / 2 <= found <= options.get("max_val", 64)
    assert min(found, 48) <= fits
