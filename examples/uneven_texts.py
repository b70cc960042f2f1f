"""Fine-tunes a pretrained transformer on texts of uneven length, under a memory cap that the long ones exceed.

The texts are docstrings of Python's standard library, and the label is their module. It needs Linux and `transformers`.
With `--whole-batches`, the run dies at its first long batch, as it does on stock Lightning.
"""

import argparse
import importlib
import inspect
import resource
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lightning as L

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ("os", "operator", "math", "inspect", "statistics", "codecs")


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokenize = AutoTokenizer.from_pretrained(ENCODER)
        self.net = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(MODULES)).train()

    def collate(self, samples: list[tuple[str, int]]) -> Any:
        texts, labels = zip(*samples)
        tokens = self.tokenize(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    def train_dataloader(self) -> DataLoader:
        samples = [
            (doc, label)
            for label, name in enumerate(MODULES)
            for member in vars(importlib.import_module(name)).values()
            if inspect.isroutine(member) and (doc := inspect.getdoc(member))
        ]
        return DataLoader(samples, batch_size=16, shuffle=True, collate_fn=self.collate)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.net(**batch).loss

    def on_train_batch_end(self, outputs: Any, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        parts = getattr(self.trainer, "micro_batch_size", None) or "whole"
        print(f"{batch['input_ids'].shape[1]:4} tokens, loss {outputs['loss']:.2f}, parts: {parts}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-4)


def cap_memory(mebibytes: int) -> None:
    """Stands in for a small GPU."""
    used = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + mebibytes * 2**20, resource.RLIM_INFINITY))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole-batches", action="store_true")
    flags = {} if parser.parse_args().whole_batches else {"micro_batch_size": "auto"}
    L.seed_everything(0)
    model = Classifier()
    trainer = L.Trainer(accelerator="cpu", max_steps=12, barebones=True, **flags)
    model.collate([("starts the tokenizer's threads", 0)])
    cap_memory(1000)
    trainer.fit(model)
