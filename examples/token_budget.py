"""Fills batches up to a number of tokens, and has the search find the largest number that fits under a memory cap."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from docstrings import MODULES, functions
from memory_cap import cap_memory
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import lightning as L
from lightning.pytorch.tuner import Tuner

LONGEST = 1024
CAP_MIB = 400


class TokenBuckets:
    """Puts texts of like length together, with at most `max_tokens` in a batch, padding included."""

    def __init__(self, lengths: list[int], max_tokens: int) -> None:
        self.batches: list[list[int]] = [[]]
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            if self.batches[-1] and (len(self.batches[-1]) + 1) * lengths[index] > max_tokens:
                self.batches.append([])
            self.batches[-1].append(index)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(random.Random(self.epoch).sample(self.batches, len(self.batches)))


def collate(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    texts, labels = zip(*samples)
    return pad_sequence(list(texts), batch_first=True), torch.tensor(labels)


def longest_texts(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return collate([(torch.ones(LONGEST, dtype=torch.long), 0)] * count)


class Classifier(L.LightningModule):
    """Tells a docstring's module from its bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.max_tokens = LONGEST
        self.samples = [(torch.tensor(list(doc.encode()[:LONGEST])), MODULES.index(m)) for m, _, doc in functions()]
        self.embedding = nn.Embedding(256, 128)
        layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(128, len(MODULES))

    def train_dataloader(self) -> DataLoader:
        buckets = TokenBuckets([len(text) for text, _ in self.samples], self.max_tokens)
        return DataLoader(self.samples, batch_sampler=buckets, collate_fn=collate)

    def training_step(self, batch: Any) -> torch.Tensor:
        ids, labels = batch
        is_token = (ids != 0)[..., None]
        hidden = self.layers(self.embedding(ids), src_key_padding_mask=ids == 0)
        return nn.functional.cross_entropy(self.head((hidden * is_token).sum(1) / is_token.sum(1)), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def find_budget(trainer: L.Trainer, model: Classifier) -> Any:
    """Attention makes a few long texts the heaviest batch of a budget."""
    return Tuner(trainer).scale_batch_size(
        model,
        mode="estimate",
        batch_arg_name="max_tokens",
        init_val=LONGEST,
        max_val=2**20,
        worst_case=lambda max_tokens: longest_texts(max(max_tokens // LONGEST, 1)),
    )


if __name__ == "__main__":
    L.seed_everything(0)
    torch.set_num_threads(1)
    model = Classifier()
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    cap_memory(CAP_MIB)
    print(f"A batch can have {find_budget(trainer, model)} tokens.")
    trainer.fit(model)
