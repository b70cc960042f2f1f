"""Compares the peak memory of a trial with that of real steps, on two ranks, with the tests' sharded model."""

import logging
import sys
import warnings
from ctypes import CDLL
from pathlib import Path
from typing import Any

import torch

from lightning.pytorch.utilities._memory.gauge import _gauge_for

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.searching import finder_at
from tests_pytorch.helpers.sharded import Sharded, fit_sharded

SIZE = 64
MIB = 2**20


class Measured(Sharded):
    def __init__(self, kind: str) -> None:
        super().__init__(kind, SIZE, fails="nowhere", width=2048)
        self.gauge = _gauge_for(torch.device("cpu"), 2)
        self.real_peak = 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.repeat(16, 1))

    def on_train_batch_start(self, *_: Any) -> None:
        if not self.trainer.tuning:
            self.gauge.reset_peak()

    def on_train_batch_end(self, *_: Any) -> None:
        if not self.trainer.tuning:
            self.real_peak = max(self.real_peak, self.gauge.peak())


def peaks(kind: str) -> tuple[float, float]:
    """Both are counted from the memory in use before the model is built."""
    CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: freed tensors leave the process, so the peak is theirs alone
    gauge = _gauge_for(torch.device("cpu"), 2)
    # after a real step, since the host counts DDP's buckets only once they have been written to
    base = gauge.read().in_use
    finder = finder_at("on_train_batch_end", init_val=SIZE, max_val=SIZE)
    model = fit_sharded(kind, 2, finder, model_class=Measured, flags={"limit_val_batches": 0})[0]
    return (finder.report.trials[0].peak_memory - base) / MIB, (model.real_peak - base) / MIB


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for kind in ("fsdp1", "fsdp2", "tensor", "zero"):
        trial, real = map(max, zip(*on_ranks(2, lambda _, kind=kind: peaks(kind))))
        print(f"{kind}: trial {trial:.0f} MiB, real step {real:.0f} MiB, ratio {trial / real:.3f}")
