# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""What `ExactResume` brings back besides the place in the data."""

import csv
import itertools
from datetime import timedelta

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics import MeanMetric

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    ExactResume,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.devices import only_on
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.resumed import Learner, assert_resumes_exactly, fit, inexact_warnings
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = [pytest.mark.long, pytest.mark.device]


def saved_position(name):
    return torch.load(f"saved/{name}.ckpt", weights_only=True)["loops"]["fit_loop"]["state_dict"]["position"]


class ByEpoch(Dataset):
    epoch = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + self.epoch


class StreamByEpoch(IterableDataset):
    epoch = 0

    def __iter__(self):
        return iter(range(self.epoch, 12 + self.epoch))


class SetsUpEpochs(Learner):
    """Its hook sets plain attributes and modes, and changes state that checkpoints hold."""

    def __init__(self, data):
        super().__init__(lambda: DataLoader(data(), 3))
        self.dropout = torch.nn.Dropout()
        self.frozen = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("decay", torch.ones(()))
        self.starts = []

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.epoch = self.current_epoch
        self.temperature = 1 + self.current_epoch + self.global_step
        self.decay *= 0.5
        self.starts.append(self.current_epoch)
        self.optimizers().param_groups[0]["lr"] *= 0.9
        torch.rand(1)
        if self.current_epoch == 1:
            self.dropout.eval()
            self.frozen.requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["starts"] = self.starts

    def on_load_checkpoint(self, checkpoint):
        self.starts = checkpoint["starts"]

    def forward(self, x):
        return self.dropout(x) * self.frozen / self.temperature + self.decay * len(self.starts)


class CountsEpochs(Callback):
    count = 0

    def on_train_epoch_start(self, trainer, model):
        self.count += 1

    def on_train_batch_start(self, trainer, model, *_):
        model.w.data += self.count / 100

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("data", [ByEpoch, StreamByEpoch])
@pytest.mark.parametrize("at", [2, 6, 8, 10])
def test_what_the_start_of_an_epoch_sets_up(data, at):
    assert_resumes_exactly(lambda: SetsUpEpochs(data), at, lambda: [CountsEpochs()])


def test_batch_size_that_the_start_of_an_epoch_sets():
    class Resizing(Learner):
        def on_train_epoch_start(self):
            self.batch_size = 3 - self.current_epoch
            self.trainer.reload_dataloaders()

    assert_resumes_exactly(Resizing, at=9)


def test_buffers_that_are_not_persistent():
    class Banks(Learner):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.zeros(50_000), persistent=False)
            self.register_buffer("constant", torch.ones(50_000), persistent=False)
            self.register_buffer("cache", None, persistent=False)

        def forward(self, x):
            self.bank.data[-1] += 0.1
            self.cache = self.bank[:1] * 0 if self.cache is None else torch.cat([self.cache, self.constant[:1]])
            return x + self.bank[-1] + self.cache.mean()

    assert_resumes_exactly(Banks, at=6)
    assert set(saved_position(6)["ranks"][0]["run"]["buffers"]) == {"bank", "cache"}


def test_checkpoint_subclass_that_reads_the_batch():
    class Careful(ModelCheckpoint):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            if len(batch) and not outputs["loss"].isnan():
                super().on_train_batch_end(trainer, model, outputs, batch, batch_idx)

    assert_resumes_exactly(Learner, 6, lambda: [Careful("careful", every_n_train_steps=2)])


class Tight(Learner):
    """Weights its samples, and runs out of memory in the backward pass of the fourth batch."""

    def micro_batch_weight(self, batch):
        return (batch + 1).sum()

    def training_step(self, batch, batch_idx):
        self.is_tight = batch_idx == 3
        return super().training_step(batch, batch_idx)

    def forward(self, x):
        if self.is_tight and len(x) > 2:
            x.register_hook(self.run_out)
        return x

    def run_out(self, _):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize("micro_batch_size", [2, "auto"])
@pytest.mark.parametrize("stop_at", [1, 2, 3])
def test_inside_a_window_with_micro_batches(micro_batch_size, stop_at):
    def weight(stop_at=None, at=None):
        callbacks = ExactResume(), OnExceptionCheckpoint("saved", "stop")
        flags = {"accumulate_grad_batches": 4, "micro_batch_size": micro_batch_size, "max_epochs": 2}
        return fit(Tight(stop_at=stop_at), *callbacks, at=at, **flags).weight

    whole = weight()
    weight(stop_at)
    assert weight(at="stop") == whole


def test_lbfgs_keeps_its_window_when_memory_runs_out():
    class Searching(Learner):
        def forward(self, x):
            # a count on the model would be put back with the failed attempt
            if self.trainer.micro_batch_size and self.trainer.fit_loop.batch_idx == 1 and next(calls) == 1:
                x.register_hook(Tight().run_out)
            return x

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    calls = itertools.count()  # the closure's second call for the window's second batch fails
    failing = Searching()
    plain = fit(Searching(), accumulate_grad_batches=2, max_epochs=1)
    assert fit(failing, accumulate_grad_batches=2, max_epochs=1, micro_batch_size="auto").weight == pytest.approx(
        plain.weight
    )
    assert failing.trainer._micro_batches._states["train"].retries == 1


