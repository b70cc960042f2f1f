# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs a batch by its plan, and when that fails, rolls the attempt back and runs it by another."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from itertools import compress
from typing import Any, Callable, NoReturn, Optional

import torch

from lightning.fabric.utilities.rank_zero import rank_prefixed_message
from lightning.pytorch.loops._micro_batches.attempt import (
    _AfterStep,
    _Attempt,
    _build_parts,
    _Job,
    _OutOfMemory,
    _run_parts,
    _RunAgain,
    _StayWhole,
)
from lightning.pytorch.loops._micro_batches.check import _COMMUNICATES
from lightning.pytorch.loops._micro_batches.checker import _Checker
from lightning.pytorch.loops._micro_batches.guards import _tensor_nodes, _watch_iterators
from lightning.pytorch.loops._micro_batches.offload import _ModifiedInPlace
from lightning.pytorch.loops._micro_batches.planner import _Planner
from lightning.pytorch.loops._micro_batches.plans import _Plan
from lightning.pytorch.loops._micro_batches.split import _BadSplit, _Part
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.utilities._collectives import _before_each_collective
from lightning.pytorch.utilities._compat.ddp import _bypass_ddp
from lightning.pytorch.utilities._compat.torch import _next_hook_id, _tensor_version
from lightning.pytorch.utilities._memory import gauge
from lightning.pytorch.utilities._memory.errors import _drop_frames, _is_out_of_memory, _may_be_out_of_memory
from lightning.pytorch.utilities._memory.heap import _limit_heap_growth
from lightning.pytorch.utilities._memory.onednn import _onednn_is_stuck, _turn_onednn_off
from lightning.pytorch.utilities._memory.usage import _bytes_in, _describe_memory, _measure_activations
from lightning.pytorch.utilities._state.serialize import _fingerprint
from lightning.pytorch.utilities._state.walk import _list_names, _Node

log = logging.getLogger(__name__)

_FINGERPRINT_ITEMS = 1024
_FINAL_ERRORS = (_OutOfMemory, _BadSplit, Warning, StopIteration)  # which no other plan can cure
_BATCH_NORM = (
    "BatchNorm takes its statistics over each micro-batch (put it in eval mode, or use GroupNorm or LayerNorm)"
)
_UNEVEN = (
    "the batches of the combined dataloaders do not divide into the same number of equal parts (give them sizes with a"
    " common divisor)"
)


class _Failure(Enum):
    """Says why an attempt has failed, where another one may succeed."""

    MEMORY = auto()
    SAVINGS = auto()  # the step does not work with recomputing or offloading
    PARTS = auto()  # or with these parts
    UNCERTAIN = auto()  # the micro-batches may not give the whole batch's result
    OTHER = auto()  # nothing is wrong with the plan


