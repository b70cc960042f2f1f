# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Ends a training epoch on all ranks as soon as one of them has no batch left."""

import math
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override

from lightning.pytorch.loops._data.record import _Count
from lightning.pytorch.loops.fetchers import _DataFetcherWrapper, _DataLoaderIterDataFetcher
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.rebatched_loader import RebatchedLoader

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

_UNEVEN_REMEDY = "To use them, give every rank the same number of batches."


def _fewest_batches(trainer: "pl.Trainer", batches: _Count) -> _Count:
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
        left = 1 if fetcher.length is None else fetcher.length - fetcher.fetched
        own = 0 if fetcher.done else left
        unseen = int(trainer.strategy.reduce(torch.tensor(own, device=trainer.strategy.root_device), reduce_op="sum"))
        loop._warning_cache.warn(
            f"{dry or done} of {ranks} ranks ran out of training batches first, so the epoch ends on all of them. At"
            f" least {unseen + (ranks - dry if dry else 0)} batch(es) of the others are left out. {_UNEVEN_REMEDY}"
        )
    if done:
        fetcher.done = True


class _VotingIterator(_DataFetcherWrapper):
    """Ends a step's ``dataloader_iter`` on all ranks at once, which the vote before the step cannot do.

    Only a ``RebatchedLoader`` gets one. From other loaders, ranks may take different numbers of batches in a step.

    """

    def __init__(self, loop: "_TrainingEpochLoop", fetcher: _DataLoaderIterDataFetcher) -> None:
        super().__init__(fetcher)
        self._loop = loop

    @override
    def __next__(self) -> Any:
        strategy = self._loop.trainer.strategy
        fetched = next(self.data_fetcher.iterator_wrapper, None)
        is_exhausted = torch.tensor(int(fetched is None), device=strategy.root_device)
        if dry := int(strategy.reduce(is_exhausted, reduce_op="sum")):
            self.data_fetcher.done = True
            _end_together(self._loop, self.data_fetcher, dry, dry)
            raise StopIteration
        return fetched


def _fetch_together(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> Any:
    """Fetches a batch, and tells the other ranks whether it was this rank's last, in the vote on signals."""
    trainer = loop.trainer
    signals = trainer._signal_connector
    # fetching draws random numbers, so a run that is to resume exactly has to stop before it
    is_exact = trainer.fit_loop._exact is not None
    if is_exact or (signals.stop_awaits_vote and trainer.fit_loop._has_met_minimum):
        signals.act_on_signals(False, False)  # without fetching a batch that would be left out
        loop._stop_if_agreed(fetcher)
    fetched = next(fetcher, fetcher)
    flags = [fetched is fetcher, fetcher.done]
    dry, done = signals._count_ranks(flags) if is_exact else signals.act_on_signals(*flags)
    loop._stop_if_agreed(fetcher)
    _end_together(loop, fetcher, dry, done)
    if dry:
        raise StopIteration
    if isinstance(fetcher, _DataLoaderIterDataFetcher) and _has_rebatched_loader(fetcher):
        return _VotingIterator(loop, fetcher)
    return fetched


def _has_rebatched_loader(fetcher: "_DataFetcher") -> bool:
    return any(isinstance(loader, RebatchedLoader) for loader in fetcher.combined_loader.flattened)


def _limits_of_all_ranks(trainer: "pl.Trainer", limits: list[_Count], mode: str) -> list[_Count]:
    """Caps the number of batches from each training dataloader at the length of the shortest rank's epoch."""
    own = min(limits) if mode == "min_size" else max(limits)
    fewest = _fewest_batches(trainer, own)
    return limits if fewest == own else [min(limit, fewest) for limit in limits]
