# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Notices whether dataloader workers draw random numbers, and can seed the generators for each sample.

The seed travels with the indices, so persistent workers get it too.

"""

import hashlib
import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Optional

import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning.fabric.utilities.data import has_iterable_dataset
from lightning.pytorch.utilities._state.data import _generators_of
from lightning.pytorch.utilities._state.rng import _generator_states, _RNGState
from lightning.pytorch.utilities._state.serialize import _CalledOnArrival, _fingerprint
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

_SEEDS_PER_BATCH = 2**20  # for a custom batch sampler, whose batches have no fixed size


class _WorkerWatch:
    """Stands in for a loader's ``worker_init_fn`` and ``collate_fn``, and raises a flag once a worker has drawn."""

    def __init__(self, loader: DataLoader, with_globals: bool) -> None:
        self._initialize = loader.worker_init_fn
        self._collate = loader.collate_fn
        self._with_globals = with_globals
        self.has_drawn = torch.zeros((), dtype=torch.bool).share_memory_()

    def initialize(self, worker_id: int) -> None:
        if self._initialize is not None:
            self._initialize(worker_id)
        self._generators = _generators_of({"dataset": get_worker_info().dataset, "collate_fn": self._collate})  # type: ignore[union-attr]
        self._first = self._read()

    def _read(self) -> int:
        return _fingerprint([_generator_states(self._generators), self._with_globals and _RNGState().states])

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if get_worker_info() is not None and not self.has_drawn and self._read() != self._first:
            self.has_drawn.fill_(True)
        return batch


class _Workers:
    """Warns once if random numbers are drawn in workers, since a checkpoint cannot hold their generators."""

    def __init__(self, seeds_samples: bool) -> None:
        self._seeds_samples = seeds_samples
        self._flags: dict[
            bool, torch.Tensor
        ] = {}  # whether workers have drawn, by whether they read an iterable dataset
        self._has_warned = False

    @contextmanager
    def watching(self, loader: Any) -> Iterator[None]:
        """Watches the workers that start in this context.

        Those of a loader that starts them later may draw.

        """
        if self._has_warned or not getattr(loader, "num_workers", 0):
            yield
            return
        is_iterable = not isinstance(loader, DataLoader) or has_iterable_dataset(loader)
        is_seeded = self._seeds_samples and not is_iterable
        if not isinstance(loader, DataLoader) or inspect.isgeneratorfunction(type(loader).__iter__):
            self._flags[is_iterable] = torch.tensor(not is_seeded).share_memory_()
            yield
            return
        watch = _WorkerWatch(loader, with_globals=not is_seeded)
        watch.has_drawn = self._flags.setdefault(is_iterable, watch.has_drawn)
        with ExitStack() as stack:
            for name, stand_in in (("worker_init_fn", watch.initialize), ("collate_fn", watch)):
                stack.callback(vars(loader).__setitem__, name, getattr(loader, name))
                vars(loader)[name] = stand_in
            yield

    def warn(self) -> None:
        are_iterable = [is_iterable for is_iterable, has_drawn in self._flags.items() if has_drawn]
        if self._has_warned or not are_iterable:
            return
        self._has_warned = True
        remedy = "pass `ExactResume(seed_samples=True)`, or seed a generator in `__getitem__`"
        if any(are_iterable):
            remedy = "seed a generator in the iterable dataset from its own position, or use `num_workers=0`"
        elif self._seeds_samples:
            remedy = "draw from the global generators, and not from one that the dataset holds"
        rank_zero_warn(
            "`ExactResume` gives the same samples, but random numbers that are drawn inside dataloader workers, as for"
            f" augmentation, will differ after a restart. To keep them, {remedy}."
        )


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
                yield _CalledOnArrival(_seeded, indices, seed, self._yields_batches)
            else:
                self._run_state = self._run_state or _RNGState()
                yield _seeded(indices, seed, self._yields_batches)
            seed += len(indices) if self._counts_samples else _SEEDS_PER_BATCH + 1

    def fetch(self, iterator: Iterator[Any]) -> Any:
        """Returns the loader's next batch, and restores the run's generators if this process has loaded it."""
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
