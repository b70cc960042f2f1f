"""Measures what the fork adds to a step of BoringModel, which is the cheapest there is, and how long a resume takes."""

import logging
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from statistics import median, quantiles
from time import perf_counter, process_time
from typing import Any

import pandas
import torch
from stock import stock_path
from torch.nn import TransformerEncoderLayer
from torch.utils.data import DataLoader, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.demos.boring_classes import BoringModel

STEPS = 500
ROUNDS = 2
PROCESSES = 8


class Timed(BoringModel):
    def on_train_epoch_start(self) -> None:
        self.seconds = -process_time()

    def on_train_epoch_end(self) -> None:
        self.seconds += process_time()


class Indices(Timed):
    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.layer.bias.sum()


class Clocked(BoringModel):
    def on_train_epoch_start(self) -> None:
        self.start = perf_counter()

    def on_train_epoch_end(self) -> None:
        self.log("seconds", perf_counter() - self.start)


def trainer(**flags: Any) -> Trainer:
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", logger=False, max_epochs=1, limit_val_batches=0, **quiet, **flags)


def step_seconds(kind: str, folder: str) -> float:
    """Of one fit, which may save checkpoints and never comes to it."""
    chosen = [callbacks.ModelCheckpoint(folder, every_n_train_steps=2 * STEPS)]
    chosen += [callbacks.ExactResume()] if "exact" in kind else []
    chosen += [callbacks.OnExceptionCheckpoint(folder)] if "exception" in kind else []
    model = Timed()
    loader = StatefulDataLoader if kind == "stateful" else DataLoader
    trainer(callbacks=chosen).fit(model, loader(torch.randn(STEPS, 32), shuffle=True))
    return model.seconds / STEPS


def ddp_step_seconds() -> float:
    """Returns the time by the clock, since ranks also wait for each other."""
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    ddp = trainer(devices=2, strategy="ddp_fork", enable_checkpointing=False)
    ddp.fit(Clocked(), DataLoader(torch.randn(2 * STEPS, 32), shuffle=True))
    return float(ddp.callback_metrics["seconds"]) / STEPS


