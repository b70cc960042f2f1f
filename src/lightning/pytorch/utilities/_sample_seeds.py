# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Seeds the global generators for each sample, in whichever process loads it.

The seed travels with the indices, so persistent workers get it too.

"""

import hashlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Optional

import torch
from torch.utils.data import DataLoader

from lightning.pytorch.utilities._state.rng import _RNGState

_SEEDS_PER_BATCH = 2**20  # for a custom batch sampler, whose batches have no fixed size


def _seed_generators(seed: int) -> None:
    """Seeds Python's, NumPy's and torch's CPU generators.

    Each gets another number, because torch and NumPy would otherwise give related values.

    """
    torch.default_generator.manual_seed((seed ^ 0x9E3779B9) % 2**64)  # `torch.manual_seed` would seed devices too
    random.seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed % 2**32)


class _SeededIndices(list):
    """A batch of indices that seeds the generators as the dataset is given each of them."""

    seed: int

    def __iter__(self) -> Iterator[Any]:
        for offset, index in enumerate(super().__iter__()):
            _seed_generators(self.seed + offset)
            yield index


def _seeded(indices: Any, seed: int, is_batch: bool) -> Any:
    _seed_generators(seed)  # for a dataset that takes all indices at once
    if not is_batch:
        return indices
    batch = _SeededIndices(indices)
    batch.seed = seed
    return batch


class _SeededInWorker:
    """Turns into the seeded indices when a worker unpickles it."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _seeded, self._arguments


class _SeededSource:
    """Wraps the sampler from which ``loader`` takes one item for each batch.

    Args:
        source: That sampler.
        loader: The loader.
        key: Numbers that tell this pass from all others.
        start: The position in the order at which ``source`` begins.
        counts_samples: Whether positions count samples, and not batches.

    """

    def __init__(self, source: Any, loader: DataLoader, key: tuple[int, ...], start: int, counts_samples: bool) -> None:
        self._source = source
        self._has_workers = loader.num_workers > 0
        self._yields_batches = loader.batch_sampler is not None
        self._counts_samples = counts_samples
        self._first_seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little")
        self._first_seed += start * (1 if counts_samples else _SEEDS_PER_BATCH + 1)
        self._run_state: Optional[_RNGState] = None

    def __iter__(self) -> Iterator[Any]:
        return self._with_seeds(self._source)

    def _with_seeds(self, source: Iterable[Any]) -> Iterator[Any]:
        seed = self._first_seed
        for indices in source:
            if self._has_workers:
                yield _SeededInWorker(indices, seed, self._yields_batches)
            else:
                self._run_state = self._run_state or _RNGState()
                yield _seeded(indices, seed, self._yields_batches)
            seed += len(indices) if self._counts_samples else _SEEDS_PER_BATCH + 1

    def fetch(self, iterator: Iterator[Any]) -> Any:
        """Returns the loader's next batch, and puts back the run's generators if this process has loaded it."""
        try:
            return next(iterator)
        finally:
            if self._run_state is not None:
                self._run_state.restore()
                self._run_state = None

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):  # the position is in the checkpoint's own record
            raise AttributeError(name)
        return getattr(object.__getattribute__(self, "_source"), name)
