# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds what a step changes in a model and its optimizers."""

from collections import deque
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, Optional

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torchmetrics import Metric, MetricCollection

import lightning.pytorch as pl
from lightning.pytorch.utilities._compat.metrics import _default_states
from lightning.pytorch.utilities._compat.torch import (
    _MODULE_ATTRIBUTES,
    _buffer_dict,
    _is_batch_norm,
    _is_view_of_parameter,
    _non_persistent_names,
    _parameter_dict,
    _submodule_dict,
)
from lightning.pytorch.utilities._state.rng import _is_generator
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities._state.tracker import _Tracker
from lightning.pytorch.utilities._state.walk import (
    _ATTRIBUTES,
    _LIGHTNING,
    _children,
    _is_state,
    _Node,
    _package,
    _roots,
    _walk,
)

_MAX_SEARCHED_ITEMS = 2**12  # a longer list on the model is taken for data


def _is_ddp(trainer: "pl.Trainer") -> bool:
    """Returns whether the strategy is DDP itself, and not DeepSpeed or XLA, which are built on it."""
    kinds = pl.strategies
    others = (kinds.DeepSpeedStrategy, kinds.XLAStrategy)
    return isinstance(trainer.strategy, kinds.DDPStrategy) and not isinstance(trainer.strategy, others)


def _is_sharded(trainer: "pl.Trainer") -> bool:
    return isinstance(trainer.strategy, (pl.strategies.ModelParallelStrategy, pl.strategies.FSDPStrategy))


def _is_torch_optimizer(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _step_tracker(trainer: "pl.Trainer", optimizers: Optional[Iterable[Optimizer]] = None) -> _Tracker:
    """Returns a tracker of all that a step may change.

    Args:
        trainer: Its model, datamodule, schedulers and the user's callbacks are covered.
        optimizers: Those whose rates and options are covered. By default they are torch's own, since another optimizer
            may note in its groups that it has changed the parameters, as schedule-free ones do.

    """
    model = trainer.lightning_module
    is_sharded = _is_sharded(trainer)
    if optimizers is None:
        optimizers = list(filter(_is_torch_optimizer, trainer.optimizers))
    roots: dict[str, Any] = {"": model, "datamodule": trainer.datamodule}
    for index, callback in enumerate(trainer.callbacks):
        name = type(callback).__name__
        if _package(type(callback)) != _LIGHTNING and callback is not trainer.progress_bar_callback:
            roots[f"callbacks[{index}]" if name in roots else name] = callback
    roots.update({f"lr_schedulers[{i}]": each.scheduler for i, each in enumerate(trainer.lr_scheduler_configs)})
    roots.update({f"optimizers[{i}].param_groups": each.param_groups for i, each in enumerate(optimizers)})
    for name, module in model.named_modules(prefix="self") if is_sharded else ():
        roots[name] = module if isinstance(module, Metric) else _buffer_dict(module)

    def includes(node: _Node) -> bool:
        if is_sharded and node.owner is not None:  # its submodules hold FSDP's bookkeeping, and freed weights
            is_submodule = isinstance(node.value, (Module, Parameter)) and not isinstance(node.value, Metric)
            if is_submodule or node.key in _MODULE_ATTRIBUTES:
                return False
        return _is_state(node)

    return _Tracker(roots, trainer.strategy.root_device, includes)


def _held_by(module: Module) -> Iterator[_Node]:
    """Yields what a module's plain attributes hold in containers."""

    def includes(node: _Node) -> bool:
        is_loose = node.owner is None or isinstance(node.owner.value, (dict, list, tuple, deque))
        return is_loose and node.key is not _ATTRIBUTES and node.key not in _MODULE_ATTRIBUTES

    return _walk(_roots({"": vars(module)}), includes, max_items=_MAX_SEARCHED_ITEMS)


def _modules_and_metrics(model: Module) -> Iterator[Module]:
    """Yields the submodules, and the metrics that the model keeps in plain containers.

    Checkpoints list the states of metrics in this order.

    """
    yield from model.modules()
    for node in reversed(list(_held_by(model))):
        if isinstance(node.value, (Metric, MetricCollection)):
            yield from node.value.modules()


def _training_batch_norms(modules: Iterable[Module]) -> list[Module]:
    return [module for module in modules if _is_batch_norm(module) and module.training]


def _keep_forward_state(snapshot: _Snapshot, model: Module, with_buffers: bool = True) -> None:
    """Keeps what a forward pass changes: metrics, buffers, extra state and the modules' own generators."""
    for module in _modules_and_metrics(model):
        if isinstance(module, (Metric, MetricCollection)):
            _keep_metric(snapshot, module)
            continue
        if _buffer_dict(module) and (with_buffers or _non_persistent_names(module)):
            _keep_registry(snapshot, module, _buffer_dict(module))
        for generator in filter(_is_generator, vars(module).values()):
            snapshot.keep(generator)
        if type(module).set_extra_state is not Module.set_extra_state:
            _keep_extra_state(snapshot, module)


def _keep_metric(snapshot: _Snapshot, metric: Module) -> None:
    for value in vars(metric).values():
        if isinstance(value, list):  # of every sample seen. Its items are added to, and never changed
            snapshot.keep_items(value)
        elif value is not _parameter_dict(metric) and value is not _default_states(metric):
            snapshot.keep(value)
    snapshot.keep_items(vars(metric))


def _keep_registry(snapshot: _Snapshot, module: Module, registry: Any) -> None:
    """Keeps a module's dict of parameters or buffers, which in TorchScript is no real dict."""
    snapshot.keep(registry)
    for name, _ in () if isinstance(registry, dict) else registry.items():
        snapshot.keep_attribute(module, name)


def _keep_training_modes(snapshot: _Snapshot, modules: Iterable[Module]) -> None:
    for module in modules:  # a TorchScript module keeps its mode outside its `__dict__`
        snapshot.on_restore(partial(setattr, module, "training", module.training))


def _keep_extra_state(snapshot: _Snapshot, module: Module) -> None:
    state = deepcopy(module.get_extra_state())
    snapshot.on_restore(lambda: module.set_extra_state(deepcopy(state)))


def _graph_holders(model: Module) -> Iterator[tuple[Any, Any]]:
    """Yields each container and key at which an attribute of a module holds a tensor that keeps a graph alive.

    A view of a parameter, as FSDP puts in place of each weight, holds no memory.

    """
    containers = (node.value for module in model.modules() for node in _held_by(module))
    for container in (value for value in containers if type(value) in (list, dict)):
        for key, value in _children(container, _MAX_SEARCHED_ITEMS):
            tensors = [item for item in (value if type(value) is tuple else [value]) if isinstance(item, Tensor)]
            if any(not _is_view_of_parameter(tensor) and tensor.grad_fn is not None for tensor in tensors):
                yield container, key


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
        _keep_registry(snapshot, module, _parameter_dict(module))
        snapshot.keep(_submodule_dict(module))
    for owner in optimization:
        if hasattr(owner, "__dict__"):
            snapshot.keep(vars(owner))
        parameters.update({id(p): p for group in getattr(owner, "param_groups", ()) for p in group["params"]})
    for parameter in parameters.values():
        snapshot.keep_attribute(parameter, "grad")
