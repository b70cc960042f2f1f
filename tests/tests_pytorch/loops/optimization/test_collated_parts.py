# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Parts that the loader's own `collate_fn` makes."""

import os
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities._batches.collator import _Collator
from tests_pytorch.helpers.blocks import run_out_above
from tests_pytorch.helpers.steps import ByTokens, Stepping, fit, pad, sequence_mean, texts, token_mean, warnings_of
from tests_pytorch.helpers.traced import quiet_trainer


def rows(*shape, seed):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


SERIES = [rows(6, 4, seed=i) for i in range(18)]
RAGGED = [rows(2 + i % 5, 4, seed=i) for i in range(18)]


def as_graph(graphs):
    owner = torch.cat([torch.full((len(nodes),), i) for i, nodes in enumerate(graphs)])
    return SimpleNamespace(nodes=torch.cat(graphs), owner=owner, count=len(graphs))


def pooled(model, batch):
    run_out_above(getattr(model, "fits", 99), batch.count)
    return torch.zeros(batch.count, 4).double().index_add(0, batch.owner, model.net(batch.nodes)).square().mean()


def pops_labels(samples):
    return {"y": torch.tensor([sample.pop("y") for sample in samples]), "x": torch.stack([s["x"] for s in samples])}


class Dicts(Dataset):
    def __len__(self):
        return 18

    def __getitem__(self, index):
        return {"x": SERIES[index][0], "y": float(index)}


class Objects(Dataset):
    def __len__(self):
        return 18

    def __getitem__(self, index):
        return SimpleNamespace(x=SERIES[index].clone(), fields={"x": SERIES[index]})


def halves(samples):
    for sample in samples:
        sample.x = sample.x / 2
    return torch.stack([sample.x for sample in samples])


def renames(samples):
    for sample in samples:
        sample.fields["inputs"] = sample.fields.pop("x")
    return torch.stack([sample.fields["inputs"] for sample in samples])


def square(model, batch):
    run_out_above(getattr(model, "fits", 99), len(batch))
    return model.net(batch).square().mean()


KINDS = {
    "time first": (SERIES, lambda s: torch.stack(s, 1), lambda m, b: m.net(b.cumsum(0)).square().mean()),
    "packed": (
        RAGGED,
        lambda s: pack_sequence(s, enforce_sorted=False),
        lambda m, b: m.net(pad_packed_sequence(b)[0].sum(0)).square().mean(),
    ),
    "pairs": (
        SERIES,
        lambda s: torch.cat([torch.stack(s), torch.stack(s).flip(1)]),
        lambda m, b: torch.sub(*m.net(b[:, 0]).chunk(2)).sigmoid().mean(),
    ),
    "shared field": (SERIES, lambda s: (torch.stack(s), SERIES[0]), lambda m, b: (m.net(b[0]) - b[1]).square().mean()),
    "list": (RAGGED, list, lambda m, b: sum(m.net(image).mean() for image in b) / len(b)),
    "graph": (RAGGED, as_graph, pooled),
    "changes its samples": (Dicts(), pops_labels, lambda m, b: (m.net(b["x"])[:, 0] - b["y"] / 9).square().mean()),
    "assigns to its samples": (Objects(), halves, square),
    "writes to its samples": (Objects(), lambda s: torch.stack([sample.x.div_(2) for sample in s]), square),
    "renames their fields": (Objects(), renames, square),
}


def assert_equals_whole(step, loader, size, fits=99, kind=Stepping, **flags):
    whole = kind(step, dropout=0, dtype=torch.float64)
    fit(whole, loader, None, **flags)
    model = kind(step, dropout=0, dtype=torch.float64)
    model.fits = fits
    assert fit(model, loader, size, **flags) == []
    assert model.weights == pytest.approx(whole.weights, abs=1e-12)
    return model


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_batch_needs_no_hook(kind, workers):
    data, collate, step = KINDS[kind]
    loader = DataLoader(data, 6, collate_fn=collate, num_workers=workers)
    assert_equals_whole(step, loader, 4)
    assert loader.collate_fn is collate


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["assigns to its samples", "writes to its samples", "renames their fields"])
def test_collate_fn_that_edits_its_samples_when_a_later_batch_runs_out(kind, workers):
    data, collate, step = KINDS[kind]
    tighten = LambdaCallback(
        on_train_batch_start=lambda t, model, *_: setattr(model, "fits", 2 if t.micro_batch_size else 6)
    )
    assert_equals_whole(step, DataLoader(data, 6, collate_fn=collate, num_workers=workers), "auto", callbacks=[tighten])


