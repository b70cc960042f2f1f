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
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning.pytorch as pl
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch.callbacks.early_stopping import EarlyStopping
from lightning.pytorch.callbacks.model_checkpoint import ModelCheckpoint
from lightning.pytorch.loops._data.checkpoint import _current_positions, _LoaderPositions, _SavedPosition
from lightning.pytorch.loops._data.epoch import _saves_on_exception
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.record import _ExactState, _fit_loop_state, _IndexedPlace, _read_record
from lightning.pytorch.loops._resume import compare, model_state
from lightning.pytorch.loops._resume.logs import _load_logged_state, _logged_state
from lightning.pytorch.loops._resume.restart import _as_of_epoch, _is_users
from lightning.pytorch.loops._resume.seeds import _SeededSource, _Workers
from lightning.pytorch.utilities._compat.ddp import _mark_gradients_as_used
from lightning.pytorch.utilities._compat.torch import _accepts_step_hooks
from lightning.pytorch.utilities._csv_rows import _csv_writers, _cut_rows
from lightning.pytorch.utilities._state.data import _generators_of, _keep_data, _walk_data
from lightning.pytorch.utilities._state.model import (
    _keep_forward_state,
    _keep_training_modes,
    _keep_weights,
    _step_tracker,
)
from lightning.pytorch.utilities._state.rng import _generator_states, _RNGState, _set_generator_states
from lightning.pytorch.utilities._state.serialize import _fingerprint, _is_plain_data
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _Snapshot
from lightning.pytorch.utilities._state.tensor_store import _OffloadingStore
from lightning.pytorch.utilities._state.tracker import _State
from lightning.pytorch.utilities._state.walk import _list_names
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_END_HOOKS = ("on_train_batch_end", "on_validation_end")  # in which `ModelCheckpoint` saves before the model's turn
_START_HOOKS = ("on_sanity_check_start", "on_sanity_check_end", "on_train_start", "on_train_epoch_start")
_SAMPLED_ITEMS = 1024
_NAMES_SHOWN = 10


@dataclass
class _BatchStart:
    """Holds the state of the run from the start of a batch or a validation run.

    One that an exception cuts short is run again, so this is what gets saved.

    """

    moment: _LoaderPositions
    state: _State
    part_sizes: dict[str, Any]
    in_validation: bool
    gradient_versions: list[tuple[int, int]]
    has_reached_optimizer: bool = False
    lost: Collection[str] = ()  # what the batch has changed and could not be put back


def _saver_state(saver: ModelCheckpoint, global_step: int) -> tuple[int, bool]:
    """Returns the last step that ``saver`` has saved, and whether it has deferred a save, as of after this save."""
    step = max(saver._last_global_step_saved, saver._step_being_saved)
    return step, saver._defer_save_until_validation and step != global_step


