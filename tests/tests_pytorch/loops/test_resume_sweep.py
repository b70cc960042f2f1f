# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Resumes from every checkpoint that a small run can write, and compares the rest with the uninterrupted run."""

import copy
import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.plugins import TorchCheckpointIO
from tests_pytorch.helpers.traced import Stream, TracedModel, fit_on_ranks, quiet_trainer

pytestmark = pytest.mark.long

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
RandomSampler = pytest.importorskip("torchdata.stateful_dataloader.sampler").RandomSampler

HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_start",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
)


class InMemory(TorchCheckpointIO):
    def __init__(self):
        self.files = {}

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.files[str(path)] = copy.deepcopy(checkpoint)

    def load_checkpoint(self, path, *args, **kwargs):
        return copy.deepcopy(self.files[str(path)])


class SaveEverywhere(Callback):
    """Saves what an exception in each hook would, and notes how far the run had come."""

    save_on_exception = True

    def __init__(self):
        self.points = []
        for hook in HOOKS:
            setattr(self, hook, lambda trainer, model, *_, hook=hook: self.save(trainer, model, hook))

    def save(self, trainer, model, hook):
        if not trainer.sanity_checking:
            path = f"{len(self.points)}-{hook}"
            trainer.save_checkpoint(path, weights_only=False)
            self.points.append((path, len(model.events)))


class Counting:
    """A stateful loader of the kind that people write themselves."""

    def __init__(self, batches):
        self.batches, self.start, self.position = batches, 0, 0

    def __len__(self):
        return self.batches

    def __iter__(self):
        start, self.start = self.start, 0
        self.position = start
        return (self.batch(index) for index in range(start, self.batches))

    def batch(self, index):
        self.position = index + 1
        return torch.tensor([index])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


def offset(model):
    """Shows in the samples in which epoch a loader was built."""
    return 10 * model.current_epoch if model.trainer.reload_dataloaders_every_n_epochs else 0


def data(model):
    return range(offset(model), offset(model) + 4)


def seeded():
    return torch.Generator().manual_seed(0)


LOADERS = {
    "plain": lambda model: DataLoader(data(model)),
    "distributed": lambda model: DataLoader(data(model), sampler=DistributedSampler(data(model), 1, 0)),
    "stateful": lambda model: StatefulDataLoader(data(model)),
    "shuffled": lambda model: StatefulDataLoader(range(4), sampler=RandomSampler(range(4), generator=seeded())),
    "stream": lambda model: StatefulDataLoader(Stream(4)),
    "custom": lambda model: Counting(4),
}


class Model(TracedModel):
    def __init__(self, kind, estimate=False):
        super().__init__(loader=LOADERS[kind])
        self.estimate = estimate

    def configure_optimizers(self):
        if self.estimate:
            assert self.trainer.estimated_stepping_batches
        optimizer = super().configure_optimizers()
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for _ in range(2)]
        return [optimizer], [{"scheduler": s, "interval": i} for s, i in zip(schedulers, ("step", "epoch"))]

    def on_train_batch_start(self, batch, batch_idx):
        loop = self.trainer.fit_loop.epoch_loop
        self.counters = (loop._batches_that_stepped, loop.total_batch_idx, self.optimizers().param_groups[0]["lr"])

    def training_step(self, batch, batch_idx):
        self.events.append(("train", self.current_epoch, batch_idx, self.global_step, self.counters, batch.tolist()))
        return self.loss(batch)

    def val_dataloader(self):
        return DataLoader(range(offset(self), offset(self) + 2))


