# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Reads, sets and syncs a metric's state through the private names of torchmetrics."""

from contextlib import AbstractContextManager
from functools import reduce
from itertools import zip_longest
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning.pytorch.utilities._ranks.collectives import _from_all_ranks
from lightning.pytorch.utilities._state.snapshot import _swap_attribute

_BOOKKEEPING = ("_update_count", "_update_called", "_forward_cache")  # each version of torchmetrics has some of these


def _metric_states(metric: Metric) -> dict[str, Any]:
    """Returns the live tensors and lists that were registered with ``add_state``."""
    return {name: getattr(metric, name) for name in metric._defaults}


def _all_metric_states(metric: Metric) -> dict[str, Any]:
    """Returns also the metric's bookkeeping, and tensors that outlast a ``reset``, as those of ``MinMaxMetric`` do."""
    others = {name: value for name, value in vars(metric).items() if name in _BOOKKEEPING or isinstance(value, Tensor)}
    return {**others, **_metric_states(metric)}


def _set_metric_states(metric: Metric, states: dict[str, Any]) -> None:
    for name, value in states.items():
        setattr(metric, name, value)
    metric._computed = None


def _default_states(metric: Any) -> Optional[dict[str, Any]]:
    """Returns the values to which ``reset`` goes back, or ``None`` for a ``MetricCollection``."""
    return getattr(metric, "_defaults", None)


def _is_summed(metric: Metric, name: str) -> bool:
    return metric._reductions[name] is dim_zero_sum


def _step_value(metric: Any) -> Any:
    """Returns the result of the latest ``forward``, which Lightning logs for the step."""
    return getattr(metric, "_forward_cache", None)


def _set_step_value(metric: Metric, value: Any) -> None:
    metric._forward_cache = value


def _was_updated(metric: Metric) -> bool:
    return bool(getattr(metric, "_update_count", 1))


def _mark_as_updated(metric: Metric) -> None:
    """Makes the next ``compute`` sync and compute anew, without the warning that nothing was added."""
    metric._computed = None
    if not _was_updated(metric):
        metric._update_count = 1


def _without_sync(metric: Metric) -> AbstractContextManager:
    """Keeps ``compute`` from gathering the states of the other ranks."""
    return _swap_attribute(metric, "_sync_dist", lambda *_, **__: None)


def _syncing_uneven_states() -> AbstractContextManager:
    """Lets every metric sync, although the ranks have updated it different numbers of times."""
    sync_even = Metric._sync_dist

    def sync(metric: Metric, dist_sync_fn: Callable = gather_all_tensors, process_group: Any = None) -> None:
        gathered = _even_out_states(metric, process_group or metric.process_group)
        others = {name: reduction for name, reduction in metric._reductions.items() if name not in gathered}
        with _swap_attribute(metric, "_reductions", others):
            sync_even(metric, dist_sync_fn, process_group)

    return _swap_attribute(Metric, "_sync_dist", sync)


def _even_out_states(metric: Metric, group: Any) -> list[str]:
    """Prepares the states that torchmetrics cannot gather, and returns the names of those that are gathered already.

    It gathers a list item by item, so lists of different lengths hang it. It also needs one dtype and one number of
    dimensions, which a state may only get in its first update.

    """
    states = _metric_states(metric)
    everyones = _from_all_ranks({name: _form_of(metric, name) for name in states}, group)
    gathered = []
    for name, state in states.items():
        forms = [theirs[name] for theirs in everyones]
        if len(set(forms)) == 1:
            continue
        if isinstance(state, Tensor):
            shapes, dtypes = zip(*forms)
            state = state.expand(max(shapes, key=len)) if state.dim() == 0 else state
            setattr(metric, name, state.to(reduce(torch.promote_types, dtypes)))
        else:
            setattr(metric, name, _gather_list(state, metric._reductions[name], group, metric.device))
            gathered.append(name)
    return gathered


def _form_of(metric: Metric, name: str) -> Any:
    """Returns a tensor's shape and dtype, or the number of tensors that torchmetrics would gather for a list."""
    state = getattr(metric, name)
    if isinstance(state, Tensor):
        return state.shape, state.dtype
    count = sum(isinstance(item, Tensor) for item in state)
    return min(count, 1) if metric._reductions[name] is dim_zero_cat else count


def _gather_list(items: list[Tensor], reduction: Any, group: Any, device: torch.device) -> Any:
    by_rank = _from_all_ranks([item.detach().to("cpu", copy=True) for item in items], group)  # a view pickles its base
    joined = [item.to(device) for row in zip_longest(*by_rank) for item in row if item is not None]
    return joined if reduction is None else reduction(joined)
