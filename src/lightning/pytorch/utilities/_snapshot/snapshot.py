# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A record of values, to which the same objects can be set back any number of times."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from operator import is_
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning.pytorch.utilities._snapshot.generators import (
    _generator_state,
    _is_generator,
    _RNGState,
    _set_generator_state,
)
from lightning.pytorch.utilities._snapshot.tensor_store import _SavedTensor, _TensorStore
from lightning.pytorch.utilities._torch_internals import _dtensor_builder, _local_shard, _ScriptDict

if TYPE_CHECKING:
    import lightning.pytorch as pl

_Restore = Callable[[], Any]  # puts a value back, and returns it


class _Snapshot:
    """Saves values and restores them in place, so that references from outside, such as tied weights, stay right.

    The ``keep`` methods add to the record, and `restore` plays it back in the same order.

    Args:
        store: Where the values of tensors go. By default each is cloned on its own device.

    """

    def __init__(self, store: Optional[_TensorStore] = None) -> None:
        self._store = store or _TensorStore()
        self._tensors: list[_SavedTensor] = []
        self._saved: dict[int, tuple[Callable[[], Any], _Restore]] = {}
        self._steps: list[_Restore] = []

    def restore(self) -> None:
        for tensor in self._tensors:
            tensor.is_restored = False
        for step in self._steps:
            step()

    def keep(self, value: Any) -> None:
        """Keeps a tensor, a generator or a container, with all of those that it holds."""
        self._steps.append(self._save(value))

    def keep_attribute(self, owner: Any, name: str) -> None:
        value = self._save(getattr(owner, name))
        assign = setattr if isinstance(owner, Tensor) else object.__setattr__
        self._steps.append(lambda: assign(owner, name, value()))

    def keep_items(self, container: Any) -> None:
        """Keeps which items a list, dict, deque or set holds, and not their values."""
        items = copy(container)
        self._steps.append(lambda: _replace_items(container, items))

    def keep_rng_state(self, device: Optional[torch.device] = None) -> None:
        self._steps.append(_RNGState(device).restore)

    def on_restore(self, step: Callable[[], Any]) -> None:
        self._steps.append(step)

    def _save(self, value: Any) -> _Restore:
        reference, restore = self._saved.get(id(value), (None, None))
        if reference is None or restore is None or reference() is not value:  # an `id` is reused once its object dies
            reference = _reference(value)
            self._saved[id(value)] = reference, lambda: value  # for a container that holds itself
            restore = self._save_new(value)
            self._saved[id(value)] = reference, restore
        return restore

    def _save_new(self, value: Any) -> _Restore:
        if isinstance(value, Tensor) and is_lazy(value):
            return _save_lazy(value)
        if isinstance(value, Tensor) and _local_shard(value) is not None:
            return self._save_shard(value)
        if isinstance(value, Tensor) and not value.is_meta:
            self._tensors.append(_SavedTensor(value, self._store))
            return self._tensors[-1].restore
        if isinstance(value, (dict, _ScriptDict)):
            entries = [(key, self._save(item)) for key, item in value.items()]
            return lambda: _replace_items(value, {key: item() for key, item in entries})
        if isinstance(value, (list, deque)) or type(value) is tuple:
            items = [self._save(item) for item in value]
            if type(value) is tuple:
                return lambda: tuple(item() for item in items)
            return lambda: _replace_items(value, [item() for item in items])
        if _is_generator(value):
            state = _generator_state(value)
            return lambda: _set_generator_state(value, state)
        if isinstance(value, (Optimizer, LRScheduler)):  # one that another wraps
            self.keep(vars(value))
        return lambda: value

    def _save_shard(self, tensor: Any) -> _Restore:
        """Saves this rank's part of a DTensor."""
        reference = _reference(tensor)
        build = _dtensor_builder(tensor)
        shard = self._save(_local_shard(tensor))

        def restore() -> Tensor:
            nonlocal reference
            local = shard()
            found = reference()
            if found is None:
                found = build(local)
                reference = weakref.ref(found)
            return found

        return restore


def _reference(value: Any) -> Callable[[], Any]:
    """Returns a weak reference to a tensor, so that one which a trial drops frees its memory.

    Other values are held strongly, and so is a sharded parameter, which torch cannot move while it is weakly held.

    """
    is_sharded_parameter = isinstance(value, torch.nn.Parameter) and _local_shard(value) is not None
    return weakref.ref(value) if isinstance(value, Tensor) and not is_sharded_parameter else lambda: value


def _replace_items(container: Any, items: Any) -> Any:
    """Leaves a container alone that has not changed, since it may be frozen, as the config of a diffusers model is."""
    if _are_identical(container, items):
        return container
    if not isinstance(container, _ScriptDict):
        container.clear()
    if isinstance(container, (dict, _ScriptDict)):
        for key, item in items.items():
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return container


def _are_identical(container: Any, items: Any) -> bool:
    if len(container) != len(items):
        return False
    if isinstance(container, (dict, _ScriptDict)):
        return list(container.keys()) == list(items.keys()) and all(map(is_, container.values(), items.values()))
    return all(map(is_, container, items))


def _save_lazy(tensor: Tensor) -> _Restore:
    kind = type(tensor)
    placeholder = tensor.data

    def restore() -> Tensor:
        if not is_lazy(tensor):
            tensor.grad = None
            tensor.data = placeholder
            tensor.__class__ = kind
        return tensor

    return restore


@contextmanager
def _override_attributes(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes, and afterwards puts all of ``owner``'s back, also those that other code has set."""
    before = dict(vars(owner))
    try:
        vars(owner).update(attributes)
        yield
    finally:
        for name in vars(owner).keys() - before.keys():
            del vars(owner)[name]
        vars(owner).update(before)


@contextmanager
def _use_callbacks(trainer: "pl.Trainer", callbacks: Iterable["pl.Callback"]) -> Iterator[None]:
    """Gives the Trainer other callbacks for the length of the context."""
    before = trainer.callbacks
    trainer.callbacks = list(callbacks)
    try:
        yield
    finally:
        trainer.callbacks = before
