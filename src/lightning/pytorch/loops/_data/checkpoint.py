# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves the position in the epoch, and has the loaders of a resumed run go on from it."""

import math
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Optional

from lightning.fabric.utilities.data import _set_batch_sampler_epoch, _set_sampler_epoch, sized_len
from lightning.pytorch.loops._data.indexed import _IndexedPosition, _listed_indices
from lightning.pytorch.loops._data.order import _shard_for_rank, _unseen_indices
from lightning.pytorch.loops._data.position import _Position
from lightning.pytorch.loops._data.record import (
    _KEY,
    _Count,
    _counters,
    _IndexedPlace,
    _Origin,
    _Place,
    _PositionRecord,
    _RankPosition,
    _SamplerKind,
    _StatefulPlace,
    _UnknownPlace,
)
from lightning.pytorch.loops._data.streams import _NO_STATE, _StatefulPosition
from lightning.pytorch.utilities._compat import loaders as internals
from lightning.pytorch.utilities._records import _dump_record
from lightning.pytorch.utilities._state.serialize import _is_plain_data
from lightning.pytorch.utilities._state.snapshot import _override_attributes
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_END = object()


def _places_after(loop: "_FitLoop", read_ahead: list[Any]) -> list[_Place]:
    """Returns the loaders' places behind the batches that were prefetched from them and not trained on."""
    with _override_attributes(loop._position, ahead=len(read_ahead)):
        return loop._position.places()


def _save_position(loop: "_FitLoop") -> dict[str, Any]:
    """Returns the stateful loaders' states, and the key ``position`` where those do not say it all."""
    position = loop._position
    trainer = loop.trainer
    if loop._combined_loader is None:
        return {}
    if [id(part.loader) for part in position.parts] != list(map(id, loop._combined_loader.flattened)):
        return {"combined_loader": states} if (states := loop._combined_loader._state_dicts()) else {}
    read_ahead = _read_ahead_to_save(loop)
    states = position.states.states_at(position.consumed() + len(read_ahead))

    own = _RankPosition(read_ahead=read_ahead or None, states=states if states and trainer.world_size > 1 else None)
    needs_all = position.exact is not None or position.was_reloaded
    known = [needs_all or _needs_saved_place(loop, part) for part in position.parts]
    needs_places = any(known)
    if needs_places or own.states:
        places = [
            part.place_to_save(place) if is_known or part in position.stateful else _UnknownPlace(place.is_cycled)
            for part, place, is_known in zip(position.parts, _places_after(loop, read_ahead), known)
        ]
        own.places_for_other_ranks = None if needs_places else places
    if needs_places:
        own.batches = loop.max_batches
        own.places = places
        own.window = loop.epoch_loop._window.state()
        # these come second, because saving a user's order has let the sampler draw the rest of its pass
        own.generators = [part.generator_states() for part in position.parts]
        if position.records_order:
            own.samplers = [position.samplers.save(part.sampler) for part in position.indexed]
    if position.exact is not None:
        own.run = position.exact.state()
        for reason in own.run.inexact:
            rank_zero_warn(f"This checkpoint will not resume exactly, because {reason}.")
    saved: dict[str, Any] = {"combined_loader": states} if states else {}
    if own.places is not None or own.states or own.read_ahead:
        record = _PositionRecord(
            trainer.world_size, {trainer.global_rank: own}, position.was_reloaded, position.reload_is_pending
        )
        record.pending_accumulation = position.pending_accumulation
        record.counters = _counters(loop)
        saved[_KEY] = _dump_record(record)
    return saved


def _needs_saved_place(loop: "_FitLoop", part: _Position) -> bool:
    """Returns whether a loader needs a place to go on at the present batch, and gets one by default."""
    batches = loop.epoch_loop.batch_progress
    is_in_batch = (
        batches.current.ready > batches.current.processed
        or loop.trainer.interrupted
        or loop.trainer._signal_connector.ranks_are_together
        or (loop.trainer.should_stop and loop.trainer.world_size > 1)  # a rank may have fetched one more
    )
    is_under_way = batches.current.ready > 0 and (is_in_batch or not batches.is_last_batch)
    if isinstance(part, _StatefulPosition):
        # how many batches are left at another batch size does not follow from a stream's state
        return is_under_way and part.size is not None and sized_len(part.loader) is not None
    if not isinstance(part, _IndexedPosition):
        return False
    if part in loop._position.stateful:
        return part.is_detached or (is_under_way and is_in_batch)
    return is_under_way and part.has_origin


