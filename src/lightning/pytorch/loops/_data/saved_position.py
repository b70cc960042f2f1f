# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Has the loaders of a resumed run go on from the position that a checkpoint holds."""

import math
from typing import TYPE_CHECKING, Any, Optional

from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.loader_state import _end_restored_passes, _load_between_passes
from lightning.pytorch.loops._data.position import _Place, _Position
from lightning.pytorch.loops._data.record import _moved_on
from lightning.pytorch.loops._data.reshard import _own_share, _unseen
from lightning.pytorch.loops._data.stateful import _share_per_batch, _StatefulPosition
from lightning.pytorch.utilities._loader_internals import _sampler_progress, _without_order
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


class _SavedPosition:
    """This rank's share of it.

    A rank that the checkpoint does not hold takes the first one's.

    """

    def __init__(self, loop: "_FitLoop", record: Optional[dict[str, Any]], states: list[Any]) -> None:
        self._loop, self.record, trainer = loop, record or {}, loop.trainer
        self._ranks = self.record.get("ranks", {0: {}})
        self._world_size = self.record.get("world_size", trainer.world_size)
        self.is_own = self._world_size == trainer.world_size and trainer.global_rank in self._ranks
        self.own: dict[str, Any] = self._ranks.get(trainer.global_rank, self._ranks[min(self._ranks)])
        self._states = self.own.get("states", states)
        self.has_places = "places" in self.own

    @property
    def _stateful(self) -> list[_Position]:
        return [part for part in self._loop._position.parts if isinstance(part.loader, _Stateful)]

    def find_rest(self, epoch: int, batches_remain: bool) -> None:
        """Places the loaders in the epoch that was under way, and gives it the length that is left."""
        loop, position = self._loop, self._loop._position
        position.was_reloaded = self.record.get("reloaded", False)
        position.reload_is_pending |= self.record.get("reload_is_pending", False)
        position.states.takes_every_state |= position.was_reloaded and loop.max_batches == math.inf
        if not batches_remain:
            position.set_length(self.own["batches"])
            return
        self._take_for_one_process_if_shuffled()
        is_reshared = self._world_size != loop.trainer.world_size
        if not (self.has_places or is_reshared):
            self._follow_loaded_states()
            return
        self._set_generators()
        for part in position.parts:
            _set_sampler_epoch(part.loader, epoch)
        places = self._reshared_places() if is_reshared else self._own_places()
        self.has_places, position.was_reloaded = True, position.was_reloaded or is_reshared
        left, reasons = position.go_on_from(places)
        if any(_Position.obstacle not in reason for reason in reasons):
            rank_zero_warn(
                f"The order of this epoch could not be replayed from the checkpoint ({'; '.join(reasons)}), so the"
                " training dataloader starts from its first sample. To keep the order, define the dataset, the sampler"
                " and its seed as they were."
            )
        is_resized = is_reshared or any(map(_is_resized, position.parts, places))
        length = position.consumed() + left if is_resized and not reasons else self.own.get("batches", loop.max_batches)
        if length != loop.max_batches:
            position.set_length(length)

    def _own_places(self) -> list[_Place]:
        position, trainer = self._loop._position, self._loop.trainer
        if not self.is_own and not all("origin" in place for place in self.own["places"]):
            rank_zero_warn(
                "The checkpoint holds the position of one rank only, as after an exception. All ranks take it."
            )
        added: _Place = {"keeps_size": position.was_reloaded, "is_shown": trainer.is_global_zero}
        # another rank's sampler gives other indices from the same origin
        added.update({} if self.is_own else {"head": [], "indices": None})
        places = []
        for part, place in zip(position.parts, self.own["places"]):
            place = {**_moved_on(place, position.consumed(), _share_per_batch(part.loader)), **added}
            places.append({key: value for key, value in place.items() if key != "indices" or value is not None})
        return places + self.own["places"][len(places) :]

    def _take_for_one_process_if_shuffled(self) -> None:
        """Without our key the number of ranks is unknown.

        But torchdata's own shuffling ends under DDP.

        """
        parts, trainer = self._loop._position.parts, self._loop.trainer
        progress = [_sampler_progress(state) for state in self._states]
        if (
            self.record
            or trainer.world_size == 1
            or len(progress) != len(parts)
            or not all(p and p[2] is not None for p in progress)
        ):
            return
        if all(isinstance(part, _IndexedPosition) and not hasattr(part.sampler, "generator") for part in parts):
            places = []
            for part, (_, samples, shuffle) in zip(parts, filter(None, progress)):
                length = len(part.loader.dataset)
                origin, recipe = {"own_generator": True, "state": shuffle}, {"kind": "RandomSampler", "length": None}
                places.append({
                    "consumed": samples,
                    "origin": origin,
                    "sampler": recipe,
                    **dict.fromkeys(("length", "samples", "end"), length),
                })
            self._world_size, self._ranks = 1, {0: {"places": places}}

    def _reshared_places(self) -> list[_Place]:
        trainer, places = self._loop.trainer, []
        saved = [own.get("places", own.get("places_for_other_ranks", [])) for _, own in sorted(self._ranks.items())]
        shards = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        for index, part in enumerate(self._loop._position.parts):
            theirs = [own[index] for own in saved if index < len(own)]
            place = dict(theirs[trainer.global_rank % len(theirs)]) if theirs else {}
            if isinstance(part, _IndexedPosition):
                unseen = _unseen(theirs, self._world_size, part.loader, part.sampler) if theirs else None
                place = {}
                if unseen is not None:
                    share = _own_share(unseen, shards["rank"], shards["num_replicas"])
                    place = {"indices": share, "consumed": 0, "end": len(share), "length": sized_len(part.sampler)}
                    place.update(cut=part.cut, is_own_order=False, is_cycled=theirs[0].get("is_cycled", False))
            else:
                rank_zero_warn(
                    f"The checkpoint was saved in mid-epoch on {self._world_size} process(es), and a stream cannot be"
                    f" shared anew among {trainer.world_size}. A stream with a state goes on from that of the rank with"
                    " the same number, or else of rank 0, and one without starts again. This epoch may repeat or leave"
                    " out samples. To avoid that, resume from the end of an epoch."
                )
            places.append({**place, "keeps_size": False})
        return places

    def _follow_loaded_states(self) -> None:
        position, lefts, is_resized = self._loop._position, [], False
        states = dict(zip(map(id, self._stateful), self._states))
        for part, limit in zip(position.parts, self._loop._combined_loader.limits or []):  # type: ignore[union-attr]
            left = None
            if isinstance(part, _IndexedPosition) and id(part) in states:
                left = part.note_loaded_state(states[id(part)], position.fraction)
            lefts.append(limit - position.consumed() if left is None else left)
            is_resized |= left is not None
        if is_resized:
            position.set_length(position.consumed() + position.combine(lefts))

    def _set_generators(self) -> None:
        for part, states in zip(self._loop._position.parts, self.own.get("generators", [])):
            part.set_generators(states)

    def load_in_mid_epoch(self) -> None:
        assert self._loop._combined_loader is not None
        states = list(self._states)
        for index, part in enumerate(self._stateful[: len(states)]):
            if isinstance(part, _IndexedPosition) and self.has_places:
                states[index] = _without_order(states[index])
        self._loop._combined_loader._load_state_dicts(states)

    def load_between_epochs(self, pass_has_run: bool) -> None:
        loop, has_generators = self._loop, "generators" in self.own
        assert loop._combined_loader is not None
        if self._states and len(self._states) != len(self._stateful):
            loop._combined_loader._load_state_dicts(self._states)  # raises
        for part, state in zip(self._stateful, self._states):
            if not (has_generators and isinstance(part, _IndexedPosition)):  # they are all that its next order needs
                _load_between_passes(part.loader, state, loop.max_batches if pass_has_run else None)
        if pass_has_run:
            _end_restored_passes(loop._combined_loader)
        for part in loop._position.parts if has_generators and pass_has_run else ():
            # an iterator that the loader keeps draws numbers when it is made, and the uninterrupted run had one
            if isinstance(part, _StatefulPosition):
                part.loader.state_dict()
            elif isinstance(part, _IndexedPosition) and (part.loader.persistent_workers or part in self._stateful):
                iter(part.loader)
        self._set_generators()

    def start(self, fetcher: Any) -> None:
        """Creates the iterator, behind the batch that had been read ahead."""
        held = self.own.get("read_ahead", []) if self.is_own and self._loop.max_batches == math.inf else []
        if not held:
            iter(fetcher)
            own = self.own.get("places", []), self.own.get("generators", [])
            for part, place, states in zip(self._loop._position.parts, *own):
                if not place.get("is_drawn", True):  # they were saved after `iter()` had drawn a seed from them
                    part.set_generators(states)
            return
        depth, fetcher.prefetch_batches = fetcher.prefetch_batches, 0
        iter(fetcher)
        fetcher.prefetch_batches, fetcher.batches = depth, [(batch, 0, 0) for batch in held]
        self._loop._position.states.fetched += len(held)
        self._loop._position.ahead = len(held)


def _is_resized(part: _Position, place: _Place) -> bool:
    if isinstance(part, _IndexedPosition):
        return not place["keeps_size"] and tuple(place.get("cut", part.cut)) != part.cut
    return isinstance(part, _StatefulPosition) and place.get("size", part.place()["size"]) != part.place()["size"]
