# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Lets each ``ModelCheckpoint`` of a resumed run save what it would have saved in the uninterrupted one."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks.model_checkpoint import ModelCheckpoint
from lightning.pytorch.utilities._state.snapshot import _override_attributes
from lightning.pytorch.utilities.model_helpers import is_overridden


def _savers(trainer: "pl.Trainer") -> list[ModelCheckpoint]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]


def _saver_states(trainer: "pl.Trainer") -> list[tuple[int, bool]]:
    """Returns the last step that each has saved, and whether it has deferred a save, as of after this save."""
    states = []
    for saver in _savers(trainer):
        step = max(saver._last_global_step_saved, saver._step_being_saved)
        states.append((step, saver._defer_save_until_validation and step != trainer.global_step))
    return states


def _load_saver_states(trainer: "pl.Trainer", states: list[tuple[int, bool]]) -> None:
    if len(_savers(trainer)) != len(states):
        return
    for saver, (step, is_deferred) in zip(_savers(trainer), states):
        saver._last_global_step_saved = step
        saver._defer_save_until_validation = is_deferred


def _call_remaining_savers(trainer: "pl.Trainer", hook: str, *args: Any) -> None:
    """Lets the callbacks save that were listed after the one that did.

    The others know that they have. A subclass's own ``on_train_batch_end`` may read the batch, which is gone.

    """
    model = trainer.lightning_module
    with _override_attributes(model, _current_fx_name=hook):
        for saver in _savers(trainer):
            if hook != "on_train_batch_end":
                getattr(saver, hook)(trainer, model)
            elif not is_overridden(hook, saver, ModelCheckpoint) or saver._every_n_train_steps:
                saver._step_at_last_batch = trainer.fit_loop.epoch_loop._step_before_batch
                ModelCheckpoint.on_train_batch_end(saver, trainer, model, *args)