def longest_first(samples):
    return pad_sequence(sorted(samples, key=len, reverse=True), batch_first=True)


@pytest.mark.parametrize("method", ["validate", "predict"])
@pytest.mark.parametrize(
    ("collate", "step", "warns"),
    [
        (longest_first, lambda model, batch: batch[:, 0], True),
        (lambda s: SimpleNamespace(x=longest_first(s)), lambda model, batch: {"first": batch.x[:, 0]}, True),
        (longest_first, lambda model, batch: batch[:, 0].mean(), False),
        (lambda s: pad_sequence(s, batch_first=True), lambda model, batch: batch[:, 0], False),
        (lambda s: SimpleNamespace(x=pad_sequence(s)), lambda model, batch: batch.x[0], False),
        (lambda s: pad_sequence(s, batch_first=True).to_sparse(), lambda model, batch: batch.to_dense()[:, 0], False),
    ],
)
def test_outputs_that_a_sorting_collate_fn_puts_into_another_order_get_a_warning(method, collate, step, warns):
    run = getattr(quiet_trainer(micro_batch_size=3), method)
    messages = warnings_of(run, Stepping(step), DataLoader(RAGGED, 6, collate_fn=collate))
    assert sum("`collate_fn` sorts" in message for message in messages) == warns


def test_training_with_a_sorting_collate_fn_is_right_and_silent():
    loader = DataLoader(RAGGED, 6, collate_fn=longest_first)
    assert_equals_whole(lambda model, batch: model.net(batch[:, 0]).square().mean(), loader, 3)


def test_grouping_that_the_collate_fn_rejects_gives_way_to_the_batchs_order():
    def collate(samples):
        assert len(samples) < 6 or len({len(x) for x, _ in samples}) > 4, "It needs texts of many lengths."
        return pad(samples)

    assert_equals_whole(sequence_mean, DataLoader(texts(dtype=torch.float64).dataset[:16], 16, collate_fn=collate), 8)


def test_batch_with_an_empty_tensor_is_recognised_after_it_was_pinned():
    """Torch pins an empty tensor anew each time."""

    def pin(batch):
        return [tensor if tensor.numel() else tensor.clone() for tensor in batch]

    loader = DataLoader(range(4), 2, collate_fn=lambda ids: [torch.ones(index, 4) for index in ids])
    collator = _Collator.install(loader)
    collator._pins = True
    with mock.patch("lightning.pytorch.utilities._batches.collator._pinned", pin):
        assert collator.claim(pin(next(iter(loader)))).samples() == [0, 1]


def test_pytorch_geometric():
    geometric = pytest.importorskip("torch_geometric")

    def step(model, batch):
        run_out_above(getattr(model, "fits", 99), batch.num_graphs)
        return geometric.nn.global_mean_pool(model.net(batch.x), batch.batch).square().mean()

    graphs = [geometric.data.Data(x=x, edge_index=torch.tensor([[0], [1]])) for x in RAGGED]
    assert_equals_whole(step, geometric.loader.DataLoader(graphs, 6), "auto", fits=2)


class Graphs(IterableDataset):
    def __iter__(self):
        return iter(RAGGED)


@pytest.mark.parametrize("data", [RAGGED, Graphs()], ids=["indexed", "stream"])
@pytest.mark.parametrize("persistent", [False, True])
def test_first_batch_that_fails_came_from_a_worker(data, persistent):
    loader = DataLoader(data, 6, collate_fn=as_graph, num_workers=1, persistent_workers=persistent)
    assert_equals_whole(pooled, loader, "auto", fits=2, max_epochs=2, accumulate_grad_batches=2)


