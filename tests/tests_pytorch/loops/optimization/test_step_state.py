# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""What a step keeps in plain attributes and in objects of the user's own is put back, or named in a warning."""

import itertools
import random
import threading
import time
from collections import Counter, OrderedDict, deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import LayerNorm
from torch.optim.lr_scheduler import ExponentialLR

from lightning.pytorch import Callback
from tests_pytorch.helpers.blocks import deep, run_out_above
from tests_pytorch.helpers.steps import Stepping, contrastive, cross_entropy, fit, labelled, numpy_noise


class AverageMeter:
    def __init__(self):
        self.latest = 0.0
        self.total = 0.0
        self.count = 0

    def update(self, value, count=1):
        self.latest = value
        self.total += value * count
        self.count += count


class Bank:
    def __init__(self, rows=()):
        self.rows = list(rows)
        self.seen = np.zeros(4)
        self.size = 0

    def add(self, labels):
        self.rows += labels.tolist()
        np.add.at(self.seen, labels.numpy(), 1)
        self.size += len(labels)


class Annealing:
    def __init__(self):
        self.steps = 0

    def next_weight(self):
        self.steps += 1
        return float(self.steps > 1000)


class MovingAverage:
    def __init__(self, model):
        self.shadow = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    def update_in_place(self, model):
        for name, parameter in model.named_parameters():
            self.shadow[name].data.lerp_(parameter.data, 0.01)

    def replace(self, model):
        for name, parameter in model.named_parameters():
            self.shadow[name] = 0.99 * self.shadow[name] + 0.01 * parameter.data


def running_out(change, loss=cross_entropy, dropout=0.0):
    """Returns a model whose step calls ``change``, and runs out of memory above ``model.room`` samples."""

    def step(model, batch):
        value = loss(model, batch)
        change(model, batch, value)
        run_out_above(model.room, len(batch[0]))
        return value

    model = Stepping(step, dropout=dropout)
    model.room = 8
    return model


@pytest.mark.parametrize("size", ["auto", 8])
def test_objects_of_the_users_own_end_as_in_a_plain_run(size):
    def change(model, batch, loss):
        model.meters["loss"].update(loss.item(), len(batch[0]))
        model.net[0].bank.add(batch[1])
        model.stats.inner.samples += len(batch[0])
        model.hparams.samples += len(batch[0])

    def run(size):
        model = running_out(change)
        model.room = 8 if size else 16
        model.meters = {"loss": AverageMeter()}
        model.net[0].bank = bank = Bank()
        model.stats = SimpleNamespace(inner=SimpleNamespace(samples=0))
        model.hparams.samples = 0
        assert fit(model, labelled(64), size) == []
        meter = model.meters["loss"]
        return [meter.total, meter.count, model.stats.inner.samples, model.hparams.samples, *bank.rows, *bank.seen]

    assert run(size) == pytest.approx(run(None))


@pytest.mark.parametrize("size", ["auto", 8])
def test_list_that_a_callbacks_forward_hook_fills(size):
    class Collecting(Callback):
        def setup(self, trainer, model, stage):
            self.rows = {"net": []}
            model.net.register_forward_hook(lambda _, __, output: self.rows["net"].extend(output.tolist()))

    callback = Collecting()
    assert fit(running_out(lambda *_: None), labelled(), size, callbacks=callback) == []
    assert len(callback.rows["net"]) == 32


def test_object_of_an_installed_package_is_left_alone():
    """As bitsandbytes does, it may have moved something out of a parameter, where it would not be put back."""
    state = type("MatmulState", (), {"__module__": "numpy"})()
    moved = [torch.ones(())]

    def change(model, batch, loss):
        if moved:
            model.state.scale = moved.pop()

    model = running_out(change)
    model.state = state
    assert fit(model, labelled(), "auto") == []
    assert state.scale == 1


def test_object_from_the_models_own_package_is_put_back_although_that_is_installed():
    model = running_out(lambda model, batch, loss: model.bank.add(batch[1]))
    model.__class__ = type("Installed", (Stepping,), {"__module__": "numpy.linalg"})
    model.bank = type("Installed", (Bank,), {"__module__": "numpy"})()
    assert fit(model, labelled(), "auto") == []
    assert model.bank.size == 32


