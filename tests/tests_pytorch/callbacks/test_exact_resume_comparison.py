# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A resumed run compares itself with its checkpoint, and is the same run or names what differs."""

import collections
import copy
import os
import random
import warnings

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import EMAWeightAveraging, ExactResume, LambdaCallback, StochasticWeightAveraging
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities._state.serialize import _decode, _encode
from tests_pytorch.helpers.devices import only_on
from tests_pytorch.helpers.resumed import Learner, assert_resumes_exactly, fit, inexact_warnings
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = pytest.mark.device


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resumed(make_model, at=6, make_callbacks=list, **flags):
    """Returns the uninterrupted model, the resumed one, and the warnings of the latter."""
    whole = fit(make_model(), ExactResume(), *make_callbacks(), **flags)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fit(make_model(), ExactResume(), *make_callbacks(), at=at, **flags)
    return whole, model, [str(warning.message) for warning in caught]


def containing(text, messages):
    return [message for message in messages if text in message]


class Scheduled(Learner):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += 1
        return super().forward(x)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.5)]


@pytest.mark.parametrize("at", [4, 6])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("`w`", lambda trainer, model: torch.nn.init.ones_(model.w)),
        ("`total`", lambda trainer, model: model.total.zero_()),
        ("optimizers[0].state", lambda trainer, model: trainer.optimizers[0].state.clear()),
        ("optimizers[0].param_groups", lambda trainer, model: trainer.optimizers[0].param_groups[0].update(lr=0.7)),
        ("lr_schedulers[0]", lambda trainer, model: setattr(model.lr_schedulers(), "last_epoch", 9)),
    ],
)
def test_what_a_start_hook_overwrites_is_named(name, change, at):
    *_, said = resumed(Scheduled, at, lambda: [LambdaCallback(on_train_start=change)])
    (message,) = containing("not exact", said)
    assert name in message
    assert message.count("`") == 2


@pytest.mark.parametrize("averages", [False, True])
def test_checkpoint_from_after_fit_is_exact_unless_the_average_has_replaced_the_weights(averages):
    def train(epochs, ckpt_path=None):
        torch.manual_seed(0)
        averaging = [EMAWeightAveraging(decay=0.9)] if averages else []
        trainer = quiet_trainer(max_epochs=epochs, callbacks=[ExactResume(), *averaging])
        trainer.fit(BoringModel(), DataLoader(torch.randn(4, 32), shuffle=True), ckpt_path=ckpt_path)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return trainer.lightning_module.layer.weight.tolist()

    whole = train(2)
    train(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        continued = train(2, "1.ckpt")
    said = containing(
        "not exact: its weights were changed after training", [str(warning.message) for warning in caught]
    )
    assert (continued != whole, len(said)) == (averages, averages)


def test_rate_that_a_start_hook_sets_is_used():
    def set_rate(trainer, model):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.0

    fit(Learner(), ExactResume())
    model = fit(Learner(), ExactResume(), LambdaCallback(on_train_start=set_rate), at=6)
    assert model.weight == torch.load("saved/6.ckpt")["state_dict"]["w"].item()


class Average:
    """Is kept beside the model, as diffusers' `EMAModel` is."""

    def __init__(self):
        self.shadow = [torch.zeros((), dtype=torch.float64)]
        self.steps = 0

    def step(self, weight):
        self.steps += 1
        self.shadow[0].lerp_(weight.detach(), 1 / self.steps)

    def state_dict(self):
        return {"shadow": self.shadow, "steps": self.steps}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]
        self.steps = state["steps"]


class Averaging(Learner):
    def __init__(self):
        super().__init__()
        self.average = Average()
        self.helpers = {"slow": Average()}
        self.hidden = [torch.nn.Linear(1, 1).requires_grad_(False)]  # so that it is no submodule

    def on_train_batch_end(self, *_):
        self.average.step(self.w)
        self.helpers["slow"].step(self.w / 2)
        self.hidden[0].bias.copy_(self.average.shadow[0] + self.hidden[0].bias * (self.average.steps > 1))

    @property
    def outcome(self):
        return [float(self.average.shadow[0]), float(self.helpers["slow"].shadow[0]), float(self.hidden[0].bias)]


