# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Checks the value of ``micro_batch_size``, and refuses a run that cannot have micro-batches."""

from typing import Any, Optional, Union

from torch.nn import SyncBatchNorm

import lightning.pytorch as pl
from lightning.pytorch.utilities._arguments import _is_whole_number
from lightning.pytorch.utilities._free_names import _overrides
from lightning.pytorch.utilities._state.model import _is_ddp, _is_sharded
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

_MANUAL = (
    "with manual optimization as a fixed size, unless `training_step` calls `self.in_parts`. Pass 'auto', which keeps"
    " the batch whole"
)
_STEPS = {"fit": ("training_step", "validation_step"), "validate": ("validation_step",), "test": ("test_step",)}


def _parse_size(value: Any) -> Union[int, str]:
    if isinstance(value, str) and value.strip().lower() in ("auto", "whole"):
        return value.strip().lower()
    if not _is_whole_number(value):
        raise MisconfigurationException(
            f"`micro_batch_size` must be a positive int, 'auto', 'whole' or `None`, got {value!r}."
        )
    return int(value)


def _unsupported_reason(trainer: "pl.Trainer", is_auto: bool) -> Optional[str]:
    model = trainer.lightning_module
    strategy = trainer.strategy
    steps = _STEPS.get(trainer.state.fn or "", ("predict_step",))
    if any(is_param_in_hook_signature(getattr(model, step), "dataloader_iter", explicit=True) for step in steps):
        return "with `dataloader_iter`, where the step fetches its own batches. Take `batch` instead"
    is_one_device = isinstance(strategy, pl.strategies.SingleDeviceStrategy) and strategy.root_device.type != "xla"
    if not (is_one_device or _is_ddp(trainer) or _is_sharded(trainer)):
        return f"with `{type(strategy).__name__}`. Use one device, DDP, `FSDPStrategy` or `ModelParallelStrategy`"
    if getattr(strategy, "_ddp_kwargs", {}).get("static_graph"):
        return "with `static_graph=True`, which counts backward passes. Turn that off"
    talks = (isinstance(m, SyncBatchNorm) or getattr(m, "dist_sync_on_step", False) for m in model.modules())
    if is_auto and trainer.world_size > 1 and (_is_sharded(trainer) or strategy._layer_sync is not None or any(talks)):
        return (
            "as 'auto' or 'whole' where ranks communicate inside the step (sharding, SyncBatchNorm,"
            " `dist_sync_on_step`), since one that runs out of memory would leave the others waiting. Give a fixed size"
        )
    return None


def _unsupported(obstacle: str) -> MisconfigurationException:
    return MisconfigurationException(f"`micro_batch_size` cannot be used {obstacle}, or leave it out.")


def _check_supported(trainer: "pl.Trainer", is_auto: bool) -> None:
    if (obstacle := _unsupported_reason(trainer, is_auto)) is not None:
        raise _unsupported(obstacle)


def _warn_of_unused_weights(trainer: "pl.Trainer") -> None:
    if trainer.state.fn == "fit" and _overrides(trainer.lightning_module, "micro_batch_weight"):
        rank_zero_warn(
            "The model defines `micro_batch_weight`, which has no effect without `Trainer(micro_batch_size=...)`. To"
            " weight batches with it, pass `micro_batch_size='auto'`."
        )
