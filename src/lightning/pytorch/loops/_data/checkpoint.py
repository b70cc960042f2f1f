# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Writes the position in the epoch into the fit loop's state, and goes on from there."""

import math
from typing import TYPE_CHECKING, Any, Optional

from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.loader_state import _end_restored_passes, _load_between_passes
from lightning.pytorch.loops._data.position import _Position
from lightning.pytorch.loops._data.record import _is_plain_data, _make_record, _moved_on
from lightning.pytorch.loops._data.stateful import _batch_size, _share_per_batch, _StatefulPosition
from lightning.pytorch.utilities._loader_internals import _without_order
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


def _save_position(loop: "_FitLoop") -> dict[str, Any]:
    """The stateful loaders' states, and the key ``position`` where those do not say it all."""
    position, trainer, batches = loop._position, loop.trainer, loop.epoch_loop.batch_progress
    if loop._combined_loader is None:
        return {}
    consumed = position.consumed()
    states = position.states.states_at(consumed)
    saved: dict[str, Any] = {"combined_loader": states} if states else {}
    if [id(part.loader) for part in position.parts] != list(map(id, loop._combined_loader.flattened)):
        return saved

    stateful = [part for part in position.parts if isinstance(part.loader, _Stateful)]
    is_in_batch = batches.current.ready > batches.current.processed or trainer.interrupted
    is_under_way = batches.current.ready > 0 and (is_in_batch or not batches.is_last_batch)
    own: dict[str, Any] = {}
    if position.was_reloaded or any(_state_falls_short(p, is_under_way, is_in_batch) for p in stateful):
        places = zip(position.parts, position.places())
        own = {"batches": loop.max_batches, "places": [part.to_plain_data(place) for part, place in places]}
    if states and not position.states.is_known_at(consumed):
        own.update(_read_ahead(loop))
    if states and trainer.world_size > 1:
        own["states"] = states
    if not own:
        return saved
    shared = {"reloaded": position.was_reloaded, "reload_is_pending": position.reload_is_pending}
    return {**saved, **_make_record(trainer, own, **shared)}


def _state_falls_short(part: _Position, is_under_way: bool, is_in_batch: bool) -> bool:
    if isinstance(part, _IndexedPosition):
        return part.is_detached or (is_under_way and is_in_batch)
    # how many batches are left at another batch size does not follow from a stream's state
    return is_under_way and _batch_size(part.loader) is not None and sized_len(part.loader) is not None


def _read_ahead(loop: "_FitLoop") -> dict[str, Any]:
    """The batch that was prefetched past a checkpoint that could not be foreseen."""
    loop._position.states.takes_every_state = True
    batches = [batch for batch, *_ in loop._data_fetcher.batches]  # type: ignore[union-attr]
    if _is_plain_data(batches):
        return {"read_ahead": batches}
    rank_zero_warn(
        "This checkpoint leaves out one batch, which had been read ahead and is not plain data. Later checkpoints of"
        " this run are exact. To avoid it, give the dataloader a `len()`, or save with `ModelCheckpoint`."
    )
    return {}


