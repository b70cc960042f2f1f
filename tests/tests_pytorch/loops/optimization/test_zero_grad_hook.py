# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""With micro-batches too, the gradients are zeroed once for a window, between the step and its backward pass."""

import copy
import warnings

import pytest
import torch

from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import MicroBatchWarning
from tests_pytorch.helpers.regression import Regression, close_to, fitted

pytestmark = pytest.mark.device


class Distilling(Regression):
    """Updates a moving-average teacher where BYOL does."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = copy.deepcopy(self.first).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        return {**outputs, "loss": outputs["loss"] + (self.first(batch[0]) - self.teacher(batch[0])).square().mean()}

    def on_before_zero_grad(self, optimizer):
        for average, parameter in zip(self.teacher.parameters(), self.first.parameters()):
            average.data.lerp_(parameter.data, 0.5)


class Watching(Regression):
    """Keeps its own records of the gradients that are about to be zeroed."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls = 0
        self.norms = []
        self.long_history = [0.0] * 5000
        self.latest = {"start": 0.0}
        self.total = torch.zeros(())
        self.large = torch.zeros(100, 100)

    def on_before_zero_grad(self, optimizer):
        gradient = self.first.weight.grad
        norm = 0.0 if gradient is None else float(gradient.norm())
        self.calls += 1
        self.norms.append(norm)
        self.long_history.append(norm)
        self.latest.clear()
        self.latest[self.calls] = norm
        self.total += norm
        self.large += norm
        self.log("norm", norm)

    @property
    def outcome(self):
        records = [*self.norms, *self.long_history[5000:], *self.latest, *self.latest.values()]
        return [*super().outcome, self.calls, *records, float(self.total), float(self.large.mean())]


@pytest.mark.parametrize("size", ["auto", 16])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_teacher_gives_the_plain_run_while_batches_are_whole(size, accumulation):
    with warnings.catch_warnings():
        warnings.simplefilter("error", MicroBatchWarning)
        model = fitted(Distilling(), micro_batch_size=size, accumulate_grad_batches=accumulation)
    assert model.outcome == fitted(Distilling(), accumulate_grad_batches=accumulation).outcome


@pytest.mark.parametrize(("size", "where"), [(4, "forward"), ("auto", "forward"), ("auto", "backward")])
def test_teacher_gets_one_warning_in_parts(size, where):
    with pytest.warns(MicroBatchWarning, match="`on_before_zero_grad` changes `teacher.bias` and 1 more") as caught:
        fitted(Distilling(lambda _: 4, where), micro_batch_size=size)
    assert sum(warning.category is MicroBatchWarning for warning in caught) == 1


@pytest.mark.parametrize("where", ["start", "forward", "backward"])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_retry_neither_undoes_nor_repeats_the_hook(where, accumulation):
    room = [5, 16, 16, 2, 16, 16, 1, 16, 16, 3, 16, 16]
    model = Watching(lambda m: room[m.trainer.fit_loop.total_batch_idx], where)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MicroBatchWarning)
        fitted(model, micro_batch_size="auto", accumulate_grad_batches=accumulation)
    assert model.outcome == close_to(fitted(Watching(), accumulate_grad_batches=accumulation).outcome)


def test_retry_keeps_what_a_callback_has_appended_beside_the_step():
    model = Regression(lambda _: 8, "backward")
    callback = LambdaCallback(on_before_zero_grad=lambda *_: model.sizes.append("zero_grad"))
    fitted(model, micro_batch_size="auto", callbacks=callback, max_steps=2, limit_val_batches=0)
    assert model.sizes == ["zero_grad", 8, 8, 8, "zero_grad", 8]


def test_gradients_are_zeroed_for_a_skipped_batch():
    class Skipping(Regression):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 2 == 0 else super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            pass

    model = fitted(Skipping(), micro_batch_size=4, accumulate_grad_batches=2)
    assert model.outcome == close_to(fitted(Skipping(), accumulate_grad_batches=2).outcome)
