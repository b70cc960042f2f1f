# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pickle
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning.pytorch.utilities import RebatchedLoader
from tests_pytorch.helpers.shards import Shards
from tests_pytorch.helpers.traced import TracedModel, fit_on_ranks, quiet_trainer

given = pytest.importorskip("hypothesis").given
settings = pytest.importorskip("hypothesis").settings
st = pytest.importorskip("hypothesis.strategies")

Pair = namedtuple("Pair", "array names")


@dataclass(frozen=True)
class Record:
    pair: Pair
    note: str = "constant"


def nested(ids):
    record = Record(Pair(np.array(ids), [f"n{i}" for i in ids]))
    return {"x": (torch.tensor(ids)[:, None].expand(-1, 3), None), "record": record, "fields": [torch.tensor(ids)] * 2}


def test_uneven_workers():
    inner = DataLoader(Shards(13, 70), batch_size=8, num_workers=2)
    batches = list(RebatchedLoader(inner))
    assert [len(batch) for batch in batches] == [8] * 10 + [3]
    assert torch.equal(torch.cat(batches), torch.cat(list(inner)))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(sizes=st.lists(st.integers(1, 9), max_size=8), size=st.integers(1, 9), drop_last=st.booleans())
def test_nested_batches_are_cut_anew_and_little_is_held(sizes, size, drop_last):
    fetched, ids = [], list(range(sum(sizes)))

    def source():
        for count in sizes:
            fetched.extend(ids[len(fetched) : len(fetched) + count])
            yield nested(fetched[-count:])

    expected = [ids[i : i + size] for i in range(0, len(ids), size) if not drop_last or i + size <= len(ids)]
    for batch, wanted in zip(RebatchedLoader(source(), size, drop_last), expected, strict=True):
        assert batch["x"][0].tolist() == [[i] * 3 for i in wanted]
        assert batch["x"][1] is None
        assert [field.tolist() for field in batch["fields"]] == [wanted] * 2
        assert batch["record"].pair.array.tolist() == wanted
        assert (batch["record"].pair.names, batch["record"].note) == ([f"n{i}" for i in wanted], "constant")
        assert len(fetched) - wanted[-1] - 1 < max(sizes)


def test_list_of_samples():
    images = [torch.full((3, 2), i) for i in range(7)]
    batches = list(RebatchedLoader(DataLoader(images, batch_size=4, collate_fn=list), 5))
    assert [[int(image[0, 0]) for image in batch] for batch in batches] == [[0, 1, 2, 3, 4], [5, 6]]


@pytest.mark.parametrize("workers", [0, 1])
def test_three_colour_images_are_not_cut_along_their_channels(workers):
    images = [torch.full((3, 2), i) for i in range(6)]
    loader = DataLoader(images, batch_size=3, collate_fn=list, num_workers=workers)
    assert [[int(image[0, 0]) for image in batch] for batch in RebatchedLoader(loader, 2)] == [[0, 1], [2, 3], [4, 5]]
    assert loader.collate_fn is list


@pytest.mark.parametrize(
    ("collate", "message"),
    [
        (lambda samples: torch.stack(samples, 1), "`batch` does not have the samples as its first dimension"),
        (lambda samples: {"x": torch.stack(samples), "grid": torch.arange(4)}, r"`batch\['grid'\]` does not have"),
        (lambda samples: torch.cat([torch.stack(samples), -torch.stack(samples)]), "makes 8 rows of 4 samples"),
    ],
)
def test_batch_whose_first_dimension_only_looks_right(collate, message):
    with pytest.raises(ValueError, match=message):
        list(RebatchedLoader(DataLoader(torch.rand(8, 4), batch_size=4, collate_fn=collate), 3))


def test_collate_fn_that_drops_samples():
    loader = DataLoader(range(12), batch_size=4, collate_fn=lambda ids: torch.tensor([i for i in ids if i % 3]))
    assert [batch.tolist() for batch in RebatchedLoader(loader)] == [[1, 2, 4, 5], [7, 8, 10, 11]]


def test_full_batch_passes_untouched_while_nothing_is_held():
    batches = [nested([0, 1]), nested([2]), nested([3]), nested([4, 5])]
    first, _, last = RebatchedLoader(batches, 2)
    assert first is batches[0]
    assert last is batches[-1]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([{"ids": torch.ones(1, 5)}, {"ids": torch.ones(1, 7)}], r"`batch\['ids'\]`.*\(1, 5\) and \(1, 7\). Pad"),
        ([{"x": torch.ones(1), "n": 1}, {"x": torch.ones(1), "n": 2}], r"`batch\['n'\]` is one value"),
        ([{"x": torch.ones(1)}, {"y": torch.ones(1)}], "other keys"),
        ([{"x": torch.ones(1), "y": torch.ones(3)}], r"`batch\['x'\]` has 1, `batch\['y'\]` has 3"),
        ([object()], "holds no tensor"),
    ],
)
def test_batches_that_cannot_be_joined(batches, message):
    with pytest.raises(ValueError, match=message):
        list(RebatchedLoader(batches, 2))


@pytest.mark.parametrize("size", [None, 0, 2.0, True])
def test_bad_batch_size(size):
    with pytest.raises(ValueError, match="batch_size"):
        RebatchedLoader([], size)


def test_sampler_gets_the_epoch_and_a_plain_loader_has_no_state():
    sampler = DistributedSampler(range(8), 1, 0)
    loader = RebatchedLoader(DataLoader(range(8), 3, sampler=sampler), 4)
    model = TracedModel(loader=lambda _: loader)
    quiet_trainer(max_epochs=2).fit(model)
    assert (sampler.epoch, model.order(1)) == (1, list(sampler))
    assert not hasattr(loader, "state_dict")
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 2


@pytest.mark.parametrize(("wrap", "graphs"), [(False, 3), (True, 1)])
def test_compiled_graphs(wrap, graphs):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    inner = DataLoader(Shards(13, 70), batch_size=8, num_workers=2)
    model = TracedModel(loader=lambda _: RebatchedLoader(inner, drop_last=True) if wrap else inner)
    model.layer = torch.compile(torch.nn.Sequential(model.layer), backend="eager", dynamic=False)
    quiet_trainer(max_epochs=1, limit_val_batches=0).fit(model)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


def test_evaluation_counts_the_longer_ranks_samples(tmp_path):
    model = TracedModel(8)
    model.val_dataloader = lambda: RebatchedLoader(DataLoader(Shards(4, 8, by_rank=True), 2))
    assert [len(rank["val_seen"]) for rank in fit_on_ranks(model, tmp_path, names=["val_seen"], max_epochs=2)] == [4, 8]


def test_drop_last_as_a_string():
    with pytest.raises(ValueError, match="`drop_last` must be `True` or `False`, got 'false'"):
        RebatchedLoader([], 2, drop_last="false")
