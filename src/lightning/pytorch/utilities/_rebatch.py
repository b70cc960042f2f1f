# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any


@dataclass
class _HeldBatch:
    """A batch whose samples from ``start`` on have not been yielded yet."""

    batch: Any
    size: int
    start: int = 0


def _rebatch(batches: Iterable[_HeldBatch], held: deque, size: int, drop_last: bool, layout: Any) -> Iterator:
    """Yields batches of ``size``, which ``layout`` cuts and joins, and keeps the samples in between in ``held``."""
    count = 0
    for new in chain(batches, [None]):
        if new is not None:
            held.append(new)
            count += new.size - new.start
        while count >= (1 if new is None and not drop_last else size):
            pieces = []
            missing = min(count, size)
            count -= missing
            while missing:
                oldest = held[0]
                rows = range(oldest.start, min(oldest.size, oldest.start + missing))
                pieces.append(oldest.batch if len(rows) == oldest.size else layout.take(oldest.batch, rows))
                missing -= len(rows)
                oldest.start = rows.stop
                if oldest.start == oldest.size:
                    held.popleft()
            yield pieces[0] if len(pieces) == 1 else layout.join(pieces)
    held.clear()
