# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Records the order of a sampler's pass, and replays it from the state in which the pass began."""

import inspect
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain, islice
from numbers import Integral
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops._data.record import _IndexedPlace, _PassStart, _SamplerKind, _Shards
from lightning.pytorch.utilities._compat.loaders import _inner_sampler, _is_torchdata
from lightning.pytorch.utilities._ranks.batch_samplers import _ShardedBatchSampler
from lightning.pytorch.utilities._ranks.samplers import _key
from lightning.pytorch.utilities._state.serialize import _decode, _fingerprint

_UNSHUFFLED = (SequentialSampler, DistributedSampler, range)  # by any random state, that is
_DRAWN_AT_ONCE = (SubsetRandomSampler, WeightedRandomSampler)
_MAX_LISTED_INDICES = 50_000_000  # 400 MB in a checkpoint. A longer sampler is treated as an endless one
_KEPT_INDICES = 1_000_000  # behind the one being read. It is more than workers ever read ahead
_CHECKED_INDICES = 8  # of an order that is not recorded


class _Order:
    """Holds the indices of one pass from position ``first`` on, and draws them when they are first needed."""

    def __init__(self, indices: Iterable[Any], first: int = 0, start: Optional[_PassStart] = None) -> None:
        self.first = first
        self.start = start
        self._drawn = list(indices) if isinstance(indices, list) else []
        self._undrawn = iter(() if self._drawn else indices)
        self._fingerprint = (0, 0, 0)
        self._has_ended = False

    @property
    def stop(self) -> int:
        """The position of the first index that has not been drawn."""
        return self.first + len(self._drawn)

    def take(self, first: int, stop: int) -> list[Any]:
        self._drawn += map(_copy_of, islice(self._undrawn, max(stop - self.stop, 0)))
        self._has_ended |= self.stop < stop
        return self._drawn[first - self.first : stop - self.first]

    def read(self, position: int) -> Iterator[Any]:
        while True:
            if position - self.first > 2 * _KEPT_INDICES:
                self._forget_before(position - _KEPT_INDICES)
            if position >= self.stop and not self.take(position, position + 1):
                return
            yield self._drawn[position - self.first]
            position += 1

    def known_indices(self) -> list[Any]:
        """Returns the drawn indices, and those that wait in a list, without running the sampler."""
        iterator: Any = self._undrawn
        while inspect.isgenerator(iterator):
            iterator = iterator.gi_yieldfrom
        is_listed = type(iterator).__name__ in ("list_iterator", "tuple_iterator", "range_iterator", "iterator")
        return self._drawn + list(copy(iterator) if is_listed else ())

    def fingerprint(self, sampler: Any) -> tuple[int, int, int]:
        """Returns a range and the checksum of its indices: those drawn, or the first few of a sampler of torch's."""
        if self._fingerprint[1] < max(self.stop, 1):
            drawn = self._drawn
            if not drawn and self.start is not None and _can_replay(self.start, sampler):
                drawn = list(islice(_replay(self.start, sampler), _CHECKED_INDICES))
            self._fingerprint = (self.first, self.first + len(drawn), _fingerprint(drawn))
        first, stop, checksum = self._fingerprint
        # the replay has to run into the end too, since a sampler may change its state after its last index
        return first, stop + 1 if self._has_ended else stop, checksum

    def matches(self, fingerprint: Optional[tuple[int, int, int]]) -> bool:
        """Draws as far as a saved order had, and returns whether the indices are the same."""
        first, stop, checksum = fingerprint or (0, 0, 0)
        self._forget_before(first)
        return _fingerprint(self.take(first, stop)) == checksum

    def _forget_before(self, position: int) -> None:
        deque(islice(self._undrawn, max(position - self.stop, 0)), maxlen=0)
        del self._drawn[: position - self.first]
        self.first = position


def _copy_of(index: Any) -> Any:
    """Copies an index, because a batch sampler may refill the list or array that it has yielded."""
    if isinstance(index, (int, Integral, Iterator)):
        return index
    return index.clone() if isinstance(index, Tensor) else copy(index)


def _listed_order(place: _IndexedPlace) -> _Order:
    return _Order(_decode(place.indices) or [], place.first_listed)


def _without(sampler: Any, seen: list[Any], holds_batches: bool) -> list[Any]:
    """Returns a new pass of a sampler or a batch sampler, without the ``seen`` samples."""
    left = Counter(map(_key, chain.from_iterable(seen) if holds_batches else seen))

    def is_unseen(index: Any) -> bool:
        left[_key(index)] -= 1
        return left[_key(index)] < 0

    if not holds_batches:
        return list(filter(is_unseen, sampler))
    return [unseen for batch in sampler if (unseen := list(filter(is_unseen, batch)))]


class _SamplerProxy:
    """Stands in for a sampler while a loader starts a pass, and yields from ``begin()`` in its place."""

    def __init__(self, sampler: Any, begin: Callable[[], Iterator[Any]], rest: Optional[int] = None) -> None:
        self._sampler = sampler
        self._begin = begin
        self._rest = rest  # the length, if this is the rest of a pass
        if isinstance(sampler, _Stateful) and rest is None:  # torchdata looks for these without `__getattr__`
            self.state_dict = sampler.state_dict
            self.load_state_dict = sampler.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        # it has to draw its random numbers at the moment at which the sampler would
        is_lazy = self._rest is not None or inspect.isgeneratorfunction(getattr(type(self._sampler), "__iter__", None))
        return self._begin_lazily() if is_lazy else self._begin()

    def _begin_lazily(self) -> Iterator[Any]:
        yield from self._begin()

    def __len__(self) -> int:
        return len(self._sampler) if self._rest is None else self._rest

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(object.__getattribute__(self, "_sampler"), name)


