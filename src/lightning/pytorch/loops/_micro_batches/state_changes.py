# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Compares the state that a step leaves after a whole batch with the one after its micro-batches."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Number
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torchmetrics import Metric

from lightning.pytorch.loops._micro_batches.guards import _WriteGuard
from lightning.pytorch.loops._micro_batches.outputs import _WEIGHTS, _Evidence, _gap, _is_number
from lightning.pytorch.loops._micro_batches.split import _MicroBatch
from lightning.pytorch.utilities._batches.layout import _fields
from lightning.pytorch.utilities._compat.torch import _MODULE_ATTRIBUTES
from lightning.pytorch.utilities._state.copies import _are_identical, _ArrayCopy, _ItemsCopy
from lightning.pytorch.utilities._state.serialize import _is_numpy
from lightning.pytorch.utilities._state.tensor_store import _is_plain
from lightning.pytorch.utilities._state.tracker import _State
from lightning.pytorch.utilities._state.walk import (
    _MISSING,
    _SCALARS,
    _children,
    _container_type,
    _is_state_type,
    _Node,
)

_NEGLIGIBLE = 1e-2  # of a change


class _Change(NamedTuple):
    """Holds what has become of one value."""

    before: Any
    after: Any  # of a list that has only grown, the new items
    is_appended: bool = False
    is_internal: bool = False  # a submodule's plain attribute, such as its attention map
    is_parameter: bool = False


_Changes = dict[str, _Change]


def _read_changes(start: _State, guard: _WriteGuard) -> _Changes:
    """Returns what has changed since ``start``, by path.

    Metrics and hooks are checked elsewhere.

    """
    changes = {}
    for node, copy in start.changed():
        if isinstance(copy, _ArrayCopy) and _is_numpy(node.value) and copy.can_restore:
            changes[node] = _Change(copy.values, node.value.copy())
        elif isinstance(copy, _ItemsCopy) and copy.keys is not None:
            for key, (old, new) in copy.replaced().items():
                changes.update(_compare(_Node(new, node, key, node.is_shared), old))
        elif isinstance(copy, _ItemsCopy):
            changes.update(_compare(node, copy.values))
    for node, (before, after) in guard.changes().items():
        changes[node] = _Change(before, after, is_parameter=isinstance(node.value, Parameter))
    return {node.path: change for node, change in changes.items() if not _is_checked_elsewhere(node)}


def _is_checked_elsewhere(node: _Node) -> bool:
    def is_hooks(each: _Node) -> bool:
        return each.key in _MODULE_ATTRIBUTES and isinstance(each.value, dict) and not each.holds_attributes

    return node.is_shared or any(isinstance(each.value, Metric) or is_hooks(each) for each in (node, *node.owners()))


def _compare(node: _Node, old: Any) -> Iterator[tuple[_Node, _Change]]:
    """Yields how ``node`` differs from the ``old`` value in its place."""
    new = node.value
    is_internal = any(isinstance(owner.value, Module) and owner.owner is not None for owner in node.owners())
    container = _container_type(type(new))
    if isinstance(new, dict) and not any(owner.value is new for owner in node.owners()):
        for key, value in _children(new):
            yield from _compare(_Node(value, node, key), old.get(key) if type(old) is dict else None)
    elif container in (None, set):
        yield node, _Change(_readable(old), _readable(new), is_internal=is_internal)
    else:
        before = list(old) if _container_type(type(old)) else []
        items = list(container.__iter__(new))
        is_appended = _are_identical(items[: len(before)], before)
        added = items[len(before) :] if is_appended else items
        yield node, _Change([], _readable(added), is_appended, is_internal)


