# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs trials on a Trainer in the middle of its run, and leaves the run as it was."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, Optional, cast

import torch

from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.loops._trial_loops import _TrialEvaluationLoop, _TrialFitLoop, _TrialPredictionLoop
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerStatus
from lightning.pytorch.tuner._trial.data import _TrialLoader
from lightning.pytorch.tuner._trial.run_state import _preserve_device_rng, _RunState
from lightning.pytorch.utilities._compat.ddp import _preserve_ddp_state
from lightning.pytorch.utilities._compat.fsdp import _end_failed_step, _preserve_fsdp_state
from lightning.pytorch.utilities._compat.torch import _discard_compiled_graphs
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _swap_attribute, _use_callbacks
from lightning.pytorch.utilities._state.tensor_store import _OffloadingStore
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MAX_BATCHES_PER_STEP = 32  # where the model decides when to step, and may never do so
_INSIDE_A_STEP = {
    *("training_step", "validation_step", "test_step", "predict_step"),
    *("backward", "on_before_backward", "on_after_backward", "on_before_zero_grad", "optimizer_zero_grad"),
    *("optimizer_step", "on_before_optimizer_step", "configure_gradient_clipping"),
    *("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader"),
}
_BEFORE_OPTIMIZERS = {"prepare_data", "setup", "configure_model", "configure_optimizers", "on_load_checkpoint"}
_STAGES = {
    TrainerFn.FITTING: RunningStage.TRAINING,
    TrainerFn.VALIDATING: RunningStage.VALIDATING,
    TrainerFn.TESTING: RunningStage.TESTING,
    TrainerFn.PREDICTING: RunningStage.PREDICTING,
}


def _check_may_search(trainer: "pl.Trainer") -> None:
    hooks = (
        "Start it from `on_fit_start`, `on_train_start`, `on_train_epoch_start/end`, `on_train_batch_start/end`, or an"
        " `on_validation_*`, `on_test_*` or `on_predict_*` hook"
    )
    if trainer._tuning:
        raise MisconfigurationException(
            f"A search cannot start inside a trial of another. {hooks} of a callback. In a hook of the model, which"
            " trials call too, skip it while `trainer.tuning` is True."
        )
    if trainer.state.status != TrainerStatus.RUNNING:
        raise MisconfigurationException(f"A search needs a running Trainer. {hooks}, or use the `Tuner`.")
    hook = trainer.lightning_module._current_fx_name
    if hook in _INSIDE_A_STEP:
        raise MisconfigurationException(f"A search cannot start from `{hook}`, whose work it would spoil. {hooks}.")
    if hook in _BEFORE_OPTIMIZERS and trainer.state.fn == TrainerFn.FITTING:
        raise MisconfigurationException(f"A search cannot start from `{hook}`, before there are optimizers. {hooks}.")


class _Trial:
    """Holds the loops and loaders of one trial, and runs it."""

    def __init__(self, trainer: "pl.Trainer", cleanup: ExitStack) -> None:
        self._trainer = trainer
        self._cleanup = cleanup
        assert trainer.state.stage is not None
        self.stage = trainer.state.stage
        self.loop: Any = trainer._active_loop

    def load(self, validation: bool = False) -> _TrialLoader:
        """Builds the loader of the stage that is being tuned, or that for validation during ``fit``."""
        loop = self.loop.epoch_loop.val_loop if validation else self.loop
        stage = RunningStage.VALIDATING if validation else self.stage
        self._trainer.state.stage = stage
        loader = _TrialLoader(self._trainer, loop._data_source, stage)
        loop._combined_loader = loader
        self._cleanup.callback(loader.close)
        self._cleanup.callback(_drop_batches, loop)
        loader.prepare()
        self._trainer.state.stage = self.stage
        return loader

    def release(self) -> None:
        """Ends the workers and frees the batches."""
        self._cleanup.close()

    @property
    def model_controls_steps(self) -> bool:
        """Whether it decides itself when the optimizer steps, or how many batches a step takes."""
        model = self._trainer.lightning_module
        takes_iterator = is_param_in_hook_signature(model.training_step, "dataloader_iter", explicit=True)
        return self.stage == RunningStage.TRAINING and (takes_iterator or not model.automatic_optimization)

    def batches_for(self, steps: int) -> int:
        """Returns how many batches ``steps`` steps may take."""
        window = self._trainer.accumulate_grad_batches if self.stage == RunningStage.TRAINING else 1
        return steps * window * (_MAX_BATCHES_PER_STEP if self.model_controls_steps else 1)

    def run(self, steps: Optional[int], after_steps: Callable[[], Any] = lambda: None) -> None:
        """Runs the loop until ``steps`` optimizer steps are done, or its loader ends."""
        if self.stage == RunningStage.TRAINING:
            with torch.inference_mode(False), torch.enable_grad():
                batches = self.loop.run_steps(steps)
                after_steps()
                self._check_progress(batches)
                self.loop.finish()
        else:
            self.loop.run()
            after_steps()
            self._check_progress(self.loop.batch_progress.current.started)

    def _check_progress(self, batches: int) -> None:
        if not batches:
            raise MisconfigurationException(
                f"A trial ran no batch, so it shows nothing. Make sure that the {self.stage.dataloader_prefix}"
                " dataloader yields batches every time, and that no hook skips them while `trainer.tuning` is True."
            )


