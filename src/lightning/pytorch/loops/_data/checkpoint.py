# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Writes the position in the epoch into the fit loop's state."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.position import _Place, _Position
from lightning.pytorch.loops._data.record import _is_plain_data, _make_record
from lightning.pytorch.loops._data.stateful import _batch_size
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


class _Moment(NamedTuple):
    """Where the loaders stood, and the batches that had been read from them and not trained on."""

    places: list[_Place]
    generators: list[list[Any]]
    read_ahead: list[Any]


def _batches_read_ahead(loop: "_FitLoop") -> list[Any]:
    return [batch for batch, *_ in getattr(loop._data_fetcher, "batches", ())]


def _present_moment(loop: "_FitLoop", read_ahead: list[Any]) -> _Moment:
    position = loop._position
    position.ahead, before = len(read_ahead), position.ahead
    try:
        return _Moment(position.places(), [part.generator_states() for part in position.parts], deepcopy(read_ahead))
    finally:
        position.ahead = before


def _save_position(loop: "_FitLoop") -> dict[str, Any]:
    """The stateful loaders' states, and the key ``position`` where those do not say it all."""
    position, trainer, batches = loop._position, loop.trainer, loop.epoch_loop.batch_progress
    if loop._combined_loader is None:
        return {}
    if [id(part.loader) for part in position.parts] != list(map(id, loop._combined_loader.flattened)):
        return {"combined_loader": states} if (states := loop._combined_loader._state_dicts()) else {}
    stateful = [part for part in position.parts if isinstance(part.loader, _Stateful)]
    is_in_batch = batches.current.ready > batches.current.processed or trainer.interrupted
    is_under_way = batches.current.ready > 0 and (is_in_batch or not batches.is_last_batch)
    moment = position.exact and position.exact.earlier_moment()
    read_ahead = moment.read_ahead if moment else _kept_read_ahead(loop, bool(stateful))
    states = position.states.states_at(position.consumed() + len(read_ahead))

    own: dict[str, Any] = {"read_ahead": read_ahead} if read_ahead else {}
    needs_places = position.exact is not None or position.was_reloaded
    needs_places |= any(_state_falls_short(part, is_under_way, is_in_batch) for part in stateful)
    if states and trainer.world_size > 1:
        own["states"] = states
    if needs_places or (states and trainer.world_size > 1):
        now = moment or _present_moment(loop, read_ahead)
        places = [part.to_plain_data(place) for part, place in zip(position.parts, now.places)]
        if needs_places:
            # finding a custom sampler's order has let it draw the rest of its pass
            generators = moment.generators if moment else [part.generator_states() for part in position.parts]
            own.update(batches=loop.max_batches, places=places, generators=generators)
        else:
            own["places_for_other_ranks"] = places
    if position.exact is not None:
        own["run"] = position.exact.state_dict()
    saved: dict[str, Any] = {"combined_loader": states} if states else {}
    if own:
        saved.update(
            _make_record(trainer, own, reloaded=position.was_reloaded, reload_is_pending=position.reload_is_pending)
        )
    return saved


def _state_falls_short(part: _Position, is_under_way: bool, is_in_batch: bool) -> bool:
    if isinstance(part, _IndexedPosition):
        return part.is_detached or (is_under_way and is_in_batch)
    # how many batches are left at another batch size does not follow from a stream's state
    return is_under_way and _batch_size(part.loader) is not None and sized_len(part.loader) is not None


def _kept_read_ahead(loop: "_FitLoop", has_state: bool) -> list[Any]:
    """The prefetched batch, if no state from before it was taken, or if loading it again would draw other numbers."""
    position, batches = loop._position, _batches_read_ahead(loop)
    is_lost = has_state and not position.states.is_known_at(position.consumed())
    position.states.takes_every_state |= is_lost and position.exact is None
    is_dropped = has_state and position.reload_is_pending  # the new loader starts from the state before it
    if (is_lost or (position.exact is not None and not is_dropped)) and _is_plain_data(batches):
        return batches
    if is_lost:
        position.states.takes_every_state = True
        rank_zero_warn(
            "This checkpoint leaves out one batch, which had been read ahead and is not plain data. Later checkpoints"
            " of this run are exact. To avoid it, give the dataloader a `len()`, or save with `ModelCheckpoint`."
        )
    return []
