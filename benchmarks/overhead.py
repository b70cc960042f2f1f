"""Measures what the fork adds to a step of BoringModel, which is the cheapest there is, and how long a resume takes."""

import logging
import os
import subprocess
import sys
import tempfile
import warnings
from statistics import median
from time import perf_counter, process_time
from typing import Any

import torch
from stock import stock_path
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.demos.boring_classes import BoringModel

STEPS, ROUNDS = 300, 40
KINDS = {"plain": DataLoader, "stateful": StatefulDataLoader, "exact": DataLoader}


class Timed(BoringModel):
    def on_train_epoch_start(self) -> None:
        self.seconds = -process_time()

    def on_train_epoch_end(self) -> None:
        self.seconds += process_time()


def trainer(**flags: Any) -> Trainer:
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", logger=False, max_epochs=1, limit_val_batches=0, **quiet, **flags)


def serve() -> None:
    """Times one fit for each line of input, so that stock and the fork can take turns."""
    for kind in map(str.strip, sys.stdin):
        model, loader = Timed(), KINDS[kind](torch.randn(STEPS, 32), shuffle=True)
        trainer(callbacks=[callbacks.ExactResume()] if kind == "exact" else []).fit(model, loader)
        print(model.seconds / STEPS, flush=True)


def compare() -> None:
    options: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, stock_env = [sys.executable, __file__, "serve"], {**os.environ, "PYTHONPATH": str(stock_path())}

    def step(process: Any, kind: str) -> float:
        print(kind, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with subprocess.Popen(command, env=stock_env, **options) as stock, subprocess.Popen(command, **options) as fork:
        for name, base, other in (
            ("DataLoader, fork / stock", (stock, "plain"), (fork, "plain")),
            ("StatefulDataLoader, fork / stock", (stock, "stateful"), (fork, "stateful")),
            ("ExactResume, with / without", (fork, "plain"), (fork, "exact")),
            ("Noise, stock / stock", (stock, "plain"), (stock, "plain")),
        ):
            pairs = [(step(*other), step(*base)) for _ in range(ROUNDS)]
            print(f"{name}: {median(a / b for a, b in pairs):.3f} of {median(b for _, b in pairs) * 1e6:.0f} us")


def resume_seconds(samples: int = 10_000_000, size: int = 1000) -> float:
    class Indices(BoringModel):
        def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
            return self.layer.bias.sum()

    loader = DataLoader(range(samples), size, shuffle=True)
    with tempfile.TemporaryDirectory() as folder:
        first = trainer(callbacks=[callbacks.ExactResume()], max_steps=len(loader) - 2)
        first.fit(Indices(), loader)
        first.save_checkpoint(path := f"{folder}/late.ckpt")
        start = perf_counter()
        trainer(callbacks=[callbacks.ExactResume()]).fit(Indices(), loader, ckpt_path=path)
        return perf_counter() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        compare()
        print(f"Resuming two batches before the end of ten million shuffled samples: {resume_seconds():.1f} s")
