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
from typing import Any, Optional

from torch.utils.data import BatchSampler, DataLoader

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities._collectives import _from_all_ranks
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

_WORLD_SIZE_NAMES = ("num_replicas", "world_size", "num_processes")
_MOST_SHARED = 0.1  # of a rank's samples that the first rank has too, if the batch sampler shards itself and pads


class _DealtBatches:
    """Deals the batches of a loader's batch sampler to the ranks in turn, from the first rank's order.

    Outside prediction and ``"unpadded"`` evaluation, the first batches are repeated until each rank has as many.

    """

    def __init__(self, loader: DataLoader, trainer: "pl.Trainer", stage: RunningStage) -> None:
        source: Any = loader.batch_sampler
        self.source: Any = source.source if isinstance(source, _DealtBatches) else source
        self._trainer = trainer
        self._dataset_length = sized_len(loader.dataset)
        shards = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        self._rank = shards["rank"]
        self._ranks = shards["num_replicas"]
        self._pads = stage != RunningStage.PREDICTING and not (stage.evaluating and trainer._is_unpadded)
        limit = getattr(trainer, f"limit_{stage.dataloader_prefix}_batches")
        is_read_to_its_end = stage != RunningStage.TRAINING and isinstance(limit, float)
        self._is_finite = sized_len(self.source) is not None or is_read_to_its_end
        self._is_endless = False
        self._epoch: Optional[int] = None
        self.order: Optional[list[Any]] = None  # of this epoch, before it is dealt
        self.is_dealt = True
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        for owner in (self.source, getattr(self.source, "sampler", None)):
            if callable(set_epoch := getattr(owner, "set_epoch", None)):
                set_epoch(epoch)
        if self._is_finite and epoch != self._epoch:
            self._epoch = epoch
            self._draw()

    def _draw(self) -> None:
        """Takes the first rank's order, unless each rank turns out to have a share of its own."""
        own = self._list_pass()
        self.order = own
        if self._trainer._tuning:  # a trial may have ended on another rank
            return
        first, dataset_length = self._trainer.strategy.broadcast((own, self._dataset_length))
        indices = set(map(_key, chain.from_iterable(own)))
        shared = len(indices.intersection(map(_key, chain.from_iterable(first))))
        is_apart = dataset_length != self._dataset_length or shared <= _MOST_SHARED * len(indices)
        self.is_dealt = not any(_from_all_ranks(is_apart))
        self.order = first if self.is_dealt else own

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

    def deal(self, batches: Iterable[Any]) -> Iterator[Any]:
        first = []
        count = 0
        for count, batch in enumerate(batches, start=1):
            if count <= self._ranks:
                first.append(copy(batch))
            if (count - 1) % self._ranks == self._rank or not self.is_dealt:
                yield batch
        if self._gets_padding(count):
            yield first[(self._rank - count % self._ranks) % len(first)]

    def _gets_padding(self, batches: int) -> bool:
        return self.is_dealt and self._pads and 0 < batches % self._ranks <= self._rank

    @property
    def padding_idx(self) -> Optional[int]:
        """The index of the batch that this rank repeats."""
        return len(self) - 1 if self.order is not None and self._gets_padding(len(self.order)) else None

    def __len__(self) -> int:
        if self.order is None:
            raise TypeError(f"`{type(self.source).__name__}` has no `len()`.")
        own = range(self._rank, len(self.order), self._ranks) if self.is_dealt else self.order
        return len(own) + self._gets_padding(len(self.order))

    def __iter__(self) -> Iterator[Any]:
        return self.deal(self.source if self.order is None else self.order)


def _key(index: Any) -> Any:
    """Returns an index in a form that can be counted."""
    return index.tolist() if getattr(index, "ndim", 1) == 0 else index if isinstance(index, (int, str)) else repr(index)


def _takes_no_sampler(loader: DataLoader) -> bool:
    """Returns whether it has a batch sampler that the Trainer cannot build again around another sampler."""
    batches = loader.batch_sampler
    if batches is None or type(batches) in (BatchSampler, _IndexBatchSamplerWrapper):
        return False
    saved = [getattr(batches, f"__pl_saved_{name}", None) for name in ("arg_names", "kwargs", "default_kwargs")]
    if None not in saved:
        return not any("sampler" in names for names in saved)  # type: ignore[operator]
    return not all(hasattr(batches, name) for name in ("sampler", "batch_size", "drop_last"))


def _with_batch_sampler(loader: DataLoader, batch_sampler: Any) -> DataLoader:
    """A copy needs none of the arguments with which the loader was built."""
    changed = copy(loader)
    vars(changed).update(batch_sampler=batch_sampler, _iterator=None)
    return changed


def _deal_batches(trainer: "pl.Trainer", loader: DataLoader, stage: RunningStage) -> DataLoader:
    """Returns a loader with this rank's share of the batches."""
    batches: Any = loader.batch_sampler
    is_shared = trainer._data_connector._requires_distributed_sampler(loader)
    ranks = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1) if is_shared else 1
    owners = (batches, *getattr(batches, "__dict__", {}).values())
    shards_itself = any(getattr(owner, name, None) == ranks for owner in owners for name in _WORLD_SIZE_NAMES)
    if ranks > 1 and (isinstance(batches, _DealtBatches) or not shards_itself):
        batches = _DealtBatches(loader, trainer, stage)
        if batches.order is None:
            rank_zero_warn(
                f"`{type(batches.source).__name__}` has no `len()`, so each rank takes its turns from its own copy."
                " Seed it alike on all ranks. If it yields only this rank's share already, pass"
                " `use_distributed_sampler=False`."
            )
    if stage == RunningStage.PREDICTING:
        batches = _IndexBatchSamplerWrapper(batches if hasattr(batches, "__dict__") else _Listed(batches))
    return loader if batches is loader.batch_sampler else _with_batch_sampler(loader, batches)


class _Listed(list):
    """Is a list of batches that has a ``__dict__``, which the wrapper for prediction needs."""


def _batches_of_unseen(batch_sampler: Any, unseen: list[Any]) -> list[Any]:
    """Returns a new pass of a batch sampler without the samples that are not among ``unseen``.

    Those that the pass lacks come last, in batches as small as its smallest.

    """
    is_dealt = isinstance(batch_sampler, _DealtBatches) and batch_sampler.is_dealt and batch_sampler.order is not None
    unseen = list(chain.from_iterable(_from_all_ranks(unseen))) if is_dealt else unseen
    left = Counter(map(_key, unseen))

    def take(index: Any) -> bool:
        left[_key(index)] -= 1
        return left[_key(index)] >= 0

    order = [list(batch) for batch in (batch_sampler.order if is_dealt else batch_sampler)]
    batches = list(filter(None, (list(filter(take, batch)) for batch in order)))
    lacking = list(filter(take, unseen))
    size = min(map(len, filter(None, order)), default=1)
    batches += [lacking[start : start + size] for start in range(0, len(lacking), size)]
    return list(batch_sampler.deal(batches)) if is_dealt else batches