@pytest.mark.parametrize("at", [4, 6])
@only_on("cpu")
def test_attributes_with_a_state_dict_come_back(at):
    whole, model, said = resumed(Averaging, at)
    assert model.outcome == whole.outcome
    assert containing("not exact", said) == []
    assert containing("Training had changed", said) == containing("changed `seen`, which", said)


@only_on("cpu")
def test_attribute_of_a_datamodule():
    class Data(LightningDataModule):
        def __init__(self):
            super().__init__()
            self.average = Average()
            self.served = 0

        def train_dataloader(self):
            return DataLoader(range(12), 3)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.average.step(batch.double().mean())
            self.served += 1
            return batch

    first = quiet_trainer(max_steps=3, callbacks=ExactResume())
    first.fit(Learner(), Data())
    first.save_checkpoint("3.ckpt")
    data = Data()
    with pytest.warns(UserWarning, match="Training had changed `datamodule.served`"):
        quiet_trainer(max_steps=5, callbacks=ExactResume()).fit(Learner(), data, ckpt_path="3.ckpt", weights_only=True)
    assert (data.average.steps, data.served) == (5, 2)


def test_module_that_was_kept_out_of_the_checkpoint_stays_out_while_it_is_unchanged():
    class Guided(Learner):
        def __init__(self):
            super().__init__()
            self.teacher = [torch.nn.Linear(500, 500)]

    fit(Guided(), ExactResume(), max_epochs=1)
    assert os.path.getsize("saved/2.ckpt") < 500 * 500


class Collecting(Learner):
    def __init__(self):
        super().__init__()
        self.bank = []
        self.constant = list(range(100))
        self.metric = MeanMetric()

    def training_step(self, batch, batch_idx):
        self.bank.append(batch)
        self.metric.update(batch)
        return (self.w - batch).square().mean()


def test_other_attributes_are_named_and_not_restored():
    whole, model, said = resumed(Collecting)
    (message,) = containing("Training had changed", said)
    assert message.startswith("Training had changed `bank`, which")
    assert "`on_save_checkpoint`" in message
    assert (len(model.bank), containing("not exact", said)) == (len(whole.bank) - 6, [])


def test_attribute_that_the_hooks_save_is_not_named():
    class Saving(Collecting):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["bank"] = self.bank

        def on_load_checkpoint(self, checkpoint):
            self.bank = checkpoint["bank"]

    whole, model, said = resumed(Saving)
    assert (len(model.bank), containing("Training had changed", said)) == (len(whole.bank), [])


@pytest.mark.parametrize("at", [2, 4, 6, 10, 12])
def test_stochastic_weight_averaging(at):
    assert_resumes_exactly(Scheduled, at, lambda: [StochasticWeightAveraging(0.01, 2, 4)], max_epochs=5)


class Swapping(Callback):
    """Holds the averaged weights in the model between epochs, and from the start of the fit."""

    average = None
    stash = None

    def on_fit_start(self, trainer, model):
        self.average = model.w.detach().clone() if self.average is None else self.average
        self.on_train_epoch_end(trainer, model)

    def on_train_epoch_start(self, trainer, model):
        model.w.data.copy_(self.stash.data)

    def on_train_batch_end(self, trainer, model, *_):
        self.average.lerp_(model.w.detach(), 0.1)

    def on_train_epoch_end(self, trainer, model):
        self.stash = model.w.clone()
        model.w.data.copy_(self.average)

    def state_dict(self):
        return {"average": self.average, "stash": self.stash}

    def load_state_dict(self, state):
        self.average = state["average"]
        self.stash = state["stash"]


@pytest.mark.parametrize("at", [2, 4, 6])
def test_callback_that_swaps_weights_at_the_start(at):
    assert_resumes_exactly(Learner, at, lambda: [Swapping()])


