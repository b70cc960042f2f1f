# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Checks the arguments of a batch size search."""

import math
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Optional

from lightning.pytorch.callbacks.gradient_accumulation_scheduler import GradientAccumulationScheduler
from lightning.pytorch.utilities._arguments import _number, _whole_number
from lightning.pytorch.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MODES = ("power", "binsearch", "estimate", "throughput")


@dataclass
class _SearchOptions:
    """Holds and validates the arguments of a search."""

    mode: str
    steps_per_trial: int
    init_val: int
    max_trials: int
    batch_arg_name: str
    margin: float
    max_val: int
    worst_case: Optional[Callable[[int], Any]] = None
    effective_batch_size: Optional[int] = None

    def __post_init__(self) -> None:
        if not isinstance(self.mode, str) or self.mode.lower() not in _MODES:
            raise ValueError(f"`mode` should be either of {_MODES}, got {self.mode!r}.")
        self.mode = self.mode.lower()
        self.steps_per_trial = _whole_number("steps_per_trial", self.steps_per_trial)
        self.init_val = _whole_number("init_val", self.init_val)
        self.max_trials = _whole_number("max_trials", _finite(self.max_trials), minimum=0)
        self.max_val = _whole_number("max_val", _finite(self.max_val))
        if not isinstance(self.batch_arg_name, str) or not self.batch_arg_name:
            raise ValueError(f"`batch_arg_name` must be the name of an attribute, got {self.batch_arg_name!r}.")
        self.margin = _number("margin", self.margin)
        if not 0 <= self.margin < 1:
            raise ValueError(f"`margin` should be between 0 and 1, 1 excluded, got {self.margin!r}.")
        if self.worst_case is not None and not callable(self.worst_case):
            raise ValueError(f"`worst_case` must be a function from a batch size to a batch, got {self.worst_case!r}.")
        if self.effective_batch_size is not None:
            self.effective_batch_size = _whole_number("effective_batch_size", self.effective_batch_size)

    def allowed_sizes(self, trainer: "pl.Trainer") -> Optional[list[int]]:
        """Returns the sizes that divide one rank's share of the effective batch size, if there is one."""
        if self.effective_batch_size is None:
            return None
        scheduled = any(isinstance(c, GradientAccumulationScheduler) for c in trainer.callbacks)
        if trainer.state.fn != "fit" or not trainer.lightning_module.automatic_optimization or scheduled:
            raise MisconfigurationException(
                "`effective_batch_size` sets `accumulate_grad_batches`, so it needs `fit` with automatic optimization"
                " and no `GradientAccumulationScheduler`. Leave it out, and use `max_val` to bound the batch size."
            )
        share, rest = divmod(self.effective_batch_size, ranks := _data_parallel_ranks(trainer))
        if rest:
            raise MisconfigurationException(
                f"`effective_batch_size={self.effective_batch_size}` cannot be shared evenly among {ranks}"
                f" data-parallel ranks. Make it a multiple of {ranks}."
            )
        small = [size for size in range(1, math.isqrt(share) + 1) if share % size == 0]
        return sorted({*small, *(share // size for size in small)})

    def accumulation_for(self, size: int, trainer: "pl.Trainer") -> Optional[int]:
        if self.effective_batch_size is None:
            return None
        return max(self.effective_batch_size // (size * _data_parallel_ranks(trainer)), 1)


def _data_parallel_ranks(trainer: "pl.Trainer") -> int:
    return (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)


def _finite(limit: Any) -> Any:
    return sys.maxsize if isinstance(limit, float) and limit == math.inf else limit
