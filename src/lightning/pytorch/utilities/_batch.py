# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Measures, cuts and joins collated batches."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any, Callable, Optional

import torch
from lightning_utilities.core.apply_func import is_dataclass_instance, is_namedtuple
from torch.utils._pytree import SUPPORTED_NODES, _get_node_type

_SHARED = (type(None), Number, str, bytes, Enum, PurePath, torch.device, torch.dtype)  # by all samples of a batch
_REMEDY = "Give every field the batch as its first dimension, or batch in the dataset and pass `batch_size=None`."


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0)) and hasattr(value, "shape")


@dataclasses.dataclass
class _Node:
    """One level of a nested batch."""

    fields: dict[Any, Any]
    rebuild: Callable[[list[Any]], Any]  # makes a container of the same kind from other values


def _open(node: Any) -> Optional[_Node]:
    """Takes a container apart, and returns ``None`` for anything else.

    It knows what torch's pytree knows, also the types that users register there. The rest is added here, since
    registering a type would change ``torch.compile`` and ``CombinedLoader`` for the whole process.

    """
    if (kind := SUPPORTED_NODES.get(_get_node_type(node))) is not None:
        values, context = kind.flatten_fn(node)
        keys = node._fields if is_namedtuple(node) else node if isinstance(node, dict) else range(len(values))
        return _Node(dict(zip(keys, values)), lambda new: kind.unflatten_fn(new, context))
    if isinstance(node, (list, tuple)):
        return _Node(dict(enumerate(node)), type(node))
    if isinstance(node, Mapping) and isinstance(encodings := getattr(node, "_encodings", None), list):
        # Transformers' `BatchEncoding` keeps one more list beside its items
        return _Node(
            {**node, "_encodings": encodings},
            lambda new: _with_attributes(_with_items(node, dict(zip(node, new))), {"_encodings": new[-1]}),
        )
    if isinstance(node, Mapping):
        return _Node(dict(node), lambda new: _with_items(node, dict(zip(node, new))))
    if is_dataclass_instance(node):
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        return _Node(fields, lambda new: _with_attributes(node, dict(zip(fields, new))))
    return None


def _fields(node: Any) -> Optional[dict[Any, Any]]:
    return None if (opened := _open(node)) is None else opened.fields


def _with_items(mapping: Mapping, items: dict[Any, Any]) -> Mapping:
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(items)  # type: ignore[call-arg]
    rebuilt = copy.copy(mapping)
    for key, value in items.items():
        rebuilt[key] = value
    return rebuilt


def _with_attributes(instance: Any, attributes: dict[str, Any]) -> Any:
    rebuilt = copy.copy(instance)
    for name, value in attributes.items():
        object.__setattr__(rebuilt, name, value)  # a dataclass may be frozen
    return rebuilt


def _is_list(node: Any) -> bool:
    return isinstance(node, (list, tuple)) and not is_namedtuple(node)


def _leading_size(batch: Any) -> Optional[int]:
    """The length of the first field, which is cheap to find and is the batch size in a usual batch."""
    while not isinstance(batch, torch.Tensor):
        if isinstance(batch, (list, tuple)) and batch and not isinstance(batch[0], (str, bytes)):
            batch = batch[0]
        elif _is_array(batch) or _is_list(batch):
            return len(batch)
        elif fields := batch if isinstance(batch, dict) else _fields(batch):
            batch = next(iter(fields.values()))
        else:
            return None
    return batch.shape[0] if batch.ndim and not batch.is_nested else None


def _possible_sizes(node: Any) -> Optional[set[int]]:
    """The batch sizes that ``node`` could have.

    ``None`` for a value that belongs to no sample.

    """
    if _is_array(node):
        return {len(node)}
    fields = _fields(node)
    if fields is None:
        return None
    known = [sizes for sizes in map(_possible_sizes, fields.values()) if sizes is not None]
    as_fields = set.intersection(*known) if known else None
    kinds = {(type(item), getattr(item, "ndim", None), getattr(item, "dtype", None)) for item in fields.values()}
    if _is_list(node) and node and (not known or len(kinds) == 1):
        return {len(node)} | (as_fields or set())
    return as_fields


