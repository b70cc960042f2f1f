# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tracks the training loop in its epoch: one `_Position` for each dataloader, and the epoch's length."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Optional

from torch.utils.data import DataLoader

from lightning.fabric.utilities.data import (
    _set_batch_sampler_epoch,
    _set_sampler_epoch,
    has_iterable_dataset,
    sized_len,
)
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.callbacks.on_exception_checkpoint import OnExceptionCheckpoint
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.iterable import _CountedPosition, _StatefulPosition
from lightning.pytorch.loops._data.position import _Position
from lightning.pytorch.loops._data.record import _Count, _Place
from lightning.pytorch.loops._schedules.early_end import _data_ran_out, _end_early
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities._compat.loaders import (
    _cached_iterator,
    _end_restored_pass,
    _is_outdated_torchdata,
    _stop_workers,
)
from lightning.pytorch.utilities._state.samplers import _SamplerStates
from lightning.pytorch.utilities._state.serialize import _is_plain_data
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.loops.fit_loop import _FitLoop

_KEPT_STATES = 2  # one batch is prefetched, and one is in `training_step`


class _EpochPosition:
    """Tracks where the epoch stands in each dataloader, and how long the epoch is.

    In a run without a reload or a resume, it is called only as an epoch begins and ends.

    """

    def __init__(self, loop: "_FitLoop") -> None:
        self.loop = loop
        self.positions: list[_Position] = []
        self.samplers = _SamplerStates()
        self.states = _StateLog(loop)
        self.fetcher: Optional[_DataFetcher] = None  # set while an epoch runs
        self.is_deferring = False  # the loaders are being set up, and are not to be started yet
        self.records_order = False  # of users' samplers, which only a run that may reload or resume pays for
        self.keeps_saved_size = False  # the resumed epoch has the checkpoint's batch size, and not its loaders'
        self.ahead = 0  # batches that are held outside the loaders, and count as consumed by them
        self.full_length: Optional[_Count] = None  # set while this epoch has another
        self.dataset_lengths: list[Optional[int]] = []  # as the loaders were built
        self.cycled: list[bool] = []  # the loaders of `max_size_cycle` that are only being repeated

    @property
    def indexed(self) -> list[_IndexedPosition]:
        return [position for position in self.positions if isinstance(position, _IndexedPosition)]

    @property
    def stateful(self) -> list[_Position]:
        return [position for position in self.positions if isinstance(position.loader, _Stateful)]

    @property
    def is_rebatched(self) -> bool:
        return any(position.is_rebatched for position in self.positions)

    @property
    def fraction(self) -> float:
        """How much of each loader an epoch uses."""
        limit = self.loop.trainer.limit_train_batches
        return limit if isinstance(limit, float) else 1.0

    @property
    def _loader(self) -> Any:
        return self.loop._combined_loader

    def consumed(self) -> int:
        """Returns the number of this epoch's batches that have reached ``training_step``."""
        if isinstance(self.fetcher, _DataLoaderIterDataFetcher):  # a step takes any number of batches
            return self.fetcher.fetched
        return self.loop.epoch_loop.batch_progress.current.processed + self.ahead

    def read_ahead(self) -> list[Any]:
        """Returns the batches that the loop has fetched and not trained on."""
        return [batch for batch, *_ in getattr(self.loop._data_fetcher, "batches", ())]

    def unwrap(self, wrapper: Iterator[Any], iterator: Iterator[Any]) -> None:
        """Makes the fetcher call ``iterator`` directly from now on."""
        running = self._running("iterators")
        running[:] = [iterator if found is wrapper else found for found in running]

    def _running(self, name: str) -> list[Any]:
        return getattr(getattr(self._loader, "_iterator", None), name, [])

    def note_inexact(self, reason: str) -> None:
        """Adds to the reasons that the resumed run's warning gives."""
        if self.loop._resume is not None:
            self.loop._resume.position.reasons.append(reason)

    def before_setup_iter(self) -> None:
        """Wraps the loaders that ``setup_data`` has built.

        A resume starts them later, once it has placed them.

        """
        loop = self.loop
        trainer = loop.trainer
        loader = self._loader
        self.positions = list(map(self._position_in, loader.flattened))
        loader._wrap = self.track
        self.full_length = None
        if self.records_order:
            self.samplers.track([position.sampler for position in self.indexed])
            self.dataset_lengths = [sized_len(getattr(position.loader, "dataset", None)) for position in self.positions]
        takes_every_state = self.states.takes_every_state
        self.states = _StateLog(loop)
        if self.stateful:
            loader._state_log = self.states
            has_iterable = any(isinstance(position, _StatefulPosition) for position in self.positions)
            self.states.takes_every_state = takes_every_state or (has_iterable and _saves_on_exception(trainer))
        is_loaded = (
            trainer.state.fn == TrainerFn.FITTING and "loops" in trainer._checkpoint_connector._loaded_checkpoint
        )
        self.is_deferring |= is_loaded or loop._resume is not None

    def after_setup_iter(self) -> None:
        if self.is_deferring and self.loop._data_fetcher is not None:
            self.loop._data_fetcher.reset()  # it has found the loaders empty
        self.is_deferring = False

    def track(self, loaders: list[Any]) -> list[_Position]:
        """Returns the position in each loader, which is a new one if a hook has put another loader in its place."""
        pairs = zip(self.positions, loaders)
        self.positions = [
            position if position.loader is loader else self._position_in(loader) for position, loader in pairs
        ]
        return self.positions

    def forget_loaders(self) -> None:
        self.positions = []
        self.states = _StateLog(self.loop)
        self.samplers = _SamplerStates()

    def _position_in(self, loader: Any) -> _Position:
        if _is_outdated_torchdata(loader):
            rank_zero_warn("Reloads and resumes need torchdata 0.11 or later to keep the order of samples. Upgrade it.")
        elif isinstance(loader, DataLoader) and not has_iterable_dataset(loader) and "batch_sampler" in vars(loader):
            return _IndexedPosition(loader, self)
        return (_StatefulPosition if isinstance(loader, _Stateful) else _CountedPosition)(loader, self)

    def places(self) -> list[_Place]:
        cycled = self._running("_consumed") or [False] * len(self.positions)
        for position, batches in zip(self.positions, self._loader.limits):
            if self.fraction < 1 and isinstance(position, _IndexedPosition) and self.full_length is None:
                position.limit_to(batches)
        return [replace(position.place(), is_cycled=is_cycled) for position, is_cycled in zip(self.positions, cycled)]

    def seek(self, places: list[_Place]) -> tuple[_Count, list[str]]:
        """Places the loaders.

        Returns the batches that the epoch has left, and why any loader starts again.

        """
        remaining = list(self._loader.limits)
        reasons = []
        if len(places) != len(self.positions):
            return self.combine(remaining), ["the number of dataloaders has changed"]
        self.cycled = [place.is_cycled for place in places]
        for index, (position, place) in enumerate(zip(self.positions, places)):
            if reason := position.seek(place):
                reasons.append(f"dataloader {index}: {reason}" if len(places) > 1 else reason)
            else:
                remaining[index] = position.batches_left()
            if self.cycled[index] and remaining[index] != math.inf:
                remaining[index] = 0
        return self.combine(remaining), reasons

    def combine(self, remaining: list[_Count]) -> _Count:
        """Returns the batches that the epoch has left, from those that each loader has."""
        limit = self.loop.trainer.limit_train_batches
        batches = min(remaining) if self._loader._mode == "min_size" else max(remaining)
        return max(min(batches, limit - self.consumed()), 0) if isinstance(limit, int) else batches

    def set_epoch(self, epoch: int) -> None:
        """Tells loaders that were built in mid-run their epoch, on which their length may depend."""
        for position in self.positions:
            _set_sampler_epoch(position.loader, epoch)
            _set_batch_sampler_epoch(position.loader, epoch)
        self.loop._read_epoch_length()

    def set_length(self, batches: _Count) -> None:
        """Gives this epoch another length than its loaders have."""
        self.full_length = self.full_length or self.loop.max_batches
        self.loop._set_epoch_length(batches)

    def reset_for_new_epoch(self) -> None:
        """Goes back to whole passes."""
        self.loop._reloader.has_reloaded = False
        self.cycled = []
        self.loop.epoch_loop._window.start = 0
        for position in self.positions:
            position.end_epoch()
        if self.full_length is not None:
            self.loop._set_epoch_length(self.full_length)
            self.full_length = None

    def begin(self, fetcher: _DataFetcher) -> None:
        """Starts the epoch, once ``fetcher`` is running and knows how many batches the epoch has had."""
        self.fetcher = fetcher
        consumed = self.loop.batch_idx + 1
        for position in self.positions:
            position.first_batch = (
                fetcher.fetched if isinstance(fetcher, _DataLoaderIterDataFetcher) else consumed + self.ahead
            )
            if consumed and isinstance(position, _IndexedPosition) and position.has_restarted:
                position.limit_to(self.loop.max_batches)
        self.ahead = 0
        if len(flags := self._running("_consumed")) == len(self.cycled):
            flags[:] = [new or old for new, old in zip(flags, self.cycled)]
        self._limit(fetcher)
        # a checkpoint could not hold the batch that is read ahead, so it needs the state from before that
        if self.stateful and self.loop.trainer.checkpoint_callbacks and not _is_plain_data(self.read_ahead()):
            self.states.takes_every_state = True

    def after_first_fetch(self, fetcher: _DataFetcher) -> None:
        """Allows for a batch sampler whose ``len()`` has changed as its pass began.

        Either length may be that of this pass, so the larger is taken for an upper bound.

        """
        loop = self.loop
        if self.full_length is not None:
            return
        before = fetcher.combined_loader.limits or []
        loop._read_epoch_length(has_begun=True)
        if fetcher.combined_loader.limits != before:
            self.set_length(max(self.combine(before), loop.max_batches))
            self._limit(fetcher)
            if (bar := loop.trainer.progress_bar_callback) is not None:
                bar._set_train_total(bar._train_total_after(0))

    def _limit(self, fetcher: _DataFetcher) -> None:
        if self.full_length is not None and self.loop.max_batches != math.inf:
            fetcher.length = int(self.loop.max_batches)
            fetcher.done = fetcher.fetched >= fetcher.length

    def end(self) -> None:
        """Ends the epoch, with its last step and validation if its length was only an upper bound."""
        loop = self.loop.epoch_loop
        fetcher = self.fetcher
        if fetcher is not None and self.full_length is not None and _data_ran_out(loop, fetcher):
            _end_early(loop, fetcher, self.loop.max_batches)
        if loop.batch_progress.is_last_batch and self.read_ahead():
            # a hook or another rank has ended the epoch. A checkpoint would begin the next one with this batch
            fetcher.batches.clear()  # type: ignore[union-attr]
            self.states.restart()
        self.fetcher = None

    def end_restored_passes(self) -> None:
        for position in self.stateful:
            _end_restored_pass(position.loader)

    def teardown(self) -> None:
        self.fetcher = None
        if self._running("iterators") and not self.loop.trainer.interrupted:
            self.states.before_teardown()
        self.states.takes_every_state = False


