# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""What a step changes ends as in a plain run, for each kind of state and each point at which the step is undone."""

import itertools
import random
import threading
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_list
from torch.optim.lr_scheduler import ExponentialLR
from torchmetrics import CatMetric, SumMetric

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import LambdaCallback
from tests_pytorch.helpers.blocks import deep, run_out_above
from tests_pytorch.helpers.steps import Stepping, contrastive, fit, labelled, warnings_of
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = pytest.mark.long


@dataclass(slots=True)
class Meter:
    count: int = 0
    rows: list = field(default_factory=list)

    def add(self, labels):
        self.count += len(labels)
        self.rows += labels.tolist()


class FrozenDict(dict):
    def __setitem__(self, *_):
        raise TypeError("It is frozen.")


class Cursor:
    def __init__(self):
        self.position = 0

    def __next__(self):
        self.position += 1


class Kind(NamedTuple):
    make: Callable[[], Any]
    change: Callable[[Any, torch.Tensor], Any]  # of the value, for some labels
    read: Callable[[Any], Any] = repr


def shift(items, labels):
    items += labels.tolist()
    del items[: len(labels)]


def add_to(name):
    return lambda owner, labels: setattr(owner, name, getattr(owner, name, 0) + len(labels))


def with_buffer(size):
    module = nn.Module()
    module.register_buffer("bank", torch.zeros(size))
    return module


KINDS = {
    "attribute": Kind(SimpleNamespace, add_to("count")),
    "slots": Kind(Meter, Meter.add),
    "object of a library": Kind(lambda: type("State", (), {"__module__": "numpy"})(), add_to("count"), vars),
    "nested": Kind(lambda: ({"a": [SimpleNamespace(b=Meter())]},), lambda own, labels: own[0]["a"][0].b.add(labels)),
    "list in a frozen dict": Kind(
        lambda: FrozenDict(a=[], b=immutable_list([1])), lambda own, y: own["a"].extend(y.tolist())
    ),
    "default dict": Kind(lambda: defaultdict(list), lambda own, labels: own["train"].extend(labels.tolist())),
    "full queue": Kind(lambda: deque(range(500), 500), lambda own, labels: own.extend(labels.tolist())),
    "queue in a list": Kind(lambda: list(range(500)), shift),
    "dict": Kind(lambda: dict.fromkeys(range(500)), lambda own, y: [own.update({len(own): 1}) for _ in y]),
    "ordered dict": Kind(
        lambda: OrderedDict(a=1, b=2, c=3), lambda own, y: [own.move_to_end(next(iter(own))) for _ in y]
    ),
    "set": Kind(set, lambda own, labels: [own.add(len(own)) for _ in labels], sorted),
    "tensor": Kind(lambda: torch.zeros(()), lambda own, labels: own.add_(len(labels))),
    "tensor's data": Kind(lambda: torch.zeros(3), lambda own, labels: own.data.add_(len(labels))),
    "NumPy array": Kind(lambda: np.zeros(4), lambda own, labels: np.add.at(own, labels.numpy(), 1)),
    "buffer": Kind(lambda: with_buffer(4), lambda own, y: own.bank.add_(len(y)), lambda own: own.bank.tolist()),
    "replaced buffer": Kind(lambda: with_buffer(4), add_to("bank"), lambda own: own.bank.tolist()),
    "submodule's attribute": Kind(nn.Identity, add_to("count"), lambda own: own.count),
    "metric": Kind(SumMetric, lambda own, labels: own.update(len(labels)), lambda own: float(own.compute())),
    "metric's list": Kind(CatMetric, lambda own, labels: own(labels + 1.0), lambda own: own.compute().tolist()),
    "generator": Kind(lambda: random.Random(0), lambda own, y: [own.random() for _ in y], lambda own: own.random()),
    "own iterator": Kind(Cursor, lambda own, labels: [next(own) for _ in labels], vars),
}
# the size, the first batch that changes the state, the batch that fails, and whether it does so in its backward pass
POINTS = {
    "check": (8, 0, None, False),
    "first step": ("auto", 0, 0, False),
    "later step": ("auto", 0, 4, False),
    "step that first changes it": ("auto", 4, 4, False),
    "backward pass in an open window": ("auto", 0, 3, True),
}


