# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Times the batches of a trial from one fetch to the next, so that data loading counts."""

import math
import statistics
from time import perf_counter
from typing import Callable, Optional

_MIN_GROUPS = 5  # for a median
_MAX_GROUPS = 200
_MIN_SECONDS = 0.25  # many of the scheduler's time slices
_STEADY_SECONDS = 0.5  # a timing this long needs no median, and is not repeated


class _Stopwatch:
    """Takes the median over groups of batches.

    Args:
        wait: Waits for the device.
        warm_up: How many batches to leave out.
        group: How many batches to time together. Workers deliver in bursts, and only a window's last batch steps.
        min_groups: If given, `lap` ends the trial once it has that many, and enough time has passed.

    """

    def __init__(self, wait: Callable[[], None], warm_up: int, group: int, min_groups: Optional[int] = None) -> None:
        self._wait = wait
        self._warm_up = warm_up
        self._group = group
        self._min_groups = min_groups
        self._marks: list[float] = []
        self._has_stopped = False
        self.is_steady = False

    @classmethod
    def steady(cls, wait: Callable[[], None], steps: int, window: int, workers: int, prefetched: int) -> "_Stopwatch":
        """Leaves out two steps, which compile, and the batches that workers have prepared in the meantime."""
        warm_up = (2 + math.ceil(prefetched / window)) * window
        return cls(wait, warm_up, math.ceil(max(workers, 1) / window) * window, max(steps, _MIN_GROUPS))

    @property
    def max_batches(self) -> int:
        return self._warm_up + self._group * max(self._min_groups or 0, _MAX_GROUPS)

    def lap(self) -> bool:
        """Notes the time before a fetch, and returns whether more batches are needed."""
        if not self._has_stopped:
            self._wait()
            self._marks.append(perf_counter())
            groups, rest = divmod(len(self._marks) - 1 - self._warm_up, self._group)
            if self._min_groups is not None and groups > 0 and not rest:
                seconds = self._marks[-1] - self._marks[self._warm_up]
                self.is_steady = seconds >= _STEADY_SECONDS
                self._has_stopped = self.is_steady or (groups >= self._min_groups and seconds >= _MIN_SECONDS)
        return not self._has_stopped

    def finish(self, batches: int) -> None:
        """Notes the end of the last batch, unless a fetch that brought no batch has done so."""
        if len(self._marks) <= batches:
            self.lap()

    @property
    def batches_per_second(self) -> Optional[float]:
        for marks, group in ((self._marks[self._warm_up :: self._group], self._group), (self._marks, 1)):
            if len(marks) > 1:
                return group / max(statistics.median(b - a for a, b in zip(marks, marks[1:])), 1e-9)
        return None
