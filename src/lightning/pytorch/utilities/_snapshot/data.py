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

import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Optional

from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import lightning.pytorch as pl
from lightning.fabric.utilities.distributed import _DatasetSamplerWrapper
from lightning.pytorch.utilities._plain_data import _is_numpy
from lightning.pytorch.utilities._snapshot.generators import _is_generator
from lightning.pytorch.utilities._snapshot.snapshot import _Snapshot

_ITERATED_TYPES = (DataLoader, Sampler, IterableDataset, _DatasetSamplerWrapper)
_ITERATED_ATTRIBUTES = ("sampler", "batch_sampler", "loader", "_sampler")
_NOT_SEARCHED = ("_iterator", "next_iter_state")  # the run's own iterator, which no one else gets, and saved data
_MAX_COPIED_ITEMS = 1_000_000  # a longer list is taken for data, which does not change
_MAX_SEARCHED_ITEMS = 64  # a longer list is not searched for more loaders and generators
_MAX_PLAIN_OBJECTS = 4  # in a row. That reaches the generator of a transform in a pipeline in a pipeline


def _keep_data(snapshot: _Snapshot, *roots: Any, are_iterated: bool = False, with_datasets: bool = True) -> None:
    """Keeps all that iterating can change in what ``roots`` hold.

    ``are_iterated`` says that each is a loader.

    """
    for value in _DataWalker(with_datasets).over(roots, are_iterated):
        if _is_numpy(value):
            snapshot.on_restore(partial(value.__setitem__, ..., value.copy()))
        elif _is_generator(value) or isinstance(value, Tensor):
            snapshot.keep(value)
        else:
            snapshot.keep_items(value)


def _generators_of(*roots: Any) -> list[Any]:
    """Returns the random generators that ``roots`` hold, in the same order for objects that are built alike."""
    return list(filter(_is_generator, _DataWalker(with_datasets=True).over(roots, are_iterated=False)))


class _DataWalker:
    """Yields generators, and the containers in which a loader, sampler or stream keeps its position."""

    def __init__(self, with_datasets: bool) -> None:
        self._with_datasets = with_datasets
        self._seen: dict[int, Any] = {}

    def over(self, roots: Any, are_iterated: bool) -> Iterator[Any]:
        for root in roots:
            yield from self._visit(root, is_iterated=are_iterated, is_owned=False, depth=0)

    def _visit(self, value: Any, is_iterated: bool, is_owned: bool, depth: int) -> Iterator[Any]:
        if id(value) in self._seen or isinstance(value, (pl.Trainer, pl.LightningModule, pl.LightningDataModule)):
            return
        self._seen[id(value)] = value
        if _is_generator(value):
            yield value
        elif isinstance(value, (list, tuple, dict, deque, set)):
            if is_owned and type(value) in (list, dict, deque, set) and len(value) <= _MAX_COPIED_ITEMS:
                yield value
            is_sampler = inspect.isfunction(type(value).__iter__)  # iterating would run the user's code
            if len(value) <= _MAX_SEARCHED_ITEMS and not is_sampler:
                for item in list(value.values() if isinstance(value, dict) else value):
                    yield from self._visit(item, False, is_owned, depth)
        elif (attributes := _attributes(value)) is not None:
            is_iterated = is_iterated or isinstance(value, _ITERATED_TYPES) or _has_position(value)
            if isinstance(value, Dataset) and not (self._with_datasets or isinstance(value, _DatasetSamplerWrapper)):
                return
            depth = 0 if is_iterated or isinstance(value, Dataset) else depth + (not isinstance(value, Module))
            if is_iterated and attributes is getattr(value, "__dict__", None):
                yield attributes
            for name, item in list(attributes.items()) if depth <= _MAX_PLAIN_OBJECTS else ():
                if is_iterated and not isinstance(value, (Dataset, DataLoader)) and _may_be_an_order(name, item):
                    yield item
                elif name not in _NOT_SEARCHED and not name.startswith("__pl_"):
                    yield from self._visit(item, is_iterated and name in _ITERATED_ATTRIBUTES, is_iterated, depth)


def _may_be_an_order(name: str, value: Any) -> bool:
    """Returns whether it is an array that a sampler may shuffle or update in place."""
    if _is_numpy(value):
        return value.ndim > 0 and value.flags.writeable and name != "data_source"
    return isinstance(value, Tensor) and not value.requires_grad and name != "data_source"


def _has_position(value: Any) -> bool:
    kind = type(value)
    is_data = isinstance(value, Dataset) or (hasattr(kind, "__iter__") and not isinstance(value, Module))
    return is_data and hasattr(kind, "load_state_dict")


def _attributes(value: Any) -> Optional[dict[str, Any]]:
    """Returns an object's attributes.

    A transform or a ``collate_fn`` may also be a function with values bound to it.

    """
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return {"owner": value.__self__}
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable that is not assigned yet
            return {str(index): cell.cell_contents for index, cell in enumerate(value.__closure__ or ())}
    if inspect.isclass(value) or inspect.ismodule(value):
        return None
    try:
        return object.__getattribute__(value, "__dict__")  # without waking a proxy's `__getattr__`
    except AttributeError:
        return None