def test_generator_beside_one_that_is_made_later():
    class Drawing(Learner):
        def __init__(self):
            super().__init__()
            self.generators = {"noise": np.random.default_rng(1)}

        def on_train_batch_start(self, *_):
            self.generators.setdefault("another", random.Random(0))

        def forward(self, x):
            return x * self.generators["noise"].random()

    whole, model, said = resumed(Drawing)
    assert model.weight == whole.weight
    (message,) = containing("not exact", said)
    assert "generators['another']" in message


@pytest.mark.parametrize(
    "value",
    [
        {"recent": collections.deque([1, 2], maxlen=4)},
        [collections.OrderedDict(a=(1, {2}))],
        collections.Counter("aab"),
    ],
)
def test_containers_keep_their_type_and_bounds(value):
    torch.save(_encode(value), "value.pt")
    assert repr(_decode(torch.load("value.pt", weights_only=True))) == repr(value)


def test_sampler_with_a_bounded_queue():
    class NoRepeats:
        def __init__(self):
            self.random = random.Random(0)
            self.recent = {"train": collections.deque(maxlen=4)}

        def __len__(self):
            return 12

        def __iter__(self):
            recent = self.recent["train"]
            for _ in range(12):
                recent.append(self.random.choice([index for index in range(24) if index not in recent]))
                yield recent[-1]

    assert_resumes_exactly(lambda: Learner(lambda: DataLoader(range(24), 3, sampler=NoRepeats())), 2)


class Drawn(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return (self.draw() for _ in range(12))


@pytest.mark.parametrize("stop_at", [1, 4, 5, 8])
@pytest.mark.parametrize("is_own", [False, True])
def test_stream_that_draws_random_numbers(stop_at, is_own):
    def run(stop_at=None, at=None):
        generator = random.Random(5) if is_own else random
        stream = Drawn(lambda: generator.randrange(12) + int(torch.randint(3, ())))
        model = Learner(lambda: DataLoader(stream, 3), stop_at)
        return fit(model, ExactResume(), at=at, seed=0 if at is None else 1)

    whole = run()
    run(stop_at)
    with inexact_warnings() as said:
        model = run(at=stop_at)
    assert (model.seen, model.weight, said) == (whole.seen[stop_at:], whole.weight, [])


@only_on("cpu")
def test_stream_of_batch_objects_that_does_not_repeat():
    class Batch:
        def __init__(self, samples):
            self.x = torch.tensor(samples)

    class Unpacking(Learner):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.x, batch_idx)

    stream = Drawn(lambda: random.SystemRandom().randrange(10**9))
    *_, said = resumed(lambda: Unpacking(lambda: DataLoader(stream, 3, collate_fn=Batch)))
    assert containing("led to another batch", said)


def test_numpy_indices_take_the_room_of_ints():
    class Shuffling:
        def __init__(self, kind):
            self.kind = kind

        def __len__(self):
            return 20_000

        def __iter__(self):
            return map(self.kind, np.random.permutation(len(self)))

    sizes = []
    for kind in (int, np.int64):
        loader = DataLoader(range(20_000), 3, sampler=Shuffling(kind))
        assert_resumes_exactly(lambda: Learner(lambda: copy.copy(loader)), 2, max_steps=4)  # noqa: B023
        sizes.append(os.path.getsize("saved/2.ckpt"))
    assert sizes[1] < 1.01 * sizes[0]


@pytest.mark.parametrize("seed", [None, "7"])
def test_global_seed_is_left_as_it_was_found(monkeypatch, seed):
    fit(Learner(), ExactResume(), seed=3)
    monkeypatch.delenv("PL_GLOBAL_SEED")
    if seed is not None:
        monkeypatch.setenv("PL_GLOBAL_SEED", seed)
    quiet_trainer(max_epochs=3, callbacks=ExactResume()).fit(Learner(), ckpt_path="saved/6.ckpt")
    assert os.environ.get("PL_GLOBAL_SEED") == seed
