# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import random
import re

import numpy as np
import pytest
import torch

from tests_pytorch.helpers import steps
from tests_pytorch.helpers.steps import NOT_SPLITTABLE, SPLITTABLE, Stepping, fit, judge, labelled

needs_cpu_autocast = pytest.mark.skipif(torch.__version__ < "2.2", reason="its masked attention fails under autocast")
PRECISIONS = ["32-true", pytest.param("bf16-mixed", marks=needs_cpu_autocast)]
CAUSES = {
    "sum": r"the loss differs by 50% \(it is a sum over the samples: take the mean",
    "token mean": "the loss differs by.*likely a mean over tokens.*`micro_batch_weight`",
    "contrastive": "likely a loss that couples samples.*`self.in_parts`",
    "BatchNorm": "BatchNorm takes its statistics",
    "moving-average teacher": "changes `teacher.0.bias` and 3 more.*move the update to a batch hook",
    "counter": "changes `count`",
    "logged R²": r"`self.log\('r2'\)` differs.*log a torchmetric",
    "logged correlation metric": r"self.log\('correlation'\)",
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", SPLITTABLE)
def test_no_false_alarm(name, precision):
    assert judge(name, precision=precision) == []


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", NOT_SPLITTABLE)
def test_one_warning_names_the_cause(name, precision):
    (message,) = judge(name, precision=precision)
    assert re.search(CAUSES.get(name, "the (loss|gradient) differs by"), message)


@pytest.mark.parametrize(
    "name", ["NumPy noise", "layer drop", "moving-average teacher", "counter", "logged means and counts"]
)
def test_check_leaves_no_trace(name, monkeypatch):
    def run():
        np.random.seed(0)
        random.seed(0)
        model = Stepping({**SPLITTABLE, **NOT_SPLITTABLE}[name])
        fit(model, labelled(), 8)
        return model.weights, model.error.total, torch.rand(1), np.random.rand(), random.random()

    checked = run()
    check = "lightning.pytorch.loops.optimization._micro.step_check"
    monkeypatch.setattr(f"{check}._StepCheck.run", lambda *_: __import__(check, fromlist=[""])._CheckResult())
    assert run() == checked


def test_check_that_cannot_run_says_so_and_training_goes_on():
    model = Stepping(lambda model, batch: model.net(batch[0]).view(8, 4).mean())
    (message,) = fit(model, labelled(), 8)
    assert "could not be checked, since on 4 samples it raised RuntimeError" in message
    assert model.global_step == 2


def test_step_is_not_checked_while_no_batch_is_split():
    assert (
        fit(Stepping(steps.contrastive), labelled(), 16) == fit(Stepping(steps.contrastive), labelled(), "auto") == []
    )


def test_step_that_the_models_hook_splits_is_checked():
    class Splitting(Stepping):
        def split_batch(self, batch, size):
            return [((x, y), len(x)) for x, y in zip(*(field.split(size) for field in batch))]

    assert [len(fit(Splitting(step), labelled(), 8)) for step in (steps.variational, steps.contrastive)] == [0, 1]


def test_logged_values_equal_the_whole_batchs():
    def step(model, batch):
        model.log("tokens", float((batch[1] != -100).sum()))
        model.log("length", (batch[1] != -100).sum(1).float().mean())
        model.log("constant size", steps.sequence_mean(model, batch), batch_size=16)
        model.log("loss", steps.token_mean(model, batch), batch_size=len(batch[0]))

    def run(size):
        trainer = steps.quiet_trainer(micro_batch_size=size)
        return trainer.validate(steps.ByTokens(step), steps.texts(40), verbose=False)[0]

    assert run(5) == pytest.approx(run(None), rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_noise_does_not_make_a_logged_mean_an_extreme(seed):
    def step(model, batch):
        model.calls = getattr(model, "calls", 0) + 1  # so that parts never give quite the whole's value
        value = (100 + random.random() ** 6 * batch[0].sum(1)).mean() + model.calls / 100
        model.log("value", value)
        values.append(float(value))
        return steps.cross_entropy(model, batch)

    random.seed(seed)
    values = []
    model = Stepping(step)
    fit(model, labelled(), 8, max_steps=1)
    assert float(model.trainer.callback_metrics["value"]) == pytest.approx(sum(values[-2:]) / 2)
