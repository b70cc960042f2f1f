# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Turns the counters of a checkpoint, from whichever hook saved it, into the point from which ``fit`` continues.

There are two such points: the start of an epoch, and the end of a batch. Only counters that every checkpoint holds
are read.

"""

import math
import re
import warnings
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Callable, Optional

from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.callbacks.checkpoint import Checkpoint
from lightning.pytorch.loops._data.checkpoint import _SavedPosition
from lightning.pytorch.loops._data.record import _counters
from lightning.pytorch.loops._resume.compare import _known_causes
from lightning.pytorch.loops._resume.exact import _is_stopped_early
from lightning.pytorch.loops._resume.restore import _as_of_epoch, _is_users, _Restorer, _restorer_for
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _use_callbacks
from lightning.pytorch.utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.fit_loop import _FitLoop

_AFTER_BATCHES = ("on_validation_start", "on_validation_epoch_start", "on_train_epoch_end")
_AFTER_VALIDATION = ("on_validation_epoch_end", "on_validation_end")  # these have had batches of their own
_MISSING_DATA_ERRORS = (AssertionError, AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError)
# how torch words its `RuntimeError` for a reduction, `stack` or `cat` over nothing
_MISSING_DATA_WORDS = re.compile(
    r"empty|numel\(\) == 0|no elements|zero-size|non-zero size|size 0|\(0\)", re.IGNORECASE
)


class _SavedAt(Enum):
    """Says where in the run a checkpoint was saved."""

    AFTER_BATCH = auto()  # in the hook that ends a batch. The run continues with the validation that was due
    INSIDE_BATCH = auto()  # or before an epoch's first. It continues with that batch
    VALIDATION = auto()  # inside a validation run, which is repeated, or after one
    EPOCH_END = auto()  # it continues with the next epoch
    CUT_SHORT = auto()  # `max_steps` or `should_stop` ended the epoch early. A longer run continues with its rest


def _step_is_uncounted(loop: "_FitLoop", stepped: int) -> bool:
    """Returns whether the checkpoint precedes the end of ``on_advance_end``, which counts the step for the loggers."""
    automatic = loop.trainer.lightning_module.automatic_optimization
    return stepped + 1 == (loop.epoch_loop.global_step if automatic else loop.epoch_loop.batch_progress.total.processed)


def _saved_at(loop: "_FitLoop", stays_stopped: bool) -> _SavedAt:
    epochs: Any = loop.epoch_progress.current
    batches: Any = loop.epoch_loop.batch_progress.current
    # in `on_train_epoch_start`, or before it if the program has set the counters back
    if epochs.ready > epochs.started or (epochs.ready == epochs.completed and 0 in (epochs.ready, batches.ready)):
        return _SavedAt.EPOCH_END
    is_in_batch = batches.ready > batches.processed or batches.ready == 0
    is_after_batch = batches.started == batches.processed > batches.completed
    # `started` lags in a run that older releases resumed on an epoch's last batch, so the batch is asked as well
    is_open = epochs.started > epochs.processed or is_after_batch
    is_open = is_open or _step_is_uncounted(loop, loop.epoch_loop._batches_that_stepped)
    if is_open and epochs.processed == epochs.completed:
        if is_in_batch:
            return _SavedAt.INSIDE_BATCH
        return _SavedAt.AFTER_BATCH if is_after_batch else _SavedAt.VALIDATION
    # after an epoch, a batch is in flight if `training_step(dataloader_iter)` found the data at its end
    has_ended = loop.epoch_loop.batch_progress.is_last_batch or is_in_batch or stays_stopped or not epochs.processed
    return _SavedAt.EPOCH_END if has_ended else _SavedAt.CUT_SHORT


class _Resume:
    """Brings a resumed ``fit`` to the point at which the checkpoint was saved.

    It lives from the start of that ``fit`` to the end of its first epoch.

    """

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self._epoch_loop = loop.epoch_loop
        self._restorer: Optional[_Restorer] = None
        self._inexact: list[str] = []  # why the resumed run differs from the one that was saved
        self._batches: Any = loop.epoch_loop.batch_progress
        self._stepped = loop.epoch_loop._batches_that_stepped
        self._batches_before = self._batches.total.processed
        self._counters_at_start = _counters(loop)
        self._was_last_batch = (
            self._batches.is_last_batch and self._batches.current.ready == self._batches.current.processed
        )
        record = loop._saved_position
        if record is not None and record.counters not in (None, _counters(loop)):
            record = None  # the program has edited the counters, and the position belongs to others
        self.position = _SavedPosition(loop, record, loop._combined_loader_states_to_load)
        self._run = self.position.own.run if loop._exact is not None else None
        if self._run is not None:  # `EarlyStopping` has to have ended the saved run, and still to do so
            self._run.should_stop &= _is_stopped_early(loop.trainer)
        self._saved_at = _saved_at(loop, self._run is not None and self._run.should_stop)
        self._epoch = loop.epoch_progress.current.processed
        if self._saved_at is _SavedAt.CUT_SHORT:  # that epoch was counted, and is not over
            self._epoch -= 1
        self.skips_epoch_end = False  # the rest of the checkpoint's epoch is left out
        if "data" in loop._changes.ignored:
            has_begun = self.mid_epoch and self._batches.current.processed > 0
            self.skips_epoch_end = has_begun and not self._was_last_batch
            if has_begun:
                self._epoch += 1
            self._saved_at = _SavedAt.EPOCH_END
            self.position.forget_data()
        self._batch_is_open = self._saved_at in (_SavedAt.AFTER_BATCH, _SavedAt.VALIDATION)
        # the end of a cut epoch has been announced, and programs count on a start after it
        self._was_announced = (
            loop.epoch_progress.current.processed == loop.trainer.current_epoch or loop.max_steps == -1
        )

    @property
    def mid_epoch(self) -> bool:
        return self._saved_at is not _SavedAt.EPOCH_END

    @property
    def _calls_epoch_start(self) -> bool:
        return self._saved_at is _SavedAt.CUT_SHORT and self._was_announced

    @property
    def validation_is_pending(self) -> bool:
        loop = self._epoch_loop
        if not self._batch_is_open or self._loop._data_fetcher is None or not loop._should_check_val_epoch():
            return False
        progress = loop.val_loop.batch_progress
        if self._run is not None and self._run.in_validation:
            return True
        if self._saved_at is _SavedAt.VALIDATION and progress.current.ready > 0:
            return not (progress.is_last_batch and progress.current.ready == progress.current.completed)
        return loop._should_check_val_fx(self._loop._data_fetcher)

    def prepare(self) -> None:
        """Sets the counters to the resume point, and gives the loop the loaders that it had there."""
        loop = self._loop
        batches = self._batches
        if 0 <= loop.max_steps <= self._epoch_loop.global_step and not self._batch_is_open:
            loop.setup_data()
            return
        loop._combined_loader_states_to_load = []
        loop._saved_position = None
        epoch = self._epoch
        every = loop.trainer.reload_dataloaders_every_n_epochs
        reloads_now = bool(every) and epoch > 0 and epoch % every == 0 and not self.mid_epoch
        loop._position.records_order |= self.position.own.samplers is not None
        self._restorer = restorer = _restorer_for(loop, self.position, self._inexact)
        if restorer is not None:
            restorer.restore_rng_state()
        self._build_loaders(epoch)
        if self.mid_epoch and loop._data_fetcher is not None:
            loop._position.set_epoch(epoch)
        self._seek()
        if self._saved_at is _SavedAt.CUT_SHORT and batches.current.ready >= loop.max_batches:
            self._saved_at = _SavedAt.EPOCH_END
            epoch += 1
            loop._position.reset_for_new_epoch()
        self._set_epoch(epoch)
        if self.mid_epoch:
            self._close_batch()
        else:
            batches.reset_on_run()
        self._counters_at_start = _counters(loop)
        # the fit loop's own setter would turn `False` into `True` whenever `max_steps` is set
        _Loop.restarting.fset(loop, self.mid_epoch)
        if loop._data_fetcher is None:
            return
        if reloads_now:
            if not loop._data_source.is_module():  # the same samplers continue
                self.position.load_sampler_states()
            # this epoch replaces the saved loaders. A reload calls `iter()` once more, which moves a seeded sampler on
            loop._spare_iterable_datasets()
            iter(loop._data_fetcher)
            loop._data_fetcher.combined_loader._is_unstarted = False  # `start_epoch` starts it, and not the loop
        else:
            self._load_states()
        if restorer is not None and reloads_now:
            restorer.keep_rng_state()
        elif restorer is not None:
            loop._reloader.is_pending |= self.position.record.reload_is_pending
            restorer.restore_rng_state(with_generators=False)

    def _seek(self) -> None:
        if self._loop._data_fetcher is None:
            return
        if (window := self.position.own.window) is not None:
            self._epoch_loop._window.load(window, with_size=self.position.record.pending_accumulation is not None)
            self._loop._reloader.accumulation = self.position.record.pending_accumulation
        has_begun = self._batches.current.processed > 0 and not self._was_last_batch
        if self.mid_epoch and (has_begun or self.position.has_places):
            self.position.seek(batches_remain=not self._was_last_batch)

    def before_epoch(self) -> None:
        if _counters(self._loop) != self._counters_at_start:  # `on_train_start` has edited the counters
            self._loop._position.reset_for_new_epoch()
        if self._run is not None and self.position.own.window is not None:
            self._epoch_loop._window.restore_size(self.position.own.window)
        if self._restorer is not None and not self.mid_epoch:
            self._inexact += _known_causes(self._loop.trainer, self._restorer.saved, was_cut_short=False)
            self._restorer.resume_between_epochs()
        if self._loop._exact is not None and not self.mid_epoch:
            self._loop.trainer._signal_connector.agree_on_stop()
            if self._loop.trainer.should_stop and self._loop._can_stop_early:
                raise StopIteration

    def repeat_epoch_start(self) -> None:
        """Calls ``on_train_epoch_start`` again, where stock does or ``ExactResume`` needs to."""
        trainer = self._loop.trainer
        reloader = self._loop._reloader
        restorer = self._restorer
        callbacks = [
            callback
            for callback in trainer.callbacks
            if _is_users(callback) and is_overridden("on_train_epoch_start", callback, Callback)
        ]
        has_hooks = callbacks or is_overridden("on_train_epoch_start", trainer.lightning_module)
        # the checkpoints of 2.6.6+tuner.2 do not hold enough to call the hooks again without harm
        if not has_hooks or restorer is None or restorer.saved.training is None:
            if self._calls_epoch_start:
                self._call_epoch_start(trainer.callbacks)
            return
        was_pending = reloader.is_pending
        had_reloaded = reloader.has_reloaded
        reloader.is_pending = False
        steps = self._epoch_loop.automatic_optimization.optim_progress.optimizer.step
        first_step = steps.total.completed - steps.current.completed
        with restorer.protecting_saved_state(callbacks), _override_attributes(steps.total, completed=first_step):
            self._call_epoch_start(trainer.callbacks if self._calls_epoch_start else callbacks)
        has_asked_for_reload = reloader.is_pending
        if has_asked_for_reload:  # which in the first run came before the epoch's first batch
            reloader.rebuild()
        reloader.is_pending = was_pending
        reloader.has_reloaded = had_reloaded
        if has_asked_for_reload or self.position.reasons:  # the hook may also have prepared the dataset or the sampler
            self._loop._position.set_epoch(trainer.current_epoch)
            self._seek()
            self._close_batch()
            self._load_states()

    def _call_epoch_start(self, callbacks: list[Any]) -> None:
        trainer = self._loop.trainer
        with _use_callbacks(trainer, callbacks):
            call._call_callback_hooks(trainer, "on_train_epoch_start")
        call._call_lightning_module_hook(trainer, "on_train_epoch_start")

    def start_epoch(self, fetcher: "_DataFetcher") -> None:
        """Creates the iterator, after ``set_epoch`` and ``on_train_epoch_start`` as in any other epoch."""
        self._loop._changes.check_optimizers()
        self._epoch_loop._batches_that_stepped = self._stepped
        window = self.position.own.window
        if self.mid_epoch and window is not None and not self._epoch_loop._window.realign(window):
            self._inexact.append("the open accumulation window does not divide into batches of the new size")
        if self._restorer is not None and self.mid_epoch:
            self._inexact += _known_causes(
                self._loop.trainer, self._restorer.saved, self._saved_at is _SavedAt.CUT_SHORT
            )
        if not self._batches.is_last_batch:
            self.position.start(fetcher)
        if self.mid_epoch and (bar := self._loop.trainer.progress_bar_callback) is not None:
            bar._resume_train_progress(self._batches.current.ready)

    def _warn_if_inexact(self) -> None:
        trainer = self._loop.trainer
        reasons = dict.fromkeys((*self._inexact, *self.position.reasons))
        # the ranks' datasets and samplers differ, so each speaks for itself where rank 0 has nothing to say
        is_first = not trainer.strategy.broadcast(bool(reasons)) or trainer.is_global_zero
        if reasons and is_first:
            warnings.warn(f"The resumed run is not exact: {'; '.join(reasons)}.", stacklevel=1)

    def tolerate_missing_batches(self, hook: Callable, name: str) -> Callable:
        """Lets a hook fail that expects the epoch's batches, while none of them has run in this process."""
        owner = getattr(hook, "__self__", None)
        has_trained = self._batches.total.started > self._batches_before
        may_lack_batches = name in (*_AFTER_BATCHES, *_AFTER_VALIDATION) and not isinstance(owner, Checkpoint)
        if has_trained or not self.mid_epoch or not may_lack_batches:
            return hook

        def tolerant_hook(*args: Any, **kwargs: Any) -> None:
            try:
                hook(*args, **kwargs)
            except Exception as error:
                if not _may_be_missing_data(error, name):
                    raise
                warnings.warn(
                    f"`{type(owner).__name__}.{name}` raised {error!r}, and training goes on. The batches of epoch"
                    f" {self._loop.trainer.current_epoch} ran before the checkpoint was saved, so what the hook"
                    " collects from them is missing. Keep that in the checkpoint, or let the hook return without it.",
                    stacklevel=1,
                )

        return tolerant_hook

    def finish_batch(self, fetcher: "_DataFetcher") -> None:
        """Does what was still to follow the checkpoint's batch.

        An interrupted validation run is repeated whole.

        """
        loop = self._epoch_loop
        validate = self.validation_is_pending
        is_uncounted = self._saved_at is _SavedAt.AFTER_BATCH or _step_is_uncounted(self._loop, self._stepped)
        unfinished = validate or (self._batch_is_open and is_uncounted)
        if validate and self._saved_at is _SavedAt.VALIDATION:
            progress = loop.val_loop.batch_progress
            progress.total.increment_by(-progress.current.completed)
        self._batch_is_open = False
        loop.restarting = False
        loop.on_iteration_done()
        if self._restorer is not None and self.mid_epoch:
            self._restorer.resume_in_mid_epoch()
        self._restorer = None
        if self._loop._exact is not None:
            self._loop._exact.checkpoint = {}  # it holds a copy of the weights
        self._warn_if_inexact()
        if unfinished:
            loop._validate_next = validate
            loop.on_advance_end(fetcher)

    def _set_epoch(self, epoch: int) -> None:
        progress: Any = self._loop.epoch_progress
        begun = epoch + 1 if self.mid_epoch else epoch
        for tracker in (progress.current, progress.total):
            tracker.ready = begun
            tracker.started = begun
            tracker.processed = epoch
            tracker.completed = epoch

    def _close_batch(self) -> None:
        """Counts a batch that was processed as completed, and takes back one that was not."""
        batches = self._batches
        for name in ("ready", "started", "completed"):
            change = batches.current.processed - getattr(batches.current, name)
            for tracker in (batches.current, batches.total):
                setattr(tracker, name, getattr(tracker, name) + change)
        batches.is_last_batch = self._was_last_batch or batches.current.ready >= self._loop.max_batches

    def _build_loaders(self, epoch: int) -> None:
        """Calls the dataloader hooks as of the epochs in which the uninterrupted run last did."""
        loop = self._loop
        trainer = loop.trainer
        val_loop = self._epoch_loop.val_loop
        every = trainer.reload_dataloaders_every_n_epochs
        if not every:
            loop.setup_data()
            return
        with _as_of_epoch(loop, epoch // every * every):
            loop.setup_data()
        val_epoch = _last_val_reload(epoch, every, trainer.check_val_every_n_epoch or 1)
        if val_epoch is not None and trainer.enable_validation:
            val_loop._combined_loader = None
            if val_epoch < epoch:
                trainer.validating = True
                with _as_of_epoch(loop, val_epoch):
                    val_loop.setup_data()
                trainer.training = True

    def _load_states(self) -> None:
        loop = self._loop
        batches = self._batches
        if self.mid_epoch and not batches.is_last_batch and (batches.current.ready > 0 or self.position.has_places):
            self.position.load_in_mid_epoch()
            return
        try:
            self.position.load_between_epochs(batches.is_last_batch if self.mid_epoch else batches.total.ready > 0)
        except Exception as error:
            self._inexact.append(
                f"the dataloader state in the checkpoint could not be loaded ({error!r}), so the next epoch starts from"
                " a new dataloader (to keep the order of samples, define the dataloaders as they were)"
            )
            loop._combined_loader = None
            self._build_loaders(loop.trainer.current_epoch)


def _may_be_missing_data(error: BaseException, hook: str) -> bool:
    """Returns whether a hook may have raised ``error`` because the epoch's batches have left it nothing."""
    cause = error.__cause__ or error.__context__
    if isinstance(cause, (OSError, MemoryError)) or isinstance(error, OSError):
        return False
    if hook in _AFTER_VALIDATION:  # only a `stack` or `cat` of nothing shows that it has missed the training batches
        return "non-empty" in str(error)
    is_torchs = type(error) is RuntimeError and _MISSING_DATA_WORDS.search(str(error)) is not None
    return is_torchs or isinstance(error, _MISSING_DATA_ERRORS)


def _last_val_reload(epoch: int, reload_every: int, validate_every: int) -> Optional[int]:
    """Returns the latest epoch up to ``epoch`` that validates and finds its validation loaders out of date."""
    first = validate_every - 1
    period = math.ceil(reload_every / validate_every) * validate_every
    return None if epoch < first else epoch - (epoch - first) % period