def test_work_that_a_thread_finishes_during_a_failed_attempt_stays_finished():
    def upload():
        with uploads.lock:
            uploaded.extend(uploads.waiting)
            uploads.waiting.clear()

    def change(model, batch, loss):
        thread = threading.Thread(target=upload)
        thread.start()
        thread.join()

    uploaded = []
    model = running_out(change)
    model.uploads = uploads = SimpleNamespace(lock=threading.Lock(), waiting=["file"])
    assert fit(model, labelled(), "auto") == []
    assert uploaded == ["file"]


def test_outputs_that_the_model_collects_are_not_copied_for_every_step():
    model = running_out(lambda model, batch, loss: model.outputs.append({"loss": loss.detach()}))
    model.outputs = []
    with mock.patch("torch.stack", wraps=torch.stack) as stack:
        assert fit(model, labelled(16 * 30), "auto") == []
    assert len(model.outputs) == 60
    assert max(len(call.args[0]) for call in stack.call_args_list) < 30


def add_to(name):
    return lambda model, batch, loss: setattr(model, name, getattr(model, name, 0) + 1)


def move_center(model, batch, loss):
    model.center = 0.9 * model.center + 0.1 * batch[0].mean(0)


ONCE_FOR_EACH_STEP = {
    "steps": add_to("steps"),
    "not_yet_set": add_to("not_yet_set"),
    "calls['train']": lambda model, batch, loss: model.calls.update(["train"]),
    "annealing.steps": lambda model, batch, loss: model.annealing.next_weight(),
    "meter.count": lambda model, batch, loss: model.meter.update(loss.item()),
    "center": move_center,
    "in_place.shadow": lambda model, batch, loss: model.in_place.update_in_place(model.net),
    "replaced.shadow": lambda model, batch, loss: model.replaced.replace(model.net),
}


@pytest.mark.parametrize("loss", [cross_entropy, numpy_noise])
@pytest.mark.parametrize("name", ONCE_FOR_EACH_STEP)
def test_attribute_that_each_part_changes_is_named(name, loss):
    np.random.seed(0)
    model = running_out(ONCE_FOR_EACH_STEP[name], loss, dropout=0.2)
    model.steps = 10**6
    model.calls = Counter()
    model.annealing = Annealing()
    model.meter = AverageMeter()
    model.center = torch.zeros(4)
    model.in_place = MovingAverage(model.net)
    model.replaced = MovingAverage(model.net)
    (message,) = fit(model, labelled(), "auto")
    assert f"the step changes `{name}" in message


def keep_scratch(model, batch, loss):
    model.latest = (loss.item(), loss.detach(), batch[0], len(batch[0]), time.perf_counter(), random.random())
    model.auxiliary_loss = 2 * loss
    model.largest = max(model.largest, batch[0].max().item())
    model.losses.append(loss.item())
    model.cache.setdefault(len(batch[0]), torch.ones(len(batch[0])))
    model.meter.update(loss.item(), len(batch[0]))
    model.total += loss.detach() * len(batch[0])
    model.correct += int((model.net(batch[0]).argmax(1) == batch[1]).sum())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", [cross_entropy, numpy_noise])
def test_attributes_that_parts_leave_right_raise_no_alarm(loss, seed):
    np.random.seed(seed)
    model = running_out(keep_scratch, loss, dropout=0.2)
    model.largest = 0.0
    model.losses = []
    model.cache = OrderedDict()
    model.meter = AverageMeter()
    model.total = torch.tensor(1e7)
    model.correct = 0
    assert fit(model, labelled(seed=seed), "auto") == []


def whole_batches(change, room):
    """Returns a model that fits ``room`` if its activations are recomputed."""

    def step(model, batch):
        change(model)
        return contrastive(model, batch)

    return deep(step, LayerNorm, room, dropout=0)


def test_scheduler_that_the_step_advances():
    def run(room):
        model = whole_batches(lambda model: model.lr_schedulers().step(), room)
        optimizer = model.configure_optimizers()
        model.configure_optimizers = lambda: ([optimizer], [ExponentialLR(optimizer, 0.5)])
        assert fit(model, labelled(dtype=torch.float64), "auto") == []
        return [optimizer.param_groups[0]["lr"], *model.weights]

    assert run(200) == pytest.approx(run(10**9), abs=1e-12)


