# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Confirms a narrow answer under an rlimit, where each size that is tried leaves its compiled kernels in memory."""

from typing import Callable, Optional

from lightning.pytorch.tuner._batch_size.policy import _Answer, _Decision, _Evidence, _Policy, _Try

_LEFT_BEHIND = 0.05  # by a trial at most, as a share of the memory that a step can use
_STEP_DOWN = 0.9  # bisecting again would use up memory as fast as it closes in


def _may_be_crowded_out(evidence: _Evidence, size: int) -> bool:
    later, trial = next((n, t) for n, t in enumerate(reversed(evidence.trials)) if t.passed and t.batch_size == size)
    if (
        evidence.trials[-1].passed
        or evidence.overrun_is_fatal
        or trial.memory_budget is None
        or trial.peak_memory is None
    ):
        return False
    return trial.memory_budget - trial.peak_memory < later * _LEFT_BEHIND * (
        trial.memory_budget - (evidence.floor or 0)
    )


class _Confirming:
    """Follows ``policy``.

    If its answer may no longer fit, tries it again, and steps down until a size passes.

    """

    def __init__(self, policy: _Policy, less_margin: Callable[[int], int]) -> None:
        self._policy, self._less_margin = policy, less_margin
        self._unconfirmed: Optional[_Answer] = None

    def __call__(self, evidence: _Evidence) -> _Decision:
        if self._unconfirmed is None or not evidence.trials:  # a search can start again
            self._unconfirmed, decision = None, self._policy(evidence)
            if isinstance(decision, _Answer) and decision.size and _may_be_crowded_out(evidence, decision.size):
                self._unconfirmed = decision
                return _Try(self._less_margin(decision.size))
            return decision
        last = evidence.trials[-1]
        if not last.passed:
            return _Try(size) if (size := int(_STEP_DOWN * last.batch_size)) else _Answer(None, "no size passed")
        if last.batch_size == self._less_margin(self._unconfirmed.size or 0):
            return self._unconfirmed
        return _Answer(last.batch_size, f"size {self._unconfirmed.size} no longer fits after the later trials")