class _Runner:
    """Runs the batches of one dataloader.

    ``name`` is such as ``"train"`` or ``"val1"``.

    """

    def __init__(self, stage: _Stage, name: str) -> None:
        self.stage = stage
        self.checker = _Checker(stage)
        self._planner = _Planner(stage, self.checker)
        self._trainer = stage.trainer
        self._name = name
        self._has_failed = False  # once a batch has, any may
        self._batches = 0
        self._most_data = 0  # that has fitted in this pass
        self._writes_batch = False

    def begin_pass(self) -> None:
        self.stage.begin_pass()
        self._most_data = 0
        if self.stage.fixed is None:  # the holes that a failed attempt leaves would be too small for the optimizer
            _limit_heap_growth(self._trainer.strategy.root_device)

    def run(self, job: _Job, attempt: Callable[[], _Attempt], may_probe: bool = True) -> _Attempt:
        """Returns ``attempt()`` for the first plan of the job under which it succeeds."""
        stage = self.stage
        stage.hook_id = _next_hook_id()
        stage.has_undone_hooks = False
        # the second step is the first beside the optimizer's state
        job.may_fail |= self._batches < 2 or job.batch.data_size > self._most_data
        job.batch.begin(with_arrays=self._writes_batch or not self._batches)
        job.plan = self._planner.plan(job, may_probe)
        while True:
            job.start = stage.tracker.capture(verifies=job.may_fail or stage.is_manual or self._has_failed)
            hook_id = _next_hook_id()
            replaced = len(stage.tracker.replaced)
            try:
                with torch.set_grad_enabled(torch.is_grad_enabled()):  # the step may fail while it has switched it
                    result = attempt()
                break
            except Exception as error:
                if (failure := self._classify(error, job)) is None:
                    self._raise_unplanned(error, job)
                _drop_frames(error)
                cause = error
            self._roll_back(job)
            if len(stage.tracker.replaced) == replaced:  # or it may have failed for an old tensor that was held for it
                job.plan = self._next_plan(job, failure, cause)
        self._finish(job, result, has_lost_hooks=stage.has_undone_hooks and _next_hook_id() == hook_id)
        return result

    def _classify(self, error: Exception, job: _Job) -> Optional[_Failure]:
        """Returns ``None`` for an error that ends the run."""
        if isinstance(error, (*_FINAL_ERRORS, _ModifiedInPlace)) or self.stage.is_sharded:
            return None
        if isinstance(error, _StayWhole):
            return _Failure.UNCERTAIN
        if isinstance(error, _RunAgain):
            return _Failure.OTHER
        if _is_out_of_memory(error) or _may_be_out_of_memory(error):
            return _Failure.MEMORY if self.stage.fixed is None else None
        if self._planner.may_blame_savings(job):
            return _Failure.SAVINGS
        return _Failure.PARTS if self._planner.may_blame_parts(job) else None

    def _roll_back(self, job: _Job) -> None:
        stage = self.stage
        device = self._trainer.strategy.root_device
        assert job.start is not None
        self._learn(job, has_failed=True)
        gc.collect(1)  # the failed step's cycles are young, and a full collection can cost more than the step
        stage.tracker.verify()
        if lost := stage.restore(job.start) | job.batch.restore():
            stage.warn_once(
                f"A batch runs again after a failed attempt, which may have changed {_list_names(lost)}. That could not"
                " be put back."
            )
        job.start = None
        job.may_fail = True
        self._has_failed = True
        _limit_heap_growth(device)  # the rlimit may be new
        gauge._gauge_for(device, self._trainer.num_devices).release()
        while job.after_roll_back:
            job.after_roll_back.pop(0)()
        stage.state.retries += 1

    def _learn(self, job: _Job, has_failed: bool = False) -> None:
        assert job.start is not None
        self.stage.tracker.free_replaced(job.start)
        self.stage.tracker.learn(job.start, has_failed)
        self._writes_batch = self._writes_batch or job.batch.was_written()

    def _next_plan(self, job: _Job, failure: _Failure, error: Exception) -> _Plan:
        job.failures.append(self._describe(job.plan) + ("" if failure is _Failure.MEMORY else f" ({error!r:.200})"))
        if failure is _Failure.OTHER:
            return job.plan
        if failure is _Failure.UNCERTAIN:
            return self._planner.plan(job, may_probe=False)
        if failure is _Failure.SAVINGS:
            self._planner.drop_savings(job)
            return job.plan
        if failure is _Failure.PARTS:
            return self._planner.after_rejection(job, _blame_part(error, job))
        if not _is_out_of_memory(error) and _onednn_is_stuck():
            _turn_onednn_off("Give `micro_batch_size` a fixed value in a new process to keep it.")
            if job.plan.size == 1:
                return job.plan
        return self._planner.after_out_of_memory(job) or self._give_up(job, error)

    def _finish(self, job: _Job, result: _Attempt, has_lost_hooks: bool) -> None:
        stage = self.stage
        if stage.fixed is not None and job.refusal is not None and not stage.state.uses_in_parts:
            raise job.refusal
        if has_lost_hooks:
            stage.warn_once(
                "The step registered a hook on a module or a parameter in a failed attempt or in the check of the step."
                " That was undone, and the step has not registered it again. Register it before the step, for example"
                " in `setup`."
            )
        self._learn(job)
        self._batches += 1
        self._most_data = max(self._most_data, job.batch.data_size)
        if len(result.parts) > 1:
            result.updates.join(stage.joiner, result.parts)
        job.batch.put_together()
        if stage.fixed is None:
            limit = stage.state.limit
            self._planner.passed(job)
            self._report(job, limit)

    def run_parts(self, job: _Job, after_step: Optional[_AfterStep] = None) -> _Attempt:
        """Runs the job by its plan, and calls ``after_step`` with each part's output."""
        stage = self.stage
        recomputes, offloads = self._planner.savings(job.plan)
        is_split = job.plan.size is not None and not stage.state.uses_in_parts
        parts = self._parts(job, job.plan.size if is_split else None)
        stage.inner_size = stage.fixed or job.plan.size
        watches = (
            [self._warn_of_repeated_effects(job)]
            if job.failures and not (is_split and stage.state.prefers_whole)
            else []
        )

        def step(part: Any) -> Any:
            with watches.pop() if watches else nullcontext():
                return job.step(job.batch.part_on_device(part) if is_split else job.batch.whole())

        with ExitStack() as stack:
            stack.callback(setattr, stage, "is_split", False)
            stage.is_split = is_split
            if recomputes:
                stack.enter_context(self._planner.recompute.applied())
            if offloads:
                stack.enter_context(self._planner.offload.applied())
            reads_loss = len(parts) > 1 and stage.is_training and not stage.is_sharded
            attempt = _run_parts(stage, parts, step, after_step, is_split and stage.joiner.counts_targets, reads_loss)
        if len(parts) > 1:
            is_last_resort = stage.state.prefers_whole
            reason = self.checker.review(job, attempt)
            if stage.is_training and stage.fixed is None and stage.state.prefers_whole and not is_last_resort:
                raise _StayWhole(reason or "")
            self.checker.warn(reason)
        return attempt

    def _parts(self, job: _Job, size: Optional[int]) -> list[_Part]:
        stage = self.stage
        trainer = self._trainer
        job.part_sizes = set()
        job.is_regrouped = False
        if size is None:
            is_weighed = stage.has_weights and stage.is_training and not stage.is_manual
            parts = [_Part(None, 1, stage.weigh(job.batch.before_transfer()) if is_weighed else 1.0)]
        else:
            samples = job.batch.take_apart()
            has_batch_norm = stage.has_batch_norm
            job.has_uneven_lengths = bool(samples.lengths)
            job.is_regrouped = stage.joiner.can_reorder and not has_batch_norm and job.has_uneven_lengths
            selections: list[Any] = list(samples.split(size, 2 if has_batch_norm and size > 1 else 1, job.is_regrouped))
            if trainer.predicting and not stage.joiner.rules and len({each.count for each in selections}) == 1:
                # parts of two sizes show which dimension of an output runs over the samples
                selections[-1:] = selections[-1].split(math.ceil(selections[-1].count / 2))
            job.part_sizes = {each.count for each in selections}
            findings = self.checker.result.findings
            findings.update({"BatchNorm": _BATCH_NORM} if has_batch_norm else {})
            findings.update({} if samples.is_split_evenly(len(selections)) else {"loaders": _UNEVEN})
            if len(selections) > 1 and "ranks" in findings:  # the step may hang
                self.checker.warn()
            parts = _build_parts(stage, selections, job.is_regrouped)
        if stage.is_sharded:
            count = torch.tensor(len(parts), device=trainer.strategy.root_device)
            if len(set(trainer.strategy.all_gather(count).tolist())) > 1:
                raise ValueError(
                    "The ranks of a sharded model split this batch into different numbers of micro-batches, and would"
                    " wait for each other for ever. Give them batches of one size, for example with `drop_last=True`."
                )
        return parts

    @contextmanager
    def _warn_of_repeated_effects(self, job: _Job) -> Iterator[None]:
        """Warns if a step that runs again writes to what is not put back, draws from an iterator or communicates."""
        stage = self.stage
        assert job.start is not None
        restored = job.start.restorable_arrays()
        nodes = [node for node in stage.tracker.nodes() if node.path not in restored]
        tensors = [node for node in _tensor_nodes(nodes) if id(node.value) not in job.restored_parameters]
        before = list(map(_marks, tensors))
        changed = self.checker.result.changed & {node.path for node in tensors}
        warn = partial(stage.warn_once, f"A batch runs again after memory has run out, and {_COMMUNICATES}.")
        is_alone = stage.fixed is None and self._trainer.world_size > 1 and not stage.is_manual
        with _watch_iterators(nodes, changed.add), _before_each_collective(warn) if is_alone else nullcontext():
            yield
        for node, (values, version) in zip(tensors, before):
            new_values, new_version = _marks(node)
            # a write that raises the version of a buffer would have been noticed in the failed attempt
            if new_values != values and (new_version == version or isinstance(node.value, torch.nn.Parameter)):
                changed.add(node.path)
        if changed:
            stage.warn_once(
                f"The step changes {_list_names(changed)}, and ran again after memory had run out. Parameters and"
                " iterators are not put back, so that change may have been made twice. Move it to a batch hook, such as"
                " `on_train_batch_start`."
            )

    def _describe(self, plan: _Plan) -> str:
        savings = list(compress(("activation checkpointing", "offloading"), self._planner.savings(plan)))
        name = "the whole batch" if plan.size is None else f"parts of {plan.size}"
        return f"{name} with {' and '.join(savings)}" if savings else name

    def _raise_unplanned(self, error: Exception, job: _Job) -> NoReturn:
        size = self.stage.fixed
        if size is not None and job.refusal is not None and not self.stage.state.uses_in_parts:
            raise job.refusal from error
        if size is not None and _is_out_of_memory(error):
            raise _OutOfMemory(
                f"Micro-batches of {size if job.plan.size else min(size, job.batch.likely_count)} ran out of memory."
                " Lower `micro_batch_size`, or set it to 'auto'."
            ) from error
        raise _blame_part(error, job) if job.part_sizes and not isinstance(error, _FINAL_ERRORS) else error

    def _give_up(self, job: _Job, error: Exception) -> NoReturn:
        stage = self.stage
        if job.refusal is not None:
            raise job.refusal from error
        if not _is_out_of_memory(error):
            raise error
        cause = "One sample alone runs out of memory, so no `micro_batch_size` can help."
        if stage.is_training and job.plan.size is None and job.batch.likely_count > 1:
            how = "Manual optimization" if stage.is_manual else "`micro_batch_size='whole'`"
            cause = f"The whole batch runs out of memory. {how} never splits it, so lower the batch size."
        if stage.is_training and not self._planner.recompute:
            cause += " The model has no repeated blocks for activation checkpointing."
        raise _OutOfMemory(f"{cause} Tried: {'; '.join(job.failures)}. {self.describe_memory(job)}") from error

    def describe_memory(self, job: _Job) -> str:
        """Measures the forward pass of one part without a trace, and says what takes the memory."""

        def stop(*_: Any) -> NoReturn:
            raise _RunAgain

        trainer = self._trainer
        model = trainer.lightning_module
        state = self.stage.tracker.capture()
        job.plan = _Plan(job.plan.size)
        job.failures = []
        with _measure_activations() as activations, _bypass_ddp(trainer.strategy), ExitStack() as stack:
            if trainer.world_size > 1:
                stack.enter_context(_before_each_collective(stop))
            if self.stage.is_training and not self.stage.is_sharded:
                with torch.enable_grad():
                    self.run_parts(job, stop)
        state.restore()
        return _describe_memory(model, trainer.optimizers, _bytes_in(job.batch.on_host), sum(activations.values()))

    def _report(self, job: _Job, earlier_limit: Optional[int]) -> None:
        """Tells the user and the loggers how batches now run."""
        state = self.stage.state
        recomputes, offloads = self._planner.savings(job.plan)
        if recomputes and self._planner.recompute.used and self.stage.is_new("recompute"):
            blocks = len(self._planner.recompute.used)
            self._log_info(f"To fit the batch, the activations of {blocks} blocks are now recomputed.")
        if offloads and self.stage.is_new("offload"):
            size = self._planner.offload.moved_bytes / 2**20
            self._log_info(f"To fit the batch, {size:,.1f} MiB of activations are now offloaded in each step.")
        if (state.retries == 0 and not state.sizes) or (state.in_use, state.retries) == state.reported:
            return
        has_retried = state.reported is None or state.reported[1] != state.retries
        if state.limit not in (None, earlier_limit) and (has_retried or state.sizes.has_one_class):
            self._log_info(f"The micro-batch size for {self._trainer.state.stage.value} is now {state.limit}.")  # type: ignore[union-attr]
        state.reported = (state.in_use or 0, state.retries)
        prefix = "" if self._name == "train" else f"{self._name}_"
        values = dict(zip((f"{prefix}micro_batch_size", f"{prefix}micro_batch_retries"), map(float, state.reported)))
        for logger in self._trainer.loggers:
            logger.log_metrics(values, step=self._trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _log_info(self, message: str) -> None:
        log.info(rank_prefixed_message(message, self._trainer.global_rank if self._trainer.world_size > 1 else None))


def _marks(node: _Node) -> tuple[int, int]:
    """Returns a fingerprint of a tensor's values, and its version."""
    return _fingerprint(node.value, _FINGERPRINT_ITEMS), 0 if node.value.is_inference() else _tensor_version(node.value)


def _blame_part(error: Exception, job: _Job) -> Exception:
    """Adds to the error's message that it has come from a part, and keeps its type."""
    note = (
        f"This came from a micro-batch of {' or '.join(map(str, sorted(job.part_sizes)))} samples. If the step needs"
        " other parts, give `micro_batch_size` a size that it accepts, or override `split_batch`."
    )
    has_message = len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError)
    error.args = (f"{error.args[0]}\n{note}",) if has_message else (*error.args, note)
    return error
