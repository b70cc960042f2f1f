# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""`micro_batch_size="auto"` leaves a batch alone that fits, and an attempt that does not fit leaves nothing."""

import gc
import itertools
import weakref
from collections import UserDict
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities._state.copies import _ArrayCopy
from tests_pytorch.helpers.blocks import Device, run_out_above
from tests_pytorch.helpers.capped import MIB, cap_memory, in_child, needs_cpu_scaler, on_linux
from tests_pytorch.helpers.steps import ByTokens, Stepping, cross_entropy, fit, labelled, quiet_trainer, warnings_of

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("loader", "step"),
    [
        (CombinedLoader([DataLoader(X[:8], 4), DataLoader(X, 16)]), lambda m, b: m.net(torch.cat(b)).std()),
        (DataLoader(X, 8, collate_fn=lambda s: torch.stack(s).to_sparse_csr()), lambda m, b: m.net(b.to_dense()).std()),
        (DataLoader([{"x": X, "opaque": object()}], None), lambda m, b: m.net(b["x"]).std()),
    ],
)
def test_batch_that_fits_gives_the_plain_run_bit_for_bit(loader, step):
    def run(size):
        model = Stepping(step)
        return fit(model, loader, size, accumulate_grad_batches=3), model.weights, torch.rand(1)

    assert run("auto") == run(None)


@on_linux
def test_large_buffer_that_never_changes_is_not_copied():
    def capped():
        model = Stepping(cross_entropy)
        fit(model, labelled(), None)
        model.register_buffer("quantised", torch.ones(200 * MIB, dtype=torch.uint8), persistent=False)
        cap_memory(100 * MIB)
        return fit(model, labelled(128), "auto", accumulate_grad_batches=8)

    assert in_child(capped) == []


def test_rare_long_batch_does_not_split_the_others():
    def step(model, batch):
        split.update([model.global_step] * (len(batch) < 32))
        run_out_above(32 * 4, batch.shape[0] * batch.shape[1])
        return model.net(batch).square().mean()

    split = set()
    fit(Stepping(step), DataLoader([torch.ones(32, 24 if i % 20 == 5 else 3, 4) for i in range(60)], None), "auto")
    assert split == {5, 25, 45}


def test_small_batch_that_the_step_changes_in_place():
    def step(model, batch):
        model.rows += batch.tolist()
        batch *= 2
        run_out_above(2 if model.global_step == 2 else 4, len(batch))
        return model.net(torch.as_tensor(batch).float()).mean()

    model = Stepping(step)
    model.rows = []
    assert fit(model, DataLoader([[1.0] * 4] * 12, 4, collate_fn=np.array), "auto") == []
    assert model.rows == [[1.0] * 4] * 12


def test_failed_attempt_is_freed_before_the_check():
    """With a forward hook, the closures of the traceback's functions would keep its activations."""
    kept = weakref.WeakSet()
    alive = []

    def spend(_, inputs):
        alive.append(len(kept))
        activation = inputs[0] + 0
        kept.update([activation] * (len(activation) > 8))
        return (activation,)

    model = Stepping(cross_entropy)
    model.net.register_forward_pre_hook(spend)
    model.net[-1].register_forward_hook(lambda _, __, output: run_out_above(8, len(output)))
    fit(model, labelled(16), "auto")
    assert max(alive) == 0


def test_attempt_that_fails_in_the_backward_pass_is_freed():
    """Autograd has the other branch in its queue by then."""
    kept = weakref.WeakSet()
    alive = []

    class Holding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            ctx.activation = torch.zeros(1)
            kept.add(ctx.activation)
            return value + 0

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def step(model, batch):
        alive.append(len(kept))
        loss = cross_entropy(model, batch)
        waiting = Holding.apply(loss) if len(batch[0]) > 8 else loss
        failing = loss + 0
        failing.register_hook(lambda _: run_out_above(8, len(batch[0])))
        return waiting + failing

    fit(Stepping(step), labelled(16), "auto")
    assert len(alive) > 1
    assert max(alive) == 0


def test_what_the_model_has_replaced_or_collected_is_not_held():
    def step(model, batch):
        alive.append(len(made))
        made.add(value := torch.zeros(10_000))
        model.net.cache = {"keys": [value]}
        model.outputs.append({"loss": torch.zeros(())})
        return cross_entropy(model, batch)

    made = weakref.WeakSet()
    alive = []
    model = Stepping(step)
    model.outputs = []
    copies = itertools.count()
    copy = _ArrayCopy.__init__
    with mock.patch.object(_ArrayCopy, "__init__", lambda *args, **kwargs: (next(copies), copy(*args, **kwargs))[1]):
        fit(model, labelled(16 * 200), "auto")
    assert max(alive) == 1
    assert next(copies) < 200 * 30  # and not half of 200 times 200


@pytest.mark.parametrize("fails_at", [0, 2])
@pytest.mark.parametrize("method", ["fit", "validate"])
def test_large_batch_that_the_step_changes_in_place(method, fails_at):
    def step(model, batch):
        mean = batch.add_(1).mean()
        run_out_above(2 if len(model.means) >= fails_at else 4, len(batch))
        model.means.append(float(mean))
        return model.scale * mean

    model = Stepping(step)
    model.means = []
    getattr(quiet_trainer(micro_batch_size="auto", max_epochs=1, limit_val_batches=3 * (method != "fit")), method)(
        model, DataLoader(torch.zeros(12, 5000), 4)
    )
    assert set(model.means) == {1}


