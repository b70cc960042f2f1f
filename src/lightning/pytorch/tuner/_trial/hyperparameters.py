# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Lets loggers see the value that a search has found, and not the one that the model was built with."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch.loggers.utilities import _log_hyperparams
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    import lightning.pytorch as pl


def _set_initial_hyperparameter(owners: Any, name: str, value: Any) -> bool:
    """Sets a saved hyperparameter in the copy that loggers get, and returns whether there is one."""
    initials = [getattr(owner, "_hparams_initial", {}) for owner in owners]
    for initial in initials:
        if name in initial:
            initial[name] = value
    return any(name in initial for initial in initials)


def _record_tuned(trainer: "pl.Trainer", name: str, value: Any) -> None:
    model = trainer.lightning_module
    is_hyperparameter = _set_initial_hyperparameter((model, trainer.datamodule), name, value)
    if is_hyperparameter and trainer.enable_autolog_hparams and model._current_fx_name != "on_fit_start":
        try:  # the Trainer has logged them already
            _log_hyperparams(trainer)
        except Exception as error:  # some services keep the first value of a parameter for good
            rank_zero_warn(f"A logger refused the new `{name}` ({error!r}). Search before `fit` to have it logged.")
