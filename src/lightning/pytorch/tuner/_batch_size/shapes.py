# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tells batches apart by the shapes of their fields, on which a step's memory depends."""

from typing import Any

from lightning.pytorch.tuner._batch_size.meter import _Meter
from lightning.pytorch.utilities._batch import _fields, _is_array

_Shapes = tuple[tuple[int, ...], ...]


def _shapes(node: Any) -> _Shapes:
    if _is_array(node):
        return () if getattr(node, "is_nested", False) else (tuple(node.shape),)
    return tuple(shape for child in (_fields(node) or {}).values() for shape in _shapes(child))


def _is_all_arrays(node: Any) -> bool:
    if _is_array(node):
        return bool(_shapes(node)) and not getattr(node, "is_sparse", False)
    return bool(fields := _fields(node)) and all(map(_is_all_arrays, fields.values()))  # type: ignore[union-attr]


class _Repeats:
    """Spots the batches whose step would only repeat the one before.

    Args:
        meter: Watches the steps.
        least: How many batches run whatever their shapes.

    """

    def __init__(self, meter: _Meter, least: int) -> None:
        self._meter, self._least = meter, least
        self._ran: list[_Shapes] = []

    def __call__(self, batch: Any) -> bool:
        shapes = _shapes(batch)
        is_alike = len(self._ran) >= self._least and set(self._ran) == {shapes} and _is_all_arrays(batch)
        if is_alike and self._meter.has_room_to_repeat:
            return True
        self._ran.append(shapes)
        return False
