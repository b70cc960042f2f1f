# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Implements ``LightningModule.in_parts``, which keeps one micro-batch's activations at a time."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import torch

from lightning.pytorch.loops._micro_batches.outputs import _common_fields, _is_number, _weighted_mean
from lightning.pytorch.loops._micro_batches.recompute import _call_with_recompute
from lightning.pytorch.loops._micro_batches.split import _even_ranges
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.utilities._batches.layout import _concatenate, _is_array, _is_list, _Layout, _leading_size, _open
from lightning.pytorch.utilities._state.model import _training_batch_norms
from lightning.pytorch.utilities.warnings import MicroBatchWarning

_warn = partial(warnings.warn, category=MicroBatchWarning)


def _call_in_parts(stage: _Stage, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    """Returns ``function(*inputs)``.

    A step that calls it gets the whole batch from then on, and the size of its plan applies here.

    """
    state = stage.state
    size = state.fixed or state.limit
    if (stage.trainer.lightning_module._current_fx_name or "").endswith("_step"):
        state.uses_in_parts = True
        size = stage.inner_size
    if size is None:  # the layout is not looked at until memory has run out
        state.inner_samples = max(state.inner_samples, _leading_size(inputs) or 1)
        return function(*inputs)
    batch = dict(enumerate(inputs))  # a tuple could be taken for a list of samples
    try:
        layout = _Layout.from_shapes(batch, None, is_strict=True)
        samples = layout.size(batch, is_strict=True)
    except ValueError as error:
        raise ValueError(
            f"The inputs of `in_parts` cannot be split. {error.args[0].replace('`batch[', '`inputs[')} Pass inputs"
            " whose first dimension is the batch, and bind the others to the function."
        ) from None
    state.inner_samples = max(state.inner_samples, samples)
    if samples <= size:
        return function(*inputs)
    owner = function if isinstance(function, torch.nn.Module) else stage.trainer.lightning_module
    if has_batch_norm := bool(_training_batch_norms(owner.modules())):
        _warn(
            "BatchNorm inside `in_parts` takes its statistics over each micro-batch. Put it in eval mode, or call it"
            " outside."
        )
    count = math.ceil(samples / size)
    ranges = _even_ranges(samples, min(count, samples // 2) if has_batch_norm and size > 1 else count)
    call = partial(_call_with_recompute, function, stage.tracker) if torch.is_grad_enabled() else function
    outputs = [call(*layout.take(batch, indices).values()) for indices in ranges]
    return _join_samples(outputs, list(map(len, ranges)), "output")


def _join_samples(values: Sequence[Any], counts: list[int], path: str) -> Any:
    first = values[0]
    if _is_array(first):
        for dim in range(first.ndim):
            if [value.shape[dim] for value in values] == counts:
                return torch.cat(list(values), dim) if dim else _concatenate(path, values)
    elif (
        type(first) is list
        and list(map(len, values)) == counts
        and not all(_has_rows(item, counts[0]) for item in first)
    ):
        return _concatenate(path, values)
    elif (fields := _common_fields(values)) is not None and (node := _open(first)) is not None:
        return node.rebuild([
            _join_samples([own[key] for own in fields], counts, f"{path}[{key!r}]") for key in fields[0]
        ])
    elif not isinstance(first, torch.Tensor) and all(value is first or value == first for value in values):
        return first
    if _is_number(first):
        _warn(f"`{path}` of `in_parts` is one number for all samples, so it becomes the mean over the micro-batches.")
        return _weighted_mean(values, counts)
    raise ValueError(
        f"`{path}` of `in_parts` has no dimension that runs over the samples. Return a value for each sample."
    )


def _has_rows(value: Any, count: int) -> bool:
    return (_is_array(value) or _is_list(value)) and len(value) == count
