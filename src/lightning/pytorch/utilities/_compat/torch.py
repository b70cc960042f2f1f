# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Uses the private names of torch's tensors, modules, schedulers and compiler."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import SUPPORTED_NODES, _get_node_type
from torch.utils.hooks import RemovableHandle

_EXTRA_COMPILED_GRAPHS = 64  # one for training and one for validation at each size, in the longest search
_REGISTRIES = ("_parameters", "_buffers", "_modules")  # the dicts in which a module holds these attributes
_MODULE_ATTRIBUTES = frozenset(vars(Module()))
_parameter_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")  # each is a dict or `None`
_parameter_flags = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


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


def _flatten(tensors: list[Tensor]) -> Tensor:
    """Returns a copy of the values of all ``tensors``, in one dimension."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    return flat if len(tensors) > 1 else flat.clone()


def _version_watcher(tensor: Tensor) -> Tensor:
    """Returns a tensor that shares the version counter of ``tensor``, and none of its memory."""
    watcher = tensor.detach()
    watcher.data = tensor.new_empty(0)
    return watcher


def _is_used_elsewhere(storage: torch.UntypedStorage) -> bool:
    """Returns whether any tensor still refers to a storage."""
    return torch._C._storage_Use_Count(storage._cdata) > 1


def _is_view_of_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor._base, Parameter)


def _local_shard(tensor: Tensor) -> Optional[Tensor]:
    """Returns the very tensor in which a DTensor holds this rank's shard, or ``None`` for another tensor."""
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


def _buffer_dict(module: Module) -> dict[str, Any]:
    return module._buffers


def _submodule_dict(module: Module) -> dict[str, Any]:
    return module._modules


def _non_persistent_names(module: Module) -> set[str]:
    return module._non_persistent_buffers_set


def _count_hooks(model: Module) -> int:
    """Returns how many forward and backward hooks the modules and their parameters have."""
    names = [name for name in _MODULE_ATTRIBUTES if name.startswith(("_forward_", "_backward_"))]
    dicts = [vars(module).get(name) for module in model.modules() for name in names]
    dicts += [hooks for parameter in model.parameters() for hooks in _parameter_hooks(parameter)]
    return sum(map(len, filter(None, dicts)))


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


def _set_last_lr(scheduler: Any, lrs: list[float]) -> None:
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = lrs


def _uncompiled(model: Any) -> Any:
    """Returns the module that ``torch.compile`` has wrapped, or else ``model``."""
    return getattr(model, "_orig_mod", model)


def _has_compiled_method(module: Module) -> bool:
    methods = (inspect.getattr_static(type(module), "forward"), *filter(callable, vars(module).values()))
    return any(hasattr(method, "_torchdynamo_orig_callable") for method in methods)


def _run_eagerly() -> AbstractContextManager:
    """Runs compiled functions uncompiled.

    Under a dispatch mode, torch would give them up for the rest of the run.

    """
    return torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else nullcontext()


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Has float32 kernels keep their full precision.

    From 2.9 on, torch has a second set of switches, and refuses to read the older ones while the two disagree.

    """
    cudnn = torch.backends.cudnn
    operators = ("matmul", "conv", "rnn")
    owners: Any = (
        getattr(each, name, None) for each in (torch.backends.cuda, cudnn, torch.backends.mkldnn) for name in operators
    )
    has_switches = hasattr(cudnn, "conv")  # in torch 2.1, asking cuBLAS for an unknown one raises an `AssertionError`
    switches = [(owner, owner.fp32_precision) for owner in owners if has_switches and hasattr(owner, "fp32_precision")]
    with ExitStack() as stack:
        for owner, precision in switches:
            stack.callback(_set_fp32_precision, owner, precision)
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for owner, _ in switches:
            if owner.fp32_precision != "none":
                _set_fp32_precision(owner, "ieee")
        yield


def _set_fp32_precision(owner: Any, precision: str) -> None:
    if owner.fp32_precision != precision:  # setting it also ends its inheritance from the backend's own switch
        owner.fp32_precision = precision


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
