# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Holds back what the parts of a batch log, and logs one value for the batch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

from lightning.pytorch.loops.optimization._micro.parts import _Part, _weighted_mean
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultCollection
from lightning.pytorch.utilities._snapshot.model import _modules


class _Call(NamedTuple):
    value: Any
    options: dict[str, Any]
    part: _Part
    metric_value: Optional[Tensor]  # what a metric's `forward` returned for this part


class _HeldLogs:
    """Lives for one attempt, so one that fails logs nothing, and ``sync_dist`` sends once however a rank has split."""

    def __init__(self, results: Optional[_ResultCollection], model: torch.nn.Module, is_split: bool) -> None:
        self._results = results
        self._calls: dict[tuple[str, str, int], list[_Call]] = {}
        metrics = [module for module in _modules(model) if isinstance(module, Metric)] if is_split else []
        self._states_before = {id(metric): _mark(metric) for metric in metrics}

    @contextmanager
    def of(self, part: _Part) -> Iterator[None]:
        self._part, self._counts = part, Counter()  # type: ignore[var-annotated]
        attributes = {} if self._results is None else vars(self._results)
        attributes["log"] = self._hold
        try:
            yield
        finally:
            del attributes["log"]

    @torch.compiler.disable
    def _hold(self, fx: str, name: str, value: Any, **options: Any) -> None:
        self._counts[fx, name] += 1
        call = _Call(value, options, self._part, getattr(value, "_forward_cache", None))
        self._calls.setdefault((fx, name, self._counts[fx, name]), []).append(call)

    def release(self) -> None:
        for (fx, name, _), calls in self._calls.items():
            assert self._results is not None
            value, options = calls[-1].value, dict(calls[-1].options)
            sizes = [call.options["batch_size"] for call in calls]
            weights = [call.part.weight for call in calls] if None in sizes else sizes
            options["batch_size"] = sum(call.part.samples for call in calls) if None in sizes else sum(sizes)
            if len(calls) > 1 and isinstance(value, Metric):
                self._set_batch_value(value, [call.metric_value for call in calls], weights)
            elif len(calls) > 1:
                how, values = _Metadata(fx, name, reduce_fx=options["reduce_fx"]), [call.value for call in calls]
                value = _weighted_mean(values, weights) if how.is_mean_reduction else how.reduce_fx(torch.stack(values))
            self._results.log(fx, name, value, **options)

    def _set_batch_value(self, metric: Metric, values: list[Any], weights: list[float]) -> None:
        """Gives the metric the value that one ``forward`` on the whole batch would have left."""
        if not all(isinstance(value, Tensor) for value in values):
            return
        before = self._states_before.get(id(metric))
        if before is None:  # its state does not tell what this batch has added
            metric._forward_cache = _weighted_mean(values, weights)
            return
        total = {name: getattr(metric, name) for name in before}
        vars(metric).update({n: v[before[n] :] if isinstance(v, list) else v - before[n] for n, v in total.items()})
        try:
            metric._forward_cache = type(metric).compute(metric).squeeze()  # the class's own neither syncs nor caches
        finally:
            vars(metric).update(total)


def _mark(metric: Metric) -> Optional[dict[str, Any]]:
    """Where the metric's states stand, if they are all sums or lists."""
    states = {name: getattr(metric, name) for name in metric._defaults}
    if states and all(isinstance(v, list) or metric._reductions[name] is dim_zero_sum for name, v in states.items()):
        return {name: len(value) if isinstance(value, list) else value.clone() for name, value in states.items()}
    return None
