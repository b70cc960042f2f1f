# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Copies what each single object holds, so that it can be compared with that later, and restored in place."""

from collections.abc import Container, Iterable, Sequence
from functools import partial
from operator import is_
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy
from typing_extensions import override

from lightning.pytorch.utilities._compat.torch import _is_view_of_parameter, _parameter_hooks, _tensor_version
from lightning.pytorch.utilities._memory.errors import _is_out_of_memory
from lightning.pytorch.utilities._state.rng import _generator_state, _is_generator, _plain_state, _set_generator_state
from lightning.pytorch.utilities._state.serialize import _fingerprint, _is_numpy
from lightning.pytorch.utilities._state.tensor_store import _bytes_of, _distinct, _has_own_memory, _is_plain
from lightning.pytorch.utilities._state.walk import _MISSING, _container_type, _field, _field_names, _Node

_SMALL_ITEMS = 2**12  # an array of up to this many is cheap enough to copy for every step
_SAMPLED_ITEMS = 64  # by which an array that has no version is watched


class _Copy:
    """Stands for an object that cannot change, such as a tuple.

    The subclasses copy one kind of object, without the objects that it holds.

    """

    cost = 0.0  # of `has_changed`, in comparisons of a small container
    can_restore = True
    group: Optional[str] = None  # of those that can be compared together

    def __init__(self, target: Any) -> None:
        self.target = target

    def has_changed(self) -> bool:
        return False

    def restore(self) -> None:
        pass

    def change(self) -> Callable[[], None]:
        """Returns a function that makes the change since this copy again, once it has been undone."""
        return type(self)(self.target).restore


class _ItemsCopy(_Copy):
    """Copies which items a dict, list, deque or set holds.

    It uses the methods of the built-in class, since a subclass may be frozen, or iterate over something else.

    """

    def __init__(self, target: Any) -> None:
        self.target = target
        self._base = _container_type(type(target))
        self.keys, self.values = self._read()
        self.cost = 1 + len(self.values) / 16
        if type(target) is self._base:
            self.group = "empty" if not target else "list" if self.keys is None else "dict"

    def _read(self) -> tuple[Optional[Sequence[Any]], Sequence[Any]]:
        items = tuple(self._base.__iter__(self.target))
        return (items, tuple(self._base.values(self.target))) if issubclass(self._base, dict) else (None, items)

    @override
    def has_changed(self) -> bool:
        keys, values = self._read()
        return not (_are_identical(values, self.values) and _are_identical(keys or [], self.keys or []))

    @override
    def restore(self) -> None:
        if self.has_changed():
            self._write(self.keys, self.values)

    def _write(self, keys: Optional[Iterable[Any]], values: Iterable[Any]) -> None:
        _replace_items(self.target, values if keys is None else zip(keys, values))

    def appended(self) -> Optional[Sequence[Any]]:
        """Returns the items that were added at the end, or ``None`` if more than that has changed."""
        values = self._read()[1]
        return values[len(self.values) :] if _are_identical(values[: len(self.values)], self.values) else None

    def replaced(self) -> dict[Any, tuple[Any, Any]]:
        """Returns the earlier and the present value of each key that has another one.

        Either may be ``_MISSING``.

        """
        before = dict(zip(self.keys or (), self.values))
        keys, values = self._read()
        now = dict(zip(keys or (), values))
        pairs = {key: (before.get(key, _MISSING), now.get(key, _MISSING)) for key in {**before, **now}}
        return {key: (old, new) for key, (old, new) in pairs.items() if old is not new}

    @override
    def change(self) -> Callable[[], None]:
        if self.keys is not None:
            return partial(self._update, {key: new for key, (_, new) in self.replaced().items()})
        appended = self.appended()
        return super().change() if appended is None else lambda: self._write(None, [*self._read()[1], *appended])

    def _update(self, changes: dict[Any, Any]) -> None:
        keys, values = self._read()
        entries = {**dict(zip(keys or (), values)), **changes}
        entries = {key: value for key, value in entries.items() if value is not _MISSING}
        self._write(entries.keys(), entries.values())


