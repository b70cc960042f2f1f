# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import os
from unittest import mock

import pytest
import torch

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins import TorchCheckpointIO
from tests_pytorch.helpers.runif import RunIf

SLURM = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


class Model(BoringModel):
    def on_train_start(self):
        self.began = self.global_step
        torch.save(self.began, f"{self.trainer.default_root_dir}/began{self.global_rank}")


def fit(tmp_path, steps, folder="saved", saving=None, callbacks=(), **flags):
    folder = folder if "://" in folder else tmp_path / folder
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, **{"save_last": True, **(saving or {})})
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    trainer = Trainer(default_root_dir=tmp_path, max_steps=steps, callbacks=[saver, *callbacks], **quiet, **flags)
    trainer.fit(Model(), ckpt_path="last")
    return trainer


def test_remote_storage(tmp_path):
    fit(tmp_path, 4, f"memory://{tmp_path.name}")
    assert fit(tmp_path, 6, f"memory://{tmp_path.name}").lightning_module.began == 4


@pytest.mark.parametrize(("folder", "began"), [("saved", 5), ("another run", 0)])
def test_requeue_checkpoint_of_the_same_run_counts(tmp_path, folder, began):
    with mock.patch.dict(os.environ, SLURM):
        fit(tmp_path, 5).save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
        assert fit(tmp_path, 8, folder).lightning_module.began == began


@pytest.mark.parametrize("size", [0, 100, 1500])
def test_damaged_files_are_passed_over(tmp_path, size):
    weights = ModelCheckpoint(tmp_path / "saved", "weights", every_n_train_steps=5, save_weights_only=True)
    fit(tmp_path, 6, saving={"save_top_k": -1}, callbacks=[weights])
    for name in ("last.ckpt", "step=6.ckpt"):
        os.truncate(tmp_path / "saved" / name, size)
    with pytest.warns(UserWarning, match=r"takes .*step=4.ckpt, because .*last.ckpt does not open"):
        trainer = fit(tmp_path, 8)
    assert (trainer.lightning_module.began, trainer.ckpt_path) == (4, str(tmp_path / "saved" / "step=4.ckpt"))


@pytest.mark.parametrize("start", [100, 1500])
def test_file_that_is_damaged_inside_is_passed_over(tmp_path, start):
    fit(tmp_path, 6)
    with open(tmp_path / "saved" / "last.ckpt", "r+b") as file:
        file.seek(start)
        file.write(bytes([255] * 300))
    with pytest.warns(UserWarning, match=r"takes .*step=6.ckpt, because .*last.ckpt does not open"):
        assert fit(tmp_path, 8).lightning_module.began == 6


@RunIf(skip_windows=True)
def test_link_that_dangles_is_passed_over(tmp_path):
    fit(tmp_path, 4, saving={"save_top_k": -1, "save_last": "link"})
    os.remove(tmp_path / "saved" / "step=4.ckpt")
    with pytest.warns(UserWarning, match="last.ckpt does not open"):
        assert fit(tmp_path, 6).lightning_module.began == 2


def test_no_fresh_start_if_no_file_opens(tmp_path):
    fit(tmp_path, 2, saving={"save_top_k": 0})
    os.truncate(tmp_path / "saved" / "last.ckpt", 0)
    with pytest.raises(RuntimeError, match="found no checkpoint to go on from.*last.ckpt"):
        fit(tmp_path, 4)


class Failing(TorchCheckpointIO):
    def load_checkpoint(self, path, **kwargs):
        if path.endswith("last.ckpt"):
            raise MemoryError
        return super().load_checkpoint(path, **kwargs)


def test_error_on_a_whole_file_is_raised(tmp_path):
    fit(tmp_path, 2)
    with pytest.raises(MemoryError):
        fit(tmp_path, 4, plugins=[Failing()])


@RunIf(linux_only=True)
def test_all_ranks_take_the_same_file(tmp_path):
    class OwnDisk(TorchCheckpointIO):
        """Rank 1 alone sees the newest files damaged."""

        def load_checkpoint(self, path, **kwargs):
            if os.environ.get("LOCAL_RANK") == "1" and not path.endswith("step=2.ckpt"):
                mock.patch("zipfile.is_zipfile", return_value=False).start()
                raise EOFError
            return super().load_checkpoint(path, **kwargs)

    fit(tmp_path, 4, saving={"save_top_k": -1})
    fit(tmp_path, 6, plugins=[OwnDisk()], accelerator="cpu", devices=2, strategy="ddp_fork")
    assert [torch.load(tmp_path / f"began{rank}", weights_only=True) for rank in (0, 1)] == [2, 2]
