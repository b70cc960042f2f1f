# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Records the order of a sampler's pass.

A user's sampler runs once for each pass, and its indices are kept. Only torch's own samplers are ever run again,
because their order is a function of one generator's state.

"""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from copy import copy
from itertools import chain, cycle, islice, zip_longest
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

from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops._data.record import _IndexedPlace, _Origin, _PassStart, _SamplerKind, _Shards
from lightning.pytorch.utilities._compat.loaders import _inner_sampler, _is_torchdata
from lightning.pytorch.utilities._shared_order import _SharedOrder
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _Snapshot

_UNSHUFFLED = (SequentialSampler, DistributedSampler, range)  # by any random state, that is
_DRAWN_AT_ONCE = (SubsetRandomSampler, WeightedRandomSampler)
_MAX_LISTED_INDICES = 50_000_000  # 400 MB in a checkpoint. A longer sampler is treated as an endless one
_KEPT_INDICES = 1_000_000  # behind the one being read. It is more than workers ever read ahead


class _Order:
    """Holds the indices of one pass from position ``start`` on, and draws them when they are first needed."""

    def __init__(self, indices: Iterable[Any], start: int = 0, origin: Optional[_Origin] = None) -> None:
        self.start = start
        self.origin = origin
        self.first_indices: Optional[list[int]] = None  # once a checkpoint has asked for them
        self.fingerprint: Optional[int] = None  # likewise, of an order that was drawn at once
        self.pass_start: Optional[_PassStart] = None
        self._drawn: list[Any] = list(indices) if isinstance(indices, list) else []
        self._undrawn = iter(()) if isinstance(indices, list) else iter(indices)

    @property
    def stop(self) -> int:
        """The position of the first index that has not been drawn."""
        return self.start + len(self._drawn)

    def take(self, start: int, stop: int) -> list[Any]:
        self._drawn += map(_copy_of, islice(self._undrawn, max(stop - self.stop, 0)))
        return self._drawn[max(start - self.start, 0) : max(stop - self.start, 0)]

    def read(self, position: int) -> Iterator[Any]:
        while True:
            if position - self.start > 2 * _KEPT_INDICES:
                self._forget_before(position - _KEPT_INDICES)
            if position >= self.stop and not self.take(position, position + 1):
                return
            yield self._drawn[position - self.start]
            position += 1

    def _forget_before(self, position: int) -> None:
        deque(islice(self._undrawn, max(position - self.stop, 0)), maxlen=0)
        del self._drawn[: position - self.start]
        self.start = position


def _copy_of(index: Any) -> Any:
    """Copies an index, because a batch sampler may refill the list or array that it has yielded."""
    if isinstance(index, (int, Integral, Iterator)):
        return index
    return index.clone() if isinstance(index, Tensor) else copy(index)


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


def _shared_order(sampler: Any) -> Optional[_SharedOrder]:
    """Returns rank 0's order, if the sampler's pass has been drawn there."""
    shared = sampler.dataset if type(sampler) is DistributedSamplerWrapper else None
    return shared if isinstance(shared, _SharedOrder) and shared.order is not None else None


def _is_unshuffled(sampler: Any) -> bool:
    return type(_inner_sampler(sampler)) in _UNSHUFFLED


def _is_drawn_at_once(sampler: Any) -> bool:
    return type(_inner_sampler(sampler)) in _DRAWN_AT_ONCE


def _is_replayable(sampler: Any) -> bool:
    """Returns whether it is a sampler of torch's whose order follows from one generator's state as the pass began."""
    inner = _inner_sampler(sampler)
    if (shared := _shared_order(sampler)) is not None and not shared.follows_seed:
        return False
    if type(inner) is RandomSampler or _is_torchdata(inner, "RandomSampler"):
        # with these it draws as it goes, from a generator that others may use in between
        return inner.generator is None or not (inner.replacement or len(inner) > len(inner.data_source))
    return _is_unshuffled(sampler) or _is_drawn_at_once(sampler)


def _own_generator(sampler: Any) -> Optional[torch.Generator]:
    generator = getattr(_inner_sampler(sampler), "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def _current_origin(sampler: Any) -> _Origin:
    generator = _own_generator(sampler)
    state = None if _is_unshuffled(sampler) else (generator or torch.default_generator).get_state()
    shared = _shared_order(sampler)
    return _Origin(generator is not None, state if shared is None else shared.generator_state)


def _fits(origin: _Origin, sampler: Any) -> bool:
    return _is_replayable(sampler) and origin.own_generator == (_own_generator(sampler) is not None)


def _draw_from(origin: _Origin, sampler: Any, start: int) -> Iterator[Any]:
    """Runs a sampler of torch's from ``origin``, and skips to ``start``.

    A generator of its own moves on as it did in the first run.

    """
    shared = _shared_order(sampler)
    drawing_anew = nullcontext() if shared is None else _override_attributes(shared, order=None)
    with torch.random.fork_rng(devices=[]), drawing_anew:
        if origin.state is not None:
            (_own_generator(sampler) or torch.default_generator).set_state(origin.state.cpu())
        indices = iter(sampler if shared is None else list(sampler))  # the wrapper reads its order lazily
        first = list(islice(indices, max(start - 1, 0), start + 1))  # most draw only when an index is asked for
    return chain(first[1:] if start else first, indices)


def _replay(origin: _Origin, sampler: Any) -> Iterator[Any]:
    """Yields the order that a sampler of torch's draws from ``origin``, and leaves the sampler as it is."""
    before = _Snapshot()
    before.keep(_own_generator(sampler))
    is_wrapped = type(sampler) is DistributedSamplerWrapper
    if is_wrapped:
        before.keep_items(vars(sampler.dataset))
    indices = _draw_from(origin, sampler, 0)
    if is_wrapped or (origin.own_generator and (sized_len(sampler) or 0) <= _MAX_LISTED_INDICES):
        indices = iter(list(indices))  # reading on later would use what is about to be put back
    before.restore()
    yield from indices


