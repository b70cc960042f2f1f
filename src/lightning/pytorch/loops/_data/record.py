# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Describes the checkpoint key ``position``: where each rank stood in its data, and what ``ExactResume`` adds."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Optional, Union

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning.fabric.utilities.distributed import _distributed_is_initialized
from lightning.pytorch.loops._schedules.accumulation import _WindowState
from lightning.pytorch.utilities._ranks.collectives import _on_first_rank
from lightning.pytorch.utilities._state.records import _NOT_SAVED, _load_record
from lightning.pytorch.utilities._state.rng import _GeneratorStates
from lightning.pytorch.utilities._state.samplers import _SamplerState

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.loops.fit_loop import _FitLoop

_KEY = "position"
_Count = Union[int, float]  # of batches or samples. It is infinite where there is no length


@dataclass
class _PassStart:
    """The state in which a sampler began its pass.

    For a sampler of torch's, that is the state of one generator. A user's sampler may depend on any generator, and on
    its own attributes.

    """

    own_generator: bool = False  # torch's sampler has one, and does not use the global one
    state: Optional[Tensor] = None  # of that generator, if the sampler draws from it
    random: Optional[dict[str, Any]] = None
    samplers: Optional[list[_SamplerState]] = None


@dataclass
class _Shards:
    """The arguments of a distributed sampler."""

    shuffle: bool
    seed: int
    epoch: int
    count: int


@dataclass
class _SamplerKind:
    """Describes a sampler well enough to draw its order on another number of ranks."""

    kind: str
    length: Optional[int]  # before it is shared among ranks
    shards: Optional[_Shards] = None


@dataclass
class _IndexedPlace:
    """A place in a sampler's order: the state at the start of the pass, a count and a fingerprint.

    Where running the sampler again may not give the same order, the indices that it has drawn are listed too.

    """

    samples_consumed: int
    end: _Count  # the sample at which the epoch ends
    length: Optional[int]  # of the sampler
    batch_size: int
    drop_last: bool
    is_own_order: bool  # false if the order came from the sampler before a reload
    is_drawn: bool = True  # false until the sampler has been asked for an index
    dataset_length: Optional[int] = None
    sampler: Optional[_SamplerKind] = None
    start: Optional[_PassStart] = None
    fingerprint: Optional[tuple[int, int, int]] = None  # a range of positions, and the checksum of the indices there
    indices: Any = None  # encoded
    first_listed: int = 0  # the position of the first of them
    cycle: int = 0  # the passes that this epoch has had before this one
    is_cycled: bool = False  # `max_size_cycle` is only repeating this loader
    order: Any = field(default=None, metadata=_NOT_SAVED)  # the live order, for a reload
    holds_batches: bool = field(default=False, metadata=_NOT_SAVED)  # that order is a custom batch sampler's
    obstacle: Optional[str] = field(default=None, metadata=_NOT_SAVED)  # why no other loader can continue from here

    @property
    def batching(self) -> tuple[int, bool]:
        return self.batch_size, self.drop_last


@dataclass
class _StatefulPlace:
    """Says what share of an iterable dataset its saved state has consumed.

    The checkpoint holds that state where stock Lightning does.

    """

    share: float
    share_per_batch: Optional[float] = None
    size: Optional[int] = None  # the batch size
    is_cycled: bool = False
    later_batches: int = 0  # that were consumed after that share
    state: Any = field(default=None, metadata=_NOT_SAVED)  # for a reload


@dataclass
class _CountedPlace:
    """A place in an iterable dataset without a state."""

    batches: int
    origin: list[dict[str, Any]]  # the random states before `iter()`, and before the first batch
    size: Optional[int]
    last_random: Optional[dict[str, Any]] = None  # before the last consumed batch was read
    last_batch: Optional[int] = None  # its fingerprint
    last_objects: Optional[int] = None  # and that of the objects in it
    is_cycled: bool = False


@dataclass
class _UnknownPlace:
    """Stands for a place that could not be saved."""

    is_cycled: bool = False


_Place = Union[_UnknownPlace, _IndexedPlace, _StatefulPlace, _CountedPlace]


@dataclass
class _LoggedResult:
    """Holds what ``self.log`` has collected under one name."""

    options: dict[str, Any]
    sync: tuple[Any, Any]  # `sync_dist` and `rank_zero_only`
    metric: Optional[int]  # which of the model's torchmetrics was logged, if any
    state: dict[str, Any]


