# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Steps that cannot be split: recomputed activations, and `in_parts`."""

import logging
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops._micro_batches.recompute import _repeated_blocks
from lightning.pytorch.utilities import MicroBatchWarning
from tests_pytorch.helpers.blocks import Block, deep, run_out_above
from tests_pytorch.helpers.steps import Stepping, contrastive, cross_entropy, fit, labelled, quiet_trainer

pytestmark = pytest.mark.device
ROOMY = 10**9


def outcome(model, size="auto", batch_size=16, **flags):
    random.seed(0)
    np.random.seed(0)
    found = fit(model, DataLoader(labelled(48, dtype=torch.float64).dataset, batch_size), size, **flags)
    return found, model.weights, torch.rand(1), random.random(), np.random.rand()


class Drawing(Block):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x * (1 + random.random() + np.random.rand()) / (1 + self.calls))


class InPlace(Block):
    made = 0

    def __init__(self, *args):
        super().__init__(*args)
        InPlace.made += 1
        self.writes = InPlace.made % 8 == 4

    def forward(self, x):
        return super().forward(x.mul_(0.5) if self.writes else x)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(
    ("step", "norm", "block"),
    [
        (cross_entropy, nn.BatchNorm1d, Block),
        (contrastive, nn.LayerNorm, Block),
        (cross_entropy, nn.BatchNorm1d, Drawing),
        (cross_entropy, nn.BatchNorm1d, InPlace),
        (contrastive, lambda size: nn.utils.parametrizations.spectral_norm(nn.Linear(size, size)), Block),
    ],
)
def test_recomputed_run_is_the_run_with_room(step, norm, block, accumulation):
    roomy = outcome(deep(step, norm, ROOMY, block), None, accumulate_grad_batches=accumulation)
    model = deep(step, norm, 200, block)
    assert outcome(model, accumulate_grad_batches=accumulation) == roomy
    assert not any("forward" in vars(module) for module in model.modules())


def test_one_sample_that_does_not_fit():
    runs = [outcome(deep(cross_entropy, nn.LayerNorm, room), batch_size=1, max_steps=3) for room in (12, ROOMY)]
    assert runs[0] == runs[1]


def test_step_that_can_be_split_is_not_recomputed():
    model = deep(cross_entropy, nn.LayerNorm, 300)
    outcome(model)
    assert model.trainer.micro_batch_size == 8


def test_batch_is_split_with_the_warning_if_recomputing_is_not_enough():
    (message,) = outcome(deep(cross_entropy, nn.BatchNorm1d, 40))[0]
    assert "BatchNorm" in message


def test_warning_as_an_error_is_not_blamed_on_a_block():
    """Memory runs out while a block is recomputed, and the next attempt would be the first in parts."""

    class Hungry(Block):
        def forward(self, x):
            run_out_above(8, len(x) if torch._C._current_graph_task_id() != -1 else 0)
            return super().forward(x)

    trainer = quiet_trainer(micro_batch_size="auto", max_epochs=1, limit_val_batches=0)
    with warnings.catch_warnings(), pytest.raises(MicroBatchWarning, match="BatchNorm"):  # noqa: PT012
        warnings.simplefilter("error", MicroBatchWarning)
        model = deep(cross_entropy, nn.BatchNorm1d, 200, Hungry)
        trainer.fit(model, DataLoader(labelled(48, dtype=torch.float64).dataset, 16))


def test_model_that_recomputes_already_is_left_alone():
    def step(model, batch):
        hidden = batch[0]
        for block in model.net:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return F.cross_entropy(hidden, batch[1]).sqrt()

    with mock.patch("lightning.pytorch.loops._micro_batches.recompute._call_with_recompute") as recompute:
        assert len(outcome(deep(step, nn.LayerNorm, 40))[0]) == 1
    recompute.assert_not_called()


def test_it_is_announced_and_kept_in_checkpoints(tmp_path, caplog):
    with caplog.at_level(logging.INFO), mock.patch.object(logging.getLogger("lightning.pytorch"), "propagate", True):
        outcome(
            deep(cross_entropy, nn.BatchNorm1d, 200),
            enable_checkpointing=True,
            callbacks=ModelCheckpoint(tmp_path, "end"),
        )
    assert "the activations of 8 blocks are now recomputed" in caplog.text
    trainer = quiet_trainer(micro_batch_size="auto", max_epochs=2, limit_val_batches=0)
    trainer.fit(
        deep(cross_entropy, nn.BatchNorm1d, 200), labelled(dtype=torch.float64), ckpt_path=tmp_path / "end.ckpt"
    )
    assert trainer._micro_batches._states["train"].retries == 0


