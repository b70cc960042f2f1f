# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Replaces the training dataloaders between two accumulation windows, for ``Trainer.reload_dataloaders``."""

from itertools import zip_longest
from typing import TYPE_CHECKING, Optional

from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.iterable import _StatefulPosition
from lightning.pytorch.loops._data.record import _CountedPlace, _StatefulPlace, _UnknownPlace
from lightning.pytorch.loops._ranks.uneven import _fewest_batches
from lightning.pytorch.loops._schedules.early_end import _end_early
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities._batches.size import _BatchSizeSetting, _given_loaders
from lightning.pytorch.utilities._compat.loaders import _cached_iterator, _reset_loader, _stop_workers
from lightning.pytorch.utilities._ranks.samplers import _draw_orders
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


class _Reloader:
    """Queues a request, and applies it before an epoch or before a batch that opens an accumulation window."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self._epoch = loop._position
        self.is_pending = False
        self.has_reloaded = False  # in this epoch, or is about to
        self.accumulation: Optional[int] = None  # a new `accumulate_grad_batches` that comes with the reload
        self.size_may_change = False
        self._is_building = False  # `setup_data` is running for a reload
        self._before_first_iter: Optional[_Snapshot] = None

    def __getstate__(self) -> dict:
        return {**vars(self), "_before_first_iter": None}

    def request(self, train: bool, val: bool, accumulation: Optional[int] = None) -> None:
        """Queues a reload.

        ``accumulation`` is a new ``accumulate_grad_batches``, which takes effect with the new loaders.

        """
        loop = self._loop
        epoch = self._epoch
        state = loop.trainer.state
        if state.fn != TrainerFn.FITTING or state.status != TrainerStatus.RUNNING:
            raise MisconfigurationException(
                "`trainer.reload_dataloaders()` can only be called from a hook during `trainer.fit()`. Outside it there"
                " is nothing to reload: every run calls the dataloader hooks anew."
            )
        loop.epoch_loop.val_loop._reload_requested |= val
        if train and not self._is_building:
            self.is_pending = True
            epoch.records_order = True
            self.size_may_change = True
            self.accumulation = accumulation or self.accumulation
            if epoch.fetcher is None and not self._resumes_mid_epoch:
                self._set_accumulation()
            self.has_reloaded |= epoch.fetcher is not None or self._resumes_mid_epoch
            # an iterable dataset without a length is read ahead, so only this tells its state at the next request
            epoch.states.takes_every_state |= loop.max_batches == float("inf")

    def _set_accumulation(self) -> None:
        loop = self._loop.epoch_loop
        if self.accumulation not in (None, loop._window.size):
            start = loop.batch_progress.current.ready if self._epoch.fetcher is not None else 0
            loop._window.resize(self.accumulation, start)
        self.accumulation = None

    def resize_given_loaders(self, train: bool, val: bool) -> None:
        """Gives the model's ``batch_size`` to loaders that were passed to ``fit``, since no hook does."""
        trainer = self._loop.trainer
        model = trainer.lightning_module
        if not _given_loaders(trainer, train, val):
            return
        if lightning_hasattr(model, "batch_size") and isinstance(size := lightning_getattr(model, "batch_size"), int):
            _BatchSizeSetting(trainer, "batch_size", train, val).set(size)
        elif train:
            rank_zero_warn(
                "`reload_dataloaders()` has no hook to call, because the dataloaders were passed to `trainer.fit()`. To"
                " change their batch size, set `batch_size` on the model first, or use `BatchSizeScheduler`."
            )

    def intercepts_setup(self) -> bool:
        """Turns ``_combined_loader = None`` followed by ``setup_data()`` in mid-epoch into a request."""
        if self._is_building:
            return False
        if (fetcher := self._epoch.fetcher) is not None:
            self._loop._combined_loader = fetcher.combined_loader
            self.request(train=True, val=False)
            return True
        self.is_pending = False
        self._before_first_iter = _Snapshot()
        self._before_first_iter.keep_rng_state()
        return False

    def note_generators(self) -> None:
        """Saves the loaders' generators before their first ``iter()``, which an early reload has to undo."""
        if self._before_first_iter is not None and not self._is_building:
            loaders = [position.loader for position in self._epoch.positions]
            owners = (owner for loader in loaders for owner in (loader, getattr(loader, "__dict__", {}).get("sampler")))
            self._before_first_iter.keep([getattr(owner, "__dict__", {}).get("generator") for owner in owners])

    def clamp_interval(self) -> None:
        """Shortens ``val_check_interval`` if a new batch size leaves the epoch fewer batches than that."""
        trainer = self._loop.trainer
        batches = self._loop.max_batches
        is_per_epoch = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches > 0
        if self.size_may_change and is_per_epoch and trainer.val_check_interval > batches:
            trainer.val_check_batch = batches
            rank_zero_warn(
                f"An epoch now has {batches} batches, fewer than `val_check_interval={trainer.val_check_interval}`, so"
                " validation runs at its end. To count across epochs, pass `val_check_interval={'steps': N}`."
            )

    def before_epoch(self) -> None:
        """Replaces loaders from which this epoch has taken no batch yet."""
        loop = self._loop
        if not self.is_pending or self._resumes_mid_epoch or loop._combined_loader is None:
            return
        # the first epoch's iterator exists already. The new one draws the random numbers that the old one drew
        self.rebuild(as_at_setup=loop.trainer.current_epoch == 0 and loop._resume is None)
        self._update_plan_and_progress_bar(consumed=0)

    def before_batch(self, old: _DataFetcher) -> _DataFetcher:
        """Replaces the loaders in mid-epoch if their position is known, and returns the next batch's fetcher."""
        loop = self._loop
        epoch = self._epoch
        trainer = loop.trainer
        if not loop.epoch_loop._accumulated_batches_reached():
            return old
        consumed = epoch.consumed()
        loop._combined_loader = old.combined_loader
        is_known = [position.prepare_for_reload() for position in epoch.indexed]
        if any(isinstance(position, _StatefulPosition) for position in epoch.positions):
            is_known.append(epoch.states.is_known_at(consumed))
        if not trainer.strategy.reduce_boolean_decision(all(is_known)):  # the hook that builds loaders has a barrier
            return old

        # read before the dataloader hook runs, which may return and change the same objects
        places = epoch.places()
        if any(isinstance(place, _StatefulPlace) for place in places):
            for position, state in zip(epoch.stateful, epoch.states.states_at(consumed)):
                if isinstance(place := places[epoch.positions.index(position)], _StatefulPlace):
                    place.state = state
        # an iterable dataset without a state starts again, since the hook may build another one
        places = [_UnknownPlace() if isinstance(place, _CountedPlace) else place for place in places]
        for position in epoch.indexed:
            position.finish_drawing()
        expected = loop.max_batches
        interval = trainer.val_check_batch
        self.rebuild()
        _draw_orders(trainer, loop._combined_loader, is_preview=True)  # for a loader that has to start again
        left, reasons = epoch.seek(places)
        if reasons:
            rank_zero_warn(
                f"The reloaded training dataloader starts from its first batch, at `batch_idx={consumed}`, so this"
                f" epoch may repeat samples. The position could not be carried over ({'; '.join(reasons)}). To avoid"
                " that, reload from `on_train_epoch_start`."
            )
        epoch.set_length(_fewest_batches(trainer, consumed + left))
        fetcher = loop._data_fetcher
        assert fetcher is not None
        self._start(fetcher, old, consumed)
        self._update_plan_and_progress_bar(consumed)
        if fetcher.done:  # `drop_last` has left no batch. The checks that the epoch owes are those of its old length
            loop.max_batches = expected
            trainer.val_check_batch = interval
            _end_early(loop.epoch_loop, fetcher, expected)
            loop.max_batches = consumed
            raise StopIteration
        return fetcher

    def _start(self, fetcher: _DataFetcher, old: _DataFetcher, consumed: int) -> None:
        iter(fetcher)
        fetcher.fetched += consumed
        fetcher._start_profiler = old._start_profiler
        fetcher._stop_profiler = old._stop_profiler
        self._epoch.begin(fetcher)

    def build_without_workers(self) -> None:
        """Builds the loaders for a run that is about to end, without starting their workers."""
        self.size_may_change = True
        self._set_up()

    @property
    def _resumes_mid_epoch(self) -> bool:
        return self._loop._resume is not None and self._loop._resume.mid_epoch

    def _set_up(self) -> None:
        loop = self._loop
        old = loop._combined_loader
        loop._combined_loader = None
        self._is_building = True
        self._epoch.is_deferring = True
        try:
            loop.setup_data()
        finally:
            self._is_building = False
            self._epoch.is_deferring = False
            if loop._combined_loader is None:
                loop._combined_loader = old  # an `on_exception` checkpoint still finds the run as it was

    def rebuild(self, as_at_setup: bool = False) -> None:
        """Runs ``setup_data`` anew and ends the old workers.

        Draws no random numbers, and restarts no clock.

        """
        loop = self._loop
        trainer = loop.trainer
        old = loop._combined_loader
        assert old is not None
        loaders = old.flattened
        iterators = list(getattr(old._iterator, "iterators", []))
        kept = _Snapshot()
        old_positions = self._epoch.positions
        kept.keep_rng_state()
        kept.keep_attribute(loop, "_last_train_dl_reload_epoch")
        try:
            if as_at_setup and self._before_first_iter is not None:
                self._before_first_iter.restore()
            self._set_up()
            _stop_workers(*(getattr(found, "iterator", found) for found in iterators), *map(_cached_iterator, loaders))
            for loader in loaders:
                _reset_loader(loader)
            self._epoch.set_epoch(trainer.current_epoch)
            for position, before in zip_longest(self._epoch.positions, old_positions[: len(self._epoch.positions)]):
                if isinstance(position, _IndexedPosition) and not as_at_setup:
                    position.take_over_generator(before)
            if as_at_setup and loop._data_fetcher is not None:
                _draw_orders(trainer, loop._combined_loader, early=True)
                iter(loop._data_fetcher)
        finally:
            kept.restore()
        self.is_pending = False
        self._set_accumulation()

    def _update_plan_and_progress_bar(self, consumed: int) -> None:
        loop = self._loop
        loop._step_plan.check(loop.max_batches - consumed, self._epoch.full_length or loop.max_batches)
        if (bar := loop.trainer.progress_bar_callback) is not None:
            bar._set_train_total(bar._train_total_after(consumed))