def _saves_on_exception(trainer: "pl.Trainer") -> bool:
    """Returns whether a checkpoint may be saved between the fetch of a batch and its end."""
    if trainer.world_size > 1 and getattr(trainer.strategy.cluster_environment, "auto_requeue", False):
        return True
    return any(
        isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)
        for callback in trainer.callbacks
    )


class _StateLog:
    """Keeps the loaders' states, by the number of batches that the epoch had fetched.

    A loader without ``len()`` is read one batch ahead, so its state would have to be taken before it is known to be
    needed. A state can cost more than a step, so that is done only where a checkpoint cannot hold the batch instead.

    """

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self._states: dict[int, list[Any]] = {}
        self._ended: dict[int, Any] = {}
        self.fetched = 0
        self.takes_every_state = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ended": {}}

    def restart(self) -> None:
        self._states.clear()
        self.fetched = self._loop.epoch_loop.batch_progress.current.ready

    def before_fetch(self, loader: CombinedLoader) -> None:
        self._states.pop(self.fetched - _KEPT_STATES, None)
        if self.takes_every_state and not self._loop._position.is_deferring:
            self._states[self.fetched] = deepcopy(loader._state_dicts())
        self.fetched += 1

    def is_known_at(self, batches: int) -> bool:
        fetcher = self._loop._data_fetcher
        return batches in self._states or not getattr(fetcher, "batches", None)

    def states_at(self, batches: int) -> list[Any]:
        """Returns the states from which the loaders continue after ``batches``, or else their current ones."""
        loaders = [position.loader for position in self._loop._position.stateful]
        return self._states.get(batches) or [self._ended.get(id(loader), loader).state_dict() for loader in loaders]

    def before_teardown(self) -> None:
        """Holds on to torchdata's iterators, which alone know the position, for a checkpoint saved after ``fit``."""
        kept = {id(position.loader): _cached_iterator(position.loader) for position in self._loop._position.stateful}
        self._ended = {key: iterator for key, iterator in kept.items() if hasattr(iterator, "state_dict")}
        _stop_workers(*self._ended.values())
