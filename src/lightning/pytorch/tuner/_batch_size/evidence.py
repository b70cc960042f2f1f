# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Describes what the trials have shown, and what a policy may decide."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable, Optional, Union


@dataclass(frozen=True)
class _Memory:
    """Holds the memory readings of one trial, in bytes."""

    peak: int
    budget: int
    idle: int  # in use after the trial
    overrun_is_fatal: bool = False
    by_operation: Sequence[int] = ()  # of a probe: the peak during each operation of a step, in the order that they ran


@dataclass(frozen=True)
class _Outcome:
    """Holds what one trial has shown."""

    size: int
    passed: bool
    memory: Optional[_Memory] = None
    samples_per_second: Optional[float] = None
    is_timing_steady: bool = False


@dataclass(frozen=True)
class _Try:
    """Asks for a trial at a size."""

    size: int
    is_probe: bool = False  # one step, measured operation by operation


@dataclass(frozen=True)
class _Answer:
    """Ends the search."""

    size: Optional[int]
    reason: str  # completes "The search stopped because"


_Decision = Union[_Try, _Answer]


@dataclass(frozen=True)
class _Evidence:
    """Holds the limits of a search and its trials so far, which is all that a policy sees."""

    start: int
    max_val: int
    max_trials: int  # counts trials that passed, so that a start which is too large always comes down
    trials: Sequence[_Outcome] = ()
    length: Optional[int] = None  # of the dataset
    margin: float = 0.0
    sizes: Optional[Sequence[int]] = None  # if given, the only ones allowed, in rising order from 1

    def at_most(self, size: float) -> int:
        """Returns the largest allowed size up to ``size``, or else 1."""
        return max(int(size), 1) if self.sizes is None else self.sizes[max(bisect_right(self.sizes, size) - 1, 0)]

    def above(self, size: int) -> int:
        """Returns the next allowed size."""
        return next((allowed for allowed in self.sizes or () if allowed > size), size + 1)

    @property
    def cap(self) -> int:
        return self.at_most(min(self.max_val, self.length or self.max_val))

    @property
    def failed(self) -> Optional[int]:
        """The smallest size that failed."""
        return min((trial.size for trial in self.trials if not trial.passed), default=None)

    @property
    def passes(self) -> list[_Outcome]:
        """The trials that passed below every failure, smallest first."""
        bound = self.failed or self.max_val + 1
        return sorted((t for t in self.trials if t.passed and t.size < bound), key=lambda trial: trial.size)

    @property
    def best(self) -> int:
        return self.passes[-1].size


_Policy = Callable[[_Evidence], _Decision]
