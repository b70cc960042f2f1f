# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Makes a resumed run the same run."""

import os
from typing import Any

from typing_extensions import override

import lightning.pytorch as pl
from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.loops._data.record import _read_record
from lightning.pytorch.loops.exact import _ExactRun
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

_BATCH_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
)


class ExactResume(Callback):
    """With it, a run that is resumed from a checkpoint ends as the uninterrupted run does, bit for bit.

    Checkpoints then also hold, for each rank: the random state of Python, NumPy, torch and the accelerator, the place
    in every training dataloader, logged values and metrics, and the gradients of an open accumulation window. Pass it
    to both runs. It makes ``ModelCheckpoint`` save after the model's own hook for the end of a batch or validation run.

    Example::

        trainer = Trainer(callbacks=[ExactResume(), ModelCheckpoint(every_n_train_steps=500, save_last=True)])
        trainer.fit(model, ckpt_path="last")

    """

    @override
    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        if stage == "fit":
            trainer.fit_loop._position.exact = _ExactRun(trainer.fit_loop)
            # the Trainer skips a hook that is `None`. Calling these in vain would cost several percent of a small step
            vars(self).update({hook: None for hook in _BATCH_HOOKS if not is_overridden(hook, self, Callback)})

    @override
    def on_load_checkpoint(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        record = _read_record(checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})) or {"ranks": {}}
        run = next((own.get("run") for own in record["ranks"].values()), None)
        if run is not None and trainer.state.fn == "fit":
            # the Trainer seeds its distributed samplers from this
            os.environ["PL_GLOBAL_SEED"] = run["seed"] or "0"

    @override
    def on_train_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if any(getattr(part.loader, "num_workers", 0) for part in trainer.fit_loop._position.parts):
            rank_zero_warn(
                "`ExactResume` gives the same samples, but random numbers that are drawn inside dataloader workers, as"
                " for augmentation, will differ after a resume. To keep them, seed a generator in `__getitem__` from"
                " the epoch and the index, augment in `on_after_batch_transfer`, or use `num_workers=0`."
            )
