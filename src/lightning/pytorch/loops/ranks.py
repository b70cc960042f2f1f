# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Ends a training epoch on all ranks as soon as one of them has no batch left."""

from typing import TYPE_CHECKING, Any, Union

import torch

from lightning.pytorch.loops._data.length import _UNEVEN_REMEDY, _fewest_batches

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

_Count = Union[int, float]


def _fetch_alone(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> Any:
    return next(fetcher)


def _fetch_together(loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> Any:
    """Fetches a batch, and tells the other ranks whether it was this rank's last, in the vote on signals."""
    trainer = loop.trainer
    fetched = next(fetcher, fetcher)
    is_exhausted = fetched is fetcher
    dry, done = trainer._signal_connector.act_on_signals(is_exhausted, fetcher.done)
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
    if dry:
        raise StopIteration
    return fetched


def _limits_of_all_ranks(trainer: "pl.Trainer", limits: list[_Count], mode: str) -> list[_Count]:
    """Caps the number of batches from each training dataloader at the length of the shortest rank's epoch."""
    own = min(limits) if mode == "min_size" else max(limits)
    fewest = _fewest_batches(trainer, own)
    return limits if fewest == own else [min(limit, fewest) for limit in limits]
