# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Brings what the finders found in spawned processes back to the main process."""

import os
import pickle
import tempfile
from collections.abc import Sequence
from typing import Any, Optional

import lightning.pytorch as pl  # the launchers are imported before what is used of it here
from lightning.pytorch.tuner._trial.hyperparameters import _set_initial_hyperparameter
from lightning.pytorch.utilities._batches.size import _flatten, _given_loaders, _is_resizable, _resize
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr

_RESULTS = ("optimal_batch_size", "report", "optimal_lr")


def _finders(trainer: "pl.Trainer") -> list[Any]:
    kinds = (pl.callbacks.BatchSizeFinder, pl.callbacks.LearningRateFinder)
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def _tuned_name(finder: Any, model: "pl.LightningModule") -> Optional[str]:
    if isinstance(finder, pl.callbacks.BatchSizeFinder):
        return finder._batch_arg_name if finder.report is not None else None
    names = [finder._attr_name] if finder._attr_name else ["lr", "learning_rate"]
    is_tuned = finder._update_attr and finder.optimal_lr is not None
    return next((name for name in names if is_tuned and lightning_hasattr(model, name)), None)


def _pack_results(trainer: "pl.Trainer") -> dict[str, str]:
    """Writes the results to a file, because the queue blocks on a large item until the process has ended."""
    if not (finders := _finders(trainer)):
        return {}
    model = trainer.lightning_module
    results = [(type(f).__name__, {name: getattr(f, name) for name in _RESULTS if hasattr(f, name)}) for f in finders]
    names = filter(None, (_tuned_name(finder, model) for finder in finders))
    attributes = {name: lightning_getattr(model, name) for name in names if lightning_hasattr(model, name)}
    with tempfile.NamedTemporaryFile(delete=False) as file:
        pickle.dump((results, attributes, bool(_given_loaders(trainer))), file)
    return {"tuner_results_path": file.name}


def _unpack_results(trainer: "pl.Trainer", extra: dict[str, Any], arguments: Sequence[Any]) -> None:
    """Gives the finders, the model and the dataloaders of the main process what the search found.

    ``arguments`` are those of the run. They are needed because the Trainer in this process was never given the
    datamodule.

    """
    if (path := extra.get("tuner_results_path")) is None:
        return
    try:
        with open(path, "rb") as file:
            results, attributes, has_loaders = pickle.load(file)  # noqa: S301 (from a process of this run)
    finally:
        os.remove(path)
    for finder in _finders(trainer):  # a finder from `configure_callbacks` exists in the spawned processes only
        match = next((result for result in results if result[0] == type(finder).__name__), None)
        if match is not None:
            results = [result for result in results if result is not match]
            for name, value in match[1].items():
                setattr(finder, name, value)
        if (report := getattr(finder, "report", None)) is None or report.batch_size is None:
            continue
        trainer.accumulate_grad_batches = report.accumulate_grad_batches or trainer.accumulate_grad_batches
        for loader in (each for argument in arguments for each in _flatten(argument)) if has_loaders else ():
            if _is_resizable(loader):
                _resize(loader, report.batch_size)
    owners = [trainer.lightning_module, *(a for a in arguments if isinstance(a, pl.LightningDataModule))]
    for name, value in attributes.items():
        _set_initial_hyperparameter(owners, name, value)
        for owner in owners:
            if hasattr(owner, name):
                setattr(owner, name, value)
            if name in owner.hparams:
                owner.hparams[name] = value