class Changing(Stepping):
    """Calls ``change(model, labels)`` in each step."""

    def __init__(self, change, start=0, fails_at=None, in_backward=False):
        super().__init__(None, dropout=0, dtype=torch.float64)
        self.change = change
        self.start = start
        self.fails_at = fails_at
        self.in_backward = in_backward

    def training_step(self, batch, batch_idx):
        if batch_idx >= self.start:
            self.change(self, batch[1])
        output = self.net(batch[0])
        room = 8 if batch_idx == self.fails_at else 16
        if self.in_backward and output.requires_grad:
            output.register_hook(lambda _: run_out_above(room, len(batch[0])))
        else:
            run_out_above(room, len(output))
        return output.square().mean()

    validation_step = training_step


def run(model, size, **flags):
    """Returns the warnings of six batches."""
    return fit(model, labelled(96, dtype=torch.float64), size, accumulate_grad_batches=2, **flags)


def compare(point, outcome):
    """Compares ``outcome(size, *arguments of Changing)`` with that of a plain run."""
    size, start, fails_at, in_backward = POINTS[point]
    (model, found), (plain, expected) = outcome(size, start, fails_at, in_backward), outcome(None, start)
    assert found == expected
    assert model.weights == pytest.approx(plain.weights, abs=1e-12)


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("name", KINDS)
def test_kind_of_state(name, point):
    kind = KINDS[name]

    def outcome(size, *when):
        model = Changing(lambda model, labels: kind.change(model.kept, labels), *when)
        model.kept = kind.make()
        return model, (run(model, size), kind.read(model.kept))

    compare(point, outcome)


class Owning(Callback):
    pass


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("owner", ["callback", "datamodule", "hparams", "submodule", "parameter"])
def test_owner_of_the_state(owner, point):
    def outcome(size, *when):
        meter = Meter()
        model = Changing(lambda _, labels: meter.add(labels), *when)
        holders = {"hparams": model.hparams, "submodule": model.net[0], "parameter": model.scale}
        holder = holders.get(owner, Owning() if owner == "callback" else LightningDataModule())
        holder.meter = meter
        holder.train_dataloader = lambda: labelled(96, dtype=torch.float64)
        callbacks = [holder] * (owner == "callback")
        return model, (
            fit(model, holder if owner == "datamodule" else holder.train_dataloader(), size, callbacks=callbacks),
            meter,
        )

    compare(point, outcome)


@pytest.mark.parametrize("name", ["slots", "tensor", "NumPy array", "metric", "metric's list"])
def test_state_in_inference_mode(name):
    def outcome(size, fails_at):
        kind = KINDS[name]
        model = Changing(lambda model, labels: kind.change(model.kept, labels), 0, fails_at)
        model.kept = kind.make()
        trainer = quiet_trainer(micro_batch_size=size)
        return warnings_of(trainer.validate, model, labelled(96, dtype=torch.float64), verbose=False), kind.read(
            model.kept
        )

    assert outcome("auto", 3) == outcome(None, None)


HOOKS = {
    "forward": lambda layer: layer.register_forward_hook(lambda module, inputs, output: 2 * output),
    "keywords": lambda layer: layer.register_forward_pre_hook(lambda _, a, k: ((2 * a[0],), k), with_kwargs=True),
    "backward": lambda layer: layer.register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],)),
    "parameter": lambda layer: layer.weight.register_hook(lambda gradient: 2 * gradient),
}


def once(action):
    def change(model, _):
        if not hasattr(model, "is_done"):
            model.is_done = action(model) or True

    return change