def test_samples_do_not_travel_while_batches_fit():
    class Grounded:
        def __reduce__(self):
            os._exit(1)

    loader = DataLoader([Grounded()] * 4, 2, collate_fn=lambda samples: as_graph(RAGGED[:2]), num_workers=1)
    assert_equals_whole(pooled, loader, "auto")


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def test_subclass_that_works_on_batches_has_its_own_batches_cut():
    assert_equals_whole(
        lambda m, b: m.net(b).square().mean(), Doubling(SERIES[:8], 4, collate_fn=torch.stack, num_workers=1), 2
    )
    with pytest.raises(ValueError, match=r"`batch` has the shape \(6, 4, 4\), where 4 samples.*`split_batch`"):
        fit(Stepping(None), Doubling(SERIES, 4, collate_fn=lambda samples: torch.stack(samples, 1)), 2)


def test_what_hooks_do_to_the_batch_reaches_its_parts():
    class Scaling(Stepping):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch.mul_(2)

    loader = DataLoader(SERIES, 9, collate_fn=torch.stack)
    edit = LambdaCallback(on_train_batch_start=lambda trainer, model, batch, _: batch.add_(1))
    for options in ({"kind": Scaling}, {"callbacks": [edit]}):
        assert_equals_whole(lambda m, b: m.net(b).square().mean(), loader, 4, **options)


def test_loaders_of_a_combined_loader_get_the_same_number_of_parts():
    def step(model, batch):
        return model.net(batch["few"]).square().mean() + pooled(model, batch["graphs"])

    def loaders(few):
        return CombinedLoader({
            "few": DataLoader(SERIES[:8], few),
            "graphs": DataLoader(RAGGED[:16], 8, collate_fn=as_graph),
        })

    assert_equals_whole(step, loaders(4), 3)
    assert "do not divide into the same number" in fit(Stepping(step, dtype=torch.float64), loaders(3), 4)[0]


def test_samples_of_like_length_share_a_part():
    def step(model, batch):
        model.net.padding = int((batch[1] == -100).sum())
        return token_mean(model, batch)

    padding = []
    counting = LambdaCallback(on_before_backward=lambda _, model, __: padding.append(model.net.padding))
    loader = texts(dtype=torch.float64)
    in_order = sum(int((pad(loader.dataset[start : start + 4])[1] == -100).sum()) for start in range(0, 32, 4))
    assert_equals_whole(step, loader, 4, kind=ByTokens, callbacks=[counting])
    assert sum(padding[-8:]) < in_order / 2


@pytest.mark.parametrize(
    "step",
    [
        lambda m, b: {"ids": b[1], "sums": b[0].sum((1, 2)).tolist()},
        lambda m, b: b[1][b[1] != -100],
    ],
)
def test_predictions_come_back_in_the_batchs_order(step):
    def predict(size):
        found.append(quiet_trainer(micro_batch_size=size).predict(Stepping(step), texts(dtype=torch.float64)))

    found = []
    assert warnings_of(predict, None) == []
    (message,) = warnings_of(predict, 4)
    assert "`predict_step` runs on some samples again" in message
    torch.testing.assert_close(*found)


def test_step_that_collects_outputs_or_pairs_neighbours_is_not_regrouped():
    def collecting(model, batch):
        model.lengths += (batch[1] != -100).sum(1).tolist()
        return sequence_mean(model, batch)

    class Collecting(Stepping):
        def on_train_start(self):
            self.lengths = []

    loader = texts(dtype=torch.float64)
    assert assert_equals_whole(collecting, loader, 4, kind=Collecting).lengths == [len(x) for x, _ in loader.dataset]
    assert_equals_whole(lambda m, b: torch.sub(*m.net(b[0].sum(1)).view(-1, 2, 4).unbind(1)).square().mean(), loader, 4)


def test_loader_can_be_pickled_during_the_run():
    look = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: found.append(pickle.loads(pickle.dumps(trainer.train_dataloader)))
    )
    found = []
    fit(ByTokens(token_mean), texts(), 4, callbacks=[look])
    torch.testing.assert_close(list(found[0]), list(texts()))
