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
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any, Callable, Optional

import torch
from lightning_utilities.core.apply_func import is_dataclass_instance, is_namedtuple

from lightning.pytorch.utilities._compat.libraries import _ENCODINGS
from lightning.pytorch.utilities._compat.torch import _pytree_handler
from lightning.pytorch.utilities._state.serialize import _is_numpy
from lightning.pytorch.utilities._state.walk import _SCALARS, _Node, _roots, _walk

_SHARED = (type(None), Number, str, bytes, Enum, PurePath, torch.device, torch.dtype)  # by all samples of a batch
_MAX_VISITED = 4096  # items of one container. A longer one is taken for data that holds no further objects
_MAX_CHANNELS = 4
_REMEDY = "Give every field the batch as its first dimension, or batch in the dataset and pass `batch_size=None`."


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):  # a nested one raises when it is asked for its shape
        return value.ndim > 0
    # a dict with attribute access may raise `KeyError`
    return not isinstance(value, dict) and bool(getattr(value, "ndim", 0)) and hasattr(value, "shape")


@dataclasses.dataclass
class _Container:
    """One level of a nested batch."""

    fields: dict[Any, Any]
    rebuild: Callable[[list[Any]], Any]  # makes a container of the same kind from other values


def _open(node: Any) -> Optional[_Container]:
    """Takes a container apart, and returns ``None`` for anything else.

    It knows what torch's pytree knows, also the types that users register there. The rest is added here, since
    registering a type would change ``torch.compile`` and ``CombinedLoader`` for the whole process.

    """
    if (kind := _pytree_handler(node)) is not None:
        values, context = kind.flatten_fn(node)
        keys = node._fields if is_namedtuple(node) else node if isinstance(node, dict) else range(len(values))
        return _Container(dict(zip(keys, values)), lambda new: kind.unflatten_fn(new, context))
    if isinstance(node, (list, tuple)):
        return _Container(dict(enumerate(node)), type(node))
    if isinstance(node, Mapping) and isinstance(encodings := getattr(node, "__dict__", {}).get(_ENCODINGS), list):
        return _Container(
            {**node, _ENCODINGS: encodings},
            lambda new: _with_attributes(_with_items(node, dict(zip(node, new))), {_ENCODINGS: new[-1]}),
        )
    if isinstance(node, Mapping):
        return _Container(dict(node), lambda new: _with_items(node, dict(zip(node, new))))
    if is_dataclass_instance(node):
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        return _Container(fields, lambda new: _with_attributes(node, dict(zip(fields, new))))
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


def _batch_nodes(batch: Any) -> Iterator[_Node]:
    """Walks through a batch or a sample, whatever its layout."""
    return _walk(_roots({"batch": batch}), max_items=_MAX_VISITED)


def _data_size(nodes: Iterable[_Node], measure: Callable[[torch.Tensor], int] = torch.numel) -> int:
    """Returns how many numbers and characters the nodes of a sample or a batch hold."""
    size = 0
    for node in nodes:
        value = node.value
        if isinstance(value, (list, tuple, dict)):
            items = value.values() if isinstance(value, dict) else value
            has_text = not {str, bytes}.isdisjoint(map(type, items))
            size += len(value) + (sum(len(item) for item in items if isinstance(item, (str, bytes))) if has_text else 0)
        elif isinstance(value, torch.Tensor):
            size += measure(value)
        elif _is_numpy(value):
            size += value.size
    return size


