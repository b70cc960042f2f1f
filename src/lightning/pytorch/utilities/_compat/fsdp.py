# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Resets and restores the private state of torch's two FSDP implementations."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.nn import Module

from lightning.pytorch.utilities._compat.torch import _needs_private_names
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities._state.tensor_store import _as_bytes, _TensorStore


def _instances(model: Module, name: str) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), name, ())
    return [module for module in model.modules() if isinstance(module, kind)]


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _reset_fsdp2(model: Module) -> None:
    """Ends a step that stopped anywhere, and frees the gathered parameters and their gradients."""
    modules = _instances(model, "FSDPModule")
    for module in modules:
        # this waits for the collectives that are under way, whose events the loop below only drops
        if hasattr(module, "reset_iter_state") and module._get_fsdp_state()._is_root:
            module.reset_iter_state()
    for state in (module._get_fsdp_state() for module in modules):
        state._training_state = type(state._training_state).IDLE
        state._modules_to_run_forward.clear()
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        _drop(
            state._comm_ctx, "all_gather_state", "reduce_scatter_state", "reduce_scatter_states", "post_forward_order"
        )
        for group in _groups(state):
            group._training_state = state._training_state
            group._sharded_state = type(group._sharded_state).SHARDED
            _drop(group, "_all_gather_result", "_all_reduce_state", "_partial_reduce_output", "_post_forward_indices")
            if hasattr(group, "_post_backward_pending"):  # from torch 2.16
                group._post_backward_pending = False
                group._partial_reduce_output_layout.clear()
                group._restore_unsharded_grad_dtypes()
            for parameter in group.fsdp_params:
                _drop(parameter, "unsharded_accumulated_grad")
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
                parameter.to_sharded()


def _drop(owner: Any, *names: str) -> None:
    for name in filter(vars(owner).__contains__, names):
        setattr(owner, name, [] if isinstance(getattr(owner, name), list) else None)


def _reset_fsdp1(model: Module) -> None:
    for state in _instances(model, "FullyShardedDataParallel"):
        state.training_state = type(state.training_state).IDLE
        state._post_backward_callback_queued = False
        if (handle := state._handle) is None or state._is_root is None:
            continue
        flat = handle.flat_param
        handle._training_state = type(handle._training_state).IDLE
        handle._ran_pre_backward_hook = False
        handle._needs_pre_backward_unshard = False
        handle._prefetched = False
        handle._needs_pre_forward_unshard = False
        handle._post_forward_index = None
        if hasattr(flat, "_post_backward_hook_state"):
            vars(flat).pop("_post_backward_hook_state")[-1].remove()
        flat.grad = None
        flat._post_backward_called = False
        _drop(flat, "_saved_grad_shard")
        handle.reshard(True)
        handle.post_reshard()
        state._exec_order_data.handles_post_forward_order.clear()


@_needs_private_names("Searching with a sharded model")
def _end_failed_step(model: Module) -> None:
    _reset_fsdp1(model)
    _reset_fsdp2(model)


@_needs_private_names("Searching with a sharded model")
def _reshard(model: Module) -> _Snapshot:
    """Leaves each parameter as a shard, and returns what only FSDP knows."""
    kept = _Snapshot()
    wrappers = _instances(model, "FullyShardedDataParallel")
    for module in _instances(model, "FSDPModule"):
        module.reshard()
        for parameter in (p for group in _groups(module._get_fsdp_state()) for p in group.fsdp_params):
            if "unsharded_accumulated_grad" in vars(parameter):
                kept.keep_attribute(parameter, "unsharded_accumulated_grad")
            elif (gradient := parameter.unsharded_accumulated_grad) is not None:  # from torch 2.16 it only forwards
                kept.on_restore(partial(setattr, parameter._unsharded_param, "grad", gradient.clone()))
        for group in _groups(module._get_fsdp_state()):
            if hasattr(group, "_post_backward_pending"):
                kept.keep_attribute(group, "_post_backward_pending")
    for wrapper in wrappers:
        wrapper.check_is_root()  # does the lazy initialization
        if wrapper._is_root:  # its first step learns the order of the modules, which a failed one would get wrong
            kept.keep(vars(wrapper._exec_order_data))
        if wrapper._handle is not None:
            kept.keep_attribute(wrapper._handle, "_pre_forward_order_index")
    return kept


@contextmanager
def _preserve_fsdp_state(model: Module, store: _TensorStore) -> Iterator[None]:
    """Restores FSDP's own state, which a snapshot of the shards does not hold."""
    kept = _reshard(model)
    wrappers = _instances(model, "FullyShardedDataParallel")
    with ExitStack() as stack:
        stack.callback(kept.restore)
        for handle in filter(None, (wrapper._handle for wrapper in wrappers)):
            stack.enter_context(_offload_gradients(handle.flat_param, store))
        yield


@contextmanager
def _offload_gradients(flat: Any, store: _TensorStore) -> Iterator[None]:
    """Moves FSDP1's gradients to ``store``, and afterwards restores the very same tensors.

    They are views of one another, in other shapes than their parameters, so they cannot be rebuilt.

    """
    gradients = [(p, p.grad) for p in (flat, *(flat._params or ())) if p.grad is not None]
    shard = getattr(flat, "_saved_grad_shard", None)
    storages = list(
        {t.data_ptr(): t.untyped_storage() for t in (flat.grad, shard) if t is not None and not t.is_pinned()}.values()
    )
    copies = [(storage.size(), store.put(_as_bytes(storage))) for storage in storages]
    for storage in storages:
        storage.resize_(0)
    for parameter, _ in gradients:
        parameter.grad = None
    _drop(flat, "_saved_grad_shard")
    try:
        yield
    finally:
        for storage, (size, handle) in zip(storages, copies):
            storage.resize_(size)
            store.get(handle, _as_bytes(storage))
        for parameter, gradient in gradients:
            data = parameter.data  # for the check of the shape
            parameter.data = gradient
            parameter.grad = gradient
            parameter.data = data
        if shard is not None:
            flat._saved_grad_shard = shard
