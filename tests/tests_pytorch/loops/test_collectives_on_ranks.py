# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""No rank waits where another may not come, whatever each has logged, loaded or been given."""

import time
from datetime import timedelta

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics.retrieval import RetrievalMRR

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.packing import loader, packed
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.traced import Stream, TracedModel, quiet_trainer


def trainer_of_two(*callbacks, **flags):
    saves = any(isinstance(callback, (ModelCheckpoint, OnExceptionCheckpoint)) for callback in callbacks)
    strategy = DDPStrategy(timeout=timedelta(seconds=10))
    flags = {"max_epochs": 3, "enable_checkpointing": saves, **flags}
    return quiet_trainer(devices=2, strategy=strategy, callbacks=list(callbacks), **flags)


class Sometimes(TracedModel):
    """Rank 1 has nothing to log in the second epoch."""

    def validation_step(self, batch, batch_idx):
        if (self.current_epoch, self.global_rank) != (1, 1):
            self.log("iou", 1.0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "iou"}]


@pytest.mark.parametrize("reader", [None, EarlyStopping("iou"), ModelCheckpoint(monitor="iou", save_top_k=2)])
def test_value_that_one_rank_skips_once(reader):
    def run(_):
        trainer = trainer_of_two(*filter(None, [reader]))
        trainer.fit(Sometimes())
        return trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]

    assert on_ranks(2, run) == [(12, pytest.approx(1e-4))] * 2


def test_ranks_with_other_kinds_of_loaders():
    def run(rank):
        loaders = [loader(packed(0)[:4]), DataLoader(range(4), shuffle=True)]
        saver = ModelCheckpoint(".", every_n_train_steps=3)
        trainer = trainer_of_two(saver, use_distributed_sampler=False)
        trainer.fit(TracedModel(loader=lambda _: loaders[rank]))
        return trainer.global_step

    assert on_ranks(2, run) == [12, 12]


def test_ranks_with_different_numbers_of_iterable_datasets_to_validate():
    def run(rank):
        model = TracedModel()
        model.validation_step = lambda batch, batch_idx, dataloader_idx=0: model.val_seen.append(dataloader_idx)
        trainer_of_two().validate(model, [DataLoader(Stream(2)) for _ in range(rank + 1)], verbose=False)
        return model.val_seen

    assert on_ranks(2, run) == [[0, 0], [0, 0, 1, 1]]


def test_callback_that_only_rank_zero_has():
    def run(rank):
        trainer = trainer_of_two(ModelCheckpoint("."), *[OnExceptionCheckpoint(".")] * (rank == 0))
        trainer.fit(TracedModel())
        return trainer.global_step

    assert on_ranks(2, run) == [12, 12]


def test_time_that_is_up_on_one_rank_validates_on_all():
    class Slow(TracedModel):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_rank == 0 and batch_idx == 2:
                self.trainer._last_val_time = time.monotonic() - 3600

    def run(_):
        model = Slow()
        trainer_of_two(max_epochs=1, val_check_interval={"minutes": 30}).fit(model)
        return model.val_steps

    assert on_ranks(2, run) == [[4], [4]]


@pytest.mark.parametrize("mode", [True, "unpadded"])
def test_metric_that_is_computed_in_teardown(mode):
    class Ranking(TracedModel):
        def __init__(self):
            super().__init__()
            self.metric = RetrievalMRR()

        def validation_step(self, batch, batch_idx):
            self.metric.update(batch / 20, batch == 2, indexes=batch * 0)

        def teardown(self, stage):
            self.result = self.metric.compute().item()

    def run(_):
        model = Ranking()
        trainer_of_two(use_distributed_sampler=mode).validate(model, DataLoader(range(5), 2), verbose=False)
        return model.result

    assert on_ranks(2, run) == [pytest.approx(1 / 3)] * 2


def test_evaluation_has_the_batches_of_a_distributed_sampler():
    def run(_):
        model = TracedModel()
        sizes = []
        model.on_validation_batch_start = lambda batch, *_: sizes.append(len(batch))
        trainer_of_two().validate(model, DataLoader(range(15), 4), verbose=False)
        return sizes

    assert on_ranks(2, run) == [[4, 4], [4, 4]]
