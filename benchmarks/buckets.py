"""Compares buckets with a budget of tokens against the largest fixed batch size that fits, under one memory cap."""

import logging
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from time import process_time

import torch
import torch._dynamo  # each process would import it for its first optimizer
from torch.utils.data import DataLoader

import lightning as L
from lightning.pytorch.tuner import Tuner

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from memory_cap import cap_memory
from token_budget import CAP_MIB, Classifier, collate, find_budget, longest_texts

ROUNDS = 3


class FixedSize(Classifier):
    batch_size = 1

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.samples, self.batch_size, shuffle=True, collate_fn=collate)


def measure(has_budget: bool) -> tuple[int, float]:
    """Returns what the search has found, and the real tokens a second over one epoch."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Classifier() if has_budget else FixedSize()
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    cap_memory(CAP_MIB)
    if has_budget:
        found = find_budget(trainer, model)
    else:
        found = Tuner(trainer).scale_batch_size(model, mode="binsearch", margin=0, worst_case=longest_texts)
    start = process_time()
    trainer.fit(model)
    return found, sum(len(text) for text, _ in model.samples) / (process_time() - start)


def run(has_budget: bool) -> tuple[int, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, has_budget).result()


if __name__ == "__main__":
    lengths = [len(text) for text, _ in Classifier().samples]
    print(f"{len(lengths)} texts, with a median of {median(lengths):.0f} tokens and at most {max(lengths)}")
    for _ in range(ROUNDS):
        budget, speed = run(has_budget=True)
        size, fixed_speed = run(has_budget=False)
        print(f"A budget of {budget} tokens is {speed / fixed_speed:.2f} times as fast as batches of {size} texts")
