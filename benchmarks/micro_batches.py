"""Compares the speed of `micro_batch_size="auto"` with sizes that were picked by hand, each in a new process."""

import gc
import logging
import multiprocessing
import os
import resource
import warnings
from concurrent.futures import ProcessPoolExecutor
from ctypes import CDLL
from functools import partial
from pathlib import Path
from statistics import quantiles
from time import perf_counter, process_time
from typing import Any

import torch
import torch._dynamo  # each process would import it for its first optimizer
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import lightning as L
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.callbacks import ExactResume

BATCH = 128
STEPS = 10
CAP_MIB = 80
ROUNDS = 20
M_MMAP_THRESHOLD = -3
M_TRIM_THRESHOLD = -1


class Encoder(L.LightningModule):
    steps = STEPS

    def __init__(self, cap: int, returns_memory: bool) -> None:
        super().__init__()
        self.cap = cap
        self.returns_memory = returns_memory
        self.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 512, batch_first=True), 3)

    def on_train_start(self) -> None:
        if self.cap:
            if self.returns_memory:  # as "auto" has glibc do under an rlimit
                CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
            status = Path("/proc/self/status").read_text()
            used = int(status.split("VmData:")[1].split()[0]) * 1024
            resource.setrlimit(resource.RLIMIT_DATA, (used + self.cap * 2**20, resource.RLIM_INFINITY))
        self.clock = perf_counter if self.trainer.world_size > 1 else process_time
        self.seconds = -self.clock()

    def on_train_end(self) -> None:
        self.seconds += self.clock()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class ManyModules(Encoder):
    steps = 3 * STEPS

    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self.net = nn.Sequential(*(layer for _ in range(1000) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8))))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch[:, 0, :8]).square().mean()


class ShortStep(Encoder):
    steps = 20 * STEPS

    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        # glibc keeps freed tensors, as a GPU's cache does. Otherwise the heap's layout decides a tenth of the time
        CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
        CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(2048, 512), nn.ReLU(), nn.Linear(512, 512))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        if self.global_step == 2:  # the first steps walk through everything, once for the whole run
            self.seconds = -self.clock()
        loss = super().training_step(batch)
        self.log("loss", loss)
        return loss


class FrozenModules(ShortStep):
    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self.frozen = nn.ModuleList(nn.Linear(4, 4) for _ in range(500)).requires_grad_(False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.net.parameters())


class ConstantData(ShortStep):
    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self.table = {key: list(range(10)) for key in range(1000)}


class LoaderBound(Encoder):
    """Its step is next to nothing, and its own `collate_fn` pads lists of tokens."""

    steps = 20 * STEPS

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.net.layers[0].norm1.weight.sum() * batch["ids"][0, 0]


class Texts(Dataset):
    def __len__(self) -> int:
        return 100 * BATCH * STEPS

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        return {"ids": [ord(character) for character in f"sample number {index} " * (10 + index % 10)]}

    @staticmethod
    def collate(samples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        return {"ids": pad_sequence([torch.tensor(sample["ids"]) for sample in samples], batch_first=True)}


def fit(rank: int, port: int, size: int, cap: int, flags: dict[str, Any]) -> float:
    """Returns the seconds, which are infinite if the run died."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    model = flags.pop("model", Encoder)(cap, flags.pop("returns_memory", True))
    added = flags.pop("callbacks", [])
    loader = DataLoader(torch.randn(1, 32, 64).expand(4 * BATCH * model.steps, -1, -1), size)
    if isinstance(model, LoaderBound):
        loader = DataLoader(Texts(), size, collate_fn=Texts.collate, num_workers=flags.pop("workers", 0))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", max_steps=model.steps, enable_checkpointing=False, **quiet, **flags)
    trainer.callbacks += added
    try:
        trainer.fit(model, loader)
    except RuntimeError:
        return float("inf")
    if loader.num_workers:  # the run takes as long as the busier of the two processes
        gc.collect()  # ends the worker
        worker = resource.getrusage(resource.RUSAGE_CHILDREN)
        return max(model.seconds, worker.ru_utime + worker.ru_stime)
    return model.seconds


def run(size: int = BATCH, cap: int = 0, **flags: Any) -> float:
    ranks = flags.get("devices", 1)
    port = find_free_network_port()
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(partial(fit, port=port, size=size, cap=cap, flags=flags), range(ranks)))[0]


def run_on_one_core(flags: dict[str, Any]) -> float:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    return run(**flags)


def run_pair(pair: tuple[dict[str, Any], ...]) -> list[float]:
    """Both runs share a core, so that a busy machine slows them alike. Runs on several ranks take turns."""
    if "devices" in pair[0]:
        return [run(**flags) for flags in pair]
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(run_on_one_core, pair))


def speed(ours: dict[str, Any], base: dict[str, Any], count: int = ROUNDS) -> str:
    """Each starts first in half of the rounds."""
    rounds = [run_pair((ours, base)[::order])[::order] for order in (1, -1) * (count // 2)]
    low, middle, high = quantiles([theirs / own for own, theirs in rounds])
    return f"{middle:.0%}, with quartiles of {low:.0%} and {high:.0%}"


def short_steps() -> None:
    print(f"A short step takes {1000 * run(model=ShortStep) / ShortStep.steps:.0f} ms")
    for model in (ShortStep, FrozenModules, ConstantData):
        ours = {"model": model, "micro_batch_size": "auto", "callbacks": [ExactResume()]}
        print(f"{model.__name__} with ExactResume:", speed(ours, {"model": model}, ROUNDS // 3), flush=True)


def best_by_hand(**flags: Any) -> dict[str, Any]:
    choices = [{"size": size, "accumulate_grad_batches": BATCH // size, **flags} for size in (128, 64, 32, 16)]
    return min(choices, key=lambda choice: run(**choice))


if __name__ == "__main__":
    short_steps()
    auto = {"micro_batch_size": "auto"}
    ddp = {"devices": 2, "strategy": "ddp"}
    print("The noise, a plain run against itself:", speed({}, {}), flush=True)
    print("With room, against a plain run:", speed(auto, {}), flush=True)
    for name, model in (("2,000 modules", ManyModules), ("the loader as the bottleneck", LoaderBound)):
        print(f"The same with {name}:", speed({**auto, "model": model}, {"model": model}), flush=True)
    worker = {"model": LoaderBound, "workers": 1}
    print("The same with the loader in a worker:", speed({**auto, **worker}, worker), flush=True)
    for name, returns_memory in (("with the same allocator", True), ("with glibc's heap", False)):
        best = best_by_hand(cap=CAP_MIB, returns_memory=returns_memory)
        print(
            f"Under the cap, against {best['size']} by hand {name}:", speed({**auto, "cap": CAP_MIB}, best), flush=True
        )
    print("On two ranks with room, against plain DDP:", speed({**auto, **ddp}, ddp))