def cases():
    """A seeded sample of the cross product, in which every value meets every loader."""
    axes = [
        [{"max_epochs": 3}, {"max_steps": 5}, {"max_epochs": 2, "max_steps": 8}],
        [
            {},
            {"limit_val_batches": 0},
            {"val_check_interval": 2},
            {"check_val_every_n_epoch": 2},
            {"val_check_interval": 3, "check_val_every_n_epoch": None},
            {"val_check_interval": {"steps": 1}},
        ],
        [{}, {"accumulate_grad_batches": 3}, {"schedule": {0: 1, 1: 3}}],
        [{}, {"limit_train_batches": 3}, {"reload_dataloaders_every_n_epochs": 1}],
        [{}, {"estimate": True}, {"num_sanity_val_steps": 1}],
    ]
    rng = random.Random(0)
    for kind in LOADERS:
        columns = [itertools.cycle(rng.sample(axis, len(axis))) for axis in axes]
        for parts in itertools.islice(zip(*columns), 6):
            yield kind, {key: value for part in parts for key, value in part.items()}
    for every in (1, 2):
        yield "stateful", {"max_epochs": 5, "reload_dataloaders_every_n_epochs": 2, "check_val_every_n_epoch": every}
    yield "stateful", {"max_epochs": 2, "val_check_interval": 0.5, "limit_train_batches": 0.8}


def sweep(kind, flags):
    flags, storage = dict(flags), InMemory()
    estimate, schedule = flags.pop("estimate", False), flags.pop("schedule", None)

    def fit(*callbacks, path=None):
        model = Model(kind, estimate)
        callbacks = [*callbacks, *([GradientAccumulationScheduler(dict(schedule))] if schedule else [])]
        quiet_trainer(callbacks=callbacks, plugins=storage, **flags).fit(model, ckpt_path=path)
        return model.events

    saver = SaveEverywhere()
    control = fit(saver)
    for path, done in saver.points:
        expected, found = control[done:], fit(path=path)
        first = next((event for event in expected if event[0] == "train"), None)
        if kind in ("plain", "distributed") and first is not None and first[2] > 0:  # its samples start again
            expected, found = (
                [event[:-1] if event[:2] == first[:2] else event for event in events] for events in (expected, found)
            )
        assert found == expected, path
    return len(saver.points)


@pytest.mark.parametrize(("kind", "flags"), list(cases()), ids=str)
def test_every_checkpoint_resumes_exactly(kind, flags):
    assert sweep(kind, flags) > 10


def resumed(tmp_path, make_model, name, saving, **flags):
    """Returns the uninterrupted model, and one resumed from the ``ModelCheckpoint`` file ``name``."""
    models = make_model(), make_model()
    extra = flags.pop("callbacks", list)
    for model, path in zip(models, (None, tmp_path / "first" / f"{name}.ckpt")):
        checkpoint = ModelCheckpoint(tmp_path / ("second" if path else "first"), "{step}", save_top_k=-1, **saving)
        quiet_trainer(enable_checkpointing=True, callbacks=[checkpoint, *extra()], **flags).fit(model, ckpt_path=path)
    return models


@pytest.mark.parametrize(
    ("batches", "saving", "flags"),
    [
        (6, {}, {"max_epochs": 3, "max_steps": 18}),
        (4, {}, {"max_steps": 8, "limit_val_batches": 0}),
        (4, {"every_n_train_steps": 4}, {"max_epochs": 3, "limit_val_batches": 0}),
    ],
)
def test_no_epoch_is_lost_or_stretched(tmp_path, batches, saving, flags):
    def make_model():
        return TracedModel(loader=lambda _: StatefulDataLoader(range(batches)))

    control, model = resumed(tmp_path, make_model, f"step={batches}", saving, **flags)
    assert model.events == [event for event in control.events if event[1] > 0]


