# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import json
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.spawn import ProcessException
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import SumMetric

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(linux_only=True)


def on_two_ranks(tmp_path, model, **flags):
    """Returns each rank's ``callback_metrics``, or the error that ended the run."""
    strategy = DDPStrategy(start_method="fork", timeout=timedelta(seconds=10))
    flags = {"max_epochs": 1, "limit_train_batches": 4, "limit_val_batches": 4, "logger": False, **flags}
    trainer = Trainer(
        default_root_dir=tmp_path, accelerator="cpu", devices=2, strategy=strategy, enable_checkpointing=False, **flags
    )
    try:
        trainer.fit(model)
    except ProcessException as error:
        return error
    return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]


class Reporting(BoringModel):
    def on_train_end(self):
        values = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        Path(self.trainer.default_root_dir, f"{self.global_rank}.json").write_text(json.dumps(values))


class Keyed(Reporting):
    """Calls ``log_on_rank`` from ``hook``."""

    def __init__(self, hook, log_on_rank):
        super().__init__()
        self.hook = hook
        self.log_on_rank = log_on_rank
        self.total = SumMetric()

    def reach(self, hook):
        if hook == self.hook:
            self.log_on_rank(self)

    def training_step(self, batch, batch_idx):
        self.reach("training_step")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.reach("validation_step")

    def on_train_epoch_end(self):
        self.reach("on_train_epoch_end")

    def on_validation_epoch_end(self):
        self.reach("on_validation_epoch_end")


HOOKS = ["validation_step", "training_step", "on_validation_epoch_end", "on_train_epoch_end"]
FOR_THE_EPOCH = {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": 2}


@pytest.mark.parametrize("hook", HOOKS)
def test_keys_in_another_order(tmp_path, hook):
    def log(model):
        for name, value in sorted({"cat": 1.0, "dog": 100.0}.items(), reverse=model.global_rank == 1):
            model.log(name, value, **FOR_THE_EPOCH)

    assert on_two_ranks(tmp_path, Keyed(hook, log), enable_progress_bar=False) == [{"cat": 1.0, "dog": 100.0}] * 2


@pytest.mark.parametrize("hook", HOOKS[:2])
def test_keys_that_one_rank_never_logs(tmp_path, hook):
    def log(model):
        if model.global_rank == 1:
            model.total.update(1.0)
            model.log("total", model.total, on_step=False, on_epoch=True)
            model.log("least", 3.0, reduce_fx="min", **FOR_THE_EPOCH)
        else:
            model.log("mean", 5.0, **FOR_THE_EPOCH)

    expected = {"total": 4.0, "least": 3.0, "mean": 5.0}
    assert on_two_ranks(tmp_path, Keyed(hook, log), max_epochs=2, enable_progress_bar=False) == [expected] * 2


def test_value_of_rank_zero_alone_stays_there(tmp_path):
    def log(model):
        if model.global_rank == 0:
            model.log("own", 1.0, rank_zero_only=True)

    assert on_two_ranks(tmp_path, Keyed("validation_step", log), enable_progress_bar=False) == [{"own": 1.0}, {}]


def test_metric_of_a_subgroup_is_not_synced_over_all_ranks(tmp_path):
    class LastStage(Reporting):
        def setup(self, stage):
            group = torch.distributed.new_group([0])
            if self.global_rank == 0:
                self.total = SumMetric(process_group=group)

        def validation_step(self, batch, batch_idx):
            if self.global_rank == 0:
                self.total.update(1.0)
                self.log("total", self.total)

    assert on_two_ranks(tmp_path, LastStage(), enable_progress_bar=False) == [{"total": 4.0}, {}]


class Files(IterableDataset):
    def __init__(self, count, rank):
        self.own = range(rank, count, 2)

    def __iter__(self):
        return (torch.zeros(32) for _ in self.own)


@pytest.mark.parametrize("files", [(1, 2), (2, 1), (2, 1, 2), (2, 0, 2)])
def test_dataloader_without_a_batch_on_one_rank(tmp_path, files):
    class FewFiles(Reporting):
        def val_dataloader(self):
            return [DataLoader(Files(count, self.global_rank)) for count in files]

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("files", 1.0, reduce_fx="sum", sync_dist=True)

    expected = {f"files/dataloader_idx_{index}": count for index, count in enumerate(files) if count}
    assert on_two_ranks(tmp_path, FewFiles(), max_epochs=2, enable_progress_bar=False) == [expected] * 2
