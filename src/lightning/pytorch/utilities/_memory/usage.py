# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Says what takes a step's memory, for the messages of a run in which nothing fits."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from lightning.pytorch.utilities._batches.layout import _batch_nodes, _data_size
from lightning.pytorch.utilities._compat.torch import _is_view_of_parameter
from lightning.pytorch.utilities._state.tensor_store import _is_plain

_REMEDIES = {
    "weights": "try lower `precision`, quantization, a sharding strategy or a smaller model",
    "gradients": "freeze layers, train adapters such as LoRA, or use a sharding strategy",
    "optimizer state": "try an optimizer with less state, or a sharding strategy",
    "batch": "load smaller samples or fewer of them",
    "activations": "try shorter or smaller samples, or lower `precision`",
}


@contextmanager
def _measure_activations() -> Iterator[dict[StorageWeakRef, int]]:
    """Counts the bytes of each storage that autograd saves, and keeps none, so that a large forward pass fits.

    The backward pass then runs out of memory. Any error ends the measurement.

    """
    sizes: dict[StorageWeakRef, int] = {}

    def count(tensor: Tensor) -> None:
        if _is_plain(tensor) and not (isinstance(tensor, Parameter) or _is_view_of_parameter(tensor)):
            storage = tensor.untyped_storage()
            sizes[StorageWeakRef(storage)] = storage.nbytes()

    def refuse(_: None) -> Tensor:
        raise torch.cuda.OutOfMemoryError("The activations were only measured.")

    with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(count, refuse):
        yield sizes


def _bytes_in(value: Any) -> int:
    return _data_size(
        _batch_nodes(value), lambda tensor: 0 if is_lazy(tensor) else tensor.numel() * tensor.element_size()
    )


def _describe_memory(model: Module, optimizers: Iterable[Any], batch_bytes: int, activations: int) -> str:
    """Returns sentences that give the size of each item, and the remedy for the largest."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad and model.training]
    states = [state for optimizer in optimizers for state in getattr(optimizer, "state", {}).values()]
    sizes = {
        "weights": sum(map(_bytes_in, (*model.parameters(), *model.buffers()))),
        "gradients": sum(map(_bytes_in, trained)),
        "optimizer state": sum(map(_bytes_in, states)),
        "batch": batch_bytes,
        "activations": activations,
    }
    items = ", ".join(f"{name} {size / 2**20:,.1f} MiB" for name, size in sizes.items())
    largest = max(sizes, key=sizes.__getitem__)
    return (
        f"Apart from each operator's working memory, the step holds: {items}. To shrink the {largest},"
        f" {_REMEDIES[largest]}."
    )
