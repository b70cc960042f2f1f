# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Chooses the next size or the answer from the trials so far, with one pure function for each ``mode``."""

import math
from collections import Counter
from typing import Optional

from lightning.pytorch.tuner._batch_size.evidence import _Answer, _Decision, _Evidence, _Try
from lightning.pytorch.tuner._batch_size.peak_model import (
    _available,
    _limit_from,
    _predicted_limit,
    _probes,
    _safe_limit,
    _subtract_leaked_memory,
)

_MAX_GROWTH = 8  # from a probe to the next trial. It bounds how far an error in the lines is carried
_CLOSE_ENOUGH = 0.9  # the mode's promise: the answer is within a tenth of the largest size
_CLOSE = 0.95  # of the best speed
_CONTENDING = 0.7  # a busy machine can take this much off a reading
_READINGS = 2  # of a contender whose trial was too brief to be steady


def _descend(evidence: _Evidence) -> _Decision:
    """Looks for a first size that passes."""
    if evidence.failed is None:
        return _Try(evidence.at_most(min(evidence.start, evidence.cap)))
    if evidence.failed == 1:
        return _Answer(None, "no size passed")
    return _Try(evidence.cap if _limiting_failure(evidence) is None else evidence.at_most(evidence.failed // 2))


def _limit_reached(evidence: _Evidence) -> Optional[str]:
    """Returns the reason why no larger size may be tried, whatever the memory."""
    if evidence.best < evidence.cap:
        return _out_of_trials(evidence)
    if evidence.sizes is not None and evidence.cap == evidence.sizes[-1]:
        return "one batch holds the effective batch size"
    is_max_val = evidence.max_val <= (evidence.length or math.inf)
    return f"it reached `max_val={evidence.max_val}`" if is_max_val else "one batch holds all the data"


def _out_of_trials(evidence: _Evidence) -> Optional[str]:
    if sum(trial.passed for trial in evidence.trials) >= evidence.max_trials:
        return f"it reached `max_trials={evidence.max_trials}`"
    return None


def _limiting_failure(evidence: _Evidence) -> Optional[int]:
    """Returns the smallest size that failed, unless the cap rules it out anyway."""
    return evidence.failed if evidence.failed is not None and evidence.failed <= evidence.cap else None


def _try_if_safe(evidence: _Evidence, size: int, or_less: bool) -> _Decision:
    """Asks for ``size``, unless it is predicted not to fit where running out of memory raises no error."""
    memory = evidence.passes[-1].memory
    best = evidence.best
    if memory is None or not memory.overrun_is_fatal or size <= _safe_limit(evidence):
        return _Try(size)
    if (limit := _predicted_limit(evidence)) is None:
        probed = [probe.size for probe in _probes(evidence)]
        if unprobed := [small for small in (best, evidence.at_most(best // 2)) if small not in probed]:
            return _Try(unprobed[0], is_probe=True)
        limit = _safe_limit(evidence)
    if size <= limit or (or_less and evidence.at_most(limit) > best):
        return _Try(evidence.at_most(min(size, limit)))
    return _Answer(best, f"memory is predicted to run out beyond size {max(int(limit), best)}")


def _double(evidence: _Evidence, or_less: bool = False) -> _Decision:
    if not evidence.passes:
        return _descend(evidence)
    if reason := _limit_reached(evidence):
        return _Answer(evidence.best, reason)
    if (failed := _limiting_failure(evidence)) is not None:
        return _Answer(evidence.best, f"size {failed} failed")
    size = max(evidence.at_most(min(2 * evidence.best, evidence.cap)), evidence.above(evidence.best))
    return _try_if_safe(evidence, size, or_less)


def _bisect(evidence: _Evidence) -> _Decision:
    decision = _double(evidence, or_less=True)
    failed = _limiting_failure(evidence)
    if (
        evidence.passes
        and failed is not None
        and evidence.above(evidence.best) < failed
        and not _limit_reached(evidence)
    ):
        if _subtract_leaked_memory(evidence, evidence.best) < evidence.best:  # closing in would use up what it gains
            return decision
        middle = max(evidence.at_most((evidence.best + failed) // 2), evidence.above(evidence.best))
        return _try_if_safe(evidence, middle, or_less=True)
    return decision


def _power(evidence: _Evidence) -> _Decision:
    """Doubles the size until a trial fails."""
    decision = _double(evidence) if evidence.sizes is None else _bisect(evidence)  # the largest divisor is asked for
    if not isinstance(decision, _Answer) or decision.size is None:
        return decision
    still_fit = (
        t.size for t in evidence.passes if _subtract_leaked_memory(evidence, t.size) == t.size <= decision.size
    )
    return _Answer(max(still_fit, default=evidence.passes[0].size), decision.reason)


def _binsearch(evidence: _Evidence) -> _Decision:
    """Doubles the size, bisects after a failure, and leaves the margin."""
    decision = _bisect(evidence)
    if not isinstance(decision, _Answer) or decision.size is None:
        return decision
    size = _subtract_leaked_memory(evidence, decision.size)
    return _Answer(size if evidence.sizes else evidence.at_most(size * (1 - evidence.margin)), decision.reason)


def _estimate(evidence: _Evidence) -> _Decision:
    """Predicts the limit from small probes, and confirms the size below it with one real trial."""
    if not evidence.passes:
        decision = _descend(evidence)
        return _Try(decision.size, is_probe=decision.size < evidence.cap) if isinstance(decision, _Try) else decision
    if any(trial.memory is None for trial in evidence.passes):
        return _binsearch(evidence)
    if _limiting_failure(evidence) is not None:
        return _after_failed_prediction(evidence)
    best = evidence.best
    limit = _predicted_limit(evidence)
    if limit is None:
        return _binsearch(evidence) if _limit_reached(evidence) else _probe(evidence, 2 * best)

    aim = evidence.at_most(min((1 - evidence.margin) * limit, evidence.cap))
    if reason := _limit_reached(evidence):
        return _Answer(min(best, aim), reason)
    is_confirmed = best > _probes(evidence)[-1].size
    is_close = best >= _CLOSE_ENOUGH * aim and aim < evidence.cap and evidence.sizes is None
    if aim <= best or (is_confirmed and is_close):
        return _Answer(min(best, aim), f"memory is predicted to run out beyond size {max(int(limit), best)}")
    if not is_confirmed and _needs_another_probe(evidence, aim):
        return _probe(evidence, min(max(aim / _MAX_GROWTH + 1, 2 * best), _MAX_GROWTH * best, (best + aim) / 2))
    return _Try(min(aim, max(evidence.at_most(_MAX_GROWTH * best), evidence.above(best))))


def _probe(evidence: _Evidence, wanted: float) -> _Decision:
    size = max(evidence.at_most(min(wanted, evidence.cap)), evidence.above(evidence.best))
    decision = _try_if_safe(evidence, size, or_less=True)
    return _Try(size, is_probe=size < evidence.cap) if decision == _Try(size) else decision


def _needs_another_probe(evidence: _Evidence, aim: int) -> bool:
    probes = _probes(evidence)
    best = evidence.best
    if aim > _MAX_GROWTH * best or (len(probes) < 3 and aim > 2 * best):
        return True
    # a miss costs only a part of one step, unless it is fatal
    is_fatal = any(probe.memory and probe.memory.overrun_is_fatal for probe in probes)
    return is_fatal and len(probes) > 2 and best < _CLOSE_ENOUGH * aim and not _is_linear(evidence)


def _is_linear(evidence: _Evidence) -> bool:
    """Returns whether a third probe has confirmed the first two.

    A term in the square of the size makes the limit fall.

    """
    probes = _probes(evidence)[-3:]
    room = _available(evidence)
    earlier, later = (min(_limit_from(pair, room), evidence.cap) for pair in (probes[:2], probes[1:]))
    return later >= _CLOSE_ENOUGH * earlier


def _after_failed_prediction(evidence: _Evidence) -> _Decision:
    """Tries a size just below the failed one, since fragmentation makes predictions a little high."""
    failures = [trial.size for trial in evidence.trials if not trial.passed]
    just_below = evidence.at_most(_CLOSE_ENOUGH * failures[0])
    if len(failures) > 1 or _predicted_limit(evidence) is None or _limit_reached(evidence) or evidence.sizes:
        return _binsearch(evidence)
    if evidence.best < just_below:
        return _Try(just_below)
    return _Answer(evidence.at_most(evidence.best * (1 - evidence.margin)), f"size {failures[0]} failed")


def _speeds(evidence: _Evidence) -> dict[int, float]:
    """Returns the best reading of each size, smallest size first.

    Other work on the machine only ever slows a trial.

    """
    speeds: dict[int, float] = {}
    for trial in evidence.passes:
        speeds[trial.size] = max(speeds.get(trial.size, 0.0), trial.samples_per_second or 0.0)
    return speeds


def _throughput(evidence: _Evidence) -> _Decision:
    """Finds the smallest size that is about as fast as the fastest."""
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
