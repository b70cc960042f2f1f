"""Measures what the fork adds to a training step and to a trial, against a BoringModel step in the same run."""

import logging
import sys
import warnings
from collections import deque
from itertools import islice
from time import perf_counter
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset, RandomIterableDataset
from lightning.pytorch.loops._data.stream_checks import _StreamChecks
from lightning.pytorch.loops.epoch_position import _Position
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader

BATCH_SIZE, BATCHES = 32, 20_000


def trainer(**flags: Any) -> Trainer:
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", logger=False, **quiet, **flags)


def least(measure: Callable[[], float], repeats: int = 7) -> float:
    return min(measure() for _ in range(repeats))


def seconds_each(function: Callable[[], Any]) -> float:
    start = perf_counter()
    for _ in range(BATCHES):
        function()
    return (perf_counter() - start) / BATCHES


def step_seconds() -> float:
    start = perf_counter()
    trainer(max_epochs=1, limit_val_batches=0).fit(BoringModel(), DataLoader(RandomDataset(32, 2000)))
    return (perf_counter() - start) / 2000


def index_batches(samples: int, tracked: bool) -> Any:
    """A shuffled loader's source of index batches, which is the only part that tracking touches."""
    loader = DataLoader(range(samples), batch_size=BATCH_SIZE, shuffle=True)
    batches = iter(_Position(loader, lambda: 0) if tracked else loader)._sampler_iter
    next(batches)  # draws the permutation
    return batches


def tracking_seconds(samples: int) -> float:
    def fetch(tracked: bool) -> float:
        return seconds_each(index_batches(samples, tracked).__next__)

    reloader = trainer().fit_loop._reloader
    return least(lambda: fetch(True)) - least(lambda: fetch(False)) + seconds_each(lambda: reloader.before_batch(None))


def objects_near_the_end(samples: int, tracked: bool) -> int:
    before = sys.getallocatedblocks()
    batches = index_batches(samples, tracked)
    deque(islice(batches, samples // BATCH_SIZE - 2), maxlen=0)
    return sys.getallocatedblocks() - before


def stream_check_seconds() -> float:
    loader = CombinedLoader(DataLoader(RandomIterableDataset(32, 64), batch_size=8))
    checks, batch = _StreamChecks(), {"inputs": torch.ones(8, 32), "labels": torch.ones(8)}
    return seconds_each(lambda: checks.on_batch(loader, batch, 0))


class Timed(BoringModel):
    batch_size, in_steps = 2, 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self.in_steps -= perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.in_steps += perf_counter()

    on_validation_batch_start, on_validation_batch_end = on_train_batch_start, on_train_batch_end

    def train_dataloader(self) -> DataLoader:
        return DataLoader(RandomDataset(32, 256), batch_size=self.batch_size)

    val_dataloader = train_dataloader


def trial_seconds() -> float:
    """A whole search, the start of the Trainer and data loading included, less the steps."""
    model, tuner = Timed(), Tuner(trainer(max_epochs=1))
    start = perf_counter()
    tuner.scale_batch_size(model)
    return (perf_counter() - start - model.in_steps) / len(tuner.batch_size_report.trials)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    step = least(step_seconds, 3)
    print(f"BoringModel step: {step * 1e6:.0f} us")
    for samples in (1_000_000, 10_000_000):
        objects = objects_near_the_end(samples, True) - objects_near_the_end(samples, False)
        share = tracking_seconds(samples) / step
        print(f"Position tracking, {samples:,} samples: {share:.2%} of a step, {objects} more Python objects")
    print(f"Short-batch check: {least(stream_check_seconds) / step:.2%} of a step")
    trial = least(trial_seconds)
    print(f"A trial outside the model's steps: {trial * 1e3:.1f} ms, or {trial / step:.0f} steps")
