# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds what iterating over data changes: the attributes of loaders and samplers, and random generators.

It works on attributes instead of ``state_dict()``, because loading a state ends a loader's running iterator.

"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Optional

from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import lightning.pytorch as pl
from lightning.fabric.utilities.distributed import _DatasetSamplerWrapper
from lightning.pytorch.utilities._state.rng import _is_generator
from lightning.pytorch.utilities._state.serialize import _is_numpy
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities._state.walk import _is_state, _Node, _roots, _walk

_ITERATED_TYPES = (DataLoader, Sampler, IterableDataset, _DatasetSamplerWrapper)
_ITERATED_ATTRIBUTES = ("sampler", "batch_sampler", "loader", "_sampler")
_NOT_SEARCHED = ("_iterator", "next_iter_state", "__pl_")  # the run's own iterator, and saved data
_MAX_COPIED_ITEMS = 1_000_000  # a longer list is taken for data, which does not change
_MAX_SEARCHED_ITEMS = 64  # a longer list is not searched for more loaders and generators


def _walk_data(roots: dict[str, Any], with_datasets: bool = True) -> Iterator[_Node]:
    """Walks through loaders and datasets too, and through the functions that transform and collate their samples."""

    def includes(node: _Node) -> bool:
        kind = type(node.value)
        if issubclass(kind, (type, ModuleType, pl.Trainer, pl.LightningModule, pl.LightningDataModule)):
            return False
        if isinstance(node.key, str) and node.key.startswith(_NOT_SEARCHED):
            return False
        if issubclass(kind, Dataset):
            return with_datasets or issubclass(kind, _DatasetSamplerWrapper)
        return _is_state(node) or callable(node.value) or hasattr(kind, "__iter__")

    return _walk(_roots(roots), includes, max_items=_MAX_SEARCHED_ITEMS)


def _keep_data(snapshot: _Snapshot, *roots: Any, are_iterated: bool = False, with_datasets: bool = True) -> None:
    """Keeps all that iterating can change in what ``roots`` hold.

    ``are_iterated`` says that each is a loader.

    """
    for node in _walk_data({str(index): root for index, root in enumerate(roots)}, with_datasets):
        value = node.value
        holder = node.holder
        if _is_generator(value):
            snapshot.keep(value)
        elif holder is None or not _is_iterated(holder, are_iterated):
            continue
        elif type(value) in (list, dict, deque, set) and len(value) <= _MAX_COPIED_ITEMS:
            snapshot.keep_items(value)
        elif _may_be_an_order(node, holder):
            (snapshot.keep if isinstance(value, Tensor) else snapshot.keep_items)(value)


@contextmanager
def _leaving_untouched(*samplers: Any) -> Iterator[None]:
    """Puts samplers and the global generators back afterwards."""
    before = _Snapshot()
    before.keep_rng_state()
    _keep_data(before, *samplers, are_iterated=True, with_datasets=False)
    yield
    before.restore()


def _generators_of(roots: dict[str, Any]) -> dict[str, Any]:
    """Returns the random generators that ``roots`` hold, by path."""
    return {node.path: node.value for node in _walk_data(roots) if _is_generator(node.value)}


def _is_iterated(node: Optional[_Node], roots_are: bool) -> bool:
    """Returns whether it is a loader, a sampler or an iterable dataset, whose attributes hold its position."""
    if node is None:
        return False
    kind = type(node.value)
    is_data = issubclass(kind, Dataset) or (hasattr(kind, "__iter__") and not issubclass(kind, Module))
    if issubclass(kind, _ITERATED_TYPES) or (is_data and hasattr(kind, "load_state_dict")):
        return True
    if node.owner is None:
        return roots_are
    return node.key in _ITERATED_ATTRIBUTES and _is_iterated(node.holder, roots_are)


def _may_be_an_order(node: _Node, holder: _Node) -> bool:
    """Returns whether it is an array that a sampler may shuffle or update in place."""
    value = node.value
    if isinstance(holder.value, (Dataset, DataLoader)) or any(n.key == "data_source" for n in (node, *node.owners())):
        return False
    return value.flags.writeable if _is_numpy(value) else isinstance(value, Tensor) and not value.requires_grad
