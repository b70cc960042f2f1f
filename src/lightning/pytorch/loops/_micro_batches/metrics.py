# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Counts a batch once in a metric that the step updates with a value for the batch, as in ``MeanMetric()(loss)``."""

from collections.abc import Iterable, Iterator
from typing import Optional

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning.pytorch.loops._micro_batches.outputs import _Evidence, _gap, _Joiner, _Values
from lightning.pytorch.loops._micro_batches.split import _MicroBatch
from lightning.pytorch.utilities._compat.metrics import _default_states, _is_summed, _metric_states

_Places = dict[str, tuple[Metric, str]]  # a metric and the name of a state, by their path


def _comparable_states(metrics: Iterable[Metric]) -> _Places:
    """Returns the states that are lists or single numbers, since larger tensors are taken to count samples."""
    return {
        f"metrics[{index}].{name}": (metric, name)
        for index, metric in enumerate(metrics)
        for name, state in _metric_states(metric).items()
        if isinstance(state, list) or state.ndim == 0
    }


def _read(metric: Metric, name: str) -> Tensor:
    """Returns a copy of a number, or how many rows a list holds."""
    state = getattr(metric, name)
    if isinstance(state, Tensor):
        return state.detach().clone()
    return torch.tensor(sum(len(item) if isinstance(item, Tensor) and item.ndim else 1 for item in state))


def _reset_states(metrics: Iterable[Metric]) -> None:
    """Resets the metrics, since a large total or maximum would hide what a few samples add."""
    for metric in metrics:
        for name, default in (_default_states(metric) or {}).items():
            setattr(metric, name, [] if isinstance(default, list) else default.to(getattr(metric, name), copy=True))


def _is_joined(path: str, rules: dict[str, list[str]]) -> bool:
    return rules.get(path, ["sum"]) != ["sum"]


class _MetricUpdates:
    """Notes what each micro-batch adds to the metrics' states.

    Args:
        metrics: Those of the model.
        rules: What the check has found, or ``None`` during the check. A state that adds up by itself is not followed.

    """

    def __init__(self, metrics: Iterable[Metric], rules: Optional[dict[str, list[str]]]) -> None:
        places = _comparable_states(metrics)
        self._places = {path: place for path, place in places.items() if rules is None or _is_joined(path, rules)}
        self._history = {path: [_read(*place)] for path, place in self._places.items()}

    def note(self) -> None:
        """Reads the states after a micro-batch has run."""
        for path, place in self._places.items():
            self._history[path].append(_read(*place))

    def has_collected(self) -> bool:
        """Returns whether a metric's list has grown."""
        lists = [path for path, place in self._places.items() if isinstance(getattr(*place), list)]
        return any(sum(self._added(path)) for path in lists)

    def _is_total(self, path: str) -> bool:
        return _is_summed(*self._places[path]) and isinstance(getattr(*self._places[path]), Tensor)

    def _added(self, path: str) -> list[Tensor]:
        values = self._history[path]
        return [after - before for before, after in zip(values, values[1:])]

    def compare(self, whole: "_MetricUpdates", micro_batches: list[_MicroBatch], evidence: _Evidence) -> None:
        """Notes how the updates of these micro-batches relate to those of their ``whole``."""
        for path in self._places:
            if self._history[path][-1].ndim:  # it has got its shape in the first update
                continue
            if self._is_total(path):
                evidence.observe(path, whole._added(path)[0], self._added(path), micro_batches)
            else:
                evidence.note(path, "sum", _gap(self._history[path][-1], whole._history[path][-1]))

    def conclude(self, rules: dict[str, list[str]]) -> tuple[dict[str, list[str]], set[str]]:
        """Returns the rules for the totals, and the metrics that no rule makes right.

        A total without a rule is averaged if another of its metric is, or it would not match its count.

        """
        found = {path: rules[path] for path in self._places if path in rules}
        averaged = {id(self._places[path][0]) for path, held in found.items() if held and "sum" not in held}
        totals = {
            path: sorted(held, key="sum".__ne__) if held or id(self._places[path][0]) in averaged else ["sum"]
            for path, held in found.items()
            if self._is_total(path)
        }
        return totals, {type(self._places[path][0]).__name__ for path, held in found.items() if not held}

    def values(self, micro_batches: list[_MicroBatch]) -> Iterator[_Values]:
        return (_Values(path, self._added(path), micro_batches) for path in self._places)

    def join(self, joiner: _Joiner, micro_batches: list[_MicroBatch]) -> None:
        """Replaces what the micro-batches have added with what the whole batch would have.

        It writes in place, since the metrics of a collection can share their states.

        """
        for path, added, _ in self.values(micro_batches):
            getattr(*self._places[path]).detach().copy_(
                self._history[path][0] + joiner.join(added, micro_batches, path)
            )
