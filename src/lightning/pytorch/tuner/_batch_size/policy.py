# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The ``power`` and ``binsearch`` modes.

Given the trials so far, a policy names the next size or the answer.

"""

import math
from typing import Optional

from lightning.pytorch.tuner._batch_size.evidence import _Answer, _Decision, _Evidence, _Try
from lightning.pytorch.tuner._batch_size.peak_model import (
    _predicted_limit,
    _probes,
    _safe_limit,
    _subtract_leaked_memory,
)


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
    decision = _double(evidence) if evidence.sizes is None else _bisect(evidence)  # the largest divisor is asked for
    if not isinstance(decision, _Answer) or decision.size is None:
        return decision
    still_fit = (
        t.size for t in evidence.passes if _subtract_leaked_memory(evidence, t.size) == t.size <= decision.size
    )
    return _Answer(max(still_fit, default=evidence.passes[0].size), decision.reason)


def _binsearch(evidence: _Evidence) -> _Decision:
    decision = _bisect(evidence)
    if not isinstance(decision, _Answer) or decision.size is None:
        return decision
    size = _subtract_leaked_memory(evidence, decision.size)
    return _Answer(size if evidence.sizes else evidence.at_most(size * (1 - evidence.margin)), decision.reason)
