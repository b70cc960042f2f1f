"""The ``estimate`` mode: extrapolates peak memory to the budget, and confirms the result with a trial."""

import math
from typing import Optional

from lightning.pytorch.tuner.policy import _Answer, _binsearch, _blocker, _Decision, _Known, _limit_reached, _Try
from lightning.pytorch.tuner.report import BatchSizeTrial

_MOST_GROWTH = 8  # from one trial to the next. The smallest trials are too noisy to be trusted further
# shares of the predicted limit
_REHEARSAL = 0.3  # cheap, and yet large enough to give the slope
_AIM = 0.97
_GOOD_ENOUGH = 0.92
_NOISE = 2**20  # bytes


def _slack(trial: BatchSizeTrial) -> int:
    assert trial.peak_memory is not None
    assert trial.memory_budget is not None
    return trial.memory_budget - trial.peak_memory


def _predicted_limit(known: _Known) -> Optional[float]:
    """The size at which the peak would meet the budget, or ``None`` if memory was not measured."""
    passes = known.passes
    if any(trial.peak_memory is None or trial.memory_budget is None for trial in passes):
        return None
    top = passes[-1]
    assert top.peak_memory is not None
    if len(passes) == 1:
        # all that the step gave back is taken to grow with the batch, which errs on the safe side
        limit = top.batch_size * (1 + _slack(top) / max(top.peak_memory - (known.floor or 0), _NOISE))
        return limit if known.overrun_is_fatal else max(limit, 2 * top.batch_size / _AIM + 1)
    low = next((trial for trial in reversed(passes) if 1.5 * trial.batch_size <= top.batch_size), passes[0])
    assert low.peak_memory is not None
    growth = max(top.peak_memory - low.peak_memory, _slack(low) - _slack(top), _NOISE)
    return top.batch_size + _slack(top) * (top.batch_size - low.batch_size) / growth


def _estimate(known: _Known) -> _Decision:
    limit = _predicted_limit(known) if known.passes and not _limit_reached(known) else None
    if limit is None:
        return _binsearch(known)
    best, aim = known.best, math.floor(_AIM * limit)
    if known.cap <= limit:
        aim = known.cap
    elif aim <= best or best >= _GOOD_ENOUGH * limit:
        return _Answer(best, f"memory is predicted to run out beyond size {max(math.floor(limit), best)}")

    if (failed := _blocker(known)) is not None:
        return _after_a_miss(known, failed, limit, aim)
    rehearsal = math.floor(_REHEARSAL * limit)
    if rehearsal >= 1.5 * best:
        aim = min(aim, rehearsal)
    return _Try(min(aim, _MOST_GROWTH * best))


def _after_a_miss(known: _Known, failed: int, limit: float, aim: int) -> _Decision:
    is_near_miss = failed >= 0.8 * limit and sum(not trial.passed for trial in known.trials) == 1
    if is_near_miss:
        size = min(math.floor(_GOOD_ENOUGH * failed), aim)
        return _Try(size) if size > known.best else _Answer(known.best, f"size {failed} failed")
    decision = _binsearch(known)
    return _Try(min(decision.size, aim)) if isinstance(decision, _Try) else decision
