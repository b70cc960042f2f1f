# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A batch that has to stay whole gets the weights of a run with room, with its activations moved off the device."""

import logging
import re
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loops._micro_batches.offload import _Offload
from tests_pytorch.helpers.activations import REPORT, ROOMY, Spread, images
from tests_pytorch.helpers.blocks import deep
from tests_pytorch.helpers.capped import MIB, on_linux
from tests_pytorch.helpers.devices import DEVICE, only_on
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.steps import Stepping, contrastive, cross_entropy, fit, labelled
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = [pytest.mark.long, pytest.mark.device]


def outcome(model, size="auto", batches=3, **flags):
    found = fit(model, images(batches), size, **flags)
    return found, model.weights, torch.rand(1)


@pytest.mark.parametrize("size", ["auto", "whole"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("has_blocks", [False, True])
def test_run_is_the_run_with_room(has_blocks, precision, size):
    flags = {"precision": precision, "accumulate_grad_batches": 2}
    model = Spread(8, has_blocks)
    assert outcome(model, size, **flags) == outcome(Spread(ROOMY, has_blocks), None, **flags)
    assert model.trainer._micro_batches._states["train"].ladder.failed_from[1] < float("inf")


def test_views_come_back_with_their_layout_and_a_storage_is_moved_once(tmp_path):
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            base = torch.randn(4, 8, 32, 32, device=DEVICE.name).to(memory_format=torch.channels_last)
            views = (base, base[1:, ::2].transpose(1, 3), base[0, 0, 0].expand(5, 32), base.view(torch.int32))
            expected.extend((view.clone(), view.stride(), view.storage_offset()) for view in views)
            ctx.save_for_backward(*views)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            found.extend((view, view.stride(), view.storage_offset()) for view in ctx.saved_tensors)
            return gradient

    expected = []
    found = []
    offload = _Offload(torch.empty(0, device=DEVICE.name).device, str(tmp_path), 1)
    with offload.applied():
        Saving.apply(torch.ones(5000, device=DEVICE.name, requires_grad=True)).exp().sum().backward()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (offload.moved_bytes, list(tmp_path.iterdir())) == (4 * 8 * 32 * 32 * 4, [])


@pytest.mark.parametrize("items", [4, 50_000])
def test_tensor_that_was_changed_in_place_still_raises(items, tmp_path):
    with _Offload(torch.empty(0, device=DEVICE.name).device, str(tmp_path), 1).applied():
        saved = torch.ones(items, device=DEVICE.name, requires_grad=True).exp()
        loss = saved.add_(1).sum()
        del saved
        loss = loss * torch.ones(50_000, device=DEVICE.name, requires_grad=True).exp().sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def offloaded_mib(model, caplog, batches=1):
    with caplog.at_level(logging.INFO), mock.patch.object(logging.getLogger("lightning.pytorch"), "propagate", True):
        caplog.clear()
        assert outcome(model, batches=batches)[0] == []
    return float(re.findall(r"([\d.]+) MiB of activations are now offloaded", caplog.text)[-1])


def test_plan_that_is_no_longer_needed_is_dropped():
    def widen(trainer, model, *_):
        model.net.room = 8 if trainer.global_step == 0 else ROOMY
        model.net.most = 0

    model = Spread(8)
    outcome(model, batches=20, callbacks=LambdaCallback(on_train_batch_start=widen))
    assert model.net.most > 60


def test_batch_that_is_split_anyway_is_not_recomputed():
    def step(model, batch):
        if len(batch[0]) > 8:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return contrastive(model, batch)

    calls = []
    model = deep(step, nn.LayerNorm, ROOMY)
    model.net[0].linear.register_forward_hook(lambda *_: calls.append(model.global_step))
    (message,) = fit(model, labelled(48, dtype=torch.float64), "auto")
    assert (calls.count(2), "couples them" in message) == (4, True)


@only_on("cpu")
def test_it_takes_at_most_half_of_the_free_disk_and_then_gives_way():
    with mock.patch.object(shutil, "disk_usage", return_value=SimpleNamespace(free=MIB)):
        model = Spread(20)
        (message,) = outcome(model)[0]
    assert "no mean or sum" in message


def test_step_that_does_not_work_with_offloading_takes_the_next_plan():
    class Functional(Spread):
        def loss(self, batch):
            return torch.func.grad(torch.sin)(batch.mean()) * super().loss(batch)

    (message,) = outcome(model := Functional(40))[0]
    assert (model.global_step, "may not give the whole batch's result" in message) == (3, True)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="the check would turn compiling off")
def test_recomputation_inside_a_full_graph_gives_way():
    def run(size, room):
        torch.compiler.reset()
        model = Spread(room)
        model.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)) for _ in range(3)))
        compiled = torch.compile(lambda x: model.blocks(x), backend="eager", fullgraph=True)
        model.loss = lambda batch: model.net(compiled(batch)).std()
        return outcome(model, size)

    assert run("auto", 20) == run(None, ROOMY)


def test_with_in_parts():
    def run(size, room):
        model = Spread(room, dropout=0).double()
        model.encoder = nn.Linear(64, 64).double()
        model.loss = lambda batch: model.net(model.in_parts(model.encoder, batch.double())).std()
        return outcome(model, size, batches=1)[:2]

    found, weights = run("auto", 20)
    assert (found, weights) == ([], pytest.approx(run(None, ROOMY)[1], abs=1e-9))


@on_linux
def offload_on_the_second_rank(rank):
    return [outcome(Spread(room if rank else ROOMY), batches=4, ranks=2)[:2] for room in (8, ROOMY)]


def test_one_rank_offloads_alone():
    for tight, roomy in on_ranks(2, offload_on_the_second_rank):
        assert tight == roomy


def test_whole_never_splits_a_training_batch_but_splits_evaluation():
    model = deep(cross_entropy, nn.LayerNorm, 200)
    roomy = deep(cross_entropy, nn.LayerNorm, ROOMY)
    for each, size in ((model, " Whole"), (roomy, None)):
        torch.manual_seed(0)
        assert fit(each, labelled(dtype=torch.float64), size) == []
    assert model.weights == roomy.weights
    trainer = quiet_trainer(micro_batch_size="whole")
    trainer.validate(deep(cross_entropy, nn.LayerNorm, 40), labelled(dtype=torch.float64), verbose=False)
    assert trainer.micro_batch_size == 8


def test_error_names_the_plans_and_what_took_the_memory():
    model = Spread(0)
    before = model.weights
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        outcome(model, "whole")
    assert "never splits it" in str(caught.value)
    assert "Tried: the whole batch; the whole batch with offloading" in str(caught.value)
    assert model.weights == before


def test_optimizers_error_says_what_took_the_memory():
    def fail(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(torch.cuda.OutOfMemoryError, match=f"optimizer's step.*{REPORT}"):
        outcome(Spread(ROOMY), callbacks=LambdaCallback(on_before_optimizer_step=fail))


def test_recomputed_rnn_has_its_dropout_seeded_before_both_calls():
    """Setting the generator's state is the only way to make cuDNN draw the same masks again."""

    def encode(x):
        events.append("call")
        return model.net(x)

    events = []
    model = Stepping(lambda model, batch: model.in_parts(encode, batch[0]).std())
    with mock.patch(
        "lightning.pytorch.utilities._state.rng._RNGState.restore", side_effect=lambda: events.append("seed")
    ):
        fit(model, labelled(16), 8)
    assert "".join(event[0] for event in events[-10:]) == "scsc" + "scs" * 2