ONCE = {
    **{f"{name} hook": once(lambda model, name=name: HOOKS[name](model.net[-1])) for name in HOOKS},
    "new layer": once(lambda model: model.net.append(nn.Tanh())),
    "frozen layer": once(lambda model: model.net[0].requires_grad_(False)),
    "parametrization": once(
        lambda model: nn.utils.parametrize.register_parametrization(model.net[0], "bias", nn.Tanh())
    ),
}


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("name", ONCE)
def test_change_of_the_model_that_the_step_makes_once(name, point):
    def outcome(size, *when):
        model = Changing(ONCE[name], *when)
        return model, run(model, size)

    compare(point, outcome)


def swap_layers(model):
    model.net[0], model.teacher[0] = model.teacher[0], model.net[0]


# each of these returns what takes it back, which a step that fails halfway does not get to
SWITCHES = {
    "frozen": lambda model: (model.net.requires_grad_(False), lambda: model.net.requires_grad_(True))[1],
    "no gradients": lambda model: (torch.set_grad_enabled(False), lambda: torch.set_grad_enabled(True))[1],
    "other layer": lambda model: (swap_layers(model), lambda: swap_layers(model))[1],
    "forward hook": lambda model: HOOKS["forward"](model.net[-1]).remove,
}


@pytest.mark.parametrize("fails_at", [0, 4])
@pytest.mark.parametrize("name", SWITCHES)
def test_switch_without_a_finally(name, fails_at):
    def weights(size):
        def step(model, batch):
            switch_back = SWITCHES[name](model)
            other = model.net(batch[0] * model.scale)
            run_out_above(4 if size and model.trainer.fit_loop.batch_idx == fails_at else 16, len(other))
            switch_back()
            return (model.net(batch[0]) - other / 2).square().mean()

        model = Stepping(step, dropout=0, dtype=torch.float64)
        assert run(model, size) == []
        return model.weights

    assert weights("auto") == pytest.approx(weights(None), abs=1e-12)


@pytest.mark.parametrize("point", ["check", "first step"])
def test_lazy_modules(point):
    def outcome(size, *when):
        model = Changing(lambda *_: None, *when)
        model.net = nn.Sequential(nn.LazyLinear(3), nn.LazyLinear(1)).double()
        return model, run(model, size)

    compare(point, outcome)


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("name", ["slots", "full queue", "tensor", "metric"])
def test_state_that_a_forward_hook_changes_in_a_recomputed_block(name, in_parts):
    def outcome(size, room):
        def step(model, batch):
            with HOOKS["forward"](model.net[2].norm):
                return contrastive(model, batch, (lambda x: model.in_parts(model.net, x)) if in_parts else model.net)

        kind = KINDS[name]
        callback = Owning()
        callback.kept = kind.make()
        model = deep(step, nn.LayerNorm, room, dropout=0)
        model.net[1].norm.register_forward_hook(lambda _, __, y: (kind.change(callback.kept, y.argmax(1)), None)[1])
        return run(model, size, callbacks=callback), kind.read(callback.kept), pytest.approx(model.weights, abs=1e-12)

    *found, weights = outcome(4 if in_parts else "auto", 200)
    assert (*found, weights.expected) == outcome(None, 10**9)


def test_replayed_batch_has_the_attributes_and_hooks_that_its_own_start_hook_set():
    class Scaled(Changing):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].factor = 1 + batch_idx
            self.handle = self.net[-batch_idx % 2].register_forward_hook(lambda _, __, y: y * self.net[0].factor)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.handle.remove()
            self.ends.append(self.net[0].factor)

    def outcome(size, *when):
        model = Scaled(lambda *_: None, *when)
        model.ends = [0] * 5000
        return model, (run(model, size), model.ends)

    compare("backward pass in an open window", outcome)


