# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tracks the position in a dataloader that has no indices, by its ``state_dict()`` or by reading forward."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, Optional

from typing_extensions import override

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loops._data.position import _Position, _WatchedIterator
from lightning.pytorch.loops._data.record import _Count, _CountedPlace, _Place, _StatefulPlace, _UnknownPlace
from lightning.pytorch.utilities._compat.loaders import _counts_batches_only
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.serialize import _deep_fingerprint, _fingerprint

if TYPE_CHECKING:
    from lightning.pytorch.loops._data.epoch import _EpochPosition

_NO_STATE = "it is an iterable dataset without `state_dict()`"
_FINGERPRINT_ITEMS = 256  # of each tensor in an iterable dataset's batch


class _StatefulPosition(_Position):
    """Tracks the position in an iterable dataset that has a ``state_dict()``."""

    def __init__(self, loader: Any, epoch: "_EpochPosition") -> None:
        super().__init__(loader, epoch)
        self.size = _batch_size(loader)  # a loader that was passed to `fit` is given its new one before the reload
        self._share = 0.0  # of the iterable dataset that had been consumed when this pass began
        self._earlier_share_per_batch = 0.0

    @property
    def share_per_batch(self) -> float:
        """How much of the iterable dataset one batch is, or 0 if the iterable dataset has no length."""
        batches = sized_len(self.loader)
        if not batches:
            return 0.0
        size = _batch_size(self.loader)
        samples = sized_len(getattr(self.loader, "dataset", None))
        return size / samples if size and samples and abs(samples / size - batches) < 1 else 1 / batches

    @override
    def place(self) -> _Place:
        per_batch = self.share_per_batch * (self.size or 1) / (_batch_size(self.loader) or 1)
        return _StatefulPlace(self._share + self._batches_in_pass * per_batch, per_batch, self.size)

    @override
    def seek(self, place: _Place) -> Optional[str]:
        if not isinstance(place, _StatefulPlace):
            return "the old one had no `state_dict()`"
        if place.state is not None:
            if place.size != _batch_size(self.loader) and _counts_batches_only(place.state):
                return "its dataset has no `state_dict()`"
            try:
                self.loader.load_state_dict(place.state)
            except Exception as error:
                return f"it refused the state of the old one with {error!r}"
        self._share = place.share + place.later_batches * self.share_per_batch
        self._earlier_share_per_batch = place.share_per_batch or self.share_per_batch
        self.first_batch = self._epoch.consumed()
        self.is_rebatched = place.size not in (None, self.size)
        return None

    @override
    def batches_left(self) -> _Count:
        """Returns the length of the rest of the pass, which with several workers is an upper bound."""
        if not (per_batch := self.share_per_batch):
            return math.inf
        share = self._epoch.fraction - self._share
        # each worker ends on a short batch, which was or will be counted as a full one
        share += max(getattr(self.loader, "num_workers", 0) - 1, 0) * (self._earlier_share_per_batch + per_batch)
        batches = round(max(share, 0) / per_batch, 6)
        return math.floor(batches) if getattr(self.loader, "drop_last", False) else math.ceil(batches)

    @override
    def end_epoch(self) -> None:
        self._share = 0.0


def _batch_size(loader: Any) -> Optional[int]:
    size = getattr(loader, "batch_size", None)
    return size if isinstance(size, int) else None


class _CountedPosition(_Position):
    """Tracks the position in an iterable dataset that has neither indices nor a state.

    Only ``ExactResume`` can resume it, by reading it again from the random state that began the pass. The last consumed
    batch tells whether that has led to the same place.

    """

    def __init__(self, loader: Any, epoch: "_EpochPosition") -> None:
        super().__init__(loader, epoch)
        self._next: Optional[_CountedPlace] = None
        self._origin: list[dict[str, Any]] = []
        self._skipped = 0
        self._fetched = 0
        self._latest: deque[tuple[int, _RNGState, int, int]] = deque(maxlen=3)  # the loop reads ahead by up to two

    @override
    def _begin_pass(self) -> Iterator[Any]:
        place = self._next
        self._next = None
        self._skipped = 0
        self._fetched = 0
        self._latest.clear()
        if place is not None:
            return _WatchedIterator(self._read_forward(place), self._fetch)
        if self._epoch.loop._exact is None:
            return iter(self.loader)
        self._origin = [self._rng_states()]
        return _WatchedIterator(iter(self.loader), self._fetch)

    def _fetch(self, watched: _WatchedIterator) -> Any:
        if len(self._origin) == 1:
            self._origin.append(self._rng_states())
        before = _RNGState()
        batch = next(watched.iterator)
        self._fetched += 1
        fingerprints = _fingerprint(batch, _FINGERPRINT_ITEMS), _deep_fingerprint(batch, _FINGERPRINT_ITEMS)
        self._latest.append((self._fetched, before, *fingerprints))
        return batch

    def _read_forward(self, place: _CountedPlace) -> Iterator[Any]:
        present = _RNGState()
        self._origin = list(place.origin)
        self._set_rng_states(place.origin[0])
        iterator = iter(self.loader)
        self._set_rng_states(place.origin[-1])
        if place.batches:
            self._skipped = place.batches
            self._fetched = place.batches - 1
            skipped = islice(iterator, self._fetched)
            is_hidden = not getattr(self._epoch.loop.trainer.progress_bar_callback, "is_enabled", False)
            deque(Tqdm(skipped, "Reading up to the checkpoint", self._fetched, leave=False, disable=is_hidden), 0)
            if place.last_random is not None:  # steps drew numbers in between, and random augmentation follows those
                _RNGState().load_state_dict(place.last_random)
            next(_WatchedIterator(iterator, self._fetch), None)
            found = self._latest[-1][2:] if self._latest else (0, 0)
            if place.last_batch not in (None, found[0]) or place.last_objects not in (None, found[1]):
                self._epoch.note_inexact(
                    "reading the iterable dataset again led to another batch than the checkpoint's, so samples may be"
                    " repeated or left out (seed it from the epoch, or give it `state_dict()`)"
                )
        present.restore()
        return iterator

    @override
    def place(self) -> _Place:
        if self._next is not None or not self._origin:
            return self._next or _UnknownPlace()
        return _CountedPlace(self._skipped + self._batches_in_pass, list(self._origin), _batch_size(self.loader))

    @override
    def place_to_save(self, place: Any) -> _Place:
        for batches, rng_state, *fingerprints in self._latest:
            if isinstance(place, _CountedPlace) and batches == place.batches:
                place.last_random = rng_state.state_dict()
                place.last_batch, place.last_objects = fingerprints
        return place

    @override
    def seek(self, place: _Place) -> Optional[str]:
        if not isinstance(place, _CountedPlace):
            return _NO_STATE
        if place.size != _batch_size(self.loader):
            return "it is an iterable dataset that was read with another batch size"
        self._next = place
        return None

    @override
    def batches_left(self) -> _Count:
        assert self._next is not None
        return (sized_len(self.loader) or math.inf) - self._next.batches

    @override
    def end_epoch(self) -> None:
        self._next = None
