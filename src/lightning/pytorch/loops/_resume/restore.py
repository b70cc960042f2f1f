# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Restores what ``ExactResume`` has saved, each piece at the point of the resumed run that needs it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, Optional

from torch.utils.data import DataLoader

from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.callbacks.lambda_function import LambdaCallback
from lightning.pytorch.loops._data.checkpoint import _SavedPosition
from lightning.pytorch.loops._data.record import _ExactState
from lightning.pytorch.loops._resume import compare, model_state
from lightning.pytorch.loops._resume.exact import _copy_state, _ExactRun
from lightning.pytorch.loops._resume.logs import _load_logged_state
from lightning.pytorch.loops._resume.savers import _call_remaining_savers, _load_saver_states
from lightning.pytorch.utilities._compat.ddp import _mark_gradients_as_used
from lightning.pytorch.utilities._compat.loaders import _cached_iterator, _indices_from
from lightning.pytorch.utilities._state.data import _keep_data
from lightning.pytorch.utilities._state.model import _keep_forward_state, _keep_training_modes, _keep_weights
from lightning.pytorch.utilities._state.rng import _generator_states, _RNGState, _set_generator_states
from lightning.pytorch.utilities._state.serialize import _fingerprint
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _Snapshot
from lightning.pytorch.utilities._state.tensor_store import _OffloadingStore
from lightning.pytorch.utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_SAMPLED_ITEMS = 1024


def _is_users(callback: Any) -> bool:
    """Returns ``False`` for Lightning's own callbacks and those built on them, which resume by themselves."""
    bases = (kind for kind in type(callback).__mro__ if kind not in (Callback, LambdaCallback))
    return not any(kind.__module__.startswith(Callback.__module__.rpartition(".")[0]) for kind in bases)


@contextmanager
def _as_of_epoch(loop: "_FitLoop", epoch: int) -> Iterator[None]:
    with _override_attributes(loop.epoch_progress.current, completed=epoch):
        yield


def _restorer_for(loop: "_FitLoop", position: _SavedPosition, inexact: list[str]) -> Optional["_Restorer"]:
    """Returns a restorer if the checkpoint holds this rank's ``ExactResume`` state, or else notes why not."""
    run = loop._exact
    saved = position.own.run
    if run is None:
        return None
    if saved is None:
        inexact.append(
            "the checkpoint was saved without `ExactResume`, so random numbers, logged metrics and the place in a"
            " plain dataloader start anew (checkpoints from here on resume exactly)"
        )
        return None
    if run.sample_seed is not None and saved.sample_seed is not None:
        run.sample_seed = saved.sample_seed
    elif run.sample_seed != saved.sample_seed:
        inexact.append("only one of the two runs has `seed_samples=True`")
    if not position.is_own:
        inexact.append(
            "the checkpoint does not hold this run's ranks, because there were others or it was saved on an"
            " exception, so random numbers, logged metrics and accumulated gradients start anew"
        )
        return None
    first_ranks = position.record.ranks[min(position.record.ranks)].run or saved
    saved.objects = {**first_ranks.objects, **saved.objects}  # of a large state, only rank 0's is saved
    return _Restorer(loop, run, saved, inexact)


