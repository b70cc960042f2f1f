# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps a learning rate schedule that was planned from the number of steps in line with a new batch size."""

import math
from typing import TYPE_CHECKING, Optional, Union

from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.utilities._snapshot.snapshot import _Snapshot
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


class _StepPlan:
    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self.steps: Optional[Union[int, float]] = None
        self._can_plan_again = False

    def note(self, steps: Union[int, float]) -> None:
        """Remembers ``estimated_stepping_batches`` if it is being read to set up the run."""
        if (hook := self._loop.trainer.lightning_module._current_fx_name) in ("setup", "configure_optimizers"):
            self.steps, self._can_plan_again = steps, hook == "configure_optimizers"

    def _plan_again(self) -> None:
        """Calls ``configure_optimizers`` once more, unless a callback has added to the optimizers since."""
        trainer, strategy = self._loop.trainer, self._loop.trainer.strategy
        before, groups = _Snapshot(), [len(optimizer.param_groups) for optimizer in trainer.optimizers]
        old = strategy.optimizers, strategy.lr_scheduler_configs, self.steps
        before.keep_random_state()
        strategy.setup_optimizers(trainer)
        before.restore()
        if groups == [len(optimizer.param_groups) for optimizer in trainer.optimizers]:
            strategy.setup_precision_plugin()
            _optimizers_to_device(strategy.optimizers, strategy.root_device)
        else:
            strategy.optimizers, strategy.lr_scheduler_configs, self.steps = old

    def check(self, batches_left: Union[int, float], batches_per_epoch: Union[int, float]) -> None:
        trainer = self._loop.trainer
        if self.steps is None or not trainer.lr_scheduler_configs or math.inf in (batches_left, batches_per_epoch):
            return
        window, later_epochs = trainer.accumulate_grad_batches, (trainer.max_epochs or 1) - trainer.current_epoch - 1
        steps = math.ceil(batches_left / window) + later_epochs * math.ceil(batches_per_epoch / window)
        steps += self._loop.epoch_loop._batches_that_stepped
        if trainer.max_steps != -1:
            steps = min(steps, trainer.max_steps)
        is_at_start = self._loop.epoch_loop.batch_progress.total.ready == 0 and self._loop._resume is None
        if (
            steps != self.steps
            and is_at_start
            and self._can_plan_again
            and not trainer.strategy.handles_gradient_accumulation
        ):
            self._plan_again()
        if steps != self.steps:
            rank_zero_warn(
                f"A learning rate scheduler was planned for `trainer.estimated_stepping_batches` = {self.steps} steps,"
                f" but with the new batch size the run takes {steps}. Set the batch size before `fit`, for example with"
                " `Tuner.scale_batch_size`, or fix the length of the run with `Trainer(max_steps=..., max_epochs=-1)`."
            )
            self.steps = None
