# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Starts a batch size search, and applies its answer."""

import logging
from typing import TYPE_CHECKING, Any, Callable, Optional

from lightning.pytorch.tuner._batch_size.options import _SearchOptions
from lightning.pytorch.tuner._batch_size.search import _Search
from lightning.pytorch.tuner.report import BatchSizeReport
from lightning.pytorch.utilities.memory import is_oom_error
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    import lightning.pytorch as pl

log = logging.getLogger(__name__)


def _scale_batch_size(
    trainer: "pl.Trainer",
    mode: str = "power",
    steps_per_trial: int = 3,
    init_val: int = 2,
    max_trials: int = 25,
    batch_arg_name: str = "batch_size",
    margin: float = 0.05,
    max_val: int = 8192,
    worst_case: Optional[Callable[[int], Any]] = None,
    effective_batch_size: Optional[int] = None,
    on_report: Callable[[BatchSizeReport], None] = lambda report: None,
) -> Optional[int]:
    """Searches from inside a hook.

    :class:`~lightning.pytorch.callbacks.BatchSizeFinder` explains the arguments.

    """
    options = _SearchOptions(
        mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val, worst_case, effective_batch_size
    )
    if trainer.fast_dev_run:
        rank_zero_warn("Skipping batch size scaler since `fast_dev_run` is enabled.")
        return None
    search = _Search(trainer, options)
    search.run(is_oom_error)  # people patch this module's name for it
    on_report(search.report)
    rank_zero_info(str(search.report))
    search.apply()
    size = search.report.batch_size
    if size is not None and trainer.is_global_zero:
        log.info(f"Finished batch size finder, will continue with full run using batch size {size}")
    return size
