# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves the position in the epoch, and has the loaders of a resumed run continue from it."""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import chain, cycle, islice, zip_longest
from typing import TYPE_CHECKING, Any, Optional

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.iterable import _NO_STATE, _StatefulPosition
from lightning.pytorch.loops._data.order import _listed_order, _unseen_by_any_rank, _without
from lightning.pytorch.loops._data.position import _Position
from lightning.pytorch.loops._data.record import (
    _KEY,
    _Count,
    _counters,
    _IndexedPlace,
    _Place,
    _PositionRecord,
    _RankPosition,
    _SamplerKind,
    _StatefulPlace,
    _UnknownPlace,
)
from lightning.pytorch.utilities._compat import loaders as internals
from lightning.pytorch.utilities._ranks.collectives import _from_all_ranks
from lightning.pytorch.utilities._ranks.samplers import _draw_orders
from lightning.pytorch.utilities._state.records import _dump_record
from lightning.pytorch.utilities._state.rng import _generator_states, _set_generator_states
from lightning.pytorch.utilities._state.serialize import _encode, _is_plain_data
from lightning.pytorch.utilities._state.snapshot import _override_attributes
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_END = object()


def _save_position(loop: "_FitLoop") -> dict[str, Any]:
    """Returns the stateful loaders' states, and the key ``position`` where those do not say it all."""
    epoch = loop._position
    reloader = loop._reloader
    trainer = loop.trainer
    if loop._combined_loader is None:
        return {}
    if [id(position.loader) for position in epoch.positions] != list(map(id, loop._combined_loader.flattened)):
        return {"combined_loader": states} if (states := loop._combined_loader._state_dicts()) else {}
    read_ahead = _read_ahead_to_save(loop)
    states = epoch.states.states_at(epoch.consumed() + len(read_ahead))

    own = _RankPosition(read_ahead=read_ahead or None, states=states if states and trainer.world_size > 1 else None)
    needs_all = loop._exact is not None or reloader.has_reloaded
    needed = [needs_all or _needs_saved_place(loop, position) for position in epoch.positions]
    if any(needed) or own.states:
        if reloader.is_pending:
            for position in epoch.indexed:
                position.prepare_for_reload()
        with _override_attributes(epoch, ahead=len(read_ahead)):
            places = epoch.places()
        own.places_for_other_ranks = [
            position.place_to_save(place) if is_needed or position in epoch.stateful else _UnknownPlace(place.is_cycled)
            for position, place, is_needed in zip(epoch.positions, places, needed)
        ]
    if any(needed):
        own.batches = loop.max_batches
        own.places = own.places_for_other_ranks
        own.places_for_other_ranks = None
        own.window = loop.epoch_loop._window.state()
        own.generators = [_generator_states(position.generators()) for position in epoch.positions]
        if epoch.records_order:
            own.samplers = [epoch.samplers.save(position.sampler) for position in epoch.indexed]
    if loop._exact is not None:
        own.run = loop._exact.state()
        for reason in own.run.inexact:
            rank_zero_warn(f"This checkpoint will not resume exactly, because {reason}.")
    saved: dict[str, Any] = {"combined_loader": states} if states else {}
    if own.places is not None or own.states or own.read_ahead:
        reload = (reloader.has_reloaded, reloader.is_pending, reloader.accumulation)
        ranks = {trainer.global_rank: own}
        saved[_KEY] = _dump_record(_PositionRecord(trainer.world_size, ranks, *reload, _counters(loop)))
    return saved


