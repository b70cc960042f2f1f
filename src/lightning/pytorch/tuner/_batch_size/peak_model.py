# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Predicts the size at which memory runs out.

The memory in use during any one operation of a step is a straight line in the batch size. The step's peak is the
highest of those lines, which is why it is not one itself: at small sizes the optimizer's step makes it, and at large
ones the activations do. Two probes give every line, and the limit is where the first of them meets the budget.

"""

import math
from collections.abc import Sequence
from typing import Optional

from lightning.pytorch.tuner._batch_size.evidence import _Evidence, _Memory, _Outcome

_FUTURE_SHAPES = 2  # that no trial has had: the answer less its margin, and an epoch's short last batch


def _probes(evidence: _Evidence) -> list[_Outcome]:
    by_size = {trial.size: trial for trial in evidence.passes if trial.memory and trial.memory.by_operation}
    return list(by_size.values())


def _memories(evidence: _Evidence) -> list[_Memory]:
    return [trial.memory for trial in evidence.trials if trial.memory is not None]


def _leak_per_trial(evidence: _Evidence) -> int:
    """Returns the bytes that each new shape leaves behind, such as oneDNN's kernels.

    The first trial does not count, since it also creates the optimizer's state.

    """
    idle = [memory.idle for memory in _memories(evidence)]
    growths = sorted(after - before for before, after in zip(idle, idle[1:]))
    return max(growths[(len(growths) - 1) // 2], 0) if growths else 0


def _available(evidence: _Evidence) -> int:
    """Returns the bytes that a step may take on top of those that are in use between steps."""
    latest = _memories(evidence)[-1]
    return latest.budget - latest.idle - _FUTURE_SHAPES * _leak_per_trial(evidence)


def _memory_lines(low: _Outcome, high: _Outcome) -> list[tuple[float, float]]:
    """Returns, for each operation, its bytes at ``high`` and its bytes for each further sample."""
    assert low.memory is not None
    assert high.memory is not None
    first = low.memory.by_operation
    second = high.memory.by_operation
    if len(first) != len(second):  # other operations ran, so only the highest of each can be compared
        first = [max(first)]
        second = [max(second)]
    pairs = ((a - low.memory.idle, b - high.memory.idle) for a, b in zip(first, second))
    return [(b, (b - a) / (high.size - low.size)) for a, b in pairs]


def _limit_from(probes: Sequence[_Outcome], room: float) -> float:
    """Returns the size at which the lines through two probes first reach ``room``."""
    low, high = probes
    return high.size + min(
        ((room - at) / slope for at, slope in _memory_lines(low, high) if slope > 0), default=math.inf
    )


def _predicted_limit(evidence: _Evidence) -> Optional[float]:
    """Predicts the limit from the two largest probes, corrected by a whole trial beyond them if any."""
    probes = _probes(evidence)[-2:]
    top = evidence.passes[-1]
    if len(probes) < 2:
        return None
    if top.size == probes[-1].size or top.memory is None:
        room = _available(evidence) - _leak_per_trial(evidence)  # the confirming trial is a new shape too
        return _limit_from(probes, room)
    steepest = max(slope for _, slope in _memory_lines(*probes))
    slack = _available(evidence) - (top.memory.peak - top.memory.idle)
    return top.size + slack / steepest if steepest > 0 else math.inf


def _safe_limit(evidence: _Evidence) -> float:
    """Returns a low estimate of the limit that needs no probe.

    It assumes that all the memory of the largest trial grows with the size.

    """
    top = evidence.passes[-1]
    if top.memory is None or top.memory.peak <= top.memory.idle:
        return math.inf
    return top.size * _available(evidence) / (top.memory.peak - top.memory.idle)


def _subtract_leaked_memory(evidence: _Evidence, size: int) -> int:
    """Lowers a size that passed narrowly by the memory that later trials have left behind, and later shapes will."""
    memory = next(trial.memory for trial in reversed(evidence.passes) if trial.size == size)
    if memory is None or memory.overrun_is_fatal or memory.peak <= memory.idle or not _leak_per_trial(evidence):
        return size
    return min(size, evidence.at_most(size * _available(evidence) / (memory.peak - memory.idle)))
