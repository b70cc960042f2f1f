# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A snapshot of what a step may change, which is cheap enough to take before every step.

It copies small tensors, and those that an earlier step has written to. Of the others it notes only the version.

"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from lightning.pytorch.utilities._batch import _MAX_VISITED, _SCALARS, _contents
from lightning.pytorch.utilities._metric_internals import _metric_states
from lightning.pytorch.utilities._plain_data import _is_numpy
from lightning.pytorch.utilities._snapshot.dict_copies import _copy_dicts, _DictCopier
from lightning.pytorch.utilities._snapshot.generators import (
    _generator_state,
    _is_generator,
)
from lightning.pytorch.utilities._snapshot.helpers import _is_for_threads, _is_helper
from lightning.pytorch.utilities._snapshot.hooks import _Hooks
from lightning.pytorch.utilities._snapshot.model import _has_lazy_parameters, _keep_extra_state
from lightning.pytorch.utilities._snapshot.snapshot import _are_identical
from lightning.pytorch.utilities._snapshot.undo_state import _are_equal, _shallow_copy, _State, _version
from lightning.pytorch.utilities._torch_internals import (
    _buffer_dict,
    _initialized_parameters,
    _submodule_dict,
)

_SMALL_ITEMS = 4096  # a tensor of up to this many is always copied
_FIRST_STEP_ITEMS = 2**23  # of larger ones are copied before the first step, to see whether it writes to them
_MAX_HELPER_PARTS = 1024  # containers and arrays. An object with more is taken for data
_FEW_ITEMS = 16  # a container of up to this many is always looked into
_CONTAINERS = (list, dict, set, deque)
_MODULE_ATTRIBUTES = frozenset(vars(Module())) | {"_hparams", "_hparams_initial", "_metric_attributes"}
# a LightningModule assigns these, and changes none of them in place
_ROOT_ATTRIBUTES = _MODULE_ATTRIBUTES | {
    "_device",
    "_dtype",
    "_fabric_optimizers",
    "_param_requires_grad_state",
    "_trainer",
}


def _is_writable(value: Any) -> bool:
    if type(value) is Tensor:
        return value.layout is torch.strided and not (value.requires_grad or value.is_nested or value.is_meta)
    return _is_numpy(value) and value.ndim > 0 and value.flags.writeable and not value.dtype.hasobject


def _items(array: Any) -> int:
    return array.numel() if isinstance(array, Tensor) else array.size


