# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gives torch's collectives local kernels, under which each rank acts as if the others held what it holds."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, Callable, NoReturn

import torch
import torch.distributed as dist
from lightning_utilities.core.imports import RequirementCache
from torch import Tensor

from lightning.pytorch.utilities._compat.torch import _needs_private_names
from lightning.pytorch.utilities._state.snapshot import _swap_attribute

_HAS_LOCAL_COLLECTIVES = RequirementCache("torch>=2.6.0")


def _fill(output: Tensor, source: Tensor) -> None:
    """Repeats or cuts ``source``, without a copy of it in between where the sizes allow."""
    if not source.numel():
        output.zero_()
    elif output.is_contiguous() and output.numel() % source.numel() == 0:
        for row in output.view(-1, source.numel()):
            if row.data_ptr() != source.data_ptr():  # FSDP2 gathers in place
                row.copy_(source.reshape(-1))
    else:
        flat = source.reshape(-1)
        flat = flat if len(flat) >= output.numel() else flat.repeat(output.numel() // len(flat) + 1)
        output.copy_(flat[: output.numel()].view(output.shape))


def _gather(outputs: list[Any], inputs: list[Tensor], *_: Any) -> None:
    for copies, source in zip(outputs, inputs):
        for output in copies:
            _fill(output, source)


def _scatter(outputs: list[Tensor], inputs: list[list[Tensor]], group: Any, *_: Any) -> None:
    for index, output in enumerate(outputs):  # only the source has inputs
        _fill(output, inputs[index][dist.ProcessGroup.unbox(group).rank()] if inputs else output.new_empty(0))


def _pairwise(outputs: list[Tensor], inputs: list[Tensor], *_: Any) -> None:
    for output, source in zip(outputs, inputs):
        _fill(output, source)


def _sum(tensors: list[Tensor], group: Any, operation: Any, *_: Any) -> None:
    """Multiplies by the number of ranks, so that code which counts them or divides by them gets what it expects.

    Older torch does not tell which reduction it is, and there the values stay as they are.

    """
    is_sum = operation._has_method("op") and operation.op() == dist.ReduceOp.SUM.value
    for tensor in tensors if is_sum else ():
        if tensor.dtype != torch.bool:
            tensor.mul_(dist.ProcessGroup.unbox(group).size())


def _receive(tensors: list[Tensor], *_: Any) -> None:
    for tensor in tensors:
        tensor.zero_()


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        f"`{name}` cannot run in a trial of the batch size finder, where each rank runs alone. Skip it while"
        " `trainer.tuning` is True."
    )


_KERNELS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("barrier", "monitored_barrier_", "broadcast_", "send"), lambda *_: None),
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_"), _sum),
    **dict.fromkeys(("allgather_", "gather_"), _gather),
    **dict.fromkeys(("scatter_", "reduce_scatter_"), _scatter),
    **dict.fromkeys(("alltoall_", "allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"), _pairwise),
    **dict.fromkeys(("_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"), lambda a, b, *_: _fill(a, b)),
    "allgather_coalesced_": lambda by_rank, inputs, *_: _gather(list(zip(*by_rank)), inputs),
    "recv_": _receive,
}


def _run_locally(schema: Any, kernel: Callable[..., Any], *args: Any, **_: Any) -> Any:
    with torch.no_grad():
        kernel(*args)
    future: Any = torch.futures.Future()
    future.set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (None, work, (args[0], work))[len(schema.returns)]


@contextmanager
def _local_kernels(device: torch.device) -> Iterator[None]:
    """Overrides the c10d operators, which the functional collectives and those of objects call too."""
    library = torch.library.Library("c10d", "IMPL")
    try:
        with _needs_private_names("A search on several ranks"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            keys = {"CPU", "CUDA", "SparseCPU", "SparseCUDA", torch._C._dispatch_key_for_device(device.type)}
            for name in torch._C._dispatch_get_all_op_names():
                namespace, _, name = name.partition("::")
                if namespace == "c10d" and name != "check_for_nan":
                    schema = getattr(torch.ops.c10d, name).default._schema
                    kernel = _KERNELS.get(name, partial(_refuse, f"torch.ops.c10d.{name}"))
                    for key in keys:
                        library.impl(name, partial(_run_locally, schema, kernel), key)
        yield
    finally:
        library._destroy()


def _keep_objects(*_: Any, **__: Any) -> None:
    """Leaves a receiver's objects as they are, since it cannot make up the bytes of a pickle."""


def _scatter_objects(
    scatter_object_output_list: list, scatter_object_input_list: Any = None, *_: Any, **__: Any
) -> None:
    if scatter_object_input_list:
        scatter_object_output_list[0] = scatter_object_input_list[dist.get_rank() % len(scatter_object_input_list)]


@contextmanager
def _local_collectives(device: torch.device) -> Iterator[None]:
    replacements: dict[Any, Any] = {
        dist.broadcast_object_list: _keep_objects,
        dist.scatter_object_list: _scatter_objects,
        dist.recv_object_list: partial(_refuse, "torch.distributed.recv_object_list"),
        dist.new_group: partial(_refuse, "torch.distributed.new_group"),
    }
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    with _local_kernels(device), ExitStack() as stack:
        for function, replacement in replacements.items():
            name = function.__name__
            for module in modules:  # any of them may have imported it by name
                if vars(module).get(name) is function:
                    stack.enter_context(_swap_attribute(module, name, replacement))
        yield