@pytest.mark.parametrize("name", ["parameter hook", "frozen layer"])
def test_change_from_on_before_zero_grad_outlasts_a_failed_attempt(name):
    def outcome(size, fails_at):
        model = Changing(lambda *_: None, 0, fails_at, True)
        target = SimpleNamespace(net=model.net if "hook" in name else model.attention.linear1.modules())
        target.net = list(target.net)
        model.on_before_zero_grad = lambda _: ONCE[name](target, None)
        return run(model, size), [p.requires_grad for p in model.parameters()], [round(x, 10) for x in model.weights]

    assert outcome("auto", 0) == outcome(None, None)


def whole_batches(change, room=200):
    """Returns a model that fits ``room`` if its activations are recomputed."""
    return deep(lambda model, batch: (change(model), contrastive(model, batch))[1], nn.LayerNorm, room, dropout=0)


def test_scheduler_that_the_step_advances():
    def outcome(room):
        model = whole_batches(lambda model: model.lr_schedulers().step(), room)
        optimizer = model.configure_optimizers()
        model.configure_optimizers = lambda: ([optimizer], [ExponentialLR(optimizer, 0.5)])
        return run(model, "auto"), optimizer.param_groups[0]["lr"], model.weights

    assert outcome(200) == outcome(10**9)


class ScheduleFree(torch.optim.SGD):
    """Notes in its groups that it has moved the weights to where they are trained."""

    def train(self):
        for group in self.param_groups:
            for parameter in () if group.get("train_mode") else group["params"]:
                parameter.data.mul_(0.5)
            group["train_mode"] = True


@pytest.mark.parametrize("point", ["check", "first step"])
def test_optimizer_that_the_step_switches_to_training(point):
    def outcome(size, *when):
        model = Changing(lambda *_: optimizer.train(), *when)
        optimizer = ScheduleFree(model.net.parameters(), lr=0.1)
        model.configure_optimizers = lambda: optimizer
        return model, run(model, size)

    compare(point, outcome)


# What is not put back is named


UPDATES = {
    "in place": lambda weight: weight.mul_(0.9),
    "through data": lambda weight: weight.data.mul_(0.9),
    "assigned": lambda weight: setattr(weight, "data", 0.9 * weight.data),
}


@pytest.mark.parametrize("update", UPDATES)
def test_teacher_that_a_whole_batch_updates_twice(update):
    (message,) = run(whole_batches(lambda model: UPDATES[update](model.teacher[0].weight)), "auto")
    assert "`teacher.0.weight`, and ran again" in message


def test_teacher_in_a_batch_hook_is_updated_once():
    def outcome(size, room):
        model = deep(contrastive, nn.LayerNorm, room)
        update = LambdaCallback(on_train_batch_start=lambda *_: UPDATES["in place"](model.teacher[0].weight))
        return run(model, size, callbacks=[update]), model.weights

    assert outcome("auto", 200) == outcome(None, 10**9)


def test_weight_that_the_step_could_not_take_back():
    def step(model, batch):
        weight = model.net[0].linear.weight.data
        kept = weight.clone()
        weight.zero_()
        loss = contrastive(model, batch)
        weight.copy_(kept)
        return loss

    (message,) = run(deep(step, nn.LayerNorm, 200), "auto")
    assert "`net.0.linear.weight`, and ran again" in message


def test_weight_that_a_failed_attempt_and_the_first_part_both_change():
    (message,) = run(Changing(once(lambda model: model.scale.data.mul_(0.5).any()), 0, 0), "auto")
    assert "changes `scale`, and ran again" in message


def draw_or_restart(model, _):
    try:
        next(model.unlabelled[0])
    except Exception:
        model.unlabelled[0] = itertools.count()


@pytest.mark.parametrize("draw", [lambda model, _: next(model.unlabelled[0]), draw_or_restart])
def test_iterator_that_each_part_draws_from(draw):
    model = Changing(draw)
    model.unlabelled = [itertools.count()]
    (message,) = run(model, 8)
    assert "the step changes `unlabelled[0]`, an iterator" in message
    assert next(model.unlabelled[0]) == 12  # the check has drawn nothing