def _shared_order(sampler: Any) -> Any:
    """Returns the order that a ``DistributedSamplerWrapper`` shards, if the ranks have drawn it together."""
    shared = sampler.dataset if type(sampler) is DistributedSamplerWrapper else None
    return shared if getattr(shared, "order", None) is not None else None


def _is_unshuffled(sampler: Any) -> bool:
    return type(_inner_sampler(sampler)) in _UNSHUFFLED


def _is_drawn_at_once(sampler: Any) -> bool:
    """Returns whether the sampler makes its whole pass before it yields, so that listing it changes nothing."""
    is_sharded = type(sampler) is _ShardedBatchSampler and sampler.order is not None
    return is_sharded or type(sampler) in (DistributedSamplerWrapper, *_DRAWN_AT_ONCE)


def _is_torchs(sampler: Any) -> bool:
    """Returns whether it is a sampler of torch's whose order follows from one generator's state as the pass began."""
    inner = _inner_sampler(sampler)
    if (shared := _shared_order(sampler)) is not None and not shared.follows_seed:
        return False
    if type(inner) is RandomSampler or _is_torchdata(inner, "RandomSampler"):
        # with these it draws as it goes, from a generator that others may use in between
        return inner.generator is None or not (inner.replacement or len(inner) > len(inner.data_source))
    return type(inner) in (*_UNSHUFFLED, *_DRAWN_AT_ONCE)


def _own_generator(sampler: Any) -> Optional[torch.Generator]:
    generator = getattr(_inner_sampler(sampler), "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def _start_of_pass(sampler: Any) -> _PassStart:
    """Returns the state from which a sampler of torch's is about to draw."""
    generator = _own_generator(sampler)
    state = None if _is_unshuffled(sampler) else (generator or torch.default_generator).get_state()
    shared = _shared_order(sampler)
    return _PassStart(generator is not None, state if shared is None else shared.generator_state)


def _can_replay(start: _PassStart, sampler: Any) -> bool:
    return start.random is None and _is_torchs(sampler) and start.own_generator == (_own_generator(sampler) is not None)


def _replay(start: _PassStart, sampler: Any, generator: Optional[torch.Generator] = None) -> Iterator[Any]:
    """Yields the order that a sampler of torch's draws from ``start``, and leaves the sampler as it is.

    A ``generator`` that is given moves on as the sampler's own did in the first run.

    """
    twin = copy(_inner_sampler(sampler))
    if start.own_generator:
        twin.generator = generator or torch.Generator(twin.generator.device)
    with torch.random.fork_rng(devices=[]):
        if start.state is not None:
            (twin.generator if start.own_generator else torch.default_generator).set_state(start.state.cpu())
        rest = iter(twin)
        indices: Iterator[Any] = chain(list(islice(rest, 1)), rest)  # most draw only when an index is asked for
    if type(sampler) is DistributedSamplerWrapper:
        indices = map(list(indices).__getitem__, DistributedSampler.__iter__(sampler))
    yield from indices


def _replayed_order(place: _IndexedPlace, sampler: Any) -> _Order:
    """Returns the saved pass's order, also if the distributed sampler then had another seed, or shuffled."""
    assert place.start is not None
    saved = place.sampler and place.sampler.shards
    present = _sampler_kind(sampler).shards
    if not saved or present is None or (saved.shuffle, saved.seed) == (present.shuffle, present.seed):
        return _Order(_replay(place.start, sampler), start=place.start)
    twin = copy(sampler)
    vars(twin).update(shuffle=saved.shuffle, seed=saved.seed)
    return _Order(list(_replay(place.start, twin)))


def _sampler_kind(sampler: Any) -> _SamplerKind:
    name = type(_inner_sampler(sampler)).__name__
    if type(sampler) not in (DistributedSampler, DistributedSamplerWrapper):
        return _SamplerKind(name, None)
    shards = _Shards(bool(sampler.shuffle), int(sampler.seed), sampler.epoch, sampler.num_replicas)
    return _SamplerKind(name, len(sampler.dataset), shards)


def _unseen_by_any_rank(place: _IndexedPlace, world_size: int, sampler: Any) -> Optional[list[int]]:
    """Replays a sampler of torch's as it was before it was sharded, and returns the indices that are left."""
    if place.start is None or place.sampler is None:
        return None
    inner = _inner_sampler(sampler)
    length = place.sampler.length or place.length or 0
    if place.sampler.kind in ("DistributedSampler", "SequentialSampler", "range"):
        inner = range(length)
    elif place.sampler.kind == "RandomSampler" and type(inner) is DistributedSampler and length == place.dataset_length:
        inner = RandomSampler(range(length), generator=torch.Generator() if place.start.own_generator else None)
    elif place.sampler.kind != type(inner).__name__:
        return None
    shards = place.sampler.shards or _Shards(False, 0, 0, 1)
    if shards.count != world_size or not _can_replay(place.start, inner):
        return None
    order = list(_replay(place.start, inner))
    shuffler: Any = DistributedSampler(order, 1, 0, shards.shuffle, shards.seed)  # type: ignore[arg-type]
    shuffler.set_epoch(shards.epoch)
    return [order[position] for position in shuffler][place.samples_consumed * world_size : int(place.end) * world_size]