def _leading_size(batch: Any) -> Optional[int]:
    """Returns the length of the first field, which is cheap to find and is usually the batch size."""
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
    """Returns the batch sizes that ``node`` could have, or ``None`` for a value that belongs to no sample."""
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
    """Knows which fields of a batch run over its samples.

    A list may hold fields, or an item for each sample.

    Args:
        sample_lists: The paths of the lists that hold one item for each sample.

    """

    def __init__(self, sample_lists: set[str]) -> None:
        self._sample_lists = sample_lists

    @classmethod
    def of_fields(cls, batch: Any) -> "_Layout":
        """Returns the layout of a ``default_collate`` batch, in which only strings are left in lists of samples."""
        return cls({path for path, node in _lists(batch) if not _holds_sized(node)})

    @classmethod
    def from_doubling(cls, batch: Any, doubled: Any) -> "_Layout":
        """Learns from what the ``collate_fn`` makes of the same samples twice over."""
        lengths = {path: len(node) for path, node in _lists(doubled)}
        layout = cls({path for path, node in _lists(batch) if lengths.get(path) == 2 * len(node)})

        def check(path: str, nodes: Sequence[Any]) -> None:
            if len(nodes[1]) == len(nodes[0]):
                raise ValueError(f"`{path}` does not have the samples as its first dimension. {_REMEDY}")

        layout._map(check, [batch, doubled], compares_shared=False, rebuilds=False)
        return layout

    @classmethod
    def from_shapes(cls, batch: Any, size_hint: Optional[int], is_strict: bool) -> "_Layout":
        """Infers the layout of a batch whose ``collate_fn`` is unknown.

        Args:
            batch: A collated batch.
            size_hint: The size that the batch is expected to have.
            is_strict: Whether to raise where the shapes allow two readings.

        """
        sizes = _possible_sizes(batch) or set()
        preferred = (size_hint, _leading_size(batch), *sorted(sizes, reverse=True))
        size = next((size for size in preferred if size in sizes), None)
        sample_lists: set[str] = set()
        for path, node in _lists(batch):
            if any(path.startswith(f"{outer}[") for outer in sample_lists):
                continue
            known = [sizes for sizes in map(_possible_sizes, node) if sizes is not None]
            if not known or (len(node) == size and any(size not in sizes for sizes in known)):
                sample_lists.add(path)
            elif is_strict and size is not None and len(node) in sizes & (_possible_sizes(node) or set()):
                # items with more rows than an image has channels, and than there are items, are fields
                are_fields = size != len(node) and (size == size_hint or size > max(len(node), _MAX_CHANNELS))
                if not are_fields:
                    raise ValueError(f"`{path}` may hold {len(node)} samples, or {len(node)} fields of {size} samples.")
        return cls(sample_lists)

    def _map(
        self,
        apply: Callable[[str, Sequence[Any]], Any],
        nodes: Sequence[Any],
        path: str = "batch",
        compares_shared: bool = True,
        rebuilds: bool = True,
    ) -> Any:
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
            values = [
                self._map(apply, [fields[key] for fields in children], f"{path}[{key!r}]", compares_shared, rebuilds)
                for key in children[0]
            ]
            return opened.rebuild(values) if rebuilds else None
        differ = (node is not first and (_is_array(node) or _is_array(first) or node != first) for node in nodes)
        if compares_shared and any(differ):
            raise ValueError(f"`{path}` is one value for a whole batch, and differs between two batches. {_REMEDY}")
        return first

    def shapes(self, batch: Any) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each field that runs over samples."""
        found: dict[str, tuple[int, ...]] = {}

        def note(path: str, nodes: Sequence[Any]) -> None:
            found[path] = tuple(nodes[0].shape) if _is_array(nodes[0]) else (len(nodes[0]),)

        self._map(note, [batch], rebuilds=False)
        return found

    def size(self, batch: Any, is_strict: bool = False) -> int:
        """Returns the number of samples.

        ``is_strict`` refuses an object that may hold samples in a way of its own, instead of passing it on whole.

        """
        if is_strict and (opaque := self._opaque(batch, "batch")):
            raise ValueError(f"`{opaque[0]}` is a `{opaque[1]}`, whose samples cannot be told.")
        sizes: dict[int, str] = {}
        for path, shape in self.shapes(batch).items():
            sizes.setdefault(shape[0], path)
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

    def take(self, batch: Any, indices: Sequence[int]) -> Any:
        return self._map(lambda _, nodes: _select(nodes[0], indices), [batch])

    def join(self, batches: Sequence[Any]) -> Any:
        return self._map(_concatenate, batches)


def _select(field: Any, indices: Sequence[int]) -> Any:
    """Returns some samples of a field.

    A ``range`` of a dense array gives a view.

    """
    if isinstance(field, torch.Tensor) and field.layout != torch.strided:
        rows = field.to_sparse_coo().index_select(0, torch.tensor(indices, device=field.device))
        return rows if field.is_sparse else rows.to_sparse(layout=field.layout)
    if isinstance(indices, range):
        return field[indices.start : indices.stop]
    return type(field)(field[index] for index in indices) if _is_list(field) else field[list(indices)]


def _lists(node: Any, path: str = "batch") -> Iterator[tuple[str, Any]]:
    """Yields the lists and tuples in a batch, the outer ones first."""
    if _is_list(node) and node:
        yield path, node
    for key, value in (({} if _is_array(node) else _fields(node)) or {}).items():
        if type(value) not in _SCALARS:
            yield from _lists(value, f"{path}[{key!r}]")


def _holds_sized(node: Any) -> bool:
    return any(_possible_sizes(item) is not None for item in node)


def _concatenate(path: str, pieces: Sequence[Any]) -> Any:
    first = pieces[0]
    if _is_list(first):
        return type(first)(item for piece in pieces for item in piece)
    if any(piece.shape[1:] != first.shape[1:] for piece in pieces):
        shapes = " and ".join(str(tuple(piece.shape)) for piece in pieces)
        raise ValueError(
            f"`{path}` cannot be joined across batches, because its shapes are {shapes}. Pad to a fixed length in the"
            " `collate_fn`, or leave the samples in a list there and pad in `on_before_batch_transfer`."
        )
    if isinstance(first, torch.Tensor):
        joined = torch.cat(list(pieces))
        return joined.pin_memory() if first.is_pinned() else joined
    import numpy  # only a user's arrays lead here, so it is installed

    return numpy.concatenate(pieces)
