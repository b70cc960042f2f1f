# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The ``estimate`` mode: extrapolates peak memory to the budget, and confirms the result with a trial."""

import math
from collections.abc import Sequence
from typing import Optional

from lightning.pytorch.tuner._batch_size.policy import (
    _Answer,
    _binsearch,
    _blocker,
    _Decision,
    _Evidence,
    _limit_reached,
    _Try,
)
from lightning.pytorch.tuner.report import BatchSizeTrial

_MOST_GROWTH = 8  # from one trial to the next. The smallest trials are too noisy to be trusted further
_NOISE = 2**20  # bytes
# shares of the predicted limit
_REHEARSAL = 0.3  # cheap, and yet large enough to give the slope
_PAST_THE_BEND = 0.45
_AIM = 0.97
_GOOD_ENOUGH = 0.91
_LEAP = 0.95


def _peak(trial: BatchSizeTrial) -> int:
    return trial.peak_memory or 0


def _slack(trial: BatchSizeTrial) -> int:
    return (trial.memory_budget or 0) - _peak(trial)


def _measured_slope(passes: Sequence[BatchSizeTrial], with_workers: bool) -> Optional[float]:
    """Bytes for each sample, between the largest trial and a clearly smaller one."""
    if len(passes) < 2:
        return None
    top = passes[-1]
    low = next((trial for trial in reversed(passes) if 2 * trial.batch_size <= top.batch_size), passes[0])
    # dataloader workers are no part of this process's peak, but take from the system's memory
    growth = max(_peak(top) - _peak(low), _slack(low) - _slack(top) if with_workers else 0, _NOISE)
    return growth / (top.batch_size - low.batch_size)


def _predicted_limits(evidence: _Evidence) -> tuple[float, float]:
    """The sizes at which the peak would meet the budget: one to rely on, and one that the slope alone gives."""
    top, is_fatal = evidence.passes[-1], evidence.overrun_is_fatal
    # While the optimizer's temporaries make the peak, it hardly rises with the size, and later it does. Taking all
    # that a step gives back to grow with the size errs on the safe side of that bend.
    bound = max(_peak(top) - (evidence.floor or 0), _NOISE) / top.batch_size
    slope, earlier = _measured_slope(evidence.passes, is_fatal), _measured_slope(evidence.passes[:-1], is_fatal)
    by_slope = math.inf if slope is None else top.batch_size + _slack(top) / slope
    by_bound = top.batch_size + _slack(top) / bound
    is_before_bend = slope is None or slope < 0.5 * bound
    if is_fatal:
        return min(by_slope, by_bound), by_slope
    if is_before_bend:  # a failure costs little here, and the bound may be far too careful
        least: float = 2 * top.batch_size + 1
        if evidence.activations is not None:  # they rise from the start, and are most of the peak beyond the bend
            room = (top.memory_budget or 0) - (evidence.floor or 0)
            least = _PAST_THE_BEND * top.batch_size * room / max(evidence.activations, _NOISE)
            least = min(least, _MOST_GROWTH * top.batch_size / _AIM + 1)
        return min(by_slope, max(by_bound, least)), by_slope
    is_straight = slope is not None and earlier is not None and 0.8 * slope < earlier
    return by_slope if is_straight else min(by_slope, by_bound), by_slope


def _leap(evidence: _Evidence) -> int:
    """A size near the limit that the activations alone give, or 0 where they do not tell it.

    If the optimizer's temporaries take much of the room, the gradients are large too. They are held through the forward
    pass and freed before the backward pass, so the forward pass makes the peak near the limit.

    """
    top, floor, activations = evidence.passes[-1], evidence.floor or 0, evidence.activations or 0
    room, temporaries = (top.memory_budget or 0) - floor, _peak(top) - floor
    if evidence.overrun_is_fatal or activations < 16 * _NOISE or temporaries < max(room / 3, 2 * activations):
        return 0
    return min(math.floor(_LEAP * top.batch_size * room / activations), evidence.cap)


def _estimate(evidence: _Evidence) -> _Decision:
    if not evidence.passes or _limit_reached(evidence) or any(trial.memory_budget is None for trial in evidence.passes):
        return _binsearch(evidence)
    if evidence.failed is None and (size := _leap(evidence)) > evidence.best:
        return _Try(size)
    limit, by_slope = _predicted_limits(evidence)
    best, aim = evidence.best, math.floor(_AIM * limit)
    if evidence.cap <= limit:
        aim = evidence.cap
    elif aim <= best or best >= _GOOD_ENOUGH * limit:
        return _Answer(best, f"memory is predicted to run out beyond size {max(math.floor(limit), best)}")

    if (failed := _blocker(evidence)) is not None:
        return _after_a_miss(evidence, failed, limit, aim)
    if _REHEARSAL * by_slope >= 1.5 * best:
        aim = math.floor(min(aim, _REHEARSAL * by_slope))
    return _Try(min(aim, _MOST_GROWTH * best))


def _after_a_miss(evidence: _Evidence, failed: int, limit: float, aim: int) -> _Decision:
    if failed >= 0.6 * limit:  # the prediction was close, so a size just below is likely to pass and will do
        just_below = math.floor(_GOOD_ENOUGH * failed)
        if evidence.best >= just_below:
            return _Answer(evidence.best, f"size {failed} failed")
        if sum(not trial.passed for trial in evidence.trials) == 1:
            return _Try(min(just_below, aim))
    decision = _binsearch(evidence)
    return _Try(min(decision.size, aim)) if isinstance(decision, _Try) else decision