class _Restorer:
    """Holds this rank's saved state from the start of a resumed ``fit`` until its first batch."""

    def __init__(self, loop: "_FitLoop", run: _ExactRun, saved: _ExactState, inexact: list[str]) -> None:
        self._loop = loop
        self._trainer = loop.trainer
        self._run = run
        self._inexact = inexact
        self.saved = saved

    def keep_rng_state(self) -> None:
        """Takes the present RNG state for the saved one, where the uninterrupted run has also rebuilt its loaders."""
        self.saved.random = _RNGState(self._trainer.strategy.root_device).state_dict()
        self.saved.generators = _generator_states(compare._generators(self._trainer))
        self.saved.dataset_lengths = None
        self.saved.subsets = None

    def restore_rng_state(self, with_generators: bool = True) -> None:
        _RNGState(self._trainer.strategy.root_device).load_state_dict(self.saved.random)
        if with_generators:
            _set_generator_states(compare._generators(self._trainer), self.saved.generators)

    @contextmanager
    def protecting_saved_state(self, callbacks: list[Any]) -> Iterator[None]:
        """Undoes what a repeated hook does to the checkpoint's state, so that it is not changed twice."""
        trainer = self._trainer
        model = trainer.lightning_module
        strategy = trainer.strategy
        with ExitStack() as stack:
            store = stack.enter_context(closing(_OffloadingStore(trainer)))
            snapshot = _Snapshot(store)
            schedulers = [config.scheduler for config in strategy.lr_scheduler_configs]
            _keep_weights(snapshot, model, (*strategy.optimizers, *schedulers))
            _keep_forward_state(snapshot, model)
            _keep_training_modes(snapshot, model.modules())
            for name in ("_optimizers", "_lightning_optimizers", "lr_scheduler_configs"):
                snapshot.keep_attribute(strategy, name)
            snapshot.keep_attribute(trainer, "should_stop")
            snapshot.keep([position.generators() for position in self._loop._position.positions])
            samplers = [position.sampler for position in self._loop._position.indexed]
            _keep_data(snapshot, *samplers, are_iterated=True, with_datasets=False)
            were_swapped = self._weights_differ()
            datamodule_state = trainer.datamodule and _copy_state(trainer.datamodule.state_dict())
            yield
            if datamodule_state:
                trainer.datamodule.load_state_dict(datamodule_state)
            if self._run.checkpoint:
                model.on_load_checkpoint(self._run.checkpoint)
                for callback in callbacks:
                    callback.on_load_checkpoint(trainer, model, self._run.checkpoint)
            weights = _Snapshot(store)
            if were_swapped and not self._weights_differ():  # the hook has swapped them back
                weights.keep(list(model.parameters()))
            snapshot.restore()
            weights.restore()
        self.restore_rng_state()

    def _weights_differ(self) -> bool:
        parameters = dict(self._trainer.lightning_module.named_parameters())
        found = zip(parameters, compare._checksums(parameters.values()))
        return any(self.saved.fingerprints.get(name, checksum) != checksum for name, checksum in found)

    def _restore(self) -> None:
        trainer = self._trainer
        model = trainer.lightning_module
        saved = self.saved
        self._start_validation_workers()
        self._run.attributes = compare._Attributes(trainer)
        self._reload_callbacks(self._run.checkpoint.get("callbacks") or {})
        compare._load_attribute_states(trainer, saved.objects)
        self.restore_rng_state(with_generators=False)
        if "data" not in self._loop._changes.ignored:
            self._inexact += _load_logged_state(trainer, saved.logged)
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
        self._inexact += compare._differences(trainer, saved)

    def _start_validation_workers(self) -> None:
        """Starts the persistent workers that the saved run had, since starting them draws a random number."""
        trainer = self._trainer
        loop = self._loop.epoch_loop.val_loop
        self._run.val_loaders_epoch = self.saved.val_loaders_epoch
        if self.saved.val_loaders_epoch is None or not trainer.enable_validation:
            return
        if trainer.reload_dataloaders_every_n_epochs and loop._last_val_dl_reload_epoch != self.saved.val_loaders_epoch:
            return  # the uninterrupted run starts new ones too
        if loop._combined_loader is None:
            trainer.validating = True
            loop.setup_data()
            trainer.training = True
        for loader in getattr(loop._combined_loader, "flattened", ()):
            if isinstance(loader, DataLoader) and loader.persistent_workers and _cached_iterator(loader) is None:
                with _indices_from(loader, [], loader.generator):
                    iter(loader)

    def _reload_callbacks(self, states: dict[str, Any]) -> None:
        """Undoes what the hooks that start a fit have done to the states of the user's callbacks."""
        for callback in self._trainer.callbacks:
            state = _is_users(callback) and states.get(callback.state_key)
            if state and _fingerprint(state, _SAMPLED_ITEMS) != _fingerprint(callback.state_dict(), _SAMPLED_ITEMS):
                callback.load_state_dict(move_data_to_device(state, self._trainer.strategy.root_device))

    def resume_in_mid_epoch(self) -> None:
        """Restores the state, and does what was still to follow the save in its hook."""
        trainer = self._trainer
        connector = trainer._logger_connector
        loop = self._loop.epoch_loop
        if loop.batch_progress.current.ready:
            connector._first_loop_iter = False  # or the first value logged would reset the epoch's
        self._restore()
        hook = self.saved.hook
        if hook == "on_train_batch_end":
            _call_remaining_savers(trainer, hook, None, None, loop.batch_idx)
            connector.on_batch_end()
            connector.update_train_step_metrics()
        elif hook == "on_validation_end":
            _call_remaining_savers(trainer, hook)
            if is_overridden("on_validation_model_train", trainer.lightning_module):
                trainer.lightning_module.on_validation_model_train()

    def resume_between_epochs(self) -> None:
        """Restores the state, and does what was still to follow the save at the end of the epoch before."""
        trainer = self._trainer
        loop = self._loop.epoch_loop
        self._restore()
        if self.saved.hook != "on_train_epoch_end":
            return
        with _as_of_epoch(self._loop, trainer.current_epoch - 1):
            _call_remaining_savers(trainer, "on_train_epoch_end")
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            loop._batches_that_stepped -= 1  # an epoch's values are logged at its last step
            trainer._logger_connector.update_train_epoch_metrics()
            loop._batches_that_stepped += 1
