# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Describes the ways in which a batch can run, and learns from those that have fitted."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Optional

from lightning.pytorch.loops._micro_batches.split import _micro_batch_count, _unit

_FIRST_WAIT = 8  # chances to probe that are let pass after a failure. Each failed probe doubles it
_LONGEST_WAIT = 1024
_CLASSES_PER_DOUBLING = 2  # of the amount of data in a sample


class _Level(NamedTuple):
    """Says how a plan saves memory other than by its size."""

    recomputes: bool  # activation checkpointing
    offloads: bool


# from the fastest to the smallest. The last does without checkpointing, which holds a whole block's activations at once
_LEVELS = (_Level(False, False), _Level(True, False), _Level(True, True), _Level(False, True))


class _Plan(NamedTuple):
    """Says how to run one batch."""

    size: Optional[int] = None  # of the micro-batches, or `None` for the whole batch
    level: int = 0  # in `_LEVELS`

    def at_most(self, other: "_Plan") -> "_Plan":
        """Returns a plan that takes no more memory than either."""
        return _Plan(min(filter(None, (self.size, other.size)), default=None), max(self.level, other.level))


@dataclass
class _LevelPolicy:
    """Learns the lowest level at which each amount of data fits.

    Now and then it probes the next lower one.

    """

    failed_from: list[float] = field(default_factory=lambda: [math.inf] * len(_LEVELS))  # the least data, by level
    wait: int = _FIRST_WAIT
    waited: int = 0

    def level(self, amount: float, may_probe: bool = False) -> Optional[int]:
        """Returns ``None`` if all levels have failed."""
        level = sum(amount >= failed for failed in self.failed_from)
        if may_probe and level:
            self.waited += 1
            if self.waited > self.wait:
                level -= 1
        return level if level < len(_LEVELS) else None

    def passed(self, level: int, amount: float) -> None:
        self.failed_from[level:] = [max(least, amount + 1) for least in self.failed_from[level:]]

    def failed(self, level: int, amount: float) -> None:
        if self.waited > self.wait:
            self.wait = min(2 * self.wait, _LONGEST_WAIT)
        self.waited = 0
        self.failed_from[: level + 1] = [min(least, amount) for least in self.failed_from[: level + 1]]


@lru_cache(maxsize=256)
def _even_sizes(samples: int) -> list[int]:
    """Returns each size that the largest micro-batch can have when ``samples`` are shared evenly, in rising order."""
    ways = {(_micro_batch_count(samples, limit), _unit(samples, limit)) for limit in range(1, samples + 1)}
    return sorted({unit * math.ceil(samples / unit / count) for count, unit in ways})


def _even_size(samples: int, limit: float) -> int:
    sizes = _even_sizes(samples)
    return sizes[bisect_right(sizes, limit) - 1]


@dataclass
class _SizePolicy:
    """Halves until a size fits, and closes in on the failure over the next batches.

    From there it waits, and probes the next larger size. If that fits it doubles, and if not it waits twice as long.

    """

    limit: float = math.inf
    smallest_failure: Optional[int] = None
    wait: int = _FIRST_WAIT
    waited: int = 0

    def propose(self, samples: int, may_probe: bool) -> int:
        size = _even_size(samples, self.limit)
        if size >= samples or not may_probe:
            return size
        larger = next(larger for larger in _even_sizes(samples) if larger > size)
        if self.smallest_failure is None:
            return max(_even_size(samples, 2 * size), larger)
        if larger < self.smallest_failure:
            return max(_even_size(samples, (size + self.smallest_failure) // 2), larger)
        self.waited += 1
        return larger if self.waited > self.wait else size

    def passed(self, size: int) -> None:
        if self.smallest_failure is not None and size >= self.smallest_failure:
            self.smallest_failure = None
            self.wait = _FIRST_WAIT
            self.waited = 0
        self.limit = max(self.limit, size)

    def failed(self, size: int) -> None:
        was_growing = self.smallest_failure is None and self.limit != math.inf
        if self.waited > self.wait or was_growing:
            self.wait = min(2 * self.wait, _LONGEST_WAIT)
        self.smallest_failure = size
        self.waited = 0
        if size <= self.limit:
            self.limit = math.ceil(size / 2)


@dataclass
class _SizePolicies:
    """Keeps a `_SizePolicy` for each class of batches whose samples hold about the same amount of data.

    A rare long batch then does not get the short ones split.

    """

    saved: Optional[int] = None  # the size in a checkpoint, which the first class gets
    classes: dict[int, _SizePolicy] = field(default_factory=dict)

    def __bool__(self) -> bool:
        """Returns whether memory has run out so far."""
        return bool(self.classes or self.saved)

    def of(self, data_per_sample: float) -> _SizePolicy:
        number = round(_CLASSES_PER_DOUBLING * math.log2(max(data_per_sample, 1)))
        if number not in self.classes:
            # what was too much with less data is too much with this
            limits = [size.limit for other, size in self.classes.items() if other < number and size.smallest_failure]
            known = int(min(limits)) if limits else self.saved
            self.classes[number] = _SizePolicy() if known is None else _SizePolicy(known, smallest_failure=known + 1)
            self.saved = None
        return self.classes[number]