@dataclass
class _LoggedState:
    """Holds the logged values and the states of the model's metrics."""

    results: dict[str, _LoggedResult]
    metrics: list[Any]
    latest: dict[str, dict[str, Any]]
    validation_steps: dict[int, int]
    to_reset: list[int] = field(default_factory=list)  # the metrics of a validation run that has just ended
    readers: dict[str, list[str]] = field(default_factory=dict)  # who has acted on each of the latest values


@dataclass
class _ExactState:
    """Holds what ``ExactResume`` adds to a rank's position."""

    random: dict[str, Any]
    generators: _GeneratorStates  # those that the model and the datamodule hold
    logged: _LoggedState
    seed: Optional[str]
    gradients: dict[str, Tensor]
    should_stop: bool
    hook: Optional[str]  # from which the checkpoint was saved
    savers: list[tuple[int, bool]]  # each `ModelCheckpoint`'s last saved step, and whether it has deferred a save
    buffers: dict[str, Tensor] = field(default_factory=dict)
    training: Optional[dict[str, bool]] = None  # of the modules whose mode has changed since `fit` began
    requires_grad: dict[str, bool] = field(default_factory=dict)  # likewise
    dataset_lengths: Optional[list[Optional[int]]] = None
    subsets: Optional[int] = None  # the fingerprint of the training `Subset`s' indices
    sample_seed: Optional[int] = None
    part_sizes: dict[str, Any] = field(default_factory=dict)  # for `micro_batch_size`, a record for each stage
    step_before_batch: Optional[int] = None
    val_loaders_epoch: Optional[float] = None  # in which the validation dataloaders were built, once they have run
    csv_rows: Optional[list[int]] = None
    in_validation: bool = False  # an exception cut a validation run short, in a checkpoint of 2.6.6+tuner.4 or before
    objects: dict[str, Any] = field(default_factory=dict)  # the `state_dict()` of each attribute that has one
    fingerprints: dict[str, int] = field(default_factory=dict)  # of what the resumed run has to find
    changed_attributes: dict[str, int] = field(default_factory=dict)  # the fingerprints of those that are not saved
    inexact: list[str] = field(default_factory=list)  # the reasons that were known when it was saved


@dataclass
class _RankPosition:
    """Holds where one rank stood in its epoch."""

    batches: Optional[_Count] = None  # the epoch's length
    places: Optional[list[_Place]] = None
    generators: Optional[list[_GeneratorStates]] = None  # those that each loader holds
    samplers: Optional[list[list[_SamplerState]]] = None
    window: Optional[_WindowState] = None
    places_for_other_ranks: Optional[list[_Place]] = None  # where `states` says all for the same number of ranks
    states: Optional[list[Any]] = None  # of the stateful loaders
    read_ahead: Optional[list[Any]] = None  # batches that were fetched and not trained on
    run: Optional[_ExactState] = None


@dataclass
class _PositionRecord:
    """Describes the checkpoint key ``position``."""

    VERSION = 3

    world_size: int
    ranks: dict[int, _RankPosition]
    reloaded: bool  # the epoch has had a reload, or awaits one
    reload_is_pending: bool
    pending_accumulation: Optional[int] = None
    counters: Optional[list[int]] = None  # the loop's, as `_counters` gives them


def _fit_loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


def _counters(loop: "_FitLoop") -> list[int]:
    """Returns the counts of epochs, and of the epoch's batches, that a position belongs to."""
    trackers: Any = (loop.epoch_progress.current, loop.epoch_loop.batch_progress.current)
    return [count for tracker in trackers for count in (tracker.processed, tracker.completed)]


def _gather_ranks(trainer: "pl.Trainer", checkpoint: dict[str, Any]) -> None:
    """Sends each rank's position to the rank that writes the file.

    After an exception the others may never get here, so this rank's has to do.

    """
    if trainer.world_size == 1 or not _distributed_is_initialized() or "loops" not in checkpoint:
        return
    if trainer.interrupted and not trainer._signal_connector.ranks_are_together:
        return
    record = _fit_loop_state(checkpoint).get(_KEY, {"ranks": {}})  # a rank may have none, and the others wait for it
    # unpickling another rank's CUDA tensor would open a context on that rank's GPU
    own = apply_to_collection(record["ranks"], Tensor, lambda tensor: tensor.cpu())
    record["ranks"] = {rank: position for ranks in _on_first_rank(own) or [own] for rank, position in ranks.items()}


def _read_record(loop_state: dict[str, Any]) -> Optional[_PositionRecord]:
    return _load_record(_PositionRecord, loop_state[_KEY], _KEY) if _KEY in loop_state else None
