"""Compares the speed of `micro_batch_size="auto"` with sizes that were picked by hand, each in a new process."""

import logging
import multiprocessing
import os
import resource
import warnings
from concurrent.futures import ProcessPoolExecutor
from ctypes import CDLL
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
import torch._dynamo  # each process would import it for its first optimizer
from torch import nn
from torch.utils.data import DataLoader

import lightning as L
from lightning.fabric.plugins.environments.lightning import find_free_network_port

BATCH, STEPS, CAP_MIB, ROUNDS = 128, 10, 80, 5
M_MMAP_THRESHOLD = -3


class Encoder(L.LightningModule):
    def __init__(self, cap: int, returns_memory: bool) -> None:
        super().__init__()
        self.cap, self.returns_memory = cap, returns_memory
        self.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 512, batch_first=True), 3)

    def on_train_start(self) -> None:
        if self.cap:
            if self.returns_memory:  # as "auto" has glibc do under an rlimit
                CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
            status = Path("/proc/self/status").read_text()
            used = int(status.split("VmData:")[1].split()[0]) * 1024
            resource.setrlimit(resource.RLIMIT_DATA, (used + self.cap * 2**20, resource.RLIM_INFINITY))
        self.seconds = -perf_counter()

    def on_train_end(self) -> None:
        self.seconds += perf_counter()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def fit(rank: int, port: int, size: int, cap: int, flags: dict[str, Any]) -> tuple[float, Any]:
    """Returns the seconds, which are infinite if the run died, and the size of its parts."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    model = Encoder(cap, flags.pop("returns_memory", True))
    trainer = L.Trainer(accelerator="cpu", max_steps=STEPS, barebones=True, **flags)
    try:
        trainer.fit(model, DataLoader(torch.randn(1, 32, 64).expand(4 * BATCH * STEPS, -1, -1), size))
    except RuntimeError:
        return float("inf"), size
    return model.seconds, trainer.micro_batch_size


def run(size: int = BATCH, cap: int = 0, **flags: Any) -> tuple[float, Any]:
    ranks, port = flags.get("devices", 1), find_free_network_port()
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(partial(fit, port=port, size=size, cap=cap, flags=flags), range(ranks)))[0]


def speed(ours: dict[str, Any], base: dict[str, Any]) -> str:
    pairs = [(run(**base), run(**ours)) for _ in range(ROUNDS)]
    return f"{median(a[0] / b[0] for a, b in pairs):.0%}, in parts of {pairs[0][1][1]}"


if __name__ == "__main__":
    by_hand = [{"size": size, "accumulate_grad_batches": BATCH // size, "cap": CAP_MIB} for size in (128, 64, 32, 16)]
    seconds = [run(**flags)[0] for flags in by_hand]
    best, auto = by_hand[seconds.index(min(seconds))], {"micro_batch_size": "auto"}
    print("By hand, under the cap:", {flags["size"]: round(time, 1) for flags, time in zip(by_hand, seconds)})
    print(f"Under the cap, against {best['size']} by hand:", speed({**auto, "cap": CAP_MIB}, best))
    print("The same, by hand with glibc's heap:", speed({**auto, "cap": CAP_MIB}, {**best, "returns_memory": False}))
    print("With room, against a plain run:", speed(auto, {}))
    ddp = {"devices": 2, "strategy": "ddp"}
    print("On two ranks with room, against plain DDP:", speed({**auto, **ddp}, ddp))
