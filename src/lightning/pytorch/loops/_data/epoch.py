# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The position of the training loop in its epoch: one `_Position` for each dataloader, and the epoch's length."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Optional

from torch.utils.data import DataLoader

import lightning.pytorch as pl
from lightning.fabric.utilities.data import has_iterable_dataset
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops._data.counted import _CountedPosition
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.length import _end_early, _ran_dry, _set_length
from lightning.pytorch.loops._data.loader_state import _StateLog
from lightning.pytorch.loops._data.position import _Count, _Place, _Position
from lightning.pytorch.loops._data.stateful import _StatefulPosition
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.trainer.states import TrainerFn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


class _EpochPosition:
    """In a run without a reload or a resume, it is called when an epoch begins and ends, and never for a batch."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self.parts: list[_Position] = []
        self.states = _StateLog(loop)
        self.fetcher: Optional[_DataFetcher] = None  # set while an epoch runs
        self.full_length: Optional[_Count] = None  # set while this epoch has another
        self.is_deferring = False
        self.exact: Any = None  # set by `ExactResume`
        self.ahead = 0  # batches that are held outside the loaders, and count as consumed by them
        self.was_reloaded = False  # in this epoch, or is about to be
        self.reload_is_pending = False
        self.cycled: list[bool] = []  # the parts of `max_size_cycle` that are only being repeated

    def consumed(self) -> int:
        if isinstance(self.fetcher, _DataLoaderIterDataFetcher):  # a step takes any number of batches
            return self.fetcher.fetched
        return self._loop.epoch_loop.batch_progress.current.processed + self.ahead

    def unwrap(self, wrapper: Iterator[Any], iterator: Iterator[Any]) -> None:
        running = self._running("iterators")
        running[:] = [iterator if found is wrapper else found for found in running]

    def _running(self, name: str) -> list[Any]:
        return getattr(getattr(self._loop._combined_loader, "_iterator", None), name, [])

    def before_setup_iter(self) -> None:
        """Takes on the loaders that ``setup_data`` has built.

        A resume starts them later, once it has placed them.

        """
        loop, trainer = self._loop, self._loop.trainer
        loader = loop._combined_loader
        assert loader is not None
        self.parts = [self._position_in(part) for part in loader.flattened]
        loader._stand_ins, self.full_length = self.parts, None
        self.states, takes_every_state = _StateLog(loop), self.states.takes_every_state
        if any(isinstance(part.loader, _Stateful) for part in self.parts):
            loader._state_log = self.states
            has_stream = any(isinstance(part, _StatefulPosition) for part in self.parts)
            self.states.takes_every_state = takes_every_state or (has_stream and _saves_on_exception(trainer))
        is_loaded = (
            trainer.state.fn == TrainerFn.FITTING and "loops" in trainer._checkpoint_connector._loaded_checkpoint
        )
        self.is_deferring |= is_loaded or loop._resume is not None
        self.states.is_paused = self.is_deferring

    def after_setup_iter(self) -> None:
        if self.is_deferring and self._loop._data_fetcher is not None:
            self._loop._data_fetcher.reset()  # it has found the loaders empty
        self.is_deferring = self.states.is_paused = False

    def _position_in(self, loader: Any) -> _Position:
        if isinstance(loader, DataLoader) and not has_iterable_dataset(loader) and "batch_sampler" in vars(loader):
            return _IndexedPosition(loader, self)
        if not isinstance(loader, _Stateful):
            return _CountedPosition(loader, self)
        position = _StatefulPosition(loader, self)
        position.fraction = self.fraction
        return position

    @property
    def fraction(self) -> float:
        limit = self._loop.trainer.limit_train_batches
        return limit if isinstance(limit, float) else 1.0

    def places(self) -> list[_Place]:
        assert self._loop._combined_loader is not None
        cycled = self._running("_consumed") or [False] * len(self.parts)
        for part, batches in zip(self.parts, self._loop._combined_loader.limits or []):
            if self.fraction < 1 and isinstance(part, _IndexedPosition) and self.full_length is None:
                part.limit_to(batches)
        return [{**part.place(), "is_cycled": is_cycled} for part, is_cycled in zip(self.parts, cycled)]

    def go_on_from(self, places: list[_Place]) -> tuple[_Count, list[str]]:
        """Places the loaders.

        Returns the batches that the epoch has left, and why any loader starts again.

        """
        loader = self._loop._combined_loader
        assert loader is not None
        lefts, reasons = list(loader.limits or []), []
        if len(places) != len(self.parts):
            return self.combine(lefts), ["the number of dataloaders has changed"]
        self.cycled = [place.get("is_cycled", False) for place in places]
        for index, (part, place) in enumerate(zip(self.parts, places)):
            if reason := part.go_on_from(place):
                reasons.append(f"dataloader {index}: {reason}" if len(places) > 1 else reason)
            else:
                lefts[index] = part.batches_left()
            if self.cycled[index] and lefts[index] != math.inf:
                lefts[index] = 0
        return self.combine(lefts), reasons

    def combine(self, lefts: list[_Count]) -> _Count:
        loader, limit = self._loop._combined_loader, self._loop.trainer.limit_train_batches
        assert loader is not None
        batches = min(lefts) if loader._mode == "min_size" else max(lefts)
        return max(min(batches, limit - self.consumed()), 0) if isinstance(limit, int) else batches

    def set_length(self, batches: _Count) -> None:
        """Gives this epoch another length than its loaders have."""
        self.full_length = self.full_length or self._loop.max_batches
        _set_length(self._loop, batches)

    def start_afresh(self) -> None:
        """Goes back to whole passes."""
        self.was_reloaded, self.cycled = False, []
        self._loop.epoch_loop._window_start = 0
        for part in self.parts:
            part.end_epoch()
        if self.full_length is not None:
            _set_length(self._loop, self.full_length)
            self.full_length = None

    def begin(self, fetcher: _DataFetcher) -> None:
        """Called when ``fetcher`` has been started, and has been told how many batches the epoch has had."""
        self.fetcher, consumed = fetcher, self._loop.batch_idx + 1
        for part in self.parts:
            part.anchor = fetcher.fetched if isinstance(fetcher, _DataLoaderIterDataFetcher) else consumed + self.ahead
            if consumed and isinstance(part, _IndexedPosition) and part.has_restarted:
                part.limit_to(self._loop.max_batches)
        self.ahead = 0
        if len(flags := self._running("_consumed")) == len(self.cycled):
            flags[:] = [new or old for new, old in zip(flags, self.cycled)]
        if self.full_length is not None and self._loop.max_batches != math.inf:
            fetcher.length = int(self._loop.max_batches)
            fetcher.done = fetcher.fetched >= fetcher.length

    def end(self) -> None:
        """Also finishes an epoch whose length was an upper bound, as that of a stream with several workers is."""
        loop, fetcher = self._loop.epoch_loop, self.fetcher
        if fetcher is not None and self.full_length is not None and _ran_dry(loop, fetcher):
            _end_early(loop, fetcher, self._loop.max_batches)
        self.fetcher = None

    def teardown(self) -> None:
        loader, self.fetcher = self._loop._combined_loader, None
        if self.exact is not None:
            self.exact.teardown()
        if loader is not None and self._running("iterators") and not self._loop.trainer.interrupted:
            self.states.before_teardown(loader)
        self.states.takes_every_state = False


def _saves_on_exception(trainer: "pl.Trainer") -> bool:
    return any(
        isinstance(callback, pl.callbacks.OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)
        for callback in trainer.callbacks
    )
