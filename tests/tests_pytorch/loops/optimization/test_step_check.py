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
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import MeanMetric

from lightning.pytorch.loops._micro_batches.observations import _CheckResult
from lightning.pytorch.utilities import LoggedValueWarning, MicroBatchWarning
from lightning.pytorch.utilities._compat.dispatch import _Observer
from tests_pytorch.helpers import steps
from tests_pytorch.helpers.blocks import run_out_above
from tests_pytorch.helpers.steps import NOT_SPLITTABLE, SPLITTABLE, Stepping, cross_entropy, fit, judge, labelled

pytestmark = pytest.mark.long

needs_cpu_autocast = pytest.mark.skipif(torch.__version__ < "2.2", reason="its masked attention fails under autocast")
PRECISIONS = ["32-true", pytest.param("bf16-mixed", marks=needs_cpu_autocast)]
CAUSES = {
    "contrastive": r"\(NllLoss\) is no mean or sum.*`self.in_parts`",
    "NumPy noise": "random numbers that the check cannot hold fixed",
    "BatchNorm": "BatchNorm takes its statistics",
    "moving-average teacher": "changes `teacher.0.bias` and 3 more.*move the update to a batch hook",
    "counter": "changes `count`",
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", SPLITTABLE)
def test_no_false_alarm(name, precision):
    assert judge(name, precision=precision) == []


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", NOT_SPLITTABLE)
def test_one_warning_names_the_cause(name, precision):
    (message,) = judge(name, precision=precision)
    assert re.search(CAUSES.get(name, "terms? of the loss"), message)


def test_choice_among_the_samples_is_found_in_the_first_batch_however_they_fall():
    def is_found(seed):
        return bool(fit(Stepping(steps.hardest_half, seed=seed), labelled(16, seed), 4, max_steps=1))

    assert [seed for seed in range(30) if not is_found(seed)] == []


@pytest.mark.parametrize("name", steps.WITH_WRONG_LOGS)
def test_logged_value_that_cannot_be_joined_has_its_own_warning_and_does_not_choose_the_plan(name):
    def step(model, batch):
        run_out_above(8, len(batch[0]))
        return steps.WITH_WRONG_LOGS[name](model, batch)

    trainer = steps.quiet_trainer(micro_batch_size="auto", max_epochs=1, limit_val_batches=0)
    with pytest.warns(MicroBatchWarning, match="self.log") as caught:
        trainer.fit(Stepping(step), labelled())
    categories = [each.category for each in caught if issubclass(each.category, MicroBatchWarning)]
    assert (categories, trainer._micro_batches._states["train"].retries) == ([LoggedValueWarning], 1)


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
    monkeypatch.setattr("lightning.pytorch.loops._micro_batches.check._StepCheck.run", lambda *_: _CheckResult())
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


def from_the_second_step(extra):
    def step(model, batch):
        loss = cross_entropy(model, batch)
        return loss + extra(model, model.net(batch[0])) if model.global_step else loss

    return Stepping(step, dropout=0)


def log_spread(model, outputs):
    model.log("spread", outputs.std())
    return 0


def add_contrastive_term(model, outputs):
    term = (outputs @ outputs.T).logsumexp(1).mean()
    model.log("term", term)
    return term


def log_mean_and_count(model, outputs):
    model.log("mean", outputs.mean())
    model.log("count", float(len(outputs)))
    return 0


@pytest.mark.parametrize(
    ("extra", "finding"),
    [(log_spread, "`self.log('spread')` differs"), (add_contrastive_term, "a term of the loss")],
)
def test_step_is_checked_again_when_it_logs_something_new(extra, finding):
    assert finding in fit(from_the_second_step(extra), labelled(64), 8)[0]


def test_value_that_is_first_logged_later_is_joined_as_the_whole_batch_gives_it():
    def outcome(size):
        model = from_the_second_step(log_mean_and_count)
        assert fit(model, labelled(64), size) == []
        return [*map(float, model.trainer.callback_metrics.values()), *model.weights]

    assert outcome(8) == pytest.approx(outcome(None), abs=1e-6)


def test_logged_value_that_no_check_sees_is_named():
    def log_for_large_parts(model, outputs):
        return log_spread(model, outputs) if len(outputs) > 4 else 0

    (message,) = fit(from_the_second_step(log_for_large_parts), labelled(64), 8)
    assert "`self.log('spread')` could not be checked" in message


def test_step_that_skips_only_some_parts_of_a_batch():
    def step(model, batch):
        loss = cross_entropy(model, batch)
        return loss if loss.isfinite() else None

    loader = labelled()
    loader.dataset[20][0][0] = torch.nan
    (message,) = fit(Stepping(step), loader, 8)
    assert "returned `None` for only some" in message


def test_step_that_couples_its_samples_from_some_step_on():
    model = Stepping(
        lambda model, batch: (steps.contrastive if model.global_step >= 5 else cross_entropy)(model, batch)
    )
    (message,) = fit(model, labelled(16 * 9), 8)
    assert "couples them" in message


def test_check_is_repeated_at_doubling_intervals():
    checked = set()
    model = Stepping(lambda m, b: (checked.update([m.global_step + 1] * (len(b[0]) == 4)), cross_entropy(m, b))[1])
    fit(model, labelled(16 * 20), 8)
    assert checked == {1, 2, 4, 8, 16}


def test_advice_fits_a_model_that_defines_its_weights():
    class BySamples(Stepping):
        def micro_batch_weight(self, batch):
            return len(batch[0])

    (message,) = fit(BySamples(steps.token_mean), steps.texts(), 8)
    assert "over the samples by `micro_batch_weight`" in message
    assert "define" not in message


class Scoring(Stepping):
    """Scores no hit until it has trained, so any rule fits in the sanity check."""

    def __init__(self, hits):
        super().__init__(cross_entropy)
        self.hits = hits
        self.counted = MeanMetric()

    def validation_step(self, batch, batch_idx):
        hits = self.hits(batch[0]).float() * (self.global_step > 0)
        self.counted(hits.mean())
        self.log_dict({"share": hits.mean(), "count": hits.sum(), "any": hits.max()}, batch_size=16)
        self.log("counted", self.counted)


def scores(hits, size):
    trainer = steps.quiet_trainer(micro_batch_size=size, max_epochs=1, num_sanity_val_steps=2)
    said = steps.warnings_of(trainer.fit, Scoring(hits), labelled(), labelled(16, seed=1))
    return said, {name: float(value) for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("threshold", [0, 1])
def test_values_that_are_zero_before_training(threshold, size):
    def hits(x):
        return x[:, 0] > threshold

    assert scores(hits, size) == ([], pytest.approx(scores(hits, None)[1]))


def test_rule_that_no_samples_single_out_is_named():
    said, _ = scores(lambda x: (x[:, 0] > 0) & (not torch._C._len_torch_dispatch_stack()), 8)
    assert "`self.log('count')` could not be checked" in "".join(said)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="it cannot be told to run eagerly")
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_model_stays_compiled(fullgraph):
    def backend(graph, inputs):
        return lambda *args: calls.append(model.global_step) or graph(*args)

    torch.compiler.reset()
    calls = []
    compiled = torch.compile(lambda net, x: net(x), backend=backend, fullgraph=fullgraph)
    model = Stepping(lambda m, b: torch.nn.functional.cross_entropy(compiled(m.net, b[0]), b[1]))
    assert fit(model, labelled(48), 8) == []
    assert calls == [0, 0, 1, 1, 2, 2]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="a dispatch mode cannot pass it through")
