# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Uses the private names of ``DistributedDataParallel``, for steps that bypass the wrapper."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning.pytorch.utilities._compat.torch import _needs_private_names
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _swap_attribute

if TYPE_CHECKING:
    import lightning.pytorch as pl


def _keeps_marks(ddp: DistributedDataParallel) -> bool:
    """Returns whether any backward pass marks parameters as used, also one that bypasses the wrapper."""
    return ddp.find_unused_parameters and not ddp.static_graph and hasattr(ddp.reducer, "_reset_state")


@contextmanager
def _preserve_ddp_state(trainer: "pl.Trainer") -> Iterator[None]:
    """Restores what the wrapper remembers from one batch to the next."""
    ddp = trainer.model
    if not isinstance(ddp, DistributedDataParallel):
        yield
        return
    window_is_open = trainer.fit_loop.epoch_loop._window.is_open
    syncs_buffers = ddp.require_forward_param_sync  # False after a batch whose gradients were not reduced
    keeps_marks = _keeps_marks(ddp)
    with _needs_private_names("A search inside an accumulation window under DDP"):
        parameters = ddp._build_params_for_reducer()[0] if keeps_marks and window_is_open and not syncs_buffers else []
        if parameters and len(parameters) != len(ddp.reducer._get_local_used_map()):
            parameters = []  # some were frozen or unfrozen after wrapping, so the indices are not the reducer's
    marked = [index for index, parameter in enumerate(parameters) if parameter.grad is not None]
    try:
        yield
    finally:
        ddp.require_forward_param_sync = syncs_buffers
        if keeps_marks:
            ddp.reducer._reset_state()
            for index in marked:
                ddp.reducer._autograd_hook(index)


@contextmanager
def _simulate_bucket_views(ddp: Any) -> Iterator[None]:
    """Makes a trial's gradients take as little memory as they do with ``gradient_as_bucket_view``.

    A real step then keeps no gradient beside the buckets, which Python cannot reach. So here all gradients of a kind
    share one block of zeros, as long as the largest of them.

    """
    is_viewing = isinstance(ddp, DistributedDataParallel) and ddp.gradient_as_bucket_view
    parameters = [p for p in ddp.parameters() if p.requires_grad] if is_viewing else []
    blocks: dict[Any, torch.Tensor] = {}
    for parameter in sorted(parameters, key=torch.numel, reverse=True):
        if (kind := (parameter.dtype, parameter.device)) not in blocks:
            blocks[kind] = parameter.new_zeros(parameter.numel())

    def share(parameter: Any) -> None:
        if not parameter.grad.is_sparse:
            parameter.grad = blocks[parameter.dtype, parameter.device][: parameter.numel()].zero_().view_as(parameter)

    with ExitStack() as stack:
        for parameter in parameters:
            stack.callback(parameter.register_post_accumulate_grad_hook(share).remove)
        yield


def _bypass_ddp(strategy: "pl.strategies.Strategy") -> AbstractContextManager:
    """Runs steps on the bare model.

    DDP's forward pass broadcasts buffers, also under ``no_sync``, and makes the backward pass reduce gradients.

    """
    if isinstance(strategy.model, DistributedDataParallel):
        return _swap_attribute(strategy, "_model", strategy.lightning_module)
    return nullcontext()


class _TriggerReduction(torch.autograd.Function):
    """Adds zeros to the gradients in its backward pass, which makes DDP reduce what they hold.

    For an undefined gradient, autograd would not make the side stream on which DDP was built wait for the current one.
    The copy into the buckets could then race with earlier writes to the gradients.

    """

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.parameters = parameters
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Optional[torch.Tensor], ...]:
        return tuple(
            None if p.grad is None or p.grad.is_sparse else p.grad.new_zeros(()).expand_as(p) for p in ctx.parameters
        )


def _mark_gradients_as_used(ddp: Any) -> None:
    """Has DDP reduce the gradients that were loaded, although no later batch of their window may reach them.

    With ``find_unused_parameters``, it reduces only those that a backward pass has reached.

    """
    if isinstance(ddp, DistributedDataParallel) and ddp.find_unused_parameters and not ddp.static_graph:
        used = [parameter for parameter in ddp.parameters() if parameter.requires_grad and parameter.grad is not None]
        if used:
            with torch.enable_grad():
                _TriggerReduction.apply(*used).backward()


def _call_through_ddp(ddp: DistributedDataParallel, forward: Callable[[Any], Any]) -> Any:
    with _override_attributes(ddp.module, forward=forward):
        return ddp(0)  # on a GPU it needs an argument


def _reduce_gradients(ddp: Any) -> None:
    """Hands the local gradients to DDP's own reducer, so that communication hooks keep working."""
    if isinstance(ddp, DistributedDataParallel):
        trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
        # a rank whose micro-batches all had weight 0 has no gradient, and joins in with zeros
        reached = [parameter for parameter in trained if parameter.grad is not None] or trained
        if _keeps_marks(ddp):  # those of a failed attempt have no gradients
            ddp.reducer._reset_state()
        ddp.require_forward_param_sync = False
        _call_through_ddp(ddp, lambda _: _TriggerReduction.apply(*reached)).backward()
        ddp.require_forward_param_sync = ddp.module.automatic_optimization  # as Lightning's own steps leave it


def _broadcast_buffers(ddp: Any) -> None:
    """Broadcasts the buffers, as DDP does in the first forward pass after an optimizer step."""
    if isinstance(ddp, DistributedDataParallel) and ddp.will_sync_module_buffers():
        with torch.no_grad():
            _call_through_ddp(ddp, lambda _: None)


def _steps_inside_ddp(optimizer: Any) -> bool:
    """Returns whether it is a ``ZeroRedundancyOptimizer`` with ``overlap_with_ddp=True``."""
    return getattr(optimizer, "_overlap_with_ddp", False)
