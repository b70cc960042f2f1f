# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Defines the throw-away loops on which the trials of a search run."""

from typing import TYPE_CHECKING, Any, Optional

from typing_extensions import override

from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
from lightning.pytorch.loops._data.reload import _Reloader
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.loops.utilities import _select_data_fetcher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

if TYPE_CHECKING:
    import lightning.pytorch as pl


class _NoReloads(_Reloader):
    """Ignores a trial's requests to reload."""

    @override
    def request(self, *_: Any, **__: Any) -> None:
        pass


class _TrialEvaluationLoop(_EvaluationLoop):
    """Runs on the loader that it is given."""

    @override
    def setup_data(self) -> None:
        loader = self._combined_loader
        self._max_batches = list(loader.limits or []) if loader is not None else []


class _TrialPredictionLoop(_PredictionLoop):
    """Predicts on the loader that it is given."""

    @override
    def setup_data(self) -> None:
        loader = self._combined_loader
        self.max_batches = list(loader.limits or []) if loader is not None else []


class _TrialEpochLoop(_TrainingEpochLoop):
    """Trains without validating or stepping schedulers."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        super().__init__(trainer)
        self.was_cut_short = False  # by `on_train_batch_start`, after at least one batch
        self.val_loop = _TrialEvaluationLoop(
            trainer, TrainerFn.FITTING, RunningStage.VALIDATING, verbose=False, inference_mode=False
        )

    @override
    def _end_before_batch(self) -> None:
        self.was_cut_short = self.batch_idx > 0
        if self._window.held_after(self.batch_idx) > 0 and not self.trainer.strategy.handles_gradient_accumulation:
            self.automatic_optimization.step_with_held_gradients(self.batch_idx - 1)
            # the callbacks are the search's own, which note each step there
            call._call_callback_hooks(self.trainer, "on_train_batch_end", None, None, self.batch_idx - 1)

    @override
    def _on_data_end(self, data_fetcher: _DataFetcher) -> None:
        pass

    @override
    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        iter(data_fetcher)

    @override
    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        return False

    @override
    def update_lr_schedulers(self, *_: Any, **__: Any) -> None:
        """Does nothing, since a trial near the end of the run would step a scheduler past its last step."""


class _TrialFitLoop(_FitLoop):
    """Runs one epoch from batch 0, at the real ``current_epoch`` and ``global_step``, and validates once."""

    def __init__(self, trainer: "pl.Trainer", live: _FitLoop) -> None:
        super().__init__(trainer, max_epochs=live.max_epochs)
        self._reloader = _NoReloads(self)
        loop = _TrialEpochLoop(trainer)
        self.epoch_loop = loop
        self._data_source = live._data_source
        loop.val_loop._data_source = live.epoch_loop.val_loop._data_source
        epoch = live.epoch_progress.current.completed
        step = live.epoch_loop.global_step
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        if trainer.state.fn == TrainerFn.FITTING and "loops" in checkpoint:  # `on_fit_start` precedes their restoring
            epoch = checkpoint.get("epoch", epoch)
            step = checkpoint.get("global_step", step)
        self.epoch_progress.increment_by(epoch)
        loop.automatic_optimization.optim_progress.optimizer.step.total.increment_by(step)
        loop.manual_optimization.optim_step_progress.total.increment_by(step)
        loop.batch_progress.total.increment_by(live.epoch_loop.batch_progress.total.completed)
        loop._batches_that_stepped = live.epoch_loop._batches_that_stepped

    def run_steps(self, steps: Optional[int]) -> int:
        """Runs until ``steps`` optimizer steps are done or the loader ends, and returns the number of batches."""
        loop = self.epoch_loop
        loader = self._combined_loader
        assert loader is not None
        loop.max_steps = -1 if steps is None else loop.global_step + steps
        self.max_batches = max(loader.limits or [0])
        self._data_fetcher = _select_data_fetcher(self.trainer, RunningStage.TRAINING)
        self._data_fetcher.setup(loader)
        self.on_run_start()
        self.on_advance_start()
        self.advance()
        batches = loop.batch_progress.current.started
        while loop.was_cut_short and batches < self.max_batches:  # training would continue in its next epoch
            loop.was_cut_short = False
            self.advance()
            batches += loop.batch_progress.current.started
        return batches

    def finish(self) -> None:
        """Validates, if there is a loader for it, and calls the hooks that end an epoch and the run."""
        assert self._data_fetcher is not None
        self.epoch_loop._validate_next = self.epoch_loop.val_loop._combined_loader is not None
        self.epoch_loop._validate_if_needed(self._data_fetcher)
        self.on_advance_end()
        self.on_run_end()

    @override
    def setup_data(self) -> None:
        pass

    @override
    def _read_epoch_length(self, has_begun: bool = False) -> None:
        """Does nothing, since a trial repeats a loader that is too short for it."""

    @override
    def _warn_if_modules_in_eval_mode(self) -> None:
        pass
