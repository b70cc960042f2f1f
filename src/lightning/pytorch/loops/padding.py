# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Leaves the samples by which a distributed sampler pads an evaluation set out of logged values and metrics.

All ranks keep as many batches, of the same shapes, so that steps which gather go on working.

"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, Callable, Optional

from torch.utils.data import BatchSampler, DataLoader
from torchmetrics import Metric

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.utilities import _select_data_fetcher
from lightning.pytorch.trainer.connectors.data_connector import _get_distributed_sampler
from lightning.pytorch.utilities._batch_samplers import _DealtBatches, _takes_no_sampler, _with_batch_sampler
from lightning.pytorch.utilities._compat.metrics import _mark_as_updated, _was_updated
from lightning.pytorch.utilities._padded_sampler import (
    _AllButLast,
    _ends_with_padding,
    _is_padded,
    _LastSampleApart,
    _pads_at_the_end,
)
from lightning.pytorch.utilities._state.model import _keep_metric, _modules_and_metrics
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities._state.walk import _roots, _walk
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.data import _sampler_of, _update_dataloader
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop


def _set_padding_apart(loop: "_EvaluationLoop", given: Any, loader: Any, combined: CombinedLoader) -> Any:
    """Returns ``loader`` with any padding in a batch of its own.

    Args:
        loop: The loop that will run it.
        given: The user's loader.
        loader: This rank's share of it.
        combined: All loaders of the stage.

    """
    trainer = loop.trainer
    is_shared = trainer.world_size > 1 and trainer._accelerator_connector.use_distributed_sampler
    if not is_shared or trainer._is_unpadded or sized_len(getattr(loader, "dataset", None)) is None:
        return loader
    apart = _batches_with_last_apart(loop, given, loader, combined)
    # all ranks have to sync their metrics in the same way
    is_agreed = trainer.strategy.reduce_boolean_decision(apart is not None)
    return _with_batch_sampler(loader, apart) if is_agreed else loader


def _batches_with_last_apart(
    loop: "_EvaluationLoop", given: Any, loader: Any, combined: CombinedLoader
) -> Optional[_LastSampleApart]:
    """Returns ``None`` if no padding is reached, if it is apart already, or with a warning if it cannot be."""
    trainer = loop.trainer
    limit = getattr(trainer, f"limit_{loop._stage.dataloader_prefix}_batches")
    is_cut = isinstance(limit, float) and limit < 1
    is_apart = _has_padding_apart(loader)
    is_rebuilt = loader is not given and _takes_a_sampler(given)
    if is_rebuilt:  # the batch sampler need not show the sampler that it got
        sampler = _get_distributed_sampler(given, False, 0, **trainer.distributed_sampler_kwargs or {})
    else:
        sampler = _sampler_of(loader)
    if is_cut or not (is_apart or _reaches_padding(loader, sampler)):
        return None

    takes_iterator = isinstance(_select_data_fetcher(trainer, loop._stage), _DataLoaderIterDataFetcher)
    if takes_iterator or not _takes_turns(combined) or not (is_apart or _can_set_apart(loader, sampler)):
        rank_zero_warn(
            "Some evaluation samples may be repeated, so that all ranks get as many. With combined or wrapped"
            " dataloaders, `dataloader_iter`, `drop_last=True` or a distributed sampler with an order of its own, they"
            " count in logged values and metrics. To evaluate each sample once, pass"
            " `use_distributed_sampler='unpadded'`."
        )
        return None
    if is_apart:
        return None

    others = _AllButLast(sampler)
    if is_rebuilt and len(others):
        batches = _update_dataloader(given, others).batch_sampler
    else:
        batches = BatchSampler(others, 1 if is_rebuilt else loader.batch_sampler.batch_size, drop_last=False)
    apart = _LastSampleApart(batches, others)
    return None if isinstance(limit, int) and limit < (sized_len(apart) or 0) else apart


def _takes_a_sampler(loader: Any) -> bool:
    """Returns whether it was given a batch sampler, which the Trainer builds again around a distributed sampler."""
    was_given = isinstance(loader, DataLoader) and loader.batch_size is None and loader.batch_sampler is not None
    return was_given and not _takes_no_sampler(loader)


def _reaches_padding(loader: Any, sampler: Any) -> bool:
    return _is_padded(sampler) and not (getattr(loader, "drop_last", False) and len(sampler) % loader.batch_size)


def _can_set_apart(loader: Any, sampler: Any) -> bool:
    if not (isinstance(loader, DataLoader) and _pads_at_the_end(sampler)):
        return False
    batches = loader.batch_sampler
    needs_full_batches = getattr(batches, "drop_last", False) and getattr(batches, "batch_size", None) != 1
    return not needs_full_batches


def _takes_turns(combined: CombinedLoader) -> bool:
    """Returns whether each batch comes from one loader."""
    return combined._mode == "sequential" or len(combined.flattened) == 1


def _has_padding_apart(loader: Any) -> bool:
    """Returns whether the last batch of some rank may hold nothing but padding."""
    batches = getattr(loader, "batch_sampler", None)
    if batches is None:
        return isinstance(loader, DataLoader) and _pads_at_the_end(loader.sampler)
    return isinstance(batches, (_DealtBatches, _LastSampleApart))


def _is_padding(loader: Any, batch_idx: int) -> bool:
    if not _has_padding_apart(loader):
        return False
    if loader.batch_sampler is None:
        return _ends_with_padding(loader.sampler) and batch_idx == len(loader) - 1
    return batch_idx == loader.batch_sampler.padding_idx


def _without_padding(evaluation_step: Callable) -> Callable:
    """Has a batch of padding run like any other, and then takes it out of the logs and metrics."""

    @wraps(evaluation_step)
    def step(loop: "_EvaluationLoop", batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        combined: Any = loop._combined_loader
        may_be_padding = loop.trainer.world_size > 1 and dataloader_iter is None and _takes_turns(combined)
        if not (may_be_padding and _is_padding(combined.flattened[dataloader_idx], batch_idx)):
            return evaluation_step(loop, batch, batch_idx, dataloader_idx, dataloader_iter)
        with _keeping_logs_and_metrics(loop):
            return evaluation_step(loop, batch, batch_idx, dataloader_idx, dataloader_iter)

    return step


@contextmanager
def _keeping_logs_and_metrics(loop: "_EvaluationLoop") -> Iterator[None]:
    trainer = loop.trainer
    in_callbacks = (node.value for node in _walk(_roots({"": trainer.callbacks})))
    found = (*_modules_and_metrics(trainer.lightning_module), *in_callbacks)
    metrics = [metric for metric in found if isinstance(metric, Metric)]
    results = dict(loop._results)
    before = _Snapshot()
    for metric in (*metrics, *(result for result in results.values() if result.is_tensor and result.meta.on_epoch)):
        _keep_metric(before, metric)
    yield
    updated = list(filter(_was_updated, metrics))
    before.restore()
    for metric in updated:
        _mark_as_updated(metric)  # so that this rank takes part when the others compute it
    for name, result in loop._results.items():
        if name not in results and result.is_tensor and result.is_synced and result.meta.on_epoch:
            result.reset()
            result.has_reset = False
            _mark_as_updated(result)
