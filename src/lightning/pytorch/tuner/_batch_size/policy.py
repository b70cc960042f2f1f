# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Search policies.

Given the trials so far, a policy names the next size or the answer. It knows no Trainer.

"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable, Optional, Union

from lightning.pytorch.tuner.report import BatchSizeTrial


@dataclass(frozen=True)
class _Try:
    size: int


@dataclass(frozen=True)
class _Answer:
    size: Optional[int]
    reason: str  # completes "The search stopped because"


_Decision = Union[_Try, _Answer]


@dataclass(frozen=True)
class _Evidence:
    """All that a policy may go by."""

    start: int
    max_val: int
    max_trials: int  # counts trials that passed, so that a start which is too large always comes down
    trials: Sequence[BatchSizeTrial] = ()
    length: Optional[int] = None  # of the dataset
    floor: Optional[int] = None  # the memory in use between the steps of the latest trial that passed
    activations: Optional[int] = None  # what its forward pass added to that
    overrun_is_fatal: bool = False  # going over the budget gets the process killed, instead of raising

    @property
    def cap(self) -> int:
        return min(self.max_val, self.length or self.max_val)

    @property
    def failed(self) -> Optional[int]:
        """The smallest size that failed."""
        return min((trial.batch_size for trial in self.trials if not trial.passed), default=None)

    @property
    def passes(self) -> list[BatchSizeTrial]:
        """The trials that passed below every failure, smallest first."""
        bound = self.failed or self.max_val + 1
        return sorted((t for t in self.trials if t.passed and t.batch_size < bound), key=lambda t: t.batch_size)

    @property
    def best(self) -> int:
        return self.passes[-1].batch_size


_Policy = Callable[[_Evidence], _Decision]


def _descend(evidence: _Evidence) -> _Decision:
    """Looks for a first size that passes."""
    if evidence.failed is None:
        return _Try(min(evidence.start, evidence.cap))
    if evidence.failed == 1:
        return _Answer(None, "no size passed")
    return _Try(evidence.cap if _blocker(evidence) is None else evidence.failed // 2)


def _limit_reached(evidence: _Evidence) -> Optional[str]:
    """The reason why no larger size may be tried, whatever the memory."""
    if evidence.best >= evidence.cap:
        return (
            f"it reached `max_val={evidence.max_val}`"
            if evidence.cap == evidence.max_val
            else "one batch holds all the data"
        )
    return _out_of_trials(evidence)


def _out_of_trials(evidence: _Evidence) -> Optional[str]:
    if sum(trial.passed for trial in evidence.trials) >= evidence.max_trials:
        return f"it reached `max_trials={evidence.max_trials}`"
    return None


def _blocker(evidence: _Evidence) -> Optional[int]:
    """The smallest failure that the cap does not rule out anyway."""
    return evidence.failed if evidence.failed is not None and evidence.failed <= evidence.cap else None


def _power(evidence: _Evidence) -> _Decision:
    if not evidence.passes:
        return _descend(evidence)
    if reason := _limit_reached(evidence):
        return _Answer(evidence.best, reason)
    if (failed := _blocker(evidence)) is not None:
        return _Answer(evidence.best, f"size {failed} failed")
    return _Try(min(2 * evidence.best, evidence.cap))


def _binsearch(evidence: _Evidence) -> _Decision:
    decision, failed = _power(evidence), _blocker(evidence)
    if evidence.passes and failed is not None and failed > evidence.best + 1 and not _limit_reached(evidence):
        return _Try((evidence.best + failed) // 2)
    return decision
