# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A metric that the step updates with one value for the batch ends as in a plain run, or is named in a warning."""

import pytest
import torch
from torchmetrics import CatMetric, MaxMetric, MeanMetric, Metric, MetricCollection, SumMetric

from lightning.pytorch.callbacks import LambdaCallback
from tests_pytorch.helpers.blocks import run_out_above
from tests_pytorch.helpers.steps import (
    Stepping,
    contrastive,
    cross_entropy,
    diffusion,
    fit,
    labelled,
    sequence_mean,
    texts,
    warnings_of,
)
from tests_pytorch.helpers.traced import quiet_trainer


class LossAndCounts(Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")
        self.add_state("batches", torch.tensor(0), "sum")
        self.add_state("samples", torch.tensor(0), "sum")

    def update(self, loss, samples):
        self.total += loss
        self.batches += 1
        self.samples += samples

    def compute(self):
        return self.total / self.batches + self.samples


UPDATES = {
    "mean of losses": (MeanMetric, lambda metric, loss, batch: metric(loss)),
    "weighted mean": (MeanMetric, lambda metric, loss, batch: metric.update(loss, len(batch[0]))),
    "mean of rows": (MeanMetric, lambda metric, loss, batch: metric(batch[0])),
    "sum of losses": (SumMetric, lambda metric, loss, batch: metric.update(loss)),
    "count of samples": (SumMetric, lambda metric, loss, batch: metric.update(float(len(batch[0])))),
    "largest input": (MaxMetric, lambda metric, loss, batch: metric.update(batch[0])),
    "collected rows": (CatMetric, lambda metric, loss, batch: metric(batch[0])),
    "own class": (LossAndCounts, lambda metric, loss, batch: metric(loss, len(batch[0]))),
    "collection": (
        lambda: MetricCollection({"a": MeanMetric(), "b": MeanMetric()}),
        lambda metric, loss, batch: metric.update(loss),
    ),
}


def tracking(make, update, loss=cross_entropy, room=5):
    def step(model, batch):
        value = loss(model, batch)
        update(model.tracked, value.detach(), batch)
        run_out_above(room, len(batch[0]))
        return value

    model = Stepping(step, dropout=0)
    model.tracked = make()
    return model


@pytest.mark.parametrize("size", ["auto", 5])
@pytest.mark.parametrize("method", ["fit", "validate"])
@pytest.mark.parametrize("name", UPDATES)
def test_metric_ends_as_in_a_plain_run(name, method, size):
    def outcome(size):
        model = tracking(*UPDATES[name], room=5 if size else 16)
        trainer = quiet_trainer(micro_batch_size=size, max_epochs=1, accumulate_grad_batches=2)
        assert warnings_of(getattr(trainer, method), model, labelled(36)) == []
        return model.tracked.compute()

    torch.testing.assert_close(outcome(size), outcome(None))


def test_random_step_counts_each_batch_once():
    model = tracking(*UPDATES["own class"], loss=diffusion)
    assert fit(model, labelled(36), "auto") == []
    assert (model.tracked.batches, model.tracked.samples) == (3, 36)


def test_loss_that_differs_in_parts_is_still_averaged():
    losses = []
    callback = LambdaCallback(on_train_batch_end=lambda _, __, outputs, *___: losses.append(outputs["loss"]))
    model = tracking(*UPDATES["mean of losses"], loss=contrastive)
    (message,) = fit(model, labelled(36), 5, callbacks=callback)
    assert "no mean or sum" in message
    torch.testing.assert_close(model.tracked.compute(), torch.stack(losses).mean())


@pytest.mark.parametrize(
    ("make", "update"),
    [
        (MaxMetric, lambda metric, loss, batch: metric(loss)),
        (CatMetric, lambda metric, loss, batch: metric(loss)),
        (MeanMetric, lambda metric, loss, batch: metric(batch[0].std())),
    ],
)
def test_metric_that_no_rule_joins_is_named(make, update):
    model = tracking(make, update)
    model.tracked.update(1e6)  # as after many steps
    (message,) = fit(model, labelled(), "auto")
    assert f"a `{make.__name__}` gets a value for each micro-batch" in message


@pytest.mark.parametrize("size", ["auto", 5])
def test_metric_collects_padded_samples_in_their_order(size):
    def outcome(size):
        room = 5 if size else 16
        model = tracking(CatMetric, lambda metric, loss, batch: metric(batch[0][:, 0]), sequence_mean, room)
        assert fit(model, texts(48), size) == []
        return model.tracked.compute()

    torch.testing.assert_close(outcome(size), outcome(None))


def test_failed_attempt_keeps_what_a_metric_has_collected():
    """A metric's ``forward`` empties its lists in place, and then replaces them."""

    def step(model, batch):
        model.tracked(batch[0])
        run_out_above(16 if model.global_step < 2 else 8, len(batch[0]))
        return cross_entropy(model, batch)

    model = Stepping(step)
    model.tracked = CatMetric()
    loader = labelled(64)
    assert fit(model, loader, "auto") == []
    assert model.tracked.compute().tolist() == [x.tolist() for x, _ in loader.dataset]
