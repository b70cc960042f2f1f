# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Lets ranks sync an epoch's logged values and metrics, although they have run the step different numbers of times.

That happens in unpadded evaluation, and with micro-batches, where each rank splits and skips on its own.

"""

from dataclasses import fields
from functools import wraps
from typing import Any, Callable

import lightning.pytorch as pl
from lightning.pytorch.loops.logged_state import _metrics
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from lightning.pytorch.utilities._collectives import _from_all_ranks
from lightning.pytorch.utilities._metric_internals import _mark_as_updated, _syncing_uneven_states, _was_updated

_OPTIONS = [field.name for field in fields(_Metadata) if field.name != "_sync"]


def _with_uneven_metrics(run_stage: Callable) -> Callable:
    """Covers a whole run, because any of its hooks may compute a metric."""

    @wraps(run_stage)
    def run(trainer: "pl.Trainer") -> Any:
        may_be_uneven = trainer._is_unpadded or trainer._micro_batches is not None
        if not may_be_uneven or trainer.world_size == 1:
            return run_stage(trainer)
        with _syncing_uneven_states():
            return run_stage(trainer)

    return run


def _agree_after_training_epoch(trainer: "pl.Trainer") -> None:
    """A rank that has skipped all of its batches has logged nothing."""
    if trainer._micro_batches is not None and trainer.world_size > 1 and not trainer.tuning:
        _agree_on_results(trainer, trainer.fit_loop._results, _is_synced)


def _is_synced(result: _ResultMetric) -> bool:
    return result.meta.sync.should if result.is_tensor else getattr(result.value, "sync_on_compute", True)


def _agree_on_results(
    trainer: "pl.Trainer", results: _ResultCollection, is_shared: Callable[[_ResultMetric], bool]
) -> list[_ResultMetric]:
    """Gives this rank an empty result for each shared one that only others have, and puts all in one order.

    Returns the shared results in that order.

    """
    logged = {
        key: ({name: getattr(result.meta, name) for name in _OPTIONS}, result.is_tensor, result.meta.sync.should)
        for key, result in results.valid_items()
        if result.meta.on_epoch and not result.meta.sync.rank_zero_only and is_shared(result)
    }
    metrics = _metrics(trainer)
    gathered = _from_all_ranks((logged, [_was_updated(metric) for metric in metrics]))
    for metric, *was_updated in zip(metrics, *(flags for _, flags in gathered)):
        if any(was_updated):
            _mark_as_updated(metric)
    everyones = {key: description for theirs, _ in gathered for key, description in theirs.items()}
    for key, description in everyones.items():
        result = results.pop(key) if key in results else _empty_result(trainer, *description)
        result.has_reset = False
        _mark_as_updated(result)
        results[key] = result
    return [results[key] for key in everyones]


def _empty_result(trainer: "pl.Trainer", options: dict[str, Any], is_tensor: bool, should_sync: bool) -> _ResultMetric:
    meta = _Metadata(**options)
    meta.sync = _Sync(_should=should_sync, fn=trainer.strategy.reduce)
    result = _ResultMetric(meta, is_tensor).to(trainer.strategy.root_device)
    if not is_tensor:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute or "")
    return result
