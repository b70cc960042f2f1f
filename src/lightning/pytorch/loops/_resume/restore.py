# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gives a resumed run back what ``ExactResume`` has saved, each part at its moment."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Optional

import torch
from lightning_utilities.core.apply_func import apply_to_collection

import lightning.pytorch as pl
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch.callbacks.early_stopping import EarlyStopping
from lightning.pytorch.loops._data.checkpoint import _SavedPosition
from lightning.pytorch.loops._data.record import _ExactState, _fit_loop_state, _read_record
from lightning.pytorch.loops._resume import compare, model_state
from lightning.pytorch.loops._resume.logs import _load_logged_state
from lightning.pytorch.loops._resume.restart import _as_of_epoch, _is_users
from lightning.pytorch.loops._resume.savers import _call_remaining_savers, _load_saver_states
from lightning.pytorch.utilities._compat.ddp import _mark_gradients_as_used
from lightning.pytorch.utilities._csv_rows import _csv_writers, _cut_rows
from lightning.pytorch.utilities._state.data import _keep_data
from lightning.pytorch.utilities._state.model import _keep_forward_state, _keep_training_modes, _keep_weights
from lightning.pytorch.utilities._state.rng import _generator_states, _RNGState, _set_generator_states
from lightning.pytorch.utilities._state.serialize import _fingerprint
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities._state.tensor_store import _OffloadingStore
from lightning.pytorch.utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    from lightning.pytorch.loops._resume.exact import _ExactRun
    from lightning.pytorch.loops.fit_loop import _FitLoop


_SAMPLED_ITEMS = 1024


def _copy_state(state: Any) -> Any:
    """``deepcopy`` refuses a tensor that has a graph."""
    return deepcopy(apply_to_collection(state, torch.Tensor, torch.Tensor.detach))


def _is_stopped_early(trainer: "pl.Trainer") -> bool:
    return any(isinstance(each, EarlyStopping) and each.stopping_reason.value for each in trainer.callbacks)


class _Restorer:
    """Holds this rank's saved state from the load of a checkpoint until the run goes on.

    ``_Resume`` calls it.

    """

    def __init__(self, loop: "_FitLoop", run: "_ExactRun") -> None:
        self._loop = loop
        self._trainer = loop.trainer
        self._run = run
        self._saved: Optional[_ExactState] = None
        self._was_pending = False
        self._first_ranks_objects: dict[str, Any] = {}
        self._seed_before: list[Optional[str]] = []  # if the checkpoint's has taken its place
        self.checkpoint: dict[str, Any] = {}  # the loaded one, for `protecting_saved_state`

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

    def teardown(self) -> None:
        while self._seed_before:
            seed = self._seed_before.pop()
            os.environ.pop("PL_GLOBAL_SEED", None)
            os.environ.update({} if seed is None else {"PL_GLOBAL_SEED": seed})
        self.checkpoint = {}

    def stays_stopped(self, saved: Optional[_ExactState]) -> bool:
        """Returns whether ``EarlyStopping`` has ended the saved run, and still would."""
        if saved is None or not saved.should_stop:
            return False
        saved.should_stop = _is_stopped_early(self._trainer)
        return saved.should_stop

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
        if self._run.sample_seed is not None and saved.sample_seed is not None:
            self._run.sample_seed = saved.sample_seed
        elif self._run.sample_seed != saved.sample_seed:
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
            self._saved.generators = _generator_states(compare._generators(self._trainer))
            self._saved.dataset_lengths = None
        self._restore_rng_state(with_generators=False)

    def _restore_rng_state(self, with_generators: bool = True) -> None:
        assert self._saved is not None
        _RNGState(self._trainer.strategy.root_device).load_state_dict(self._saved.random)
        if with_generators:
            _set_generator_states(compare._generators(self._trainer), self._saved.generators)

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
        if self._saved is not None:
            compare._name_known_causes(self._trainer, self._saved, was_cut_short)

    def _restore(self) -> Optional[str]:
        """Returns the hook that saved the checkpoint."""
        trainer = self._trainer
        model = trainer.lightning_module
        callback_states = self.checkpoint.get("callbacks") or {}
        self.checkpoint = {}
        self._run.attributes = compare._Attributes(trainer)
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
        _load_saver_states(trainer, saved.savers)
        trainer.should_stop |= saved.should_stop
        if saved.step_before_batch is not None:
            self._loop.epoch_loop._step_before_batch = saved.step_before_batch
        compare._name_differences(trainer, saved)
        return saved.hook

    def _reload_callbacks(self, states: dict[str, Any]) -> None:
        """Undoes what the hooks that start a fit have done to the states of the user's callbacks."""
        for callback in self._trainer.callbacks:
            state = _is_users(callback) and states.get(callback.state_key)
            if state and _fingerprint(state, _SAMPLED_ITEMS) != _fingerprint(callback.state_dict(), _SAMPLED_ITEMS):
                callback.load_state_dict(move_data_to_device(state, self._trainer.strategy.root_device))

    def resume_in_mid_epoch(self) -> None:
        connector = self._trainer._logger_connector
        loop = self._loop.epoch_loop
        if self._saved is not None and loop.batch_progress.current.ready:
            connector._first_loop_iter = False  # or the first value logged would reset the epoch's
        hook = self._restore()
        if hook == "on_train_batch_end":
            _call_remaining_savers(self._trainer, hook, None, None, loop.batch_idx)
            connector.on_batch_end()
            connector.update_train_step_metrics()
        elif hook == "on_validation_end":
            _call_remaining_savers(self._trainer, hook)
            if is_overridden("on_validation_model_train", self._trainer.lightning_module):
                self._trainer.lightning_module.on_validation_model_train()

    def resume_between_epochs(self) -> None:
        if self._restore() != "on_train_epoch_end":
            return
        loop = self._loop.epoch_loop
        with _as_of_epoch(self._loop, self._trainer.current_epoch - 1):
            _call_remaining_savers(self._trainer, "on_train_epoch_end")
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            loop._batches_that_stepped -= 1  # an epoch's values are logged at its last step
            self._trainer._logger_connector.update_train_epoch_metrics()
            loop._batches_that_stepped += 1
