# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Chooses the size of the parts from what has fitted and what has not.

It knows no Trainer.

"""

import math
from dataclasses import dataclass, field
from typing import Optional

_FIRST_WAIT = 8  # chances to probe that are let pass after a failure. Each failed probe doubles it
_LONGEST_WAIT = 1024
_CLASSES_PER_DOUBLING = 2  # of the amount of data in a sample


def _even_size(samples: int, limit: float) -> int:
    """Returns the largest part when ``samples`` are shared evenly among the fewest parts of at most ``limit``."""
    return max(math.ceil(samples / max(math.ceil(samples / limit), 1)), 1)


@dataclass
class _PartSize:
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
        if self.smallest_failure is None:
            return max(_even_size(samples, 2 * size), self._next_larger(samples, size))
        if (larger := self._next_larger(samples, size)) < self.smallest_failure:
            return max(_even_size(samples, (size + self.smallest_failure) // 2), larger)
        self.waited += 1
        return larger if self.waited > self.wait else size

    @staticmethod
    def _next_larger(samples: int, size: int) -> int:
        return math.ceil(samples / (math.ceil(samples / size) - 1))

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
class _PartSizes:
    """Keeps a `_PartSize` for each class of batches whose samples hold about the same amount of data.

    A rare long batch then does not get the short ones split.

    """

    saved: Optional[int] = None  # the size in a checkpoint, which the first class gets
    classes: dict[int, _PartSize] = field(default_factory=dict)

    def __bool__(self) -> bool:
        """Returns whether memory has run out so far."""
        return bool(self.classes or self.saved)

    @property
    def has_one_class(self) -> bool:
        return len(self.classes) == 1

    def of(self, data_per_sample: float) -> _PartSize:
        number = round(_CLASSES_PER_DOUBLING * math.log2(max(data_per_sample, 1)))
        if number not in self.classes:
            # what was too much with less data is too much with this
            limits = [size.limit for other, size in self.classes.items() if other < number and size.smallest_failure]
            known = int(min(limits)) if limits else self.saved
            self.classes[number] = _PartSize() if known is None else _PartSize(known, smallest_failure=known + 1)
            self.saved = None
        return self.classes[number]