def _drop_batches(loop: Any) -> None:
    """Frees a loop's batches now.

    The loops refer to each other, so they themselves last until the garbage collector runs.

    """
    loop._data_fetcher = None
    results = getattr(loop, "epoch_loop", loop)._results
    if results is not None:
        results.batch = None
        results.clear()


class _TrialSession:
    """Lets any number of trials run, and restores the run when the context ends.

    Args:
        trainer: A Trainer that is inside a hook.
        with_weights: ``False`` leaves the weights and the optimizers for the caller to restore.

    """

    def __init__(self, trainer: "pl.Trainer", with_weights: bool = True) -> None:
        self._trainer = trainer
        self._with_weights = with_weights
        self._exit = ExitStack()
        self._has_run = False
        self._wrapped = cast(torch.nn.Module, trainer.strategy.model)

    def __enter__(self) -> "_TrialSession":
        trainer = self._trainer
        with ExitStack() as stack:
            store = _OffloadingStore(trainer)
            stack.callback(store.close)
            stack.enter_context(_pause_validation_clock(trainer))
            stack.enter_context(_preserve_ddp_state(trainer))
            stack.enter_context(_preserve_fsdp_state(self._wrapped, store))
            self._state = _RunState(trainer, store, self._with_weights)
            stack.callback(self._state.restore_all)
            stack.callback(_end_failed_step, self._wrapped)
            stack.enter_context(_preserve_device_rng(trainer))
            stack.enter_context(_deduplicate_warnings())
            stack.enter_context(_discard_compiled_graphs())
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exit.__exit__(*exception)

    def clean_up_after_a_failure(self, has_partial_state: bool) -> None:
        """Resets what a step that ran out of memory has left.

        ``has_partial_state`` says that the step failed while the optimizer was making its state.

        """
        _end_failed_step(self._wrapped)
        if has_partial_state:
            self._state.restore(with_weights=True)

    @contextmanager
    def trial(self, callbacks: Sequence["pl.Callback"] = ()) -> Iterator[_Trial]:
        """Gives the Trainer throw-away loops, loggers and callbacks for one trial."""
        trainer = self._trainer
        model = self._trainer.lightning_module
        assert trainer.state.fn is not None
        with ExitStack() as stack:
            if self._has_run:
                self._state.restore(with_weights=False)
            self._has_run = True
            stack.callback(setattr, model, "_current_fx_name", model._current_fx_name)
            if trainer.state.fn == TrainerFn.FITTING and not trainer.training:
                trainer.fit_loop.epoch_loop.val_loop._module_mode.restore(model)  # the modes that training has
            swaps = {
                "_tuning": True,
                "state": replace(trainer.state, stage=_STAGES[trainer.state.fn]),
                "should_stop": False,
                "_loggers": [DummyLogger()] if trainer.loggers else [],
                "_logger_connector": _LoggerConnector(trainer),
                "_micro_batches": trainer._micro_batches and trainer._micro_batches.for_a_trial(),
                "profiler": PassThroughProfiler(),
                **_trial_loops(trainer),
            }
            stack.enter_context(_override_attributes(trainer, **swaps))
            stack.enter_context(_use_callbacks(trainer, callbacks))
            yield _Trial(trainer, stack.enter_context(ExitStack()))


def _trial_loops(trainer: "pl.Trainer") -> dict[str, Any]:
    fn = trainer.state.fn
    assert fn is not None
    if fn == TrainerFn.FITTING:
        return {"fit_loop": _TrialFitLoop(trainer, trainer.fit_loop)}
    name = f"{fn.value}_loop"
    live = getattr(trainer, name)
    loop: Any
    if fn == TrainerFn.PREDICTING:
        loop = _TrialPredictionLoop(trainer, live.inference_mode)
    else:
        loop = _TrialEvaluationLoop(trainer, fn, _STAGES[fn], verbose=False, inference_mode=live.inference_mode)
    loop._data_source = live._data_source
    return {name: loop}


@contextmanager
def _pause_validation_clock(trainer: "pl.Trainer") -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        if hasattr(trainer, "_last_val_time"):
            trainer._last_val_time += time.monotonic() - start


def _deduplicate_warnings() -> AbstractContextManager:
    """Shows each warning once, however many trials give it."""
    show = warnings.showwarning
    shown = set()

    def show_once(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if (category, str(message)) not in shown:
            shown.add((category, str(message)))
            show(message, category, *args, **kwargs)

    return _swap_attribute(warnings, "showwarning", show_once)
