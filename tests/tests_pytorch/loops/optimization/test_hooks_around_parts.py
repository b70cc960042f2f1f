# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A hook that sees something else after parts than after the whole batch is named in a warning."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.blocks import run_out_above
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.steps import (
    ByTokens,
    Stepping,
    cross_entropy,
    fit,
    labelled,
    numpy_noise,
    texts,
    token_mean,
    warnings_of,
)
from tests_pytorch.helpers.traced import quiet_trainer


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
        self.latest = 0.0
        self.total = 0.0

    def update(self, value, count):
        self.latest = value
        self.total += value * count

    def summary(self):
        return self.total


class Collecting(Stepping):
    """Its step calls ``keep``, and a hook reads ``kept`` through another method."""

    def __init__(self, kept, keep, loss=cross_entropy):
        super().__init__(loss)
        self.kept = kept
        self.keep = keep

    def training_step(self, batch, batch_idx):
        loss = self.step(self, batch)
        self.keep(self, batch_idx, self.net(batch[0]).detach(), loss.detach())
        run_out_above(8, len(batch[0]))
        return loss

    def on_train_epoch_end(self):
        self.report()

    def report(self):
        return self.kept.summary() if isinstance(self.kept, Meter) else self.kept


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
    "other objects": (list, lambda model, index, rows, loss: model.kept.append((memoryview(rows.numpy()), {loss}))),
    "other tensors": (
        lambda: (torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), torch.eye(2).to_sparse(), np.array("a")),
        lambda model, index, rows, loss: None,
    ),
    "not read": (list, lambda model, index, rows, loss: setattr(model, "scratch", rows)),
}


@pytest.mark.parametrize("size", ["auto", 8])
@pytest.mark.parametrize("name", DIFFERENT)
def test_value_that_parts_leave_otherwise_for_a_hook(name, size):
    make, keep = DIFFERENT[name]
    (message,) = fit(Collecting(make(), keep), labelled(), size)
    assert "a hook reads `kept" in message


@pytest.mark.parametrize("loss", [cross_entropy, numpy_noise])
@pytest.mark.parametrize("name", SAME)
def test_value_that_parts_leave_right_raises_no_alarm(name, loss):
    np.random.seed(0)
    make, keep = SAME[name]
    assert fit(Collecting(make(), keep, loss), labelled(), "auto") == []


def test_value_of_a_submodule_that_a_callback_reads():
    class Centering(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            self.centers = [module.latest.mean(0) for module in [model.net]]

    model = Stepping(fitting_eight)
    model.net.register_forward_hook(lambda module, _, output: setattr(module, "latest", output.detach()))
    (message,) = fit(model, labelled(), 8, callbacks=Centering())
    assert "a hook reads `net.latest`" in message


def test_hook_that_writes_an_attribute_before_it_reads_it():
    class Sampling(Stepping):
        def forward(self, x):
            self.hidden = self.net[0](x)
            return self.hidden.square().mean()

        def on_train_epoch_end(self):
            self.forward(torch.zeros(1, 4))

    assert fit(Sampling(lambda model, batch: model(batch[0])), labelled(), 8) == []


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
    assert "a hook reads `Monitor.activations['net']`" in message


def test_value_that_the_optimizer_step_reads():
    class Polyak(Stepping):
        def training_step(self, batch, batch_idx):
            loss = cross_entropy(self, batch)
            self.latest = loss.item()
            return loss

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            closure()
            optimizer.param_groups[0]["lr"] = 0.1 * self.latest
            optimizer.step()

    (message,) = fit(Polyak(None), labelled(), 8)
    assert "a hook reads `latest`" in message
