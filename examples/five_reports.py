"""Runs the five faults that the fork exists for, on stock Lightning and on the fork, and prints both results."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning.pytorch import Trainer, utilities
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.tuner import Tuner

ROOM = 20  # samples


class Model(BoringModel):
    """Runs out of memory above `ROOM` samples, and notes its batch sizes and the steps at which it validates."""

    def __init__(self, samples: int, batch_size: int) -> None:
        super().__init__()
        self.samples = samples
        self.batch_size = batch_size
        self.sizes: list[int] = []
        self.validated_at: list[int] = []

    def train_dataloader(self) -> DataLoader:
        return DataLoader(torch.randn(self.samples, 32), self.batch_size, shuffle=True)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> Any:
        if len(batch) > ROOM:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        self.sizes.append(len(batch))
        return super().training_step(batch, batch_idx)

    def on_validation_start(self) -> None:
        self.validated_at.append(self.global_step)


def quiet_trainer(**flags: Any) -> Trainer:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(accelerator="cpu", limit_val_batches=1, num_sanity_val_steps=0, **quiet, **flags)


def search_in_mid_training() -> Any:
    class InSecondEpoch(BatchSizeFinder):
        def on_fit_start(self, *_: Any) -> None:
            pass

        def on_train_epoch_start(self, trainer: Trainer, model: Model) -> None:
            if trainer.current_epoch == 1:
                self.scale_batch_size(trainer, model)

    finder = InSecondEpoch(max_trials=6)
    quiet_trainer(max_epochs=2, callbacks=[finder]).fit(Model(256, 8))
    return finder.optimal_batch_size


def search_from_too_large_a_size() -> Any:
    return Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(Model(256, 8), init_val=64)


def validation_with_accumulation() -> Any:
    model = Model(67, 1)
    flags = {"accumulate_grad_batches": 3, "val_check_interval": 15, "check_val_every_n_epoch": None}
    quiet_trainer(max_steps=52, **flags).fit(model)
    return model.validated_at[-3:]


def new_batch_size_in_mid_epoch() -> Any:
    class Halving(Model):
        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            if batch_idx == 1:
                self.batch_size = 4
                # the report's recipe, which stock can run too. On the fork, `trainer.reload_dataloaders()` does this
                self.trainer.fit_loop._combined_loader = None
                self.trainer.fit_loop.setup_data()

    model = Halving(32, 8)
    quiet_trainer(max_epochs=1).fit(model)
    return model.sizes


class UnevenShards(IterableDataset):
    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(torch.randn([13, 27][get_worker_info().id], 32))


def short_batches_from_workers() -> Any:
    loader = DataLoader(UnevenShards(), batch_size=8, num_workers=2)
    if hasattr(utilities, "RebatchedLoader"):  # stock has no remedy
        loader = utilities.RebatchedLoader(loader)
    model = Model(0, 8)
    quiet_trainer(max_epochs=1).fit(model, loader)
    return model.sizes


# each has its program and the right result
REPORTS = {
    f"A search in mid-training, with room for {ROOM}": (search_in_mid_training, 16),
    f"A search that starts at 64, with room for {ROOM}": (search_from_too_large_a_size, 16),
    "Validation every 5 optimizer steps": (validation_with_accumulation, [40, 45, 50]),
    "From batches of 8 to 4 in mid-epoch": (new_batch_size_in_mid_epoch, [8, 8, 4, 4, 4, 4]),
    "Batches of 8 from two uneven workers": (short_batches_from_workers, [8, 8, 8, 8, 8]),
}


def results(**environment: str) -> list[Any]:
    """Runs the five programs in another process, which may import another Lightning."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, os.path.abspath(__file__)]
        output = subprocess.check_output(command, cwd=folder, env={**os.environ, **environment}, text=True)
    return json.loads(output.splitlines()[-1])


def compare(stock: str) -> None:
    found = results()
    print(f"{'':50}{'Stock':22}The fork")
    for title, on_stock, on_fork in zip(REPORTS, results(PYTHONPATH=stock), found):
        print(f"{title:50}{on_stock!s:22}{on_fork}")
    if found != [right for _, right in REPORTS.values()]:
        sys.exit("The fork has given a wrong result.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", help="compare with the stock Lightning in this folder, as `make demo` does")
    if stock := parser.parse_args().stock:
        compare(stock)
    else:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        print(json.dumps([program() for program, _ in REPORTS.values()]))
