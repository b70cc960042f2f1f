# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A run that uses no new feature asks nothing of its dataloader that stock Lightning does not."""

import gc
import multiprocessing

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from tests_pytorch.helpers.resizing import StatefulStream
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


@pytest.mark.parametrize("workers", [0, 1])
def test_loader_keeps_its_own_batch_sampler_and_iterator(workers):
    class Reading(DataLoader):
        def __iter__(self):
            assert type(self.batch_sampler) is BatchSampler
            self.made = super().__iter__()
            return self.made

    class Model(TracedModel):
        def on_train_batch_end(self, *_):
            assert self.trainer.fit_loop._combined_loader._iterator.iterators == [self.trainer.train_dataloader.made]

    model = Model(loader=lambda _: Reading(range(16), 8, shuffle=True, num_workers=workers))
    quiet_trainer(max_epochs=2).fit(model)
    assert model.sizes() == [8] * 4


def test_size_set_on_the_batch_sampler_is_used():
    resize = LambdaCallback(
        on_train_epoch_start=lambda t, _: setattr(t.train_dataloader.batch_sampler, "batch_size", 4)
    )
    model = TracedModel(loader=lambda _: DataLoader(range(16), 2, drop_last=True))
    quiet_trainer(max_epochs=1, callbacks=resize).fit(model)
    assert model.sizes() == [4] * 4


class Fetching(LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))
        self.gradients = []

    def training_step(self, dataloader_iter):
        batch, *_ = next(dataloader_iter)
        return self.w * batch.sum()

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(self.w.grad.item() * self.trainer.accumulate_grad_batches)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def test_a_step_that_fetches_its_batches_accumulates_them_all():
    model = Fetching()
    quiet_trainer(max_epochs=2, accumulate_grad_batches=2).fit(model, DataLoader(10.0 ** torch.arange(5)))
    assert model.gradients == [11, 1100, 10000] * 2


@pytest.mark.parametrize(("limit", "gradients"), [(None, [11, 1100]), (5, [11, 1100, 10000])])
def test_data_that_ends_inside_the_step_is_reported(recwarn, limit, gradients):
    model = Fetching()
    trainer = quiet_trainer(max_epochs=1, accumulate_grad_batches=2, limit_train_batches=limit)
    trainer.fit(model, iter(10.0 ** torch.arange(5)))
    assert model.gradients == gradients
    assert any("ends without its last optimizer step." in str(warning.message) for warning in recwarn) == (not limit)


class Asked(StatefulDataLoader):
    asked = 0

    def state_dict(self):
        self.asked += 1
        return super().state_dict()


@pytest.mark.parametrize("data", [range(64), StatefulStream(64)], ids=["indexed", "stream"])
@pytest.mark.parametrize(("every", "asked"), [(None, 0), (10, 3)])
def test_state_is_asked_for_once_for_each_checkpoint(tmp_path, data, every, asked):
    loader, savers = Asked(data, 2), [ModelCheckpoint(tmp_path, every_n_train_steps=every)] if every else []
    quiet_trainer(max_steps=31, enable_checkpointing=bool(every), callbacks=savers).fit(TracedModel(), loader)
    assert asked <= loader.asked <= asked + bool(every)  # and once at `max_steps`, in case


def test_saving_on_exceptions_asks_an_indexed_loader_for_nothing(tmp_path):
    loader = Asked(range(64), 2)
    quiet_trainer(max_epochs=1, enable_checkpointing=True, callbacks=OnExceptionCheckpoint(tmp_path)).fit(
        TracedModel(), loader
    )
    assert loader.asked == 0


def save_by_hand(tmp_path, loader):
    def save(trainer, *_):
        if trainer.global_step in (2, 4):
            trainer.save_checkpoint(tmp_path / f"{trainer.global_step}.ckpt")

    quiet_trainer(max_epochs=1, callbacks=LambdaCallback(on_train_batch_end=save)).fit(TracedModel(), loader)


@pytest.mark.parametrize("step", [2, 4])
def test_checkpoint_keeps_the_batch_read_ahead(tmp_path, step):
    save_by_hand(tmp_path, StatefulDataLoader(StatefulStream(48), 8))
    model = TracedModel(loader=lambda _: StatefulDataLoader(StatefulStream(48), 8))
    quiet_trainer(max_epochs=1).fit(model, ckpt_path=tmp_path / f"{step}.ckpt", weights_only=True)
    assert model.order() == list(range(8 * step, 48))


def test_batch_read_ahead_that_is_not_plain_data_is_reported(tmp_path):
    def collate(samples):
        return torch.nn.Parameter(torch.tensor(samples), requires_grad=False)

    with pytest.warns(UserWarning, match="leaves out one batch"):
        save_by_hand(tmp_path, StatefulDataLoader(StatefulStream(48), 8, collate_fn=collate))


@pytest.mark.parametrize("shuffle", [False, True])
def test_workers_end_with_their_epoch_and_without_a_garbage_collection(shuffle):
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        model = TracedModel(loader=lambda _: DataLoader(range(64), 8, shuffle=shuffle, num_workers=1))
        quiet_trainer(max_epochs=2, limit_train_batches=2).fit(model)
        assert set(multiprocessing.active_children()) == before
    finally:
        gc.enable()


def test_loop_state_of_an_unshuffled_loader_can_be_compared(tmp_path):
    """It would raise if the state held a tensor."""
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    model = TracedModel(loader=lambda _: DataLoader(range(32), 8))
    quiet_trainer(max_epochs=1, callbacks=saver, enable_checkpointing=True).fit(model)
    first, second = (torch.load(tmp_path / "step=2.ckpt")["loops"]["fit_loop"] for _ in range(2))
    assert "position" in first["state_dict"]
    assert first == second
