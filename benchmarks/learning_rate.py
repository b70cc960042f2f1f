"""Trains with the rate that `lr_find` suggests, with stock's suggestion, and with each rate of a grid.

The score is the gain in held-out accuracy over the untrained model, as a share of the best gain in the grid. The digits
are the UCI set by E. Alpaydin and C. Kaynak, and the tumours that by W. Wolberg, W. Street and O. Mangasarian. The
texts are docstrings of Python's standard library, labelled by module.
"""

import argparse
import importlib
import inspect
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from copy import deepcopy
from functools import cache

import torch
from sklearn.datasets import load_breast_cancer, load_digits
from stock import stock_path
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning as L
from lightning.pytorch.tuner import Tuner

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ("os", "decimal", "zlib", "operator", "codecs", "math", "inspect", "socket", "curses", "re")
# batch size, steps, and the exponents of the grid
TASKS = {
    "mlp": (32, 200, (-3.5, -3, -2.5, -2, -1.5, -1)),
    "convnet": (32, 200, (-3.5, -3, -2.5, -2, -1.5, -1)),
    "sgd": (32, 200, (-2.5, -2, -1.5, -1, -0.5, 0)),
    "sgd-convnet": (32, 200, (-2.5, -2, -1.5, -1, -0.5, 0)),
    "gru": (32, 200, (-3.5, -3, -2.5, -2, -1.5, -1)),
    "tumours": (32, 200, (-3.5, -3, -2.5, -2, -1.5, -1)),
    "transformer": (16, 50, (-4, -3.5, -3)),
}


@cache
def data(task: str) -> tuple[TensorDataset, TensorDataset]:
    if task == "transformer":
        from transformers import AutoTokenizer

        pairs = sorted({
            (doc, label)
            for label, name in enumerate(MODULES)
            for member in vars(importlib.import_module(name)).values()
            if inspect.isroutine(member) and (doc := inspect.getdoc(member))
        })
        texts, labels = zip(*pairs)
        tokenize = AutoTokenizer.from_pretrained(ENCODER)
        x = tokenize(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")["input_ids"]
    elif task == "tumours":
        features, labels = load_breast_cancer(return_X_y=True)
        x = torch.tensor((features - features.mean(0)) / features.std(0), dtype=torch.float32)
    else:
        pixels, labels = load_digits(return_X_y=True)
        x = torch.tensor(pixels, dtype=torch.float32) / 16
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    y = torch.tensor(labels)
    held_out = order[: len(x) // 3]
    train = order[len(x) // 3 :]
    return TensorDataset(x[train], y[train]), TensorDataset(x[held_out], y[held_out])


@cache
def pretrained() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    with torch.random.fork_rng():
        return AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(MODULES))


class RowByRow(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(8, 64, batch_first=True)
        self.head = nn.Linear(64, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.gru(pixels.view(-1, 8, 8))[0][:, -1])


class Classifier(L.LightningModule):
    def __init__(self, task: str, seed: int, lr: float = 1e-3) -> None:
        super().__init__()
        L.seed_everything(seed, verbose=False)
        self.task = task
        self.lr = lr
        if task == "transformer":
            self.net = deepcopy(pretrained()).train()
            self.net.classifier.reset_parameters()
            self.net.base_model.embeddings.requires_grad_(False)
        elif task == "gru":
            self.net = RowByRow()
        elif task == "tumours":
            self.net = nn.Sequential(nn.Linear(30, 64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, 2))
        elif task.endswith("convnet"):
            blocks = [(nn.Conv2d(c, 16, 3), nn.BatchNorm2d(16), nn.ReLU()) for c in (1, 16)]
            self.net = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *sum(blocks, ()), nn.Flatten(), nn.Linear(256, 10))
        else:
            self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x, attention_mask=x != 0).logits if self.task == "transformer" else self.net(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.task.startswith("sgd"):
            return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)
        return torch.optim.Adam(self.parameters(), self.lr, fused=True)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(data(self.task)[0], TASKS[self.task][0], shuffle=True, drop_last=True)


def trainer(steps: int) -> L.Trainer:
    return L.Trainer(max_steps=steps, barebones=True, default_root_dir=tempfile.gettempdir())


def accuracy(task: str, seed: int, lr: float | None) -> float:
    """Without a rate, that of the untrained model."""
    model = Classifier(task, seed, lr or 0)
    (x, y) = data(task)[1].tensors
    if lr:
        trainer(TASKS[task][1]).fit(model)
    with torch.no_grad():
        return (model.eval()(x).argmax(1) == y).float().mean().item()


def suggestions(task: str, seeds: int) -> list[float | None]:
    return [Tuner(trainer(100)).lr_find(Classifier(task, seed)).suggestion() for seed in range(seeds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--suggest-only", action="store_true")
    args = parser.parse_args()
    for task in args.tasks:
        ours = suggestions(task, args.seeds)
        if args.suggest_only:
            print(json.dumps(ours))
            continue
        command = [sys.executable, __file__, "--tasks", task, "--seeds", str(args.seeds), "--suggest-only"]
        stock = json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(stock_path())}))
        for seed, rates in enumerate(zip(ours, stock)):
            untrained = accuracy(task, seed, None)
            best, power = max((accuracy(task, seed, 10**power), power) for power in TASKS[task][2])
            gains = [(accuracy(task, seed, rate) - untrained) / (best - untrained) for rate in rates]
            cells = (f"{name} {rate or 0:.1e} {gain:4.0%}" for name, rate, gain in zip(("fork", "stock"), rates, gains))
            print(f"{task:<12} seed {seed}  grid {10**power:.1e} ({best:.0%} accuracy)", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
