# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The protocol by which a dataloader goes on from where another stood."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Callable, Optional

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops._data.record import _Count, _Place
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.utilities._state.data import _generators_of
from lightning.pytorch.utilities._state.rng import _generator_states, _GeneratorStates, _set_generator_states
from lightning.pytorch.utilities._state.samplers import _SamplerStates

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


class _Epoch:
    """Holds what the position in one dataloader has to know of the running epoch."""

    def __init__(self, loop: "_FitLoop") -> None:
        self.loop = loop
        self.samplers = _SamplerStates()
        self.fetcher: Optional[_DataFetcher] = None  # set while an epoch runs
        self.is_deferring = False  # the loaders are being set up, and are not to be started yet
        self.records_order = False  # of users' samplers, which only a run that may reload or resume pays for
        self.keeps_saved_size = False  # the resumed epoch has the checkpoint's batch size, and not its loaders'
        self.inexact: list[str] = []  # the reasons why the resumed run differs from the one that was saved
        self.exact: Any = None  # set by `ExactResume`
        self.ahead = 0  # batches that are held outside the loaders, and count as consumed by them

    def consumed(self) -> int:
        """Returns the number of this epoch's batches that have reached ``training_step``."""
        if isinstance(self.fetcher, _DataLoaderIterDataFetcher):  # a step takes any number of batches
            return self.fetcher.fetched
        return self.loop.epoch_loop.batch_progress.current.processed + self.ahead

    def read_ahead(self) -> list[Any]:
        """Returns the batches that the loop has fetched and not trained on."""
        return [batch for batch, *_ in getattr(self.loop._data_fetcher, "batches", ())]

    def unwrap(self, wrapper: Iterator[Any], iterator: Iterator[Any]) -> None:
        """Makes the fetcher call ``iterator`` directly from now on."""
        running = self._running("iterators")
        running[:] = [iterator if found is wrapper else found for found in running]

    def _running(self, name: str) -> list[Any]:
        return getattr(getattr(self.loop._combined_loader, "_iterator", None), name, [])

    @property
    def fraction(self) -> float:
        """How much of each loader an epoch uses."""
        limit = self.loop.trainer.limit_train_batches
        return limit if isinstance(limit, float) else 1.0


class _Position(Iterable):
    """Wraps one dataloader inside a ``CombinedLoader``, and tracks how much of it training has consumed."""

    def __init__(self, loader: Any, epoch: _Epoch) -> None:
        self.loader = loader
        self.first_batch = 0  # the batches that the epoch had consumed when this pass began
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
        with nullcontext() if self._epoch.exact is None else self._epoch.exact.workers.watching(self.loader):
            return self._begin_pass()

    def _begin_pass(self) -> Iterator[Any]:
        return iter(self.loader)

    @property
    def _batches_in_pass(self) -> int:
        return max(self._epoch.consumed() - self.first_batch, 0)

    def prepare_for_reload(self) -> bool:
        """Returns whether the position is known at this batch, once a reload is due."""
        return True

    def place(self) -> _Place:
        """Returns where training stands in this loader."""
        raise NotImplementedError

    def place_to_save(self, place: Any) -> _Place:
        """Returns ``place`` with all that another process needs to go on from it."""
        return place

    def seek(self, place: _Place) -> Optional[str]:
        """Makes the next pass yield the rest of the one that ``place`` is in.

        Returns the reason where it cannot.

        """
        raise NotImplementedError

    def batches_left(self) -> _Count:
        """Returns the length of the pass that `seek` has prepared."""
        raise NotImplementedError

    def end_epoch(self) -> None:
        """Makes the next pass a whole one."""

    def generators(self) -> dict[str, Any]:
        """Returns the random generators that the loader and its dataset hold."""
        return _generators_of({"loader": self.loader})

    def generator_states(self) -> _GeneratorStates:
        return _generator_states(self.generators())

    def set_generator_states(self, states: _GeneratorStates) -> None:
        _set_generator_states(self.generators(), states)


class _WatchedIterator(Iterator):
    """Fetches each of an iterator's batches by calling ``fetch`` with itself."""

    def __init__(self, iterator: Iterator[Any], fetch: Callable[["_WatchedIterator"], Any]) -> None:
        self.iterator = iterator
        self.fetch = fetch

    def __next__(self) -> Any:
        return self.fetch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)  # a dataloader's iterator cannot be pickled either