class _Layout:
    """Which parts of a batch run over its samples. It is learned from one batch, since a list is ambiguous.

    Args:
        batch: A collated batch.
        size_hint: The size that the batch is expected to have, if a list may hold one entry for each sample.

    """

    def __init__(self, batch: Any, size_hint: Optional[int] = None) -> None:
        self._sample_lists: set[str] = set()
        sizes = _possible_sizes(batch) or set()
        preferred = (size_hint, _leading_size(batch), *sorted(sizes, reverse=True))
        self._learn(batch, "batch", next((size for size in preferred if size in sizes), None))

    def _learn(self, node: Any, path: str, size: Optional[int]) -> None:
        fields = None if _is_array(node) else _fields(node)
        if not fields:
            return
        known = [sizes for sizes in map(_possible_sizes, fields.values()) if sizes is not None]
        if _is_list(node) and (not known or (len(node) == size and any(size not in sizes for sizes in known))):
            self._sample_lists.add(path)
            return
        for key, value in fields.items():
            self._learn(value, f"{path}[{key!r}]", size)

    def _map(self, apply: Callable[[str, Sequence[Any]], Any], nodes: Sequence[Any], path: str = "batch") -> Any:
        """Calls ``apply`` with each field that runs over samples, taken from all ``nodes``, and keeps the rest."""
        first = nodes[0]
        if all(map(_is_array, nodes)) or (path in self._sample_lists and all(map(_is_list, nodes))):
            return apply(path, nodes)
        children = [_fields(node) or {} for node in nodes]
        if any(fields.keys() != children[0].keys() for fields in children):
            raise ValueError(
                f"`{path}` has other keys or another length in one batch than in the next, so they cannot be joined."
                " Make the `collate_fn` return the same fields every time, padded to a fixed length."
            )
        if children[0] and (opened := _open(first)) is not None:
            return opened.rebuild([
                self._map(apply, [c[key] for c in children], f"{path}[{key!r}]") for key in children[0]
            ])
        if any(node is not first and (_is_array(node) or _is_array(first) or node != first) for node in nodes):
            raise ValueError(f"`{path}` is one value for a whole batch, and differs between two batches. {_REMEDY}")
        return first

    def size(self, batch: Any, is_strict: bool = False) -> int:
        """``is_strict`` refuses an object that may hold samples in a way of its own, instead of passing it on
        whole."""
        if is_strict and (opaque := self._opaque(batch, "batch")):
            raise ValueError(f"`{opaque[0]}` is a `{opaque[1]}`, whose samples cannot be told.")
        sizes: dict[int, str] = {}
        self._map(lambda path, nodes: sizes.setdefault(len(nodes[0]), path) and nodes[0], [batch])
        if len(sizes) != 1:
            found = ", ".join(f"`{path}` has {size}" for size, path in sizes.items()) or "it holds no tensor or list"
            remedy = "" if is_strict else f" {_REMEDY}"
            raise ValueError(f"The number of samples in a batch cannot be told: {found}.{remedy}")
        return next(iter(sizes))

    def _opaque(self, node: Any, path: str) -> Optional[tuple[str, str]]:
        if hasattr(type(node), "shape") or isinstance(node, _SHARED) or path in self._sample_lists:
            return None
        if (fields := _fields(node)) is None:
            return path, type(node).__name__
        return next(filter(None, (self._opaque(value, f"{path}[{key!r}]") for key, value in fields.items())), None)

    def cut(self, batch: Any, start: int, stop: int) -> Any:
        return self._map(lambda _, nodes: nodes[0][start:stop], [batch])

    def join(self, batches: Sequence[Any]) -> Any:
        return self._map(_concatenate, batches)


def _concatenate(path: str, parts: Sequence[Any]) -> Any:
    first = parts[0]
    if _is_list(first):
        return type(first)(item for part in parts for item in part)
    if any(part.shape[1:] != first.shape[1:] for part in parts):
        shapes = " and ".join(str(tuple(part.shape)) for part in parts)
        raise ValueError(
            f"`{path}` cannot be joined across batches, because its shapes are {shapes}. Pad to a fixed length in the"
            " `collate_fn`, or leave the samples in a list there and pad in `on_before_batch_transfer`."
        )
    if isinstance(first, torch.Tensor):
        joined = torch.cat(list(parts))
        return joined.pin_memory() if first.is_pinned() else joined
    import numpy  # only a user's arrays lead here, so it is installed

    return numpy.concatenate(parts)
