# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The state that `_Undo` has captured before one step, and how it is put back."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any, Optional

import torch
from torch import Tensor

from lightning.pytorch.utilities._snapshot.dict_copies import _DictCopies
from lightning.pytorch.utilities._snapshot.generators import (
    _RNGState,
    _set_generator_state,
)
from lightning.pytorch.utilities._snapshot.hooks import _Hooks, _SavedHooks
from lightning.pytorch.utilities._snapshot.snapshot import _replace_items, _Snapshot
from lightning.pytorch.utilities._torch_internals import (
    _ScriptDict,
    _tensor_version,
)


def _version(value: Any) -> Optional[int]:
    """Returns a number that changes with a write to a tensor, or with more than an append to a container."""
    if isinstance(value, Tensor):
        return None if value.is_inference() else _tensor_version(value)
    if isinstance(value, (list, deque, dict)):
        return id(next(iter(value), None))
    return len(value) if isinstance(value, set) else None


def _are_equal(array: Any, saved: Any) -> bool:
    if isinstance(array, Tensor):
        array = array.to(saved.device)
    return array.shape == saved.shape and bool(((array == saved) | (saved != saved)).all())


def _write(array: Any, saved: Any) -> None:
    """Leaves an array alone that has not changed, since an expanded tensor cannot be written to."""
    if _are_equal(array, saved):
        return
    if isinstance(array, Tensor) and array.shape != saved.shape:
        array.data = saved.to(array.device, copy=True)
    else:
        with torch.inference_mode(isinstance(array, Tensor) and array.is_inference()):
            (array.data if isinstance(array, Tensor) else array)[...] = saved


def _shallow_copy(container: Any) -> Any:
    return dict(container) if isinstance(container, (dict, _ScriptDict)) else list(container)


def _starts_with(items: Sequence[Any], first: Sequence[Any]) -> bool:
    """Returns whether ``items`` begins with the very objects of ``first``."""
    return len(items) >= len(first) and all(map(is_, first, items))


def _apply_changes(before: Any, after: Any, saved: Any) -> None:
    """Changes ``saved`` as a container has changed from ``before`` to ``after``."""
    if isinstance(saved, dict):
        for key in before.keys() - after.keys():
            saved.pop(key, None)
        saved.update({key: value for key, value in after.items() if key not in before or before[key] is not value})
    elif _starts_with(after, before):
        saved += after[len(before) :]
    else:
        saved[:] = after


class _State:
    """Holds the state before one step, which can be restored any number of times."""

    def __init__(self, device: Optional[torch.device], hooks: _Hooks) -> None:
        self.random = _RNGState(device)
        self._hooks = hooks
        self.hooks: _SavedHooks = {}
        self.generators: list[tuple[Any, Any]] = []
        self.attributes: list[tuple[dict, dict]] = []  # live dicts, and their copies
        self.submodules: list[_DictCopies] = []  # their attributes, buffers and children
        self.parameters: list[Tensor] = []
        self.requires_grad: list[bool] = []  # of each parameter
        self.containers: list[tuple[Any, Any]] = []
        self.batch_containers: list[tuple[Any, Any]] = []
        self.lengths: list[tuple[Any, int]] = []  # of containers that are too long to copy for every step
        self.stacks: list[tuple[list[Tensor], Tensor]] = []  # small tensors of one shape, and their copy
        self.copies: list[tuple[Any, Any]] = []
        self.watched: list[tuple[Any, Optional[int]]] = []
        self.batch_arrays: set[int] = set()
        self.others = _Snapshot()

    def restore(self, with_rng: bool = True) -> None:
        self._unpack_submodules()
        for attributes, saved in (*self.attributes, *self.containers):
            _replace_items(attributes, saved)
        self.restore_batch_containers()
        self._hooks.restore(self.hooks)
        for parameter, requires_grad in zip(self.parameters, self.requires_grad):
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
        for items, length in self.lengths:
            remove_last = items.popitem if isinstance(items, dict) else items.pop
            while len(items) > length:
                remove_last()
        for tensors, stack in self.stacks:
            if any(tensor.shape != stack.shape[1:] for tensor in tensors) or not torch.equal(
                torch.stack(tensors), stack
            ):
                for tensor, saved in zip(tensors, stack):
                    _write(tensor, saved)
        for array, saved in self.copies:
            _write(array, saved)
        self.others.restore()
        if with_rng:
            self.random.restore()
            for generator, state in self.generators:
                _set_generator_state(generator, state)

    @contextmanager
    def keep_changes(self) -> Iterator[None]:
        """Makes the changes inside the context a part of this state, so that `restore` does not undo them."""
        self._unpack_submodules()
        containers = [*self.attributes, *self.containers]
        contents = [_shallow_copy(container) for container, _ in containers]
        sizes = [len(items) for items, _ in self.lengths]
        copies = [*(pair for tensors, stack in self.stacks for pair in zip(tensors, stack)), *self.copies]
        versions = {id(array): _version(array) for array, _ in (*copies, *self.watched)}
        hooks_before = self._hooks.copy()
        flags_before = [parameter.requires_grad for parameter in self.parameters]
        yield
        for index, parameter in enumerate(self.parameters):
            if parameter.requires_grad != flags_before[index]:
                self.requires_grad[index] = parameter.requires_grad
        hooks_after = self._hooks.copy()
        for key in hooks_before.keys() | hooks_after.keys():
            _apply_changes(hooks_before.get(key, {}), hooks_after.get(key, {}), self.hooks.setdefault(key, {}))
        for (container, saved), before in zip(containers, contents):
            _apply_changes(before, _shallow_copy(container), saved)
        self.lengths = [(items, length + len(items) - size) for (items, length), size in zip(self.lengths, sizes)]
        for array, saved in copies:
            if _version(array) != versions[id(array)] and array.shape == saved.shape:
                saved.copy_(array.detach())
        self.watched = [
            (array, _version(array) if version == versions[id(array)] else version) for array, version in self.watched
        ]

    def _unpack_submodules(self) -> None:
        while self.submodules:
            self.attributes += self.submodules.pop().pairs()

    def restore_batch_containers(self) -> None:
        for container, saved in self.batch_containers:
            _replace_items(container, saved)

    def has_grown(self) -> bool:
        """Returns whether a list on the model is longer than it was."""
        lengths = [*self.lengths, *((items, len(saved)) for items, saved in self.containers if isinstance(items, list))]
        return any(len(items) > length for items, length in lengths)

    def lost(self) -> list[Any]:
        """Returns the arrays and containers that were written to and had not been copied."""
        return [array for array, version in self.watched if _version(array) != version]
