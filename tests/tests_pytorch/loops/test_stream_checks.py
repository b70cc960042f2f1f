# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import itertools
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning.pytorch.utilities import RebatchedLoader
from tests_pytorch.helpers.shards import Shards
from tests_pytorch.helpers.traced import Stream, TracedModel, fit_on_ranks, quiet_trainer


def said(model, about, **flags):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quiet_trainer(**{"max_epochs": 2, **flags}).fit(model)
    return [str(w.message) for w in caught if about in str(w.message)]


class Declaring(Stream):
    def __init__(self, samples, declared):
        super().__init__(samples)
        self.declared = declared

    def __len__(self):
        return self.declared


class Scheduled(TracedModel):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for _ in range(2)]
        return [optimizer], [{"scheduler": s, "interval": i} for s, i in zip(self.schedulers, ("step", "epoch"))]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"accumulate_grad_batches": 3},
        {"accumulate_grad_batches": 3, "val_check_interval": {"steps": 3}, "gradient_clip_val": 1e-3},
        {"accumulate_grad_batches": 7, "precision": "bf16-mixed"},
        {"check_val_every_n_epoch": 2},
    ],
)
def test_stream_shorter_than_its_len_equals_one_with_the_right_len(flags):
    control, model = (Scheduled(loader=lambda _, n=n: DataLoader(Declaring(7, n))) for n in (7, 10))
    assert said(control, "promised", **flags) == []
    (message,) = said(model, "promised", **flags)
    assert "ended after 7 batches, but its `len()` promised 10" in message
    assert model.events == control.events
    assert model.val_steps
    assert torch.equal(model.layer.weight, control.layer.weight)
    assert [s.last_epoch for s in model.schedulers] == [s.last_epoch for s in control.schedulers]


@pytest.mark.parametrize(("samples", "checks"), [(7, [5, 7]), (5, [5])])
def test_fractional_interval_validates_once_at_an_early_end(samples, checks):
    model = TracedModel(loader=lambda _: DataLoader(Declaring(samples, 10)))
    said(model, "", max_epochs=1, val_check_interval=0.5)
    assert model.val_steps == checks


def test_limit_beyond_an_unsized_stream_still_validates():
    model = TracedModel(loader=lambda _: DataLoader(Stream(3)))
    assert said(model, "promised", limit_train_batches=5) == []
    assert model.val_steps == [3, 6]


def test_held_gradients_are_averaged_over_ranks(tmp_path):
    class ByRank(Shards):
        def __len__(self):
            return self.declared

    def weights(declared):
        stream = ByRank(5, 5, by_rank=True)
        stream.declared = declared
        model = TracedModel(loader=lambda _: DataLoader(stream))
        ranks = fit_on_ranks(model, tmp_path, max_epochs=2, accumulate_grad_batches=3)
        return [rank["weights"][0][0][0] for rank in ranks]

    first, second = weights(9)
    assert first == second == pytest.approx(weights(5)[0], abs=1e-7)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_stream_longer_than_its_len(options):
    model = TracedModel(loader=lambda _: DataLoader(Declaring(7, 4), **options))
    assert said(model, "promised") == []
    assert model.order() == [0, 1, 2, 3] * 2


class FromIterator(IterableDataset):
    def __init__(self):
        self.source = itertools.count()

    def __iter__(self):
        return self.source

    def __len__(self):
        return 3


class FromCounter(FromIterator):
    def __init__(self):
        self.position = -1

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position


@pytest.mark.parametrize("stream", [FromIterator, FromCounter])
def test_no_batch_is_taken_from_the_next_epoch(stream):
    model = TracedModel(loader=lambda _: DataLoader(stream()))
    assert said(model, "promised") == []
    assert model.order() == list(range(6))


def test_short_batch_warning_names_the_wrapper_that_mends_it():
    loader = DataLoader(Shards(13, 70), batch_size=8, num_workers=2)
    (message,) = said(TracedModel(loader=lambda _: loader), "is not the last")
    assert "RebatchedLoader" in message
    assert said(TracedModel(loader=lambda _: RebatchedLoader(loader)), "is not the last") == []


@pytest.mark.parametrize(("accumulation", "steps"), [(1, [3, 6]), (2, [2, 4])])
def test_epoch_that_a_hook_ends_validates_as_a_short_stream_does(accumulation, steps):
    class CutShort(TracedModel):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    quiet_trainer(max_epochs=2, accumulate_grad_batches=accumulation).fit(model := CutShort())
    assert model.val_steps == steps
