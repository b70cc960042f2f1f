# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Replaces the training dataloaders between two accumulation windows, for ``Trainer.reload_dataloaders``."""

import math
from itertools import zip_longest
from typing import TYPE_CHECKING, Optional, Union

from torch.optim.lr_scheduler import OneCycleLR

from lightning.fabric.utilities.data import _length_may_change
from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.length import _end_early, _fewest_batches
from lightning.pytorch.loops._data.record import _CountedPlace, _StatefulPlace, _UnknownPlace
from lightning.pytorch.loops._data.streams import _StatefulPosition
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities._batch_size import _BatchSizeSetting, _given_loaders
from lightning.pytorch.utilities._compat.loaders import _cached_iterator, _reset_loader, _stop_workers
from lightning.pytorch.utilities._compat.torch import _nested_schedulers
from lightning.pytorch.utilities._shared_order import _draw_orders
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_CLOCKS = ("_train_start_time", "_last_val_time")


class _Reloader:
    """Queues a request, and applies it before an epoch or before a batch that opens an accumulation window."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self._position = loop._position
        self.plan = _StepPlan(loop)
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
        position = self._position
        trainer = self._loop.trainer
        if trainer.state.fn != TrainerFn.FITTING or trainer.state.status != TrainerStatus.RUNNING:
            raise MisconfigurationException(
                "`trainer.reload_dataloaders()` can only be called from a hook during `trainer.fit()`. Outside it there"
                " is nothing to reload: every run calls the dataloader hooks anew."
            )
        loop.epoch_loop.val_loop._reload_requested |= val
        if train and not self._is_building:
            position.reload_is_pending = True
            position.records_order = True
            self.size_may_change = True
            position.pending_accumulation = accumulation or position.pending_accumulation
            if position.fetcher is None and not self._resumes_mid_epoch:
                self._set_accumulation()
            position.was_reloaded |= position.fetcher is not None or self._resumes_mid_epoch
            # a stream without a length is read ahead, so only this tells its state at the next request
            position.states.takes_every_state |= loop.max_batches == float("inf")

    def _set_accumulation(self) -> None:
        loop = self._loop.epoch_loop
        position = self._position
        if position.pending_accumulation not in (None, loop._window.size):
            start = loop.batch_progress.current.ready if position.fetcher is not None else 0
            loop._window.resize(position.pending_accumulation, start)
        position.pending_accumulation = None

    def resize_given_loaders(self, train: bool, val: bool) -> None:
        """Gives the model's ``batch_size`` to loaders that were passed to ``fit``, since no hook does."""
        trainer = self._loop.trainer
        model = trainer.lightning_module
        loaders = _given_loaders(trainer, train, val)
        if (
            loaders
            and lightning_hasattr(model, "batch_size")
            and isinstance(size := lightning_getattr(model, "batch_size"), int)
        ):
            _BatchSizeSetting(trainer, "batch_size", train, val).set(size)
        elif loaders and train:
            rank_zero_warn(
                "`reload_dataloaders()` has no hook to call, because the dataloaders were passed to `trainer.fit()`. To"
                " change their batch size, set `batch_size` on the model first, or use `BatchSizeScheduler`."
            )

    def intercepts_setup(self) -> bool:
        """Turns ``_combined_loader = None`` followed by ``setup_data()`` in mid-epoch into a request."""
        if self._is_building:
            return False
        if (fetcher := self._position.fetcher) is not None:
            self._loop._combined_loader = fetcher.combined_loader
            self.request(train=True, val=False)
            return True
        self._position.reload_is_pending = False
        self._before_first_iter = _Snapshot()
        self._before_first_iter.keep_rng_state()
        return False

    def note_generators(self) -> None:
        """Saves the loaders' generators before their first ``iter()``, which an early reload has to undo."""
        if self._before_first_iter is not None and not self._is_building:
            loaders = [part.loader for part in self._position.parts]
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
        if not self._position.reload_is_pending or self._resumes_mid_epoch or loop._combined_loader is None:
            return
        # the first epoch's iterator exists already. The new one draws the random numbers that the old one drew
        self.rebuild(as_at_setup=loop.trainer.current_epoch == 0 and loop._resume is None)
        self._update_plan_and_progress_bar(consumed=0)

    def before_batch(self, old: _DataFetcher) -> _DataFetcher:
        """Replaces the loaders in mid-epoch if their position is known, and returns the next batch's fetcher."""
        loop = self._loop
        position = self._position
        trainer = self._loop.trainer
        if not loop.epoch_loop._accumulated_batches_reached():
            return old
        consumed = position.consumed()
        loop._combined_loader = old.combined_loader
        is_known = [part.prepare_for_reload() for part in position.parts]
        if any(isinstance(part, _StatefulPosition) for part in position.parts):
            is_known.append(position.states.is_known_at(consumed))
        if not trainer.strategy.reduce_boolean_decision(all(is_known)):  # the hook that builds loaders has a barrier
            return old

        # read before the dataloader hook runs, which may return and change the same objects
        places = position.places()
        if any(isinstance(place, _StatefulPlace) for place in places):
            for part, state in zip(position.stateful, position.states.states_at(consumed)):
                if isinstance(place := places[position.parts.index(part)], _StatefulPlace):
                    place.state = state
        # a stream without a state starts again, since the hook may build another one
        places = [_UnknownPlace() if isinstance(place, _CountedPlace) else place for place in places]
        for part in position.indexed:
            part.finish_drawing()
        expected = loop.max_batches
        interval = trainer.val_check_batch
        self.rebuild()
        _draw_orders(trainer, loop._combined_loader, is_preview=True)  # for a loader that has to start again
        left, reasons = position.seek(places)
        if reasons:
            rank_zero_warn(
                f"The reloaded training dataloader starts from its first batch, at `batch_idx={consumed}`, so this"
                f" epoch may repeat samples. The position could not be carried over ({'; '.join(reasons)}). To avoid"
                " that, reload from `on_train_epoch_start`."
            )
        position.set_length(_fewest_batches(trainer, consumed + left))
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
        self._position.begin(fetcher)

    def build_without_workers(self) -> None:
        """Builds the loaders for a run that is about to end, without starting their workers."""
        self.size_may_change = True
        self._set_up()

    @property
    def _resumes_mid_epoch(self) -> bool:
        return self._loop._resume is not None and self._loop._resume.mid_epoch

    def _set_up(self) -> None:
        loop = self._loop
        old = self._loop._combined_loader
        loop._combined_loader = None
        self._is_building = True
        self._position.is_deferring = True
        try:
            loop.setup_data()
        finally:
            self._is_building = False
            self._position.is_deferring = False
            if loop._combined_loader is None:
                loop._combined_loader = old  # an `on_exception` checkpoint still finds the run as it was

    def rebuild(self, as_at_setup: bool = False) -> None:
        """Runs ``setup_data`` anew and ends the old workers.

        Draws no random numbers, and restarts no clock.

        """
        loop = self._loop
        trainer = self._loop.trainer
        old = self._loop._combined_loader
        assert old is not None
        parts = old.flattened
        iterators = list(getattr(old._iterator, "iterators", []))
        kept = _Snapshot()
        old_positions = self._position.parts
        kept.keep_rng_state()
        for owner, names in ((loop, ("_last_train_dl_reload_epoch",)), (trainer, _CLOCKS)):
            for name in names:
                if hasattr(owner, name):
                    kept.keep_attribute(owner, name)
        try:
            if as_at_setup and self._before_first_iter is not None:
                self._before_first_iter.restore()
            self._set_up()
            _stop_workers(*(getattr(found, "iterator", found) for found in iterators), *map(_cached_iterator, parts))
            for part in parts:
                _reset_loader(part)
            self._position.set_epoch(trainer.current_epoch)
            for position, before in zip_longest(self._position.parts, old_positions[: len(self._position.parts)]):
                if isinstance(position, _IndexedPosition) and not as_at_setup:
                    position.take_over_generator(before)
            if as_at_setup and loop._data_fetcher is not None:
                _draw_orders(trainer, loop._combined_loader, early=True)
                iter(loop._data_fetcher)
        finally:
            kept.restore()
        self._position.reload_is_pending = False
        self._set_accumulation()

    def _update_plan_and_progress_bar(self, consumed: int) -> None:
        loop = self._loop
        self.plan.check(loop.max_batches - consumed, self._position.full_length or loop.max_batches)
        if (bar := loop.trainer.progress_bar_callback) is not None:
            bar._set_train_total(bar._train_total_after(consumed))