class _Undo:
    """Finds once where the state of some modules lies, so that `capture` need not look through them again.

    Args:
        modules: Their attributes, buffers, children, hooks, containers, metrics, generators and helper objects are
            covered. Of their parameters, only ``requires_grad`` is.
        dicts: Further dicts, of which only the entries are covered.
        device: The accelerator whose random state is covered.
        with_attributes: ``False`` leaves the attributes of all but the first module alone.
        hooks: Tracks the modules' hooks, if that is shared with another `_Undo`.
        callbacks: Their attributes are covered, and what is appended to their lists.

    """

    def __init__(
        self,
        modules: Iterable[Module],
        dicts: Iterable[dict[str, Any]],
        device: torch.device,
        with_attributes: bool = True,
        hooks: Optional[_Hooks] = None,
        callbacks: Iterable[Any] = (),
    ) -> None:
        self._device = device
        self._with_attributes = with_attributes
        self._hooks = hooks or _Hooks()
        self._modules: dict[int, Module] = {}
        self._root: dict[str, Any] = {}  # the first module's attributes, which are looked through every time
        self._callbacks = [vars(callback) for callback in callbacks]
        self._dicts = [*dicts, *self._callbacks]
        self._left_alone: set[int] = set()  # helpers that are large, or shared with a thread
        self._last_items: dict[int, int] = {}  # the id of each long list's last item, when it was first seen
        self._submodules = _DictCopier()
        self._buffer_dicts = _DictCopier()
        self._child_dicts: list[dict[str, Any]] = []
        self._parameters: list[Tensor] = []
        self._places: list[tuple[dict[str, Any], str]] = []  # attributes that hold a container or an array
        self._metric_states: list[tuple[dict[str, Any], str]] = []
        self._special: list[Module] = []  # lazy ones, and those with extra state
        self._buffers: list[Any] = []
        self._buffer_groups: tuple[list[list[Tensor]], list[Any]] = ([], [])
        self._written: set[int] = set()
        self._writes_batch = False
        self._is_first = True
        model, *submodules = modules
        self._is_helper = partial(_is_helper, model)
        for module in (model, *submodules):
            self._add(module)

    @property
    def modules(self) -> Iterable[Module]:
        return self._modules.values()

    def _add(self, module: Module) -> None:
        if id(module) in self._modules:
            return
        is_root = not self._modules
        self._modules[id(module)] = module
        self._hooks.add(module)
        attributes = vars(module)
        if _has_lazy_parameters(module) or type(module).set_extra_state is not Module.set_extra_state:
            self._special.append(module)
        if is_root or isinstance(module, Metric):
            self._dicts.append(attributes)
        elif self._with_attributes:
            self._submodules.add(attributes)
        if _buffer_dict(module) or is_root:
            self._buffer_dicts.add(_buffer_dict(module))
        if self._with_attributes:
            self._parameters += _initialized_parameters(module)
        if self._with_attributes and _submodule_dict(module):
            self._child_dicts.append(_submodule_dict(module))
        if isinstance(module, Metric):
            self._metric_states += [(attributes, name) for name in _metric_states(module)]
        elif is_root:
            self._root = attributes
        elif self._with_attributes:
            own = attributes.keys() - _MODULE_ATTRIBUTES
            is_torchs = type(module).__module__.startswith("torch.nn.")
            self._places += [
                (attributes, name)
                for name in own
                if self._may_change_in_place(attributes[name]) and not (is_torchs and type(attributes[name]) is tuple)
            ]

    def _may_change_in_place(self, value: Any) -> bool:
        if type(value) in _SCALARS:
            return False
        is_container = isinstance(value, (*_CONTAINERS, tuple, Tensor)) or _is_numpy(value)
        return is_container or _is_generator(value) or self._is_helper(value)

    def capture(self, batch: Any = None, is_complete: bool = False, with_batch_arrays: bool = True) -> _State:
        """Returns the present moment.

        Args:
            batch: What the step is given.
            is_complete: Copies long lists too, so that this moment can be put back after an earlier one was.
            with_batch_arrays: ``False`` covers only the containers in ``batch``.

        """
        state = _State(self._device, self._hooks)
        root = self._root
        held = [root[name] for name in root.keys() - _ROOT_ATTRIBUTES if self._may_change_in_place(root[name])]
        held += [attributes.get(name) for attributes, name in self._places]
        arrays = self._sort_into(state, self._contents_of(held), state.containers, is_complete)
        in_callbacks = [value for attributes in self._callbacks for value in attributes.values()]
        callback_dicts = [value for value in in_callbacks if isinstance(value, dict) and len(value) <= _FEW_ITEMS]
        in_callbacks += [value for entries in callback_dicts for value in list(entries.values())]
        metric_states = [attributes.get(name) for attributes, name in self._metric_states]
        appended = [value for value in in_callbacks if isinstance(value, list)]
        if is_complete:
            state.containers += [(items, list(items)) for items in appended]
        else:
            state.lengths += [(items, len(items)) for items in appended]
        # a metric's `forward` empties its lists in place, so their lengths would not do
        state.containers += [(value, list(value)) for value in metric_states if isinstance(value, list)]
        state.copies += [(value, value.detach().clone()) for value in metric_states if isinstance(value, Tensor)]
        state.attributes = [(attributes, dict(attributes)) for attributes in (*self._dicts, *callback_dicts)]
        state.hooks = self._hooks.copy()
        buffer_copies = self._buffer_dicts.copy()
        state.submodules = [self._submodules.copy(), buffer_copies, _copy_dicts(self._child_dicts)]
        state.parameters = self._parameters.copy()
        state.requires_grad = [parameter.requires_grad for parameter in self._parameters]

        # a batch that is about to move to another device is not written to
        in_batch = self._sort_into(state, _contents(batch), state.batch_containers, is_complete)
        in_batch = [array for array in in_batch if not isinstance(array, Tensor) or array.device == self._device]
        in_batch = in_batch if with_batch_arrays else []
        state.batch_arrays = set(map(id, in_batch))
        groups, large = _grouped(arrays + in_batch)
        state.stacks = _stacked(groups) + self._stack_buffers(buffer_copies.values)
        self._copy_or_watch(state, large + self._buffer_groups[1])
        for module in self._special:
            if _has_lazy_parameters(module):  # its first call changes its class, its hooks and its tensors
                state.others.keep_attribute(module, "__class__")
                state.others.keep(vars(module))
            elif type(module).set_extra_state is not Module.set_extra_state:
                _keep_extra_state(state.others, module)
        return state

    def _sort_into(self, state: _State, nodes: Iterable[Any], containers: list, is_complete: bool) -> list[Any]:
        """Notes the containers and generators among ``nodes``, and returns the arrays."""
        arrays = []
        for node in nodes:
            if isinstance(node, _CONTAINERS):
                if is_complete or len(node) <= _MAX_VISITED or id(node) in self._written:
                    containers.append((node, _shallow_copy(node)))
                    continue
                state.watched.append((node, _version(node)))
                if not isinstance(node, set):
                    state.lengths.append((node, len(node)))
            elif _is_writable(node):
                arrays.append(node)
            elif _is_generator(node):
                state.generators.append((node, _generator_state(node)))
        return arrays

    def _stack_buffers(self, buffers: list[Any]) -> list[tuple[list[Tensor], Tensor]]:
        """Copies the small buffers, in the groups of the last time if those still hold."""
        if _are_identical(buffers, self._buffers):
            with suppress(RuntimeError):  # one was resized in place, as the observers of quantization do
                return _stacked(self._buffer_groups[0])
        self._buffers = buffers
        self._buffer_groups = _grouped(filter(_is_writable, buffers))
        return _stacked(self._buffer_groups[0])

    def _contents_of(self, held: list[Any]) -> Iterator[Any]:
        """Yields what the modules' attributes hold, and begins to cover the modules among it."""
        closed = set(self._left_alone)
        for node in _contents(*held, enters=self._is_helper, closed=closed):
            if isinstance(node, (list, deque)) and self._is_log(node):
                closed.add(id(node))
            elif isinstance(node, Module):
                if id(node) not in self._modules and not hasattr(node, "trainer"):
                    for module in node.modules():
                        self._add(module)
            elif self._is_first and self._is_helper(node) and not self._can_cover(node):
                self._left_alone.add(id(node))
                closed.add(id(node))
            yield node

    def _is_log(self, items: Sequence[Any]) -> bool:
        """Returns whether it collects items, such as each step's outputs, which would take ever longer to look at."""
        return len(items) > _FEW_ITEMS and self._last_items.setdefault(id(items), id(items[-1])) != id(items[-1])

    def _can_cover(self, helper: Any) -> bool:
        parts = list(islice(_contents(helper, enters=self._is_helper), _MAX_HELPER_PARTS))
        return len(parts) < _MAX_HELPER_PARTS and not any(map(_is_for_threads, parts))

    def _copy_or_watch(self, state: _State, arrays: list[Any]) -> None:
        room = _FIRST_STEP_ITEMS if self._is_first else 0
        for array in sorted(arrays, key=_items) if self._is_first else arrays:
            is_in_batch = id(array) in state.batch_arrays
            is_written = (self._writes_batch or self._is_first) if is_in_batch else id(array) in self._written
            if not is_written and _items(array) > max(room, _SMALL_ITEMS):
                state.watched.append((array, _version(array)))
                continue
            room -= 0 if is_written else _items(array)
            state.copies.append((array, array.to("cpu", copy=True) if isinstance(array, Tensor) else array.copy()))

    def learn(self, state: _State) -> None:
        """Notes the large arrays and containers that have changed since ``state``, to copy them from now on."""
        written = state.lost()
        if self._is_first:
            written += [array for array, saved in state.copies if not _are_equal(array, saved)]
        self._writes_batch |= any(id(array) in state.batch_arrays for array in written)
        self._written.update(id(array) for array in written if id(array) not in state.batch_arrays)

    def end_first_step(self) -> None:
        self._is_first = False


def _grouped(arrays: Iterable[Any]) -> tuple[list[list[Tensor]], list[Any]]:
    """Returns the small tensors in groups that one ``torch.stack`` can copy, and all other arrays."""
    groups = defaultdict(list)
    others = []
    for array in arrays:
        if isinstance(array, Tensor) and array.numel() <= _SMALL_ITEMS and not array.is_quantized:
            groups[array.shape, array.dtype, array.device].append(array)
        else:
            others.append(array)
    return list(groups.values()), others


def _stacked(groups: list[list[Tensor]]) -> list[tuple[list[Tensor], Tensor]]:
    return [(group, torch.stack(group).detach()) for group in groups]
