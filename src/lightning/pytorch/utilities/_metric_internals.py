# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The private names of torchmetrics on which the fork relies, and with them what a metric's state is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Optional

from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

_BOOKKEEPING = ("_update_count", "_update_called", "_forward_cache")  # each version of torchmetrics has some of these


def _metric_states(metric: Metric, with_bookkeeping: bool = False) -> dict[str, Any]:
    """Returns the live tensors and lists that were registered with ``add_state``."""
    extra = [name for name in _BOOKKEEPING if with_bookkeeping and name in vars(metric)]
    return {name: getattr(metric, name) for name in (*metric._defaults, *extra)}


def _set_metric_states(metric: Metric, states: dict[str, Any]) -> None:
    for name, value in states.items():
        setattr(metric, name, value)
    metric._computed = None


def _default_states(metric: Any) -> Optional[dict[str, Any]]:
    """Returns the values to which ``reset`` goes back, or ``None`` for a ``MetricCollection``."""
    return getattr(metric, "_defaults", None)


def _is_summed(metric: Metric, name: str) -> bool:
    return metric._reductions[name] is dim_zero_sum


def _is_reduced(metric: Metric, name: str) -> bool:
    return metric._reductions[name] is not None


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


@contextmanager
def _without_sync(metric: Metric) -> Iterator[None]:
    """Keeps ``compute`` from gathering the states of the other ranks."""
    metric._sync_dist = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        vars(metric).pop("_sync_dist", None)