@pytest.mark.parametrize(("stop_at", "accumulation"), [(3, 1), (3, 2), (4, 3)])
def test_half_the_batch_size_and_twice_the_accumulation(stop_at, accumulation):
    def window_ends(size, accumulation, **kwargs):
        model = Learner(lambda: DataLoader(range(48), size), kwargs.pop("stop_at", None))
        found = []
        note = LambdaCallback(on_before_optimizer_step=lambda *_: found.append(model.seen[-1][-1] + 1))
        callbacks = ExactResume(), OnExceptionCheckpoint("saved", "stop"), note
        fit(model, *callbacks, max_epochs=1, accumulate_grad_batches=accumulation, **kwargs)
        return found

    whole = window_ends(8, accumulation)
    before = window_ends(8, accumulation, stop_at=stop_at)
    assert before + window_ends(4, 2 * accumulation, at="stop") == whole


def test_finder_does_not_search_again_or_undo_a_later_size():
    class Shrinking(Learner):
        def on_train_batch_end(self, *_):
            if self.global_step == 2 and not self.trainer.tuning:
                self.batch_size = 2
                self.trainer.reload_dataloaders()

    whole = fit(Shrinking(), ExactResume(), BatchSizeFinder(max_val=4))
    finder = BatchSizeFinder(max_val=4)
    resumed = fit(Shrinking(), ExactResume(), finder, at=5)
    assert (finder.report, resumed.weight, set(map(len, resumed.seen))) == (None, whole.weight, {2})


def test_pending_effective_batch_size_waits_for_the_open_window():
    class InWindow(BatchSizeFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_batch_end(self, trainer, model, *_):
            if trainer.fit_loop.total_batch_idx == 0:
                self.scale_batch_size(trainer, model)

    def run(stop_at=None, at=None):
        callbacks = ExactResume(), OnExceptionCheckpoint("saved", "stop"), InWindow(max_val=2, effective_batch_size=4)
        model = fit(Learner(stop_at=stop_at), *callbacks, at=at, accumulate_grad_batches=3, max_epochs=2)
        return model.weight, model.trainer.global_step

    whole = run()
    run(stop_at=2)
    assert run(at="stop") == whole


class Logging(Learner):
    """Its validation loss is best in the first epoch."""

    def training_step(self, batch, batch_idx):
        self.log("x", float(batch_idx), on_step=True, on_epoch=True, batch_size=1)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val", float(self.global_step), batch_size=1)

    def val_dataloader(self):
        return DataLoader(range(1))


@pytest.mark.parametrize("at", [3, 4, 6])
@pytest.mark.filterwarnings("error:.*will be deleted")
def test_csv_log_has_each_row_once(at):
    def rows(**kwargs):
        fit(Logging(), ExactResume(), logger=CSVLogger("logs", version=0), log_every_n_steps=1, **kwargs)
        with open("logs/lightning_logs/version_0/metrics.csv") as file:
            return list(csv.DictReader(file))

    assert rows() == rows(at=at)


class Manual(Learner):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        if batch_idx % 2 == 0:
            optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2 == 1:
            optimizer.step()
        if self.trainer.fit_loop.total_batch_idx == getattr(self, "fails_at", None):
            raise InterruptedError


@pytest.mark.parametrize(("stop_at", "gradients"), [(5, {"w"}), (6, set())])
def test_manual_optimization_saves_only_gradients_that_a_step_still_needs(stop_at, gradients):
    whole = fit(Manual())
    fit(Manual(stop_at=stop_at), ExactResume(), OnExceptionCheckpoint("saved", "stop"))
    assert set(saved_position("stop")["ranks"][0]["run"]["gradients"]) == gradients
    assert fit(Manual(), ExactResume(), at="stop").weight == whole.weight


def save_from(hook):
    return LambdaCallback(**{
        hook: lambda trainer, *_: trainer.current_epoch and trainer.save_checkpoint("saved/own.ckpt")
    })


@pytest.mark.parametrize(
    ("callback", "at", "first", "second", "reason"),
    [
        (save_from("on_before_backward"), "own", {}, {}, "inside a batch"),
        (save_from("on_train_epoch_start"), "own", {}, {}, "before an epoch's first batch"),
        (save_from("on_train_end"), "own", {"max_steps": 6}, {}, "had been ended early"),
        (Callback(), 6, *[{"val_check_interval": timedelta(hours=1)}] * 2, "clock"),
        (
            Callback(),
            6,
            *[{"val_check_interval": {"steps": 9}, "reload_dataloaders_every_n_epochs": 2}] * 2,
            "reloaded in other",
        ),
    ],
)
def test_each_known_limit_has_its_warning(callback, at, first, second, reason):
    fit(Logging(), ExactResume(), callback, **first)
    with pytest.warns(UserWarning, match=f"The resumed run is not exact: .*{reason}"):
        fit(Logging(), ExactResume(), at=at, **second)


def test_old_torchdata_is_named(monkeypatch):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    monkeypatch.setattr(stateful.sampler.BatchSampler, "sampler_iter", None, raising=False)  # as it had before 0.11
    with pytest.warns(UserWarning, match="need torchdata 0.11 or later"):
        fit(Learner(lambda: stateful.StatefulDataLoader(range(12), 3)), ExactResume())


def test_manual_step_that_had_stepped_before_its_exception():
    model = Manual()
    model.fails_at = 1
    with inexact_warnings() as caught:
        fit(model, ExactResume(), OnExceptionCheckpoint("saved", "stop"))
        fit(Manual(), ExactResume(), at="stop")
    assert ["saved on an exception" in message for message in caught] == [True, True]


@on_linux
@only_on("cpu")
def test_positions_go_to_the_writer_alone_and_from_the_host():
    class OnDevice(torch.Tensor):
        def __reduce_ex__(self, protocol):
            raise AssertionError("a device's tensor was pickled")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    def run(rank):
        def note(trainer, model, checkpoint):
            (own,) = checkpoint["loops"]["fit_loop"]["state_dict"]["position"]["ranks"].values()
            own["run"]["buffers"]["on_device"] = torch.ones(1).as_subclass(OnDevice)
            checkpoints.append(checkpoint)

        checkpoints = []
        fit(
            Learner(),
            ExactResume(),
            LambdaCallback(on_save_checkpoint=note),
            devices=2,
            strategy=DDPStrategy(),
            max_steps=1,
        )
        return list(checkpoints[0]["loops"]["fit_loop"]["state_dict"]["position"]["ranks"])

    assert on_ranks(2, run) == [[0, 1], [1]]


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        (
            "position",
            lambda record: record["ranks"][0]["places"][0].pop("samples_consumed"),
            r"places\.0\.samples_consumed` is missing",
        ),
        ("position", lambda record: record.update(version=4), "`position` has format 4"),
        (
            "position",
            lambda record: record["ranks"][0]["run"]["part_sizes"]["train"].pop("sizes"),
            r"part_sizes\.train\.sizes` is missing",
        ),
        ("micro_batch_size", lambda record: record.pop("sizes"), r"`micro_batch_size\.sizes` is missing"),
    ],
)
def test_resuming_from_a_damaged_key(key, damage, message):
    fit(Learner(), ExactResume(), max_epochs=1, micro_batch_size=2)
    checkpoint = torch.load("saved/2.ckpt", weights_only=True)
    damage(checkpoint["loops"]["fit_loop"]["state_dict"][key])
    torch.save(checkpoint, "saved/damaged.ckpt")
    with pytest.raises(MisconfigurationException, match=message):
        fit(Learner(), ExactResume(), at="damaged", micro_batch_size=2)


