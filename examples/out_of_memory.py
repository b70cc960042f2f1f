"""Trains a small transformer on scikit-learn's digits under a memory cap that its batches exceed.

The run ends on stock Lightning. On the fork it continues, and reaches the weights that stock reaches without the cap.
It trains in float64, where rounding on any CPU stays far below what float32 could show.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from memory_cap import cap_memory
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning as L

CAP = 120  # MiB


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.pixels = nn.Parameter(torch.randn(64, 64))
        layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(64, 10)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        hidden = self.encoder(batch[0][..., None] * self.pixels)
        return nn.functional.cross_entropy(self.head(hidden.mean(1)), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def train(path: str, cap: int, is_auto: bool) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    L.seed_everything(0)
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.data).float() / 16, torch.tensor(digits.target))
    model = Classifier()
    flags = {"micro_batch_size": "auto"} if is_auto else {}
    trainer = L.Trainer(accelerator="cpu", precision="64-true", max_epochs=1, barebones=True, **flags)
    if cap:
        cap_memory(cap)
    trainer.fit(model, DataLoader(data, batch_size=256, shuffle=True))
    torch.save(nn.utils.parameters_to_vector(model.parameters()).detach(), path)
    split = f", in micro-batches of {trainer.micro_batch_size}" if is_auto else ""
    print(f"finished {trainer.global_step} steps of 256 samples{split}")


def compare(stock: str) -> None:
    def run(title: str, path: Path, *options: str, **environment: str) -> None:
        command = [sys.executable, __file__, "--save", str(path), *options]
        result = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
        print(f"{title}: {(result.stderr if result.returncode else result.stdout).splitlines()[-1][:110]}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        roomy, capped, auto = (Path(folder, name) for name in ("roomy", "capped", "auto"))
        run("Stock, with room", roomy, PYTHONPATH=stock)
        run(f"Stock, under {CAP} MiB", capped, f"--cap={CAP}", PYTHONPATH=stock)
        run(f"The fork with micro_batch_size='auto', under {CAP} MiB", auto, f"--cap={CAP}", "--auto")
        difference = (torch.load(auto) - torch.load(roomy)).abs().max()
    print(f"The weights differ from those of the run with room by at most {difference:.0e}.")
    if difference > torch.finfo(torch.float32).eps:
        sys.exit("That is more than rounding explains.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--stock", help="compare with the stock Lightning in this folder, as `make demo` does")
    task.add_argument("--save", help="train once, and save the weights in this file")
    parser.add_argument("--cap", type=int, default=0, help="in MiB")
    parser.add_argument("--auto", action="store_true")
    arguments = parser.parse_args()
    if arguments.stock:
        compare(arguments.stock)
    else:
        train(arguments.save, arguments.cap, arguments.auto)
