# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves and loads stateful dataloaders at the batch that training has reached, not the one that was fetched."""

import math
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Optional, Union

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops.validation_schedule import _is_due_after
from lightning.pytorch.utilities._loader_internals import (
    _kept_iterator,
    _pass_has_ended,
    _stop_workers,
    _take_up_loaded_state,
)
from lightning.pytorch.utilities.combined_loader import CombinedLoader

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_END = object()
_KEPT_STATES = 2  # one batch is prefetched, and one is in `training_step`


def _stateful_parts(loader: CombinedLoader) -> list[Any]:
    return [part for part in loader.flattened if isinstance(part, _Stateful)]


class _StateLog:
    """The loaders' states, by the number of batches that the epoch had fetched.

    A loader without ``len()`` is read one batch ahead, so its state has to be taken before it is known to be needed. It
    is taken only where that can be foreseen, since a state can cost more than a step.

    """

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self._states: dict[int, list[Any]] = {}
        self._ended: dict[int, Any] = {}
        self.fetched = 0
        self.takes_every_state = self.is_paused = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ended": {}}

    def restart(self) -> None:
        self._states.clear()
        self.fetched = self._loop.epoch_loop.batch_progress.current.ready

    def before_fetch(self, loader: CombinedLoader, is_prefetching: bool) -> None:
        self._states.pop(self.fetched - _KEPT_STATES, None)
        if not self.is_paused and (self.takes_every_state or (is_prefetching and self._will_be_needed())):
            self._states[self.fetched] = deepcopy(loader._state_dicts())
        self.fetched += 1

    def _will_be_needed(self) -> bool:
        """Whether a callback is going to ask for the position after the batch that is being handed out."""
        trainer, loop = self._loop.trainer, self._loop.epoch_loop
        window, ready = trainer.accumulate_grad_batches, loop.batch_progress.current.ready
        if self.fetched == ready or (self.fetched - loop._window_start) % window:
            return False
        step = loop.global_step + math.ceil((self.fetched - ready) / window)
        for callback in trainer.callbacks:
            if step in getattr(callback, "_steps_that_reload", ()):
                return True
            if isinstance(callback, pl.callbacks.Checkpoint):
                every = getattr(callback, "_every_n_train_steps", 0)
                if step == loop.max_steps or (step % every == 0 if every else _is_due_after(loop, self.fetched, step)):
                    return True
        return False

    def is_known_at(self, batches: int) -> bool:
        fetcher = self._loop._data_fetcher
        return batches in self._states or not getattr(fetcher, "batches", None)

    def states_at(self, batches: int) -> list[Any]:
        """The states from which the loaders go on after ``batches``, or else their present ones."""
        assert self._loop._combined_loader is not None
        parts = _stateful_parts(self._loop._combined_loader)
        return self._states.get(batches) or [self._ended.get(id(part), part).state_dict() for part in parts]

    def before_teardown(self, loader: CombinedLoader) -> None:
        """Holds on to torchdata's iterators, which alone know the position, for a checkpoint saved after ``fit``."""
        kept = {id(part): _kept_iterator(part) for part in _stateful_parts(loader)}
        self._ended = {key: iterator for key, iterator in kept.items() if hasattr(iterator, "state_dict")}
        _stop_workers(*self._ended.values())


def _end_restored_passes(loader: Optional[CombinedLoader]) -> None:
    """Litdata replays a loaded state until a pass runs into ``StopIteration``, and an epoch stops short of that."""
    for part in _stateful_parts(loader) if loader is not None else ():
        if getattr(part, "restore", None) is True:
            part.restore = False


def _load_between_passes(part: Any, state: Any, batches_run: Optional[Union[int, float]]) -> None:
    """Loads a state so that the next ``iter()`` begins the next epoch, and not the empty rest of the last one.

    Args:
        part: A stateful loader.
        state: Its saved state.
        batches_run: The length of the epoch that has ended, or ``None`` if the state was taken as a pass began.

    """
    part.load_state_dict(deepcopy(state))
    if not hasattr(part, "__iter__") or next(iter(part), _END) is _END:
        return
    part.load_state_dict(state)  # gives back the batch just taken
    ended = _pass_has_ended(state)
    if ended is None:  # for loaders other than torchdata's, the length tells
        ended = batches_run == (sized_len(part) or float("inf"))
    if batches_run is not None and not ended:
        _take_up_loaded_state(part)  # the epoch stopped inside this pass, which the next `iter()` has to replace
