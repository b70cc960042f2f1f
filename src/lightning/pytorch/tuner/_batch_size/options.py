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
from numbers import Real
from typing import Any, Callable, Optional

from lightning.pytorch.utilities._arguments import _whole_number

_MODES = ("power", "binsearch", "estimate", "throughput")


@dataclass
class _SearchOptions:
    mode: str
    steps_per_trial: int
    init_val: int
    max_trials: int
    batch_arg_name: str
    margin: float
    max_val: int
    worst_case: Optional[Callable[[int], Any]] = None

    def __post_init__(self) -> None:
        if not isinstance(self.mode, str) or self.mode.lower() not in _MODES:
            raise ValueError(f"`mode` should be either of {_MODES}, got {self.mode!r}.")
        self.mode = self.mode.lower()
        self.steps_per_trial = _whole_number("steps_per_trial", self.steps_per_trial)
        self.init_val = _whole_number("init_val", self.init_val)
        self.max_trials = _whole_number("max_trials", _finite(self.max_trials), least=0)
        self.max_val = _whole_number("max_val", _finite(self.max_val))
        if not isinstance(self.batch_arg_name, str) or not self.batch_arg_name:
            raise ValueError(f"`batch_arg_name` must be the name of an attribute, got {self.batch_arg_name!r}.")
        if not isinstance(self.margin, Real) or not 0 <= self.margin < 1:
            raise ValueError(f"`margin` should be between 0 and 1, 1 excluded, got {self.margin!r}.")
        if self.worst_case is not None and not callable(self.worst_case):
            raise ValueError(f"`worst_case` must be a function from a batch size to a batch, got {self.worst_case!r}.")


def _finite(limit: Any) -> Any:
    return sys.maxsize if isinstance(limit, float) and limit == math.inf else limit
