"""Runs one search under a real memory cap, trains on at the size found, and prints the result as JSON.

search.py starts this once for each row. It uses only what stock Lightning has too.
"""

import gc
import json
import logging
import resource
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning as L
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.memory import is_oom_error

SAMPLES = 8192
TRIAL_STEPS = 3


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(1000, 128)
        self.head = nn.Linear(256, 2)
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(tokens))[0][:, -1])


class Counted(L.LightningModule):
    """Counts the trials and samples that it is given."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.batch_size = 2
        self.samples = 0
        self.sizes = []
        if name == "convnet":
            blocks = [(nn.Conv2d(c, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for c in (3, 32, 32)]
            self.net = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
            inputs = torch.randn(64, 3, 32, 32).repeat(SAMPLES // 64, 1, 1, 1)
        elif name == "resnet18":
            from transformers import AutoModelForImageClassification, ResNetConfig

            config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
            self.net = AutoModelForImageClassification.from_config(config)
            inputs = torch.randn(1, 3, 96, 96).expand(SAMPLES, -1, -1, -1)
        elif name == "lstm":
            self.net = Recurrent()
            inputs = torch.randint(1000, (SAMPLES, 64))
        else:
            from transformers import AutoModelForSequenceClassification

            self.net = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased").train()
            inputs = torch.randint(1000, 20000, (SAMPLES, 32))
        self.data = TensorDataset(inputs, torch.randint(2, (SAMPLES,)))

    def on_train_start(self) -> None:
        self.sizes.append(self.batch_size)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.samples += len(batch[0])
        output = self.net(batch[0])
        return nn.functional.cross_entropy(getattr(output, "logits", output), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.data, batch_size=self.batch_size, drop_last=True)


def trainer(steps: int) -> L.Trainer:
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(max_steps=steps, devices=1, logger=False, **quiet)


def cap(headroom: int) -> None:
    """Allows ``headroom`` bytes more than are in use."""
    gc.collect()  # else a method that collects garbage would get more room
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(headroom / torch.cuda.get_device_properties(0).total_memory)
    else:
        used = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used + headroom, resource.RLIM_INFINITY))


def main(name: str, cap_mib: int, mode: str, real_steps: int) -> dict[str, Any]:
    L.seed_everything(0, verbose=False)
    trainer(1).fit(Counted("convnet"))  # imports and threads are no part of any search
    model = Counted(name)
    cap(cap_mib * 2**20)
    result: dict[str, Any] = {"size": None, "survived": False}
    start = time.perf_counter()
    try:
        try:
            result["size"] = Tuner(trainer(TRIAL_STEPS)).scale_batch_size(model, mode=mode, steps_per_trial=TRIAL_STEPS)
        finally:
            result.update(seconds=time.perf_counter() - start, trials=len(model.sizes), samples=model.samples)
        if result["size"] and real_steps:
            model.zero_grad()
            real = trainer(real_steps)
            real.fit(model)
            result["survived"] = real.global_step == real_steps
    except (RuntimeError, MemoryError) as error:
        result["error"] = "out of memory" if is_oom_error(error) else str(error).splitlines()[0][:40]
    return result


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))))
