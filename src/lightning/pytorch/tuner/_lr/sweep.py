# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs the trial of a learning rate search: one optimizer step at each learning rate."""

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

import torch
from torch.optim import Optimizer
from typing_extensions import override

from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.tuner._lr.apply import _lr_is_rising, _set_lr
from lightning.pytorch.tuner._lr.curve import _UNSTEADY_STEPS, _RunningMean
from lightning.pytorch.tuner._trial.data import _BatchRequest
from lightning.pytorch.tuner._trial.run_state import _needs_checkpoint, _restore_through_checkpoint
from lightning.pytorch.tuner._trial.session import _check_may_search, _TrialSession
from lightning.pytorch.utilities._compat.torch import _accepts_step_hooks
from lightning.pytorch.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    import lightning.pytorch as pl


class _Sweep(Callback):
    """Sets the next learning rate before each step, and records the smoothed loss."""

    def __init__(self, plan: list[float], ratios: list[float], threshold: Optional[float], bar: Tqdm) -> None:
        self._plan = plan
        self._relative_lrs = ratios
        self._threshold = threshold
        self._bar = bar
        self.lrs: list[float] = []
        self.losses: list[float] = []
        self._window: list[float] = []
        self._step_before = 0
        self._mean = _RunningMean()
        self._best = math.inf

    @override
    def on_train_batch_start(self, trainer: "pl.Trainer", *_: Any) -> None:
        self._step_before = trainer.global_step
        self._set_lrs(trainer.optimizers[0])

    def _set_lrs(self, optimizer: Optimizer) -> None:
        for group, ratio in zip(optimizer.param_groups, self._relative_lrs):
            _set_lr(group, self._plan[len(self.lrs)] * ratio)

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Overrides a warm-up that has set the learning rate by hand, as the optimizer's pre-step hook."""
        self._set_lrs(optimizer)
        closure = kwargs.get("closure")

        def closure_then_set_lrs() -> Any:
            loss = closure()  # type: ignore[misc]
            self._set_lrs(optimizer)  # the step and its hooks run in there
            return loss

        return args, kwargs if closure is None else {**kwargs, "closure": closure_then_set_lrs}

    @override
    def on_train_batch_end(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", outputs: Any, *_: Any) -> None:
        if outputs and outputs.get("loss") is not None:  # the loop has divided it by the window's length
            self._window.append(float(outputs["loss"]) * trainer.accumulate_grad_batches)
        if trainer.global_step == self._step_before:
            return
        self.lrs.append(self._plan[len(self.lrs)])
        self._bar.update()
        window = torch.tensor([sum(self._window), len(self._window)], device=pl_module.device)
        total, count = trainer.strategy.reduce(window, reduce_op="sum").tolist()
        self._window.clear()
        self.losses.append(self._mean.add(total / count) if count else math.nan)
        # above the best loss by `threshold - 1` times its size, which also holds for a negative loss
        limit = math.inf if self._threshold is None else self._best + (self._threshold - 1) * abs(self._best)
        if len(self.losses) <= _UNSTEADY_STEPS and not math.isnan(self.losses[-1]):
            self._best = math.inf  # one lucky batch would make the usual loss look like divergence
        self._best = min(self._best, self.losses[-1])
        is_done = self.losses[-1] > limit or len(self.lrs) == len(self._plan)
        trainer.should_stop = trainer.strategy.broadcast(is_done)


class _SweepResult(NamedTuple):
    results: dict[str, list[float]]
    last_batch_idx: int
    is_warming_up: bool  # the run's own schedule is raising the learning rate at present


def _check_may_sweep(trainer: "pl.Trainer") -> None:
    _check_may_search(trainer)
    if len(trainer.optimizers) != 1 or trainer.state.fn != "fit":
        raise MisconfigurationException(
            f"The learning rate finder only works with single optimizer during `fit`, and there are"
            f" {len(trainer.optimizers)}. Return one from `configure_optimizers()` for the search."
        )


def _sweep(
    trainer: "pl.Trainer", lrs: list[float], ratios: list[float], early_stop_threshold: Optional[float]
) -> _SweepResult:
    with ExitStack() as stack:
        if needs_checkpoint := _needs_checkpoint(trainer):
            stack.enter_context(_restore_through_checkpoint(trainer))
        is_quiet = trainer.progress_bar_callback is None or not trainer.is_global_zero
        bar = stack.enter_context(Tqdm(desc="Finding best initial lr", total=len(lrs), disable=is_quiet))
        sweep = _Sweep(lrs, ratios, early_stop_threshold, bar)
        session = stack.enter_context(_TrialSession(trainer, with_weights=not needs_checkpoint))
        trial = stack.enter_context(session.trial([sweep]))
        if _accepts_step_hooks(optimizer := trainer.optimizers[0]):
            stack.enter_context(optimizer.register_step_pre_hook(sweep.before_step))
        is_rising = _lr_is_rising(trainer)
        batches_before = trial.loop.epoch_loop.batch_progress.total.ready
        trial.load().serve(_BatchRequest(trial.batches_for(len(lrs)), full_only=False))
        trial.run(len(lrs))
        last_batch_idx = trial.loop.total_batch_idx - batches_before
    results = trainer.strategy.broadcast({"lr": sweep.lrs, "loss": sweep.losses})
    return _SweepResult(results, last_batch_idx, is_rising)
