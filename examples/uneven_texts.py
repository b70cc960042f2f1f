"""Fine-tunes a pretrained transformer on texts of uneven length, under a memory cap that the long batches exceed.

It trains twice, with room and under the cap, and compares the weights. It needs Linux and `transformers`.
With `--whole-batches`, the second run dies at its first long batch, as it does on stock Lightning.
"""

import argparse
import multiprocessing
from typing import Any

import torch
from docstrings import ENCODER, MODULES, functions
from memory_cap import cap_memory
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lightning as L


class Classifier(L.LightningModule):
    """Tells a docstring's module."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenize = AutoTokenizer.from_pretrained(ENCODER)
        # micro-batches draw other dropout masks than a whole batch, so weights can be compared only without dropout
        self.net = AutoModelForSequenceClassification.from_pretrained(
            ENCODER, num_labels=len(MODULES), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
        ).train()

    def collate(self, samples: list[tuple[str, int]]) -> Any:
        texts, labels = zip(*samples)
        tokens = self.tokenize(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    def train_dataloader(self) -> DataLoader:
        samples = [(doc, MODULES.index(module)) for module, _, doc in functions()]
        return DataLoader(samples, batch_size=16, shuffle=True, collate_fn=self.collate)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.net(**batch).loss

    def on_train_batch_end(self, outputs: Any, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        size = self.trainer.micro_batch_size or "whole"
        print(f"{batch['input_ids'].shape[1]:4} tokens, loss {outputs['loss']:.4f}, micro-batch size: {size}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-4)


def train(cap: int, micro_batch_size: Any) -> Any:
    """Returns the change of the weights."""
    L.seed_everything(0, verbose=False)
    model = Classifier()
    before = parameters_to_vector(model.parameters()).detach()
    trainer = L.Trainer(accelerator="cpu", max_steps=12, barebones=True, micro_batch_size=micro_batch_size)
    model.collate([("starts the tokenizer's threads", 0)])
    if cap:
        cap_memory(cap)
    trainer.fit(model)
    return (parameters_to_vector(model.parameters()).detach() - before).numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole-batches", action="store_true")
    size = None if parser.parse_args().whole_batches else "auto"
    print("With room:")
    with multiprocessing.Pool(1) as pool:  # memory that this process had freed would be room beyond the cap
        expected = torch.from_numpy(pool.apply(train, (0, None)))
    print("Under a cap of 700 MiB:")
    found = torch.from_numpy(train(700, size))
    print(f"The weights differ by {(found - expected).norm() / expected.norm():.0e} of their change.")