def observed(room):
    """As in quantization-aware training, its buffers start infinite, and the first step resizes some in place."""

    def step(model, batch):
        model.scales.resize_(4).copy_(model.net[0].weight.detach().abs().amax(0))
        model.range.copy_(torch.minimum(model.range, batch.min()) / 2)
        run_out_above(room, len(batch))
        return model.net(batch / model.scales).mean()

    model = Stepping(step, dropout=0)
    model.register_buffer("scales", torch.ones(1))
    model.register_buffer("range", torch.full((1,), torch.inf))
    return model


def test_buffer_that_is_resized_in_place():
    models = [observed(16), observed(16)]
    assert [fit(model, DataLoader(X, 16), size) for model, size in zip(models, ("auto", None))] == [[], []]
    assert models[0].weights == models[1].weights


def test_buffer_that_starts_infinite_can_be_checked():
    (message,) = fit(observed(8), DataLoader(X, 16), "auto")
    assert "the step changes `range`" in message


def test_graph_in_an_attribute_does_not_hold_the_failed_attempts_memory():
    def step(model, batch):
        hidden = model.net(batch[0])
        for layer in model.layers:
            hidden = device.spend(hidden)
            layer.auxiliary_loss = hidden.square().mean()
        return sum(layer.auxiliary_loss for layer in model.layers)

    device = Device(room=400)
    model = Stepping(step)
    model.layers = nn.ModuleList(nn.Identity() for _ in range(12))
    fit(model, labelled(), "auto")
    assert model.trainer.micro_batch_size == 8


@pytest.mark.parametrize("size", [2, "auto"])
def test_batch_norm_gets_no_part_of_one(size):
    def step(model, batch):
        run_out_above(3, len(batch))
        return model.norm(model.net(batch)).square().mean()

    model = Stepping(step)
    model.norm.train()
    fit(model, DataLoader(X[:14], 7), size)
    assert model.global_step == 2


def test_prediction_does_not_ask_for_weights():
    assert (
        len(
            quiet_trainer(micro_batch_size=2).predict(ByTokens(lambda m, b: m.net(b[0])), DataLoader(list(zip(X)), 4))[
                0
            ]
        )
        == 4
    )


@needs_cpu_scaler
def test_window_of_weight_zero_takes_no_step():
    model = ByTokens(cross_entropy)
    before = model.weights
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    fit(model, DataLoader([(x, -100) for x in X], 8), 4, plugins=plugin, accumulate_grad_batches=2)
    assert model.weights == before


@pytest.mark.parametrize("weight", [-1, float("nan")])
def test_weight_that_is_no_amount(weight):
    model = type("Wrong", (Stepping,), {"micro_batch_weight": lambda self, batch: weight})(cross_entropy)
    with pytest.raises(
        ValueError, match=f"`micro_batch_weight` must return a finite number of at least 0, got {weight}"
    ):
        fit(model, labelled(), "auto")


def test_weight_hook_without_micro_batches():
    with pytest.warns(UserWarning, match="`micro_batch_weight`, which has no effect without"):
        quiet_trainer(max_steps=1, limit_val_batches=0).fit(ByTokens(cross_entropy), labelled())


def test_size_and_retries_reach_the_logger_when_they_change():
    def step(model, batch):
        run_out_above(16 if model.global_step < 2 else 4, len(batch[0]))
        return cross_entropy(model, batch)

    logger = DummyLogger()
    rows = []
    logger.log_metrics = lambda metrics, step: rows.append((step, metrics))
    fit(Stepping(step), labelled(48), "auto", logger=logger)
    assert rows == [(2, {"micro_batch_size": 4, "micro_batch_retries": 2})]


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
    ],
)
def test_handle_that_could_not_be_allocated(message):
    def run(fits):
        def step(model, batch):
            if len(batch[0]) > fits:
                raise RuntimeError(message)
            return cross_entropy(model, batch)

        fit(model := Stepping(step), labelled(), "auto")
        return model.global_step

    assert run(fits=4) == 2
    with pytest.raises(RuntimeError, match="STATUS"):
        run(fits=0)


def test_outputs_that_the_next_part_overwrites():
    """As those of `torch.compile(mode="reduce-overhead")` are."""
    static = torch.empty(16, 4)
    model = Stepping(lambda m, b: static[: len(b)].copy_(b))
    found = []
    assert warnings_of(lambda: found.extend(quiet_trainer(micro_batch_size=4).predict(model, DataLoader(X, 16)))) == []
    assert torch.equal(torch.cat(found), X)


@pytest.mark.parametrize("size", [4, "auto"])
def test_batch_that_moves_itself_leaves_no_part_on_the_device(size):
    class MovesInPlace(UserDict):
        def to(self, *_, **__):
            self.data = {key: value.clone() for key, value in self.items()}
            on_device.update(self.values())
            return self

    def step(model, batch):
        gc.collect(0)
        held.append(sum(map(len, on_device)) - len(batch["x"]))
        run_out_above(4, len(batch["x"]))
        return model.net(batch["x"]).mean()

    on_device = weakref.WeakSet()
    held = []
    loader = DataLoader(X, 16, collate_fn=lambda samples: MovesInPlace(x=torch.stack(samples)))
    fit(Stepping(step), loader, size, accumulate_grad_batches=2)
    assert set(held) == {0}
