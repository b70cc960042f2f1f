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
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import is_
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from lightning.pytorch.utilities._batch import _MAX_VISITED, _SCALARS, _contents
from lightning.pytorch.utilities._metric_internals import _metric_states
from lightning.pytorch.utilities._plain_data import _is_numpy
from lightning.pytorch.utilities._snapshot.dict_copies import _copy_dicts, _DictCopier, _DictCopies
from lightning.pytorch.utilities._snapshot.generators import (
    _generator_state,
    _is_generator,
    _RNGState,
    _set_generator_state,
)
from lightning.pytorch.utilities._snapshot.hooks import _Hooks, _SavedHooks
from lightning.pytorch.utilities._snapshot.model import _has_lazy_parameters, _keep_extra_state
from lightning.pytorch.utilities._snapshot.snapshot import _are_identical, _replace_items, _Snapshot
from lightning.pytorch.utilities._torch_internals import (
    _buffer_dict,
    _initialized_parameters,
    _ScriptDict,
    _submodule_dict,
    _tensor_version,
)

_SMALL_ITEMS = 4096  # a tensor of up to this many is always copied
_FIRST_STEP_ITEMS = 2**23  # of larger ones are copied before the first step, to see whether it writes to them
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


def _may_change_in_place(value: Any) -> bool:
    if type(value) in _SCALARS:
        return False
    return isinstance(value, (*_CONTAINERS, tuple, Tensor)) or _is_numpy(value) or _is_generator(value)


def _is_writable(value: Any) -> bool:
    if type(value) is Tensor:
        return value.layout is torch.strided and not (value.requires_grad or value.is_nested or value.is_meta)
    return _is_numpy(value) and value.ndim > 0 and value.flags.writeable and not value.dtype.hasobject


def _items(array: Any) -> int:
    return array.numel() if isinstance(array, Tensor) else array.size


def _version(array: Any) -> Optional[int]:
    return _tensor_version(array) if isinstance(array, Tensor) and not array.is_inference() else None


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


def _apply_changes(before: Any, after: Any, saved: Any) -> None:
    """Changes ``saved`` as a container has changed from ``before`` to ``after``."""
    if isinstance(saved, dict):
        for key in before.keys() - after.keys():
            saved.pop(key, None)
        saved.update({key: value for key, value in after.items() if key not in before or before[key] is not value})
    elif len(after) >= len(before) and all(map(is_, before, after)):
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
        self.lengths: list[tuple[list, int]] = []  # of lists that are too long to copy for every step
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
            del items[length:]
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
        """Returns the arrays that were written to and had not been copied."""
        return [array for array, version in self.watched if _version(array) != version]


class _Undo:
    """Finds once where the state of some modules lies, so that `capture` need not look through them again.

    Args:
        modules: Their attributes, buffers, children, hooks, containers, metrics and generators are covered. Of their
            parameters, only ``requires_grad`` is.
        owners: Objects of which only the attributes are covered.
        device: The accelerator whose random state is covered.
        with_attributes: ``False`` leaves the attributes of all but the first module alone.
        hooks: Tracks the modules' hooks, if that is shared with another `_Undo`.

    """

    def __init__(
        self,
        modules: Iterable[Module],
        owners: Iterable[Any],
        device: torch.device,
        with_attributes: bool = True,
        hooks: Optional[_Hooks] = None,
    ) -> None:
        self._device = device
        self._with_attributes = with_attributes
        self._hooks = hooks or _Hooks()
        self._modules: dict[int, Module] = {}
        self._root: dict[str, Any] = {}  # the first module's attributes, which are looked through every time
        self._dicts = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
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
        for module in modules:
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
                if _may_change_in_place(attributes[name]) and not (is_torchs and type(attributes[name]) is tuple)
            ]

    def capture(self, batch: Any = None, is_complete: bool = False, with_batch_arrays: bool = True) -> _State:
        """Returns the present moment.

        Args:
            batch: What the step is given.
            is_complete: Copies long lists too, so that this moment can be put back after an earlier one was.
            with_batch_arrays: ``False`` covers only the containers in ``batch``.

        """
        state = _State(self._device, self._hooks)
        root = self._root
        held = [root[name] for name in root.keys() - _ROOT_ATTRIBUTES if _may_change_in_place(root[name])]
        held += [attributes.get(name) for attributes, name in self._places]
        arrays = self._visit(state, held, state.containers, is_complete, into_objects=False)
        metric_states = [attributes.get(name) for attributes, name in self._metric_states]
        state.lengths += [(items, len(items)) for items in metric_states if isinstance(items, list) and not is_complete]
        state.containers += [(items, list(items)) for items in metric_states if isinstance(items, list) and is_complete]
        state.copies += [(value, value.detach().clone()) for value in metric_states if isinstance(value, Tensor)]
        state.attributes = [(attributes, attributes.copy()) for attributes in self._dicts]
        state.hooks = self._hooks.copy()
        buffer_copies = self._buffer_dicts.copy()
        state.submodules = [self._submodules.copy(), buffer_copies, _copy_dicts(self._child_dicts)]
        state.parameters = self._parameters.copy()
        state.requires_grad = [parameter.requires_grad for parameter in self._parameters]

        # a batch that is about to move to another device is not written to
        in_batch = self._visit(state, [batch], state.batch_containers, is_complete, into_objects=True)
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

    def _stack_buffers(self, buffers: list[Any]) -> list[tuple[list[Tensor], Tensor]]:
        """Copies the small buffers, in the groups of the last time if those still hold."""
        if _are_identical(buffers, self._buffers):
            with suppress(RuntimeError):  # one was resized in place, as the observers of quantization do
                return _stacked(self._buffer_groups[0])
        self._buffers = buffers
        self._buffer_groups = _grouped(filter(_is_writable, buffers))
        return _stacked(self._buffer_groups[0])

    def _visit(self, state: _State, roots: list[Any], containers: list, is_complete: bool, into_objects: bool) -> list:
        """Notes the containers and generators in ``roots``, and returns the arrays."""
        arrays = []
        for node in _contents(*roots, into_objects=into_objects):
            if isinstance(node, _CONTAINERS):
                if is_complete or len(node) <= _MAX_VISITED:
                    containers.append((node, _shallow_copy(node)))
                elif isinstance(node, list):
                    state.lengths.append((node, len(node)))
            elif _is_writable(node):
                arrays.append(node)
            elif isinstance(node, Module) and not into_objects and id(node) not in self._modules:
                for module in node.modules() if not hasattr(node, "trainer") else ():
                    self._add(module)
            elif _is_generator(node):
                state.generators.append((node, _generator_state(node)))
        return arrays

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
        """Notes which large arrays the step since ``state`` has written to, so that they are copied from now on."""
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
