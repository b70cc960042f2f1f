# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds the order of a sampler's pass after the fact, by drawing it again from the random state that gave it.

Nothing is recorded while a pass runs. One snapshot is taken just before the sampler draws.

"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Callable, Optional

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.utilities._loader_internals import _draw_worker_seed, _is_torchdata
from lightning.pytorch.utilities._snapshot.data import _keep_data
from lightning.pytorch.utilities._snapshot.snapshot import _Snapshot

_UNSHUFFLED = (SequentialSampler, DistributedSampler, range)  # by any random state, that is
_SHUFFLED = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_MOST_LISTED_INDICES = 50_000_000  # 400 MB in a checkpoint. Beyond that a sampler is taken for an endless one
_Origin = dict[str, Any]  # the state of the one generator from which a sampler of torch's drew


@dataclass
class _Order:
    """The indices of one pass."""

    indices_from: Callable[[int], Iterator[Any]]
    origin: Optional[_Origin] = None
    known_from: int = 0
    is_checked: bool = False  # against the running iterator
    head: Optional[list[Any]] = None  # its first indices, once they were needed

    @classmethod
    def listing(cls, indices: list[Any], known_from: int = 0, origin: Optional[_Origin] = None) -> "_Order":
        return cls(lambda start: islice(indices, start - known_from, None), origin, known_from, is_checked=True)


def _index_source(loader: DataLoader) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _inner(sampler: Any) -> Any:
    return sampler.dataset._sampler if type(sampler) is DistributedSamplerWrapper else sampler


def _is_unshuffled(sampler: Any) -> bool:
    return type(_inner(sampler)) in _UNSHUFFLED


def _is_torchs(sampler: Any) -> bool:
    """Whether the order depends on nothing but one generator and the epoch."""
    inner = _inner(sampler)
    return type(inner) in (*_UNSHUFFLED, *_SHUFFLED) or _is_torchdata(inner, "RandomSampler")


def _generator(sampler: Any) -> Optional[torch.Generator]:
    return getattr(_inner(sampler), "generator", None)


def _present_origin(sampler: Any) -> Optional[_Origin]:
    if not _is_torchs(sampler):
        return None
    inner, generator = _inner(sampler), _generator(sampler)
    if (
        generator is not None
        and hasattr(inner, "data_source")
        and (inner.replacement or len(inner) > len(inner.data_source))
    ):
        return None  # it draws as it goes, from a generator that others may use in between
    return {"own_generator": generator is not None, "state": (generator or torch.default_generator).get_state()}


def _skip(indices: Iterator[Any], start: int) -> Iterator[Any]:
    """Has a sampler do its drawing now, which most put off until their first index."""
    head = list(islice(indices, max(start - 1, 0), start + 1))
    return chain(head[1:] if start else head, indices)


def _snapshot_of(loader: DataLoader, sampler: Any) -> _Snapshot:
    snapshot = _Snapshot()
    snapshot.keep_random_state()
    snapshot.keep([loader.generator, _generator(sampler)])
    if not _is_torchs(sampler):
        _keep_data(snapshot, sampler, are_iterated=True, with_datasets=False)
    return snapshot


@contextmanager
def _undone(loader: DataLoader, sampler: Any) -> Iterator[None]:
    present = _snapshot_of(loader, sampler)
    try:
        yield
    finally:
        present.restore()


class _Draw:
    """The moment before a sampler draws its order.

    Args:
        loader: The loader that is about to ask ``sampler`` for its first index.
        sampler: Its sampler, or its batch sampler where that has no single indices.
        follows_seed: Whether the loader makes a new iterator first, which draws a seed for the workers.

    """

    def __init__(self, loader: DataLoader, sampler: Any, follows_seed: bool) -> None:
        self._loader, self._sampler, self._follows_seed = loader, sampler, follows_seed
        self._snapshot = _snapshot_of(loader, sampler)

    @contextmanager
    def _relived(self) -> Iterator[None]:
        with _undone(self._loader, self._sampler):
            self._snapshot.restore()
            if self._follows_seed:
                iter(_index_source(self._loader))  # dropped again, but torchdata's has drawn by then
                _draw_worker_seed(self._loader.generator)
            yield

    def order(self) -> _Order:
        def indices_from(start: int) -> Iterator[Any]:
            with self._relived():
                return _skip(iter(self._sampler), start)

        with self._relived():
            return _Order(indices_from, _present_origin(self._sampler))

    def listed(self) -> list[Any]:
        with self._relived():
            return list(self._sampler)


def _order_from(origin: _Origin, loader: DataLoader, sampler: Any) -> Optional[_Order]:
    """The order that ``sampler`` draws from ``origin``, if it has that kind of generator."""
    if not _is_torchs(sampler) or origin["own_generator"] != (_generator(sampler) is not None):
        return None

    def indices_from(start: int) -> Iterator[Any]:
        with _undone(loader, sampler):
            (_generator(sampler) or torch.default_generator).set_state(origin["state"].cpu())
            if (sized_len(sampler) or 0) > _MOST_LISTED_INDICES or _generator(sampler) is None:
                return _skip(iter(sampler), start)
            return islice(list(sampler), start, None)  # going on later would draw from its generator again

    return _Order(indices_from, origin)


def _go_on_drawing(origin: _Origin, sampler: Any, start: int) -> Iterator[Any]:
    """As `_order_from`, but the sampler's own generator moves on as it did in the pass that was interrupted."""
    with torch.random.fork_rng(devices=[]):
        (_generator(sampler) or torch.default_generator).set_state(origin["state"].cpu())
        return _skip(iter(sampler), start)


def _are_equal(first: list[Any], second: list[Any]) -> bool:
    with suppress(RuntimeError, ValueError):  # indices that are arrays
        return first == second
    return False
