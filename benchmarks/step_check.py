"""Counts how many ordinary training steps the check before the first split judges rightly."""

import logging
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from tests_pytorch.helpers.steps import NOT_SPLITTABLE, SPLITTABLE, judge

SEEDS = 10

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for precision in ("32-true", "bf16-mixed"):
        misses = {
            name: sum(bool(judge(name, seed, precision=precision)) != (name in NOT_SPLITTABLE) for seed in range(SEEDS))
            for name in (*SPLITTABLE, *NOT_SPLITTABLE)
        }
        right = sum(count == 0 for count in misses.values())
        print(f"{precision}: {right} of {len(misses)} steps are judged rightly with all {SEEDS} seeds")
        for name, count in misses.items():
            if count:
                print(f"  {'a false alarm' if name in SPLITTABLE else 'no warning'} for {name}, with {count} seeds")
