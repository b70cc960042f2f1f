# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Holds back what the micro-batches of a batch log, and logs one value for the batch."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Optional

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from lightning.pytorch.loops._micro_batches.outputs import _Evidence, _gap, _Joiner, _Values, _weighted_mean
from lightning.pytorch.loops._micro_batches.split import _MicroBatch
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultCollection
from lightning.pytorch.utilities._compat.metrics import _is_summed, _metric_states, _set_step_value, _step_value
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _swap_attribute
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException


class _Call(NamedTuple):
    """Holds one micro-batch's call of ``self.log``."""

    value: Any
    options: dict[str, Any]
    micro_batch: _MicroBatch
    metric_value: Optional[Tensor]  # what a metric's `forward` returned for this micro-batch


class _HeldLogs:
    """Collects what the micro-batches of a batch log during one attempt.

    An attempt that fails therefore logs nothing, and ``sync_dist`` sends once, however a rank has split its batch.

    """

    def __init__(self, results: Optional[_ResultCollection], metrics: Iterable[Metric], is_split: bool) -> None:
        """Notes the totals of ``metrics``, which are those of a model whose batch is split."""
        self._results = results
        self._is_split = is_split
        self._calls: dict[tuple[str, str, int], list[_Call]] = {}
        self._counts: Counter = Counter()
        self._states_before = {id(metric): _metric_totals(metric) for metric in metrics}

    def of(self, micro_batch: _MicroBatch) -> AbstractContextManager:
        """Holds what is logged in this context, as that of ``micro_batch``."""
        self._micro_batch = micro_batch
        self._counts.clear()
        return nullcontext() if self._results is None else _swap_attribute(self._results, "log", self._hold)

    @torch.compiler.disable
    def _hold(self, fx: str, name: str, value: Any, **options: Any) -> None:
        self._counts[fx, name] += 1
        metric_value = _step_value(value)
        if self._is_split:  # under CUDA graphs, the next micro-batch overwrites the outputs of this one
            value, options, metric_value = apply_to_collection((value, options, metric_value), Tensor, Tensor.clone)
        call = _Call(value, options, self._micro_batch, metric_value)
        self._calls.setdefault((fx, name, self._counts[fx, name]), []).append(call)

    @property
    def synced_steps(self) -> int:
        """How many of the values are sent to the other ranks as they are logged."""
        return sum(_is_synced_at_once(calls[-1]) for calls in self._calls.values())

    def values(self) -> Iterator[_Values]:
        """Yields the numbers that the step has logged, and each one's ``batch_size``."""
        for (fx, name, _), calls in self._calls.items():
            if fx.endswith("_step") and not isinstance(calls[0].value, Metric):
                yield _Values(_path(name), [call.value for call in calls], _micro_batches_of(calls))
                if calls[0].options["batch_size"] is not None:
                    yield _Values(f"{_path(name)}.batch_size", _batch_sizes(calls), _micro_batches_of(calls))

    def release(self, joiner: _Joiner, samples: int, with_synced: bool = True) -> None:
        for (fx, name, _), calls in self._calls.items():
            assert self._results is not None
            is_alone = not with_synced and _is_synced_at_once(calls[-1])
            if is_alone and not calls[-1].options["on_epoch"]:
                continue
            value = calls[-1].value
            options = dict(calls[-1].options)
            if len(calls) > 1 and isinstance(value, Metric):
                _set_step_value(value, self._metric_value(calls))
            elif len(calls) > 1:
                value = _joined(joiner, fx, name, calls)
            if options["batch_size"] is not None:
                sizes = _batch_sizes(calls)
                path = f"{_path(name)}.batch_size"
                options["batch_size"] = (
                    joiner.join(sizes, _micro_batches_of(calls), path) if joiner.rules.get(path) else sum(sizes)
                )
            elif options["on_epoch"] and not self._can_tell_batch_size():
                options["batch_size"] = samples
            if is_alone:
                _log_for_the_epoch(self._results, fx, name, value, options)
            else:
                self._results.log(fx, name, value, **options)

    def _can_tell_batch_size(self) -> bool:
        assert self._results is not None
        batch: Any = self._results.batch
        try:
            self._results.batch_size = self._results.batch_size or extract_batch_size(batch)
        except MisconfigurationException:
            return False
        return True

    def step_values(self) -> dict[tuple[str, str, int], tuple[Any, Any]]:
        """Returns each value and ``batch_size`` of an unsplit batch."""
        return {
            key: (call.metric_value if isinstance(call.value, Metric) else call.value, call.options["batch_size"])
            for key, (call, *_) in self._calls.items()
        }

    def compare(self, whole: dict[tuple[str, str, int], tuple[Any, Any]], evidence: _Evidence) -> None:
        """Notes how the values of these micro-batches relate to the `step_values` of their whole."""
        for key, calls in self._calls.items():
            value, size = whole.get(key, (None, None))
            path = _path(key[1])
            if value is None:
                continue
            if isinstance(calls[0].value, Metric):
                if calls[0].options["on_step"] and isinstance(value, Tensor):
                    evidence.note(
                        f"{path}, a metric's value for one step,", "mean", _gap(self._metric_value(calls), value)
                    )
                continue
            evidence.observe(path, value, [call.value for call in calls], _micro_batches_of(calls))
            if size is not None:
                sizes = _batch_sizes(calls)
                evidence.observe(f"{path}.batch_size", size, sizes, _micro_batches_of(calls))

    def _metric_value(self, calls: list[_Call]) -> Any:
        """Returns the value that one ``forward`` on the whole batch would have left."""
        metric = calls[-1].value
        values = [call.metric_value for call in calls]
        if not all(isinstance(value, Tensor) for value in values):
            return values[-1]
        before = self._states_before.get(id(metric))
        if before is None:  # its state does not tell what this batch has added
            return _weighted_mean(values, [call.micro_batch.samples for call in calls])
        added = {
            name: value[before[name] :] if isinstance(value, list) else value - before[name]
            for name, value in _metric_states(metric).items()
        }
        with _override_attributes(metric, **added):
            return type(metric).compute(metric).squeeze()  # the class's own neither syncs nor caches


