# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Makes a resumed run the same run."""

from typing import Any

from typing_extensions import override

import lightning.pytorch as pl
from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.loops._resume.exact import _ExactRun
from lightning.pytorch.utilities._arguments import _flag
from lightning.pytorch.utilities.model_helpers import is_overridden

_BATCH_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


class ExactResume(Callback):
    """Makes a run that is resumed from a checkpoint end as the uninterrupted run does, bit for bit.

    Checkpoints then also hold, for each rank: the random state of Python, NumPy, torch and the accelerator, the place
    in every training dataloader, logged values and metrics, and the gradients of an open accumulation window. Pass it
    to both runs. Where a resumed run is known to differ, one warning says why.

    Args:
        seed_samples: Seeds Python's, NumPy's and torch's CPU generators for each training sample of a map-style
            dataset, from the run's seed, the epoch and the sample's place in the order. Random augmentation is then
            exact in dataloader workers too. A shuffled dataloader gets another order than it would without.

    Raises:
        ValueError:
            If ``seed_samples`` is not a bool.

    Example::

        checkpoints = ModelCheckpoint("checkpoints", every_n_train_steps=500, save_last=True)
        trainer = Trainer(callbacks=[ExactResume(), checkpoints])
        trainer.fit(model, ckpt_path="last")

    """

    seed_samples = False  # for a subclass whose constructor does not call this one

    def __init__(self, seed_samples: bool = False) -> None:
        self.seed_samples = _flag("seed_samples", seed_samples)

    @override
    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        if stage == "fit":
            trainer.fit_loop._exact = _ExactRun(trainer.fit_loop, self.seed_samples)
            trainer.fit_loop._position.records_order = True
            # the Trainer skips a hook that is `None`. Calling these in vain would cost several percent of a small step
            for hook in _BATCH_HOOKS:
                if not is_overridden(hook, self, Callback):
                    setattr(self, hook, None)

    @override
    def on_load_checkpoint(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and (run := trainer.fit_loop._exact) is not None:
            run.on_load_checkpoint(checkpoint)

    @override
    def on_fit_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if (run := trainer.fit_loop._exact) is not None:
            run.on_fit_start()