def test_parts_are_joined_as_before_although_a_counter_in_the_step_suggests_another_rule(tmp_path):
    class Counting(BoringModel):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def training_step(self, batch):
            self.calls += 1
            self.log("value", batch.mean() - self.calls)  # on zeros, the whole's is the largest of the parts'
            return self.layer.weight.sum()

    def last_value(ckpt_path):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = quiet_trainer(
            max_epochs=1,
            limit_val_batches=0,
            micro_batch_size=2,
            enable_checkpointing=True,
            callbacks=[ExactResume(), saver],
        )
        samples = 1e8 * torch.tensor([1.0, 2, 4, 9, 0, 0, 0, 0, 1, 2, 4, 9])
        with pytest.warns(UserWarning, match="the step changes `calls`"):
            trainer.fit(Counting(), DataLoader(samples, 4), ckpt_path=ckpt_path)
        return float(trainer.callback_metrics["value"])

    assert last_value(None) == last_value(tmp_path / "step=1.ckpt") == pytest.approx(4e8)


@pytest.mark.filterwarnings("error::lightning.pytorch.utilities.MicroBatchWarning")
def test_metric_counts_a_split_batch_once_after_a_resume(tmp_path):
    class Tracking(BoringModel):
        def __init__(self):
            super().__init__()
            self.tracked = MeanMetric()

        def training_step(self, batch):
            self.tracked(batch.mean())
            return self.layer.weight.sum()

    def mean(ckpt_path):
        model = Tracking()
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        flags = {"max_epochs": 1, "limit_val_batches": 0, "micro_batch_size": 2, "enable_checkpointing": True}
        trainer = quiet_trainer(callbacks=[ExactResume(), saver], **flags)
        trainer.fit(model, DataLoader(torch.arange(10.0), 4), ckpt_path=ckpt_path)
        return float(model.tracked.compute())

    assert mean(None) == mean(tmp_path / "step=1.ckpt") == pytest.approx((1.5 + 5.5 + 8.5) / 3)
