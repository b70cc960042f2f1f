# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Shares the rest of an indexed epoch among another number of ranks."""

from itertools import chain, cycle, islice, zip_longest
from typing import Any, Optional

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.loops._data.order import _inner, _order_from
from lightning.pytorch.loops._data.position import _Place


def _recipe(sampler: Any) -> dict[str, Any]:
    """What it takes to draw a sampler's order where the Trainer has put another sampler in its place."""
    recipe: dict[str, Any] = {"kind": type(_inner(sampler)).__name__, "length": None}
    if type(sampler) in (DistributedSampler, DistributedSamplerWrapper):
        shards = {
            "shuffle": sampler.shuffle,
            "seed": sampler.seed,
            "epoch": sampler.epoch,
            "count": sampler.num_replicas,
        }
        recipe.update(shards=shards, length=len(sampler.dataset))
    return recipe


def _whole_order(place: _Place, loader: DataLoader, sampler: Any) -> Optional[list[int]]:
    """The order before it was shared among ranks."""
    recipe, origin = place["sampler"], place["origin"]
    inner, length = _inner(sampler), recipe["length"] or place["length"]
    if recipe["kind"] in ("DistributedSampler", "SequentialSampler", "range"):
        return list(range(length))
    if type(inner).__name__ != recipe["kind"]:
        if recipe["kind"] != "RandomSampler" or length != place["samples"]:
            return None
        inner = RandomSampler(range(length), generator=torch.Generator() if origin["own_generator"] else None)
    order = _order_from(origin, loader, inner)
    return None if order is None else list(order.indices_from(0))


def _unseen(places: list[_Place], world_size: int, loader: DataLoader, sampler: Any) -> Optional[list[int]]:
    """The indices that no rank has consumed.

    ``places`` has one for each rank that was saved.

    """
    first = places[0]
    if all(isinstance(place.get("indices"), torch.Tensor) for place in places) and len(places) == world_size:
        rows = zip_longest(*(place["indices"].tolist() for place in places))
        return [index for index in chain.from_iterable(rows) if index is not None]
    if "origin" not in first or "sampler" not in first or (order := _whole_order(first, loader, sampler)) is None:
        return None
    shards = first["sampler"].get("shards")
    if shards is None or shards["count"] != world_size:
        return order[first["consumed"] : first["end"]] if world_size == 1 else None
    shuffler = DistributedSampler(order, 1, 0, shards["shuffle"], shards["seed"])  # type: ignore[arg-type,var-annotated]
    shuffler.set_epoch(shards["epoch"])
    return [order[position] for position in shuffler][first["consumed"] * world_size : first["end"] * world_size]


def _own_share(unseen: list[int], rank: int, ranks: int) -> torch.Tensor:
    """Pads as a distributed sampler does, so that all ranks have the same number of batches."""
    padded = unseen + list(islice(cycle(unseen), -len(unseen) % ranks))
    return torch.tensor(padded[rank::ranks], dtype=torch.int64)
