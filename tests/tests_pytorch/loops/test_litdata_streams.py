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

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import RebatchedLoader
from tests_pytorch.helpers.resizing import Resizing
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

litdata = pytest.importorskip("litdata")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    from litdata.streaming.cache import Cache

    paths = []
    for first, count in ((0, 64), (1000, 300)):
        paths.append(str(tmp_path_factory.mktemp("chunks")))
        cache = Cache(paths[-1], chunk_size=8)
        for index in range(count):
            cache[index] = first + index
        cache.done()
        cache.merge()
    return paths


def weighted(folders):
    datasets = [litdata.StreamingDataset(folder) for folder in folders]
    combined = litdata.CombinedStreamingDataset(datasets, weights=[0.3, 0.7], iterate_over_all=False, seed=1)
    return litdata.StreamingDataLoader(combined, batch_size=8, num_workers=4, drop_last=True)


def test_weighted_streams_warn_and_are_evened_out(folders):
    bare = TracedModel(loader=lambda _: weighted(folders))
    with pytest.warns(UserWarning, match="instead of 8, and is not the last"):
        quiet_trainer(max_epochs=2).fit(bare)
    loader = RebatchedLoader(weighted(folders), drop_last=True)
    model = TracedModel(loader=lambda _: loader)
    model.layer = torch.compile(torch.nn.Sequential(model.layer), backend="eager", dynamic=False)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*is not the last")
        quiet_trainer(max_epochs=2, limit_val_batches=0).fit(model)
    assert set(model.sizes()) == {8}
    for epoch in (0, 1):
        assert model.order(epoch) == bare.order(epoch)[: len(bare.order(epoch)) // 8 * 8]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert loader.current_epoch == 2


def single(folders, size, workers=0):
    dataset = litdata.StreamingDataset(folders[0], shuffle=True)
    return litdata.StreamingDataLoader(dataset, batch_size=size, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: RebatchedLoader(loader, 12)])
def test_resume(folders, tmp_path, wrap, workers):
    control = TracedModel(loader=lambda _: wrap(single(folders, 8, workers)))
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet_trainer(max_epochs=2, enable_checkpointing=True, callbacks=saver).fit(control)
    for step in (2, len(control.batches(0))):
        model = TracedModel(loader=control.loader)
        quiet_trainer(max_epochs=2).fit(model, ckpt_path=tmp_path / f"step={step}.ckpt")
        assert model.batches() == control.batches()[step:], step


def test_reload(folders):
    model = Resizing({3: 4}, loader=lambda m: single(folders, m.batch_size))
    quiet_trainer(max_epochs=2).fit(model)
    assert model.sizes(0) == [8] * 3 + [4] * 10
    assert sorted(model.order(0)) == sorted(model.order(1)) == list(range(64))