class _StepPlan:
    """Keeps a learning rate schedule that was planned from the number of steps in line with a new batch size."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self.steps: Optional[Union[int, float]] = None
        self._can_plan_again = False

    def note(self, steps: Union[int, float]) -> None:
        """Remembers ``estimated_stepping_batches`` if it is being read to set up the run."""
        if (hook := self._loop.trainer.lightning_module._current_fx_name) in ("setup", "configure_optimizers"):
            self.steps = steps
            self._can_plan_again = hook == "configure_optimizers"

    def _is_passed(self, is_at_end: bool) -> bool:
        """Returns whether epochs that were longer than the first take the run past a schedule that ``is_at_end``."""
        loop = self._loop
        trainer = loop.trainer
        if not is_at_end or not any(_length_may_change(part.loader) for part in loop._position.parts):
            return False
        is_last_batch = loop.epoch_loop._num_ready_batches_reached() and trainer.current_epoch + 1 == trainer.max_epochs
        if is_last_batch or 0 <= trainer.max_steps <= loop.epoch_loop._batches_that_stepped + 1:
            return False
        loop.epoch_loop._warning_cache.warn(
            "The epochs differ in length, and the run has passed the steps that its learning rate schedule was planned"
            " for. It keeps its last learning rate. For a run of a known length, pass `Trainer(max_steps=...,"
            " max_epochs=-1)`."
        )
        return True

    @property
    def is_spent(self) -> bool:
        """Whether the Trainer stops stepping schedulers that were planned from ``estimated_stepping_batches``."""
        trainer = self._loop.trainer
        # with reloads, epochs may differ on stock too, and the program has planned for that
        if self.steps is None or trainer.reload_dataloaders_every_n_epochs:
            return False
        is_at_end = self._loop.epoch_loop._batches_that_stepped + 1 >= self.steps
        return self._is_passed(is_at_end and trainer.lightning_module.automatic_optimization)

    def hold_one_cycle(self) -> None:
        """Has a ``OneCycleLR`` at its end repeat its last step, whoever steps it.

        It would raise otherwise.

        """
        trainer = self._loop.trainer
        is_manual = not trainer.lightning_module.automatic_optimization
        for config in trainer.lr_scheduler_configs:
            for own in _nested_schedulers(config.scheduler) if is_manual or config.interval == "step" else ():
                if isinstance(own, OneCycleLR) and self._is_passed(own.last_epoch + 1 >= own.total_steps):
                    own.last_epoch = own.total_steps - 2

    def _plan_again(self) -> None:
        """Calls ``configure_optimizers`` once more, unless a callback has added to the optimizers since."""
        trainer = self._loop.trainer
        strategy = self._loop.trainer.strategy
        before = _Snapshot()
        groups = [len(optimizer.param_groups) for optimizer in trainer.optimizers]
        old = strategy.optimizers, strategy.lr_scheduler_configs, self.steps
        before.keep_rng_state()
        strategy.setup_optimizers(trainer)
        before.restore()
        if groups == [len(optimizer.param_groups) for optimizer in trainer.optimizers]:
            strategy.setup_precision_plugin()
            _optimizers_to_device(strategy.optimizers, strategy.root_device)
        else:
            strategy.optimizers, strategy.lr_scheduler_configs, self.steps = old

    def check(self, batches_left: Union[int, float], batches_per_epoch: Union[int, float]) -> None:
        trainer = self._loop.trainer
        if self.steps is None or not trainer.lr_scheduler_configs or math.inf in (batches_left, batches_per_epoch):
            return
        window = trainer.accumulate_grad_batches
        later_epochs = (trainer.max_epochs or 1) - trainer.current_epoch - 1
        steps = math.ceil(batches_left / window) + later_epochs * math.ceil(batches_per_epoch / window)
        steps += self._loop.epoch_loop._batches_that_stepped
        if trainer.max_steps != -1:
            steps = min(steps, trainer.max_steps)
        is_at_start = self._loop.epoch_loop.batch_progress.total.ready == 0 and self._loop._resume is None
        if (
            steps != self.steps
            and is_at_start
            and self._can_plan_again
            and not trainer.strategy.handles_gradient_accumulation
        ):
            self._plan_again()
        if steps != self.steps:
            rank_zero_warn(
                f"A learning rate scheduler was planned for `trainer.estimated_stepping_batches` = {self.steps} steps,"
                f" but with the new batch size the run takes {steps}. Set the batch size before `fit`, for example with"
                " `Tuner.scale_batch_size`, or fix the length of the run with `Trainer(max_steps=..., max_epochs=-1)`."
            )
            self.steps = None