class ScheduleFree(torch.optim.SGD):
    """Notes in its groups that it has moved the weights to where they are trained."""

    def train(self):
        for group in self.param_groups:
            for parameter in () if group.get("train_mode") else group["params"]:
                parameter.data.mul_(0.5)
            group["train_mode"] = True


def test_optimizer_that_the_step_switches_to_training():
    def weights(size):
        def step(model, batch):
            optimizer.train()
            run_out_above(8 if size else 16, len(batch[0]))
            return cross_entropy(model, batch)

        model = Stepping(step, dropout=0)
        optimizer = ScheduleFree(model.net.parameters(), lr=0.1)
        model.configure_optimizers = lambda: optimizer
        assert fit(model, labelled(), size) == []
        return model.weights

    assert weights("auto") == weights(8) == pytest.approx(weights(None), abs=1e-6)


def test_weights_that_a_failed_attempt_and_the_first_part_both_change_are_named():
    def shrink_once(model, batch, loss):
        if not model.is_shrunk:
            model.scale.data.mul_(0.5)
            model.is_shrunk = True

    model = running_out(shrink_once)
    model.is_shrunk = False
    (message,) = fit(model, labelled(), "auto")
    assert "changes `scale`, and ran again" in message


def draw_or_restart(model):
    try:
        next(model.unlabelled)
    except Exception:
        model.unlabelled = itertools.count()


@pytest.mark.parametrize("size", ["auto", 8])
@pytest.mark.parametrize("draw", [lambda model: next(model.unlabelled), draw_or_restart])
def test_iterator_that_each_part_draws_from_is_named_and_the_check_draws_nothing(draw, size):
    model = running_out(lambda model, batch, loss: draw(model))
    model.unlabelled = itertools.count()
    (message,) = fit(model, labelled(16), size)
    assert "the step changes `unlabelled`" in message
    assert next(model.unlabelled) == (4 if size == "auto" else 2)  # two parts, and two failed attempts


def test_iterator_that_a_whole_batch_draws_from_twice_is_named():
    model = whole_batches(lambda model: next(model.unlabelled), 200)
    model.unlabelled = itertools.count()
    (message,) = fit(model, labelled(dtype=torch.float64), "auto")
    assert "changes `unlabelled`, and ran again" in message


def test_file_that_the_step_writes_to_is_no_iterator_that_it_draws_from(tmp_path):
    model = running_out(lambda model, batch, loss: print(loss.item(), file=model.file))
    with open(tmp_path / "losses", "w") as model.file:
        assert fit(model, labelled(), "auto") == []


def test_object_that_is_too_large_to_put_back_is_named():
    model = running_out(lambda model, batch, loss: model.bank.add(batch[1]))
    model.bank = Bank([index] for index in range(3000))
    (message,) = fit(model, labelled(), "auto")
    assert "`bank.seen` and 2 more, which cannot be put back" in message


def first_in_first_out(items, item):
    items.append(item)
    del items[0]


LONG_CONTAINERS = {
    "deque": (lambda: deque(range(5000)), deque.append),
    "full deque": (lambda: deque(range(5000), 5000), deque.append),
    "queue in a list": (lambda: list(range(5000)), first_in_first_out),
    "dict": (lambda: dict.fromkeys(range(5000)), lambda items, item: items.update({len(items): item})),
    "set": (lambda: set(range(5000)), lambda items, item: items.add(len(items))),
}


def remembering(name, failing_step, room):
    make, add = LONG_CONTAINERS[name]

    def change(model, batch, loss):
        model.room = room if model.global_step >= failing_step else 16
        for sample in batch[0]:
            add(model.memory, sample.tolist())

    model = running_out(change)
    model.memory = make()
    return model


@pytest.mark.parametrize("name", LONG_CONTAINERS)
def test_long_container_is_put_back(name):
    def memory(room):
        model = remembering(name, 1, room)
        assert fit(model, labelled(48), "auto") == []
        return model.memory

    assert memory(8) == memory(16)


def test_long_queue_that_a_failed_attempt_is_the_first_to_shift_is_named():
    (message,) = fit(remembering("full deque", 0, 8), labelled(), "auto")
    assert "could not be put back" in message
