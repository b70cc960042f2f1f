# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A hook that sees something else after parts than after the whole batch is named in a warning."""

import time
import warnings
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import KeptValueWarning, MicroBatchWarning
from tests_pytorch.helpers.blocks import deep, run_out_above
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.steps import (
    ByTokens,
    Stepping,
    cross_entropy,
    diffusion,
    fit,
    labelled,
    texts,
    token_mean,
    warnings_of,
)
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = pytest.mark.long


def fitting_eight(model, batch):
    run_out_above(8, len(batch[0]))
    return cross_entropy(model, batch)


class Penalty(Stepping):
    def on_after_backward(self):
        self.net[0].weight.grad.add_(self.net[0].weight.detach().sign(), alpha=0.01)


class LateNorm(Stepping):
    def on_after_backward(self):
        if self.global_step == 1:
            self.log("norm", self.net[0].weight.grad.norm())


class ClippingBackward(Stepping):
    def backward(self, loss):
        loss.backward()
        clip_grad_norm_(self.parameters(), 0.1)


def clipping():
    return LambdaCallback(on_after_backward=lambda _, model: clip_grad_norm_(model.parameters(), 0.1))


@pytest.mark.parametrize("size", ["auto", 8])
@pytest.mark.parametrize("kind", [Penalty, LateNorm, ClippingBackward, Stepping])
def test_backward_hook_that_uses_the_gradients_of_a_part(kind, size):
    (message,) = fit(kind(fitting_eight), labelled(), size, callbacks=[clipping()] * (kind is Stepping))
    assert "uses the gradients" in message
    assert "on_before_optimizer_step" in message


@pytest.mark.parametrize("size", ["auto", 16])
def test_backward_hook_gives_the_plain_run_while_batches_are_whole(size):
    plain = Penalty(cross_entropy)
    fit(plain, labelled(), None)
    model = Penalty(cross_entropy)
    assert fit(model, labelled(), size) == []
    assert model.weights == plain.weights


def test_backward_hook_that_leaves_the_gradients_alone():
    losses = []
    callback = LambdaCallback(on_before_backward=lambda _, __, loss: losses.append(loss.item()))
    assert fit(Stepping(fitting_eight), labelled(), 8, callbacks=callback) == []
    assert len(losses) == 4


def test_backward_hook_that_sees_gradients_before_they_are_weighted():
    (message,) = fit(ByTokens(token_mean), texts(), "auto", callbacks=clipping(), accumulate_grad_batches=2)
    assert "uses the gradients" in message


@on_linux
@pytest.mark.timeout(120)
def test_backward_hook_that_sees_gradients_before_they_are_reduced():
    def run(_):
        strategy = DDPStrategy(find_unused_parameters=True)
        return fit(Penalty(cross_entropy), labelled(), "auto", devices=2, strategy=strategy)

    for (message,) in on_ranks(2, run):
        assert "uses the gradients" in message


class Meter:
    def __init__(self):
        self.total = 0.0
        self.count = 0

    def update(self, value, count=1):
        self.total += value * count
        self.count += count


class Collecting(Stepping):
    """Its step calls ``keep``."""

    def __init__(self, kept, keep, loss=cross_entropy):
        super().__init__(loss)
        self.kept = kept
        self.keep = keep

    def training_step(self, batch, batch_idx):
        loss = self.step(self, batch)
        self.keep(self, batch_idx, self.net(batch[0]).detach(), loss.detach())
        run_out_above(8, len(batch[0]))
        return loss


def fill_table(model, index, rows, loss):
    model.kept[16 * index : 16 * index + len(rows)] = rows.numpy() if isinstance(model.kept, np.ndarray) else rows


DIFFERENT = {
    "latest rows": (lambda: None, lambda model, index, rows, loss: setattr(model, "kept", rows)),
    "latest loss": (float, lambda model, index, rows, loss: setattr(model, "kept", loss.item())),
    "by batch index": (dict, lambda model, index, rows, loss: model.kept.update({index: rows.tolist()})),
    "table": (lambda: torch.zeros(2000, 4), fill_table),
    "NumPy table": (lambda: np.zeros((2000, 4)), fill_table),
    "losses": (list, lambda model, index, rows, loss: model.kept.append(loss)),
    "losses in dicts": (list, lambda model, index, rows, loss: model.kept.append({"loss": loss, "rows": rows})),
    "by loader": (lambda: [[], []], lambda model, index, rows, loss: model.kept[1].append(loss.item())),
    "by name": (lambda: defaultdict(list), lambda model, index, rows, loss: model.kept["loss"].append(loss)),
    "spreads": (list, lambda model, index, rows, loss: model.kept.append((rows.std(), len(rows)))),
    "first rows": (list, lambda model, index, rows, loss: model.kept.append(rows[:1])),
    "unreadable": (list, lambda model, index, rows, loss: model.kept.append(memoryview(rows.numpy()))),
    "own class": (lambda: None, lambda model, index, rows, loss: setattr(model, "kept", SimpleNamespace(rows=rows))),
}
SAME = {
    "rows": (list, lambda model, index, rows, loss: model.kept.append(rows)),
    "rows in dicts": (list, lambda model, index, rows, loss: model.kept.append({"rows": rows, "index": index})),
    "weighted losses": (list, lambda model, index, rows, loss: model.kept.append({"loss": loss, "n": len(rows)})),
    "samples": (list, lambda model, index, rows, loss: model.kept.extend(rows.tolist())),
    "counts": (lambda: defaultdict(list), lambda model, index, rows, loss: model.kept["n"].append(len(rows))),
    "joined": (
        lambda: torch.zeros(0, 4),
        lambda model, index, rows, loss: setattr(model, "kept", torch.cat([model.kept, rows])),
    ),
    "total": (Meter, lambda model, index, rows, loss: model.kept.update(loss.item(), len(rows))),
    "batch index": (int, lambda model, index, rows, loss: setattr(model, "kept", index)),
    "other tensors": (
        lambda: (torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), torch.eye(2).to_sparse(), np.array("a")),
        lambda model, index, rows, loss: None,
    ),
    "on a submodule": (list, lambda model, index, rows, loss: setattr(model.net, "attention_map", rows)),
    "largest": (float, lambda model, index, rows, loss: setattr(model, "kept", max(model.kept, rows.max().item()))),
    "large total": (lambda: torch.tensor(1e7), lambda model, index, rows, loss: model.kept.add_(loss * len(rows))),
}


