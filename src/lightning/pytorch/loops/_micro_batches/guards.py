# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Notices what a step does to the things that are not restored: parameters, iterators and gradients."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Parameter
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.utilities._compat.torch import _is_view_of_parameter, _tensor_version
from lightning.pytorch.utilities._ranks.collectives import _before_each_collective
from lightning.pytorch.utilities._state.serialize import _fingerprint
from lightning.pytorch.utilities._state.tensor_store import _distinct, _is_plain
from lightning.pytorch.utilities._state.tracker import _State
from lightning.pytorch.utilities._state.walk import _children, _is_opaque_iterator, _list_names, _Node

_IDEMPOTENT = ("clamp", "clip", "embedding_renorm", "set_")  # doing these for each micro-batch changes nothing
_MAX_COMPARED = 2**16  # items of a tensor
_FINGERPRINT_ITEMS = 1024
_COMMUNICATES = (
    "the step communicates with other ranks, which under 'auto' may call it a different number of times, and then hang"
    " or exchange the wrong tensors (give `micro_batch_size` a fixed value)"
)


def _tensor_nodes(nodes: Iterable[_Node]) -> list[_Node]:
    """Returns the nodes of tensors that have values of their own."""
    tensors = (node for node in nodes if isinstance(node.value, Tensor) and not is_lazy(node.value))
    plain = (node for node in tensors if _is_plain(node.value) and not _is_view_of_parameter(node.value))
    return [node for node in plain if node.value.numel() and not node.value.is_meta]


class _WriteGuard:
    """Copies a tensor just before an operator writes to it, so that it need not copy all parameters."""

    def __init__(self, nodes: Iterable[_Node]) -> None:
        self._data = {node: node.value.data for node in _tensor_nodes(nodes)}  # for a step that assigns to `data`
        self._by_storage: dict[StorageWeakRef, list[_Node]] = defaultdict(list)
        for node, data in self._data.items():
            self._by_storage[StorageWeakRef(data.untyped_storage())].append(node)
        self._copies: dict[_Node, Tensor] = {}
        self._written: set[_Node] = set()

    def before_write(self, tensor: Tensor, operator: str) -> None:
        if type(tensor) not in (Tensor, Parameter) or tensor.layout is not torch.strided:  # it has no storage to ask
            return
        for node in self._by_storage.get(StorageWeakRef(tensor.untyped_storage()), ()):
            if node not in self._copies:
                self._copies[node] = _distinct(self._data[node]).to("cpu", copy=True)
            if not operator.startswith(_IDEMPOTENT):
                self._written.add(node)

    def restore(self) -> set[str]:
        """Restores the tensors that were written to, and returns their paths."""
        for node, copy in self._copies.items():
            with torch.inference_mode(node.value.is_inference()):
                _distinct(self._data[node]).copy_(copy)
        for node, data in self._data.items():
            if node.value.data_ptr() != data.data_ptr():
                node.value.data = data
        self._written.clear()
        return {node.path for node in self._copies}

    def changes(self) -> dict[_Node, tuple[Tensor, Tensor]]:
        """Returns evenly spread items of each tensor that was written to or replaced, from before and from now."""
        return {
            node: (_sample(self._copies.get(node, data)), _sample(_distinct(node.value)))
            for node, data in self._data.items()
            if node in self._written or node.value.data_ptr() != data.data_ptr()
        }


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: tensor.numel() // _MAX_COMPARED + 1].to("cpu", copy=True)


class _WatchedIterator:
    """Stands in for an iterator, and calls ``before_next`` for each item that is asked of it."""

    def __init__(self, iterator: Any, before_next: Callable[[], None]) -> None:
        self._iterator = iterator
        self._before_next = before_next

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __iter__(self) -> "_WatchedIterator":
        return self

    def __next__(self) -> Any:
        self._before_next()
        return next(self._iterator)


@contextmanager
def _watch_iterators(nodes: Iterable[_Node], before_next: Callable[[str], None]) -> Iterator[None]:
    """Calls ``before_next`` with the path of any iterator among ``nodes`` that is about to be drawn from."""

    def unwrap(container: Any, watched: _WatchedIterator) -> None:
        for key, value in _children(container):  # the step may have started a new one
            if value is watched:
                container[key] = watched._iterator

    with ExitStack() as stack:
        for node in (node for node in nodes if type(node.value) in (dict, list)):
            for key, value in _children(node.value):
                if _is_opaque_iterator(value):
                    node.value[key] = _WatchedIterator(value, partial(before_next, _Node(value, node, key).path))
                    stack.callback(unwrap, node.value, node.value[key])
        yield


@contextmanager
def _warn_of_repeated_effects(
    stage: _Stage, start: _State, restored_parameters: set[int], known: set[str], may_communicate: bool
) -> Iterator[None]:
    """Warns if a step that runs again writes to what is not restored, advances an iterator or communicates.

    Args:
        stage: The stage whose step it is.
        start: The state that was restored.
        restored_parameters: The ids of the parameters that were restored too.
        known: The paths at which the check has seen the step change something.
        may_communicate: Whether the other ranks run the step again as well.

    """
    restored = start.restorable_arrays()
    nodes = [node for node in stage.tracker.nodes() if node.path not in restored]
    before = {node: _marks(node.value) for node in _tensor_nodes(nodes) if id(node.value) not in restored_parameters}
    changed = known & {node.path for node in before}
    warn = partial(stage.warn_once, f"A batch runs again after memory has run out, and {_COMMUNICATES}.")
    with _watch_iterators(nodes, changed.add), nullcontext() if may_communicate else _before_each_collective(warn):
        yield
    for node, (values, version) in before.items():
        new_values, new_version = _marks(node.value)
        # a write that raises the version of a buffer would have been noticed in the failed attempt
        if new_values != values and (new_version == version or isinstance(node.value, Parameter)):
            changed.add(node.path)
    if changed:
        stage.warn_once(
            f"The step changes {_list_names(changed)}, and ran again after memory had run out. Parameters and iterators"
            " are not restored, so that change may have been made twice. Move it to a batch hook, such as"
            " `on_train_batch_start`."
        )


def _marks(tensor: Tensor) -> tuple[int, int]:
    """Returns a fingerprint of a tensor's values, and its version."""
    return _fingerprint(tensor, _FINGERPRINT_ITEMS), 0 if tensor.is_inference() else _tensor_version(tensor)


class _OnGradientUse(TorchFunctionMode):
    """Calls ``callback`` when the ``grad`` of a tensor is read or set.

    The backward pass itself is not watched, since torch suspends a mode inside the functions that it has seen.

    """

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Optional[dict] = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.grad:
            self._callback()
        return func(*args, **(kwargs or {}))
