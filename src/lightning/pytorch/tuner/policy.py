"""Search policies. Given the trials so far, a policy names the next size or the answer. It knows no Trainer."""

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
class _Known:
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


_Policy = Callable[[_Known], _Decision]


def _descend(known: _Known) -> _Decision:
    """Looks for a first size that passes."""
    if known.failed is None:
        return _Try(min(known.start, known.cap))
    if known.failed == 1:
        return _Answer(None, "no size passed")
    return _Try(known.cap if _blocker(known) is None else known.failed // 2)


def _limit_reached(known: _Known) -> Optional[str]:
    """The reason why no larger size may be tried, whatever the memory."""
    if known.best >= known.cap:
        return f"it reached `max_val={known.max_val}`" if known.cap == known.max_val else "one batch holds all the data"
    return _out_of_trials(known)


def _out_of_trials(known: _Known) -> Optional[str]:
    if sum(trial.passed for trial in known.trials) >= known.max_trials:
        return f"it reached `max_trials={known.max_trials}`"
    return None


def _blocker(known: _Known) -> Optional[int]:
    """The smallest failure that the cap does not rule out anyway."""
    return known.failed if known.failed is not None and known.failed <= known.cap else None


def _power(known: _Known) -> _Decision:
    if not known.passes:
        return _descend(known)
    if reason := _limit_reached(known):
        return _Answer(known.best, reason)
    if (failed := _blocker(known)) is not None:
        return _Answer(known.best, f"size {failed} failed")
    return _Try(min(2 * known.best, known.cap))


def _binsearch(known: _Known) -> _Decision:
    decision, failed = _power(known), _blocker(known)
    if known.passes and failed is not None and failed > known.best + 1 and not _limit_reached(known):
        return _Try((known.best + failed) // 2)
    return decision
