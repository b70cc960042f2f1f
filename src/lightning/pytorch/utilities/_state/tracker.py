# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Copies before each step the state that it may change, so that a failed step can be rolled back.

Walking through a large model takes longer than a small step. So the tracker walks through everything once, and sees
what the step then changes. Before later steps it copies those objects alone. It keeps its first copy of all others, the
constants, and compares them with that from time to time. One that has changed is copied for every step from then on.

"""

import gc
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from operator import is_, methodcaller
from typing import Any, Callable, Optional

import torch
from typing_extensions import override

from lightning.pytorch.utilities._compat.torch import _flatten, _parameter_flags, _tensor_version
from lightning.pytorch.utilities._state.copies import (
    _SMALL_ITEMS,
    _ArrayCopy,
    _Copies,
    _Entry,
    _item_count,
    _LateComparison,
)
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.tensor_store import _has_own_memory, _is_plain
from lightning.pytorch.utilities._state.walk import _ATTRIBUTES, _MISSING, _is_state, _Node, _roots, _walk

_TRIAL_ITEMS = 2**23  # of larger arrays are copied in a full walk, to see whether the step writes to them
_SMALL_COST = 256  # constants that cost no more are compared before every step. That is a model of about 75 modules
_COST_PER_STEP = 32  # for larger models, on average


class _Constants(_Copies):
    """Holds the copies of objects that no step has changed so far.

    Nearly all are built-in containers, plain objects and parameters, which loops that run in C compare together.

    """

    def __init__(self, entries: Iterable[_Entry] = ()) -> None:
        super().__init__(entries)
        self.ids = {id(node.value) for node, _ in self.entries}
        self._groups: dict[Optional[str], list[Any]] = defaultdict(list)
        for entry in self.entries:
            group = entry.copy.group
            self._groups[group].append(entry if group is None else entry.node.value)
        self._others = _Copies(self._groups[None])
        self._contents = list(self._read())
        self.cost = len(self._contents) / 16 + sum(copy.cost for _, copy in self._others.entries)

    def _read(self) -> Iterator[Any]:
        groups = self._groups
        return chain(
            filter(None, groups["empty"]),
            chain.from_iterable(map(chain, groups["list"], repeat([None]))),  # the `None` marks where each one ends
            chain.from_iterable(map(chain, groups["dict"], map(methodcaller("values"), groups["dict"]))),
            map(type, groups["object"]),
            chain.from_iterable(map(_parameter_flags, groups["parameter"])),
            [_MISSING],
        )

    @override
    def changed(self) -> list[_Entry]:
        is_same = all(map(is_, self._read(), self._contents))
        return self._others.changed() if is_same else super().changed()


class _FlatCopy:
    """Copies many small tensors of one device and dtype in one call, such as the buffers of all BatchNorm layers."""

    def __init__(self, nodes: list[_Node]) -> None:
        self._nodes = nodes
        tensors = [node.value for node in nodes]
        self._shapes = [tensor.shape for tensor in tensors]
        self._versions = list(map(_tensor_version, tensors))
        self._values = _flatten(tensors).to("cpu", non_blocking=True)

    @cached_property
    def entries(self) -> list[_Entry]:
        """A copy of each single tensor, which only a step that is rolled back or checked needs."""
        pieces = self._values.split([shape.numel() for shape in self._shapes])
        return [
            _Entry(node, _ArrayCopy.of_values(node.value, piece.view(shape), version))
            for node, piece, shape, version in zip(self._nodes, pieces, self._shapes, self._versions)
        ]


@dataclass
class _State:
    """Holds the state before one step, which can be restored any number of times."""

    copies: _Copies
    constants: _Constants
    is_verified: bool  # the constants equalled their copies at this moment
    random: _RNGState
    flat_copies: list[_FlatCopy]

    @property
    def _all_copies(self) -> _Copies:
        return _Copies(chain(self.copies.entries, *(flat.entries for flat in self.flat_copies)))

    def changed(self) -> list[_Entry]:
        """Returns the objects that are known to have changed since."""
        return self._all_copies.changed() + (self.constants.changed() if self.is_verified else [])

    def restorable_arrays(self) -> set[str]:
        """Returns the paths of the arrays whose values were copied."""
        entries = (*self._all_copies.entries, *self.constants.entries)
        return {node.path for node, copy in entries if isinstance(copy, _ArrayCopy) and copy.can_restore}

    def restore(self, with_generators: bool = True) -> set[str]:
        """Restores the state, and returns the paths of the objects that have changed and could not be restored.

        An unverified constant is among those, since it may have changed before this moment.

        """
        changed = _Copies(self.constants.changed())
        lost = changed.restore(with_generators) if self.is_verified else {node.path for node, _ in changed.entries}
        if with_generators:
            self.random.restore()
        return lost | self._all_copies.restore(with_generators)

    @contextmanager
    def revisited(self) -> Iterator[set[str]]:
        """Goes back to this state for the length of the context, and then returns to the present one.

        Yields the paths of the objects that could not be taken back.

        """
        # on an accelerator a write may leave no sign, so all copies count
        entries = (*self._all_copies.entries, *self.constants.changed())
        present = _Copies.of((node for node, copy in entries if copy.can_restore), lambda _: True)
        random = _RNGState(self.random.device)
        try:
            yield self.restore()
        finally:
            self.restore(with_generators=False)
            present.restore()
            random.restore()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pauses the collector, which a walk through a large model would set off many times with its new objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Tracker:
    """Tracks the state that some objects hold.

    Args:
        roots: The objects, by the name with which their paths begin.
        device: The accelerator whose random state is covered.
        includes: Says which of the objects that they hold are covered.

    """

    def __init__(
        self, roots: dict[str, Any], device: Optional[torch.device], includes: Callable[[_Node], bool] = _is_state
    ) -> None:
        self.roots = roots
        self._device = device
        self._includes = includes
        self._changing: set[tuple[int, Any]] = set()  # the places of the objects that have ever changed
        self._written: set[str] = set()  # the paths of the arrays that a step has written to
        self.replaced: set[str] = set()  # and of the large ones on an accelerator that a step has replaced
        # large tensors on an accelerator count as written until a comparison shows that a step has left them alone
        self._uncompared: list[_Entry] = []
        self._comparisons: dict[_Node, _LateComparison] = {}
        self._judged: set[str] = set()  # the paths that need no further comparison
        self._forget()

    def _forget(self) -> None:
        """Makes the next `capture` walk through everything."""
        self._constants = _Constants()
        self._outer = _Constants()  # those of them that no submodule holds, and that hooks may well change
        self._starts = _roots(self.roots)  # the outermost objects that are not constant
        self._small_tensors: dict[Any, list[_Node]] = defaultdict(list)  # set apart from those, by device and dtype
        self._unverified_steps = 0
        self._fewest_copies = math.inf
        self._extra_copies = 0.0

    def release(self) -> None:
        """Lets go of all objects, so that those which the program drops meanwhile are freed."""
        unfinished = (*self._comparisons, *(node for node, _ in self._uncompared))
        self._judged -= {node.path for node in unfinished}
        self._comparisons.clear()
        self._uncompared.clear()
        self._forget()

    def nodes(self) -> list[_Node]:
        return list(_walk(_roots(self.roots), self._includes))

    def verify(self) -> None:
        """Compares the constants with their copies."""
        self._unverified_steps = 0
        if changed := self._constants.changed():
            self._changing.update(_place(node) for node, _ in changed)
            self._forget()

    @_without_garbage_collection()
    def capture(self, verifies: bool = True) -> _State:
        """Returns the present state.

        Without ``verifies``, the constants are compared only when that is due.

        """
        if self._comparisons:
            self._read_comparisons()
        cost = self._constants.cost
        self._unverified_steps += 1
        is_due = verifies or cost <= _SMALL_COST or cost <= _COST_PER_STEP * self._unverified_steps
        if is_due or (self._outer.cost <= _SMALL_COST and self._outer.changed()):
            self.verify()
        if self._extra_copies > len(self._constants.entries):  # such as the items of a list that keeps growing
            self._forget()
        room = 0 if self._constants.entries else _TRIAL_ITEMS

        def copies_values(node: _Node) -> bool:
            nonlocal room
            items = _item_count(node.value)
            if items <= _SMALL_ITEMS or node.path in self._written:
                return True
            fits = items <= room
            room -= items if fits else 0
            return fits

        copies = _Copies.of(_walk(self._starts, self._includes, self._constants.ids), copies_values)
        if self._constants.entries:
            self._fewest_copies = min(self._fewest_copies, len(copies.entries))
            self._extra_copies += len(copies.entries) - self._fewest_copies
        if self.replaced:
            copies.let_go({id(node.value) for node in _large_on_device(copies) if node.path in self.replaced})
        try:
            flat_copies = list(map(_FlatCopy, self._small_tensors.values()))
        except RuntimeError:  # they do not fit, or one has moved
            self._forget()
            return self.capture()
        return _State(copies, self._constants, self._unverified_steps == 0, _RNGState(self._device), flat_copies)

    def free_replaced(self, state: _State) -> None:
        """Stops this state and later ones from holding on the device the large tensors that the step has replaced."""
        if held := _large_on_device(state.copies):
            alive = {id(node.value) for node in _walk(self._starts, self._includes, self._constants.ids)}
            replaced = [node for node in held if id(node.value) not in alive]
            self.replaced.update(node.path for node in replaced)
            self._judged |= self.replaced  # a comparison would hold them too
            state.copies.let_go({id(node.value) for node in replaced})

    def _read_comparisons(self) -> None:
        for node, comparison in list(self._comparisons.items()):
            if (is_equal := comparison.is_equal()) is not None:
                del self._comparisons[node]
            if is_equal:
                self._written.discard(node.path)
                self._changing.discard(_place(node))
                self._forget()

    @_without_garbage_collection()
    def learn(self, state: _State, has_failed: bool = False) -> None:
        """Notes what the step has changed that began at ``state``.

        One that has failed may not have done all.

        """
        self.free_replaced(state)
        is_full = not state.constants.entries
        for node, copy in state.copies.entries:
            if not is_full and copy.can_restore:
                continue
            if isinstance(copy, _ArrayCopy) and copy.was_written():
                self._written.add(node.path)
                self._judged.add(node.path)
            elif isinstance(copy, _ArrayCopy) and _may_change_unseen(node, copy) and node.path not in self._judged:
                self._written.add(node.path)
                if _item_count(node.value) > _SMALL_ITEMS:
                    self._judged.add(node.path)
                    self._uncompared.append(_Entry(node, copy))
            elif not copy.has_changed():
                continue
            self._changing.add(_place(node))
        while self._uncompared and not has_failed:
            node, copy = self._uncompared.pop()
            self._comparisons[node] = _LateComparison(copy)
        if not is_full:
            return
        alive = {id(node.value) for node in _walk(_roots(self.roots), self._includes)}
        entries = [entry for entry in state.copies.entries if id(entry.node.value) in alive]
        self._forget()
        self._constants = _Constants(map(_without_large_values, filter(self._is_constant, entries)))
        self._outer = _Constants(entry for entry in self._constants.entries if not _is_in_a_submodule(entry.node))
        ids = self._constants.ids
        self._starts = []
        for node, copy in entries:
            if id(node.value) in ids or (node.owner and id(node.owner.value) not in ids):
                continue
            if _is_small_tensor(node.value) and copy.can_restore:
                self._small_tensors[node.value.device, node.value.dtype].append(node)
            else:
                self._starts.append(node)

    def _is_constant(self, entry: _Entry) -> bool:
        node = entry.node
        # hooks set the attributes of the model, the datamodule and the callbacks
        is_of_a_root = node.key is _ATTRIBUTES and node.owner is not None and node.owner.owner is None
        return not is_of_a_root and _place(node) not in self._changing


def _place(node: _Node) -> tuple[int, Any]:
    """Returns what identifies an object even if it is replaced, and does not keep it alive."""
    return id(node.owner and node.owner.value), node.key


def _is_small_tensor(value: Any) -> bool:
    """Returns whether it is a plain tensor that can be copied with others, without waiting for its device."""
    if type(value) is not torch.Tensor or not _is_plain(value) or value.is_inference() or value.requires_grad:
        return False
    return value.numel() <= _SMALL_ITEMS and value.is_contiguous() and (value.is_cpu or _has_own_memory(value.device))


def _large_on_device(copies: _Copies) -> list[_Node]:
    arrays = (node for node, copy in copies.entries if isinstance(copy, _ArrayCopy) and not copy.is_on_host)
    return [node for node in arrays if node.value.numel() > _SMALL_ITEMS]


def _is_in_a_submodule(node: _Node) -> bool:
    return any(isinstance(each.value, torch.nn.Module) and each.owner is not None for each in (node, *node.owners()))


def _may_change_unseen(node: _Node, copy: _ArrayCopy) -> bool:
    """Returns whether it is a tensor on an accelerator, which cannot be compared at once without waiting.

    BatchNorm writes without raising a version. The items of a list, such as a metric's, are too many to copy each time.

    """
    is_in_a_list = any(type(each.key) is int for each in (node, *node.owners()))
    return copy.can_restore and not copy.is_on_host and not is_in_a_list


def _without_large_values(entry: _Entry) -> _Entry:
    node, copy = entry
    is_dropped = isinstance(copy, _ArrayCopy) and (not copy.is_on_host or _item_count(node.value) > _SMALL_ITEMS)
    return _Entry(node, _ArrayCopy(node.value, with_values=False)) if is_dropped else entry
