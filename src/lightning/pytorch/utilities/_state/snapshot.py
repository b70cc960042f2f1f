# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Records values, to which the same objects can be restored any number of times."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning.pytorch.utilities._state.copies import (
    _ArrayCopy,
    _FieldsCopy,
    _GeneratorCopy,
    _ItemsCopy,
    _ParameterCopy,
)
from lightning.pytorch.utilities._state.rng import _is_generator, _RNGState
from lightning.pytorch.utilities._state.serialize import _is_numpy
from lightning.pytorch.utilities._state.tensor_store import _SavedTensor, _TensorStore
from lightning.pytorch.utilities._state.walk import _ATTRIBUTES, _MISSING, _container_type, _Node, _roots, _walk

if TYPE_CHECKING:
    import lightning.pytorch as pl


class _Snapshot:
    """Saves values and restores them in place, so that references from outside, such as tied weights, stay right.

    The ``keep`` methods add to the record, and `restore` plays it back in the same order. Tensors are not kept alive,
    so one that a trial drops frees its memory as in training.

    Args:
        store: Where the values of tensors go. By default each is cloned on its own device.

    """

    def __init__(self, store: Optional[_TensorStore] = None) -> None:
        self._store = store or _TensorStore()
        self._tensors: dict[int, _SavedTensor] = {}
        self._steps: list[Callable[[], Any]] = []

    def restore(self) -> None:
        for tensor in self._tensors.values():
            tensor.is_restored = False
        for step in self._steps:
            step()

    def keep(self, value: Any) -> None:
        """Keeps a tensor, a generator, an optimizer or a container, with all of those that it holds."""
        for node in _walk(_roots({"": value}), _is_kept, max_items=math.inf):
            if isinstance(node.value, Tensor):
                self._steps.append(self._getter(node.value))
            elif _is_generator(node.value):
                self._steps.append(_GeneratorCopy(node.value).restore)
            elif _container_type(type(node.value)) not in (None, tuple):
                self._keep_weakly(_ItemsCopy(node.value))

    def keep_attribute(self, owner: Any, name: str) -> None:
        self._keep_weakly(_FieldsCopy(owner, [name]))
        self.keep(getattr(owner, name))

    def keep_items(self, container: Any) -> None:
        """Keeps which items a container holds, and not their values.

        Of a NumPy array it keeps the numbers.

        """
        self._steps.append((_ArrayCopy if _is_numpy(container) else _ItemsCopy)(container).restore)

    def keep_rng_state(self, device: Optional[torch.device] = None) -> None:
        self._steps.append(_RNGState(device).restore)

    def on_restore(self, step: Callable[[], Any]) -> None:
        self._steps.append(step)

    def _keep_weakly(self, copy: _ItemsCopy) -> None:
        getters = list(map(self._getter, copy.values))
        copy.values = []

        def restore() -> None:
            copy.values = [get() for get in getters]
            copy.restore()
            copy.values = []

        self._steps.append(restore)

    def _getter(self, value: Any) -> Callable[[], Any]:
        """Returns a function that gives ``value``.

        A tensor is restored first, and is made anew if it has died.

        """
        if not isinstance(value, Tensor) or value.is_meta:
            return lambda: value
        if is_lazy(value):
            return partial(_restored, _ParameterCopy(value))
        if id(value) not in self._tensors or self._tensors[id(value)].tensor() is not value:  # an `id` may be reused
            self._tensors[id(value)] = _SavedTensor(value, self._store)
        return self._tensors[id(value)].restore


def _restored(copy: _ParameterCopy) -> Tensor:
    copy.restore()
    return copy.target


def _is_kept(node: _Node) -> bool:
    if node.key is _ATTRIBUTES:
        return node.owner is not None and isinstance(node.owner.value, (Optimizer, LRScheduler))
    kind = type(node.value)
    return (
        bool(_container_type(kind)) or issubclass(kind, (Tensor, Optimizer, LRScheduler)) or _is_generator(node.value)
    )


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
def _swap_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets one attribute of an object, a class or a module for the length of the context."""
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _use_callbacks(trainer: "pl.Trainer", callbacks: Iterable["pl.Callback"]) -> AbstractContextManager:
    """Gives the Trainer other callbacks for the length of the context."""
    return _swap_attribute(trainer, "callbacks", list(callbacks))
