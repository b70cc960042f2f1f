# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Says what takes a step's memory, for the messages of a run in which nothing fits."""

import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from lightning.pytorch.utilities._batch import _batch_nodes, _data_size
from lightning.pytorch.utilities._compat.torch import _is_view_of_parameter
from lightning.pytorch.utilities._state.tensor_store import _is_plain

_MODULES_SHOWN = 3
_REMEDIES = {
    "weights": "try lower `precision`, quantization, a sharding strategy or a smaller model",
    "gradients": "freeze layers, train adapters such as LoRA, or use a sharding strategy",
    "optimizer state": "try an optimizer with less state, or a sharding strategy",
    "batch": "load smaller samples or fewer of them",
    "activations": "try shorter or smaller samples, or lower `precision`",
}


@contextmanager
def _measure_activations(model: Module) -> Iterator[Counter]:
    """Counts the bytes that autograd saves in each module, and keeps none, so that a large forward pass fits.

    The backward pass then runs out of memory. Any error ends the measurement.

    """
    names = {id(module): f"`{name}`" for name, module in model.named_modules() if name}
    sizes: Counter = Counter()
    seen = set()

    def count(tensor: Tensor) -> None:
        if isinstance(tensor, Parameter) or _is_view_of_parameter(tensor) or not _is_plain(tensor):
            return
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in seen:
            seen.add(storage)
            owners = (names.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_stack(None))
            sizes[next(filter(None, owners), "the step itself")] += tensor.untyped_storage().nbytes()

    def refuse(_: None) -> Tensor:
        raise torch.cuda.OutOfMemoryError("The activations were only measured.")

    with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(count, refuse):
        yield sizes


def _bytes_in(value: Any) -> int:
    return _data_size(
        _batch_nodes(value), lambda tensor: 0 if is_lazy(tensor) else tensor.numel() * tensor.element_size()
    )


def _describe_memory(model: Module, optimizers: Iterable[Any], batch_bytes: int, activations: Counter) -> str:
    """Returns sentences that give the size of each item, and the remedy for the largest."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad and model.training]
    states = [state for optimizer in optimizers for state in getattr(optimizer, "state", {}).values()]
    sizes = {
        "weights": sum(map(_bytes_in, (*model.parameters(), *model.buffers()))),
        "gradients": sum(map(_bytes_in, trained)),
        "optimizer state": sum(map(_bytes_in, states)),
        "batch": batch_bytes,
        "activations": sum(activations.values()),
    }
    items = ", ".join(f"{name} {_mib(size)}" for name, size in sizes.items())
    modules = ", ".join(f"{_mib(size)} in {name}" for name, size in activations.most_common(_MODULES_SHOWN))
    largest = max(sizes, key=sizes.__getitem__)
    return (
        f"Apart from each operator's working memory, the step holds: {items}{f' ({modules})' if modules else ''}. To"
        f" shrink the {largest}, {_REMEDIES[largest]}."
    )


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
