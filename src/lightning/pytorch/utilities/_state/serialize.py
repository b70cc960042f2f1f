# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Encodes values so that they load with ``weights_only=True``, and computes fingerprints of them."""

import array
import dataclasses
import sys
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from numbers import Integral
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning.pytorch.utilities._compat.libraries import _SHOWN_WARNINGS
from lightning.pytorch.utilities._state.rng import _generator_state, _is_generator, _plain_state
from lightning.pytorch.utilities._state.tensor_store import _bytes_of, _is_plain
from lightning.pytorch.utilities._state.walk import _children, _container_type, _is_state, _Node, _roots, _walk

_SCALARS = (type(None), str, int, float, bool)
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SHORT_LIST = 64


class _NotPlain(TypeError):
    """A value cannot be written as plain data."""


class _CalledOnArrival:
    """Unpickles in another process as the result of calling ``function`` there."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _is_plain_data(value: Any) -> bool:
    """Returns whether ``value`` loads with ``weights_only=True`` as it is."""
    if type(value) is dict:
        return all(map(_is_plain_data, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    return type(value) in (Tensor, *_SCALARS)


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), (numpy.ndarray, numpy.generic))


def _encode(value: Any) -> Any:
    """Returns a copy of ``value`` as plain data, from which `_decode` builds it again.

    Raises:
        _NotPlain:
            If it holds anything but numbers, strings, arrays, tensors and the built-in containers.

    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Tensor):
        copy = value.detach().to("cpu", copy=True)
        return copy if value.is_cpu else {"kind": "device", "items": copy}
    if _is_numpy(value) and value.dtype.kind in "biufU":
        data = value.tolist() if value.ndim == 0 or value.dtype.kind == "U" else _bytes_as_tensor(value.tobytes())
        return {"kind": "numpy", "dtype": value.dtype.str, "shape": list(value.shape), "items": data}
    if isinstance(value, dict):
        items = [(_encode(key), _encode(item)) for key, item in value.items()]
        return {"kind": type(value).__name__ if type(value) in _MAPPINGS.values() else "dict", "items": items}
    if type(value) not in _CONTAINERS.values():
        raise _NotPlain(type(value).__name__)
    plain = {"kind": type(value).__name__, **({"maxlen": value.maxlen} if type(value) is deque else {})}
    if (rows := _joined_rows(value)) is not None:
        return {**plain, "items": _encode(rows), "sizes": torch.tensor(list(map(len, value)))}
    if not all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, value))):
        return {**plain, "items": [_encode(item) for item in value]}
    numbers = list(map(int, value))  # a sampler's indices, which may be NumPy's. A long list is slow to load
    is_long = len(numbers) > _SHORT_LIST and max(map(abs, numbers)) < 2**63
    return {**plain, "items": torch.tensor(numbers) if is_long else numbers}


def _joined_rows(rows: Any) -> Any:
    """Joins many lists or arrays of one kind, such as a sampler's batches, which are slow to handle one by one."""
    if len(rows) <= _SHORT_LIST or len(kinds := set(map(type, rows))) > 1:
        return None
    if kinds == {list}:
        return list(chain.from_iterable(rows))
    first = next(iter(rows))
    if not (kinds == {Tensor} or _is_numpy(first)) or {(row.ndim, row.dtype) for row in rows} != {(1, first.dtype)}:
        return None
    return torch.cat(list(rows)) if kinds == {Tensor} else sys.modules["numpy"].concatenate(list(rows))


def _bytes_as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def _decode(plain: Any, device: Optional[torch.device] = None) -> Any:
    """Builds the value that `_encode` was given, with the tensors from an accelerator on ``device``."""
    if isinstance(plain, Tensor):
        return plain.to("cpu", copy=True)
    if not isinstance(plain, dict):
        return plain
    kind = plain["kind"]
    items = plain["items"]
    if kind == "numpy":
        import numpy

        if isinstance(items, Tensor):
            return items.cpu().numpy().view(plain["dtype"]).reshape(plain["shape"]).copy()
        return numpy.array(items, dtype=plain["dtype"])[()]
    if kind == "device":
        return items.to(device or "cpu", copy=True)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_decode(key): _decode(item, device) for key, item in items})
    if "sizes" in plain:
        joined = _decode(items, device)
        ends = plain["sizes"].cumsum(0).tolist()
        items = [joined[start:end] for start, end in zip([0, *ends], ends)]
    else:
        items = items.tolist() if isinstance(items, Tensor) else [_decode(item, device) for item in items]
    return deque(items, plain.get("maxlen")) if kind == "deque" else _CONTAINERS[kind](items)


def _fingerprint(value: Any, max_items: Optional[int] = None, checksum: int = 0) -> int:
    """Returns a checksum that is the same in every process.

    Args:
        value: Numbers, strings, arrays and tensors, also in containers. Of most other objects only the class counts.
        max_items: If given, about this many evenly spaced items are read of each array and sequence.
        checksum: That of the values before this one.

    """
    if _is_numpy(value) and value.dtype.kind in "biuf":
        return zlib.crc32(value.flat[:: _stride(value.size, max_items)].tobytes(), checksum)
    if isinstance(value, Tensor) and not is_lazy(value) and _is_plain(value) and not value.is_meta:
        flat = value.detach().reshape(-1)
        flat = flat[:: _stride(len(flat), max_items)].cpu().contiguous()
        return zlib.crc32(bytes(_bytes_of(flat)), checksum)
    if isinstance(value, (*_SCALARS, bytes, range)):
        return zlib.crc32(repr(value).encode(), checksum)
    items = _items(value)
    items = items[:: _stride(len(items), max_items)]
    numbers = list(chain.from_iterable(items)) if max_items is None and set(map(type, items)) == {list} else items
    if {kind.__name__ for kind in set(map(type, numbers))} <= {"int", "int64"}:
        with suppress(OverflowError):
            return zlib.crc32(array.array("q", numbers), checksum)
    for item in items:
        checksum = _fingerprint(item, max_items, checksum)
    return checksum


def _deep_fingerprint(value: Any, max_items: int) -> int:
    """Returns a checksum of all that a walk finds, also inside objects.

    It reads about ``max_items`` of each array.

    """
    checksum = _fingerprint(value if type(value) in _SCALARS else None)
    for found in (node.value for node in _walk(_roots({"": value}), _is_compared, max_items=max_items)):
        if _is_generator(found):
            found = _plain_state(_generator_state(found))
        elif not (isinstance(found, Tensor) or _is_numpy(found)):
            items = _items(found) if _container_type(type(found)) else [field for _, field in _children(found)]
            sampled = items[:: _stride(len(items), max_items)]
            found = [len(items), *(item for item in sampled if type(item) in _SCALARS)]
        checksum = _fingerprint(found, max_items, checksum)
    return checksum


def _is_compared(node: _Node) -> bool:
    return _is_state(node) and node.key != _SHOWN_WARNINGS


def _stride(length: int, max_items: Optional[int]) -> int:
    """Returns the step between sampled items.

    It is odd, so it seldom meets the same column of every row.

    """
    return 1 if max_items is None else (length // max_items) | 1


def _items(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    if isinstance(value, (list, tuple, deque)):
        return list(value)
    if _is_numpy(value):
        return [value.tolist()]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if callable(getattr(type(value), "to_dict", None)):  # graphs and data frames
        return [value.to_dict()]
    return [type(value).__name__]
