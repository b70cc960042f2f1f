# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Lets ranks evaluate different numbers of batches, for ``use_distributed_sampler="unpadded"``.

The ranks communicate before the first batch and after each dataloader's last, and never in between.

"""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from functools import wraps
from typing import TYPE_CHECKING, Any, Callable, NoReturn, Union

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DistributedSampler

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops._resume.logs import _metrics
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities._compat.ddp import _broadcast_buffers
from lightning.pytorch.utilities._compat.metrics import _mark_as_updated, _syncing_uneven_states, _was_updated
from lightning.pytorch.utilities._ranks.collectives import _before_each_collective, _from_all_ranks
from lightning.pytorch.utilities._ranks.samplers import _is_same_on_all_ranks, _UnpaddedSampler
from lightning.pytorch.utilities._state.model import _is_ddp
from lightning.pytorch.utilities.data import _sampler_of
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop


def _parse_unpadded(value: Any) -> bool:
    is_unpadded = isinstance(value, str) and value.strip().lower() == "unpadded"
    if isinstance(value, str) and value and not is_unpadded:
        rank_zero_warn(f"`use_distributed_sampler={value!r}` counts as `True`. Pass `True`, `False` or 'unpadded'.")
    return is_unpadded


def _is_unpadded(trainer: "pl.Trainer") -> bool:
    return trainer._is_unpadded is True and trainer.world_size > 1 and not trainer._tuning


def _with_uneven_metrics(run: Callable) -> Callable:
    """Lets metrics sync that ranks have updated unevenly, from ``setup`` to ``teardown``, since any hook may compute.

    That happens under ``"unpadded"``, and where ``micro_batch_size`` lets a rank skip a batch.

    """

    @wraps(run)
    def wrapper(trainer: "pl.Trainer", *args: Any, **kwargs: Any) -> Any:
        may_be_uneven = trainer._is_unpadded or trainer._micro_batches is not None
        with _syncing_uneven_states() if may_be_uneven else nullcontext():
            return run(trainer, *args, **kwargs)

    return wrapper


def _unsupported(reason: str, remedy: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"`use_distributed_sampler='unpadded'` cannot be used where {reason}, because a rank with fewer batches would"
        f" leave the others waiting. {remedy}, or pass `use_distributed_sampler=True`."
    )


def _check_loader(loader: Iterable) -> None:
    """Warns of a dataloader that loses or repeats samples however it is sharded."""
    sampler = _sampler_of(loader)
    is_sharded = isinstance(sampler, _UnpaddedSampler)
    are_alike = _is_same_on_all_ranks(len(sampler.dataset) if is_sharded and sampler.num_replicas > 1 else None)
    is_own = isinstance(sampler, DistributedSampler) and not is_sharded
    pads = is_own and getattr(sampler, "total_size", None) != sized_len(getattr(sampler, "dataset", ()))
    drops = any(getattr(owner, "drop_last", False) for owner in (loader, getattr(loader, "batch_sampler", None)))
    if pads or drops or not are_alike:
        rank_zero_warn(
            "`use_distributed_sampler='unpadded'` cannot give each sample once. Give every rank the same dataset, and"
            " evaluate without `drop_last=True` and without a `DistributedSampler` of your own."
        )


def _count_batches(trainer: "pl.Trainer", stage: RunningStage, loader: Iterable) -> Union[int, float]:
    """Returns how many batches this rank runs, where a fractional limit refers to the longest rank's."""
    if not _is_ddp(trainer):
        raise _unsupported(f"`{type(trainer.strategy).__name__}` has the ranks communicate inside the step", "Use DDP")
    _check_loader(loader)
    length = math.inf if (found := sized_len(loader)) is None else found
    limit = getattr(trainer, f"limit_{stage.dataloader_prefix}_batches")
    return min(length, _parse_num_batches(stage, max(_from_all_ranks(length)), limit))


def _check_gathered_shapes(data: Any, group: Any) -> None:
    shapes: list[tuple[int, ...]] = []
    apply_to_collection(data, Tensor, lambda tensor: shapes.append(tuple(tensor.shape)))
    first, *others = _from_all_ranks(shapes, group)
    for rank, theirs in enumerate(others, start=1):
        if theirs != first:
            raise MisconfigurationException(
                f"`self.all_gather` needs the same shapes on all ranks, and got {first} on rank 0 and {theirs} on rank"
                f" {rank}. With `use_distributed_sampler='unpadded'` the ranks have different numbers of samples."
                " Collect them in a `torchmetrics.CatMetric`, or call `torch.distributed.all_gather_object`."
            )


class _UnpaddedRun:
    """Keeps the ranks apart during the batches of one validation or test run, and joins what they logged."""

    def __init__(self, loop: "_EvaluationLoop") -> None:
        self._loop = loop
        trainer = loop.trainer
        self._trainer = trainer
        self._count = loop.num_dataloaders if loop._is_sequential else 1
        self._finished = 0  # dataloaders
        if any(metric.dist_sync_on_step for metric in _metrics(trainer)):
            raise _unsupported("a metric has `dist_sync_on_step=True`", "Turn that off")
        _broadcast_buffers(trainer.model)  # DDP would do so in the first batch, which a rank may not have

    def run_batch(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        with _before_each_collective(self._refuse_collective):
            self._loop._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def finish_loaders_before(self, dataloader_idx: int) -> None:
        """Computes the values of each earlier dataloader, also of one that has given this rank no batch."""
        while self._finished < dataloader_idx:
            self._loop._results.dataloader_idx = self._finished if self._count > 1 else None
            self._mark_updated_metrics()
            self._loop._results.sync_epoch_values(self._trainer, _is_shared)
            self._loop._store_dataloader_outputs()
            self._finished += 1

    def finish(self) -> None:
        self.finish_loaders_before(self._count)
        self._loop._has_run |= not self._trainer.sanity_checking

    def _refuse_collective(self) -> NoReturn:
        hook = self._trainer.lightning_module._current_fx_name
        raise _unsupported(
            f"{f'`{hook}`' if hook else 'a batch'} communicates with the other ranks, as `self.all_gather`, a metric's"
            " `compute` and `self.log(on_step=True, sync_dist=True)` do",
            "Log for the epoch, move the call to the hook that ends the epoch",
        )

    def _mark_updated_metrics(self) -> None:
        """Has a rank without batches compute each metric anew, as the others will."""
        metrics = _metrics(self._trainer)
        for metric, *was_updated in zip(metrics, *_from_all_ranks(list(map(_was_updated, metrics)))):
            if any(was_updated):
                _mark_as_updated(metric)


def _is_shared(result: _ResultMetric) -> bool:
    """Returns whether a value is synced, which one that batches have logged is even without ``sync_dist=True``."""
    return result.is_synced or "_step" in result.meta.fx or "_batch_" in result.meta.fx
