# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finishes an epoch whose stream has ended before its ``len()``, and says so."""

from typing import TYPE_CHECKING

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops._data.length import _end_early, _ran_dry

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop


def _finish_short_epoch(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> None:
    if not _ran_dry(loop, fetcher):
        return
    batches, declared = loop.batch_progress.current.ready, loop.trainer.num_training_batches
    if not loop._has_run_dry and all(sized_len(part) is not None for part in fetcher.combined_loader.flattened):
        loop._warning_cache.warn(
            f"The training dataloader ended after {batches} batches, but its `len()` promised {declared}. The epoch"
            " ends here, with its optimizer step and validation. Correct `__len__`, or remove it."
        )
    loop._has_run_dry = True
    _end_early(loop, fetcher, declared)
