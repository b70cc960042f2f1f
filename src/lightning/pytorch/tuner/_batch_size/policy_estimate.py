# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The ``estimate`` mode: small probes predict the limit, and one real trial confirms the size below it."""

from lightning.pytorch.tuner._batch_size.evidence import _Answer, _Decision, _Evidence, _Try
from lightning.pytorch.tuner._batch_size.peak_model import _available, _limit_from, _predicted_limit, _probes
from lightning.pytorch.tuner._batch_size.policy import (
    _binsearch,
    _descend,
    _limit_reached,
    _limiting_failure,
    _try_if_safe,
)

_MAX_GROWTH = 8  # from a probe to the next trial. It bounds how far an error in the lines is carried
_CLOSE_ENOUGH = 0.9  # the mode's promise: the answer is within a tenth of the largest size


def _estimate(evidence: _Evidence) -> _Decision:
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
