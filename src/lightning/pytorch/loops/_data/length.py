# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Lets an epoch be longer or shorter than its dataloader's ``len()``."""

import math
from typing import TYPE_CHECKING, Union

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.loops.validation_schedule import _counts_across_epochs, _crossed
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

_UNEVEN_REMEDY = "To use them, give every rank the same number of batches."


def _data_ran_out(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> bool:
    """Returns whether the data ended after a batch that was not known to be the last."""
    progress = loop.batch_progress
    return fetcher.done and 0 < progress.current.ready == progress.current.completed and not progress.is_last_batch


def _finish_short_epoch(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> None:
    """Finishes an epoch whose stream has ended before its ``len()``, and says so."""
    if not _data_ran_out(loop, fetcher):
        _warn_if_data_ended_in_step(loop, fetcher)
        return
    batches = loop.batch_progress.current.ready
    declared = loop.trainer.num_training_batches
    if not loop._data_ended_early and all(sized_len(part) is not None for part in fetcher.combined_loader.flattened):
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
    trainer = loop.trainer
    progress = loop.batch_progress
    has_validated = loop._should_check_val_fx(fetcher)
    window_is_open = loop._should_accumulate()
    progress.is_last_batch = True
    if steps := window_is_open and not loop._should_accumulate():
        _step_with_held_gradients(loop)
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
    loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    interval = trainer.val_check_batch
    is_per_epoch = interval is not None and interval != math.inf and not _counts_across_epochs(trainer)
    was_to_come = is_per_epoch and _crossed(progress.current.ready, int(expected), int(interval or 1))
    is_due = (was_to_come and loop._should_check_val_epoch()) or loop._should_check_val_fx(fetcher)
    loop._validate_next = is_due and not has_validated
    if steps:
        loop.on_advance_end(fetcher)
    else:
        loop._validate_if_needed(fetcher)


def _step_with_held_gradients(loop: "_TrainingEpochLoop") -> None:
    trainer = loop.trainer
    if trainer._micro_batches is not None:
        trainer._micro_batches.close_window()
    if isinstance(trainer.model, DistributedDataParallel):
        # DDP reduces gradients in a window's last backward pass, and this window had none
        parameters = list(trainer.model.parameters())
        used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int64, device=parameters[0].device)
        for parameter, ranks in zip(parameters, trainer.strategy.reduce(used, reduce_op="sum").tolist()):
            if ranks:
                held = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = trainer.strategy.reduce(held, reduce_op="mean")
    gradient = next((p.grad for p in trainer.lightning_module.parameters() if p.grad is not None), None)
    # the precision plugins take a closure that returns no loss for a skipped step
    result = ClosureResult(None if gradient is None else gradient.new_zeros(()))
    loop.automatic_optimization._optimizer_step(loop.batch_idx, Closure(lambda: result))


def _fewest_batches(trainer: "pl.Trainer", batches: Union[int, float]) -> Union[int, float]:
    """Returns the shortest of the ranks' epochs, so that schedules and validation intervals are the same on all."""
    if not trainer._signal_connector.has_other_ranks:
        return batches
    own = torch.zeros(trainer.world_size, dtype=torch.int64, device=trainer.strategy.root_device)
    own[trainer.global_rank] = -1 if batches == math.inf else batches
    counts = trainer.strategy.reduce(own, reduce_op="sum").tolist()
    if min(counts) < 0:  # the vote before each batch ends such an epoch
        return batches
    if min(counts) < max(counts):
        left_out = sum(counts) - len(counts) * min(counts)
        rank_zero_warn(
            f"The ranks have from {min(counts)} to {max(counts)} training batches, so the epoch ends on all of them"
            f" after {min(counts)}. That leaves out {left_out} batch(es). {_UNEVEN_REMEDY}"
        )
    return min(counts)


def _end_together(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher", dry: int, done: int) -> None:
    """Ends the epoch's data on this rank if it has ended on another, and warns of what is left out.

    Args:
        loop: The epoch's loop.
        fetcher: The loop's fetcher.
        dry: How many ranks have found no batch.
        done: How many ranks have no further batch.

    """
    trainer = loop.trainer
    ranks = trainer.world_size
    if 0 < (dry or done) < ranks:
        loop._data_ended_early |= bool(dry)  # which would give a second warning, about `len()`
        own = 0 if fetcher.done else 1 if fetcher.length is None else fetcher.length - fetcher.fetched
        unseen = int(trainer.strategy.reduce(torch.tensor(own, device=trainer.strategy.root_device), reduce_op="sum"))
        loop._warning_cache.warn(
            f"{dry or done} of {ranks} ranks ran out of training batches first, so the epoch ends on all of them. At"
            f" least {unseen + (ranks - dry if dry else 0)} batch(es) of the others are left out. {_UNEVEN_REMEDY}"
        )
    if done:
        fetcher.done = True
