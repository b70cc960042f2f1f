# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Evaluation in which ranks have different numbers of batches, for ``use_distributed_sampler="unpadded"``.

The ranks communicate before the first batch and after each dataloader's last, and never in between.

"""

import math
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Union

import torch
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.utilities._ddp_internals import _broadcast_buffers
from lightning.pytorch.utilities._metric_internals import _is_reduced, _mark_as_updated, _metric_states, _was_updated
from lightning.pytorch.utilities._snapshot.model import _modules_and_metrics
from lightning.pytorch.utilities._unpadded_sampler import _UnpaddedSampler
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop

_OPTIONS = [field.name for field in fields(_Metadata) if field.name != "_sync"]


def _parse_unpadded(value: Any) -> bool:
    is_unpadded = isinstance(value, str) and value.strip().lower() == "unpadded"
    if isinstance(value, str) and value and not is_unpadded:
        rank_zero_warn(f"`use_distributed_sampler={value!r}` counts as `True`. Pass `True`, `False` or 'unpadded'.")
    return is_unpadded


def _is_unpadded(trainer: "pl.Trainer") -> bool:
    return trainer._is_unpadded is True and trainer.world_size > 1 and not trainer.tuning


def _unsupported(reason: str, remedy: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"`use_distributed_sampler='unpadded'` cannot be used where {reason}, because a rank with fewer batches would"
        f" leave the others waiting. {remedy}, or pass `use_distributed_sampler=True`."
    )


def _local_length(loader: Any) -> Union[int, float]:
    sampler = getattr(loader, "sampler", None)
    is_own = isinstance(sampler, DistributedSampler) and not isinstance(sampler, _UnpaddedSampler)
    if is_own and sized_len(sampler) is not None and getattr(sampler, "total_size", None) != sized_len(sampler.dataset):  # type: ignore[union-attr]
        rank_zero_warn(
            "This dataloader has a `DistributedSampler` of its own, which repeats or drops samples. Remove it, so that"
            " `use_distributed_sampler='unpadded'` can give each sample once."
        )
    return math.inf if (length := sized_len(loader)) is None else length


def _should_sync(
    trainer: "pl.Trainer", name: str, value: Any, sync_dist: bool, on_step: bool, rank_zero_only: bool
) -> bool:
    """Returns whether a value that a step logs is reduced over the ranks, which an epoch's value always is."""
    if not _is_unpadded(trainer) or rank_zero_only or isinstance(value, Metric):
        return sync_dist
    if on_step and sync_dist:
        raise _unsupported(f"the step logs {name!r} with `on_step=True` and `sync_dist=True`", "Log it for the epoch")
    return not on_step


class _UnpaddedRun:
    """Keeps the ranks' logged values in agreement during one validation or test run."""

    def __init__(self, loop: "_EvaluationLoop") -> None:
        self._loop = loop
        trainer = loop.trainer
        self._trainer = trainer
        self._metrics = [
            module for module in _modules_and_metrics(trainer.lightning_module) if isinstance(module, Metric)
        ]
        self._count = loop.num_dataloaders if loop._is_sequential else 1
        self._finished = 0  # dataloaders
        kinds = pl.strategies
        if not isinstance(trainer.strategy, kinds.DDPStrategy) or isinstance(
            trainer.strategy, (kinds.DeepSpeedStrategy, kinds.XLAStrategy)
        ):
            raise _unsupported(
                f"`{type(trainer.strategy).__name__}` has the ranks communicate inside the step", "Use DDP"
            )
        if any(metric.dist_sync_on_step for metric in self._metrics):
            raise _unsupported("a metric has `dist_sync_on_step=True`", "Turn that off")
        _broadcast_buffers(trainer.model)  # DDP would do so in the first batch, which a rank may not have

    def finish_loaders_before(self, dataloader_idx: int) -> None:
        """Computes the values of each earlier dataloader, also of one that has given this rank no batch."""
        while self._finished < dataloader_idx:
            index = self._finished if self._count > 1 else None
            self._loop._results.dataloader_idx = index
            self._agree_on_results(index)
            self._loop._store_dataloader_outputs()
            self._finished += 1

    def finish(self) -> None:
        self.finish_loaders_before(self._count)
        self._loop._has_run |= not self._trainer.sanity_checking

    def _agree_on_results(self, dataloader_idx: Any) -> None:
        """Gives this rank an empty result for each that another has, so that all sync the same ones in one order."""
        results = self._loop._results
        logged = {
            key: ({name: getattr(result.meta, name) for name in _OPTIONS}, result.is_tensor, result.meta.sync.should)
            for key, result in results.valid_items()
            if result.meta.on_epoch and not result.meta.sync.rank_zero_only
        }
        gathered: list[Any] = [None] * self._trainer.world_size
        torch.distributed.all_gather_object(gathered, (logged, list(map(_list_state_specs, self._metrics))))
        everyones = {key: description for theirs, _ in gathered for key, description in theirs.items()}
        for key in sorted(everyones):
            result = results.pop(key) if key in results else self._empty_result(*everyones[key])
            result.has_reset = False
            _mark_as_updated(result)
            results[key] = result
        for _, forms in gathered:
            for metric, form in zip(self._metrics, forms):
                _add_empty_rows(metric, form, self._trainer.strategy.root_device)

    def _empty_result(self, options: dict[str, Any], is_tensor: bool, should_sync: bool) -> _ResultMetric:
        trainer = self._trainer
        meta = _Metadata(**options)
        meta.sync = _Sync(_should=should_sync, fn=trainer.strategy.reduce)
        result = _ResultMetric(meta, is_tensor).to(trainer.strategy.root_device)
        if not is_tensor:
            result.value = trainer.lightning_module.get_submodule(meta.metric_attribute or "")
        return result


def _list_state_specs(metric: Metric) -> Any:
    """Returns the dtype and row shape of each state that is a list of tensors, or ``None`` for an unused metric."""
    states = {name: state for name, state in _metric_states(metric).items() if _is_reduced(metric, name)}
    lists = {name: state[0] for name, state in states.items() if isinstance(state, list) and state}
    forms = {name: (first.dtype, first.shape[1:]) for name, first in lists.items() if isinstance(first, torch.Tensor)}
    return forms if _was_updated(metric) else None


def _add_empty_rows(metric: Metric, forms: Any, device: torch.device) -> None:
    """Adds an empty tensor to each empty list state, because gathering needs one on every rank."""
    if forms is not None:
        _mark_as_updated(metric)
    for name, (dtype, shape) in (forms or {}).items():
        if not getattr(metric, name):
            getattr(metric, name).append(torch.empty(0, *shape, dtype=dtype, device=device))
