# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps a learning rate schedule in line with a run whose number of steps has changed."""

import math
from typing import TYPE_CHECKING, Optional, Union

from torch.optim.lr_scheduler import OneCycleLR

from lightning.fabric.utilities.data import _length_may_change
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.utilities._compat.torch import _nested_schedulers
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


class _StepPlan:
    """Remembers the ``estimated_stepping_batches`` that a schedule was built from, and compares the run with it."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self.steps: Optional[Union[int, float]] = None
        self._can_plan_again = False

    def note(self, steps: Union[int, float]) -> None:
        """Remembers ``estimated_stepping_batches`` if it is being read to set up the run."""
        if (hook := self._loop.trainer.lightning_module._current_fx_name) in ("setup", "configure_optimizers"):
            self.steps = steps
            self._can_plan_again = hook == "configure_optimizers"

    def _is_passed(self, is_at_end: bool) -> bool:
        """Returns whether epochs that were longer than the first take the run past a schedule that ``is_at_end``."""
        loop = self._loop
        trainer = loop.trainer
        if not is_at_end or not any(_length_may_change(each.loader) for each in loop._position.positions):
            return False
        is_last_batch = loop.epoch_loop._num_ready_batches_reached() and trainer.current_epoch + 1 == trainer.max_epochs
        if is_last_batch or 0 <= trainer.max_steps <= loop.epoch_loop._batches_that_stepped + 1:
            return False
        loop.epoch_loop._warning_cache.warn(
            "The epochs differ in length, and the run has passed the steps that its learning rate schedule was planned"
            " for. It keeps its last learning rate. For a run of a known length, pass `Trainer(max_steps=...,"
            " max_epochs=-1)`."
        )
        return True

    @property
    def is_spent(self) -> bool:
        """Whether the Trainer stops stepping schedulers that were planned from ``estimated_stepping_batches``."""
        trainer = self._loop.trainer
        # with reloads, epochs may differ on stock too, and the program has planned for that
        if self.steps is None or trainer.reload_dataloaders_every_n_epochs:
            return False
        is_at_end = self._loop.epoch_loop._batches_that_stepped + 1 >= self.steps
        return self._is_passed(is_at_end and trainer.lightning_module.automatic_optimization)

    def hold_one_cycle(self) -> None:
        """Has a ``OneCycleLR`` at its end repeat its last step, whoever steps it.

        It would raise otherwise.

        """
        trainer = self._loop.trainer
        is_manual = not trainer.lightning_module.automatic_optimization
        for config in trainer.lr_scheduler_configs:
            for own in _nested_schedulers(config.scheduler) if is_manual or config.interval == "step" else ():
                if isinstance(own, OneCycleLR) and self._is_passed(own.last_epoch + 1 >= own.total_steps):
                    own.last_epoch = own.total_steps - 2

    def _plan_again(self) -> None:
        """Calls ``configure_optimizers`` once more, unless a callback has added to the optimizers since."""
        trainer = self._loop.trainer
        strategy = trainer.strategy
        groups = [len(optimizer.param_groups) for optimizer in trainer.optimizers]
        old = strategy.optimizers, strategy.lr_scheduler_configs, self.steps
        before = _RNGState()
        strategy.setup_optimizers(trainer)
        before.restore()
        if groups == [len(optimizer.param_groups) for optimizer in trainer.optimizers]:
            strategy.setup_precision_plugin()
            _optimizers_to_device(strategy.optimizers, strategy.root_device)
        else:
            strategy.optimizers, strategy.lr_scheduler_configs, self.steps = old

    def check(self, batches_left: Union[int, float], batches_per_epoch: Union[int, float]) -> None:
        """Plans the schedule again, or else warns, if a new batch size has changed the run's number of steps."""
        trainer = self._loop.trainer
        if self.steps is None or not trainer.lr_scheduler_configs or math.inf in (batches_left, batches_per_epoch):
            return
        later_epochs = range(trainer.current_epoch + 1, max(trainer.max_epochs or 1, trainer.current_epoch + 1))
        steps = trainer._steps_in_epochs(batches_left, range(trainer.current_epoch, later_epochs.start))
        steps += trainer._steps_in_epochs(batches_per_epoch, later_epochs)
        steps += self._loop.epoch_loop._batches_that_stepped
        if trainer.max_steps != -1:
            steps = min(steps, trainer.max_steps)
        is_at_start = self._loop.epoch_loop.batch_progress.total.ready == 0 and self._loop._resume is None
        can_plan_again = is_at_start and self._can_plan_again and not trainer.strategy.handles_gradient_accumulation
        if steps != self.steps and can_plan_again:
            self._plan_again()
        if steps != self.steps:
            rank_zero_warn(
                f"A learning rate scheduler was planned for `trainer.estimated_stepping_batches` = {self.steps} steps,"
                f" but with the new batch size the run takes {steps}. Set the batch size before `fit`, for example with"
                " `Tuner.scale_batch_size`, or fix the length of the run with `Trainer(max_steps=..., max_epochs=-1)`."
            )
            self.steps = None
