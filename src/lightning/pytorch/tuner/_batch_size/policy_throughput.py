# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The ``throughput`` mode: the smallest size that is about as fast as the fastest."""

from collections import Counter

from lightning.pytorch.tuner._batch_size.evidence import _Answer, _Decision, _Evidence, _Try
from lightning.pytorch.tuner._batch_size.policy import _descend, _double, _out_of_trials

_CLOSE = 0.95  # of the best speed
_CONTENDING = 0.7  # a busy machine can take this much off a reading
_READINGS = 2  # of a contender whose trial was too brief to be steady


def _speeds(evidence: _Evidence) -> dict[int, float]:
    """Returns the best reading of each size, smallest size first.

    Other work on the machine only ever slows a trial.

    """
    speeds: dict[int, float] = {}
    for trial in evidence.passes:
        speeds[trial.size] = max(speeds.get(trial.size, 0.0), trial.samples_per_second or 0.0)
    return speeds


def _throughput(evidence: _Evidence) -> _Decision:
    if not evidence.passes:
        return _descend(evidence)
    speeds = _speeds(evidence)
    readings = list(speeds.values())
    top = max(speeds.values())
    answer = next(size for size, speed in speeds.items() if speed >= _CLOSE * top)
    if reason := _out_of_trials(evidence):
        return _Answer(answer, reason)

    growth = _double(evidence)
    if len(readings) >= 3 and _CLOSE * max(readings[-2:]) <= max(readings[:-2]):
        reason = "two larger sizes were no faster"
    elif isinstance(growth, _Try):
        return growth
    else:
        reason = growth.reason
    if answer == min(speeds) > 1:
        return _Try(evidence.at_most(answer // 2))

    counts = Counter(trial.size for trial in evidence.passes)
    counts.update(trial.size for trial in evidence.passes if trial.is_timing_steady)
    for size, speed in speeds.items():
        if counts[size] < _READINGS and speed >= _CONTENDING * top:
            return _Try(size)
    return _Answer(answer, reason)
