# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""What a run has logged and its metrics have collected, as plain data."""

from typing import TYPE_CHECKING, Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.utilities._snapshot.model import _modules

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
_METRIC_ATTRIBUTES = ("_update_count", "_update_called", "_forward_cache")  # whichever this torchmetrics has
_LATEST_VALUES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def _copied(value: Any) -> Any:
    return apply_to_collection(value, Tensor, lambda tensor: tensor.detach().clone())


def _metrics(trainer: "pl.Trainer") -> list[Metric]:
    return [module for module in _modules(trainer.lightning_module) if isinstance(module, Metric)]


def _metric_state(metric: Metric) -> dict[str, Any]:
    # a list's items are never changed, and can be many
    values = ((name, vars(metric)[name]) for name in (*metric._defaults, *_METRIC_ATTRIBUTES) if name in vars(metric))
    return {name: list(value) if isinstance(value, list) else _copied(value) for name, value in values}


def _logged_state(trainer: "pl.Trainer") -> dict[str, Any]:
    connector, loop, metrics = trainer._logger_connector, trainer.fit_loop.epoch_loop, _metrics(trainer)
    results = {}
    for key, result in loop._results.items():
        if (
            result.is_tensor
            or (place := next((i for i, m in enumerate(metrics) if m is vars(result).get("value")), None)) is not None
        ):
            results[key] = {
                "options": {
                    **{name: getattr(result.meta, name) for name in _OPTIONS},
                    "reduce_fx": result.meta.reduce_fx.__name__,
                },
                "sync": (result.meta.sync.should, result.meta.sync.rank_zero_only),
                "metric": None if result.is_tensor else place,
                "state": {**_metric_state(result), "has_reset": result.has_reset},
            }
    return {
        "results": results,
        "metrics": list(map(_metric_state, metrics)),
        "latest": {name: _copied(dict(getattr(connector, name))) for name in _LATEST_VALUES},
        "validation_steps": dict(loop.val_loop._seen_batches_per_dataloader),
    }


def _load_logged_state(trainer: "pl.Trainer", state: dict[str, Any]) -> None:
    connector, loop, metrics = trainer._logger_connector, trainer.fit_loop.epoch_loop, _metrics(trainer)
    state = apply_to_collection(state, Tensor, lambda tensor: tensor.to(trainer.strategy.root_device, copy=True))
    if len(metrics) != len(state["metrics"]):  # the model has changed
        state = {**state, "metrics": [], "results": {k: v for k, v in state["results"].items() if v["metric"] is None}}
    for metric, values in zip(metrics, state["metrics"]):
        vars(metric).update(values, _computed=None)
    for key, saved in state["results"].items():
        meta, (should_sync, rank_zero_only) = _Metadata(**saved["options"]), saved["sync"]
        should_sync = should_sync and trainer._accelerator_connector.is_distributed
        meta.sync = _Sync(_should=should_sync, fn=trainer.strategy.reduce, rank_zero_only=rank_zero_only)
        result = loop._results[key] = _ResultMetric(meta, is_tensor=saved["metric"] is None)
        result.to(trainer.strategy.root_device)
        vars(result).update(saved["state"], **({} if result.is_tensor else {"value": metrics[saved["metric"]]}))
    for name, values in state["latest"].items():
        getattr(connector, name).update(values)
    loop.val_loop._seen_batches_per_dataloader.update(state["validation_steps"])
