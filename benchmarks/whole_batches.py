"""Measures activation checkpointing, offloading, `in_parts`, and micro-batches of padded texts."""

import logging
import multiprocessing
import resource
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from ctypes import CDLL
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, Callable, NamedTuple, Optional

import torch
import torch._dynamo  # each process would import it for its first optimizer
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import ResNetConfig, ResNetForImageClassification

import lightning as L

M_MMAP_THRESHOLD = -3
ROUNDS = 3


class Result(NamedTuple):
    seconds: float  # of a step, the first one aside
    mebibytes: float  # at the peak, beyond the model and its gradients
    weights: list[float]


def status(name: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1024


class Measured(L.LightningModule):
    def __init__(self, net: nn.Module, step: Callable[[Any, Any], Any], cap: int) -> None:
        super().__init__()
        self.net = net
        self.step = step
        self.cap = cap
        self.times: list[float] = []

    def on_train_start(self) -> None:
        if self.cap:
            resource.setrlimit(resource.RLIMIT_DATA, (int(status("VmData") + self.cap) * 2**20, resource.RLIM_INFINITY))

    def training_step(self, batch: Any) -> Any:
        return self.step(self, batch)

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(perf_counter())  # offloading may wait for the disk
        if len(self.times) == 1:
            Path("/proc/self/clear_refs").write_text("5")
            self.idle = status("VmRSS")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def measure(make: Callable[..., Any], size: Any, cap: int, *arguments: Any) -> Optional[Result]:
    """Returns `None` if the run died, or was warned that its result changes."""
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", L.pytorch.utilities.MicroBatchWarning)
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if make is not padded_texts:
        CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)  # freed tensors go back to the system, as on a GPU to its cache
    net, step, loader = make(*arguments)
    model = Measured(net, step, cap)
    model.automatic_optimization = step is not cached_step
    try:
        L.Trainer(accelerator="cpu", max_epochs=1, barebones=True, micro_batch_size=size).fit(model, loader)
    except (RuntimeError, Warning):
        return None
    seconds = (model.times[-1] - model.times[0]) / (len(model.times) - 1)
    return Result(seconds, status("VmHWM") - model.idle, [float(v.double().sum()) for v in net.state_dict().values()])


def run(make: Callable[..., Any], size: Any, *arguments: Any, cap: int = 0) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, make, size, cap, *arguments).result()


def weight_gap(first: Result, second: Result) -> float:
    return max(abs(a - b) / max(abs(b), 1) for a, b in zip(first.weights, second.weights))


def resnet50(size: int) -> Any:
    samples = [(torch.randn(3, 128, 128), index % 10) for index in range(size)] * 3
    net = ResNetForImageClassification(ResNetConfig(num_labels=10))
    return net, lambda model, batch: model.net(batch[0], labels=batch[1]).loss, DataLoader(samples, size)


def saving_memory(cap: int = 800) -> None:
    fits = 1
    fails = 64
    while fails - fits > 1:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if run(resnet50, None, middle, cap=cap) else (fits, middle)
    print(f"resnet50 under {cap} MiB: a plain run takes {fits} samples")
    for size in (2 * fits, 5 * fits, 6 * fits):
        if (ours := run(resnet50, "auto", size, cap=cap)) is None:
            print(f"  {size} do not fit whole")
            break
        rounds = [(run(resnet50, "auto", size, cap=cap), run(resnet50, None, fits, cap=cap)) for _ in range(ROUNDS)]
        ratio = median(auto.seconds / size / (plain.seconds / fits) for auto, plain in rounds)
        gap = weight_gap(ours, run(resnet50, None, size))
        print(
            f"  'auto' takes {size} whole, in {ratio:.2f} times the time for each sample. Weights differ by {gap:.0e}"
        )


class Encoder(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self.layers(self.embedding(ids), src_key_padding_mask=ids == 0)
        return (hidden * (ids != 0)[..., None]).sum(1) / (ids != 0).sum(1, keepdim=True)


def contrast(queries: torch.Tensor, passages: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(20 * F.normalize(queries) @ F.normalize(passages).T, torch.arange(len(queries)))


def in_parts_step(model: Any, batch: Any) -> torch.Tensor:
    return contrast(*(model.in_parts(model.net, ids) for ids in batch))


def cached_step(model: Any, batch: Any) -> None:
    """A gradient cache: embeds without a graph, takes the loss's gradient, and then runs each part again."""
    parts = [part for ids in batch for part in ids.split(16)]
    states = []
    embeddings = []
    with torch.no_grad():
        for part in parts:
            states.append(torch.get_rng_state())
            embeddings.append(model.net(part).requires_grad_())
    model.optimizers().zero_grad()
    contrast(*torch.cat(embeddings).chunk(2)).backward()
    for part, state, embedding in zip(parts, states, embeddings):
        with torch.random.fork_rng([]):
            torch.set_rng_state(state)
            model.net(part).backward(embedding.grad)
    model.optimizers().step()


def pairs(step: Callable[[Any, Any], Any]) -> Any:
    return Encoder(128, dropout=0.1), step, DataLoader(list(zip(*torch.randint(1, 1000, (2, 3 * 128, 48)))), 128)


def in_parts() -> None:
    rounds = [(run(pairs, 16, in_parts_step), run(pairs, None, cached_step)) for _ in range(ROUNDS)]
    time = median(ours.seconds / cache.seconds for ours, cache in rounds)
    memory = median(ours.mebibytes / cache.mebibytes for ours, cache in rounds)
    whole = run(pairs, None, in_parts_step).mebibytes / rounds[0][0].mebibytes
    print(f"in_parts / gradient cache: {time:.2f} of its time, {memory:.2f} of its memory")
    print(f"  Weights differ by {weight_gap(*rounds[0]):.0e}. The whole batch takes {whole:.0f} times the memory")


def padded_texts(spread: float, is_collated: bool = True) -> Any:
    lengths = (32 * (spread * torch.randn(32 * 60)).exp()).clamp(2, 512).long()
    texts = [torch.randint(1, 1000, (length,)) for length in lengths]
    loader = DataLoader(
        texts, 32, collate_fn=(lambda ids: pad_sequence(ids, batch_first=True)) if is_collated else None
    )
    return Encoder(128, dropout=0.0), lambda model, ids: model.net(ids)[:, 0].sigmoid().mean(), loader


def like_lengths(spread: float = 0.75) -> None:
    torch.manual_seed(0)
    batches = list(padded_texts(spread)[2])
    padding = sum(int((batch == 0).sum()) for batch in batches) / sum(batch.numel() for batch in batches)
    for size in (8, 4):
        rounds = [(run(padded_texts, size, spread), run(padded_texts, None, spread)) for _ in range(ROUNDS)]
        speed = median(whole.seconds / ours.seconds for ours, whole in rounds)
        print(f"With {padding:.0%} padding, micro-batches of {size} are {speed:.2f} times as fast")
        print(f"  Weights differ by {weight_gap(*rounds[0]):.0e}")
    speed = median(run(padded_texts, 8, 0, False).seconds / run(padded_texts, 8, 0).seconds for _ in range(2 * ROUNDS))
    print(f"With equal lengths, collated micro-batches are {speed:.2f} times as fast as cut ones")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("saving_memory", "in_parts", "like_lengths"):
        globals()[name]()
