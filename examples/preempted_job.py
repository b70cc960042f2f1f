"""Sends SIGTERM to a DDP job and starts it again until it is done, as a cluster with preemption does.

It ends with the weights of a job that was never interrupted, bit for bit.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Optional

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning as L
from lightning.pytorch.callbacks import ExactResume, OnExceptionCheckpoint


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *_: Any) -> None:
        if self.trainer.is_global_zero:
            print(f"step {self.global_step}", flush=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def job(folder: Path) -> None:
    """The same program starts the run and resumes it."""
    L.seed_everything(0, verbose=False)
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.data).float() / 16, torch.tensor(digits.target))
    model = Classifier()
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=4,
        callbacks=[ExactResume(), OnExceptionCheckpoint(folder)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(data, batch_size=16, shuffle=True), ckpt_path="last")
    if trainer.is_global_zero:
        torch.save(nn.utils.parameters_to_vector(model.parameters()).detach(), folder / "weights.pt")


def run_until_done(folder: Path, steps_per_turn: Optional[int]) -> Tensor:
    while not (folder / "weights.pt").exists():
        steps = []
        with subprocess.Popen([sys.executable, __file__, str(folder)], stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                if line.startswith("step"):
                    steps.append(line.split()[1])
                    if len(steps) == steps_per_turn:
                        process.terminate()
        if not steps:
            sys.exit("The job made no step.")
        print(f"The job ran steps {steps[0]} to {steps[-1]}.")
    return torch.load(folder / "weights.pt")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        job(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            is_same = torch.equal(run_until_done(Path(first), 80), run_until_done(Path(second), None))
        print(f"The weights are {'the same' if is_same else 'NOT the same'} as without interruptions.")
