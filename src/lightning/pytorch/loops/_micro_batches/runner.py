# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs a batch by the first of its plans that works, and rolls back each attempt that fails."""

import gc
import math
from collections.abc import Iterator
from typing import Any, Callable, NoReturn, Optional

import torch

from lightning.pytorch.loops._micro_batches.attempt import (
    _AfterStep,
    _Attempt,
    _build_micro_batches,
    _OutOfMemory,
    _run_micro_batches,
    _RunAgain,
    _RunningBatch,
)
from lightning.pytorch.loops._micro_batches.checker import _Checker
from lightning.pytorch.loops._micro_batches.offload import _ModifiedInPlace
from lightning.pytorch.loops._micro_batches.plans import _Plan
from lightning.pytorch.loops._micro_batches.split import _BadSplit, _MicroBatch
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.utilities._compat.ddp import _bypass_ddp
from lightning.pytorch.utilities._compat.torch import _next_hook_id
from lightning.pytorch.utilities._memory import gauge
from lightning.pytorch.utilities._memory.cleanup import _drop_frames, _limit_heap_growth
from lightning.pytorch.utilities._memory.usage import _bytes_in, _describe_memory, _measure_activations
from lightning.pytorch.utilities._ranks.collectives import _before_each_collective
from lightning.pytorch.utilities._state.walk import _list_names

_FINAL_ERRORS = (_OutOfMemory, _BadSplit, _ModifiedInPlace, Warning, StopIteration)  # which no other plan can cure
_BATCH_NORM = (
    "BatchNorm takes its statistics over each micro-batch (put it in eval mode, or use GroupNorm or LayerNorm)"
)
_UNEVEN = (
    "the batches of the combined dataloaders do not divide into the same number of equal micro-batches (give them"
    " sizes with a common divisor)"
)