def serve() -> None:
    """Times one fit for each line of input, on the same core as every other such process."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        for kind in map(str.strip, sys.stdin):
            print("seconds", ddp_step_seconds() if kind == "ddp" else step_seconds(kind, folder), flush=True)


def ratios() -> dict[str, float]:
    options: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, __file__, "serve"]
    stock_env = {**os.environ, "PYTHONPATH": str(stock_path())}

    def answer(process: Any) -> float:
        return float(next(line for line in process.stdout if line.startswith("seconds")).split()[1])

    def once(*sides: tuple[Any, str]) -> float:
        """Both run at the same time, so that a busy machine slows them alike."""
        for process, kind in sides:
            print(kind, file=process.stdin, flush=True)
        base, other = (answer(process) for process, _ in sides)
        return other / base

    def in_turns(base: Any, other: Any) -> float:
        """Two ranks need both cores."""
        seconds = {base: 0.0, other: 0.0}
        for process in (base, other, other, base):
            print("ddp", file=process.stdin, flush=True)
            seconds[process] += answer(process)
        return seconds[other] / seconds[base]

    def ratio(base: Any, other: Any) -> float:
        once(base, other)  # warms both up
        return median(once(base, other) for _ in range(ROUNDS))

    with (
        subprocess.Popen(command, env=stock_env, **options) as stock,
        subprocess.Popen(command, **options) as fork,
        subprocess.Popen(command, **options) as twin,
    ):
        return {
            "The noise, the fork against itself": ratio((twin, "plain"), (fork, "plain")),
            "DataLoader, fork / stock": ratio((stock, "plain"), (fork, "plain")),
            "StatefulDataLoader, fork / stock": ratio((stock, "stateful"), (fork, "stateful")),
            "ExactResume, with / without": ratio((twin, "plain"), (fork, "exact")),
            "OnExceptionCheckpoint beside that, with / without": ratio((twin, "exact"), (fork, "exact exception")),
            "DDP on two ranks, fork / stock": in_turns(stock, fork),
        }


def compare() -> None:
    """Two processes with the same code differ by a few percent, so each ratio is taken from several pairs."""
    pairs = [ratios() for _ in range(PROCESSES)]
    for name in pairs[0]:
        low, middle, high = quantiles(pair[name] for pair in pairs)
        print(f"{name}: {middle:.3f}, with quartiles of {low:.3f} and {high:.3f}")


def seeding_microseconds(samples: int = 100_000) -> float:
    """Returns what ``seed_samples`` adds to the loading of one sample."""

    def seconds(seed_samples: bool) -> float:
        model = Indices()
        chosen = [callbacks.ExactResume(seed_samples)]
        trainer(callbacks=chosen, enable_checkpointing=False).fit(model, DataLoader(range(samples), 250))
        return model.seconds

    return median(seconds(True) - seconds(False) for _ in range(5)) / samples * 1e6


def resume_seconds(samples: int = 10_000_000, size: int = 1000) -> float:
    loader = DataLoader(range(samples), size, shuffle=True)
    with tempfile.TemporaryDirectory() as folder:
        first = trainer(callbacks=[callbacks.ExactResume()], max_steps=len(loader) - 2, enable_checkpointing=False)
        first.fit(Indices(), loader)
        first.save_checkpoint(path := f"{folder}/late.ckpt")
        start = perf_counter()
        trainer(callbacks=[callbacks.ExactResume()], enable_checkpointing=False).fit(Indices(), loader, ckpt_path=path)
        return perf_counter() - start


class Buckets:
    """A batch sampler as people write them, which keeps its batches."""

    def __init__(self, samples: int) -> None:
        self.batches = [batch.tolist() for batch in torch.randperm(samples).split(32)]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)


class FrameSampler(Sampler):
    def __init__(self, samples: int) -> None:
        self.frame = pandas.DataFrame({"length": torch.rand(samples).numpy(), "label": "text"})

    def __len__(self) -> int:
        return len(self.frame)

    def __iter__(self) -> Iterator[int]:
        return iter(self.frame.sort_values("length").index.tolist())


def slowest_save_seconds(loader: DataLoader) -> float:
    """Returns the longest of three saves with ``ExactResume`` in mid-epoch."""

    class Saving(Indices):
        def on_train_batch_end(self, *_: Any) -> None:
            start = perf_counter()
            self.trainer.save_checkpoint(f"{folder}/saved.ckpt")
            seconds.append(perf_counter() - start)

    seconds: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        trainer(callbacks=[callbacks.ExactResume()], max_steps=3, enable_checkpointing=False).fit(Saving(), loader)
    return max(seconds)


def share_of_a_save() -> float:
    """Returns what ``ExactResume``, with its fingerprints, adds to saving a transformer and Adam's state."""

    class Large(BoringModel):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Sequential(
                torch.nn.Linear(32, 512), *(TransformerEncoderLayer(512, 8) for _ in range(12))
            )

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

        def on_train_batch_end(self, *_: Any) -> None:
            start = perf_counter()
            self.trainer.fit_loop.on_save_checkpoint()
            added = perf_counter() - start
            self.trainer.save_checkpoint(f"{folder}/saved.ckpt")
            shares.append(added / (perf_counter() - start - 2 * added))

    shares: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        trainer(callbacks=[callbacks.ExactResume()], max_steps=7, enable_checkpointing=False).fit(Large())
    return median(shares)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        compare()
        print(f"ExactResume adds {share_of_a_save():.1%} to a save")
        data: Any = range(500_000)
        batched = slowest_save_seconds(DataLoader(data, batch_sampler=Buckets(len(data))))
        framed = slowest_save_seconds(DataLoader(data, 32, sampler=FrameSampler(len(data))))
        print(f"A save at 500,000 samples: {batched:.2f} s with a batch sampler, {framed:.2f} s with a data frame")
        print(f"seed_samples: {seeding_microseconds():.1f} microseconds a sample")
        print(f"Resuming two batches before the end of ten million shuffled samples: {resume_seconds():.1f} s")
