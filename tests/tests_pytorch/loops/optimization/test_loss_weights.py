# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A loss that says itself how much a part counts needs no `micro_batch_weight`."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.blocks import run_out_above
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.steps import Stepping, fit, pad, texts, warnings_of
from tests_pytorch.helpers.traced import quiet_trainer

CLASS_WEIGHTS = torch.arange(1.0, 5, dtype=torch.float64)
LOSSES = {
    "shifted": lambda scores, labels: F.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
    "smoothed": lambda scores, labels: F.cross_entropy(scores.mT, labels, CLASS_WEIGHTS, label_smoothing=0.1),
    "module": lambda scores, labels: torch.nn.NLLLoss(ignore_index=0)(scores.log_softmax(2).mT, labels.clamp(0)),
    "two heads": lambda scores, labels: F.cross_entropy(scores.mT, labels) + F.cross_entropy(-scores.mT, labels) / 3,
    "by hand": lambda scores, labels: (scores.square().sum(2) * (labels >= 0)).sum() / (labels >= 0).sum(),
    "sum": lambda scores, labels: F.cross_entropy(scores.mT, labels, reduction="sum") / 100,
}


def model_with(loss, room=16, in_backward=False):
    def step(model, batch):
        scores = model.net(batch[0])
        limit = room if model.trainer.fit_loop.batch_idx % 2 or not in_backward else 16
        if in_backward:
            scores.register_hook(lambda _: run_out_above(limit, len(batch[0])))
        else:
            run_out_above(limit, len(scores))
        model.log("loss", value := LOSSES[loss](scores, batch[1]), batch_size=len(scores))
        return value

    return Stepping(step, dropout=0, dtype=torch.float64)


def outcome(model, size, loader=None, **flags):
    assert fit(model, loader or texts(64, dtype=torch.float64), size, **flags) == []
    return [*model.weights, round(float(model.trainer.callback_metrics["loss"]), 4)]


@pytest.mark.parametrize(("size", "in_backward"), [(4, False), ("auto", False), ("auto", True)])
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("loss", LOSSES)
def test_parts_give_the_whole_batchs_weights(loss, accumulation, size, in_backward):
    found = outcome(model_with(loss, 4, in_backward), size, accumulate_grad_batches=accumulation)
    assert found == pytest.approx(outcome(model_with(loss), None, accumulate_grad_batches=accumulation), abs=1e-12)


def even_then_uneven():
    """The first two batches have texts of one length, on which any weights are right."""
    samples = list(texts(32, dtype=torch.float64).dataset)
    longest = max(samples, key=lambda sample: len(sample[0]))[0]
    even = [longest * (index + 1) / 32 for index in range(32)]
    return DataLoader([*((x, x.argmin(1)) for x in even), *samples], 16, collate_fn=pad)


@pytest.mark.parametrize("size", [4, "auto"])
@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("loss", ["shifted", "by hand"])
def test_uneven_lengths_after_even_ones(loss, accumulation, size):
    def run(size, room):
        return outcome(model_with(loss, room), size, even_then_uneven(), accumulate_grad_batches=accumulation)

    assert run(size, 4) == pytest.approx(run(None, 16), abs=1e-12)


def test_mean_over_padding_is_noticed_once_lengths_differ():
    model = Stepping(lambda model, batch: model.net(batch[0]).square().mean(), dtype=torch.float64)
    assert fit(model, even_then_uneven(), 4, max_steps=2) == []
    assert "no mean or sum" in fit(model, even_then_uneven(), 4)[0]


def test_weights_by_a_statistic_of_the_batch_are_noticed_once_lengths_differ():
    def step(model, batch):
        mask = (batch[1] >= 0).double()
        return (model.net(batch[0])[:, 0, 0].square() * (mask.sum(1) / mask.sum(1).max())).mean()

    model = Stepping(step, dtype=torch.float64)
    assert "no mean or sum" in fit(model, even_then_uneven(), 4, max_steps=3)[0]


def test_logged_loss_of_a_step_that_guards_against_no_targets():
    def step(model, batch):
        scores = model.net(batch[0])
        has_targets = (batch[1] >= 0).any()
        model.log("loss", F.cross_entropy(scores, batch[1]) if has_targets else scores.sum() * 0, batch_size=16)

    def logged(size):
        x = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
        loader = DataLoader(list(zip(x, x.argmax(1).masked_fill(torch.arange(48) >= 40, -100))), 16)
        return quiet_trainer(micro_batch_size=size).validate(Stepping(step), loader, verbose=False)[0]["loss"]

    assert logged(4) == pytest.approx(logged(None), rel=1e-6)


def test_forward_pass_runs_once_where_the_shares_are_those_of_the_samples():
    calls = []
    model = model_with("shifted")
    model.net.register_forward_hook(lambda *_: calls.append(model.trainer.fit_loop.batch_idx))
    samples = even_then_uneven().dataset[:32] * 2
    fit(model, DataLoader(samples, 16, collate_fn=pad), 8, accumulate_grad_batches=4)
    assert calls.count(2) == 2


@pytest.mark.parametrize("loader", [even_then_uneven, lambda: texts(dtype=torch.float64)])
@pytest.mark.parametrize("loss", [name for name in LOSSES if name != "by hand"])
def test_logged_loss_in_evaluation(loss, loader):
    def logged(size):
        trainer = quiet_trainer(micro_batch_size=size)
        assert warnings_of(trainer.validate, model_with(loss), loader(), verbose=False) == []
        return float(trainer.callback_metrics["loss"])

    assert logged(4) == pytest.approx(logged(None), rel=1e-6)


@pytest.mark.parametrize("unlabelled", [range(4), range(12, 16)])
def test_part_without_a_target(unlabelled):
    samples = [(x, y - 200 * (i in unlabelled)) for i, (x, y) in enumerate(texts(16, dtype=torch.float64).dataset)]
    x, y = pad(samples)
    loader = DataLoader(list(zip(x, y.masked_fill(y < 0, -100))), 16)
    assert outcome(model_with("shifted"), 4, loader) == pytest.approx(outcome(model_with("shifted"), None, loader))


def test_cross_entropy_that_is_not_the_whole_loss_still_gets_the_warning():
    model = Stepping(lambda m, b: LOSSES["shifted"](m.net(b[0]), b[1]) + m.net(b[0][:, 0]).square().mean())
    (message,) = fit(model, texts(), 4)
    assert "different denominators" in message


@on_linux
def test_ranks_weigh_as_in_a_plain_run():
    def run(size):
        return outcome(model_with("shifted"), size, devices=2, strategy=DDPStrategy(find_unused_parameters=True))

    assert on_ranks(2, lambda _: run(4))[0] == pytest.approx(on_ranks(2, lambda _: run(None))[0], abs=1e-12)


def test_transformers_language_model():
    transformers = pytest.importorskip("transformers")

    def collate(samples):
        ids = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}

    def run(size):
        model = Stepping(lambda model, batch: model.net(**batch).loss)
        config = transformers.LlamaConfig(
            vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
        )
        model.net = transformers.LlamaForCausalLM(config)
        before = torch.tensor(model.weights)
        samples = [torch.randint(1, 20, (2 + index * 7 % 11,)) for index in range(32)]
        assert fit(model, DataLoader(samples, 16, collate_fn=collate), size) == []
        return torch.tensor(model.weights) - before

    assert (run(4) - run(None)).norm() < 1e-3 * run(None).norm()