def test_validation_that_was_due_runs_once(tmp_path):
    flags = {"max_steps": 6, "val_check_interval": 3}
    for step, expected in ((3, [3, 6]), (6, [6])):
        _, model = resumed(tmp_path / str(step), TracedModel, f"step={step}", {"every_n_train_steps": 3}, **flags)
        assert model.val_steps == expected


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 2}])
@pytest.mark.parametrize("interval", [{"steps": 2}, 6])
@pytest.mark.parametrize("step", [2, 4, 6])
def test_no_checkpoint_is_written_twice(tmp_path, step, interval, saving):
    flags = {"val_check_interval": interval, "check_val_every_n_epoch": None, "accumulate_grad_batches": 3}
    resumed(tmp_path, TracedModel, f"step={step}", saving, max_steps=8, **flags)
    assert {path.name for path in (tmp_path / "second").iterdir()} == {f"step={s}.ckpt" for s in range(step + 2, 9, 2)}


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_workers_get_the_next_epochs_order(tmp_path, loader):
    def make_model():
        sampler = DistributedSampler(range(8), 1, 0)
        return TracedModel(loader=lambda _: loader(range(8), batch_size=2, sampler=sampler, num_workers=1))

    control, model = resumed(tmp_path, make_model, "step=4", {}, max_epochs=2)
    assert model.order() == control.order(1) != control.order(0)


def test_two_ranks_resume_at_a_pending_validation(tmp_path):
    flags = {"max_epochs": 2, "enable_checkpointing": True}
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    control = fit_on_ranks(TracedModel(16, 2), tmp_path, callbacks=[saver], **flags)
    ranks = fit_on_ranks(TracedModel(16, 2), tmp_path, ckpt_path=tmp_path / "step=4.ckpt", **flags)
    for rank, expected in zip(ranks, control):
        assert rank == {**expected, "events": expected["events"][4:]}


@pytest.mark.parametrize("failing", ["dataset", "training_step", "validation_step"])
def test_real_exception(tmp_path, failing):
    armed = [True]

    def trip(place, condition):
        if place == failing and condition and armed:
            raise RuntimeError(armed.pop())

    class Data(list):
        def __getitem__(self, index):
            trip("dataset", index == 2)
            return index

    class Failing(TracedModel):
        def training_step(self, batch, batch_idx):
            trip("training_step", batch_idx == 2)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            trip("validation_step", batch_idx == 1)
            super().validation_step(batch, batch_idx)

    first, second, control = (Failing(loader=lambda _: StatefulDataLoader(Data(range(4)))) for _ in range(3))
    with pytest.raises(RuntimeError, match="True"):
        quiet_trainer(max_epochs=2, enable_checkpointing=True, callbacks=OnExceptionCheckpoint(tmp_path)).fit(first)
    quiet_trainer(max_epochs=2).fit(second, ckpt_path=tmp_path / "on_exception.ckpt")
    quiet_trainer(max_epochs=2).fit(control)
    assert first.events + second.events == control.events
    assert torch.equal(second.layer.weight, control.layer.weight)


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
@pytest.mark.parametrize(("step", "saving", "plateau_steps"), [(4, {"every_n_train_steps": 4}, 2), (8, {}, 1)])
def test_monitors_survive_the_loss_of_logged_metrics(tmp_path, bar, step, saving, plateau_steps):
    class Plateau(TracedModel):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.plateau, "monitor": "val_loss"}}

    flags = {"max_epochs": 2, "enable_progress_bar": True, "callbacks": lambda: [bar(), EarlyStopping("val_loss")]}
    _, model = resumed(tmp_path, Plateau, f"step={step}", {"save_on_train_epoch_end": False, **saving}, **flags)
    assert model.val_steps[-1] == 16
    assert model.plateau.last_epoch == plateau_steps


def test_raising_max_steps_goes_on_with_the_same_epoch(tmp_path):
    first, second, control = (Model("stateful") for _ in range(3))
    trainer = quiet_trainer(max_steps=6)
    trainer.fit(first)
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    quiet_trainer(max_steps=10).fit(second, ckpt_path=tmp_path / "end.ckpt")
    quiet_trainer(max_steps=10).fit(control)
    assert first.events + second.events == control.events


def test_another_loader_may_follow_an_epochs_end(tmp_path):
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(Model("stateful"))
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    model = Model("custom")
    with pytest.warns(UserWarning, match="could not be loaded"):
        quiet_trainer(max_epochs=2).fit(model, ckpt_path=tmp_path / "end.ckpt")
    assert model.order() == [0, 1, 2, 3]