def _are_identical(items: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(items) == len(others) and all(map(is_, items, others))


def _replace_items(container: Any, items: Iterable[Any]) -> Any:
    """Gives a container other items, in place.

    For a dict they are pairs of a key and a value.

    """
    base = _container_type(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, items)
    return container


class _FieldsCopy(_ItemsCopy):
    """Copies an object's class, which a lazy module changes, and the attributes that are not in its ``__dict__``."""

    def __init__(self, target: Any, names: Optional[list[str]] = None) -> None:
        self.target = target
        self.keys = names or ["__class__", *_field_names(target)]
        self.values = self._read()[1]
        self.cost = len(self.keys)
        self.group = "object" if self.keys == ["__class__"] else None

    @override
    def _read(self) -> tuple[Optional[Sequence[Any]], Sequence[Any]]:
        return self.keys, [_field(self.target, name) for name in self.keys or ()]

    @override
    def _write(self, keys: Optional[Iterable[Any]], values: Iterable[Any]) -> None:
        assign = setattr if isinstance(self.target, (Tensor, torch.jit.ScriptModule)) else object.__setattr__
        for name, value in zip(keys or (), values):
            if _field(self.target, name) is value:
                continue
            if value is _MISSING:
                object.__delattr__(self.target, name)
            else:
                assign(self.target, name, value)


class _ParameterCopy(_Copy):
    """Copies whether a parameter is lazy, whether it is frozen, and its hooks.

    Its values are too large to copy.

    """

    cost = 2

    def __init__(self, target: Any) -> None:
        self.target = target
        self._flags = self._read()
        self._placeholder = target.data if is_lazy(target) else None
        self.group = "parameter" if type(target) is Parameter and _parameter_hooks(target) == (None, None) else None

    def _read(self) -> tuple[Any, ...]:
        hooks = tuple(tuple(own.items()) if own else () for own in _parameter_hooks(self.target))
        return type(self.target), self.target.requires_grad, hooks

    @override
    def has_changed(self) -> bool:
        return self._read() != self._flags

    @override
    def restore(self) -> None:
        kind, requires_grad, saved_hooks = self._flags
        if self._placeholder is not None and not is_lazy(self.target):
            self.target.grad = None
            self.target.data = self._placeholder
            self.target.__class__ = kind
        if self.target.requires_grad != requires_grad:
            self.target.requires_grad = requires_grad
        for hooks, saved in zip(_parameter_hooks(self.target), saved_hooks):
            if hooks is not None:
                hooks.clear()
                hooks.update(saved)


class _GeneratorCopy(_Copy):
    cost = 16

    def __init__(self, target: Any) -> None:
        self.target = target
        self._state = _generator_state(target)

    @override
    def has_changed(self) -> bool:
        return _fingerprint(_plain_state(_generator_state(self.target))) != _fingerprint(_plain_state(self._state))

    @override
    def restore(self) -> None:
        _set_generator_state(self.target, self._state)


class _ArrayCopy(_Copy):
    """Copies the values of a tensor or a NumPy array, or only watches it for writes.

    The copy takes none of an accelerator's memory. It never waits for one either, so there it sees only the writes that
    raise a tensor's version.

    """

    cost = 4

    def __init__(self, target: Any, with_values: bool = True) -> None:
        self.target = target
        self.is_on_host = not isinstance(target, Tensor) or target.is_cpu
        self.values: Any = None
        try:
            if with_values and isinstance(target, Tensor) and _is_plain(target):
                source = _distinct(target)
                self.values = source.to("cpu", non_blocking=True) if _has_own_memory(source.device) else source.clone()
                self._shape = target.shape
            elif with_values and not isinstance(target, Tensor):
                self.values = target.copy()
        except Exception as error:
            if not _is_out_of_memory(error):  # the step may fit all the same, and the array is then only watched
                raise
        self.can_restore = self.values is not None
        self._mark = self._read_mark()

    @classmethod
    def of_values(cls, target: Tensor, values: Tensor, version: int) -> "_ArrayCopy":
        """Returns the copy of a tensor whose values and version have been read already."""
        copy = cls(target, with_values=False)
        copy.values = values
        copy.can_restore = True
        copy._shape = values.shape
        copy._mark = version
        return copy

    def _read_mark(self) -> Optional[int]:
        if isinstance(self.target, Tensor) and not self.target.is_inference():
            return _tensor_version(self.target)
        return _fingerprint(self.target, _SAMPLED_ITEMS) if self.is_on_host and not self.can_restore else None

    def stand_in(self) -> "_ArrayCopy":
        """Returns a copy whose target is a new, empty tensor, which `restore` fills."""
        copy = self if self.can_restore else _ArrayCopy(self.target)
        if copy.can_restore:
            copy.target = self.target.new_empty(0)
        return copy

    def was_written(self) -> bool:
        """Returns whether it was written to, even if that has left the values as they were."""
        return self._read_mark() != self._mark or self.has_changed()

    @override
    def has_changed(self) -> bool:
        if not (self.can_restore and self.is_on_host):
            return self._read_mark() != self._mark
        if not isinstance(self.target, Tensor):
            return self.target.tobytes() != self.values.tobytes()
        return self.target.shape != self._shape or not _have_same_bits(_distinct(self.target), self.values)

    @override
    def restore(self) -> None:
        if self.is_on_host and not self.has_changed():  # its memory may be read-only
            return
        if not isinstance(self.target, Tensor):
            self.target[...] = self.values
            return
        with torch.inference_mode(self.target.is_inference()):
            if self.target.shape != self._shape:
                self.target.data = self.target.new_empty(self._shape)
            _distinct(self.target).copy_(self.values, non_blocking=_has_own_memory(self.target.device))


class _LateComparison:
    """Compares a tensor on an accelerator with an earlier copy of it, without waiting for the device."""

    def __init__(self, before: _ArrayCopy) -> None:
        self._before = before
        self._after = _ArrayCopy(before.target)
        self._has_arrived = torch.ones(())
        if _has_own_memory(device := before.target.device):
            # the device works in order, so once it has set this flag, both copies are on the host
            self._has_arrived = torch.zeros((), pin_memory=True)
            self._has_arrived.copy_(torch.ones((), device=device), non_blocking=True)

    def is_equal(self) -> Optional[bool]:
        """Returns whether the two copies are equal, or ``None`` while they are on their way."""
        if self._has_arrived != 1:
            return None
        return self._after.can_restore and _have_same_bits(self._before.values, self._after.values)


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Compares two tensors bit for bit, so that any dtype works, and NaN equals NaN."""
    pair = (first.contiguous(), second.contiguous())
    if first.numel() <= _SMALL_ITEMS:
        return bytes(_bytes_of(pair[0])) == bytes(_bytes_of(pair[1]))
    return torch.equal(*(tensor.view(-1).view(torch.uint8) for tensor in pair))


def _item_count(array: Any) -> int:
    return array.numel() if isinstance(array, Tensor) else array.size


def _copy_of(node: _Node, copies_values: Callable[[_Node], bool]) -> _Copy:
    """Returns the right kind of copy.

    ``copies_values`` says of each array whether it is copied or only watched.

    """
    value = node.value
    kind = type(value)
    if (container := _container_type(kind)) is not None:
        return _Copy(value) if container is tuple else _ItemsCopy(value)
    if issubclass(kind, Tensor):
        if isinstance(value, Parameter) or is_lazy(value):
            return _ParameterCopy(value)
        is_array = not value.is_meta and not _is_view_of_parameter(value)
    elif _is_numpy(value):
        is_array = value.flags.writeable and value.dtype.kind in "biufc"
    else:
        return _GeneratorCopy(value) if _is_generator(value) else _FieldsCopy(value)
    return _ArrayCopy(value, copies_values(node)) if is_array else _Copy(value)


class _Entry(NamedTuple):
    """Holds a node of the walk, and its copy."""

    node: _Node
    copy: Any


class _Copies:
    """Holds the copies of many objects."""

    def __init__(self, entries: Iterable[_Entry] = ()) -> None:
        self.entries = list(entries)

    @classmethod
    def of(cls, nodes: Iterable[_Node], copies_values: Callable[[_Node], bool]) -> "_Copies":
        return cls(_Entry(node, _copy_of(node, copies_values)) for node in nodes)

    def changed(self) -> list[_Entry]:
        return [entry for entry in self.entries if entry.copy.has_changed()]

    def let_go(self, ids: Container[int]) -> None:
        """Keeps only the values of these tensors, so that their memory on the device can be freed."""
        stand_ins = {}
        for index, (node, copy) in enumerate(self.entries):
            if (key := id(node.value)) in ids:
                self.entries[index] = _Entry(node, copy.stand_in())
                node.value = self.entries[index].copy.target
                stand_ins[key] = node.value
        for _, copy in self.entries:
            if isinstance(copy, _ItemsCopy):
                copy.values = [stand_ins.get(id(value), value) for value in copy.values]

    def restore(self, with_generators: bool = True) -> set[str]:
        """Restores all objects, and returns the paths of those that have changed and cannot be restored."""
        lost: set[str] = set()
        for node, copy in self.entries:
            if node.is_shared or not copy.can_restore:
                lost.update([node.path] if copy.has_changed() else ())
            elif with_generators or not isinstance(copy, _GeneratorCopy):
                copy.restore()
        return lost
