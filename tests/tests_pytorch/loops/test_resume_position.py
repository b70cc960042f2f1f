# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A resumed run goes on from the same sample, on every rank and at any batch size."""

import datetime
import time

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import fit_as_ranks, on_ranks, orders_on_ranks
from tests_pytorch.helpers.resizing import SizedStatefulStream, StatefulStream
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


def fit(folder, model, *callbacks, step=None, **flags):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
    trainer = quiet_trainer(enable_checkpointing=True, callbacks=[saver, *callbacks], **{"max_epochs": 1, **flags})
    trainer.fit(model, ckpt_path=step and folder / f"step={step}.ckpt", weights_only=True)
    return model


@pytest.mark.filterwarnings("error:.*promised")
@pytest.mark.parametrize("size", [3, 12])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("data", [lambda: range(64), lambda: SizedStatefulStream(64), lambda: StatefulStream(64)])
def test_another_batch_size(tmp_path, data, workers, size):
    def model(size):
        shuffle = isinstance(data(), range)
        return TracedModel(
            loader=lambda _: StatefulDataLoader(data(), batch_size=size, shuffle=shuffle, num_workers=workers)
        )

    whole = fit(tmp_path, model(4)).order()
    resumed = fit(tmp_path, model(size), step=8)
    # without `len()`, the checkpoint holds a batch that had been read ahead
    first_size = size if hasattr(data(), "__len__") else 4
    assert (resumed.order(), resumed.sizes()[:2], len(resumed.val_steps)) == (whole[32:], [first_size, size], 1)
    assert fit(tmp_path, model(4), step=10).order() == whole[32 + first_size + size :]


class Offset(StatefulStream):
    """Ranks differ in where they are, and its state says whose it is."""

    def __iter__(self):
        self.rank = getattr(self, "rank", torch.distributed.get_rank())
        return (100 * self.rank + sample for sample in super().__iter__())

    def state_dict(self):
        return {**super().state_dict(), "rank": self.rank}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.rank = state["rank"]


@on_linux
def test_each_rank_gets_its_own_state(tmp_path):
    model = TracedModel(loader=lambda _: StatefulDataLoader(Offset(20), batch_size=2))
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    whole = fit_as_ranks(2, model, enable_checkpointing=True, callbacks=saver)
    assert fit_as_ranks(2, model, tmp_path / "step=3.ckpt") == [batches[3:] for batches in whole]


@on_linux
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3)])
def test_indexed_data_goes_on_among_another_number_of_ranks(tmp_path, before, after):
    orders = orders_on_ranks(
        tmp_path, lambda _: StatefulDataLoader(range(60), batch_size=2, shuffle=True), before, after
    )
    assert sorted(orders) == list(range(60))


@on_linux
def test_stream_among_another_number_of_ranks_says_what_happens(tmp_path):
    model = TracedModel(loader=lambda _: StatefulDataLoader(StatefulStream(20), batch_size=2))
    fit_as_ranks(
        2,
        model,
        enable_checkpointing=True,
        callbacks=ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3),
        max_steps=3,
    )
    with pytest.warns(UserWarning, match="on 2 process.*cannot be shared anew among 1"):
        assert fit(tmp_path, model, step=3).order() == list(range(6, 20))


@on_linux
def test_saving_on_an_exception_waits_for_no_other_rank(tmp_path):
    done = tmp_path / "done"

    def part_ways(trainer, *_):
        while trainer.global_step == 2 and trainer.global_rank and not done.exists():
            time.sleep(0.05)
        assert trainer.global_step < 2

    def run(_):
        callbacks = [OnExceptionCheckpoint(tmp_path), LambdaCallback(on_train_batch_start=part_ways)]
        strategy = DDPStrategy(timeout=datetime.timedelta(seconds=20))
        with pytest.raises(AssertionError):
            quiet_trainer(devices=2, strategy=strategy, enable_checkpointing=True, callbacks=callbacks).fit(model)
        done.touch()

    model = TracedModel(loader=lambda _: StatefulDataLoader(range(16), batch_size=2))
    on_ranks(2, run)
    whole = fit_as_ranks(2, model)
    assert fit_as_ranks(2, model, tmp_path / "on_exception.ckpt") == [batches[2:] for batches in whole]


class Thaw(BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.backbone, train_bn=False)

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(model.backbone)


@pytest.mark.parametrize("callback", [lambda: BackboneFinetuning(1), Thaw])
@pytest.mark.parametrize(("step", "is_trainable"), [(4, False), (12, True)])
def test_unfrozen_layers_stay_unfrozen(tmp_path, callback, step, is_trainable):
    def run(**flags):
        model, seen = TracedModel(), []
        model.backbone = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model.configure_optimizers = lambda: torch.optim.SGD(model.layer.parameters(), lr=0.1)
        look = LambdaCallback(
            on_train_batch_start=lambda *_: seen.append((
                model.backbone[0].weight.requires_grad,
                model.backbone[1].track_running_stats,
            ))
        )
        fit(tmp_path, model, callback(), look, max_epochs=2, **flags)
        return seen

    whole, resumed = run(), run(step=step)
    assert (resumed, resumed[0][0]) == (whole[step:], is_trainable)


@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
@pytest.mark.parametrize(("flags", "total"), [({"max_epochs": 2}, 8), ({"max_epochs": -1, "max_steps": 14}, 6)])
def test_progress_bar(tmp_path, kind, flags, total):
    def look(*_):
        shown = bar.train_progress_bar
        is_tqdm = kind is TQDMProgressBar
        seen.append((
            shown.total,
            shown.initial if is_tqdm else shown.completed,
            shown.desc if is_tqdm else shown.description,
        ))

    fit(tmp_path, TracedModel(loader=lambda _: DataLoader(range(8))), **flags)
    bar, seen = kind(), []
    model = TracedModel(loader=lambda _: DataLoader(range(8)))
    fit(tmp_path, model, bar, LambdaCallback(on_train_batch_start=look), step=11, enable_progress_bar=True, **flags)
    assert seen[0][:2] == (total, 3)
    assert "Epoch 1" in seen[0][2]
