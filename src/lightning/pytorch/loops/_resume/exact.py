# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Collects what ``ExactResume`` adds to a checkpoint on each rank."""

import os
import sys
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from lightning_utilities.core.apply_func import apply_to_collection

import lightning.pytorch as pl
from lightning.pytorch.callbacks.early_stopping import EarlyStopping
from lightning.pytorch.loops._data.indexed import _IndexedPosition
from lightning.pytorch.loops._data.record import _ExactState, _fit_loop_state, _IndexedPlace, _read_record
from lightning.pytorch.loops._resume import compare, model_state
from lightning.pytorch.loops._resume.logs import _logged_state
from lightning.pytorch.loops._resume.savers import _saver_states
from lightning.pytorch.loops._resume.seeds import _SeededSource, _Workers
from lightning.pytorch.utilities._compat.torch import _accepts_step_hooks
from lightning.pytorch.utilities._csv_rows import _csv_writers, _cut_rows
from lightning.pytorch.utilities._state.rng import _generator_states, _RNGState
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


_END_HOOKS = ("on_train_batch_end", "on_validation_end")  # in which `ModelCheckpoint` saves before the model's turn
_START_HOOKS = ("on_sanity_check_start", "on_sanity_check_end", "on_train_start", "on_train_epoch_start")


def _count_csv_rows(trainer: "pl.Trainer") -> list[int]:
    """Writes the rows that each ``CSVLogger`` still holds, and returns how many its file then has."""
    writers = _csv_writers(trainer)
    for writer in writers:
        writer.save()
    return [writer._saved_rows for writer in writers]


def _set_global_seed(seed: Optional[str]) -> None:
    os.environ.pop("PL_GLOBAL_SEED", None)
    if seed is not None:
        os.environ["PL_GLOBAL_SEED"] = seed


def _copy_state(state: Any) -> Any:
    """Copies a state whose tensors may have a graph, which ``deepcopy`` refuses."""
    return deepcopy(apply_to_collection(state, torch.Tensor, torch.Tensor.detach))


def _is_stopped_early(trainer: "pl.Trainer") -> bool:
    return any(isinstance(each, EarlyStopping) and each.stopping_reason.value for each in trainer.callbacks)


