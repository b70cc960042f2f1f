# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""What ``ExactResume`` adds to a checkpoint on each rank, and when a resumed run gets it back."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Optional

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning.pytorch as pl
from lightning.pytorch.callbacks.early_stopping import EarlyStopping
from lightning.pytorch.callbacks.model_checkpoint import ModelCheckpoint
from lightning.pytorch.loops._data.checkpoint import _current_positions, _LoaderPositions, _SavedPosition
from lightning.pytorch.loops._data.epoch import _saves_on_exception
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.record import _fit_loop_state, _IndexedPlace, _read_record, _Run
from lightning.pytorch.loops.logged_state import _load_logged_state, _logged_state
from lightning.pytorch.loops.resume import _as_of_epoch
from lightning.pytorch.utilities._compat.ddp import _mark_gradients_as_used
from lightning.pytorch.utilities._compat.torch import _accepts_step_hooks
from lightning.pytorch.utilities._csv_rows import _csv_writers, _cut_rows
from lightning.pytorch.utilities._sample_seeds import _SeededSource
from lightning.pytorch.utilities._state import module_state
from lightning.pytorch.utilities._state.data import _generators_of, _keep_data
from lightning.pytorch.utilities._state.model import _keep_forward_state, _keep_training_modes, _keep_weights
from lightning.pytorch.utilities._state.rng import _generator_states, _RNGState, _set_generator_states
from lightning.pytorch.utilities._state.serialize import _is_plain_data
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _Snapshot
from lightning.pytorch.utilities._state.tensor_store import _OffloadingStore
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_END_HOOKS = ("on_train_batch_end", "on_validation_end")  # in which `ModelCheckpoint` saves before the model's turn
_START_HOOKS = ("on_sanity_check_start", "on_sanity_check_end", "on_train_start", "on_train_epoch_start")


@dataclass
class _BatchStart:
    """Holds the state of the run from the start of a batch or a validation run.

    One that an exception cuts short is run again, so this is what gets saved.

    """

    moment: _LoaderPositions
    run: _Run
    gradient_versions: list[tuple[int, int]]
    has_reached_optimizer: bool = False


def _saver_state(saver: ModelCheckpoint, global_step: int) -> tuple[int, bool]:
    """Returns the last step that ``saver`` has saved, and whether it has deferred a save, as of after this save."""
    step = max(saver._last_global_step_saved, saver._step_being_saved)
    return step, saver._defer_save_until_validation and step != global_step


def _count_csv_rows(trainer: "pl.Trainer") -> list[int]:
    """Writes the rows that each ``CSVLogger`` still holds, and returns how many its file then has."""
    writers = _csv_writers(trainer)
    for writer in writers:
        writer.save()
    return [writer._saved_rows for writer in writers]


