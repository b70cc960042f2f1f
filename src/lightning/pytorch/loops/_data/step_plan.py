# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Warns when a new batch size outdates the step count from which a learning rate scheduler was planned."""

import math
from typing import TYPE_CHECKING, Optional, Union

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


class _StepPlan:
    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self.steps: Optional[Union[int, float]] = None

    def note(self, steps: Union[int, float]) -> None:
        """Remembers ``estimated_stepping_batches`` if it is being read to set up the run."""
        if self._loop.trainer.lightning_module._current_fx_name in ("setup", "configure_optimizers"):
            self.steps = steps

    def check(self, batches_left: Union[int, float], batches_per_epoch: Union[int, float]) -> None:
        trainer = self._loop.trainer
        if self.steps is None or not trainer.lr_scheduler_configs or math.inf in (batches_left, batches_per_epoch):
            return
        window, later_epochs = trainer.accumulate_grad_batches, (trainer.max_epochs or 1) - trainer.current_epoch - 1
        steps = math.ceil(batches_left / window) + later_epochs * math.ceil(batches_per_epoch / window)
        steps += self._loop.epoch_loop._batches_that_stepped
        if trainer.max_steps != -1:
            steps = min(steps, trainer.max_steps)
        if steps != self.steps:
            rank_zero_warn(
                f"A learning rate scheduler was planned for `trainer.estimated_stepping_batches` = {self.steps} steps,"
                f" but with the new batch size the run takes {steps}. Set the batch size before `fit`, for example with"
                " `Tuner.scale_batch_size`, or fix the length of the run with `Trainer(max_steps=..., max_epochs=-1)`."
            )
            self.steps = None
