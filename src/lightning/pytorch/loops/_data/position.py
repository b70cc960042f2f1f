# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Defines the protocol by which a dataloader continues from where another stood."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Callable, Optional

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops._data.record import _Count, _Place
from lightning.pytorch.utilities._state.data import _generators_of
from lightning.pytorch.utilities._state.rng import _generator_states, _RNGState, _set_generator_states

if TYPE_CHECKING:
    from lightning.pytorch.loops._data.epoch import _EpochPosition


class _Position(Iterable):
    """Wraps one dataloader inside a ``CombinedLoader``, and tracks how much of it training has consumed."""

    def __init__(self, loader: Any, epoch: "_EpochPosition") -> None:
        self.loader = loader
        self.first_batch = 0  # the batches that the epoch had consumed when this pass began
        self.is_rebatched = False  # `seek` has cut the rest of the pass into other batches
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self.loader)

    def read_length(self, has_begun: bool) -> Optional[int]:
        """Asks the loader for its ``len()``, before the epoch's pass or once that has begun."""
        return sized_len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self._epoch.is_deferring:
            return iter(())
        self.first_batch = self._epoch.consumed()
        exact = self._epoch.loop._exact
        with nullcontext() if exact is None else exact.workers.watching(self.loader):
            return self._begin_pass()

    def _begin_pass(self) -> Iterator[Any]:
        return iter(self.loader)

    @property
    def _batches_in_pass(self) -> int:
        return max(self._epoch.consumed() - self.first_batch, 0)

    def place(self) -> _Place:
        """Returns where training stands in this loader."""
        raise NotImplementedError

    def place_to_save(self, place: Any) -> _Place:
        """Returns ``place`` with all that another process needs to resume from it."""
        return place

    def seek(self, place: _Place) -> Optional[str]:
        """Makes the next pass yield the rest of the one that ``place`` is in, or returns why it cannot."""
        raise NotImplementedError

    def batches_left(self) -> _Count:
        """Returns the length of the pass that `seek` has prepared."""
        raise NotImplementedError

    def end_epoch(self) -> None:
        """Makes the next pass a whole one."""

    def generators(self) -> dict[str, Any]:
        """Returns the random generators that the loader and its dataset hold."""
        return _generators_of({"loader": self.loader})

    def _rng_states(self) -> dict[str, Any]:
        return {"global": _RNGState().state_dict(), "own": _generator_states(self.generators())}

    def _set_rng_states(self, states: dict[str, Any]) -> None:
        _RNGState().load_state_dict(states["global"])
        _set_generator_states(self.generators(), states["own"])


class _WatchedIterator(Iterator):
    """Fetches each of an iterator's batches by calling ``fetch`` with itself."""

    def __init__(self, iterator: Iterator[Any], fetch: Callable[["_WatchedIterator"], Any]) -> None:
        self.iterator = iterator
        self.fetch = fetch

    def __next__(self) -> Any:
        return self.fetch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)  # a dataloader's iterator cannot be pickled either
