# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The position in a stream that has neither indices nor a state: the batches since its pass began."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, Optional

from typing_extensions import override

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loops._data.position import _Count, _Epoch, _Place, _Position, _WatchedStart
from lightning.pytorch.utilities._snapshot.generators import _RandomState


class _CountedPosition(_Position):
    """Only ``ExactResume`` can go on from it, by reading the stream again from the random state that began the
    pass."""

    def __init__(self, loader: Any, epoch: _Epoch) -> None:
        super().__init__(loader, epoch)
        self._origin: list[Any] = []  # before `iter()`, and before the first batch
        self._next: Optional[_Place] = None
        self._skipped = 0

    def _random_states(self) -> dict[str, Any]:
        return {"global": _RandomState().state_dict(), "own": self.generator_states()}

    def _set_random_states(self, states: dict[str, Any]) -> None:
        _RandomState().load_state_dict(states["global"])
        self.set_generators(states["own"])

    @override
    def _begin_pass(self) -> Iterator[Any]:
        place, self._next, self._skipped = self._next, None, 0
        if place is not None:
            return self._read_forward(place)
        if self._epoch.exact is None:
            return iter(self.loader)
        self._origin = [self._random_states()]

        def first_next(iterator: Iterator[Any]) -> Any:
            self._origin.append(self._random_states())
            return next(iterator)

        return _WatchedStart(iter(self.loader), self._epoch, first_next)

    def _read_forward(self, place: _Place) -> Iterator[Any]:
        self._origin, self._skipped, present = place["origin"], place["batches"], _RandomState()
        self._set_random_states(self._origin[0])
        iterator = iter(self.loader)
        self._set_random_states(self._origin[-1])
        skipped = islice(iterator, self._skipped)
        for _ in Tqdm(
            skipped, "Reading up to the checkpoint", self._skipped, leave=False, disable=not place["is_shown"]
        ):
            pass
        present.restore()
        return iterator

    @override
    def place(self) -> _Place:
        if self._next is not None:
            return self._next
        place = {"batches": self._skipped + self._batches_in_pass, "origin": list(self._origin)}
        return {**place, "size": getattr(self.loader, "batch_size", None)} if self._origin else {}

    @override
    def go_on_from(self, place: _Place) -> Optional[str]:
        if "batches" not in place or "is_shown" not in place:  # a reload may have built another stream
            return self.obstacle
        if place["size"] != getattr(self.loader, "batch_size", None):
            return "it is a stream that was read with another batch size"
        self._next = place
        return None

    @override
    def batches_left(self) -> _Count:
        assert self._next is not None
        return (sized_len(self.loader) or math.inf) - self._next["batches"]

    @override
    def end_epoch(self) -> None:
        self._next = None
