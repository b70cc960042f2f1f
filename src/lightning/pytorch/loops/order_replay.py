"""Notes where a sampler's order came from, so that a checkpoint can replay it without listing the indices."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, Optional

import torch
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

_TORCHDATA_SAMPLERS = "torchdata.stateful_dataloader.sampler"
_KNOWN = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler, DistributedSampler)


def _is_torchdata(sampler: Any, name: str) -> bool:
    return (type(sampler).__module__, type(sampler).__name__) == (_TORCHDATA_SAMPLERS, name)


def _unwrap(sampler: Any) -> Any:
    return sampler.dataset._sampler if type(sampler) is DistributedSamplerWrapper else sampler


def _draws_in_iter(sampler: Any) -> bool:
    """Whether the order is drawn by ``iter()``. The other samplers draw it with their first index."""
    return type(sampler) is DistributedSamplerWrapper or _is_torchdata(sampler, "RandomSampler")


def _capture_origin(sampler: Any) -> Optional[dict[str, Any]]:
    """The random state from which ``sampler`` is about to draw, or ``None`` if that does not settle its order."""
    source = _unwrap(sampler)
    if type(source) not in _KNOWN and not _is_torchdata(source, "RandomSampler"):
        return None
    generator = getattr(source, "generator", None)
    if generator is None:
        return {"own_generator": False, "state": torch.get_rng_state()}
    if hasattr(source, "data_source") and (source.replacement or len(source) > len(source.data_source)):
        return None  # it draws as it goes, from a generator that others may use in between
    return {"own_generator": True, "state": generator.get_state()}


def _replay(sampler: Any, origin: dict[str, Any]) -> Optional[Iterator[Any]]:
    """Iterates over ``sampler`` as from ``origin``, and leaves the global random state alone."""
    generator = getattr(_unwrap(sampler), "generator", None)
    if origin["own_generator"] != (generator is not None):
        return None
    with torch.random.fork_rng(devices=[]):
        (generator or torch.default_generator).set_state(origin["state"].cpu())
        indices = iter(sampler)
        return chain(list(islice(indices, 1)), indices)
