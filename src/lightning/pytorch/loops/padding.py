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

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, Callable

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics import Metric
from typing_extensions import override

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.utilities import _select_data_fetcher
from lightning.pytorch.utilities._batch_samplers import _DealtBatches, _with_batch_sampler
from lightning.pytorch.utilities._compat.metrics import _mark_as_updated, _was_updated
from lightning.pytorch.utilities._state.model import _keep_metric, _modules_and_metrics
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities._state.walk import _roots, _walk
from lightning.pytorch.utilities._unpadded_sampler import _sampler_of
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop


class _LastSampleApart(BatchSampler):
    """Gives the last sample of a distributed sampler a batch of its own, since on some ranks it is padding."""

    @override
    def __len__(self) -> int:
        return math.ceil((len(self.sampler) - 1) / self.batch_size) + 1  # type: ignore[arg-type]

    @override
    def __iter__(self) -> Iterator[list[int]]:
        *others, last = self.sampler
        yield from BatchSampler(others, self.batch_size, drop_last=False)
        yield [last]


def _padded_sampler(loader: Any) -> Any:
    """Returns the loader's distributed sampler, if that repeats samples."""
    sampler: Any = _sampler_of(loader) if isinstance(loader, DataLoader) else None
    is_torchs = type(sampler) in (DistributedSampler, DistributedSamplerWrapper)
    return sampler if is_torchs and sampler.total_size > len(sampler.dataset) else None


def _takes_turns(combined: CombinedLoader) -> bool:
    """Returns whether each batch comes from one loader."""
    return combined._mode == "sequential" or len(combined.flattened) == 1


def _set_padding_apart(loop: "_EvaluationLoop", loader: Any, combined: CombinedLoader) -> Any:
    """Leaves a loader as it is whose samples divide evenly, or whose padding is never reached."""
    trainer = loop.trainer
    sampler = _padded_sampler(loader)
    if sampler is None or not trainer._accelerator_connector.use_distributed_sampler or trainer._is_unpadded:
        return loader
    batches = loader.batch_sampler
    limit = getattr(trainer, f"limit_{loop._stage.dataloader_prefix}_batches")
    is_dropped = getattr(batches, "drop_last", False) and len(sampler) % batches.batch_size
    is_cut = isinstance(limit, float) and limit < 1
    if batches is None or isinstance(batches, _LastSampleApart) or is_dropped or is_cut:
        return loader
    takes_iterator = isinstance(_select_data_fetcher(trainer, loop._stage), _DataLoaderIterDataFetcher)
    if type(batches).__name__ != "BatchSampler" or takes_iterator or not _takes_turns(combined):
        rank_zero_warn(
            "The distributed sampler repeats some evaluation samples. With a custom batch sampler, combined dataloaders"
            " or `dataloader_iter`, they count in logged values and metrics. To evaluate each sample once, pass"
            " `use_distributed_sampler='unpadded'`."
        )
        return loader
    apart = _LastSampleApart(sampler, batches.batch_size, drop_last=False)
    return loader if isinstance(limit, int) and limit < len(apart) else _with_batch_sampler(loader, apart)


def _has_padding_apart(loader: Any) -> bool:
    """Returns whether the last batch of some rank may hold nothing but padding."""
    batches = getattr(loader, "batch_sampler", None)
    return isinstance(batches, (_DealtBatches, _LastSampleApart)) or (batches is None and bool(_padded_sampler(loader)))


def _is_padding(loader: Any, batch_idx: int) -> bool:
    if not _has_padding_apart(loader):
        return False
    if isinstance(loader.batch_sampler, _DealtBatches):
        return loader.batch_sampler.ends_with_padding and batch_idx == len(loader) - 1
    sampler = _padded_sampler(loader)
    last = sampler.total_size - sampler.num_replicas + sampler.rank
    return batch_idx == len(loader) - 1 and last >= len(sampler.dataset)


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