def test_flex_attention_is_checked():
    from torch.nn.attention.flex_attention import flex_attention

    def step(model, batch):
        heads = model.net(batch[0])[:, None, :, None].expand(-1, 1, 4, 16)
        model.log("mean", flex_attention(heads, heads, heads).mean(), batch_size=len(heads))

    assert steps.warnings_of(steps.quiet_trainer(micro_batch_size=8).validate, Stepping(step), labelled(16)) == []


def test_rnn_with_dropout_that_flattens_its_weights():
    class Flattening(torch.nn.LSTM):
        def flatten_parameters(self):  # as it does under cuDNN
            for parameter in self.parameters():
                parameter.data = parameter.data.clone()

    def step(model, batch):
        model.rnn.flatten_parameters()
        return model.rnn(batch[0][None])[0].square().mean()

    model = Stepping(step)
    model.rnn = Flattening(4, 4, num_layers=2, dropout=0.5)
    assert fit(model, labelled(), 8) == []
    assert model.rnn.dropout == 0.5


def test_backward_pass_of_attention_gets_no_dropout_either():
    """A flash kernel draws its mask again from the rate that it is given."""
    rates = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            rates.append(args[6])
            return args[:3]

    operator = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward", None)
    if operator is None:
        pytest.skip("needs that kernel for the CPU")
    ones = torch.ones(1)
    observer = _Observer(lambda *_: None)
    observer.noise = 0.5
    with Spy(), observer:
        operator(*[ones] * 6, 0.5, False)
    assert rates == [0.0]


def test_split_batch_whose_counts_do_not_add_up():
    class Dropping(Stepping):
        def split_batch(self, batch, size):
            size = min(size, len(batch[0]))
            return [((x, y), size) for x, y in zip(*(field.split(size) for field in batch))]

    with pytest.raises(ValueError, match="returned 18 samples in all for a batch of 16"):
        fit(Dropping(cross_entropy), labelled(), 6)


@pytest.mark.skipif(torch.__version__ < "2.2", reason="it cannot compile this loss for dynamic shapes")
def test_compiled_loss_over_tokens_is_weighted_by_its_targets():
    def run(size):
        torch.compiler.reset()
        loss = torch.compile(
            lambda net, x, y: torch.nn.functional.cross_entropy(net(x).mT, y), backend="aot_eager", dynamic=True
        )
        model = Stepping(lambda model, batch: loss(model.net, *batch), dropout=0, dtype=torch.float64)
        assert fit(model, steps.texts(dtype=torch.float64), size) == []
        return model.weights

    assert run(8) == pytest.approx(run(None), abs=1e-12)