class _ExactRun:
    """Collects, during one ``fit``, the state that ``ExactResume`` adds to checkpoints.

    The loops know it as ``fit_loop._exact``.

    """

    def __init__(self, loop: "_FitLoop", seeds_samples: bool) -> None:
        self._loop = loop
        self._trainer = loop.trainer
        self._initial: Optional[model_state._InitialModel] = None
        self._last: Optional[_ExactState] = None  # as `fit` left it
        self._trained: Optional[list[int]] = None  # the weights' checksums, as the last step left them
        self._cleanup: list[Callable[[], None]] = []
        self.checkpoint: dict[str, Any] = {}  # the loaded one, until the run has resumed
        self.has_cut_csv_files = False
        self.val_loaders_epoch: Optional[float] = None
        self.attributes: Optional[compare._Attributes] = None
        self.workers = _Workers(seeds_samples)
        self.sample_seed = int(os.environ.get("PL_GLOBAL_SEED") or torch.initial_seed()) if seeds_samples else None
        self.model_hooks = {name for name in _END_HOOKS if is_overridden(name, loop.trainer.lightning_module)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Takes over what is needed before the dataloaders are built, and keeps the rest for `_Restorer`."""
        record = _read_record(_fit_loop_state(checkpoint))
        if record is None or (saved := record.ranks[min(record.ranks)].run) is None:
            return
        self._cleanup.append(partial(_set_global_seed, os.environ.get("PL_GLOBAL_SEED")))
        _set_global_seed(saved.seed or "0")  # the Trainer seeds its distributed samplers from this
        for writer, rows in zip(_csv_writers(self._trainer), saved.csv_rows or []):
            _cut_rows(writer, lambda index, row, rows=rows: index >= rows)  # type: ignore[misc]
            self.has_cut_csv_files = True
        self.checkpoint = dict(checkpoint)
        # the model may take over the keys that hooks have added, and then change them
        for key in checkpoint.keys() - {"state_dict", "optimizer_states", "loops", "hyper_parameters"}:
            with suppress(Exception):
                self.checkpoint[key] = _copy_state(checkpoint[key])

    def on_fit_start(self) -> None:
        self._initial = model_state._InitialModel(self._trainer.lightning_module)
        if not self._trainer.lightning_module.automatic_optimization:
            for optimizer in filter(_accepts_step_hooks, self._trainer.optimizers):
                self._cleanup.append(optimizer.register_step_post_hook(model_state._mark_gradients_as_applied).remove)

    def before_train_end(self) -> None:
        self._trained = compare._checksums(self._trainer.lightning_module.parameters())

    def teardown(self) -> None:
        if self._loop._data_fetcher is not None:
            self._last = self.state()
        self.checkpoint = {}
        while self._cleanup:
            self._cleanup.pop()()

    def seed_samples(self, position: _IndexedPosition, source: Any, place: _IndexedPlace, is_batched: bool) -> Any:
        """Returns ``source`` with a seed for each sample, or ``None`` without ``seed_samples``."""
        if self.sample_seed is None:
            return None
        loader = self._loop._position.positions.index(position)
        key = (self.sample_seed, self._trainer.current_epoch, self._trainer.global_rank, loader, place.cycle)
        return _SeededSource(source, position.loader, key, place.samples_consumed, is_batched)

    def before_batch(self) -> None:
        self.attributes = self.attributes or compare._Attributes(self._trainer)

    def state(self) -> _ExactState:
        trainer = self._trainer
        loop = self._loop.epoch_loop
        model = trainer.lightning_module
        if self._loop._data_fetcher is None and self._last is not None:
            return self._last
        self.workers.warn()
        if loop.val_loop._data_fetcher is not None:
            self.val_loaders_epoch = loop.val_loop._last_val_dl_reload_epoch
        is_validating = trainer.validating or trainer.sanity_checking
        initial = self._initial or model_state._InitialModel(model)
        attributes = self.attributes or compare._Attributes(trainer)
        return _ExactState(
            random=_RNGState(trainer.strategy.root_device).state_dict(),
            generators=_generator_states(compare._generators(trainer)),
            logged=_logged_state(trainer),
            seed=os.environ.get("PL_GLOBAL_SEED"),
            gradients=model_state._pending_gradients(model) if loop._window.is_open else {},
            should_stop=trainer.should_stop and _is_stopped_early(trainer),
            hook=None if trainer.interrupted else model._current_fx_name,
            savers=_saver_states(trainer),
            buffers=initial.buffers_to_save(),
            training=initial.changed_training(loop.val_loop._module_mode.mode if is_validating else {}),
            requires_grad=initial.changed_requires_grad(),
            dataset_lengths=self._loop._position.dataset_lengths,
            subsets=compare._subset_fingerprint(trainer),
            sample_seed=self.sample_seed,
            part_sizes={} if trainer._micro_batches is None else trainer._micro_batches.policy_states(),
            step_before_batch=loop._step_before_batch,
            val_loaders_epoch=self.val_loaders_epoch,
            csv_rows=_count_csv_rows(trainer),
            objects=attributes.states(),
            fingerprints=compare._fingerprints(trainer),
            changed_attributes=attributes.changed(),
            inexact=[reason] if (reason := self._why_inexact()) else [],
        )

    def _why_inexact(self) -> Optional[str]:
        """Returns the reason, if a checkpoint from this moment cannot resume exactly."""
        trainer = self._trainer
        loop = self._loop.epoch_loop
        model = trainer.lightning_module
        progress = loop.batch_progress.current
        is_in_batch = progress.ready > progress.processed and self._loop._position.fetcher is not None
        if trainer.interrupted and not isinstance(sys.exc_info()[1], SIGTERMException):
            return "it was saved on an exception (an earlier checkpoint is exact)"
        if is_in_batch or (trainer.validating and model._current_fx_name != "on_validation_end"):
            return "it was saved inside a batch or a validation run (save from the hook that ends it)"
        if model._current_fx_name in _START_HOOKS or (trainer.validating and not loop.batch_progress.total.ready):
            return "it was saved just before an epoch's first batch (save at the end of the epoch before)"
        if self._trained is not None and self._trained != compare._checksums(model.parameters()):
            return "its weights were changed after training had ended, as by averaging (resume from an earlier one)"
        return None

    def is_better_passed_over(self, checkpoint: dict[str, Any]) -> bool:
        """Returns whether an exception has left the checkpoint at a point from which no run continues exactly."""
        record = _read_record(_fit_loop_state(checkpoint)) if self._trainer.state.fn == "fit" else None
        if record is None:
            return False
        runs = [position.run for position in record.ranks.values()]
        return any(run and run.hook is None and (run.inexact or len(runs) < record.world_size) for run in runs)
