# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The checkpoint key ``position``.

docs/maintaining.md gives its format.

"""

from typing import TYPE_CHECKING, Any, Optional

import torch

from lightning.fabric.utilities.distributed import _distributed_is_initialized
from lightning.pytorch.utilities._batch import _fields
from lightning.pytorch.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KEY, _VERSION = "position", 1


def _make_record(trainer: "pl.Trainer", own: dict[str, Any], **shared: Any) -> dict[str, Any]:
    return {
        _KEY: {"version": _VERSION, "world_size": trainer.world_size, "ranks": {trainer.global_rank: own}, **shared}
    }


def _gather_ranks(trainer: "pl.Trainer", checkpoint: dict[str, Any]) -> None:
    """Adds the other ranks' positions.

    After an exception they may never come, so this rank's has to do.

    """
    record = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get(_KEY)
    if record is None or trainer.world_size == 1 or trainer.interrupted or not _distributed_is_initialized():
        return
    ranks: list[Any] = [None] * trainer.world_size
    torch.distributed.all_gather_object(ranks, record["ranks"])
    record["ranks"] = {rank: own for part in ranks for rank, own in part.items()}


def _read_record(loop_state: dict[str, Any]) -> Optional[dict[str, Any]]:
    for key in (_KEY, "reload"):
        if key in loop_state and loop_state[key]["version"] > _VERSION:
            raise MisconfigurationException(
                f"The checkpoint describes the position in the data in format {loop_state[key]['version']}, and this"
                f" release reads format {_VERSION}. Upgrade Lightning to resume from it."
            )
    return _from_reload_key(loop_state["reload"]) if "reload" in loop_state else loop_state.get(_KEY)


def _from_reload_key(old: dict[str, Any]) -> dict[str, Any]:
    """Migrates the key of 2.6.6+tuner.1, which describes the batch of the reload and not that of the checkpoint."""

    def place(part: dict[str, Any]) -> dict[str, Any]:
        if (order := part["order"]) is None:
            return {"share": part["share"], "anchor": part["anchor"]}
        return {**order, "cut": (order["size"], order["drop_last"]), "is_own_order": False, "anchor": old["batch"]}

    ranks = {
        i: {"batches": own["batches"], "places": list(map(place, own["parts"]))} for i, own in enumerate(old["ranks"])
    }
    return {"world_size": old["world_size"], "ranks": ranks, "reloaded": True, "reload_is_pending": old["pending"]}


def _moved_on(place: dict[str, Any], consumed: int, share_per_batch: float) -> dict[str, Any]:
    """Brings a migrated place up to the batch of the checkpoint."""
    if "anchor" not in place:
        return place
    batches = consumed - place["anchor"]
    if "share" in place:
        return {"share": place["share"] + batches * share_per_batch, "share_per_batch": share_per_batch}
    samples = batches * place["size"]
    rest = {"indices": place["indices"][samples:]} if "indices" in place else {}
    return {**place, **rest, "consumed": place["consumed"] + samples}


def _is_plain_data(value: Any) -> bool:
    """Whether it loads with ``weights_only=True``."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain_data, (*(value if isinstance(value, dict) else ()), *(_fields(value) or {}).values())))
    return value is None or type(value) in (torch.Tensor, str, int, float, bool)