def _log_for_the_epoch(results: _ResultCollection, fx: str, name: str, value: Any, options: dict[str, Any]) -> None:
    """Adds a synced value to the epoch's, without the value for the step, which would wait for all ranks."""
    key = f"{fx}.{name}"
    step_value = _step_value(results.get(key))
    if key in results:
        results[key].meta.sync.should = False
    results.log(fx, name, value, **{**options, "sync_dist": False})
    results[key].meta.sync.should = True
    _set_step_value(results[key], step_value)


def _path(name: str) -> str:
    return f"self.log({name!r})"


def _batch_sizes(calls: list[_Call]) -> list[Any]:
    return [call.options["batch_size"] for call in calls]


def _micro_batches_of(calls: list[_Call]) -> list[_MicroBatch]:
    """Returns the micro-batches with their ``batch_size``, unless that is a constant and so cannot be their weight."""
    sizes = _batch_sizes(calls)
    if all(size == sizes[0] for size in sizes):
        return [call.micro_batch for call in calls]
    return [replace(call.micro_batch, logged_size=size) for call, size in zip(calls, sizes)]


def _is_synced_at_once(call: _Call) -> bool:
    return bool(call.options["sync_dist"] and call.options["on_step"] and not call.options["rank_zero_only"])


def _joined(joiner: _Joiner, fx: str, name: str, calls: list[_Call]) -> Any:
    """Follows the check where the user's ``reduce_fx`` does not give the whole batch's value."""
    values = [call.value for call in calls]
    rules = joiner.rules.get(_path(name), [])
    how = _Metadata(fx, name, reduce_fx=calls[0].options["reduce_fx"])
    if not how.is_mean_reduction and (not rules or how.reduce_fx.__name__ in rules):
        return how.reduce_fx(torch.stack(values))
    return joiner.join(values, _micro_batches_of(calls), _path(name))


def _metric_totals(metric: Metric) -> Optional[dict[str, Any]]:
    """Returns the sum or the length of each of a metric's states, or ``None`` if it has another kind."""
    states = _metric_states(metric)
    if states and all(isinstance(v, list) or _is_summed(metric, name) for name, v in states.items()):
        return {name: len(value) if isinstance(value, list) else value.clone() for name, value in states.items()}
    return None
