# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Reads by what a step's cross-entropy is divided: the targets that are not ignored, times their class weights."""

import inspect
from typing import Any, Optional

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_SIGNATURES = {loss: list(inspect.signature(loss).parameters) for loss in (F.cross_entropy, F.nll_loss)}


class _TargetCounter(TorchFunctionMode):
    """Adds up the denominators of the means that ``cross_entropy`` and ``nll_loss`` take."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Optional[dict] = None) -> Any:
        if func is F.cross_entropy or func is F.nll_loss:
            self._count(**dict(zip(_SIGNATURES[func], args)), **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _count(
        self, target: Tensor, weight: Any = None, ignore_index: int = -100, reduction: str = "mean", **_: Any
    ) -> None:
        if reduction == "mean" and not target.is_floating_point():
            is_counted = target != ignore_index
            weights = 1 if weight is None else weight.detach()[(target * is_counted).long()]
            self._counts.append((is_counted * weights).sum())

    @property
    def total(self) -> Optional[float]:
        """``None`` if the step has taken no such mean.

        It waits for the device.

        """
        return float(sum(self._counts)) if self._counts else None