class _ExactRun:
    """Saves and restores, for one ``fit``, the state that ``ExactResume`` adds to checkpoints."""

    def __init__(self, loop: "_FitLoop", seeds_samples: bool) -> None:
        self._loop = loop
        self._trainer = loop.trainer
        self._saves_batch_starts = _saves_on_exception(loop.trainer)
        self._initial: Optional[module_state._InitialModel] = None
        self._start: Optional[_BatchStart] = None
        self._saved: Optional[_Run] = None  # until the resumed run has got it back
        self._last: Optional[_Run] = None  # as `fit` left it
        self._was_pending = False
        self._generators: list[Any] = []
        self._generators_epoch: Optional[int] = None
        self._step_hooks: list[Any] = []
        self.checkpoint: dict[str, Any] = {}  # the loaded one, for `protecting_saved_state`
        self.sample_seed = int(os.environ.get("PL_GLOBAL_SEED") or torch.initial_seed()) if seeds_samples else None
        self.model_hooks = {name for name in _END_HOOKS if is_overridden(name, loop.trainer.lightning_module)}

    def on_fit_start(self) -> None:
        self._initial = module_state._InitialModel(self._trainer.lightning_module)
        if not self._trainer.lightning_module.automatic_optimization:
            for optimizer in filter(_accepts_step_hooks, self._trainer.optimizers):
                self._step_hooks.append(optimizer.register_step_pre_hook(self.note_optimizer_step))
                self._step_hooks.append(optimizer.register_step_post_hook(module_state._mark_gradients_as_applied))

    def teardown(self) -> None:
        if self._loop._data_fetcher is not None:
            self._last = self.state()
        self.checkpoint = {}
        while self._step_hooks:
            self._step_hooks.pop().remove()

    def seed_samples(self, part: _IndexedPosition, source: Any, place: _IndexedPlace, is_batched: bool) -> Any:
        """Returns ``source`` with a seed for each sample, or ``None`` without ``seed_samples``."""
        if self.sample_seed is None:
            return None
        loader = self._loop._position.parts.index(part)
        key = (self.sample_seed, self._trainer.current_epoch, self._trainer.global_rank, loader, place.cycle)
        return _SeededSource(source, part.loader, key, place.consumed, is_batched)

    def note_start(self) -> None:
        """Saves the state from which an interrupted batch or validation run would be repeated."""
        if not self._saves_batch_starts:
            return
        model = self._trainer.lightning_module
        held = self._loop._position.read_ahead()
        if self._generators_epoch != self._trainer.current_epoch:  # looking through a large model takes milliseconds
            self._find_generators()
        run = self._current_state(modes={})
        run.buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        run.in_validation = self._trainer.validating
        moment = _current_positions(self._loop, held if _is_plain_data(held) else [])
        self._start = _BatchStart(moment, run, module_state._gradient_versions(model))

    def note_optimizer_step(self, *_: Any) -> None:
        """Notes that the weights and the optimizer may change from here on."""
        if self._start is not None:
            self._start.has_reached_optimizer = True

    def note_end(self) -> None:
        self._start = None

    def positions_at_start(self) -> Optional[_LoaderPositions]:
        return None if self._start is None else self._start.moment

    def _find_generators(self) -> list[Any]:
        """Returns those of the model and the datamodule."""
        held = (
            *vars(self._trainer.lightning_module).values(),
            *getattr(self._trainer.datamodule, "__dict__", {}).values(),
        )
        self._generators = _generators_of(
            *(item for item in held if not isinstance(item, (DataLoader, CombinedLoader)))
        )
        self._generators_epoch = self._trainer.current_epoch
        return self._generators

    def _checkpoint_callbacks(self) -> list[Any]:
        return [callback for callback in self._trainer.callbacks if isinstance(callback, ModelCheckpoint)]

    def _current_state(self, modes: dict[str, bool]) -> _Run:
        """Returns the part of the state that a batch changes."""
        trainer = self._trainer
        initial = self._initial or module_state._InitialModel(trainer.lightning_module)
        return _Run(
            random=_RNGState(trainer.strategy.root_device).state_dict(),
            generators=_generator_states(self._generators),
            logged=_logged_state(trainer),
            seed=os.environ.get("PL_GLOBAL_SEED"),
            gradients={},
            should_stop=False,
            hook=None,
            savers=[],
            training=initial.changed_training(modes),
            requires_grad=initial.changed_requires_grad(),
            dataset_lengths=self._loop._position.dataset_lengths,
            sample_seed=self.sample_seed,
            part_sizes={} if trainer._micro_batches is None else trainer._micro_batches.policy_states(),
        )

    def state(self) -> _Run:
        trainer = self._trainer
        loop = self._loop.epoch_loop
        model = trainer.lightning_module
        if self._loop._data_fetcher is None and self._last is not None:
            return self._last
        self._find_generators()
        modes = loop.val_loop._module_mode.mode if trainer.validating or trainer.sanity_checking else {}
        run = self._start.run if self._start else self._current_state(modes)
        initial = self._initial or module_state._InitialModel(model)
        stoppers = (callback for callback in trainer.callbacks if isinstance(callback, EarlyStopping))
        return replace(
            run,
            gradients=module_state._pending_gradients(model) if loop._window.is_open else {},
            buffers=initial.buffers_to_save(run.buffers if self._start else None),
            should_stop=trainer.should_stop and any(stopper.stopping_reason.value for stopper in stoppers),
            hook=None if trainer.interrupted else model._current_fx_name,
            savers=[_saver_state(saver, trainer.global_step) for saver in self._checkpoint_callbacks()],
            step_before_batch=None if self._start else loop._step_before_batch,
            csv_rows=_count_csv_rows(trainer),
            inexact=[reason] if (reason := self._why_inexact()) else [],
        )

    def _why_inexact(self) -> Optional[str]:
        """Returns the reason, if a checkpoint from this moment cannot resume exactly."""
        trainer = self._trainer
        loop = self._loop.epoch_loop
        model = trainer.lightning_module
        progress = loop.batch_progress.current
        is_in_batch = progress.ready > progress.processed and self._loop._position.fetcher is not None
        if self._start is None:
            if trainer.interrupted and not isinstance(sys.exc_info()[1], SIGTERMException):
                return (
                    "an exception cut short a scheduler or a hook between two batches (an earlier checkpoint is exact)"
                )
            if is_in_batch or (trainer.validating and model._current_fx_name != "on_validation_end"):
                return "it was saved inside a batch or a validation run (on exceptions, use `OnExceptionCheckpoint`)"
            if model._current_fx_name in _START_HOOKS or (trainer.validating and not loop.batch_progress.total.ready):
                return "it was saved just before an epoch's first batch (save at the end of the epoch before)"
        elif self._start.has_reached_optimizer:
            return "the batch that was cut short had already begun its optimizer step (an earlier checkpoint is exact)"
        elif loop._window.is_open and self._start.gradient_versions != module_state._gradient_versions(model):
            return "its gradients hold a part of the batch that was cut short (an earlier checkpoint is exact)"
        return None

    def is_better_passed_over(self, checkpoint: dict[str, Any]) -> bool:
        """Returns whether an exception has left the checkpoint at a point from which no run goes on exactly."""
        record = _read_record(_fit_loop_state(checkpoint)) if self._trainer.state.fn == "fit" else None
        if record is None:
            return False
        runs = [position.run for position in record.ranks.values()]
        return any(run and run.hook is None and (run.inexact or len(runs) < record.world_size) for run in runs)

    def before_loaders(self, position: _SavedPosition) -> None:
        inexact = self._loop._position.inexact
        saved = position.own.run
        if saved is None:
            inexact.append(
                "the checkpoint was saved without `ExactResume`, so random numbers, logged metrics and the place in a"
                " plain dataloader start anew (checkpoints from here on resume exactly)"
            )
            return
        for writer, rows in zip(_csv_writers(self._trainer), saved.csv_rows or []):
            _cut_rows(writer, lambda index, row, rows=rows: index >= rows)  # type: ignore[misc]
        if self.sample_seed is not None and saved.sample_seed is not None:
            self.sample_seed = saved.sample_seed
        elif self.sample_seed != saved.sample_seed:
            inexact.append("only one of the two runs has `seed_samples=True`")
        if not position.is_own:
            inexact.append(
                "the checkpoint does not hold this run's ranks, because there were others or it was saved on an"
                " exception, so random numbers, logged metrics and accumulated gradients start anew"
            )
            return
        self._saved = saved
        self._was_pending = position.record.reload_is_pending
        self._restore_rng_state()

    def after_loaders(self, have_drawn: bool) -> None:
        """Restores the RNG state once the dataloaders are built.

        ``have_drawn`` says that the uninterrupted run built its loaders at this point too.

        """
        if self._saved is None:
            return
        self._loop._position.reload_is_pending |= self._was_pending and not have_drawn
        if have_drawn:
            self._saved.random = _RNGState(self._trainer.strategy.root_device).state_dict()
            self._saved.generators = _generator_states(self._find_generators())
            self._saved.dataset_lengths = None
        self._restore_rng_state(with_generators=False)

    def _restore_rng_state(self, with_generators: bool = True) -> None:
        assert self._saved is not None
        _RNGState(self._trainer.strategy.root_device).load_state_dict(self._saved.random)
        if with_generators:
            _set_generator_states(self._find_generators(), self._saved.generators)

    @property
    def repeats_epoch_start(self) -> bool:
        """Whether the checkpoint holds enough to call ``on_train_epoch_start`` again without harm."""
        return self._saved is not None and self._saved.training is not None

    @contextmanager
    def protecting_saved_state(self, callbacks: list[Any]) -> Iterator[None]:
        """Puts back all that the checkpoint restored, so that a hook which changes it does not do so twice."""
        trainer = self._trainer
        model = trainer.lightning_module
        strategy = trainer.strategy
        with ExitStack() as stack:
            store = stack.enter_context(closing(_OffloadingStore(strategy.root_device, trainer.default_root_dir)))
            snapshot = _Snapshot(store)
            schedulers = [config.scheduler for config in strategy.lr_scheduler_configs]
            _keep_weights(snapshot, model, (*strategy.optimizers, *schedulers))
            _keep_forward_state(snapshot, model)
            _keep_training_modes(snapshot, model.modules())
            for name in ("_optimizers", "_lightning_optimizers", "lr_scheduler_configs"):
                snapshot.keep_attribute(strategy, name)
            snapshot.keep_attribute(trainer, "should_stop")
            snapshot.keep(_generators_of(*(part.loader for part in self._loop._position.parts)))
            samplers = [part.sampler for part in self._loop._position.indexed]
            _keep_data(snapshot, *samplers, are_iterated=True, with_datasets=False)
            owners = [owner for owner in (*callbacks, trainer.datamodule) if owner is not None]
            states = [deepcopy(owner.state_dict()) for owner in owners]
            yield
            for owner, state in zip(owners, states):
                if state:
                    owner.load_state_dict(state)
            if self.checkpoint:
                model.on_load_checkpoint(self.checkpoint)
                for callback in callbacks:
                    callback.on_load_checkpoint(trainer, model, self.checkpoint)
            snapshot.restore()
        self._restore_rng_state()

    def keep_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Copies the keys that hooks have added, since the model may take them over and then change them."""
        self.checkpoint = dict(checkpoint)
        for key in checkpoint.keys() - {"state_dict", "optimizer_states", "loops", "hyper_parameters"}:
            with suppress(Exception):
                self.checkpoint[key] = deepcopy(checkpoint[key])

    def check(self, was_cut_short: bool) -> None:
        """Notes each way in which the resumed run is known to differ from the one that was saved."""
        trainer = self._trainer
        position = self._loop._position
        if (saved := self._saved) is None:
            return
        position.inexact += saved.inexact
        if saved.dataset_lengths not in (None, position.dataset_lengths):
            position.inexact.append(
                f"the datasets' lengths were {saved.dataset_lengths}, and are {position.dataset_lengths}"
            )
        if was_cut_short and any(result.options.get("on_epoch") for result in saved.logged.results.values()):
            position.inexact.append("this epoch had been ended early, so the means that it logs start anew")
        if trainer._val_check_time_interval is not None:
            position.inexact.append("the clock of `val_check_interval` starts again")
        elif trainer.reload_dataloaders_every_n_epochs > 1 and trainer._val_check_step_interval is not None:
            position.inexact.append("validation dataloaders may be reloaded in other epochs")
        ddp = trainer.model
        if isinstance(ddp, DistributedDataParallel) and trainer.world_size > 2 and not ddp.find_unused_parameters:
            position.inexact.append(
                "DDP's first step sums the ranks' gradients in another order, which may change their last bits"
            )

    def _restore(self) -> Optional[str]:
        """Returns the hook that saved the checkpoint."""
        trainer = self._trainer
        model = trainer.lightning_module
        self.checkpoint = {}
        if (saved := self._saved) is None:
            return None
        self._restore_rng_state(with_generators=False)
        self._saved = None
        _load_logged_state(trainer, saved.logged)
        module_state._load_flags(model, saved.training or {}, saved.requires_grad)
        module_state._load_gradients(model, saved.gradients)
        if model.automatic_optimization:
            _mark_gradients_as_used(trainer.model)
        module_state._load_buffers(model, saved.buffers, trainer.strategy.root_device)
        if trainer._micro_batches is not None:
            trainer._micro_batches.load_policy_states(saved.part_sizes)
        if len(self._checkpoint_callbacks()) == len(saved.savers):
            for saver, (step, is_deferred) in zip(self._checkpoint_callbacks(), saved.savers):
                saver._last_global_step_saved = step
                saver._defer_save_until_validation = is_deferred
        trainer.should_stop |= saved.should_stop
        if saved.step_before_batch is not None:
            self._loop.epoch_loop._step_before_batch = saved.step_before_batch
        return saved.hook

    def _call_remaining_checkpoints(self, hook: str, *args: Any) -> None:
        """Lets the callbacks save that were listed after the one that did.

        The others know that they have. A subclass's own ``on_train_batch_end`` may read the batch, which is gone.

        """
        model = self._trainer.lightning_module
        with _override_attributes(model, _current_fx_name=hook):
            for saver in self._checkpoint_callbacks():
                if hook != "on_train_batch_end":
                    getattr(saver, hook)(self._trainer, model)
                elif not is_overridden(hook, saver, ModelCheckpoint) or saver._every_n_train_steps:
                    saver._step_at_last_batch = self._loop.epoch_loop._step_before_batch
                    ModelCheckpoint.on_train_batch_end(saver, self._trainer, model, *args)

    def resume_in_mid_epoch(self) -> None:
        connector = self._trainer._logger_connector
        loop = self._loop.epoch_loop
        if self._saved is not None and loop.batch_progress.current.ready:
            connector._first_loop_iter = False  # or the first value logged would reset the epoch's
        hook = self._restore()
        if hook == "on_train_batch_end":
            self._call_remaining_checkpoints(hook, None, None, loop.batch_idx)
            connector.on_batch_end()
            connector.update_train_step_metrics()
        elif hook == "on_validation_end":
            self._call_remaining_checkpoints(hook)
            if is_overridden("on_validation_model_train", self._trainer.lightning_module):
                self._trainer.lightning_module.on_validation_model_train()

    def resume_between_epochs(self) -> None:
        if self._restore() != "on_train_epoch_end":
            return
        loop = self._loop.epoch_loop
        with _as_of_epoch(self._loop, self._trainer.current_epoch - 1):
            self._call_remaining_checkpoints("on_train_epoch_end")
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            loop._batches_that_stepped -= 1  # an epoch's values are logged at its last step
            self._trainer._logger_connector.update_train_epoch_metrics()
            loop._batches_that_stepped += 1
