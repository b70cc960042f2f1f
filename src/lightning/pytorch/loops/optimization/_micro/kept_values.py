# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds out whether the values that a step keeps on the model for its hooks are the same after parts.

Many steps keep values that only they read, such as an auxiliary loss. So it looks only at the attributes that the code
of the user's hooks names.

"""

import dis
import inspect
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from numbers import Number
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lightning.pytorch.loops.optimization._micro.attribute_guard import _children, _entries, _Entry, _roots
from lightning.pytorch.loops.optimization._micro.joining import _Evidence, _gap, _is_number
from lightning.pytorch.loops.optimization._micro.parts import _Part
from lightning.pytorch.utilities._batch import _fields, _is_array, _is_list
from lightning.pytorch.utilities._plain_data import _fingerprint, _is_numpy
from lightning.pytorch.utilities._snapshot.helpers import _LIGHTNING, _is_helper, _package
from lightning.pytorch.utilities._snapshot.tensor_store import _is_plain
from lightning.pytorch.utilities._snapshot.undo_state import _starts_with

if TYPE_CHECKING:
    import lightning.pytorch as pl

_HOOKS_OF_PARTS = {"on_before_batch_transfer", "on_after_batch_transfer", "on_before_backward", "on_after_backward"}
_OPTIMIZER_HOOKS = ("optimizer_step", "configure_gradient_clipping", "lr_scheduler_step")
_MEANS = {"weighted mean", "mean"}  # a hook that finds one for each part does not know their weights
_MAX_NESTED = 16  # a list of up to this many may hold a list for each dataloader
_MAX_ITEMS = 2**24  # a larger array is taken for data, and is not read


def _reads(code: CodeType) -> Iterator[str]:
    """Yields the attributes that ``code`` reads before it assigns them."""
    assigned = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_ATTR":
            assigned.add(instruction.argval)
        elif instruction.opname.endswith(("_ATTR", "_METHOD")) and instruction.argval not in assigned:
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _reads(instruction.argval)


def _methods(owners: Iterable[Any]) -> dict[str, set[CodeType]]:
    """Returns the code of the owners' methods and properties by name, without that of Lightning and torch."""
    methods = defaultdict(set)
    for owner in owners:
        classes = [kind for kind in type(owner).__mro__ if _package(kind) not in (*_LIGHTNING, "torch")]
        for name, member in (item for space in (owner, *classes) for item in vars(space).items()):
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                methods[name].add(getattr(inspect.unwrap(function), "__code__", function.__code__))
    return methods


def _names_that_hooks_read(trainer: "pl.Trainer") -> set[str]:
    """Follows the hooks into the methods that they call."""
    model = trainer.lightning_module
    helpers = [entry.value for entry in _entries(trainer) if _is_helper(model, entry.value)]
    methods = _methods([model, *trainer.callbacks, *helpers])
    waiting = [name for name in methods if name.startswith("on_") and name not in _HOOKS_OF_PARTS]
    waiting += _OPTIMIZER_HOOKS
    names = set()
    while waiting:
        if (name := waiting.pop()) not in names:
            names.add(name)
            waiting += [read for code in methods.get(name, ()) for read in _reads(code)]
    return names


def _can_compare(array: Any) -> bool:
    if isinstance(array, Tensor):
        return _is_plain(array) and not array.is_meta and array.numel() <= _MAX_ITEMS
    return _is_numpy(array) and array.dtype.kind in "biuf" and array.size <= _MAX_ITEMS


def _copy_of(value: Any) -> Any:
    """Copies numbers and arrays, and has ``None`` for all else, such as a data frame or an image."""
    if (fields := _fields(value)) is not None:
        copies = {key: _copy_of(field) for key, field in fields.items()}
        return list(copies.values()) if _is_list(value) else copies
    if _can_compare(value):
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value.copy()
    return value if isinstance(value, Number) else None


def _holds_count(items: list[Any], samples: int) -> bool:
    """Returns whether a record among ``items`` has the number of samples, by which a hook can weigh its means."""
    fields = [value for item in items for value in (_fields(item) or {}).values()]
    return any(type(value) is int and value == samples for value in fields)


class _KeptValues:
    """Compares what a step has left on the model with what its parts have left, both from the present state."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._names = _names_that_hooks_read(trainer)
        self._evidence = _Evidence()
        self._weighted: set[str] = set()  # lists whose records say how many samples they stand for
        self._lists: dict[str, list[Any]] = {}
        self._fingerprints: dict[str, int] = {}
        for path, _, _, value in self._walk():
            if isinstance(value, (list, deque)):
                self._lists[path] = list(value)
            elif _is_array(value):
                self._fingerprints[path] = _fingerprint(value)

    def _walk(self) -> Iterator[_Entry]:
        model = self._trainer.lightning_module
        in_callbacks = [
            _Entry(f"{type(callback).__name__}.{name}", vars(callback), name, value)
            for callback in self._trainer.callbacks
            for name, value in vars(callback).items()
        ]
        waiting = [root for root in (*_roots(self._trainer), *in_callbacks) if root.key in self._names]
        seen = set()
        while waiting:
            entry = waiting.pop()
            if not _is_array(entry.value) or _can_compare(entry.value):
                yield entry
            if id(entry.value) in seen:
                continue
            seen.add(id(entry.value))
            children = _children(model, entry)
            if isinstance(entry.value, list):
                known = len(self._lists.get(entry.path, ()))
                if known <= _MAX_NESTED:
                    waiting += [child for child in children if child.key < known and isinstance(child.value, list)]
            elif isinstance(entry.value, (dict, tuple)):
                waiting += children
            else:
                waiting += [child for child in children if child.key in self._names]

    def read(self) -> dict[str, Any]:
        """Returns the numbers, the arrays that have changed, and the new items of lists."""
        values = {}
        for path, _, _, value in self._walk():
            if isinstance(value, (list, deque)):
                before = self._lists.get(path, [])
                has_grown = _starts_with(value, before)
                values[path] = _copy_of(list(value)[len(before) if has_grown else 0 :])
            elif _is_number(value) or (_is_array(value) and _fingerprint(value) != self._fingerprints.get(path)):
                values[path] = _copy_of(value)
        return values

    def compare(self, whole: dict[str, Any], parts: Sequence[_Part], draw: int) -> None:
        """Notes how the present values, which ``parts`` have left, differ from those that their ``whole`` left."""
        split = self.read()
        for path in whole.keys() ^ split.keys():
            self._evidence.note(path, "same", math.inf, draw)
        for path in whole.keys() & split.keys():
            expected = whole[path]
            found = split[path]
            are_lists = isinstance(expected, list) and isinstance(found, list)
            if are_lists and len(found) == len(expected) and path in self._lists:  # an item for each sample
                continue
            if are_lists and expected and len(found) == len(expected) * len(parts):
                by_part = [found[start : start + len(expected)] for start in range(0, len(found), len(expected))]
                self._evidence.observe(path, expected, by_part, parts, draw)
                counts = [part.samples for part in parts]
                if all(map(_holds_count, [expected, *by_part], [sum(counts), *counts])):
                    self._weighted.add(f"{path}[")
            else:
                self._evidence.note(path, "same", _gap(found, expected), draw)

    def differing(self, tolerance: float) -> set[str]:
        rules = self._evidence.conclude(tolerance).rules
        weighted = tuple(self._weighted)
        means = {path for path, holding in rules.items() if _MEANS.issuperset(holding)}
        return {path for path in means if not (rules[path] and path.startswith(weighted))}
