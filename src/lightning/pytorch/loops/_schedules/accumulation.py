# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tracks the accumulation window: the training batches whose gradients make up one optimizer step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Optional

if TYPE_CHECKING:
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop


@dataclass
class _WindowState:
    """Describes an accumulation window in a checkpoint."""

    start: int
    size: int  # `accumulate_grad_batches` when it was saved
    initial_size: int  # and when that `fit` began
    weight: float
    scale: float
    skipped: float = 0.0


class _AccumulationWindow:
    """Knows where windows begin, whether one is open, and what it weighs."""

    def __init__(self, loop: "_TrainingEpochLoop") -> None:
        self._loop = loop
        self.start = 0  # the batch of this epoch from which windows are counted
        self.weight = 0.0  # the sum of `micro_batch_weight` over the window's batches so far
        self.scale = 0.0  # what their losses were divided by, since that sum is known only at the window's end
        self.skipped = 0.0  # how many of its batches returned no loss, as a mean over the ranks
        self.weighed_batch: Optional[int] = None  # the latest that `weight` includes
        self._initial_size: Optional[int] = None

    @property
    def size(self) -> int:
        return self._loop.trainer.accumulate_grad_batches

    def held_after(self, batches: int) -> int:
        """Returns how many batches the window holds once the epoch has had ``batches``."""
        return (batches - self.start) % self.size

    @property
    def is_open(self) -> bool:
        """Whether the parameters may hold gradients that the next optimizer step needs."""
        if not self._loop.trainer.lightning_module.automatic_optimization:
            return True
        progress = self._loop.batch_progress.current
        is_epoch_over = progress.ready == progress.processed and self._loop._num_ready_batches_reached()
        return self.held_after(progress.processed) > 0 and not is_epoch_over

    def on_run_start(self) -> None:
        self._initial_size = self.size

    def clear(self) -> None:
        self.weight = 0.0
        self.scale = 0.0
        self.skipped = 0.0
        self.weighed_batch = None

    def resize(self, size: int, start: int) -> None:
        self._loop.trainer.accumulate_grad_batches = size
        self.start = start

    def state(self) -> _WindowState:
        return _WindowState(
            self.start, self.size, self._initial_size or self.size, self.weight, self.scale, self.skipped
        )

    def load(self, state: _WindowState, with_size: bool) -> None:
        self.resize(state.size if with_size else self.size, state.start)
        self.weight = state.weight
        self.scale = state.scale
        self.skipped = state.skipped

    def restore_size(self, state: _WindowState) -> None:
        """Brings back a size that the saved run had changed by itself, unless this run was given another."""
        if self.size == self._initial_size == state.initial_size:
            self.resize(state.size, self.start)

    def realign(self, state: _WindowState) -> bool:
        """Counts windows from the resumed batch on, if their size is not the saved one.

        Returns whether the gradients that are held make a whole number of batches at the new size.

        """
        if self.size == state.size:
            return True
        batches = self._loop.batch_progress.current.processed
        held, remainder = divmod((batches - state.start) % state.size * self.size, state.size)
        self.start = batches - (held or min(remainder, 1))
        return not remainder
