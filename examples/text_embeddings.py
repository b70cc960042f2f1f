"""Trains text embeddings with a contrastive loss over 64 pairs, under a memory cap that they exceed.

Each function's name has to find its own docstring among those of the batch. The loss needs all pairs at once, so the
step gets the whole batch, and `in_parts` runs the encoder on a few texts at a time. It needs Linux and `transformers`.
With `--whole-batches`, the run dies at its first batch.
"""

import argparse
from typing import Any

import torch
from docstrings import ENCODER, functions
from memory_cap import cap_memory
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import lightning as L


class Embedder(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokenize = AutoTokenizer.from_pretrained(ENCODER)
        self.encoder = AutoModel.from_pretrained(ENCODER).train()

    def collate(self, pairs: list[tuple[str, str]]) -> list[Any]:
        options = {"padding": True, "truncation": True, "max_length": 96, "return_tensors": "pt"}
        return [dict(self.tokenize(texts, **options)) for texts in zip(*pairs)]

    def train_dataloader(self) -> DataLoader:
        pairs = [(f"{module} {name}", doc) for module, name, doc in functions()]
        return DataLoader(pairs, batch_size=64, shuffle=True, drop_last=True, collate_fn=self.collate)

    def embed(self, tokens: dict[str, torch.Tensor]) -> torch.Tensor:
        hidden = self.encoder(**tokens).last_hidden_state
        return F.normalize((hidden * tokens["attention_mask"][..., None]).sum(1))

    def training_step(self, batch: list[Any]) -> torch.Tensor:
        names = self.in_parts(self.embed, batch[0])
        docs = self.in_parts(self.embed, batch[1])
        return F.cross_entropy(20 * names @ docs.T, torch.arange(len(names), device=self.device))

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        size = self.trainer.micro_batch_size
        print(f"step {self.global_step}: loss {outputs['loss']:.2f}, micro-batches of {size}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole-batches", action="store_true")
    size = None if parser.parse_args().whole_batches else "auto"
    L.seed_everything(0, verbose=False)
    model = Embedder()
    trainer = L.Trainer(accelerator="cpu", max_steps=8, barebones=True, micro_batch_size=size)
    model.collate([("starts the", "tokenizer's threads")])
    cap_memory(900)
    trainer.fit(model)
