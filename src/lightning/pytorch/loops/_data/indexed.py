# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tracks the position in a ``DataLoader`` whose sampler gives indices: an order, and how much of it is consumed."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Optional

import torch
from torch.utils.data import BatchSampler, DataLoader
from typing_extensions import override

from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops._data import order as orders
from lightning.pytorch.loops._data.order import _MAX_LISTED_INDICES, _Order, _SamplerProxy
from lightning.pytorch.loops._data.position import _Position, _WatchedIterator
from lightning.pytorch.loops._data.record import _Count, _IndexedPlace, _PassStart, _Place
from lightning.pytorch.utilities._compat import loaders as internals
from lightning.pytorch.utilities._ranks.batch_samplers import _batches_of_unseen
from lightning.pytorch.utilities._state.data import _leaving_untouched
from lightning.pytorch.utilities._state.serialize import _encode, _NotPlain
from lightning.pytorch.utilities._state.snapshot import _swap_attribute

if TYPE_CHECKING:
    from lightning.pytorch.loops._data.epoch import _EpochPosition


class _IndexedPosition(_Position):
    """Tracks the order of a sampler, and how many of its samples were consumed.

    With a custom batch sampler or no batching, each item that the loader asks for counts as one sample.

    """

    def __init__(self, loader: DataLoader, epoch: "_EpochPosition") -> None:
        super().__init__(loader, epoch)
        batches = loader.batch_sampler
        self._is_batched = type(batches) is BatchSampler or internals._is_torchdata(batches, "BatchSampler")
        self._next: Optional[_IndexedPlace] = None  # where the next pass begins
        self._pass = self._new_pass()  # where this one began
        self._has_begun = False
        self._iterator: Optional[weakref.ref] = None  # the loader's
        self._drawing: Iterator[Any] = iter(())  # that of a sampler of torch's
        self._lengths: dict[bool, Optional[int]] = {}  # of a custom batch sampler, by whether its pass had begun
        self._is_counted = False  # the loop has read the length, as it does for each epoch after the first
        self.is_detached = False  # the loader does not read from its own sampler, so its own state falls short

    def __getstate__(self) -> dict[str, Any]:
        live = {"_next": None, "_iterator": None, "_drawing": iter(())}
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
        """Returns the loader's ``len()``, and undoes what asking does to a pass that is under way."""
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
        self._pass = self._next or self._new_pass(self._pass.cycle + 1 if is_repeated else 0)
        self.is_detached = self._pass.order is not None and not internals._holds_loaded_order(self.loader)
        self._next = None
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
        is_recorded = self._epoch.records_order or orders._is_torchs(sampler)
        if orders._is_unshuffled(sampler):
            start = orders._start_of_pass(sampler)
            self._pass.order = _Order(orders._replay(start, sampler), start=start)
        elif is_recorded and not internals._holds_loaded_order(self.loader):
            return self._start_loader(_SamplerProxy(sampler, lambda: self._record(sampler)))
        return self._start_loader(sampler)

    def _record(self, sampler: Any) -> Iterator[Any]:
        """Starts the sampler's pass, and notes the state in which it begins."""
        start = orders._start_of_pass(sampler) if orders._is_torchs(sampler) else None
        if orders._is_drawn_at_once(sampler):  # it cannot be replayed once its weights have been changed
            indices = list(sampler)
            self._pass.order = _Order(indices, start=start)
            return iter(indices)
        if start is not None:
            self._pass.order = _Order(orders._replay(start, sampler), start=start)
            self._drawing = iter(sampler)
            return self._drawing
        start = _PassStart(random=self._rng_states(), samplers=self._epoch.samplers.save(sampler))
        self._pass.order = _Order(sampler, start=start)
        self.is_detached = True
        return self._pass.order.read(0)

    def _read_rest(self, sampler: Any) -> Iterator[Any]:
        place = self._pass
        start = place.order.start
        if place.is_own_order and start is not None and start.own_generator:
            # the orders of later epochs depend on all that this pass draws from the sampler's generator
            place.order = _Order(orders._replay(start, sampler, orders._own_generator(sampler)), start=start)
            self._drawing = place.order.read(place.samples_consumed)
        rest = place.order.read(place.samples_consumed)
        if place.end in (place.length, math.inf):
            return rest
        return islice(rest, max(int(place.end) - place.samples_consumed, 0))

    def _start_loader(self, sampler: Any) -> Iterator[Any]:
        """Returns an iterator of the loader that takes its indices from ``sampler``."""
        loader = self.loader
        place = self._pass
        is_redirected = sampler is not self.sampler
        source: Any = loader.batch_sampler if self._is_batched else sampler
        generator = loader.generator
        if self.is_detached:
            source = type(source)(sampler, *place.batching) if self._is_batched else sampler
            # continuing draws nothing from the run's generators, so later epochs keep their order
            generator = torch.Generator().set_state((generator or torch.default_generator).get_state())
            generator.manual_seed((internals._draw_worker_seed(generator) + place.samples_consumed) % 2**63)
        exact = self._epoch.loop._exact
        seeded: Any = exact and exact.seed_samples(self, source, place, self._is_batched)
        if seeded is not None:
            generator = torch.Generator()  # or persistent workers, which draw no new seed, would get other orders

        def redirected() -> ExitStack:
            stack = ExitStack()
            if self._is_batched and source.sampler is not sampler:
                stack.enter_context(_swap_attribute(source, "sampler", sampler))
            if seeded is not None or source is not internals._index_source(loader):
                stack.enter_context(internals._indices_from(loader, source if seeded is None else seeded, generator))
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

    def prepare_for_reload(self) -> bool:
        """Takes over the indices that the running iterator has not drawn, if the order was not recorded.

        Returns whether the order is known from the next batch on. It is not while workers hold earlier indices.

        """
        place = self._pass
        iterator = self._iterator and self._iterator()
        if place.order is None and self._unsupported_reason(for_another_loader=True) is None:
            if (undrawn := internals._undrawn_indices(iterator, self._is_batched)) is None:
                return True
            ahead = internals._batches_in_flight(iterator) + len(self._epoch.read_ahead()) - self._epoch.ahead
            place.order = _Order(undrawn, first=self._consumed + ahead * place.batch_size)
            self._draw_rest()
            rest = place.order.read(place.order.first)
            internals._set_undrawn(iterator, BatchSampler(rest, *place.batching) if self._is_batched else rest)
            self.is_detached = True
        return place.order is None or place.order.first <= self._consumed

    def _draw_rest(self) -> None:
        """Lists the rest of a finite order, since the sampler that a reload brings cannot replay it."""
        order = self._pass.order
        if (length := self._sampler_length()) is not None and length <= _MAX_LISTED_INDICES:
            order.take(length, length + 1)
            order.start = None

    def finish_drawing(self) -> None:
        """Runs the sampler to the end of its pass before it is replaced, if the epoch would have done so.

        A ``RandomSampler`` that runs to its end draws once more, which the orders of later epochs depend on.

        """
        place = self._pass
        if place.order is not None and self.is_detached and not self.has_start:
            self._draw_rest()
        prefetched = self.loader.num_workers * (self.loader.prefetch_factor or 0)
        requested = (
            place.samples_consumed + (self._epoch.loop.max_batches - self.first_batch + prefetched) * place.batch_size
        )
        if orders._own_generator(self.sampler) is not None and requested > (sized_len(self.sampler) or math.inf):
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
    def has_start(self) -> bool:
        """Whether one generator's state says all about the pass, as it does for a sampler of torch's."""
        order = (self._next or self._pass).order
        start = order and order.start
        return start is not None and start.random is None and not self._unsupported_reason(for_another_loader=False)

    @override
    def place_to_save(self, place: _IndexedPlace) -> _Place:
        order = place.order
        place = replace(place, sampler=orders._sampler_kind(self.sampler))
        if order is None:
            return place
        place.start = order.start
        place.fingerprint = order.fingerprint(self.sampler)
        # only a run that has asked for it pays for the list, which outlasts a change of a sampler's weights
        is_listed = not self.has_start or (self._epoch.records_order and orders._is_drawn_at_once(self.sampler))
        if is_listed and place.end - order.first <= _MAX_LISTED_INDICES:
            with suppress(_NotPlain):
                place.indices = _encode(order.known_indices())
                place.first_listed = order.first
        return place

    @override
    def seek(self, place: _Place) -> Optional[str]:
        if not isinstance(place, _IndexedPlace):
            return "its place was not saved in a form that fits it"
        is_saved = place.obstacle is None and place.order is None
        if reason := place.obstacle or self._unsupported_reason(for_another_loader=not is_saved):
            return reason
        keeps_size = is_saved and self._epoch.keeps_saved_size
        size, drop_last = place.batching if keeps_size and place.is_drawn else self.batching
        self.is_rebatched = not keeps_size and place.batching != self.batching
        if not place.is_drawn:  # its first batch is going to draw the order
            self._next = replace(place, batch_size=size, drop_last=drop_last, order=None)
            return None
        # a custom batch sampler's length follows its budget
        has_same_length = place.length == self._sampler_length()
        is_regrouped = self.has_custom_batches or place.holds_batches
        if not (has_same_length or is_regrouped) or place.dataset_length not in (None, sized_len(self.loader.dataset)):
            return "its length has changed"
        has_new_budget = self.has_custom_batches and id(self.sampler) in self._epoch.samplers.changed and not keeps_size
        order = self._saved_order(place, may_replay=not has_new_budget) if is_saved else place.order
        if order is None and place.indices is not None and place.first_listed == 0:
            return self._skip_seen_samples(place, is_expected=has_new_budget)
        if order is None or order.first > place.samples_consumed:
            return "its order could not be replayed"
        if has_new_budget or (is_regrouped and not is_saved):
            return self._regroup(replace(place, order=order, holds_batches=place.holds_batches or has_new_budget))
        self._next = replace(
            self._new_pass(place.cycle),
            **{name: getattr(place, name) for name in ("samples_consumed", "end", "length", "dataset_length")},
            batch_size=size,
            drop_last=drop_last,
            is_own_order=place.is_own_order and is_saved and has_same_length,
            order=order,
        )
        return None

    def _saved_order(self, place: _IndexedPlace, may_replay: bool) -> Optional[_Order]:
        """Runs the sampler from the start of its pass, or else takes the listed indices if they are complete."""
        start = place.start
        if start is not None and orders._can_replay(start, self.sampler):
            order = orders._replayed_order(place, self.sampler)
            if order.matches(place.fingerprint):
                return order
        elif start is not None and start.random is not None and may_replay:
            present = self._rng_states()
            self._set_rng_states(start.random)
            try:
                with suppress(Exception):  # `on_train_epoch_start` may have to prepare the sampler first
                    if (order := _Order(self.sampler, start=start)).matches(place.fingerprint):
                        return order
            finally:
                self._set_rng_states(present if place.is_own_order else {**present, "own": {}})
        listed = orders._listed_order(place)
        # without a start, the order was listed to its end, which a batch sampler may reach before its `len()`
        return listed if place.indices is not None and (start is None or listed.stop >= place.end) else None

    def _skip_seen_samples(self, place: _IndexedPlace, is_expected: bool) -> Optional[str]:
        """Makes the next pass a new one, without the samples that the epoch has seen."""
        seen = orders._listed_order(place).take(0, place.samples_consumed)
        try:
            rest = orders._without(self.sampler, seen, self.has_custom_batches)
        except Exception as error:
            return f"its sampler raised {error!r}"
        if not is_expected:
            self._epoch.note_inexact(
                "the sampler gave another order when it ran again, so this epoch continues with the unseen samples of a"
                " new pass (to keep the order, give the sampler a seeded generator of its own, and change it only"
                " between epochs)"
            )
        self._continue_with(rest if self.has_custom_batches else rest[: int(place.end) - len(seen)], place)
        return None

    def _regroup(self, place: _IndexedPlace) -> Optional[str]:
        """Makes the next pass yield the samples that the old loader had left, in the batches of this one."""
        if place.end == math.inf or self._sampler_length() is None:
            return "its batch sampler has no `len()`"
        rest = place.order.take(place.samples_consumed, int(place.end))
        unseen = list(chain.from_iterable(rest)) if place.holds_batches else rest
        self._continue_with(_batches_of_unseen(self.sampler, unseen) if self.has_custom_batches else unseen, place)
        return None

    def _continue_with(self, rest: list[Any], place: _IndexedPlace) -> None:
        self._next = replace(self._new_pass(place.cycle + 1), end=len(rest), is_own_order=False, order=_Order(rest))
        self.is_rebatched = True

    def place_in(self, state: Any) -> Optional[_IndexedPlace]:
        """Follows a torchdata loader that is going to resume by itself, and returns the place that ``state`` means."""
        progress = internals._sampler_progress(state)
        if progress is None or not self._is_batched or (length := sized_len(self.sampler)) is None:
            return None
        batches, samples, shuffle = progress
        self._next = place = replace(self._new_pass(), samples_consumed=samples)
        self.is_rebatched = samples != min(batches * place.batch_size, length)
        if self.is_rebatched:
            fraction = self._epoch.fraction
            place.end = length if fraction == 1 else int(len(self.loader) * fraction) * place.batch_size
        if shuffle is not None:
            place.start = _PassStart(True, shuffle)
            if orders._can_replay(place.start, self.sampler):
                place.order = _Order(orders._replay(place.start, self.sampler), start=place.start)
        return place

    @override
    def batches_left(self) -> _Count:
        place = self._next
        assert place is not None
        batches = max(place.end - place.samples_consumed, 0) / place.batch_size
        if batches == math.inf:
            return batches
        return math.floor(batches) if place.drop_last else math.ceil(batches)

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