@pytest.mark.parametrize("size", ["auto", 8])
@pytest.mark.parametrize("name", DIFFERENT)
def test_value_that_parts_leave_otherwise_for_a_hook(name, size):
    make, keep = DIFFERENT[name]
    messages = fit(Collecting(make(), keep), labelled(16), size)
    is_overwritten = name in ("latest rows", "latest loss", "by batch index", "table", "NumPy table", "own class")
    assert len(messages) == 1
    assert ("each micro-batch overwrites `kept" if is_overwritten else "the step changes `kept") in messages[0]


@pytest.mark.parametrize("loss", [cross_entropy, diffusion])
@pytest.mark.parametrize("name", SAME)
def test_value_that_parts_leave_right_raises_no_alarm(name, loss):
    make, keep = SAME[name]
    assert fit(Collecting(make(), keep, loss), labelled(), "auto") == []


def test_overwritten_value_has_a_category_of_its_own_and_does_not_keep_the_batch_whole():
    def step(model, batch):
        loss = cross_entropy(model, batch)
        model.latest = (loss.item(), time.perf_counter())
        return loss

    model = deep(step, torch.nn.LayerNorm, 300)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MicroBatchWarning)
        warnings.simplefilter("ignore", KeptValueWarning)
        quiet_trainer(micro_batch_size="auto", max_epochs=1, limit_val_batches=0).fit(
            model, labelled(dtype=torch.float64)
        )
    assert model.trainer.micro_batch_size == 8


def update_average(model, replaces):
    for name, parameter in model.net.named_parameters():
        model.kept[name] = model.kept[name].clone() if replaces else model.kept[name]
        model.kept[name].data.lerp_(parameter.data, 0.01)


ONCE_FOR_EACH_STEP = {
    "large counter": (lambda: 10**6, lambda model, *_: setattr(model, "kept", model.kept + 1)),
    "counter that is not yet set": (lambda: None, lambda model, *_: setattr(model, "kept", (model.kept or 0) + 1)),
    "counts by name": (Counter, lambda model, *_: model.kept.update(["train"])),
    "meter": (Meter, lambda model, index, rows, loss: model.kept.update(loss.item())),
    "center": (lambda: torch.zeros(4), lambda model, index, rows, loss: model.kept.lerp_(rows.mean(0), 0.1)),
    "average in place": (dict, lambda model, *_: update_average(model, replaces=False)),
    "replaced average": (dict, lambda model, *_: update_average(model, replaces=True)),
}


@pytest.mark.parametrize("loss", [cross_entropy, diffusion])
@pytest.mark.parametrize("name", ONCE_FOR_EACH_STEP)
def test_value_that_each_part_adds_to(name, loss):
    """An average of the weights shows no change until the second check, when training has begun."""
    make, keep = ONCE_FOR_EACH_STEP[name]
    model = Collecting(make(), keep, loss)
    if "average" in name:
        model.kept.update({name: parameter.detach().clone() for name, parameter in model.net.named_parameters()})
    (message,) = fit(model, labelled(), "auto")
    assert "the step changes `kept" in message


@pytest.mark.parametrize(("name", "count"), [("losses", 1), ("by batch index", 1), ("rows", 0), ("joined", 0)])
def test_values_of_a_validation_step(name, count):
    class Validating(Collecting):
        validation_step = Collecting.training_step

        def on_validation_start(self):
            self.kept = make()

    make, keep = {**DIFFERENT, **SAME}[name]
    trainer = quiet_trainer(micro_batch_size="auto")
    assert len(warnings_of(trainer.validate, Validating(None, keep), labelled(), verbose=False)) == count


def test_value_that_a_callbacks_forward_hook_keeps():
    class Monitor(Callback):
        def setup(self, trainer, model, stage):
            self.activations = {}
            model.net.register_forward_hook(lambda _, __, output: self.activations.update(net=output.detach()))

        def on_train_batch_end(self, trainer, model, *_):
            model.log("spread", self.activations["net"].std())

    (message,) = fit(Stepping(fitting_eight), labelled(), "auto", callbacks=Monitor())
    assert "each micro-batch overwrites `Monitor.activations['net']`" in message
