# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gives an epoch that ends early its last optimizer step, its epoch schedulers and its validation."""

import math
from typing import TYPE_CHECKING, Union

from lightning.fabric.utilities.data import sized_len

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop


def _data_ran_out(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> bool:
    """Returns whether the data ended after a batch that was not known to be the last."""
    progress = loop.batch_progress
    return fetcher.done and 0 < progress.current.ready == progress.current.completed and not progress.is_last_batch


def _finish_short_epoch(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> None:
    """Finishes an epoch whose iterable dataset has ended before its ``len()``, and says so."""
    if not _data_ran_out(loop, fetcher):
        _warn_if_data_ended_in_step(loop, fetcher)
        return
    batches = loop.batch_progress.current.ready
    declared = loop.trainer.num_training_batches
    if not loop._data_ended_early and all(sized_len(each) is not None for each in fetcher.combined_loader.flattened):
        loop._warning_cache.warn(
            f"The training dataloader ended after {batches} batches, but its `len()` promised {declared}. The epoch"
            " ends here, with its optimizer step and validation. Correct `__len__`, or remove it."
        )
    loop._data_ended_early = True
    _end_early(loop, fetcher, declared)


def _warn_if_data_ended_in_step(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> None:
    """Names what an epoch goes without, if ``training_step(dataloader_iter)`` has ended it with ``StopIteration``."""
    trainer = loop.trainer
    progress = loop.batch_progress.current
    if not fetcher.done or progress.started <= progress.processed:
        return
    left_out = {
        "last optimizer step": progress.processed % trainer.accumulate_grad_batches > 0,
        "epoch schedulers": any(config.interval == "epoch" for config in trainer.lr_scheduler_configs),
        "validation": trainer.val_check_batch == math.inf and loop._should_check_val_epoch(),
    }
    if names := [name for name, is_left_out in left_out.items() if is_left_out]:
        loop._warning_cache.warn(
            f"The data ended inside `training_step(dataloader_iter)`, so the epoch ends without its {', '.join(names)}."
            " Set `limit_train_batches` to the number of batches, or take `batch` in the step."
        )


def _end_early(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher", expected: Union[int, float]) -> None:
    """Does for an epoch that turns out to be over what its last batch would have done.

    Args:
        loop: The epoch's loop, after a batch that was not known to be the last.
        fetcher: The loop's fetcher.
        expected: The number of batches for which validation was scheduled.

    """
    has_validated = loop._should_check_val_fx(fetcher)
    window_is_open = loop._should_accumulate()
    loop.batch_progress.is_last_batch = True
    if steps := window_is_open and not loop._should_accumulate():
        loop.automatic_optimization.step_with_held_gradients(loop.batch_idx)
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
    loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    loop._validate_next = _is_validation_owed(loop, fetcher, expected) and not has_validated
    if steps:
        loop.on_advance_end(fetcher)
    else:
        loop._validate_if_needed(fetcher)


def _is_validation_owed(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher", expected: Union[int, float]) -> bool:
    """Returns whether validation is due, or was still to come within the ``expected`` batches of the epoch."""
    trainer = loop.trainer
    interval = trainer.val_check_batch or math.inf  # it is `None` for a duration
    counts_across_epochs = trainer.check_val_every_n_epoch is None and isinstance(trainer.val_check_interval, int)
    is_per_epoch = interval != math.inf and not counts_across_epochs
    was_to_come = is_per_epoch and expected // interval > (loop.batch_idx + 1) // interval
    return (was_to_come and loop._should_check_val_epoch()) or loop._should_check_val_fx(fetcher)
