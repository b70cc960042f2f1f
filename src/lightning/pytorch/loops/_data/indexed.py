# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The position in a ``DataLoader`` whose sampler gives indices: an order, and how much of it was consumed."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Optional

import torch
from torch.utils.data import BatchSampler, DataLoader
from typing_extensions import override

from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops._data import order as orders
from lightning.pytorch.loops._data.order import _MAX_LISTED_INDICES, _Order, _SamplerProxy
from lightning.pytorch.loops._data.position import _Epoch, _Position, _WatchedIterator
from lightning.pytorch.loops._data.record import _Count, _IndexedPlace, _Origin, _PassStart, _Place
from lightning.pytorch.utilities._batch_samplers import _batches_of_unseen
from lightning.pytorch.utilities._compat import loaders as internals
from lightning.pytorch.utilities._state.data import _leaving_untouched
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.serialize import _decode, _encode, _fingerprint, _NotPlain
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

_CHECKED_INDICES = 8  # by which a resumed run tells whether its sampler has given the same order


class _IndexedPosition(_Position):
    """Tracks the order of a sampler, and how many of its samples were consumed.

    With a custom batch sampler or no batching, each item that the loader asks for counts as one sample.

    """

    def __init__(self, loader: DataLoader, epoch: _Epoch) -> None:
        super().__init__(loader, epoch)
        batches = loader.batch_sampler
        self._is_batched = type(batches) is BatchSampler or internals._is_torchdata(batches, "BatchSampler")
        self._next: Optional[_IndexedPlace] = None  # where the next pass begins
        self._loaded: Optional[_IndexedPlace] = None  # where torchdata is going to begin it
        self._pass = self._new_pass()  # where this one began
        self._has_begun = False
        self._iterator: Optional[weakref.ref] = None  # the loader's
        self._drawing: Iterator[Any] = iter(())  # that of a sampler of torch's
        self._lengths: dict[bool, Optional[int]] = {}  # of a custom batch sampler, by whether its pass had begun
        self._is_counted = False  # the loop has read the length, as it does for each epoch after the first
        self.is_detached = False  # the loader does not read from its own sampler, so its own state falls short

    def __getstate__(self) -> dict[str, Any]:
        live = {"_next": None, "_loaded": None, "_iterator": None, "_drawing": iter(())}
        return {**vars(self), **live, "_pass": replace(self._pass, order=None)}

    @property
    def sampler(self) -> Any:
        return self.loader.batch_sampler.sampler if self._is_batched else internals._index_source(self.loader)

    @property
    def batching(self) -> tuple[int, bool]:
        """The loader's batch size and ``drop_last``."""
        batches = self.loader.batch_sampler
        return (batches.batch_size, batches.drop_last) if self._is_batched else (1, False)

    @override
    def __len__(self) -> int:
        # a custom batch sampler may count its batches by making them, and a resumed pass must not do so again
        if self.has_custom_batches and (self._is_counted or not self.has_restarted):
            return self._sampler_length() or len(self.loader)
        return len(self.loader)

    @override
    def read_length(self, has_begun: bool) -> Optional[int]:
        """Keeps the answer for the epoch, and undoes what asking does to a pass that is under way."""
        with _leaving_untouched(self.sampler) if has_begun else nullcontext():
            self._lengths[has_begun] = sized_len(self.loader)
        self._is_counted = True
        return self._lengths[has_begun]

    def _sampler_length(self) -> Optional[int]:
        """Returns the sampler's ``len()``, without an effect on the run.

        A custom batch sampler's may describe the last pass or the next. So the larger of its lengths before and during
        this pass counts.

        """
        if not self.has_custom_batches:
            return sized_len(self.sampler)
        if (has_begun := self._batches_in_pass > 0) not in self._lengths:
            with _leaving_untouched(self.sampler):  # it may draw a pass in order to count it
                self._lengths[has_begun] = sized_len(self.sampler)
        return max((length for length in self._lengths.values() if length is not None), default=None)

    @property
    def has_restarted(self) -> bool:
        """Whether the pass began at its first sample."""
        return not self._pass.samples_consumed

    @property
    def _consumed(self) -> int:
        return self._pass.samples_consumed + self._batches_in_pass * self._pass.batch_size

    def _new_pass(self, cycle: int = 0) -> _IndexedPlace:
        return _IndexedPlace(0, math.inf, None, *self.batching, is_own_order=True, cycle=cycle)

    @override
    def _begin_pass(self) -> Iterator[Any]:
        is_repeated = self._has_begun and self._epoch.fetcher is not None
        self._pass = self._next or self._loaded or self._new_pass(self._pass.cycle + 1 if is_repeated else 0)
        self.is_detached = self._next is not None and self._next.order is not None
        self._next = None
        self._loaded = None
        self._has_begun = True
        self._drawing = iter(())
        if is_repeated:
            self._lengths = {}
        if self._epoch.records_order:
            self._sampler_length()
        sampler = self.sampler
        if self.is_detached:
            left = None if self._pass.end == math.inf else int(self._pass.end) - self._pass.samples_consumed
            return self._start_loader(_SamplerProxy(sampler, lambda: self._read_rest(sampler), left))
        if orders._is_unshuffled(sampler):
            origin = orders._current_origin(sampler)
            self._pass.order = _Order(orders._replay(origin, sampler), origin=origin)
            return self._start_loader(sampler)
        is_recorded = self._epoch.records_order or orders._is_replayable(sampler)
        if is_recorded and not internals._holds_loaded_order(self.loader):
            return self._start_loader(_SamplerProxy(sampler, lambda: self._record(sampler)))
        return self._start_loader(sampler)

    def _record(self, sampler: Any) -> Iterator[Any]:
        """Starts the sampler's pass, and notes what it takes to know its order later."""
        origin = orders._current_origin(sampler) if orders._is_replayable(sampler) else None
        if orders._is_drawn_at_once(sampler):  # it cannot be replayed once its weights have been changed
            indices = list(sampler)
            self._pass.order = _Order(indices, origin=origin)
            return iter(indices)
        if origin is not None:
            self._pass.order = _Order(orders._replay(origin, sampler), origin=origin)
            self._drawing = iter(sampler)
            return self._drawing
        start = _PassStart(_RNGState().state_dict(), self._epoch.samplers.save(sampler))
        self._pass.order = _Order(sampler)
        self._pass.order.pass_start = start
        self.is_detached = True
        return self._pass.order.read(0)

    def _read_rest(self, sampler: Any) -> Iterator[Any]:
        place = self._pass
        if place.is_own_order and place.order.origin is not None:
            rest = orders._draw_from(place.order.origin, sampler, place.samples_consumed)
            self._drawing = rest
        else:
            rest = place.order.read(place.samples_consumed)
        return (
            rest
            if place.end in (place.length, math.inf)
            else islice(rest, max(int(place.end) - place.samples_consumed, 0))
        )

    def _start_loader(self, sampler: Any) -> Iterator[Any]:
        """Returns an iterator of the loader that takes its indices from ``sampler``."""
        loader = self.loader
        place = self._pass
        is_redirected = sampler is not self.sampler
        source = loader.batch_sampler if self._is_batched else sampler
        generator = loader.generator
        if self.is_detached:
            source = type(source)(sampler, *place.batching) if self._is_batched else sampler
            # going on draws nothing from the run's generators, so later epochs keep their order
            generator = torch.Generator().set_state((generator or torch.default_generator).get_state())
            generator.manual_seed((internals._draw_worker_seed(generator) + place.samples_consumed) % 2**63)
        seeded = self._epoch.exact and self._epoch.exact.seed_samples(self, source, place, self._is_batched)
        if seeded is not None:
            generator = torch.Generator()  # or persistent workers, which draw no new seed, would get other orders
        batches = source

        def redirected() -> ExitStack:
            stack = ExitStack()
            if self._is_batched and batches.sampler is not sampler:
                stack.callback(setattr, batches, "sampler", batches.sampler)
                batches.sampler = sampler
            if seeded is not None or batches is not internals._index_source(loader):
                stack.enter_context(internals._indices_from(loader, batches if seeded is None else seeded, generator))
            return stack

        def fetch(watched: _WatchedIterator) -> Any:
            return next(watched.iterator) if seeded is None else seeded.fetch(watched.iterator)

        def fetch_first(watched: _WatchedIterator) -> Any:
            """Fetches the first batch, at which a loader without workers first reads its sampler."""
            watched.fetch = fetch
            if seeded is None:
                self._epoch.unwrap(watched, watched.iterator)
            if place.order is None:
                place.batch_size, place.drop_last = self.batching
            with redirected():
                return fetch(watched)

        with redirected():
            iterator = iter(loader)
        with suppress(TypeError):  # an iterator of a subclass's own may allow no weak reference
            self._iterator = weakref.ref(iterator)
        return _WatchedIterator(iterator, fetch_first) if is_redirected or seeded is not None else iterator

    def create_cached_iterator(self) -> None:
        """Makes the loader create the iterator that it reuses for each pass, without running the sampler."""
        empty: Any = _SamplerProxy(self.sampler, lambda: iter(()), rest=0)
        source = type(self.loader.batch_sampler)(empty, *self.batching) if self._is_batched else empty
        with internals._indices_from(self.loader, source, self.loader.generator):
            iter(self.loader)

    def _take_live_order(self) -> None:
        """Makes the indices that the running iterator has not drawn the order, where none was recorded."""
        iterator = self._iterator and self._iterator()
        if self._pass.order is not None or (undrawn := internals._undrawn_indices(iterator, self._is_batched)) is None:
            return
        ahead = internals._batches_in_flight(iterator) + len(self._epoch.read_ahead()) - self._epoch.ahead
        order = _Order(undrawn, start=self._consumed + ahead * self._pass.batch_size)
        self._pass.order = order
        rest = order.read(order.start)
        internals._set_undrawn(iterator, BatchSampler(rest, *self._pass.batching) if self._is_batched else rest)
        self.is_detached = True

    @override
    def prepare_for_reload(self) -> bool:
        if self._unsupported_reason(for_another_loader=True) is None:
            self._take_live_order()
        return self._pass.order is None or self._pass.order.start <= self._consumed

    def _last_requested(self) -> _Count:
        """Returns the position up to which the loader asks its sampler for indices in this epoch."""
        prefetched = self.loader.num_workers * (self.loader.prefetch_factor or 0)
        return (
            self._pass.samples_consumed
            + (self._epoch.loop.max_batches - self.first_batch + prefetched) * self._pass.batch_size
        )

    def finish_drawing(self) -> None:
        """Runs the sampler to the end of its pass, if the epoch would have done so.

        A ``RandomSampler`` that runs to its end draws once more, which the orders of later epochs depend on.

        """
        if orders._own_generator(self.sampler) is not None and self._last_requested() > (
            sized_len(self.sampler) or math.inf
        ):
            deque(self._drawing, maxlen=0)

    @override
    def place(self) -> _Place:
        if self._next is not None:
            return replace(self._next)
        if self._pass.order is None and self._has_begun and orders._shared_order(self.sampler) is not None:
            self._record(self.sampler)  # the ranks have drawn the order, and the loader has not asked for it yet
        length = self._sampler_length()
        is_listed = self.is_detached and not self._pass.is_own_order and self._pass.end != math.inf
        end = self._pass.end if is_listed else min(self._pass.end, math.inf if length is None else length)
        return _IndexedPlace(
            int(min(self._consumed, end)),
            end,
            length,
            *self._pass.batching,
            is_own_order=self._pass.is_own_order,
            is_drawn=self._pass.order is not None or self._consumed > 0 or not self._has_begun,
            dataset_length=sized_len(self.loader.dataset),
            cycle=self._pass.cycle,
            order=None if self._unsupported_reason(for_another_loader=False) else self._pass.order,
            holds_batches=self.has_custom_batches,
            obstacle=self._unsupported_reason(for_another_loader=True),
        )

    @property
    def has_custom_batches(self) -> bool:
        return not self._is_batched and self.loader.batch_sampler is not None

    @property
    def has_new_budget(self) -> bool:
        """Whether the resumed program has given its batch sampler other settings than the checkpoint's."""
        is_changed = id(self.sampler) in self._epoch.samplers.changed and not self._epoch.keeps_saved_size
        return is_changed and self.has_custom_batches

    @property
    def has_origin(self) -> bool:
        """Whether a few numbers say where the pass stands, as they do for a sampler of torch's."""
        order = (self._next or self._pass).order
        return order is not None and order.origin is not None and not self._unsupported_reason(False)

    @override
    def place_to_save(self, place: _IndexedPlace) -> _Place:
        place = replace(place, sampler=orders._sampler_kind(self.sampler))
        if place.order is None and place.samples_consumed and not self._unsupported_reason(for_another_loader=False):
            self._take_live_order()
            place.order = self._pass.order
        order = place.order
        if order is not None and order.origin is not None and self._can_be_replayed(order):
            with suppress(TypeError, ValueError):
                if order.first_indices is None:
                    self._note_checks(order)
                checks = {"first_indices": order.first_indices, "order_fingerprint": order.fingerprint}
                place = replace(place, origin=order.origin, **checks)
        if order is not None and place.origin is None and order.start <= place.samples_consumed:
            if place.end - place.samples_consumed <= _MAX_LISTED_INDICES:
                with suppress(_NotPlain):
                    _encode(order.take(place.samples_consumed - 1, place.samples_consumed))  # before more are drawn
                    place.indices = _encode(self._draw_rest(place))
            if place.indices is None and order.pass_start is not None:
                place.pass_start = order.pass_start
                place.last_indices = _last_indices(order, place.samples_consumed)
        place.checksum = place.compute_checksum()
        return place

    def _note_checks(self, order: Any) -> None:
        """Notes, once for each pass, by what a resumed run tells that the sampler has given the same order."""
        if orders._is_drawn_at_once(self.sampler):  # its weights or indices may be others by then
            order.fingerprint = _fingerprint(order.take(0, len(self.sampler)))
            first = order.take(0, _CHECKED_INDICES)
        else:
            first = islice(orders._replay(order.origin, self.sampler), _CHECKED_INDICES)
        order.first_indices = list(map(int, first))

    def _can_be_replayed(self, order: _Order) -> bool:
        if order.origin is None or not orders._fits(order.origin, self.sampler):
            return False
        if not (self._epoch.records_order and orders._is_drawn_at_once(self.sampler)):
            return True
        # only a run that has asked for it pays for a second pass, and for a list of indices if the weights have changed
        return _fingerprint(list(orders._replay(order.origin, self.sampler))) == _fingerprint(order.take(0, order.stop))

    def _draw_rest(self, place: _IndexedPlace) -> list[Any]:
        """Draws no further than the loader is going to, so that the sampler ends the epoch in the same state."""
        order = place.order
        reach = int(min(self._last_requested(), place.end + 1))
        before = _RNGState()
        order.take(reach, reach)
        if _fingerprint(before.states) != _fingerprint(_RNGState().states):
            rank_zero_warn(
                f"`{type(self.sampler).__name__}` draws from a global generator as it goes. Saving a checkpoint has it"
                " draw the rest of its epoch early, so the run is not exact: its random numbers depend on when it"
                " saves. Give the sampler a generator of its own."
            )
        if (
            0 < place.end - reach < place.batch_size
        ):  # what `drop_last` leaves out, which a smaller batch size would use
            with _leaving_untouched(self.sampler):
                order.take(reach, reach := int(place.end))
        if order.stop < reach:  # the pass was shorter than its length
            place.end = min(place.end, order.stop)
        return order.take(place.samples_consumed, int(min(reach, place.end)))

    @override
    def seek(self, place: _Place) -> Optional[str]:
        if not isinstance(place, _IndexedPlace):
            return "its place was not saved in a form that fits it"
        is_saved = place.obstacle is None and place.order is None
        if reason := place.obstacle or self._unsupported_reason(for_another_loader=not is_saved):
            return reason
        if not place.is_drawn:  # its first batch is going to draw the order
            self._next = replace(place, batch_size=self.batching[0], drop_last=self.batching[1], order=None)
            return None
        # a custom batch sampler's length follows its budget
        has_same_length = place.length == self._sampler_length() or self.has_custom_batches or place.holds_batches
        if not has_same_length or place.dataset_length not in (None, sized_len(self.loader.dataset)):
            return "its length has changed"
        order = self._saved_order(place) if is_saved else place.order
        if order is None or order.start > place.samples_consumed:
            return "its order could not be replayed"
        if not is_saved and (self.has_custom_batches or place.holds_batches):
            return self._regroup(place)
        if self.has_new_budget:
            return self._regroup(replace(place, order=order, holds_batches=True))
        size, drop_last = place.batching if is_saved and self._epoch.keeps_saved_size else self.batching
        self._next = replace(
            self._new_pass(place.cycle),
            **{name: getattr(place, name) for name in ("samples_consumed", "end", "length", "dataset_length")},
            batch_size=size,
            drop_last=drop_last,
            is_own_order=place.is_own_order and is_saved and place.length == self._sampler_length(),
            order=order,
        )
        return None

    def _regroup(self, place: _IndexedPlace) -> Optional[str]:
        """Makes the next pass yield the samples that the old loader had left, in the batches of this one."""
        if place.end == math.inf or self._sampler_length() is None:
            return "its batch sampler has no `len()`"
        rest = place.order.take(place.samples_consumed, int(place.end))
        unseen = list(chain.from_iterable(rest)) if place.holds_batches else rest
        rest = _batches_of_unseen(self.sampler, unseen) if self.has_custom_batches else unseen
        self._next = replace(self._new_pass(place.cycle + 1), end=len(rest), is_own_order=False, order=_Order(rest))
        return None

    def _saved_order(self, place: _IndexedPlace) -> Optional[_Order]:
        if (listed := _listed_indices(place)) is not None:
            return _Order(_warn_past_end(listed, place), place.samples_consumed)
        if place.origin is not None and orders._fits(place.origin, self.sampler):
            order = orders._replayed_order(place, self.sampler)
            if place.order_fingerprint is not None:
                return order if _fingerprint(order.take(0, len(self.sampler))) == place.order_fingerprint else None
            return order if order.take(0, len(place.first_indices or ())) == (place.first_indices or []) else None
        if place.pass_start is None:
            return None
        # an endless sampler cannot be listed, so this process runs it from the start of its pass
        present = _RNGState()
        self._epoch.samplers.load(self.sampler, place.pass_start.samplers)
        _RNGState().load_state_dict(place.pass_start.random)
        order = _Order(self.sampler)
        order.pass_start = place.pass_start
        next(order.read(max(place.samples_consumed - 1, 0)), None)
        present.restore()
        return order if _last_indices(order, place.samples_consumed) == place.last_indices else None

    def note_loaded_state(self, state: Any) -> Optional[int]:
        """Follows a torchdata loader that goes on by itself.

        Returns the batches left, if their size has changed.

        """
        progress = internals._sampler_progress(state)
        if progress is None or not self._is_batched:
            return None
        batches, samples, shuffle = progress
        size, drop_last = self.batching
        length = sized_len(self.sampler)
        self._loaded = replace(self._new_pass(), samples_consumed=samples)
        if shuffle is not None and orders._fits(origin := _Origin(True, shuffle), self.sampler):
            self._loaded.order = _Order(orders._replay(origin, self.sampler), origin=origin)
        if length is None or samples == min(batches * size, length):
            return None
        fraction = self._epoch.fraction
        self._loaded.end = length if fraction == 1 else int(len(self.loader) * fraction) * size
        return int(_batches_in(self._loaded.end - samples, size, drop_last))

    @override
    def batches_left(self) -> _Count:
        assert self._next is not None
        return _batches_in(self._next.end - self._next.samples_consumed, *self._next.batching)

    def take_over_generator(self, old: Optional[_Position]) -> None:
        """Copies the old sampler's generator state, so that a reload does not change later epochs' orders."""
        own = orders._own_generator(self.sampler)
        theirs = orders._own_generator(getattr(old, "sampler", None))
        if own is not None and theirs is not None:
            own.set_state(theirs.get_state())

    def limit_to(self, batches: _Count) -> None:
        """Notes that the epoch ends after ``batches``, so that a new batch size gets the same samples."""
        self._pass.end = min(
            self._pass.end, self._pass.samples_consumed + (batches - self.first_batch) * self._pass.batch_size
        )

    @override
    def end_epoch(self) -> None:
        self._lengths = {}
        self._next = None
        self._loaded = None

    def _unsupported_reason(self, for_another_loader: bool) -> Optional[str]:
        loader = self.loader
        if for_another_loader and loader.batch_sampler is None:
            return "it does no batching"
        if loader.num_workers and not getattr(loader, "in_order", True):
            return "it has `in_order=False`"
        if isinstance(loader, _Stateful) and loader.num_workers and getattr(loader, "snapshot_every_n_steps", 1) != 1:
            return "its `snapshot_every_n_steps` is not 1"
        if type(loader).__len__ is not DataLoader.__len__ and sized_len(loader) != sized_len(loader.batch_sampler):
            return "it yields another number of batches than its batch sampler"
        return None


def _listed_indices(place: _IndexedPlace) -> Optional[list[Any]]:
    if isinstance(place.indices, dict):
        return _decode(place.indices)
    return place.indices.tolist() if isinstance(place.indices, torch.Tensor) else place.indices


def _warn_past_end(listed: list[Any], place: _IndexedPlace) -> Iterator[Any]:
    yield from listed
    if place.samples_consumed + len(listed) < place.end:
        rank_zero_warn(
            "The resumed run is not exact: this epoch ends early, because the checkpoint lists only the samples that"
            " `limit_train_batches` allowed at the earlier batch size."
        )


def _last_indices(order: _Order, consumed: int) -> int:
    return _fingerprint(order.take(consumed - _CHECKED_INDICES, consumed))


def _batches_in(samples: _Count, size: int, drop_last: bool) -> _Count:
    if samples == math.inf:
        return samples
    return max(samples, 0) // size if drop_last else math.ceil(max(samples, 0) / size)
