# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The private names of torch's tensors, modules, schedulers and compiler on which the fork relies."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.jit._script import OrderedDictWrapper
from torch.nn import Module, Parameter
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torch.utils._pytree import SUPPORTED_NODES, _get_node_type
from torch.utils.hooks import RemovableHandle

_EXTRA_COMPILED_GRAPHS = 64  # one for training and one for validation at each size, in the longest search
_ScriptDict = OrderedDictWrapper  # holds the tensors or children of a TorchScript module, under keys that are fixed
_HOOK_DICTS = [name for name in vars(Module()) if name.startswith(("_forward_", "_backward_"))]


@contextmanager
def _needs_private_names(feature: str) -> Iterator[None]:
    """Says which feature a missing name of torch's belongs to."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"{feature} relies on a private name that torch {torch.__version__} does not have ({error}). Use an earlier"
            " torch, or leave that feature out."
        ) from error


def _tensor_version(tensor: Tensor) -> int:
    """Returns a counter that each in-place write raises."""
    return tensor._version


def _is_view_of_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor._base, Parameter)


def _local_shard(tensor: Tensor) -> Optional[Tensor]:
    """Returns the very tensor in which a DTensor holds this rank's part, or ``None`` for another tensor."""
    return getattr(tensor, "_local_tensor", None)


def _dtensor_builder(tensor: Any) -> Callable[[Tensor], Tensor]:
    """Returns a function that makes a DTensor like this one from a local shard, and holds no reference to it."""
    kind = type(tensor)
    spec = tensor._spec
    return lambda shard: kind(shard, spec, requires_grad=False)


def _pytree_handler(node: Any) -> Any:
    """Returns what flattens and unflattens a container that torch's pytree knows, and else ``None``."""
    return SUPPORTED_NODES.get(_get_node_type(node))


def _parameter_dict(module: Module) -> dict[str, Any]:
    return module._parameters


def _initialized_parameters(module: Module) -> list[Tensor]:
    """Returns a module's own parameters, but for lazy ones."""
    return [value for value in _parameter_dict(module).values() if value is not None and not is_lazy(value)]


def _buffer_dict(module: Module) -> dict[str, Any]:
    return module._buffers


def _submodule_dict(module: Module) -> dict[str, Any]:
    return module._modules


def _non_persistent_names(module: Module) -> set[str]:
    return module._non_persistent_buffers_set


def _hook_dicts(module: Module) -> Iterator[dict]:
    """Yields the dicts that hold forward or backward hooks of a module or of its own parameters."""
    yield from filter(None, map(vars(module).get, _HOOK_DICTS))
    for parameter in _initialized_parameters(module):
        yield from filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks))


def _next_hook_id() -> int:
    """Returns a counter that rises whenever a hook is registered, on anything."""
    return RemovableHandle.next_id


def _is_batch_norm(module: Module) -> bool:
    return isinstance(module, _BatchNorm)


def _unsynced_batch_norm(module: Any, inputs: Tensor) -> Tensor:
    """Runs a ``SyncBatchNorm`` layer on this rank's samples alone."""
    return _BatchNorm.forward(module, inputs)


def _state_loaders(owner: Any) -> list[Any]:
    """Returns the methods through which a module or an optimizer loads its state."""
    methods = (getattr(owner, name, None) for name in ("load_state_dict", "_load_from_state_dict"))
    return [method for method in methods if method is not None]


def _has_load_hooks(owner: Any) -> bool:
    return any(hooks for name, hooks in vars(owner).items() if "load_state_dict_p" in name)  # pre and post


def _accepts_step_hooks(optimizer: Any) -> bool:
    """Returns ``False`` for a wrapper that has not called the constructor of ``Optimizer``."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def _nested_schedulers(scheduler: Any) -> Iterator[Any]:
    """Yields ``scheduler``, and those that a sequential or chained one holds."""
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _nested_schedulers(inner)


def _set_last_lr(scheduler: Any, rates: list[float]) -> None:
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = rates


def _uncompiled(model: Any) -> Any:
    """Returns the module that ``torch.compile`` has wrapped, or else ``model``."""
    return getattr(model, "_orig_mod", model)


def _has_compiled_method(module: Module) -> bool:
    methods = (inspect.getattr_static(type(module), "forward"), *filter(callable, vars(module).values()))
    return any(hasattr(method, "_torchdynamo_orig_callable") for method in methods)


def _uses_cuda_graphs() -> bool:
    return "torch._inductor.cudagraph_trees" in sys.modules and torch.cuda.is_initialized()


@contextmanager
def _discard_compiled_graphs() -> Iterator[None]:
    """Lets each trial compile for its own size, as training will, and then drops those graphs.

    If they were kept, they would use up torch's limit on recompilations.

    """
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None:
        yield
        return
    graphs = dynamo.utils.counters["stats"]["unique_graphs"]
    try:
        limit = dynamo.config.cache_size_limit + _EXTRA_COMPILED_GRAPHS
        with dynamo.config.patch(cache_size_limit=limit, automatic_dynamic_shapes=False):
            yield
    finally:
        if dynamo.utils.counters["stats"]["unique_graphs"] != graphs:
            dynamo.reset()
