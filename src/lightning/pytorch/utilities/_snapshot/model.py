# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds what a step changes in a model and its optimizers."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torchmetrics import Metric, MetricCollection

from lightning.pytorch.utilities._batch import _contents
from lightning.pytorch.utilities._metric_internals import _default_states
from lightning.pytorch.utilities._snapshot.generators import _is_generator
from lightning.pytorch.utilities._snapshot.snapshot import _Snapshot
from lightning.pytorch.utilities._torch_internals import (
    _buffer_dict,
    _is_batch_norm,
    _is_view_of_parameter,
    _non_persistent_names,
    _parameter_dict,
    _submodule_dict,
)

_MAX_SEARCHED_ITEMS = 1000  # a longer list on the model is taken for data, and not searched for graphs


def _modules_and_metrics(model: Module) -> Iterator[Module]:
    """Yields the submodules, and the metrics that the model keeps in plain containers."""
    yield from model.modules()
    held = (value for value in vars(model).values() if value is not _submodule_dict(model))
    for item in _contents(*held, enters=None):
        if isinstance(item, (Metric, MetricCollection)):
            yield from item.modules()


def _training_batch_norms(modules: Iterable[Module]) -> list[Module]:
    return [module for module in modules if _is_batch_norm(module) and module.training]


def _keep_forward_state(snapshot: _Snapshot, model: Module, with_buffers: bool = True) -> None:
    """Keeps what a forward pass changes: metrics, buffers, extra state and the modules' own generators."""
    for module in _modules_and_metrics(model):
        if isinstance(module, (Metric, MetricCollection)):
            for value in vars(module).values():
                if isinstance(value, list):  # of every sample seen. Its items are added to, and never changed
                    snapshot.keep_items(value)
                elif value is not _parameter_dict(module) and value is not _default_states(module):
                    snapshot.keep(value)
            snapshot.keep_items(vars(module))
            continue
        if _buffer_dict(module) and (with_buffers or _non_persistent_names(module)):
            snapshot.keep(_buffer_dict(module))
        for generator in filter(_is_generator, vars(module).values()):
            snapshot.keep(generator)
        if type(module).set_extra_state is not Module.set_extra_state:
            _keep_extra_state(snapshot, module)


def _keep_training_modes(snapshot: _Snapshot, modules: Iterable[Module]) -> None:
    for module in modules:  # a TorchScript module keeps its mode outside its `__dict__`
        snapshot.on_restore(partial(setattr, module, "training", module.training))


def _keep_extra_state(snapshot: _Snapshot, module: Module) -> None:
    state = deepcopy(module.get_extra_state())
    snapshot.on_restore(lambda: module.set_extra_state(deepcopy(state)))


def _has_graph(value: Any) -> bool:
    """Returns whether ``value`` is a tensor that keeps an autograd graph alive.

    A view of a parameter, as FSDP puts in place of each weight, holds no memory.

    """
    return isinstance(value, Tensor) and not _is_view_of_parameter(value) and value.grad_fn is not None


def _graph_holders(model: Module) -> Iterator[tuple[Any, Any]]:
    """Yields each container and key at which an attribute of a module holds a tensor with a graph."""

    def search(container: Any, depth: int) -> Iterator[tuple[Any, Any]]:
        for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
            items = value if type(value) is tuple else (value,)
            if any(map(_has_graph, items)):
                yield container, key
            elif depth and type(value) in (list, dict) and len(value) <= _MAX_SEARCHED_ITEMS:
                yield from search(value, depth - 1)

    for module in model.modules():
        yield from search(vars(module), depth=2)


def _drop_new_graphs(snapshot: _Snapshot, model: Module) -> None:
    """Detaches the graphs that a trial leaves on the model, which take memory and break ``deepcopy``."""
    before = {id(container[key]): container[key] for container, key in _graph_holders(model)}

    def drop() -> None:
        for container, key in _graph_holders(model):
            if id(container[key]) not in before:
                container[key] = apply_to_collection(container[key], Tensor, Tensor.detach)

    snapshot.on_restore(drop)


def _has_lazy_parameters(module: Module) -> bool:
    return any(map(is_lazy, (*_parameter_dict(module).values(), *_buffer_dict(module).values())))


def _keep_weights(snapshot: _Snapshot, model: Module, optimization: Iterable[Any]) -> None:
    """Keeps parameters and their gradients, and the attributes of optimizers, schedulers and scalers."""
    parameters = {id(parameter): parameter for parameter in model.parameters()}
    for module in _modules_and_metrics(model):
        if _has_lazy_parameters(module):  # its first call changes its plain attributes and its class
            snapshot.keep_attribute(module, "__class__")
            snapshot.keep(vars(module))
        for part in filter(None, (_parameter_dict(module), _submodule_dict(module))):
            snapshot.keep(part)
    for owner in optimization:
        if hasattr(owner, "__dict__"):
            snapshot.keep(vars(owner))
        parameters.update({id(p): p for group in getattr(owner, "param_groups", ()) for p in group["params"]})
    for parameter in parameters.values():
        snapshot.keep_attribute(parameter, "grad")
