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
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset


def _validated_at(tmp_path, batches, ckpt_path=None, **kwargs):
    """Returns ``global_step`` at each validation run."""
    steps = []

    class Model(BoringModel):
        def on_validation_start(self):
            assert not self.trainer.fit_loop._should_accumulate()
            steps.append(self.global_step)

    saver = ModelCheckpoint(tmp_path / ("resumed" if ckpt_path else ""), "{step}", save_top_k=-1)
    trainer = Trainer(callbacks=saver, limit_val_batches=1, num_sanity_val_steps=0, logger=False, **kwargs)
    trainer.fit(Model(), DataLoader(RandomDataset(32, batches)), ckpt_path=ckpt_path)
    return steps


ACROSS_EPOCHS = {"accumulate_grad_batches": 3, "val_check_interval": 15, "check_val_every_n_epoch": None}


def test_short_last_window_does_not_shift_validation(tmp_path):
    assert _validated_at(tmp_path, 67, max_steps=60, **ACROSS_EPOCHS) == list(range(5, 61, 5))


@pytest.mark.parametrize(("interval", "expected"), [(2, [1, 2, 3]), (6, [2]), (0.5, [2, 3]), (1.0, [3])])
def test_check_inside_a_window_waits_for_its_step(tmp_path, interval, expected):
    assert _validated_at(tmp_path, 10, max_epochs=1, accumulate_grad_batches=4, val_check_interval=interval) == expected


@pytest.mark.parametrize("step", [5, 10, 15])
def test_validation_is_not_repeated_on_resume(tmp_path, step):
    flags = {"batches": 28, "max_steps": 25, **ACROSS_EPOCHS}
    _validated_at(tmp_path, **flags)
    assert _validated_at(tmp_path, ckpt_path=tmp_path / f"step={step}.ckpt", **flags) == list(range(step + 5, 26, 5))
