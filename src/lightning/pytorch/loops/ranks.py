# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Ends a training epoch on all ranks as soon as one of them has no batch left."""

from typing import TYPE_CHECKING, Any, Union

from lightning.pytorch.loops._data.length import _end_together, _fewest_batches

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
    position = trainer.fit_loop._position
    has_voted = position.has_voted and loop.val_loop._validated_step != loop.global_step  # validation may take long
    position.has_voted = False
    fetched: Any = next(fetcher, fetcher)
    is_exhausted = fetched is fetcher
    if has_voted and not is_exhausted and fetched[0] is not None:  # no vote would follow a batch that is `None`
        return fetched
    dry, done = trainer._signal_connector.act_on_signals(is_exhausted, fetcher.done)
    _end_together(loop, fetcher, dry, done)
    if dry:
        raise StopIteration
    return fetched


def _limits_of_all_ranks(trainer: "pl.Trainer", limits: list[_Count], mode: str) -> list[_Count]:
    """Caps the number of batches from each training dataloader at the length of the shortest rank's epoch."""
    own = min(limits) if mode == "min_size" else max(limits)
    fewest = _fewest_batches(trainer, own)
    return limits if fewest == own else [min(limit, fewest) for limit in limits]
