# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import MicroBatchWarning
from tests_pytorch.helpers.steps import warnings_of
from tests_pytorch.helpers.traced import quiet_trainer

Pair = namedtuple("Pair", "ids names")


@dataclass
class Record:
    ids: np.ndarray
    task: str = "sorting"


class Echo(LightningModule):
    def __init__(self):
        super().__init__()
        self.parts = []

    def predict_step(self, batch, batch_idx):
        self.parts.append(batch)
        return batch


def predict(collate, model=None, size=2):
    model = model or Echo()
    return quiet_trainer(micro_batch_size=size).predict(
        model, DataLoader(range(9), batch_size=5, collate_fn=collate)
    ), model.parts


@pytest.mark.parametrize(
    "collate",
    [
        torch.tensor,
        lambda ids: [f"text {i}" for i in ids],
        lambda ids: (torch.tensor(ids), torch.tensor(ids)),
        lambda ids: UserDict(
            x=torch.tensor(ids)[:, None], pair=Pair(torch.tensor(ids), list(map(str, ids))), mask=None
        ),
        lambda ids: Record(np.array(ids)),
        lambda ids: ([torch.full((3, 1 + i), i) for i in ids], [{"boxes": torch.ones(i, 4)} for i in ids]),
    ],
    ids=["tensor", "strings", "tuple", "mapping", "dataclass", "lists of samples"],
)
def test_batch_is_split_and_joined(collate):
    predictions, parts = predict(collate)
    assert list(map(str, parts)) == [str(collate(ids)) for ids in ([0, 1], [2, 3], [4], [5, 6], [7, 8])]
    assert list(map(str, predictions)) == [str(collate(ids)) for ids in ([0, 1, 2, 3, 4], [5, 6, 7, 8])]


def test_batch_encoding():
    transformers = pytest.importorskip("transformers")

    def collate(ids):
        return transformers.BatchEncoding(
            {"input_ids": torch.tensor(ids)[:, None]}, [Record(i) for i in ids], n_sequences=1
        )

    class Model(Echo):
        def predict_step(self, batch, batch_idx):
            assert type(batch) is transformers.BatchEncoding
            assert [encoding.ids for encoding in batch.encodings] == batch.input_ids.flatten().tolist()
            return batch.input_ids

    assert torch.cat(predict(collate, Model())[0]).flatten().tolist() == list(range(9))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.arange(5), "graph": object()}, r"`batch\['graph'\]` is a `object`"),
        ({"x": torch.arange(5), "edges": torch.ones(2, 7)}, r"`batch\['edges'\]` has 2"),
        ([torch.ones(3, 5, 5)] * 3, "`batch` may hold 3 samples, or 3 fields"),
        ([torch.ones(3, 5, 5)] * 8, "`batch` may hold 8 samples, or 8 fields"),
    ],
)
def test_ready_made_batch_that_cannot_be_split(batch, message):
    with pytest.raises(ValueError, match=f"{message}.*Override `split_batch`"):
        quiet_trainer(micro_batch_size=2).predict(Echo(), DataLoader([batch], batch_size=None, collate_fn=lambda b: b))
    assert (
        len(quiet_trainer(micro_batch_size="auto").predict(Echo(), DataLoader([batch], None, collate_fn=lambda b: b)))
        == 1
    )


def test_hook_splits_graphs():
    geometric = pytest.importorskip("torch_geometric.data")

    class OnGraphs(Echo):
        def split_batch(self, batch, size):
            parts = [batch[start : start + size] for start in range(0, batch.num_graphs, size)]
            return [(geometric.Batch.from_data_list(part), len(part)) for part in parts]

        def predict_step(self, batch, batch_idx):
            self.parts.append(batch.num_graphs)
            return batch.x

    def collate(ids):
        return geometric.Batch.from_data_list([geometric.Data(x=torch.full((1 + i, 1), i)) for i in ids])

    predictions, parts = predict(collate, OnGraphs())
    assert (parts, torch.cat(predictions).tolist()) == ([2, 2, 1, 2, 2], collate(range(9)).x.tolist())


def test_hook_that_returns_no_counts():
    class Forgetful(Echo):
        def split_batch(self, batch, size):
            return batch.split(2)

    with pytest.raises(ValueError, match="pairs of a micro-batch and its number of samples"):
        predict(torch.tensor, Forgetful())


def test_predictions_of_uneven_shapes():
    class Generating(Echo):
        def predict_step(self, batch, batch_idx):
            return torch.ones(len(batch), 1 + int(batch[0]))

    with pytest.warns(UserWarning, match="becomes a list of samples"):
        assert list(map(len, predict(torch.tensor, Generating())[0][0])) == [1, 1, 3, 3, 5]


def test_hook_that_returns_an_empty_part():
    class Empty(Echo):
        def split_batch(self, batch, size):
            return [(batch[:0], 0), (batch[:1], 1)]

    with pytest.raises(ValueError, match="a micro-batch of no samples"):
        predict(torch.tensor, Empty())


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[:, :2].tolist(),
        lambda x: x[None],
        lambda x: x.T.numpy(),
        lambda x: len(x),
        lambda x: (x, x.sum(1).tolist()),
        lambda x: [x[:, :2], x[:, 2:]],
        lambda x: {
            "correct": (x > 3).sum(),
            "histogram": (x > 3).sum(0),
            "largest": x.max(),
            "task": "name",
            "grid": torch.arange(2),
        },
        lambda x: x[x > 5],
    ],
)
@pytest.mark.filterwarnings("error::lightning.pytorch.utilities.MicroBatchWarning", "ignore:Cannot tell how to join")
def test_outputs_come_back_as_the_whole_batch_gives_them(step):
    class Model(Echo):
        def predict_step(self, batch, batch_idx):
            return step(batch)

    loader = DataLoader(torch.arange(32.0).reshape(8, 4), 4)
    whole, parts = (quiet_trainer(micro_batch_size=size).predict(Model(), loader) for size in (None, 2))
    assert repr(parts) == repr(whole)


def test_output_that_cannot_be_joined_is_named():
    class Model(Echo):
        def predict_step(self, batch, batch_idx):
            return {"spread": batch.float().std()}

    with pytest.warns(MicroBatchWarning, match=r"`outputs\['spread'\]` differs by"):
        predict(torch.tensor, Model())


@pytest.mark.parametrize(
    ("step", "is_ambiguous"),
    [
        (lambda x: None, False),
        (lambda x: {"square": x, "names": list(map(str, x)), "time first": (x.T, "task")}, False),
        (lambda x: x.sum(0), True),  # which has as many rows as a part
    ],
)
def test_prediction_takes_each_sample_once_unless_it_says_so(step, is_ambiguous):
    class Writing(Echo):
        def predict_step(self, batch, batch_idx):
            written.extend(batch.tolist())
            return step(batch)

    def predict(size):
        found.append(quiet_trainer(micro_batch_size=size).predict(Writing(), DataLoader(rows, 8)))

    rows = torch.arange(64.0).reshape(16, 4)
    written = []
    found = []
    said = warnings_of(predict, 4)
    assert (len(said), written == rows.tolist()) == (is_ambiguous, not is_ambiguous)
    predict(None)
    assert repr(found[0]) == repr(found[1])
