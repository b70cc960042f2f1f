# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The protocol by which a dataloader goes on from where another stood, for a reload and a resume alike."""

from collections.abc import Iterable, Iterator
from typing import Any, Optional, Protocol, Union

from lightning.pytorch.utilities._snapshot.data import _generators_of
from lightning.pytorch.utilities._snapshot.generators import _generator_state, _plain_state, _set_generator_state

_Count = Union[int, float]  # of batches or samples. It is infinite where there is no length
_Place = dict[str, Any]


class _Epoch(Protocol):
    exact: Any  # not `None` with `ExactResume`
    is_deferring: bool  # the loaders are being set up, and are not to be started yet

    def consumed(self) -> int:
        """The number of this epoch's batches that have reached ``training_step``.

        Loaders read ahead of it.

        """

    def unwrap(self, wrapper: Iterator[Any], iterator: Iterator[Any]) -> None:
        """Has the fetcher call ``iterator`` directly from now on."""


class _Position(Iterable):
    """Stands for one dataloader inside a ``CombinedLoader``, and hands out that loader's own iterator.

    The subclasses are the kinds of loader: indexed, stateful and counted.

    """

    obstacle = "it is a stream without `state_dict()`"

    def __init__(self, loader: Any, epoch: _Epoch) -> None:
        self.loader, self._epoch = loader, epoch
        self.anchor = 0  # the batches that the epoch had consumed when this pass began

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self._epoch.is_deferring:
            return iter(())
        self.anchor = self._epoch.consumed()
        return self._begin_pass()

    def _begin_pass(self) -> Iterator[Any]:
        return iter(self.loader)

    @property
    def _batches_in_pass(self) -> int:
        return max(self._epoch.consumed() - self.anchor, 0)

    def prepare_to_leave(self) -> bool:
        """Called once a reload is due.

        Returns whether the position is known at this batch.

        """
        return True

    def place(self) -> _Place:
        """Where training stands in this loader."""
        return {}

    def generator_states(self) -> list[Any]:
        """Of the random generators that the loader holds, on which its later passes depend."""
        return [_plain_state(_generator_state(generator)) for generator in _generators_of(self.loader)]

    def set_generators(self, states: list[Any]) -> None:
        generators = _generators_of(self.loader)
        for generator, state in zip(generators, states) if len(states) == len(generators) else ():
            _set_generator_state(generator, state)

    def to_plain_data(self, place: _Place) -> _Place:
        """``place`` for a checkpoint."""
        return place

    def go_on_from(self, place: _Place) -> Optional[str]:
        """Makes the next pass yield the rest of the one that ``place`` is in.

        Returns the reason where it cannot.

        """
        return self.obstacle

    def batches_left(self) -> _Count:
        """The length of that next pass."""
        raise NotImplementedError

    def end_epoch(self) -> None:
        """Makes the next pass a whole one."""


class _WatchedStart(Iterator):
    """Runs the first ``next()`` of an iterator through a function, and then steps aside."""

    def __init__(self, iterator: Iterator[Any], epoch: _Epoch, first_next: Any) -> None:
        self.iterator, self._epoch, self._first_next = iterator, epoch, first_next

    def __next__(self) -> Any:
        fetch, self._first_next = self._first_next, next
        self._epoch.unwrap(self, self.iterator)
        return fetch(self.iterator)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)  # a dataloader's iterator cannot be pickled either
