# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The position in a ``DataLoader`` whose sampler gives indices: an order, and how much of it was consumed."""

import inspect
import math
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from numbers import Integral
from typing import Any, Callable, Optional

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler
from typing_extensions import override

from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops._data import order as orders
from lightning.pytorch.loops._data.order import _MOST_LISTED_INDICES, _Draw, _Order
from lightning.pytorch.loops._data.position import _Count, _Epoch, _Place, _Position, _WatchedStart
from lightning.pytorch.loops._data.reshard import _recipe
from lightning.pytorch.utilities import _loader_internals as internals

_HEAD_INDICES = 8  # that a checkpoint holds, to tell whether the resumed sampler gives the same order


class _Rest(Sampler):
    """What is left of a pass."""

    def __init__(self, indices: Callable[[], Iterator[Any]], length: _Count) -> None:
        self._indices, self._length = indices, length

    def __iter__(self) -> Iterator[Any]:
        yield from self._indices()

    def __len__(self) -> int:
        return self._length  # type: ignore[return-value]


def _has_plain_batches(loader: DataLoader) -> bool:
    return type(loader.batch_sampler) is BatchSampler or internals._is_torchdata(loader.batch_sampler, "BatchSampler")


class _IndexedPosition(_Position):
    """With a custom batch sampler or no batching, each item that the loader asks for counts as one sample."""

    def __init__(self, loader: DataLoader, epoch: _Epoch) -> None:
        super().__init__(loader, epoch)
        self._is_batched = _has_plain_batches(loader)
        self._next: Optional[_Place] = None  # where the next pass begins
        self._loaded: Optional[_Place] = None  # where torchdata is going to begin it
        self._forget_pass()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_draw": None, "_order": None, "_iterator": None, "_next": None}

    @property
    def sampler(self) -> Any:
        return self.loader.batch_sampler.sampler if self._is_batched else orders._index_source(self.loader)

    @property
    def cut(self) -> tuple[int, bool]:
        """The loader's batch size and ``drop_last``."""
        batches = self.loader.batch_sampler
        return (batches.batch_size, batches.drop_last) if self._is_batched else (1, False)

    def _forget_pass(self) -> None:
        self._draw: Optional[_Draw] = None
        self._order: Optional[_Order] = None
        self._iterator: Optional[weakref.ref] = None
        self._has_begun = self.is_detached = False  # detached: the pass does not run on the loader's own sampler
        self._is_own_order = True
        self._start, self._cut = 0, self.cut
        self.end: _Count = math.inf

    @override
    def _begin_pass(self) -> Iterator[Any]:
        place, loaded, self._next, self._loaded = self._next, self._loaded, None, None
        self._forget_pass()
        self._has_begun = True
        iterator = self._begin_whole_pass() if place is None or place["order"] is None else self._begin_rest(place)
        if place is None and loaded is not None:
            self._start, self._order, self.end = loaded["consumed"], loaded["order"], loaded["end"]
        with suppress(TypeError):  # an iterator of a subclass's own may allow no weak reference
            self._iterator = weakref.ref(getattr(iterator, "iterator", iterator))
        return iterator

    def _begin_whole_pass(self) -> Iterator[Any]:
        loader, sampler = self.loader, self.sampler
        if orders._is_unshuffled(sampler):
            internals._renew_early_order(loader)
            return iter(loader)
        is_lazy = inspect.isgeneratorfunction(type(loader).__iter__)
        # workers are given indices at once, and torchdata's batch sampler asks for its sampler's iterator at once
        draws_in_iter = not any(map(_starts_lazily, (orders._index_source(loader), sampler)))
        follows_seed = not (loader.persistent_workers and internals._kept_iterator(loader) is not None)
        if not is_lazy and (loader.num_workers or draws_in_iter):
            self._draw = _Draw(loader, sampler, follows_seed and loader.num_workers > 0)
            return iter(loader)

        def first_next(iterator: Iterator[Any]) -> Any:
            self._cut = self.cut
            self._draw = _Draw(loader, sampler, follows_seed and is_lazy and (loader.num_workers or not draws_in_iter))
            return next(iterator)

        return _WatchedStart(iter(loader), self._epoch, first_next)

    def _begin_rest(self, place: _Place) -> Iterator[Any]:
        loader, sampler, order, start = self.loader, self.sampler, place["order"], place["consumed"]
        self._order, self._start, self.end, self._cut = order, start, place["end"], place["cut"]
        self.is_detached, self._is_own_order = True, place["is_own_order"]
        left = self.end - start

        def indices() -> Iterator[Any]:
            if self._is_own_order and order.origin is not None:
                rest = orders._go_on_drawing(order.origin, sampler, start)
            else:
                rest = order.indices_from(start)
            return rest if self.end == place["length"] or left == math.inf else islice(rest, max(int(left), 0))

        source: Any = _Rest(indices, left)
        if self._is_batched:
            source = type(loader.batch_sampler)(source, *self._cut)
        # going on draws nothing from the run's generators, so later epochs keep their order
        seeds = torch.Generator()
        seeds.set_state((loader.generator or torch.default_generator).get_state())
        seeds.manual_seed((internals._draw_worker_seed(seeds) + start) % 2**63)

        def first_next(iterator: Iterator[Any]) -> Any:
            with internals._indices_from(loader, source, seeds):
                return next(iterator)

        if inspect.isgeneratorfunction(type(loader).__iter__):
            return _WatchedStart(iter(loader), self._epoch, first_next)
        with internals._indices_from(loader, source, seeds):
            return iter(loader)

    @property
    def has_restarted(self) -> bool:
        """Whether the pass began at its first sample."""
        return not (self.is_detached or self._start)

    @property
    def _consumed(self) -> int:
        return self._start + self._batches_in_pass * self._cut[0]

    def _find_order(self) -> Optional[_Order]:
        sampler = self.sampler
        if self._order is None and self._draw is not None:
            self._order = self._draw.order()
        elif self._order is None and self._has_begun and orders._is_unshuffled(sampler):
            self._order = orders._order_from(orders._present_origin(sampler) or {}, self.loader, sampler)
        return self._order

    def _check_order(self) -> None:
        """Compares the replayed order with what the running iterator has left.

        If they differ, that is the order.

        """
        order, length = self._find_order(), sized_len(self.sampler)
        if order is None or order.is_checked or self.is_detached or length is None or length > _MOST_LISTED_INDICES:
            return
        if orders._is_unshuffled(self.sampler):
            return
        listed = self._draw.listed() if self._draw and not self._start else list(order.indices_from(0))
        batches = internals._undrawn_batches(self._iterator and self._iterator())
        self.is_detached, self._is_own_order = True, False
        undrawn = list(chain.from_iterable(batches or ())) if self._is_batched else batches or []
        stop = len(listed) - ((len(listed) - self._start) % self._cut[0] if self._cut[1] else 0)
        if undrawn:
            is_right = orders._are_equal(listed[stop - len(undrawn) : stop], undrawn)
        else:
            is_right = self._draw is None or orders._are_equal(listed, self._draw.listed())
        if is_right:
            self._order = _Order.listing(listed, origin=order.origin)
        else:
            self._order, self.end = _Order.listing(undrawn, known_from=stop - len(undrawn)), min(self.end, stop)

    @override
    def prepare_to_leave(self) -> bool:
        if self._obstacle(for_another_loader=True) is None:
            if self.is_detached and self._is_own_order and self.end <= _MOST_LISTED_INDICES:
                # a resumed sampler finishes its draws, as `_check_order` has that of an uninterrupted run do
                internals._undrawn_batches(self._iterator and self._iterator())
            self._check_order()
        return self._order is None or self._order.known_from <= self._consumed

    @override
    def place(self) -> _Place:
        if self._next is not None:
            return self._next
        length = sized_len(self.sampler)
        end = min(self.end, math.inf if length is None else length)
        order = None if self._obstacle(for_another_loader=False) else self._find_order()
        return {
            "order": order if order is not None and order.known_from <= self._consumed else None,
            "length": length,
            "end": end,
            "consumed": min(self._consumed, end),
            "cut": self._cut,
            "is_own_order": self._is_own_order,
            "is_drawn": order is not None or not self._has_begun,
            "samples": sized_len(self.loader.dataset),
            "obstacle": self._obstacle(for_another_loader=True),
        }

    @override
    def to_plain_data(self, place: _Place) -> _Place:
        if (
            self._next is None
            and place["order"] is not None
            and place["order"] is self._order
            and self._order.origin is None
        ):
            self._check_order()
            is_known = self._order.known_from <= place["consumed"]
            place = {**place, "order": self._order if is_known else None, "is_own_order": False}
        plain = {key: value for key, value in place.items() if key not in ("order", "obstacle")}
        plain["sampler"] = _recipe(self.sampler)
        order, left = place["order"], place["end"] - place["consumed"]
        if order is not None and order.origin is not None:
            if order.head is None:
                # at its end a `RandomSampler` draws again, which would change the order of later epochs
                order.head = list(islice(order.indices_from(0), min(_HEAD_INDICES, place["length"] or _HEAD_INDICES)))
            if all(isinstance(index, Integral) for index in order.head):
                return {**plain, "origin": order.origin, "head": list(map(int, order.head))}
        if order is not None and left <= _MOST_LISTED_INDICES:
            rest = list(islice(order.indices_from(place["consumed"]), max(int(left), 0)))
            if all(isinstance(index, Integral) for index in rest):
                return {**plain, "indices": torch.tensor(rest, dtype=torch.int64)}
            if all(isinstance(batch, list) and all(isinstance(i, Integral) for i in batch) for batch in rest):
                return {**plain, "indices": [list(map(int, batch)) for batch in rest]}
        return plain

    @override
    def go_on_from(self, place: _Place) -> Optional[str]:
        is_live = "order" in place  # and not from a checkpoint
        if reason := place.get("obstacle") or self._obstacle(for_another_loader=is_live):
            return reason
        if "consumed" not in place:
            return "its place was not saved in a form that fits it"
        if not (is_live or place.get("is_drawn", True) or place["consumed"]):
            self._next = {**place, "cut": self.cut, "order": None}  # its first batch is going to draw the order
            return None
        samples = sized_len(self.loader.dataset)
        if (place["length"], place.get("samples", samples)) != (sized_len(self.sampler), samples):
            return "its length has changed"
        order = place["order"] if is_live else self._saved_order(place)
        if order is None:
            return "its order could not be replayed"
        keeps_cut = not is_live and place.get("keeps_size", False)
        self._next = {**place, "order": order, "cut": tuple(place["cut"]) if keeps_cut else self.cut}
        self._next["is_own_order"] = place["is_own_order"] and not is_live
        return None

    def _saved_order(self, place: _Place) -> Optional[_Order]:
        if "indices" in place:
            indices = place["indices"]
            return _Order.listing(indices if isinstance(indices, list) else indices.tolist(), place["consumed"])
        order = orders._order_from(place["origin"], self.loader, self.sampler) if "origin" in place else None
        if order is not None and place["head"]:
            order.head = list(islice(order.indices_from(0), len(place["head"])))
            return order if order.head == place["head"] else None
        return order

    def note_loaded_state(self, state: Any, fraction: float) -> Optional[int]:
        """Follows a torchdata loader that goes on by itself.

        Returns the batches left, if their size has changed.

        """
        progress, length = internals._sampler_progress(state), sized_len(self.sampler)
        if progress is None or not self._is_batched:
            return None
        (batches, samples, shuffle), (size, drop_last) = progress, self.cut
        origin = None if shuffle is None else {"own_generator": True, "state": shuffle}
        order = origin and orders._order_from(origin, self.loader, self.sampler)
        self._loaded = {"consumed": samples, "order": order, "end": math.inf}
        if length is None or samples == min(batches * size, length):
            return None
        self._loaded["end"] = end = length if fraction == 1 else int(len(self.loader) * fraction) * size
        return int(_batches_in(end - samples, size, drop_last))

    @override
    def batches_left(self) -> _Count:
        assert self._next is not None
        return _batches_in(self._next["end"] - self._next["consumed"], *self._next["cut"])

    def take_over_generator(self, old: _Position) -> None:
        """After a reload, later epochs get the orders that they would have had."""
        own, theirs = orders._generator(self.sampler), orders._generator(getattr(old, "sampler", None))
        if isinstance(own, torch.Generator) and isinstance(theirs, torch.Generator):
            own.set_state(theirs.get_state())

    def limit_to(self, batches: _Count) -> None:
        """Notes that the epoch ends after ``batches``, so that a new batch size gets the same samples."""
        self.end = min(self.end, self._start + (batches - self.anchor) * self._cut[0])

    @override
    def end_epoch(self) -> None:
        self._next = self._loaded = None

    def _obstacle(self, for_another_loader: bool) -> Optional[str]:
        loader = self.loader
        if for_another_loader and not self._is_batched:
            return "it does no batching" if loader.batch_sampler is None else "it has a custom batch sampler"
        if loader.num_workers and not getattr(loader, "in_order", True):
            return "it has `in_order=False`"
        if isinstance(loader, _Stateful) and loader.num_workers and getattr(loader, "snapshot_every_n_steps", 1) != 1:
            return "its `snapshot_every_n_steps` is not 1"
        if type(loader).__len__ is not DataLoader.__len__ and sized_len(loader) != sized_len(loader.batch_sampler):
            return "it yields another number of batches than its batch sampler"
        return None


def _starts_lazily(sampler: Any) -> bool:
    return inspect.isgeneratorfunction(getattr(type(sampler), "__iter__", None)) or isinstance(sampler, RandomSampler)


def _batches_in(samples: _Count, size: int, drop_last: bool) -> _Count:
    if samples == math.inf:
        return samples
    return max(samples, 0) // size if drop_last else math.ceil(max(samples, 0) / size)
