# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Shares the batches of a custom batch sampler among ranks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, Optional

from torch.utils.data import BatchSampler, DataLoader

import lightning.pytorch as pl
from lightning.fabric.utilities.data import _set_batch_sampler_epoch, _set_sampler_epoch, sized_len
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities._ranks.collectives import _from_all_ranks
from lightning.pytorch.utilities._ranks.samplers import (
    _can_compare,
    _have_same_indices,
    _key,
    _order_of_first_rank,
    _preview,
    _shards_itself,
)
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


class _ShardedBatchSampler:
    """Shards the batches of a batch sampler round-robin across the ranks, in rank 0's order.

    Outside prediction and ``"unpadded"`` evaluation, the first batches are repeated until each rank has as many.

    """

    def __init__(self, source: Any, trainer: "pl.Trainer", stage: RunningStage) -> None:
        self.source = source
        self._trainer = trainer
        shards = trainer.distributed_sampler_kwargs or {}
        self._rank = shards["rank"]
        self._ranks = shards["num_replicas"]
        self._pads = stage != RunningStage.PREDICTING and not (stage.evaluating and trainer._is_unpadded)
        limit = getattr(trainer, f"limit_{stage.dataloader_prefix}_batches")
        is_read_to_its_end = stage != RunningStage.TRAINING and isinstance(limit, float)
        self._is_finite = sized_len(self.source) is not None or is_read_to_its_end
        self._is_endless = False
        self._epoch: Optional[int] = None
        self.order: Optional[list[Any]] = None  # of this epoch, before it is sharded
        if stage == RunningStage.TRAINING:
            self.set_epoch(0)
        else:
            self.draw(trainer)

    def set_epoch(self, epoch: int) -> None:
        _set_epoch(self.source, epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self.draw(self._trainer)

    def draw(self, trainer: "pl.Trainer") -> None:
        """Takes rank 0's batches for the next pass.

        All ranks must call it at the same point.

        """
        if self._is_finite:
            own = self._list_pass()
            self.order = _order_of_first_rank(trainer, own) if _can_compare(trainer) else own

    def _list_pass(self) -> list[Any]:
        """Cuts an endless pass at its ``len()``, as one device does."""
        length = sized_len(self.source)
        batches = map(copy, self.source)
        if not length or self._is_endless:
            return list(islice(batches, length or None))
        listed = list(islice(batches, 2 * length + 1))
        if len(listed) <= 2 * length:
            return listed
        self._is_endless = True
        rank_zero_warn(
            f"`{type(self.source).__name__}` yields more than twice its `len()`, so it is taken for endless, and each"
            f" epoch ends after {length} batches. If it is not, correct `__len__`."
        )
        return listed[:length]

    def shard(self, batches: Iterable[Any]) -> Iterator[Any]:
        first = []
        count = 0
        for count, batch in enumerate(batches, start=1):
            if count <= self._ranks:
                first.append(copy(batch))
            if (count - 1) % self._ranks == self._rank:
                yield batch
        if self._gets_padding(count):
            yield first[(self._rank - count % self._ranks) % len(first)]

    def _gets_padding(self, batches: int) -> bool:
        return self._pads and 0 < batches % self._ranks <= self._rank

    def __len__(self) -> int:
        if self.order is None:
            raise TypeError(f"`{type(self.source).__name__}` has no `len()`.")
        return len(range(self._rank, len(self.order), self._ranks)) + self._gets_padding(len(self.order))

    def __iter__(self) -> Iterator[Any]:
        return self.shard(self.source if self.order is None else self.order)


def _set_epoch(batch_sampler: Any, epoch: int) -> None:
    loader = SimpleNamespace(batch_sampler=batch_sampler)
    _set_sampler_epoch(loader, epoch)
    _set_batch_sampler_epoch(loader, epoch)


def _takes_no_sampler(loader: DataLoader) -> bool:
    """Returns whether it has a batch sampler that the Trainer cannot build again around another sampler."""
    batches = loader.batch_sampler
    if batches is None or type(batches) in (BatchSampler, _IndexBatchSamplerWrapper):
        return False
    saved = [getattr(batches, f"__pl_saved_{name}", None) for name in ("arg_names", "kwargs", "default_kwargs")]
    if None not in saved:
        return not any("sampler" in names for names in saved)  # type: ignore[operator]
    return not all(hasattr(batches, name) for name in ("sampler", "batch_size", "drop_last"))


def _is_sharded(trainer: "pl.Trainer", loader: DataLoader, stage: RunningStage) -> bool:
    """Returns whether the loader's batch sampler gives each rank other samples already."""
    samples = sized_len(loader.dataset)
    batches: Any = loader.batch_sampler

    def list_pass() -> list[Any]:
        if stage == RunningStage.TRAINING:
            _set_epoch(batches, trainer.current_epoch)
        if length := sized_len(batches):
            return [list(batch) for batch in islice(batches, length)]
        # it may be endless, and one that shards itself then begins anew after its share
        listed = []
        left = (samples or 0) // trainer.world_size
        for batch in batches:
            listed.append(list(batch))
            if (left := left - len(listed[-1])) <= 0:
                break
        return listed

    own = _preview(trainer, batches, list_pass)
    first = _order_of_first_rank(trainer, own)
    if first is own:
        return False
    if _shards_itself(trainer, own, first, stage):
        return True
    _have_same_indices(list(chain.from_iterable(own)), list(chain.from_iterable(first)), samples)
    return False


def _reshard_batches(trainer: "pl.Trainer", loader: Any) -> None:
    """Draws the batches for another evaluation.

    Training draws in ``set_epoch``.

    """
    is_together = trainer._is_unpadded or trainer._logger_connector.ranks_are_in_step
    if is_together and isinstance(batches := getattr(loader, "batch_sampler", None), _ShardedBatchSampler):
        batches.draw(trainer)


def _with_last_batch(loader: DataLoader) -> Any:
    """Returns the loader's batch sampler without its ``drop_last``, for prediction."""
    batches: Any = loader.batch_sampler
    if getattr(batches, "drop_last", False) is not True:
        return batches
    batches = copy(batches)
    vars(batches)["drop_last"] = False
    listed = [list(batch) for batch in batches]
    # one that has made its batches as it was built still lacks the dataset's tail
    tail = sorted(set(range(sized_len(loader.dataset) or 0)).difference(map(_key, chain.from_iterable(listed))))
    return [*listed, tail] if 0 < len(tail) < max(map(len, listed), default=len(tail) + 1) else listed


def _shard_batches(trainer: "pl.Trainer", loader: DataLoader, stage: RunningStage, are_alike: bool) -> DataLoader:
    """Returns a loader with this rank's share of the batches.

    Unless their loaders ``are_alike``, each has its own.

    """
    batches: Any = _with_last_batch(loader) if stage == RunningStage.PREDICTING else loader.batch_sampler
    needs_shards = trainer._data_connector._requires_distributed_sampler(loader) and trainer.world_size > 1
    if isinstance(batches, _ShardedBatchSampler):  # an earlier run has prepared this loader
        batches = _ShardedBatchSampler(batches.source, trainer, stage)
    elif needs_shards and (not _can_compare(trainer) or (are_alike and not _is_sharded(trainer, loader, stage))):
        batches = _ShardedBatchSampler(batches, trainer, stage)
    if isinstance(batches, _ShardedBatchSampler) and batches.order is None:
        rank_zero_warn(
            f"`{type(batches.source).__name__}` has no `len()`, so each rank shards its own copy of the batches. Seed"
            " it alike on all ranks. If it yields only this rank's share already, pass `use_distributed_sampler=False`."
        )
    if stage == RunningStage.PREDICTING:
        batches = _IndexBatchSamplerWrapper(batches if hasattr(batches, "__dict__") else _Listed(batches))
    if batches is loader.batch_sampler:
        return loader
    changed = copy(loader)  # which needs none of the arguments with which the loader was built
    vars(changed).update(batch_sampler=batches, _iterator=None)
    return changed


class _Listed(list):
    """Is a list of batches that has a ``__dict__``, which the wrapper for prediction needs."""


def _batches_of_unseen(batch_sampler: Any, unseen: list[Any]) -> list[Any]:
    """Returns a new pass of a batch sampler without the samples that are not among ``unseen``.

    Those that the pass lacks come last, in batches as small as its smallest.

    """
    is_sharded = isinstance(batch_sampler, _ShardedBatchSampler) and batch_sampler.order is not None
    unseen = list(chain.from_iterable(_from_all_ranks(unseen))) if is_sharded else unseen
    left = Counter(map(_key, unseen))

    def take(index: Any) -> bool:
        left[_key(index)] -= 1
        return left[_key(index)] >= 0

    order = [list(batch) for batch in (batch_sampler.order if is_sharded else batch_sampler)]
    batches = list(filter(None, (list(filter(take, batch)) for batch in order)))
    lacking = list(filter(take, unseen))
    size = min(map(len, filter(None, order)), default=1)
    batches += [lacking[start : start + size] for start in range(0, len(lacking), size)]
    return list(batch_sampler.shard(batches)) if is_sharded else batches