def _copy_state(state: Any) -> Any:
    """``deepcopy`` refuses a tensor that has a graph."""
    return deepcopy(apply_to_collection(state, torch.Tensor, torch.Tensor.detach))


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
        self._initial: Optional[model_state._InitialModel] = None
        self._start: Optional[_BatchStart] = None
        self._saved: Optional[_ExactState] = None  # until the resumed run has got it back
        self._last: Optional[_ExactState] = None  # as `fit` left it
        self._was_pending = False
        self._attributes: Optional[compare._Attributes] = None
        self._first_ranks_objects: dict[str, Any] = {}
        self._tracked: Any = None  # the epoch and the loaders for which the batch starts are being noted
        self._seed_before: list[Optional[str]] = []  # if the checkpoint's has taken its place
        self.workers = _Workers(seeds_samples)
        self._step_hooks: list[Any] = []
        self.checkpoint: dict[str, Any] = {}  # the loaded one, for `protecting_saved_state`
        self.sample_seed = int(os.environ.get("PL_GLOBAL_SEED") or torch.initial_seed()) if seeds_samples else None
        self.model_hooks = {name for name in _END_HOOKS if is_overridden(name, loop.trainer.lightning_module)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Copies the keys that hooks have added, since the model may take them over and then change them."""
        record = _read_record(_fit_loop_state(checkpoint))
        if record is None or (run := record.ranks[min(record.ranks)].run) is None:
            return
        self._seed_before = [os.environ.get("PL_GLOBAL_SEED")]
        os.environ["PL_GLOBAL_SEED"] = run.seed or "0"  # the Trainer seeds its distributed samplers from this
        self._first_ranks_objects = run.objects
        self.checkpoint = dict(checkpoint)
        for key in checkpoint.keys() - {"state_dict", "optimizer_states", "loops", "hyper_parameters"}:
            with suppress(Exception):
                self.checkpoint[key] = _copy_state(checkpoint[key])

    def on_fit_start(self) -> None:
        self._initial = model_state._InitialModel(self._trainer.lightning_module)
        if not self._trainer.lightning_module.automatic_optimization:
            for optimizer in filter(_accepts_step_hooks, self._trainer.optimizers):
                self._step_hooks.append(optimizer.register_step_pre_hook(self.note_optimizer_step))
                self._step_hooks.append(optimizer.register_step_post_hook(model_state._mark_gradients_as_applied))

    def teardown(self) -> None:
        if self._loop._data_fetcher is not None:
            with self.at_batch_start():
                self._last = self.state()
        while self._seed_before:
            seed = self._seed_before.pop()
            os.environ.pop("PL_GLOBAL_SEED", None)
            os.environ.update({} if seed is None else {"PL_GLOBAL_SEED": seed})
        self.checkpoint = {}
        while self._step_hooks:
            self._step_hooks.pop().remove()

    def seed_samples(self, part: _IndexedPosition, source: Any, place: _IndexedPlace, is_batched: bool) -> Any:
        """Returns ``source`` with a seed for each sample, or ``None`` without ``seed_samples``."""
        if self.sample_seed is None:
            return None
        loader = self._loop._position.parts.index(part)
        key = (self.sample_seed, self._trainer.current_epoch, self._trainer.global_rank, loader, place.cycle)
        return _SeededSource(source, part.loader, key, place.samples_consumed, is_batched)

    def note_start(self) -> None:
        """Saves the state from which an interrupted batch or validation run would be repeated."""
        self._attributes = self._attributes or compare._Attributes(self._trainer)
        if not self._saves_batch_starts:
            return
        trainer = self._trainer
        position = self._loop._position
        if self._tracked != (tracked := (trainer.current_epoch, *map(id, position.parts))):
            self._tracked = tracked
            self._track()
        held = position.read_ahead()
        self._start = _BatchStart(
            _current_positions(self._loop, held if _is_plain_data(held) else [], self._loaders_generators),
            self._tracker.capture(verifies=trainer.validating),
            self._part_sizes(),
            trainer.validating,
            model_state._gradient_versions(self._parameters if self._loop.epoch_loop._window.is_open else ()),
        )

    def _track(self) -> None:
        """The loaders are left out, since their position is saved by itself."""
        trainer = self._trainer
        loop = self._loop.epoch_loop
        loaders = {str(index): part.loader for index, part in enumerate(self._loop._position.parts)}
        logged = {"logged": loop._results, "latest": vars(trainer._logger_connector), "validation": vars(loop.val_loop)}
        self._tracker = _step_tracker(trainer, None, logged, {id(node.value) for node in _walk_data(loaders)})
        self._loaders_generators = [part.generators() for part in self._loop._position.parts]
        self._parameters = [p for each in trainer.optimizers for group in each.param_groups for p in group["params"]]

    @contextmanager
    def at_batch_start(self) -> Iterator[None]:
        """Takes back for the length of the context what the running batch or validation run has done."""
        if self._start is None:
            yield
            return
        model = self._trainer.lightning_module
        hook = model._current_fx_name
        present = self._tracker.capture()
        self._start.lost = self._start.state.restore()
        model._current_fx_name = hook
        try:
            yield
        finally:
            present.restore()

    def note_optimizer_step(self, *_: Any) -> None:
        """Notes that the weights and the optimizer may change from here on."""
        if self._start is not None:
            self._start.has_reached_optimizer = True

    def note_end(self) -> None:
        if self._start is not None and not self._start.in_validation:
            self._tracker.learn(self._start.state)
        self._start = None

    def positions_at_start(self) -> Optional[_LoaderPositions]:
        return None if self._start is None else self._start.moment

    def _generators(self) -> dict[str, Any]:
        """Returns those of the model and the datamodule."""
        held = {f"datamodule.{name}": own for name, own in getattr(self._trainer.datamodule, "__dict__", {}).items()}
        held = {**vars(self._trainer.lightning_module), **held}
        return _generators_of({
            k: item for k, item in held.items() if not isinstance(item, (DataLoader, CombinedLoader))
        })

    def _part_sizes(self) -> dict[str, Any]:
        micro_batches = self._trainer._micro_batches
        return {} if micro_batches is None else micro_batches.policy_states()

    def _checkpoint_callbacks(self) -> list[Any]:
        return [callback for callback in self._trainer.callbacks if isinstance(callback, ModelCheckpoint)]

    def state(self) -> _ExactState:
        trainer = self._trainer
        loop = self._loop.epoch_loop
        model = trainer.lightning_module
        if self._loop._data_fetcher is None and self._last is not None:
            return self._last
        self.workers.warn()
        start = self._start
        is_validating = start is None and (trainer.validating or trainer.sanity_checking)
        initial = self._initial or model_state._InitialModel(model)
        attributes = self._attributes or compare._Attributes(trainer)
        # during validation, a callback may have put averaged weights in the place of those that are saved
        fingerprints = compare._fingerprints(trainer, with_weights=not (start and start.in_validation))
        return _ExactState(
            random=_RNGState(trainer.strategy.root_device).state_dict(),
            generators=_generator_states(self._generators()),
            logged=_logged_state(trainer),
            seed=os.environ.get("PL_GLOBAL_SEED"),
            gradients=model_state._pending_gradients(model) if loop._window.is_open else {},
            should_stop=trainer.should_stop and self._is_stopped_early(),
            hook=None if trainer.interrupted else model._current_fx_name,
            savers=[_saver_state(saver, trainer.global_step) for saver in self._checkpoint_callbacks()],
            buffers=initial.buffers_to_save(),
            training=initial.changed_training(loop.val_loop._module_mode.mode if is_validating else {}),
            requires_grad=initial.changed_requires_grad(),
            dataset_lengths=self._loop._position.dataset_lengths,
            sample_seed=self.sample_seed,
            part_sizes=self._part_sizes() if start is None else start.part_sizes,
            step_before_batch=None if start else loop._step_before_batch,
            csv_rows=_count_csv_rows(trainer),
            in_validation=start is not None and start.in_validation,
            objects=attributes.states(),
            fingerprints=fingerprints,
            changed_attributes=attributes.changed(),
            inexact=[reason] if (reason := self._why_inexact()) else [],
        )

    def _is_stopped_early(self) -> bool:
        return any(isinstance(each, EarlyStopping) and each.stopping_reason.value for each in self._trainer.callbacks)

    def stays_stopped(self, saved: Optional[_ExactState]) -> bool:
        """Returns whether ``EarlyStopping`` has ended the saved run, and still would."""
        if saved is None or not saved.should_stop:
            return False
        saved.should_stop = self._is_stopped_early()
        return saved.should_stop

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
        elif loop._window.is_open and self._start.gradient_versions != model_state._gradient_versions(self._parameters):
            return "its gradients hold a part of the batch that was cut short (an earlier checkpoint is exact)"
        elif self._start.lost:
            return f"the batch that was cut short may have changed {_list_names(self._start.lost)}"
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
            self._saved.generators = _generator_states(self._generators())
            self._saved.dataset_lengths = None
        self._restore_rng_state(with_generators=False)

    def _restore_rng_state(self, with_generators: bool = True) -> None:
        assert self._saved is not None
        _RNGState(self._trainer.strategy.root_device).load_state_dict(self._saved.random)
        if with_generators:
            _set_generator_states(self._generators(), self._saved.generators)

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
            snapshot.keep([part.generators() for part in self._loop._position.parts])
            samplers = [part.sampler for part in self._loop._position.indexed]
            _keep_data(snapshot, *samplers, are_iterated=True, with_datasets=False)
            were_swapped = self._weights_differ()
            datamodule_state = trainer.datamodule and _copy_state(trainer.datamodule.state_dict())
            yield
            if datamodule_state:
                trainer.datamodule.load_state_dict(datamodule_state)
            if self.checkpoint:
                model.on_load_checkpoint(self.checkpoint)
                for callback in callbacks:
                    callback.on_load_checkpoint(trainer, model, self.checkpoint)
            weights = _Snapshot(store)
            if were_swapped and not self._weights_differ():  # the hook has swapped them back
                weights.keep(list(model.parameters()))
            snapshot.restore()
            weights.restore()
        self._restore_rng_state()

    def _weights_differ(self) -> bool:
        assert self._saved is not None
        parameters = dict(self._trainer.lightning_module.named_parameters())
        found = zip(parameters, compare._checksums(parameters.values()))
        return any(self._saved.fingerprints.get(name, checksum) != checksum for name, checksum in found)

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
        recurrent = (module for module in trainer.lightning_module.modules() if isinstance(module, torch.nn.RNNBase))
        if trainer.strategy.root_device.type == "cuda" and any(rnn.dropout and rnn.num_layers > 1 for rnn in recurrent):
            position.inexact.append("cuDNN keeps the state of an RNN's dropout where it cannot be saved")
        ddp = trainer.model
        if isinstance(ddp, DistributedDataParallel) and trainer.world_size > 2 and not ddp.find_unused_parameters:
            position.inexact.append(
                "DDP's first step sums the ranks' gradients in another order, which may change their last bits"
            )

    def _restore(self) -> Optional[str]:
        """Returns the hook that saved the checkpoint."""
        trainer = self._trainer
        model = trainer.lightning_module
        callback_states = self.checkpoint.get("callbacks") or {}
        self.checkpoint = {}
        self._attributes = compare._Attributes(trainer)
        if (saved := self._saved) is None:
            return None
        self._reload_callbacks(callback_states)
        compare._load_attribute_states(trainer, {**self._first_ranks_objects, **saved.objects})
        self._first_ranks_objects = {}
        self._restore_rng_state(with_generators=False)
        self._saved = None
        if "data" not in self._loop._position.ignored:
            _load_logged_state(trainer, saved.logged)
        model_state._load_flags(model, saved.training or {}, saved.requires_grad)
        model_state._load_gradients(model, saved.gradients)
        if model.automatic_optimization:
            _mark_gradients_as_used(trainer.model)
        model_state._load_buffers(model, saved.buffers, trainer.strategy.root_device)
        if trainer._micro_batches is not None:
            trainer._micro_batches.load_policy_states(saved.part_sizes)
        if len(self._checkpoint_callbacks()) == len(saved.savers):
            for saver, (step, is_deferred) in zip(self._checkpoint_callbacks(), saved.savers):
                saver._last_global_step_saved = step
                saver._defer_save_until_validation = is_deferred
        trainer.should_stop |= saved.should_stop
        if saved.step_before_batch is not None:
            self._loop.epoch_loop._step_before_batch = saved.step_before_batch
        self._compare(saved)
        return saved.hook

    def _reload_callbacks(self, states: dict[str, Any]) -> None:
        """Undoes what the hooks that start a fit have done to the states of the user's callbacks."""
        for callback in self._trainer.callbacks:
            state = _is_users(callback) and states.get(callback.state_key)
            if state and _fingerprint(state, _SAMPLED_ITEMS) != _fingerprint(callback.state_dict(), _SAMPLED_ITEMS):
                callback.load_state_dict(move_data_to_device(state, self._trainer.strategy.root_device))

    def _compare(self, saved: _ExactState) -> None:
        """Names what is not as it was when the checkpoint was saved."""
        trainer = self._trainer
        position = self._loop._position
        # the loaders may have drawn from theirs since
        in_loaders = {id(generator) for part in position.parts for generator in part.generators().values()}
        generators = self._generators()
        kept = _Snapshot()
        kept.keep([generator for generator in generators.values() if id(generator) in in_loaders])
        differing = _set_generator_states(generators, saved.generators)
        kept.restore()
        found = compare._fingerprints(trainer)
        ignored = {"schedule": (".param_groups", "lr_schedulers["), "optimizer": ("optimizers[", "lr_schedulers[")}
        skipped = [text for name in position.ignored for text in ignored.get(name, ())]
        differing |= {
            path
            for path, fingerprint in saved.fingerprints.items()
            if found.get(path, fingerprint) != fingerprint and not any(text in path for text in skipped)
        }
        if differing:
            names = _list_names(differing, _NAMES_SHOWN)
            position.inexact.append(f"the checkpoint had other values for {names} (does a start hook set them?)")
        present = compare._attribute_fingerprints(trainer) if saved.changed_attributes else {}
        if lost := sorted(path for path, old in saved.changed_attributes.items() if present.get(path) != old):
            rank_zero_warn(
                f"Training had changed {_list_names(lost, _NAMES_SHOWN)}, which the checkpoint does not hold. If the"
                " run depends on that, save it in `on_save_checkpoint`, and load it in `on_load_checkpoint`."
            )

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


def _from_batch_start(save_checkpoint: Callable) -> Callable:
    """Has a checkpoint that is saved inside a batch or a validation run hold the state from before it."""

    @wraps(save_checkpoint)
    def save(trainer: "pl.Trainer", *args: Any, **kwargs: Any) -> None:
        exact = trainer.fit_loop._position.exact
        with nullcontext() if exact is None else exact.at_batch_start():
            save_checkpoint(trainer, *args, **kwargs)

    return save
