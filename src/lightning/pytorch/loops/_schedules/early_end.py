# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gives an epoch that ends early its last optimizer step, its epoch schedulers and its validation."""

import math
from typing import TYPE_CHECKING, Any, Union

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.callbacks.model_checkpoint import ModelCheckpoint
from lightning.pytorch.callbacks.weight_averaging import WeightAveraging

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
        _step_open_window(loop, loop.batch_idx)
    loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    loop._validate_next = _is_validation_owed(loop, fetcher, expected) and not has_validated
    if steps:
        loop.on_advance_end(fetcher)
        _end_batch_for(ModelCheckpoint, loop)
    else:
        loop._validate_if_needed(fetcher)


def _step_open_window(loop: "_TrainingEpochLoop", batch_idx: int) -> None:
    """Takes the optimizer step of a window that has ended early, and lets schedulers, averages and loggers follow."""
    loop.automatic_optimization.step_with_held_gradients(batch_idx)
    loop.update_lr_schedulers("step", update_plateau_schedulers=False)
    _end_batch_for(WeightAveraging, loop)
    logs = loop.trainer._logger_connector
    if logs._first_loop_iter is not None:  # or the window's batches ran before a resume, and their values are gone
        logs.update_train_step_metrics()


def _end_batch_for(kind: Any, loop: "_TrainingEpochLoop") -> None:
    """Tells one of Lightning's callbacks, which count steps in ``on_train_batch_end``, of a step without a batch.

    It calls the hook of ``kind`` itself, since that of a subclass may read the batch.

    """
    trainer = loop.trainer
    for callback in trainer.callbacks:
        if isinstance(callback, kind):
            kind.on_train_batch_end(callback, trainer, trainer.lightning_module, None, None, loop.batch_idx)


def _is_validation_owed(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher", expected: Union[int, float]) -> bool:
    """Returns whether validation is due, or was still to come within the ``expected`` batches of the epoch."""
    trainer = loop.trainer
    interval = trainer.val_check_batch or math.inf  # it is `None` for a duration
    counts_across_epochs = trainer.check_val_every_n_epoch is None and isinstance(trainer.val_check_interval, int)
    is_per_epoch = interval != math.inf and not counts_across_epochs
    was_to_come = is_per_epoch and expected // interval > (loop.batch_idx + 1) // interval
    return (was_to_come and loop._should_check_val_epoch()) or loop._should_check_val_fx(fetcher)
