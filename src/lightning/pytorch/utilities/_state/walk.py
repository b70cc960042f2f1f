# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Walks through all that some objects hold.

Snapshots, comparisons and fingerprints are built on this walk.

"""

import io
from collections import OrderedDict, deque
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import Sampler

import lightning.pytorch as pl
from lightning.pytorch.utilities._compat.torch import _REGISTRIES

_ATTRIBUTES = object()  # the key under which an object holds its `__dict__`
_MISSING = object()  # the value of a field that is not set
_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
_CONTAINERS = (OrderedDict, dict, list, deque, set, tuple)
_MAX_ITEMS = 2**16  # a longer container is taken for data, and its items are not looked into
_LIGHTNING = __name__.partition(".")[0]
_CODE = (type, ModuleType, FunctionType, MethodType, partial)
_THREADING = {"_thread", "threading", "_queue", "queue", "concurrent", "multiprocessing"}
# the objects of these packages are no state of a step: the Trainer, loggers, datasets, optimizers, files and so on
_MACHINERY = {_LIGHTNING, "torch", "_io", "logging", "pathlib", "enum", "_weakrefset", "weakref"}
_cached_by_type: Callable[[Callable], Callable] = lru_cache(maxsize=1024)


@dataclass(eq=False, slots=True)
class _Node:
    """Holds a value, and where the walk has found it."""

    value: Any
    owner: Optional["_Node"]  # `None` for a root
    key: Any  # under which the owner holds it, or the name of a root
    is_shared: bool = False  # another thread may change it, since it belongs to an object with a lock or a queue

    @property
    def path(self) -> str:
        """The value's name as a user would write it, such as ``encoder.cache['keys']``."""
        if self.owner is None:
            return self.key
        if self.holds_attributes:
            return self.owner.path
        if self.owner.holds_attributes or _container_type(type(self.owner.value)) is None:
            return f"{self.owner.path}.{self.key}".lstrip(".")
        if type(self.key) in _SCALARS:
            return f"{self.owner.path}[{self.key!r}]"
        index = next((index for index, key in enumerate(self.owner.value) if key is self.key), "?")
        return f"{self.owner.path}[key {index}]"

    @property
    def holds_attributes(self) -> bool:
        """Whether it is an object's ``__dict__``, or a module's dict of parameters, buffers or submodules."""
        is_in_attributes = self.owner is not None and self.owner.key is _ATTRIBUTES
        return self.key is _ATTRIBUTES or (is_in_attributes and self.key in _REGISTRIES)

    def owners(self) -> Iterator["_Node"]:
        """Yields the nodes that lead to this one, the nearest first."""
        owner = self.owner
        while owner is not None:
            yield owner
            owner = owner.owner

    @property
    def holder(self) -> Optional["_Node"]:
        """The nearest object that holds it, through any containers."""
        return next((owner for owner in self.owners() if _container_type(type(owner.value)) is None), None)


def _list_names(paths: Collection[str], shown: int = 1) -> str:
    names = ", ".join(f"`{path}`" for path in sorted(paths)[:shown])
    return names + (f" and {len(paths) - shown} more" if len(paths) > shown else "")


def _roots(values: dict[str, Any]) -> list[_Node]:
    return [_Node(value, None, name) for name, value in values.items() if type(value) not in _SCALARS]


def _is_state(node: _Node) -> bool:
    """Returns ``False`` for code, and for machinery such as the Trainer, a logger, a dataset or a file."""
    return _is_state_type(type(node.value))


def _walk(
    starts: Iterable[_Node],
    includes: Callable[[_Node], bool] = _is_state,
    known: Container[int] = (),
    max_items: float = _MAX_ITEMS,
) -> Iterator[_Node]:
    """Yields ``starts`` and all that they hold, each object once and before its contents.

    Numbers and strings are left out, since they cannot change.

    Args:
        starts: Where to begin.
        includes: Says which nodes are yielded and looked into.
        known: The ids of objects to leave out, along with what they hold.
        max_items: The length of the longest container that is looked into.

    """
    seen: dict[int, Any] = {}
    waiting = list(starts)[::-1]
    while waiting:
        node = waiting.pop()
        if id(node.value) in seen or not includes(node):
            continue
        seen[id(node.value)] = node.value
        yield node
        waiting += [
            _Node(value, node, key, node.is_shared or (key is _ATTRIBUTES and _is_for_threads(node)))
            for key, value in reversed(_children(node.value, max_items))
            if type(value) not in _SCALARS and id(value) not in known
        ]


def _children(value: Any, max_items: float = _MAX_ITEMS) -> list[tuple[Any, Any]]:
    """Returns the items, fields and attributes of an object, but not the items of a list of numbers or strings."""
    kind = type(value)
    container = _container_type(kind)
    children: list[tuple[Any, Any]] = []
    if container not in (None, set) and 0 < container.__len__(value) <= max_items:
        if issubclass(kind, dict):
            children += container.items(value)
        elif not _SCALARS.issuperset(map(type, container.__iter__(value))):
            children += enumerate(container.__iter__(value))
    if kind is container or kind is Tensor:
        return children
    children += [(name, field) for name in _field_names(value) if (field := _field(value, name)) is not _MISSING]
    if kind is FunctionType:
        return children + [(index, _field(cell, "cell_contents")) for index, cell in enumerate(value.__closure__ or ())]
    attributes = _field(value, "__dict__")
    return children + [(_ATTRIBUTES, attributes)] if isinstance(attributes, dict) else children


def _is_opaque_iterator(value: Any) -> bool:
    """Returns whether it is an iterator that cannot be restored, since no attribute holds its position."""
    is_iterator = hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)
    return is_iterator and not (_is_state_type(type(value)) and _children(value))


def _field_names(value: Any) -> Collection[str]:
    """Returns the attributes that an object keeps outside its ``__dict__``."""
    if issubclass(type(value), torch.jit.ScriptModule):
        tensors = (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
        return ["training", *(name for name, _ in tensors)]
    return _slots(type(value))


def _field(value: Any, name: str) -> Any:
    try:
        if issubclass(type(value), torch.jit.ScriptModule):
            return getattr(value, name)
        return object.__getattribute__(value, name)  # without waking a proxy's `__getattr__`
    except (AttributeError, ValueError):
        return _MISSING


def _is_for_threads(node: _Node) -> bool:
    if node.owner is None or issubclass(type(node.value), Module):
        return False
    return any(_package(type(value)) in _THREADING for value in list(_field(node.value, "__dict__").values()))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@_cached_by_type
def _container_type(kind: type) -> Any:
    """Returns the built-in container from which a class derives, or ``None``."""
    return next((container for container in _CONTAINERS if issubclass(kind, container)), None)


@_cached_by_type
def _slots(kind: type) -> tuple[str, ...]:
    if issubclass(kind, partial):
        return "func", "args", "keywords"
    if kind is MethodType:
        return ("__self__",)
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))


@_cached_by_type
def _is_state_type(kind: type) -> bool:
    torchs = (Module, Tensor, torch.Generator, LRScheduler, ReduceLROnPlateau, Sampler)
    if issubclass(kind, (*_CONTAINERS, *torchs, pl.Callback, pl.LightningDataModule)):
        return True
    return not issubclass(kind, _CODE) and (_MACHINERY | _THREADING).isdisjoint(map(_package, kind.__mro__))
