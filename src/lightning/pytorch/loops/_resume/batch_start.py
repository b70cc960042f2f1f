# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps the state from the start of a batch or a validation run, for a checkpoint that is saved inside it.

One that an exception cuts short is run again, so that state is what gets saved.

"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, Callable, Optional

import lightning.pytorch as pl
from lightning.pytorch.loops._data.checkpoint import _current_positions, _LoaderPositions
from lightning.pytorch.loops._resume.model_state import _gradient_versions
from lightning.pytorch.utilities._state.data import _walk_data
from lightning.pytorch.utilities._state.model import _step_tracker
from lightning.pytorch.utilities._state.serialize import _is_plain_data
from lightning.pytorch.utilities._state.tracker import _State
from lightning.pytorch.utilities._state.walk import _list_names

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


@dataclass
class _BatchStart:
    positions: _LoaderPositions
    state: _State
    part_sizes: dict[str, Any]
    in_validation: bool
    gradient_versions: list[tuple[int, int]]
    has_reached_optimizer: bool = False
    lost: Collection[str] = ()  # what the batch has changed and could not be put back


def _part_sizes(trainer: "pl.Trainer") -> dict[str, Any]:
    return {} if trainer._micro_batches is None else trainer._micro_batches.policy_states()


class _RunningBatch:
    """Follows the running batch or validation run, and can take back what it has done."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self._trainer = loop.trainer
        self._tracked: Any = None  # the epoch and the loaders for which the tracker was made
        self.start: Optional[_BatchStart] = None

    def note_start(self) -> None:
        trainer = self._trainer
        position = self._loop._position
        if self._tracked != (tracked := (trainer.current_epoch, *map(id, position.parts))):
            self._tracked = tracked
            self._track()
        held = position.read_ahead()
        self.start = _BatchStart(
            _current_positions(self._loop, held if _is_plain_data(held) else [], self._loaders_generators),
            self._tracker.capture(verifies=trainer.validating),
            _part_sizes(trainer),
            trainer.validating,
            _gradient_versions(self._parameters if self._loop.epoch_loop._window.is_open else ()),
        )

    def _track(self) -> None:
        """The loaders are left out, since their position is saved by itself."""
        trainer = self._trainer
        loop = self._loop.epoch_loop
        loaders = {str(index): part.loader for index, part in enumerate(self._loop._position.parts)}
        logged = {"logged": loop._results, "latest": vars(trainer._logger_connector), "validation": vars(loop.val_loop)}
        self._tracker = _step_tracker(trainer, None, logged, {id(node.value) for node in _walk_data(loaders)})
        self._loaders_generators = [part.generators() for part in self._loop._position.parts]
        self._parameters = [p for each in trainer.optimizers for group in each.param_groups for p in group["params"]]

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        """Takes back for the length of the context what the running batch or validation run has done."""
        if self.start is None:
            yield
            return
        model = self._trainer.lightning_module
        hook = model._current_fx_name
        present = self._tracker.capture()
        self.start.lost = self.start.state.restore()
        model._current_fx_name = hook
        try:
            yield
        finally:
            present.restore()

    def note_optimizer_step(self, *_: Any) -> None:
        """Notes that the weights and the optimizer may change from here on."""
        if self.start is not None:
            self.start.has_reached_optimizer = True

    def note_end(self) -> None:
        if self.start is not None and not self.start.in_validation:
            self._tracker.learn(self.start.state)
        self.start = None

    def positions_at_start(self) -> Optional[_LoaderPositions]:
        return None if self.start is None else self.start.positions

    def why_inexact(self) -> Optional[str]:
        """Returns the reason, if the batch has done something that cannot be taken back."""
        assert self.start is not None
        if self.start.has_reached_optimizer:
            return "the batch that was cut short had already begun its optimizer step (an earlier checkpoint is exact)"
        is_accumulating = self._loop.epoch_loop._window.is_open
        if is_accumulating and self.start.gradient_versions != _gradient_versions(self._parameters):
            return "its gradients hold a part of the batch that was cut short (an earlier checkpoint is exact)"
        if self.start.lost:
            return f"the batch that was cut short may have changed {_list_names(self.start.lost)}"
        return None


def _from_batch_start(save_checkpoint: Callable) -> Callable:
    """Has a checkpoint that is saved inside a batch or a validation run hold the state from before it."""

    @wraps(save_checkpoint)
    def save(trainer: "pl.Trainer", *args: Any, **kwargs: Any) -> None:
        exact = trainer.fit_loop._position.exact
        with nullcontext() if exact is None else exact.batch.taken_back():
            save_checkpoint(trainer, *args, **kwargs)

    return save