class _Runner:
    """Runs the batches of one dataloader.

    A subclass lists the plans, and says which errors another attempt may cure.

    """

    is_in_lockstep = True  # all ranks call the step equally often, so it may communicate

    def __init__(self, stage: _Stage) -> None:
        self.stage = stage
        self.checker = _Checker(stage, self.is_in_lockstep)
        self._trainer = stage.trainer
        self._verifies = False  # all of the state before each step, as once a batch has failed
        self._batches = 0
        self._writes_batch = False

    def begin_pass(self) -> None:
        self.stage.begin_pass()
        self._most_data = 0  # that has fitted in this pass

    def run(self, batch: _RunningBatch, attempt: Callable[[], _Attempt], may_probe: bool = True) -> _Attempt:
        """Returns ``attempt()`` for the first plan under which it succeeds.

        ``may_probe`` allows a faster plan than the one that is known to fit.

        """
        self.stage.hook_id = _next_hook_id()
        self.stage.has_undone_hooks = False
        # the second step is the first beside the optimizer's state
        batch.may_fail |= self._batches < 2 or batch.data_size > self._most_data
        batch.begin(with_arrays=self._writes_batch or not self._batches)
        for plan in self._plans(batch, may_probe):
            batch.plan = plan
            if (result := self._try_plan(batch, attempt)) is not None:
                self._finish(batch, result)
                return result
        return self._give_up(batch, batch.error)

    def _plans(self, batch: _RunningBatch, may_probe: bool) -> Iterator[_Plan]:
        """Yields the plans for a batch, each once the one before it has failed."""
        raise NotImplementedError

    def _try_plan(self, batch: _RunningBatch, attempt: Callable[[], _Attempt]) -> Optional[_Attempt]:
        """Returns ``None`` if the batch needs another plan."""
        tracker = self.stage.tracker
        while True:
            batch.start = tracker.capture(verifies=batch.may_fail or self._verifies)
            self._first_hook_id = _next_hook_id()
            replaced = len(tracker.replaced)
            try:
                with torch.set_grad_enabled(torch.is_grad_enabled()):  # the step may fail while it has switched it
                    return attempt()
            except _FINAL_ERRORS:
                raise
            except Exception as error:
                if not self._is_curable(batch, error):
                    self._give_up(batch, error)
                _drop_frames(error)
                batch.error = error
            self._roll_back(batch)
            # it may have failed for an old tensor that the tracker held, and now lets go
            if len(tracker.replaced) == replaced and not self._remove_cause(batch):
                return None

    def _is_curable(self, batch: _RunningBatch, error: Exception) -> bool:
        """Returns whether the batch may succeed in another attempt."""
        return isinstance(error, _RunAgain)

    def _remove_cause(self, batch: _RunningBatch) -> bool:
        """Returns whether the plan itself is not to blame for the failure, so that it is tried again."""
        if isinstance(batch.error, _RunAgain):
            return True
        if batch.is_regrouped:  # the step or the `collate_fn` may need the samples in their order
            self.stage.joiner.can_reorder = False
        return batch.is_regrouped

    def _give_up(self, batch: _RunningBatch, error: Exception) -> NoReturn:
        """Raises the error that ends the run."""
        raise _blame_micro_batch(error, batch)

    def _roll_back(self, batch: _RunningBatch) -> None:
        stage = self.stage
        device = self._trainer.strategy.root_device
        self._learn(batch, has_failed=True)
        gc.collect(1)  # the failed step's cycles are young, and a full collection can cost more than the step
        stage.tracker.verify()
        if lost := stage.restore(batch.start) | batch.restore():
            stage.warn_once(
                f"A batch runs again after a failed attempt, which may have changed {_list_names(lost)}. That could not"
                " be restored."
            )
        del batch.start
        batch.may_fail = True
        self._verifies = True
        _limit_heap_growth(device)  # the rlimit may be new
        gauge._gauge_for(device, self._trainer.num_devices).release()
        while batch.after_roll_back:
            batch.after_roll_back.pop(0)()
        stage.state.retries += 1

    def _learn(self, batch: _RunningBatch, has_failed: bool = False) -> None:
        """Notes what the step has changed, which is then copied before later steps."""
        self.stage.tracker.learn(batch.start, has_failed)
        self._writes_batch = self._writes_batch or batch.was_written()

    def _finish(self, batch: _RunningBatch, result: _Attempt) -> None:
        stage = self.stage
        if stage.has_undone_hooks and _next_hook_id() == self._first_hook_id:
            stage.warn_once(
                "The step registered a hook on a module or a parameter in a failed attempt or in the check of the step."
                " That was undone, and the step has not registered it again. Register it before the step, for example"
                " in `setup`."
            )
        self._learn(batch)
        self._batches += 1
        self._most_data = max(self._most_data, batch.data_size)
        result.updates.join(stage.joiner, result.micro_batches)
        batch.put_together()
        batch.after_roll_back.clear()

    def run_step(self, batch: _RunningBatch, after_step: Optional[_AfterStep] = None) -> _Attempt:
        """Calls the step on the batch or its micro-batches, as the plan says, and ``after_step`` with each output."""
        stage = self.stage
        batch.sizes = set()
        batch.is_regrouped = False
        stage.inner_size = stage.state.fixed or batch.plan.size
        is_split = batch.plan.size is not None and not stage.state.uses_in_parts

        def step(data: Any) -> Any:
            return self._call_step(batch, batch.micro_batch_on_device(data) if is_split else batch.whole())

        attempt = _run_micro_batches(stage, self._micro_batches(batch, is_split), step, after_step)
        if len(attempt.micro_batches) > 1:
            self._review(batch, attempt)
        return attempt

    def _call_step(self, batch: _RunningBatch, data: Any) -> Any:
        return batch.step(data)

    def _review(self, batch: _RunningBatch, attempt: _Attempt) -> None:
        """Warns if the micro-batches that have just run may not give the whole batch's result."""
        self.checker.warn(self.checker.review(batch, attempt))

    def _micro_batches(self, batch: _RunningBatch, is_split: bool) -> list[_MicroBatch]:
        stage = self.stage
        if not is_split:
            is_weighed = stage.has_weights and stage.is_training
            return [_MicroBatch(None, 1, stage.weigh(batch.before_transfer()) if is_weighed else 1.0)]
        samples = batch.take_apart()
        size: Any = batch.plan.size
        has_batch_norm = stage.has_batch_norm
        batch.has_uneven_lengths = bool(samples.lengths)
        batch.is_regrouped = stage.joiner.can_reorder and batch.has_uneven_lengths and not has_batch_norm
        # BatchNorm cannot train on one sample
        selections: list[Any] = samples.split(size, min(size, 2) if has_batch_norm else 1, batch.is_regrouped)
        if self._trainer.predicting and not stage.joiner.rules and len({each.count for each in selections}) == 1:
            # micro-batches of two sizes show which dimension of an output runs over the samples
            selections[-1:] = selections[-1].split(math.ceil(selections[-1].count / 2))
        batch.sizes = {each.count for each in selections}
        differences = self.checker.result.differences
        if has_batch_norm:
            differences["BatchNorm"] = _BATCH_NORM
        if not samples.is_split_evenly(len(selections)):
            differences["loaders"] = _UNEVEN
        if "ranks" in differences:  # the step may hang, so the warning cannot wait
            self.checker.warn()
        return _build_micro_batches(stage, selections, batch.is_regrouped)

    def describe_memory(self, batch: _RunningBatch) -> str:
        """Measures the forward pass of one micro-batch without a trace, and says what takes the memory."""

        def stop(*_: Any) -> NoReturn:
            raise _RunAgain

        trainer = self._trainer
        state = self.stage.tracker.capture()
        batch.plan = _Plan(batch.plan.size)
        batch.failures = []
        with _measure_activations() as activations, _bypass_ddp(trainer.strategy), _before_each_collective(stop):
            if self.stage.reads_terms:
                with torch.enable_grad():
                    self.run_step(batch, stop)
        state.restore()
        model = trainer.lightning_module
        return _describe_memory(model, trainer.optimizers, _bytes_in(batch.on_host), sum(activations.values()))


def _blame_micro_batch(error: Exception, batch: _RunningBatch) -> Exception:
    """Adds to an error's message that it has come from a micro-batch, if it has, and keeps its type."""
    if batch.sizes:
        note = (
            f"This came from a micro-batch of {' or '.join(map(str, sorted(batch.sizes)))} samples. If the step needs"
            " other micro-batches, give `micro_batch_size` a size that it accepts, or override `split_batch`."
        )
        has_message = len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError)
        error.args = (f"{error.args[0]}\n{note}",) if has_message else (*error.args, note)
    return error
