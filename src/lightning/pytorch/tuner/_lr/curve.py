# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Smooths the losses of a sweep, and finds where the smoothed curve really falls."""

import math
from typing import Optional

import torch
from torch import Tensor

_SMOOTHING = 0.98
_UNSTEADY_STEPS = 10  # of a sweep, whose average holds few losses
_SIGNIFICANCE = 4.0  # standard deviations. Noise alone seldom reaches it, wherever a curve is parted
# The steps that a momentum of 0.9 remembers. So close to the lowest point, a learning rate may be too high and not
# show it yet. A shorter sweep gives up the same share of its steps
_DELAY = 10
_LARGE_FALL = 1 / 3  # of the loss
_MAX_POINTS = 500  # at which a curve is parted
_MEDIAN_STEP = 0.6745 * math.sqrt(2)  # between two draws of unit Gaussian noise


class _RunningMean:
    """An exponential average, corrected for starting at zero."""

    def __init__(self) -> None:
        self._sum = 0.0
        self._weight = 0.0

    def add(self, loss: float) -> float:
        self._sum = _SMOOTHING * self._sum + loss
        self._weight = _SMOOTHING * self._weight + 1
        return self._sum / self._weight


def _middle_of_fall(smoothed: list[float], first: int) -> Optional[int]:
    """Returns the step, from ``first`` on, that best divides the losses into a high run and a low one.

    It is ``None`` if noise explains the difference. No learning rate is read, so this holds for any spacing of them.

    """
    curve = torch.tensor(smoothed, dtype=torch.float64, device="cpu")
    losses = _unsmoothed(curve)  # the average lags, and would put the fall at too high a learning rate
    noise = max(losses.diff().abs().median() / _MEDIAN_STEP, torch.finfo(torch.float32).eps * curve.abs().median())
    losses = losses.clamp(max=losses[: len(losses) // 2 + 1].max())  # the recovery from a blow-up is no fall
    counts = torch.arange(len(curve), first, -math.ceil(len(curve) / _MAX_POINTS), device="cpu")
    sums = losses.cumsum(0)[counts - 1]
    high = counts[:, None]  # the lengths of the two runs
    low = counts[None, :] - counts[:, None]
    fall = sums[:, None] / high - (sums[None, :] - sums[:, None]) / low
    clarity = torch.where(low > 0, fall / (1 / high + 1 / low).sqrt(), 0.0)
    # small batches are so noisy that no fall reaches the usual bar, so half of it does for a large one
    is_large = (losses.min() >= 0) & (fall > _LARGE_FALL * sums[:, None] / high)
    clarity *= clarity > torch.where(is_large, _SIGNIFICANCE / 2, _SIGNIFICANCE) * noise
    if not clarity.any():
        return None
    middle = int(counts[clarity.amax(1).argmax()]) - 1
    lowest = middle + int(curve[middle:].argmin())
    return max(min(middle, lowest - min(_DELAY, len(curve) // _DELAY)), first)


def _unsmoothed(curve: Tensor) -> Tensor:
    sums = curve * (1 - _SMOOTHING ** torch.arange(1, len(curve) + 1).to(curve)) / (1 - _SMOOTHING)
    return torch.cat([sums[:1], sums[1:] - _SMOOTHING * sums[:-1]])
