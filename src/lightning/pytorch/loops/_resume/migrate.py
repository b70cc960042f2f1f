# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Brings the keys that earlier releases have added to a checkpoint into their present formats."""

import math
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning.pytorch.utilities._state.records import _damaged
from lightning.pytorch.utilities._state.serialize import _encode, _fingerprint

_RENAMED = {
    "consumed": "samples_consumed",
    "samples": "dataset_length",
    "head": "first_indices",
    "tail": "last_indices",
}


def _migrate(checkpoint: dict[str, Any]) -> None:
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    keys = loop.get("state_dict", {})
    try:
        if "reload" in keys:
            keys["position"] = _from_reload(
                keys.pop("reload"), loop["epoch_loop.batch_progress"]["current"]["processed"]
            )
        if keys.get("position", {}).get("version") == 1:
            _position_to_version_2(keys["position"])
        if keys.get("position", {}).get("version") == 2:
            _position_to_version_3(keys["position"])
        if "position" in keys and "counters" not in keys["position"]:
            trackers = (loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]["current"])
            keys["position"]["counters"] = [found[name] for found in trackers for name in ("processed", "completed")]
        runs = (rank.get("run", {}) for rank in keys.get("position", {}).get("ranks", {}).values())
        stages = [stage for run in runs for stage in run.get("part_sizes", {}).values()]
        for record in (keys.get("micro_batch_size", {}), *stages):
            _to_four_levels(record)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _damaged("position", f"of an earlier release could not be read ({error!r})") from error


def _from_reload(old: dict[str, Any], batches: int) -> dict[str, Any]:
    """Converts the key ``reload``, which describes the batch of the reload and not that of the checkpoint."""

    def place(old_place: dict[str, Any]) -> dict[str, Any]:
        if (order := old_place.get("order")) is None:
            return {"share": old_place["share"], "later_batches": batches - old_place["anchor"]}
        samples = (batches - old["batch"]) * order["size"]
        indices = None if order.get("indices") is None else order["indices"][samples:]
        moved = {"consumed": order["consumed"] + samples, "indices": indices}
        return {**order, **moved, "cut": (order["size"], order["drop_last"]), "is_own_order": False}

    ranks = [{"batches": own["batches"], "places": list(map(place, own["parts"]))} for own in old["ranks"]]
    return {**old, "ranks": dict(enumerate(ranks)), "reloaded": True, "reload_is_pending": old["pending"]}


def _position_to_version_2(record: dict[str, Any]) -> None:
    record["version"] = 2
    for rank in record["ranks"].values():
        for place in (*rank.get("places", ()), *rank.get("places_for_other_ranks", ())):
            if "cut" in place:
                place["batch_size"], place["drop_last"] = place.pop("cut")
                place.update({new: place.pop(old) for old, new in _RENAMED.items() if old in place})
        if (run := rank.get("run")) is not None:  # all its metrics went to the accelerator
            encoded = list(map(_encode, run["logged"]["metrics"]))
            run["logged"]["metrics"] = apply_to_collection(
                encoded, Tensor, lambda own: {"kind": "device", "items": own}
            )


def _position_to_version_3(record: dict[str, Any]) -> None:
    """Converts the three forms that version 2 had for a sampler's place into one."""
    record["version"] = 3
    for rank in record["ranks"].values():
        for place in (*rank.get("places", ()), *rank.get("places_for_other_ranks", ())):
            consumed = place.get("samples_consumed")
            if (indices := place.get("indices")) is not None:
                listed = indices.tolist() if isinstance(indices, Tensor) else indices
                place.update(indices=listed if isinstance(listed, dict) else _encode(listed), first_listed=consumed)
            elif consumed is not None and "origin" in place:
                first = place.get("first_indices", [])
                stop = place["length"] if "order_fingerprint" in place else len(first)
                place.update(
                    start=place["origin"], fingerprint=(0, stop, place.get("order_fingerprint", _fingerprint(first)))
                )
            elif "pass_start" in place:
                random = {"global": place["pass_start"]["random"], "own": {}}
                place["start"] = {**place["pass_start"], "random": random}
                # the sampler's saved state is from later in the pass than this, so it must not be loaded
                place.update(fingerprint=(max(consumed - 8, 0), consumed, place["last_indices"]), is_own_order=False)


def _to_four_levels(record: dict[str, Any]) -> None:
    """Converts what ``micro_batch_size`` has learned of activation checkpointing and offloading."""
    if "recompute_from" in record:  # which was the only level at first
        record["ladder"] = {"failed_from": [record.pop("recompute_from") or math.inf] + [math.inf] * 3}
    failed_from = record.get("ladder", {}).get("failed_from", [])
    if len(failed_from) == 7:  # three of them offloaded only a share of the activations
        del failed_from[2:5]