def _readable(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Returns a value as numbers, arrays, lists and dicts.

    What cannot be read becomes unequal to everything.

    """
    kind = type(value)
    if kind in _SCALARS or isinstance(value, Number) or _is_numpy(value):
        return value
    if isinstance(value, Tensor) and _is_plain(value) and not value.is_meta:
        return value.detach()
    if value is _MISSING or id(value) in outer or isinstance(value, Module) or not _is_state_type(kind):
        return None
    if (container := _container_type(kind)) in (None, dict) or isinstance(value, dict):
        fields = {key: _readable(field, (*outer, id(value))) for key, field in _children(value)}
        return fields if fields or container else object()
    items = [_readable(item, (*outer, id(value))) for item in container.__iter__(value)]
    return sorted(items, key=repr) if container is set else items


def _distance(found: Any, expected: Any, before: Any) -> float:
    """Returns by how much two values differ beyond rounding, with a sign, and as a share of their change."""
    new, wanted, old = map(_as_tensor, (found, expected, before))
    if new is None or wanted is None or new.shape != wanted.shape or not new.numel():
        return _gap(found, expected)
    rounding = 4 * torch.finfo(new.dtype).eps if new.is_floating_point() else 0
    wanted = wanted.double()
    gaps = (new.double() - wanted).nan_to_num(0, 0, 0)
    gaps = (gaps * (gaps.abs() > rounding * wanted.abs())).flatten()
    gap = float(gaps[gaps.abs().argmax()])
    change = wanted - old.double() if old is not None and old.shape == wanted.shape else wanted
    if not gap:
        return 0.0
    return gap / max(float(change.nan_to_num(0, 0, 0).abs().max()), abs(gap))


def _as_tensor(value: Any) -> Optional[Tensor]:
    if isinstance(value, Tensor):
        return None if value.is_complex() else value.cpu()
    if isinstance(value, (int, float)):
        return torch.tensor(value, dtype=torch.float64)
    return torch.tensor(value.copy()) if _is_numpy(value) and value.dtype.kind in "bif" else None


class _StateComparison:
    """Collects over the subsets of a check at which paths the micro-batches have left another state than the whole."""

    def __init__(self) -> None:
        self._evidence: dict[str, _Evidence] = defaultdict(_Evidence)
        self._weighted: set[str] = set()  # lists whose records say how many samples they stand for
        self._accumulating: set[str] = set()
        self._internal: set[str] = set()
        self._latent: set[str] = set()
        self.has_collected = False  # a list has grown, whose order would show that samples were regrouped

    def compare(self, whole: _Changes, split: _Changes, micro_batches: Sequence[_MicroBatch]) -> None:
        for path in whole.keys() | split.keys():
            change = whole.get(path) or split[path]
            expected, found = (own[path].after if path in own else change.before for own in (whole, split))
            if change.is_internal:
                self._internal.add(path)
            # a teacher that still equals its student shows no change, and will once training has begun
            if change.is_parameter and not _distance(found, change.before, None):
                self._latent.add(path)
            are_appended = change.is_appended and isinstance(found, list)
            self.has_collected |= are_appended and bool(found)
            if are_appended and expected and len(found) == len(expected) * len(micro_batches):
                by_micro_batch = [found[start : start + len(expected)] for start in range(0, len(found), len(expected))]
                self._evidence[path].observe("", expected, by_micro_batch, micro_batches)
                counts = [micro_batch.samples for micro_batch in micro_batches]
                if all(map(_holds_count, [expected, *by_micro_batch], [sum(counts), *counts])):
                    self._weighted.add(path)
            else:
                self._evidence[path].note("", "sum", _distance(found, expected, change.before) / 10)

    def note_last_micro_batch(self, split: _Changes, last: _Changes) -> None:
        """Notes which values build on earlier ones, and so end otherwise after the ``last`` micro-batch alone."""
        for path, change in split.items():
            distance = _distance(last[path].after, change.after, change.before) if path in last else math.inf
            is_readable = _is_number(change.after) or hasattr(change.after, "shape") or type(change.after) is list
            if is_readable and abs(distance) > _NEGLIGIBLE:
                self._accumulating.add(path)

    def differing(self, tolerance: float) -> set[str]:
        """Returns the paths at which the micro-batches have left another value than the whole batch.

        A list with a mean for each micro-batch is among these, since a hook would not know their weights.

        """
        return {
            path
            for path, evidence in self._evidence.items()
            for rules in evidence.rules(tolerance).values()
            if not rules or (set(rules) <= _WEIGHTS.keys() and path not in self._weighted)
        }

    def conclude(self, tolerance: float) -> tuple[set[str], set[str]]:
        """Returns the paths of the values that each micro-batch adds to, and of those that it only overwrites."""
        differing = self.differing(tolerance)
        accumulating = (differing & self._accumulating) | self._latent
        return accumulating, differing - accumulating - self._internal


def _holds_count(items: list[Any], samples: int) -> bool:
    """Returns whether a record among ``items`` has the number of samples, by which a hook can weigh its means."""
    fields = [value for item in items for value in (_fields(item) or {}).values()]
    return any(type(value) is int and value == samples for value in fields)
