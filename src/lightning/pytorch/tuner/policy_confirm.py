"""Confirms a narrow answer under an rlimit, where each size that is tried leaves its compiled kernels in memory."""

from typing import Callable, Optional

from lightning.pytorch.tuner.policy import _Answer, _Decision, _Known, _Policy, _Try

_LEFT_BEHIND = 0.05  # by a trial at most, as a share of the memory that a step can use
_STEP_DOWN = 0.9  # bisecting again would use up memory as fast as it closes in


def _may_be_crowded_out(known: _Known, size: int) -> bool:
    later, trial = next((n, t) for n, t in enumerate(reversed(known.trials)) if t.passed and t.batch_size == size)
    if known.trials[-1].passed or known.overrun_is_fatal or trial.memory_budget is None or trial.peak_memory is None:
        return False
    return trial.memory_budget - trial.peak_memory < later * _LEFT_BEHIND * (trial.memory_budget - (known.floor or 0))


class _Confirming:
    """Follows ``policy``. If its answer may no longer fit, tries it again, and steps down until a size passes."""

    def __init__(self, policy: _Policy, less_margin: Callable[[int], int]) -> None:
        self._policy, self._less_margin = policy, less_margin
        self._doubted: Optional[_Answer] = None

    def __call__(self, known: _Known) -> _Decision:
        if self._doubted is None or not known.trials:  # a search can start again
            self._doubted, decision = None, self._policy(known)
            if isinstance(decision, _Answer) and decision.size and _may_be_crowded_out(known, decision.size):
                self._doubted = decision
                return _Try(self._less_margin(decision.size))
            return decision
        last = known.trials[-1]
        if not last.passed:
            return _Try(size) if (size := int(_STEP_DOWN * last.batch_size)) else _Answer(None, "no size passed")
        if last.batch_size == self._less_margin(self._doubted.size or 0):
            return self._doubted
        return _Answer(last.batch_size, f"size {self._doubted.size} no longer fits after the later trials")