class _SavedPosition:
    """This rank's share of a checkpoint's position."""

    def __init__(self, loop: "_FitLoop", record: Optional[dict[str, Any]], states: list[Any]) -> None:
        self._loop, self._record = loop, record or {}
        ranks = self._record.get("ranks", {0: {}})
        self._is_own = (
            self._record.get("world_size", 1) == loop.trainer.world_size and loop.trainer.global_rank in ranks
        )
        self.own: dict[str, Any] = ranks[loop.trainer.global_rank if self._is_own else min(ranks)]
        self._states = self.own.get("states", states)

    @property
    def has_places(self) -> bool:
        return "places" in self.own

    def find_rest(self, batches_remain: bool) -> None:
        """Places the loaders in the epoch that was under way, and gives it the length that is left."""
        loop, position, trainer = self._loop, self._loop._position, self._loop.trainer
        position.was_reloaded = self._record.get("reloaded", False)
        position.reload_is_pending |= self._record.get("reload_is_pending", False)
        position.states.takes_every_state |= position.was_reloaded and loop.max_batches == math.inf
        if not batches_remain:
            position.set_length(self.own["batches"])
            return
        if not self.has_places:
            self._follow_loaded_states()
            return
        if self._record["world_size"] != trainer.world_size:
            raise MisconfigurationException(
                f"The checkpoint was saved in mid-epoch on {self._record['world_size']} process(es), and the rest of"
                f" that epoch cannot be shared among {trainer.world_size}. Resume with the same world size, or from a"
                " checkpoint saved at the end of an epoch."
            )
        consumed, places = position.consumed(), []
        for part, place in zip(position.parts, self.own["places"]):
            place = _moved_on(place, consumed, _share_per_batch(part.loader))
            # another rank's sampler gives other indices from the same origin
            places.append({**place, "keeps_size": position.was_reloaded, **({} if self._is_own else {"head": []})})
            if isinstance(part, _IndexedPosition):
                part.set_generators(place)
        left, reasons = position.go_on_from(places)
        if any(_Position.obstacle not in reason for reason in reasons):
            rank_zero_warn(
                f"The order of this epoch could not be replayed from the checkpoint ({'; '.join(reasons)}), so the"
                " training dataloader starts from its first sample. To keep the order, define the dataset, the sampler"
                " and its seed as they were."
            )
        is_resized = any(map(_is_resized, position.parts, places))
        length = consumed + left if is_resized and not reasons else self.own["batches"]
        if length != loop.max_batches:
            position.set_length(length)

    def _follow_loaded_states(self) -> None:
        position, lefts, is_resized = self._loop._position, [], False
        states = dict(zip(map(id, self._stateful), self._states))
        for part, limit in zip(position.parts, self._loop._combined_loader.limits or []):  # type: ignore[union-attr]
            is_known = isinstance(part, _IndexedPosition) and id(part) in states
            left = part.note_loaded_state(states[id(part)], position.fraction) if is_known else None
            lefts.append(limit - position.consumed() if left is None else left)
            is_resized |= left is not None
        if is_resized:
            position.set_length(position.consumed() + position.combine(lefts))

    @property
    def _stateful(self) -> list[_Position]:
        return [part for part in self._loop._position.parts if isinstance(part.loader, _Stateful)]

    def load_in_mid_epoch(self) -> None:
        assert self._loop._combined_loader is not None
        states = list(self._states)
        for index, part in enumerate(self._stateful[: len(states)]):
            if isinstance(part, _IndexedPosition) and self.has_places:
                states[index] = _without_order(states[index])
        self._loop._combined_loader._load_state_dicts(states)

    def load_between_epochs(self, pass_has_run: bool) -> None:
        loop, position = self._loop, self._loop._position
        assert loop._combined_loader is not None
        places = dict(zip(map(id, position.parts), self.own.get("places", [])))
        if self._states and len(self._states) != len(self._stateful):
            loop._combined_loader._load_state_dicts(self._states)  # raises
        for part, state in zip(self._stateful, self._states):
            if "generators" not in places.get(id(part), {}):  # which are all that the next order depends on
                _load_between_passes(part.loader, state, loop.max_batches if pass_has_run else None)
        if pass_has_run:
            _end_restored_passes(loop._combined_loader)
        for part in position.parts:
            if isinstance(part, _IndexedPosition):
                part.set_generators(places.get(id(part), {}))

    def put_back_read_ahead(self, fetcher: Any) -> None:
        if self._is_own and fetcher.length is None and (batches := self.own.get("read_ahead")):
            fetcher.batches[:0] = [(batch, 0, 0) for batch in batches]
            fetcher.done = False
            self._loop._position.states.shift(len(batches))


def _is_resized(part: _Position, place: dict[str, Any]) -> bool:
    if isinstance(part, _IndexedPosition):
        return not place["keeps_size"] and tuple(place.get("cut", part.cut)) != part.cut
    return isinstance(part, _StatefulPosition) and place.get("size", part.place()["size"]) != part.place()["size"]
