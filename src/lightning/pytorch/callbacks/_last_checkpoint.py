# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps ``last.ckpt`` at the present step beside ``ExactResume``, also when a monitored metric has not improved."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.callbacks import ModelCheckpoint

_RESTORED_ATTRIBUTES = ("save_last", "_last_global_step_saved", "_last_checkpoint_saved", "_is_catching_up")


def _last_is_behind(saver: "ModelCheckpoint", trainer: "pl.Trainer") -> bool:
    is_ranked = bool(saver.save_last) and saver.monitor is not None
    is_exact = trainer.fit_loop._position.exact is not None
    return is_ranked and is_exact and not saver._should_skip_saving_checkpoint(trainer)


def _catch_up_last(saver: "ModelCheckpoint", trainer: "pl.Trainer", candidates: dict[str, Any]) -> None:
    """Saves ``last.ckpt`` alone.

    The step does not count as saved, so that a better value which is still to come at this step is kept.

    """
    if not _last_is_behind(saver, trainer):
        return
    moment = (trainer.global_step, trainer.lightning_module._current_fx_name)
    if saver._caught_up_at == moment:
        return
    if trainer.is_global_zero and os.path.islink(saver.last_model_path):
        os.remove(saver.last_model_path)  # or the best checkpoint would be overwritten through it
    before = {name: getattr(saver, name) for name in _RESTORED_ATTRIBUTES}
    saver._caught_up_at = moment
    saver._is_catching_up = True
    saver.save_last = True
    try:
        saver._save_last_checkpoint(trainer, candidates)
    finally:
        for name, value in before.items():
            setattr(saver, name, value)