def _replayed_order(place: _IndexedPlace, sampler: Any) -> _Order:
    """Returns the saved pass's order, also if the distributed sampler then had another seed, or shuffled."""
    assert place.origin is not None
    saved = place.sampler and place.sampler.shards
    present = _sampler_kind(sampler).shards
    if not saved or present is None or (saved.shuffle, saved.seed) == (present.shuffle, present.seed):
        return _Order(_replay(place.origin, sampler), origin=place.origin)
    with _override_attributes(sampler, shuffle=saved.shuffle, seed=saved.seed):
        return _Order(list(_replay(place.origin, sampler)))


def _sampler_kind(sampler: Any) -> _SamplerKind:
    name = type(_inner_sampler(sampler)).__name__
    if type(sampler) not in (DistributedSampler, DistributedSamplerWrapper):
        return _SamplerKind(name, None)
    shards = _Shards(bool(sampler.shuffle), int(sampler.seed), sampler.epoch, sampler.num_replicas)
    return _SamplerKind(name, len(sampler.dataset), shards)


def _unsharded_order(place: _IndexedPlace, sampler: Any) -> Optional[list[int]]:
    """Returns the order as it was before it was shared among ranks."""
    if place.origin is None or place.sampler is None:
        return None
    inner = _inner_sampler(sampler)
    length = place.sampler.length or place.length or 0
    if place.sampler.kind in ("DistributedSampler", "SequentialSampler", "range"):
        return list(range(length))
    if type(inner).__name__ != place.sampler.kind:  # the Trainer has put a distributed sampler in its place
        if place.sampler.kind != "RandomSampler" or length != place.dataset_length:
            return None
        inner = RandomSampler(range(length), generator=torch.Generator() if place.origin.own_generator else None)
    return list(_replay(place.origin, inner)) if _fits(place.origin, inner) else None


def _unseen_indices(
    places: list[_IndexedPlace], rests: list[Any], world_size: int, sampler: Any
) -> Optional[list[int]]:
    """Returns the indices that none of the saved ranks has consumed.

    ``rests`` are the indices that each of ``places`` lists, or ``None``.

    """
    if len(places) == world_size and None not in rests:
        return [index for index in chain.from_iterable(zip_longest(*rests)) if index is not None]
    first = places[0]
    if first.sampler is None or (order := _unsharded_order(first, sampler)) is None:
        return None
    shards = first.sampler.shards
    if shards is None or shards.count != world_size:
        return order[first.samples_consumed : int(first.end)] if world_size == 1 else None
    shuffler: Any = DistributedSampler(order, 1, 0, shards.shuffle, shards.seed)  # type: ignore[arg-type]
    shuffler.set_epoch(shards.epoch)
    return [order[position] for position in shuffler][first.samples_consumed * world_size : int(first.end) * world_size]


def _shard_for_rank(unseen: list[int], rank: int, ranks: int) -> list[int]:
    """Pads as a distributed sampler does, so that all ranks have the same number of batches."""
    padded = unseen + list(islice(cycle(unseen), -len(unseen) % ranks))
    return padded[rank::ranks]