def test_transformer_with_a_key_value_cache():
    transformers = pytest.importorskip("transformers")

    def run(size):
        def step(model, batch):
            kept = []
            with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(1) or x, lambda x: x):
                loss = model.net(batch, labels=batch).loss
            run_out_above(60 if size else ROOMY, len(kept))
            return loss.sqrt()

        model = Stepping(step)
        config = transformers.LlamaConfig(
            vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=4, num_attention_heads=2
        )
        model.net = transformers.LlamaForCausalLM(config)
        assert list(_repeated_blocks(model.net)) == list(model.net.model.layers)
        return fit(model, DataLoader(torch.randint(20, (16, 5)), 8), size), model.weights

    assert run("auto") == run(None)


def test_blocks_of_a_resnet_are_found_inside_its_stages():
    transformers = pytest.importorskip("transformers")
    net = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[2, 3]))
    assert list(_repeated_blocks(net)) == [block for stage in net.encoder.stages for block in stage.layers]


def encoded_in_parts(model, batch):
    return contrastive(model, batch, lambda x: model.in_parts(model.net, x))


@pytest.mark.parametrize("size", [4, 5, "auto"])
def test_contrastive_loss_with_its_encoder_in_parts(size):
    found, weights, *_ = outcome(deep(encoded_in_parts, nn.LayerNorm, 8 * 4 * 5, dropout=0), size)
    assert (found, weights) == (
        [],
        pytest.approx(outcome(deep(encoded_in_parts, nn.LayerNorm, ROOMY, dropout=0), None)[1], abs=1e-12),
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_gradients_are_those_of_the_parts_without_recomputing(precision):
    def encode(model, inputs, factor):
        hidden = model.net(model.embedding(inputs["ids"]) + inputs["x"]) * (random.random() + np.random.rand()) * factor
        return {"z": hidden, "first": (hidden[None], None)}

    def run(is_by_hand):
        def step(model, batch):
            x = batch[0].clone().requires_grad_()
            if is_by_hand:
                parts = [encode(model, {"x": x[i : i + 4], "ids": batch[1][i : i + 4]}, 2) for i in range(0, len(x), 4)]
                z = torch.cat([part["z"] for part in parts])
            else:
                output = model.in_parts(lambda *inputs: encode(model, *inputs), {"x": x, "ids": batch[1]}, 2)
                assert (output["first"][0].shape, output["first"][1]) == ((1, len(x), 4), None)
                z = output["z"]
            (gradient,) = torch.autograd.grad(z.sum(), x, create_graph=True)
            return (z @ z.T).logsumexp(1).mean() / 10 + gradient.square().mean()

        random.seed(0)
        np.random.seed(0)
        model = Stepping(step)
        model.embedding = nn.Embedding(4, 4)
        return fit(model, labelled(), None if is_by_hand else 4, precision=precision), model.weights

    assert run(is_by_hand=False) == (
        [],
        pytest.approx(run(is_by_hand=True)[1], abs=1e-6 if precision == "32-true" else 1e-2),
    )


def test_in_parts_under_manual_optimization():
    def run(size, room):
        def step(model, batch):
            model.optimizers().zero_grad()
            model.manual_backward(encoded_in_parts(model, batch))
            model.optimizers().step()

        model = deep(step, nn.LayerNorm, room, dropout=0)
        model.automatic_optimization = False
        return outcome(model, size)[1]

    assert run(4, 8 * 4 * 4) == pytest.approx(run(None, ROOMY), abs=1e-12)


def test_in_parts_outside_a_trainer_is_a_plain_call():
    assert Stepping(None).in_parts(torch.add, torch.ones(2), 1).tolist() == [2, 2]


def test_in_parts_says_what_it_cannot_keep():
    assert "BatchNorm inside `in_parts`" in outcome(deep(encoded_in_parts, nn.BatchNorm1d, ROOMY), 4)[0][0]
    with pytest.raises(ValueError, match=r"inputs of `in_parts` cannot be split.*`inputs\[1\]` has 4"):
        fit(Stepping(lambda m, b: m.in_parts(torch.matmul, b[0], m.net[0].weight.T).mean()), labelled(), 4)


def test_large_queue_keeps_what_a_recomputed_step_writes():
    def step(model, batch):
        loss = contrastive(model, batch)
        model.queue[16 * model.global_step :][:16] = batch[0]
        return loss

    def queue(room):
        model = deep(step, nn.LayerNorm, room)
        model.register_buffer("queue", torch.zeros(2048, 4, dtype=torch.float64))
        assert fit(model, labelled(96, dtype=torch.float64), "whole") == []
        return model.queue.tolist()

    assert queue(200) == queue(ROOMY)


@pytest.mark.parametrize(("step", "size"), [(contrastive, "whole"), (encoded_in_parts, 4)])
def test_value_that_recomputed_code_logs_counts_once(step, size):
    def log(_, __, output):
        model.log("rows", float(len(output)), reduce_fx="sum", on_step=False, on_epoch=True)

    model = deep(step, nn.LayerNorm, 200)
    model.net[2].linear.register_forward_hook(log)
    fit(model, labelled(32, dtype=torch.float64), size)
    assert model.trainer.callback_metrics["rows"] == 2 * 32  # it encodes two views
