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
from typing import Any, Optional

_FIRST_WAIT = 8  # chances to probe that are let pass after a failure. Each failed probe doubles it
_LONGEST_WAIT = 1024
_CLASSES_PER_DOUBLING = 2  # of the amount of data in a sample


def _even_size(samples: int, limit: float) -> int:
    """The largest part, when ``samples`` are shared evenly among the fewest parts of at most ``limit``."""
    return max(math.ceil(samples / max(math.ceil(samples / limit), 1)), 1)


class _PartSize:
    """Halves until a size fits, and closes in on the failure over the next batches.

    From there it waits, and probes the next larger size. If that fits it doubles, and if not it waits twice as long.

    """

    def __init__(self, size: Optional[int] = None) -> None:
        self.limit: float = size or math.inf
        self._failed: Optional[int] = None if size is None else size + 1  # the smallest size known to fail
        self._wait = _FIRST_WAIT
        self._waited = 0

    def propose(self, samples: int, may_probe: bool) -> int:
        size = _even_size(samples, self.limit)
        if size >= samples or not may_probe:
            return size
        if self._failed is None:
            return max(_even_size(samples, 2 * size), self._next_larger(samples, size))
        if (larger := self._next_larger(samples, size)) < self._failed:
            return max(_even_size(samples, (size + self._failed) // 2), larger)
        self._waited += 1
        return larger if self._waited > self._wait else size

    @staticmethod
    def _next_larger(samples: int, size: int) -> int:
        return math.ceil(samples / (math.ceil(samples / size) - 1))

    def passed(self, size: int) -> None:
        if self._failed is not None and size >= self._failed:
            self._failed = None
            self._wait = _FIRST_WAIT
            self._waited = 0
        self.limit = max(self.limit, size)

    def failed(self, size: int) -> None:
        if self._waited > self._wait or (self._failed is None and self.limit != math.inf):  # it had grown, or tried to
            self._wait = min(2 * self._wait, _LONGEST_WAIT)
        self._failed = size
        self._waited = 0
        if size <= self.limit:
            self.limit = math.ceil(size / 2)


class _PartSizes:
    """Keeps a `_PartSize` for each class of batches whose samples hold about the same amount of data.

    A rare long batch then does not get the short ones split.

    """

    def __init__(self, saved: Optional[int] = None) -> None:
        self._classes: dict[int, _PartSize] = {}
        self._saved = saved  # the size in a checkpoint, which the first class gets

    def __bool__(self) -> bool:
        """Whether memory has run out so far."""
        return bool(self._classes or self._saved)

    @property
    def has_one_class(self) -> bool:
        return len(self._classes) == 1

    def of(self, data_per_sample: float) -> _PartSize:
        number = round(_CLASSES_PER_DOUBLING * math.log2(max(data_per_sample, 1)))
        if number not in self._classes:
            # what was too much with less data is too much with this
            limits = [size.limit for other, size in self._classes.items() if other < number and size._failed]
            self._classes[number] = _PartSize(int(min(limits)) if limits else self._saved)
            self._saved = None
        return self._classes[number]

    def state_dict(self) -> dict[str, Any]:
        return {"saved": self._saved, "classes": {number: dict(vars(size)) for number, size in self._classes.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state["saved"]
        self._classes = {number: _PartSize() for number in state["classes"]}
        for number, size in self._classes.items():
            vars(size).update(state["classes"][number])
