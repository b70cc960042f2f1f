# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities import CombinedLoader


class Shares(IterableDataset):
    def __init__(self, *lengths):
        self.lengths = lengths

    def __iter__(self):
        return iter(range(self.lengths[get_worker_info().id]))


class AnyBatchModel(BoringModel):
    def training_step(self, batch, batch_idx):
        return self.step(torch.ones(1, 32))


def _stream(*lengths, **kwargs):
    return DataLoader(Shares(*lengths), batch_size=8, num_workers=2, **kwargs)


def _with_names(samples):
    return {"names": [str(sample) for sample in samples], "x": torch.tensor(samples)}


def _nested(samples):
    return {"pair": (torch.ones(len(samples), 2), torch.tensor(samples)), "list": [torch.tensor(samples)]}


def _time_first(samples):
    return torch.ones(2, len(samples))


def _warnings(tmp_path, dataloaders):
    trainer = Trainer(default_root_dir=tmp_path, max_epochs=2, limit_val_batches=0, logger=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(AnyBatchModel(), dataloaders)
    return [str(warning.message) for warning in caught if "is not the last" in str(warning.message)]


@pytest.mark.parametrize(
    "dataloaders",
    [
        _stream(13, 70),
        _stream(13, 70, collate_fn=_with_names),
        {"other": DataLoader(range(50), batch_size=3), "streams": [_stream(13, 70)]},
    ],
)
def test_short_batch_in_mid_epoch_warns_once(tmp_path, dataloaders):
    messages = _warnings(tmp_path, dataloaders)
    assert len(messages) == 1
    assert "batch 2 has 5 samples instead of 8" in messages[0]
    assert "worker" in messages[0]


@pytest.mark.parametrize(
    "dataloaders",
    [
        _stream(16, 13),
        _stream(13, 70, collate_fn=_time_first),
        CombinedLoader([_stream(16, 13), DataLoader(range(64), batch_size=8)], "max_size_cycle"),
        CombinedLoader([_stream(16, 13), DataLoader(range(64), batch_size=8)], "max_size"),
    ],
)
def test_no_false_alarm(tmp_path, dataloaders):
    assert _warnings(tmp_path, dataloaders) == []


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("collate_fn", [None, _nested])
def test_rebatched_loader_fills_short_batches(tmp_path, collate_fn, drop_last):
    from lightning.pytorch.utilities import RebatchedLoader

    def samples(loader):
        return [(batch["pair"][1] if collate_fn else batch).tolist() for batch in loader]

    loader = _stream(13, 70, collate_fn=collate_fn)
    rebatched = RebatchedLoader(loader, drop_last=drop_last)
    assert list(map(len, samples(rebatched))) == [8] * 10 + ([] if drop_last else [3])
    assert sum(samples(rebatched), []) == sum(samples(loader), [])[: 80 if drop_last else None]
    assert _warnings(tmp_path, rebatched) == []