def test_iterator_that_a_whole_batch_draws_from_twice():
    model = whole_batches(lambda model: next(model.unlabelled))
    model.unlabelled = iter(labelled(16 * 20))
    (message,) = run(model, "auto")
    assert "changes `unlabelled`, and ran again" in message


def test_file_is_neither_state_nor_an_iterator(tmp_path):
    model = Changing(lambda model, labels: print(labels, file=model.file), 0, 0)
    with open(tmp_path / "labels", "w") as model.file:
        assert run(model, "auto") == []


@pytest.mark.parametrize("point", ["check", "first step"])
def test_object_that_a_thread_shares_is_left_alone(point):
    size, *when = POINTS[point]
    model = Changing(lambda model, _: model.uploads.waiting.append("file"), *when)
    model.uploads = SimpleNamespace(lock=threading.Lock(), waiting=[])
    assert all("`uploads.waiting`" in message and "be restored" in message for message in run(model, size) or [""])
    assert len(model.uploads.waiting) > 7


@pytest.mark.parametrize(("start", "warnings"), [(0, 0), (4, 1)])
def test_large_tensor_is_copied_once_a_step_has_written_to_it(start, warnings):
    model = Changing(lambda model, labels: model.kept.bank.add_(len(labels)), start, 4)
    model.kept = with_buffer(100_000)
    found = run(model, "auto")
    assert (len(found), float(model.kept.bank[0])) == (warnings, 48 if warnings else 96)
    assert all("`kept.bank`. That could not be restored" in message for message in found)


@pytest.mark.parametrize(("start", "warnings"), [(0, 0), (4, 1)])
def test_large_model_is_not_compared_before_every_step(start, warnings):
    model = Changing(lambda model, labels: model.net[0].meter.add(labels), start, 4)
    model.net[0].meter = Meter()
    model.frozen = nn.ModuleList(nn.Linear(1, 1) for _ in range(300)).requires_grad_(False)
    found = run(model, "auto")
    assert (len(found), model.net[0].meter.count) == (warnings, 48 if warnings else 96)
    assert all("`net.0.meter` and 1 more. That could not be restored" in message for message in found)


@pytest.mark.parametrize("point", ["check", "first step"])
def test_hook_that_is_not_registered_again(point):
    size, *when = POINTS[point]
    outside = []
    model = Changing(lambda model, _: outside or outside.append(HOOKS["parameter"](model.net[0])), *when)
    assert "has not registered it again" in run(model, size)[-1]


def test_list_that_only_a_batch_hook_appends_to_is_not_blamed_on_a_retry():
    class Noting(Callback):
        def __init__(self):
            self.steps = []

        def on_train_batch_end(self, trainer, *_):
            self.steps += [trainer.global_step] * (trainer.global_step > 4)

    def step(model, batch):
        run_out_above(8 if model.global_step == 7 else 16, len(batch[0]))
        return model.net(batch[0]).square().mean()

    model = Stepping(step)
    model.frozen = nn.Sequential(*(nn.Linear(1, 1) for _ in range(400))).requires_grad_(False)
    assert fit(model, labelled(16 * 8), "auto", callbacks=[Noting()]) == []


def test_window_that_runs_again_after_a_hook_has_changed_a_teacher_warns():
    class Distilling(Stepping):
        def on_train_batch_end(self, *_):
            self.teacher[0].weight.data.mul_(0.99)

        def training_step(self, batch, batch_idx):
            output = self.net(batch[0])
            output.register_hook(lambda _: run_out_above(8 if batch_idx else 16, len(output)))
            return (output - self.teacher(batch[0])).square().mean()

    (message,) = fit(Distilling(None), labelled(), "auto", accumulate_grad_batches=2)
    assert "what a batch hook has changed since could not be restored" in message