def _read_ahead_to_save(loop: "_FitLoop") -> list[Any]:
    """Returns the prefetched batch, if no state from before it was taken, or if loading it again would draw other
    random numbers."""
    position = loop._position
    batches = position.read_ahead()
    is_lost = bool(position.stateful) and not position.states.is_known_at(position.consumed())
    position.states.takes_every_state |= is_lost and position.exact is None
    is_dropped = position.stateful and position.reload_is_pending  # the new loader starts from the state before it
    if (is_lost or (position.exact is not None and not is_dropped)) and _is_plain_data(batches):
        return batches
    if is_lost:
        position.states.takes_every_state = True
        rank_zero_warn(
            "This checkpoint leaves out one batch, which had been read ahead and is not plain data. Later checkpoints"
            " of this run are exact. To avoid it, give the dataloader a `len()`, or save with `ModelCheckpoint`."
        )
    return []


class _SavedPosition:
    """Applies this rank's share of a checkpoint's position to the dataloaders.

    A rank that the checkpoint does not hold takes the first one's.

    """

    def __init__(self, loop: "_FitLoop", record: Optional[_PositionRecord], states: list[Any]) -> None:
        trainer = loop.trainer
        self._loop = loop
        self._position = loop._position
        self._has_record = record is not None
        self.record = record or _PositionRecord(trainer.world_size, {0: _RankPosition()}, False, False)
        self.is_own = self.record.world_size == trainer.world_size and trainer.global_rank in self.record.ranks
        self.own = self.record.ranks.get(trainer.global_rank) or self.record.ranks[min(self.record.ranks)]
        self.has_places = self.own.places is not None
        self.reasons: list[str] = []  # why the loaders do not go on as in the run that was saved
        self._states = states if self.own.states is None else self.own.states

    def forget_data(self) -> None:
        """Keeps of the position only what ``ExactResume`` holds beside the data."""
        run = self.own.run and replace(self.own.run, gradients={}, dataset_lengths=None)
        self.own = _RankPosition(0, [], run=run)
        self.record = replace(self.record, reloaded=False, reload_is_pending=False)
        self.has_places = False
        self._states = []

    def seek(self, epoch: int, batches_remain: bool) -> None:
        """Places the loaders in the epoch that was under way, and gives it the length that is left."""
        loop = self._loop
        position = self._position
        position.was_reloaded = self.record.reloaded
        position.reload_is_pending |= self.record.reload_is_pending
        position.pending_accumulation = self.record.pending_accumulation or position.pending_accumulation
        position.states.takes_every_state |= position.was_reloaded and loop.max_batches == math.inf
        self.reasons = []
        if not batches_remain:
            position.set_length(self.own.batches or loop.max_batches)
            return
        self._infer_single_process()
        is_resharded = self.record.world_size != loop.trainer.world_size
        if not (self.has_places or is_resharded):
            self._track_loaded_states()
            return
        self.load_sampler_states(in_mid_pass=True)
        for part in position.parts:
            _set_sampler_epoch(part.loader, epoch)
            _set_batch_sampler_epoch(part.loader, epoch)
        places = self._resharded_places() if is_resharded else self._own_places()
        self.has_places = True
        position.keeps_saved_size = position.was_reloaded and not is_resharded
        position.was_reloaded |= is_resharded
        left, reasons = position.seek(places)
        if any(_NO_STATE not in reason for reason in reasons) or (reasons and self.own.run and not is_resharded):
            self.reasons.append(
                f"the order of this epoch could not be replayed from the checkpoint ({'; '.join(reasons)}), so the"
                " training dataloader starts from its first sample (to keep the order, define the dataset, the sampler"
                " and its seed as they were)"
            )
        is_resized = is_resharded or any(map(self._is_resized, position.parts, places))
        saved_length = self.own.batches if self.record.reloaded or self.own.run or position.stateful else None
        length = position.consumed() + left if is_resized and not reasons else saved_length or loop.max_batches
        if length != loop.max_batches:
            position.set_length(length)

    def _is_resized(self, part: _Position, place: _Place) -> bool:
        if isinstance(part, _IndexedPosition) and isinstance(place, _IndexedPlace):
            return part.has_new_budget or (not self._position.keeps_saved_size and place.batching != part.batching)
        is_stream = isinstance(part, _StatefulPosition) and isinstance(place, _StatefulPlace)
        return is_stream and place.size not in (None, part.size)  # type: ignore[union-attr]

    def _own_places(self) -> list[_Place]:
        places = list(self.own.places or [])
        if not self.is_own and not all(isinstance(place, _IndexedPlace) and place.origin for place in places):
            self.reasons.append("the checkpoint holds the position of one rank only, as after an exception")
        for index, place in enumerate(places):
            if not self.is_own and isinstance(place, _IndexedPlace):
                # this rank's sampler gives other indices from the same origin
                places[index] = replace(
                    place, first_indices=None, order_fingerprint=None, indices=None, pass_start=None
                )
        return places

    def _infer_single_process(self) -> None:
        """Detects a checkpoint from one process that lacks our key, and so does not say how many ranks there were.

        torchdata does not shuffle by itself under DDP, so a state with its shuffling is from one process.

        """
        parts = self._position.parts
        if self._has_record or self._loop.trainer.world_size == 1 or len(self._states) != len(parts):
            return
        places: list[_Place] = []
        for part, state in zip(parts, self._states):
            _, samples, shuffle = internals._sampler_progress(state) or (0, 0, None)
            if shuffle is None or not isinstance(part, _IndexedPosition) or hasattr(part.sampler, "generator"):
                return
            length = len(part.loader.dataset)
            place = _IndexedPlace(samples, length, length, *part.batching, is_own_order=False, dataset_length=length)
            places.append(replace(place, origin=_Origin(True, shuffle), sampler=_SamplerKind("RandomSampler", None)))
        self.record = replace(self.record, world_size=1, ranks={0: _RankPosition(places_for_other_ranks=places)})

    def _resharded_places(self) -> list[_Place]:
        trainer = self._loop.trainer
        saved = [own.places or own.places_for_other_ranks or [] for _, own in sorted(self.record.ranks.items())]
        places = []
        for index, part in enumerate(self._position.parts):
            theirs = [own[index] for own in saved if index < len(own)]
            if isinstance(part, _IndexedPosition):
                places.append(self._resharded_indices(part, theirs))
                continue
            places.append(theirs[trainer.global_rank % len(theirs)] if theirs else _UnknownPlace())
            places[-1] = places[-1] if isinstance(places[-1], _StatefulPlace) else _UnknownPlace()
            self.reasons.append(
                f"the checkpoint was saved in mid-epoch on {self.record.world_size} process(es), and a stream cannot be"
                f" shared anew among {trainer.world_size}, so this epoch may repeat or leave out samples (a stream with"
                " a state goes on from that of the rank with the same number, or else of rank 0, and one without starts"
                " again; to avoid that, resume from the end of an epoch)"
            )
        return places

    def _resharded_indices(self, part: _IndexedPosition, theirs: list[Any]) -> _Place:
        if not theirs or not all(isinstance(place, _IndexedPlace) for place in theirs):
            return _UnknownPlace()
        rests = list(map(_listed_indices, theirs))
        unseen = _unseen_indices(theirs, rests, self.record.world_size, part.sampler)
        if unseen is None:
            return _UnknownPlace()
        shards = self._loop.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        share = _shard_for_rank(unseen, shards["rank"], shards["num_replicas"])
        place = _IndexedPlace(0, len(share), sized_len(part.sampler), *part.batching, is_own_order=False, indices=share)
        return replace(place, is_cycled=theirs[0].is_cycled)

    def _track_loaded_states(self) -> None:
        position = self._position
        assert self._loop._combined_loader is not None
        remaining = [limit - position.consumed() for limit in self._loop._combined_loader.limits or []]
        is_resized = False
        for part, state in zip(position.stateful, self._states):
            if isinstance(part, _IndexedPosition) and (left := part.note_loaded_state(state)) is not None:
                remaining[position.parts.index(part)] = left
                is_resized = True
        if is_resized:
            position.set_length(position.consumed() + position.combine(remaining))

    def load_sampler_states(self, in_mid_pass: bool = False) -> None:
        """Sets the generators and samplers, on which the orders of later passes depend."""
        for part, generators in zip(self._position.parts, self.own.generators or []):
            part.set_generator_states(generators)
        saved_lengths = self.own.run and self.own.run.dataset_lengths
        if not self.is_own or saved_lengths not in (None, self._position.dataset_lengths):
            return  # they would hold another rank's share, or the indices of another dataset
        places = (place for place in self.own.places or [] if isinstance(place, _IndexedPlace))
        for part, place, states in zip(self._position.indexed, places, self.own.samplers or []):
            if in_mid_pass and place.pass_start is not None:
                continue  # running the pass again brings the sampler there
            reason = self._position.samplers.load(part.sampler, states)
            if reason and self.own.run is not None and not self.record.reload_is_pending:
                self.reasons.append(reason)

    def load_in_mid_epoch(self) -> None:
        assert self._loop._combined_loader is not None
        states = list(self._states)
        for index, part in enumerate(self._position.stateful[: len(states)]):
            if isinstance(part, _IndexedPosition) and self.has_places:
                states[index] = internals._without_order(states[index])
            if internals._workers_keep_loaded_state(part.loader):
                self.reasons.append(
                    "the persistent workers of a Hugging Face stream start every later epoch at the checkpoint's place"
                    " (pass `persistent_workers=False`)"
                )
        self._loop._combined_loader._load_state_dicts(states)

    def load_between_epochs(self, pass_has_run: bool) -> None:
        loop = self._loop
        position = self._position
        has_generators = self.own.generators is not None
        assert loop._combined_loader is not None
        if self._states and len(self._states) != len(position.stateful):
            loop._combined_loader._load_state_dicts(self._states)  # raises
        for part, state in zip(position.stateful, self._states):
            if not (has_generators and isinstance(part, _IndexedPosition)):  # they are all that its next order needs
                _load_between_passes(part.loader, state, loop.max_batches if pass_has_run else None)
        if pass_has_run:
            position.end_restored_passes()
        for part in position.parts if has_generators and pass_has_run else ():
            # an iterator that the loader keeps draws numbers when it is made, and the uninterrupted run had one
            if isinstance(part, _StatefulPosition):
                part.loader.state_dict()
            elif isinstance(part, _IndexedPosition) and (part.loader.persistent_workers or part in position.stateful):
                part.create_cached_iterator()
        self.load_sampler_states()

    def start(self, fetcher: Any) -> None:
        """Creates the iterator, behind the batch that had been read ahead."""
        held = self.own.read_ahead if self.is_own and self._loop.max_batches == math.inf else None
        if not held:
            iter(fetcher)
            for part, place, states in zip(self._position.parts, self.own.places or [], self.own.generators or []):
                if isinstance(place, _IndexedPlace) and not place.is_drawn:
                    part.set_generator_states(states)  # they were saved after `iter()` had drawn a seed from them
            return
        depth = fetcher.prefetch_batches
        fetcher.prefetch_batches = 0
        iter(fetcher)
        fetcher.prefetch_batches = depth
        fetcher.batches = [(batch, 0, 0) for batch in held]
        self._position.states.fetched += len(held)
        self._position.ahead = len(held)


def _load_between_passes(loader: Any, state: Any, batches_run: Optional[_Count]) -> None:
    """Loads a state so that the next ``iter()`` begins the next epoch, and not the empty rest of the last one.

    Args:
        loader: A stateful loader.
        state: Its saved state.
        batches_run: The length of the epoch that has ended, or ``None`` if the state was taken as a pass began.

    """
    loader.load_state_dict(deepcopy(state))
    if not hasattr(loader, "__iter__") or next(iter(loader), _END) is _END:
        return
    loader.load_state_dict(state)  # gives back the batch just taken
    ended = internals._pass_has_ended(state)
    if ended is None:  # for loaders other than torchdata's, the length tells
        ended = batches_run == (sized_len(loader) or math.inf)
    if batches_run is not None and not ended:
        iter(loader)  # the epoch stopped inside this pass, which the next `iter()` replaces
