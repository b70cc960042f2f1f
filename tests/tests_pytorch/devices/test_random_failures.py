# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""For random losses, state and failures, "whole" is the plain run, and "auto" is that up to rounding or has warned.

`FAILURE_CASES=1000` draws more than the usual sample.

"""

import os
import random
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import MicroBatchWarning
from tests_pytorch.helpers.blocks import saves_activations
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = pytest.mark.device
CASES = int(os.environ.get("FAILURE_CASES", "30"))
BATCH = 8
BATCHES = 8


def contrastive(out, x, y):
    return F.cross_entropy(out[:, 0] @ x[:, 0].T, torch.arange(len(x), device=x.device))


def masked_mean(out, x, y):
    return ((out - x).square().sum(2) * (y >= 0)).sum() / (y >= 0).sum()


LOSSES = {
    "tokens": lambda out, x, y: F.cross_entropy(out.flatten(0, 1), y.flatten()),
    "smoothed": lambda out, x, y: F.cross_entropy(out.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "masked": masked_mean,
    "samples": lambda out, x, y: F.mse_loss(out[:, 0], x[:, 0]),
    "sum": lambda out, x, y: F.mse_loss(out[:, 0], x[:, 0], reduction="sum") / 50,
    "some samples": lambda out, x, y: out[x[..., 0].clamp(max=0) > -2][:, 0].square().mean(),
    "padding too": lambda out, x, y: (out - 1).square().mean(),
    "root": lambda out, x, y: F.mse_loss(out[:, 0], x[:, 0]).sqrt(),
    "contrastive": contrastive,
    "spread": lambda out, x, y: (1 - out[:, 0].var(0, correction=0)).relu().mean(),
}
# the weight of a second term at a batch, or `None` where the step leaves it out
SCHEDULES = {
    "never": lambda index: None,
    "always": lambda index: 0.5,
    "tiny": lambda index: 1e-5,
    "later": lambda index: 0.5 if index > 4 else None,
    "rising": lambda index: max(index - 4, 0) / 4,
    "coin": lambda index: 0.5 if random.Random(index).random() < 0.4 else None,
}


def draw_case(seed):
    pick = random.Random(seed).choice
    return {
        "first": pick([*LOSSES, "tokens", "masked", "samples"]),
        "second": pick(list(LOSSES)),
        "schedule": pick([*SCHEDULES, "never", "never"]),
        "state": pick([None, None, None, "queue", "hook's queue", "replaced", "now and then", "norm"]),
        "even_batches": pick([0, 4, BATCHES]),
        "fails_from": pick(range(5)),
        "fails_in": pick(["forward", "backward"]),
        "room": pick([2, 4]),
        "can_stay_whole": pick([True, True, False]),
        "accumulation": pick([1, 1, 2, 3]),
    }


class Model(LightningModule):
    def __init__(self, case, is_tight):
        super().__init__()
        torch.manual_seed(0)
        self.case = case
        self.is_tight = is_tight
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
        self.blocks[1][0].register_forward_hook(self.run_out)
        self.norm = nn.BatchNorm1d(4) if case["state"] == "norm" else nn.Identity()
        self.register_buffer("queue", torch.zeros(2048, 4))
        self.double()

    def run_out(self, _, __, output):
        def fail(*_):
            raise torch.cuda.OutOfMemoryError

        case = self.case
        is_due = self.is_tight and self.trainer.fit_loop.batch_idx >= case["fails_from"]
        if is_due and len(output) > case["room"] and not (case["can_stay_whole"] and saves_activations()):
            output.register_hook(fail) if case["fails_in"] == "backward" and output.requires_grad else fail()

    def training_step(self, batch, batch_idx):
        case = self.case
        x, y = batch
        out = self.norm(self.blocks(x).mT).mT + self.queue[: BATCHES * BATCH].mean(0)
        loss = LOSSES[case["first"]](out, x, y)
        if (weight := SCHEDULES[case["schedule"]](batch_idx)) is not None:
            loss = loss + weight * LOSSES[case["second"]](out, x, y)
        if case["state"] == "queue":
            self.queue[BATCH * batch_idx :][: len(x)] = x[:, 0]
        elif case["state"] == "replaced":
            self.queue = torch.cat([x[:, 0], self.queue[: -len(x)]])
        elif case["state"] == "now and then" and batch_idx % 3 == 2:
            self.queue[0].lerp_(x[:, 0].mean(0), 0.5)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.case["state"] == "hook's queue":
            self.queue[BATCH * batch_idx :][:BATCH] = batch[0][:, 0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def pad(samples):
    labels = [sample.argmax(1) for sample in samples]
    return pad_sequence(samples, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=-100)


def run(case, seed, size):
    """Returns the run's weights and buffers, and its warnings."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 7, (BATCHES * BATCH,), generator=generator)
    lengths[: case["even_batches"] * BATCH] = 6
    samples = [torch.randn(length, 4, generator=generator, dtype=torch.float64) for length in lengths.tolist()]
    model = Model(case, is_tight=size is not None)
    trainer = quiet_trainer(max_epochs=1, micro_batch_size=size, accumulate_grad_batches=case["accumulation"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, DataLoader(samples, BATCH, collate_fn=pad))
    said = [str(each.message) for each in caught if issubclass(each.category, MicroBatchWarning)]
    return torch.cat([value.flatten().double() for value in model.state_dict().values()]), said


@pytest.mark.timeout(60 + 3 * CASES)
def test_run_is_the_plain_one_or_has_warned():
    counts = Counter()
    for seed in range(CASES):
        case = draw_case(seed)
        plain, _ = run(case, seed, None)
        for size in ("auto", "whole") if case["can_stay_whole"] else ("auto",):
            found, said = run(case, seed, size)
            is_same = torch.allclose(found, plain, rtol=0, atol=0 if size == "whole" else 1e-11)
            counts[size, "same" if is_same else "differs", "warned" if said else "silent"] += 1
            # a large buffer is not copied before a step has written to it, so such a write cannot be undone
            may_warn = size == "auto" or case["state"] in ("hook's queue", "now and then")
            assert is_same or (said and may_warn), (seed, size, case)
    print(sorted(counts.items()))
    assert counts["auto", "same", "silent"] > CASES / 3
