# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves and loads what a run has logged and its metrics have collected."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from lightning.pytorch.loops._data.record import _LoggedResult, _LoggedState
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.utilities._compat.metrics import _all_metric_states, _metric_states, _set_metric_states
from lightning.pytorch.utilities._state.model import _modules_and_metrics
from lightning.pytorch.utilities._state.serialize import _decode, _encode

if TYPE_CHECKING:
    import lightning.pytorch as pl

_OPTIONS = (
    "fx",
    "name",
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
    "metric_attribute",
)
_LATEST_VALUES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def _metrics(trainer: "pl.Trainer") -> list[Metric]:
    return [module for module in _modules_and_metrics(trainer.lightning_module) if isinstance(module, Metric)]


def _clone_tensors(value: Any) -> Any:
    return apply_to_collection(value, Tensor, lambda tensor: tensor.detach().clone())


def _logged_state(trainer: "pl.Trainer") -> _LoggedState:
    loop = trainer.fit_loop.epoch_loop
    metrics = _metrics(trainer)
    indices = {id(metric): index for index, metric in enumerate(metrics)}
    results = {}
    for key, result in loop._results.items():
        meta = result.meta
        metric = None if result.is_tensor else indices.get(id(getattr(result, "value", None)))
        if result.is_tensor or metric is not None:
            options = {**{name: getattr(meta, name) for name in _OPTIONS}, "reduce_fx": meta.reduce_fx.__name__}
            state = {**_clone_tensors(_all_metric_states(result)), "has_reset": result.has_reset}
            results[key] = _LoggedResult(options, (meta.sync.should, meta.sync.rank_zero_only), metric, state)
    # the Trainer resets the metrics that validation has logged only after the hook in which checkpoints are saved
    validated = [getattr(result, "value", None) for result in loop.val_loop._results.values() if trainer.validating]
    return _LoggedState(
        results=results,
        metrics=[_encode(_all_metric_states(metric)) for metric in metrics],
        to_reset=[indices[id(metric)] for metric in validated if id(metric) in indices],
        latest={name: _clone_tensors(dict(getattr(trainer._logger_connector, name))) for name in _LATEST_VALUES},
        validation_steps=dict(loop.val_loop._seen_batches_per_dataloader),
        readers=deepcopy(trainer._logger_connector._readers),
    )


def _load_logged_state(trainer: "pl.Trainer", state: _LoggedState) -> list[str]:
    """Restores logged values and metrics, and returns the reason if some of them start anew."""

    def on_device(value: Any) -> Any:
        return apply_to_collection(value, Tensor, lambda tensor: tensor.to(trainer.strategy.root_device, copy=True))

    loop = trainer.fit_loop.epoch_loop
    metrics = _metrics(trainer)
    has_same_metrics = len(metrics) == len(state.metrics)
    for metric, values in zip(metrics, state.metrics) if has_same_metrics else ():
        states = _decode(values, trainer.strategy.root_device)
        for name, own in _metric_states(metric).items():  # 2.6.6+tuner.4 saved them from the CPU once `fit` had ended
            if isinstance(own, Tensor) and isinstance(states.get(name), Tensor):
                states[name] = states[name].to(own.device)
        _set_metric_states(metric, states)
    for index in state.to_reset if has_same_metrics else ():
        metrics[index].reset()
    for key, saved in state.results.items():
        if saved.metric is not None and not has_same_metrics:
            continue
        should_sync, rank_zero_only = saved.sync
        should_sync = should_sync and trainer._accelerator_connector.is_distributed
        meta = _Metadata(**saved.options)
        meta.sync = _Sync(_should=should_sync, fn=trainer.strategy.reduce, rank_zero_only=rank_zero_only)
        result = _ResultMetric(meta, is_tensor=saved.metric is None)
        loop._results[key] = result
        result.to(trainer.strategy.root_device)
        _set_metric_states(result, on_device(saved.state))
        if saved.metric is not None:
            object.__setattr__(result, "value", metrics[saved.metric])  # and not as a submodule
    for name, values in state.latest.items():
        getattr(trainer._logger_connector, name).update(on_device(values))
    loop.val_loop._seen_batches_per_dataloader.update(state.validation_steps)
    connector = trainer._logger_connector
    connector._left_over = dict(connector._callback_metrics)
    connector._readers = {name: list(state.readers[name]) for name in state.readers.keys() & connector._left_over}
    return [] if has_same_metrics else ["the model has other torchmetrics, so they start anew"]
