# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Takes a batch apart, and puts together what the steps on its parts return."""

import math
from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from lightning.pytorch.utilities._batch import _concatenate, _is_array, _is_list, _Layout, _open
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


class _Part(NamedTuple):
    batch: Any
    samples: int
    weight: float


class _Splitter:
    """What ``LightningModule.split_batch`` does by default.

    It remembers the layout, which a short batch may hide.

    """

    def __init__(self, size_hint: Optional[int] = None) -> None:
        self._size_hint = size_hint
        self._layout: Optional[_Layout] = None

    def samples(self, batch: Any) -> int:
        try:
            self._layout = self._layout or _Layout(batch, self._size_hint)
            return self._layout.size(batch, is_strict=True)
        except ValueError as error:
            raise ValueError(
                f"This batch cannot be split for `micro_batch_size`. {error.args[0]} Override `split_batch` on the"
                " LightningModule to split it yourself."
            ) from None

    def split(self, batch: Any, samples: int, size: int) -> list[tuple[Any, int]]:
        assert self._layout is not None
        count = max(math.ceil(samples / size), 1)
        edges = [math.ceil(samples * index / count) for index in range(count + 1)]
        return [(self._layout.cut(batch, start, stop), stop - start) for start, stop in zip(edges, edges[1:])]


def _weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """A part of weight 0 is left out, since its mean over nothing is not a number."""
    total = sum(weights)
    return sum(value * (weight / total) for value, weight in zip(values, weights) if weight) if total else values[0]


def _join(outputs: Sequence[Any], parts: Sequence[_Part], path: str = "outputs") -> Any:
    """What runs over samples is concatenated, and single numbers are averaged."""
    first = outputs[0]
    if len(outputs) == 1:
        return first
    if all(_is_array(output) and len(output) == part.samples for output, part in zip(outputs, parts)):
        if all(output.shape[1:] == first.shape[1:] for output in outputs):
            return _concatenate(path, outputs)
        rank_zero_warn(
            f"`{path}` has other shapes in one micro-batch than in the next, so it becomes a list of samples."
        )
        return [sample for output in outputs for sample in output]
    if all(map(_is_number, outputs)):
        is_constant = not isinstance(first, Tensor) and all(output == first for output in outputs)
        return first if is_constant else _weighted_mean(outputs, [part.weight for part in parts])
    if _are_lists_of_samples(outputs, parts):
        return _concatenate(path, outputs)
    nodes = [node for node in map(_open, outputs) if node is not None]
    if len(nodes) == len(outputs) and all(node.fields.keys() == nodes[0].fields.keys() for node in nodes):
        return nodes[0].rebuild([
            _join([n.fields[key] for n in nodes], parts, f"{path}[{key!r}]") for key in nodes[0].fields
        ])
    if all(_is_array(output) and output.shape[1:] == first.shape[1:] for output in outputs) or all(
        map(_is_list, outputs)
    ):
        return _concatenate(path, outputs)  # such as one row for each token or each box
    is_constant = all(output is first or (isinstance(output, str) and output == first) for output in outputs)
    return first if is_constant else list(outputs)


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) or (isinstance(value, Tensor) and value.ndim == 0)


def _are_lists_of_samples(outputs: Sequence[Any], parts: Sequence[_Part]) -> bool:
    if not all(_is_list(output) and len(output) == part.samples for output, part in zip(outputs, parts)):
        return False
    # `(logits, labels)` for parts of two samples looks the same, but its fields run over samples themselves
    are_fields = all((_is_array(item) or _is_list(item)) and len(item) == len(outputs[0]) for item in outputs[0])
    return len(set(map(len, outputs))) > 1 or not (are_fields or isinstance(outputs[0], tuple))


def _own_copy(batch: Any) -> Any:
    """On the CPU a part is a view of the batch, which a step that works in place would spoil for the next attempt."""
    if isinstance(batch, torch.Tensor):
        return batch.clone()
    node = _open(batch)
    return batch if node is None else node.rebuild(list(map(_own_copy, node.fields.values())))