def _needs_saved_place(loop: "_FitLoop", position: _Position) -> bool:
    """Returns whether a loader needs a place to resume at the present batch, and gets one by default."""
    trainer = loop.trainer
    batches = loop.epoch_loop.batch_progress
    is_in_batch = (
        batches.current.ready > batches.current.processed
        or trainer.interrupted
        or trainer._signal_connector.ranks_are_together
        or (trainer.should_stop and trainer.world_size > 1)  # a rank may have fetched one more
    )
    is_under_way = batches.current.ready > 0 and (is_in_batch or not batches.is_last_batch)
    if isinstance(position, _StatefulPosition):
        # how many batches are left at another batch size does not follow from the loader's state
        return is_under_way and position.size is not None and sized_len(position.loader) is not None
    if not isinstance(position, _IndexedPosition):
        return False
    if position in loop._position.stateful:
        return position.is_detached or (is_under_way and is_in_batch and position.has_start)
    return is_under_way and position.has_start


def _read_ahead_to_save(loop: "_FitLoop") -> list[Any]:
    """Returns the prefetched batch, if the resumed run could not load it again, or would draw other numbers for it."""
    epoch = loop._position
    batches = epoch.read_ahead()
    is_lost = bool(epoch.stateful) and not epoch.states.is_known_at(epoch.consumed())
    is_dropped = epoch.stateful and loop._reloader.is_pending  # the new loader starts from the state before it
    if (is_lost or (loop._exact is not None and not is_dropped)) and _is_plain_data(batches):
        return batches
    if is_lost:
        epoch.states.takes_every_state = True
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
        self._epoch = loop._position
        self._has_record = record is not None
        self.record = record or _PositionRecord(trainer.world_size, {0: _RankPosition()}, False, False)
        self.is_own = self.record.world_size == trainer.world_size and trainer.global_rank in self.record.ranks
        self.own = self.record.ranks.get(trainer.global_rank) or self.record.ranks[min(self.record.ranks)]
        self.has_places = self.own.places is not None
        self.reasons: list[str] = []  # why the loaders do not continue as in the run that was saved
        self._states = states if self.own.states is None else self.own.states

    def forget_data(self) -> None:
        """Keeps of the position only what ``ExactResume`` holds beside the data."""
        run = self.own.run and replace(self.own.run, gradients={}, dataset_lengths=None, subsets=None)
        self.own = _RankPosition(0, [], run=run)
        self.record = replace(self.record, reloaded=False, reload_is_pending=False)
        self.has_places = False
        self._states = []

    def seek(self, batches_remain: bool) -> None:
        """Places the loaders in the epoch that was under way, and gives it the length that is left."""
        loop = self._loop
        epoch = self._epoch
        reloader = loop._reloader
        reloader.has_reloaded = self.record.reloaded
        reloader.is_pending |= self.record.reload_is_pending
        epoch.states.takes_every_state |= reloader.has_reloaded and loop.max_batches == math.inf
        self.reasons = []
        if not batches_remain:
            epoch.set_length(self.own.batches or loop.max_batches)
            return
        if not self.has_places:
            self._follow_loaded_states()
        is_resharded = self.record.world_size != loop.trainer.world_size
        if not (self.has_places or is_resharded):
            return
        self.has_places = True
        epoch.keeps_saved_size = reloader.has_reloaded and not is_resharded
        reloader.has_reloaded |= is_resharded
        self.load_sampler_states(as_pass_began=True)
        left, reasons = epoch.seek(self._resharded_places() if is_resharded else self._own_places())
        if any(_NO_STATE not in reason for reason in reasons) or (reasons and self.own.run and not is_resharded):
            self.reasons.append(
                f"the order of this epoch could not be replayed from the checkpoint ({'; '.join(reasons)}), so the"
                " training dataloader starts from its first sample (to keep the order, define the dataset, the sampler"
                " and its seed as they were)"
            )
        self.load_sampler_states(as_pass_began=False)
        is_rebatched = is_resharded or epoch.is_rebatched
        saved_length = self.own.batches if self.record.reloaded or self.own.run or epoch.stateful else None
        length = epoch.consumed() + left if is_rebatched and not reasons else saved_length or loop.max_batches
        if length != loop.max_batches:
            epoch.set_length(length)

    def _follow_loaded_states(self) -> None:
        """Reads the places from torchdata's states, for a checkpoint that holds no others."""
        epoch = self._epoch
        remaining = [limit - epoch.consumed() for limit in epoch._loader.limits]
        shuffled: list[_Place] = []
        for position, state in zip(epoch.stateful, self._states):
            if not isinstance(position, _IndexedPosition) or (place := position.place_in(state)) is None:
                continue
            if place.start is not None and not hasattr(position.sampler, "generator"):
                length = len(position.loader.dataset)
                kind = _SamplerKind("RandomSampler", length)
                shuffled.append(replace(place, end=length, dataset_length=length, sampler=kind))
            elif position.is_rebatched:
                remaining[epoch.positions.index(position)] = position.batches_left()
        # without our key, the checkpoint does not say how many ranks there were. Under DDP torchdata does not shuffle
        if len(shuffled) == len(epoch.positions) and not self._has_record and self.record.world_size > 1:
            self.record = replace(self.record, world_size=1, ranks={0: _RankPosition(places=shuffled)})
        elif self.record.world_size == self._loop.trainer.world_size and epoch.is_rebatched:
            epoch.set_length(epoch.consumed() + epoch.combine(remaining))

    def _own_places(self) -> list[_Place]:
        places = self.own.places or []
        if self.is_own:
            return places
        if not all(isinstance(place, _IndexedPlace) and place.start and not place.start.random for place in places):
            self.reasons.append("the checkpoint holds the position of one rank only, as after an exception")
        # this rank's sampler gives other indices from the same start
        return [
            replace(place, fingerprint=None, indices=None) if isinstance(place, _IndexedPlace) else place
            for place in places
        ]

    def _resharded_places(self) -> list[_Place]:
        trainer = self._loop.trainer
        saved = [own.places or own.places_for_other_ranks or [] for _, own in sorted(self.record.ranks.items())]
        _draw_orders(trainer, self._epoch._loader, is_preview=True)
        places = []
        for index, position in enumerate(self._epoch.positions):
            theirs = [own[index] for own in saved if index < len(own)] or [_UnknownPlace()]
            if isinstance(position, _IndexedPosition):
                places.append(self._shard_unseen(position, theirs))
                continue
            place = theirs[trainer.global_rank % len(theirs)]
            places.append(place if isinstance(place, _StatefulPlace) else _UnknownPlace())
            self.reasons.append(
                f"the checkpoint was saved in mid-epoch on {self.record.world_size} process(es), and an iterable"
                f" dataset cannot be shared anew among {trainer.world_size}, so this epoch may repeat or leave out"
                " samples (one with a state continues from that of the rank with the same number, or else of rank 0,"
                " and one without starts again; to avoid that, resume from the end of an epoch)"
            )
        return places

    def _shard_unseen(self, position: _IndexedPosition, theirs: list[Any]) -> _Place:
        """Returns this rank's share of the indices that none of the saved ranks has consumed."""
        trainer = self._loop.trainer
        if not all(isinstance(place, _IndexedPlace) for place in theirs):
            return _UnknownPlace()
        saved = [(place, _listed_order(place)) for place in theirs if place.indices is not None]
        if len(saved) < self.record.world_size:
            rests = [_unseen_by_any_rank(theirs[0], self.record.world_size, position.sampler)]
        elif all(place.start is None or listed.stop >= place.end for place, listed in saved):
            rests = [listed.take(place.samples_consumed, int(min(place.end, listed.stop))) for place, listed in saved]
        else:
            seen = [index for place, listed in saved for index in listed.take(listed.first, place.samples_consumed)]
            own = _without(position.sampler, seen, position.has_custom_batches)
            rests = _from_all_ranks(own) if trainer.world_size > 1 else [own]
        if None in rests:
            return _UnknownPlace()
        unseen = [index for index in chain.from_iterable(zip_longest(*rests)) if index is not None]  # type: ignore[arg-type]
        shards = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        unseen += islice(cycle(unseen[:]), -len(unseen) % shards["num_replicas"])  # as a distributed sampler pads
        share = unseen[shards["rank"] :: shards["num_replicas"]]
        place = _IndexedPlace(0, len(share), sized_len(position.sampler), *position.batching, is_own_order=False)
        return replace(place, indices=_encode(share), is_cycled=theirs[0].is_cycled)

    def load_sampler_states(self, as_pass_began: Optional[bool] = None) -> None:
        """Sets the generators and samplers, on which the orders of later passes depend.

        A user's sampler that replays its pass is set twice: ``as_pass_began`` before that, and as it was saved after.

        """
        epoch = self._epoch
        if as_pass_began is not False:
            for position, generators in zip(epoch.positions, self.own.generators or []):
                _set_generator_states(position.generators(), generators)
        saved_lengths = self.own.run and self.own.run.dataset_lengths
        if not self.is_own or saved_lengths not in (None, epoch.dataset_lengths):
            return  # they would hold another rank's share, or the indices of another dataset
        places = (place for place in self.own.places or [] if isinstance(place, _IndexedPlace))
        for position, place, states in zip(epoch.indexed, places, self.own.samplers or []):
            first_states = place.start and place.start.samplers
            if as_pass_began is False and not (first_states and place.is_own_order):
                continue
            reason = epoch.samplers.load(position.sampler, (as_pass_began and first_states) or states)
            if reason and self.own.run is not None and not self.record.reload_is_pending:
                self.reasons.append(reason)

    def load_in_mid_epoch(self) -> None:
        """Loads the stateful loaders' states, without the place in a sampler that `seek` has taken over."""
        states = list(self._states)
        for index, position in enumerate(self._epoch.stateful[: len(states)]):
            if isinstance(position, _IndexedPosition) and self.has_places:
                states[index] = internals._without_order(states[index])
            if internals._workers_keep_loaded_state(position.loader):
                self.reasons.append(
                    "the persistent workers of a Hugging Face iterable dataset start every later epoch at the"
                    " checkpoint's place (pass `persistent_workers=False`)"
                )
        self._epoch._loader._load_state_dicts(states)

    def load_between_epochs(self, pass_has_run: bool) -> None:
        """Gives the loaders the states from which they begin the next epoch."""
        epoch = self._epoch
        has_generators = self.own.generators is not None
        if self._states and len(self._states) != len(epoch.stateful):
            epoch._loader._load_state_dicts(self._states)  # raises
        for position, state in zip(epoch.stateful, self._states):
            # the generators are all that a sampler's next order needs
            if not (has_generators and isinstance(position, _IndexedPosition)):
                _load_between_passes(position.loader, state, self._loop.max_batches if pass_has_run else None)
        if pass_has_run:
            epoch.end_restored_passes()
        for position in epoch.positions if has_generators and pass_has_run else ():
            # an iterator that the loader keeps draws numbers when it is made, and the uninterrupted run had one
            if isinstance(position, _StatefulPosition):
                position.loader.state_dict()
            elif isinstance(position, _IndexedPosition) and (
                position.loader.persistent_workers or position in epoch.stateful
            ):
                position.create_cached_iterator()
        self.load_sampler_states()

    def start(self, fetcher: Any) -> None:
        """Creates the iterator, behind the batch that had been read ahead."""
        epoch = self._epoch
        held = self.own.read_ahead if self._loop.max_batches == math.inf else None
        if not held:
            iter(fetcher)
            for position, place, states in zip(epoch.positions, self.own.places or [], self.own.generators or []):
                if isinstance(place, _IndexedPlace) and not place.is_drawn:
                    _set_generator_states(position.generators(), states)  # `iter()` had drawn a seed before the save
            return
        depth = fetcher.prefetch_batches
        fetcher.prefetch_batches = 0
        iter(fetcher)
        fetcher.prefetch_batches = depth
        fetcher.batches = [(batch, 0, 0) for batch in held]
        epoch.states.fetched += len(held)
        epoch.ahead = len(held)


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
