# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs a batch whole or in parts, and tries again in a way that takes less memory when memory runs out."""

import gc
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Optional, TypeVar

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.optim import Optimizer

from lightning.fabric.utilities.rank_zero import rank_prefixed_message
from lightning.pytorch.loops.optimization._micro.attribute_guard import _watch_iterators
from lightning.pytorch.loops.optimization._micro.held_logs import _HeldLogs
from lightning.pytorch.loops.optimization._micro.joining import _Joiner
from lightning.pytorch.loops.optimization._micro.metric_updates import _MetricUpdates
from lightning.pytorch.loops.optimization._micro.options import _is_sharded, _mentions_in_parts
from lightning.pytorch.loops.optimization._micro.part_size import _PartSize, _PartSizes
from lightning.pytorch.loops.optimization._micro.parts import _Batch, _CannotSplit, _has_data_hook, _Part, _Samples
from lightning.pytorch.loops.optimization._micro.recompute import _BlockRecompute
from lightning.pytorch.loops.optimization._micro.step_check import _COMMUNICATES, _CheckResult, _StepCheck
from lightning.pytorch.loops.optimization._micro.weight_guard import _list_names, _parameter_fingerprints
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._collator import _Collator
from lightning.pytorch.utilities._collectives import _before_each_collective
from lightning.pytorch.utilities._free_names import _overrides
from lightning.pytorch.utilities._memory import gauge
from lightning.pytorch.utilities._memory.errors import _drop_frames, _is_out_of_memory, _may_be_out_of_memory
from lightning.pytorch.utilities._memory.heap import _limit_heap_growth
from lightning.pytorch.utilities._memory.onednn import _onednn_is_stuck, _turn_onednn_off
from lightning.pytorch.utilities._snapshot.hooks import _Hooks
from lightning.pytorch.utilities._snapshot.model import _training_batch_norms
from lightning.pytorch.utilities._snapshot.undo import _Undo
from lightning.pytorch.utilities._snapshot.undo_state import _State
from lightning.pytorch.utilities._torch_internals import _next_hook_id, _uses_cuda_graphs
from lightning.pytorch.utilities.warnings import MicroBatchWarning

if TYPE_CHECKING:
    import lightning.pytorch as pl

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_REMEDIES = "Try lower `precision`, a smaller model, a sharding strategy, or a device with more free memory"
_BATCH_NORM = (
    "BatchNorm takes its statistics over each micro-batch (put it in eval mode, or use GroupNorm or LayerNorm)"
)
_DEFAULT_HOOKS = ("Callback.", "ModelHooks.", "LightningModule.")


class _Plan(NamedTuple):
    """Says how to run one batch."""

    size: Optional[int] = None  # of the parts, or `None` for the whole batch
    recomputes: bool = False

    def at_most(self, other: "_Plan") -> "_Plan":
        """Returns a plan that takes no more memory than either."""
        return _Plan(min(filter(None, (self.size, other.size)), default=None), self.recomputes or other.recomputes)


@dataclass
class _Job:
    """A batch, the step that it is for, and how it last ran."""

    batch: _Batch
    step: Callable[[Any], Any]  # without a backward pass
    start: Optional[_State] = None  # the state before it, where it may have to run again
    plan: _Plan = _Plan()
    attempts: int = 0


class _Attempt(NamedTuple):
    """Holds the parts of a batch that has run, their outputs, and what they logged."""

    parts: list[_Part]
    outputs: list[Any]
    logs: _HeldLogs


@dataclass
class _StageState:
    """Holds all that decides how a stage runs its next batches, for ``ExactResume``."""

    fixed: Optional[int]
    joiner: Optional[_Joiner]
    sizes: _PartSizes
    limit: Optional[int]
    in_use: Optional[int]
    recompute_from: float
    retries: int
    inner_samples: int
    uses_in_parts: bool
    reported: Optional[tuple[int, int]]


class _OutOfMemory(torch.cuda.OutOfMemoryError):
    """Memory has run out where smaller parts cannot help."""


class _Stage:
    """Runs the batches of one dataloader.

    Args:
        trainer: The running Trainer.
        name: Such as ``"train"`` or ``"val1"``.
        fixed: The size of the parts, or ``None`` to find it.
        saved: The size that was in use when the checkpoint was saved.

    """

    def __init__(self, trainer: "pl.Trainer", name: str, fixed: Optional[int], saved: Optional[int] = None) -> None:
        self.trainer = trainer
        self.name = name
        self.fixed = fixed
        self.sizes = _PartSizes(saved)
        self.limit = saved  # of the latest batch's parts, once memory has run out
        self.in_use = fixed or saved
        self.recompute_from = math.inf  # the amount of data from which a batch's activations are recomputed
        self.retries = 0
        self.inner_size = fixed  # for `in_parts`
        self.inner_samples = 0  # the most that a call of `in_parts` has had
        self._reported: Optional[tuple[int, int]] = None
        self.forget_model()

    @property
    def runs_alone(self) -> bool:
        """Whether this rank may split or repeat a step without the other ranks doing so."""
        return self.fixed is None and self.trainer.world_size > 1

    @property
    def joiner(self) -> _Joiner:
        """Has no rules until the step has been checked."""
        return (self.verdict or _CheckResult()).joiner

    def forget_model(self) -> None:
        self.verdict: Optional[_CheckResult] = None
        self.uses_in_parts = False  # the step calls `in_parts`
        self.has_checked_zero_grad = False
        self._saved_joiner: Optional[_Joiner] = None
        self._undo: Optional[_Undo] = None
        self._hooks = _Hooks()
        self._blocks: Optional[_BlockRecompute] = None
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_undo": None, "_hooks": _Hooks(), "_blocks": None}

    def begin_pass(self) -> None:
        """Hooks may have changed the model since the last one."""
        model = self.trainer.lightning_module
        self._undo = None
        self._hooks = _Hooks()
        self.has_weights = _overrides(model, "micro_batch_weight") and not self.trainer.predicting
        self.has_transfer_hook = _has_data_hook(self.trainer, "on_after_batch_transfer")
        self.has_zero_grad_hook = _has_hook(self.trainer, "on_before_zero_grad", "optimizer_zero_grad")
        self.has_backward_hook = _has_hook(self.trainer, "on_before_backward", "backward", "on_after_backward")
        if self.fixed is None:  # the holes that a failed attempt leaves would be too small for the optimizer's step
            _limit_heap_growth(self.trainer.strategy.root_device)

    def new_undo(self, optimizers: Iterable[Optimizer]) -> _Undo:
        """Of ``optimizers``, it covers the learning rates and other options."""
        trainer = self.trainer
        model = trainer.lightning_module
        owners = (trainer.datamodule, *(config.scheduler for config in trainer.lr_scheduler_configs))
        dicts = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
        dicts += [group for optimizer in optimizers for group in optimizer.param_groups]
        dicts += [model.hparams] if isinstance(model.hparams, dict) else []
        with_attributes = not _is_sharded(trainer)  # a sharded model keeps its bookkeeping in its modules' attributes
        return _Undo(
            model.modules(), dicts, trainer.strategy.root_device, with_attributes, self._hooks, trainer.callbacks
        )

    @property
    def undo(self) -> _Undo:
        if self._undo is None:
            # another optimizer may note in its groups that it has changed the parameters, as schedule-free ones do
            torchs = [each for each in self.trainer.optimizers if type(each).__module__.startswith("torch.optim.")]
            self._undo = self.new_undo(torchs)
        return self._undo

    def weigh(self, batch: Any) -> float:
        weight = float(call._call_lightning_module_hook(self.trainer, "micro_batch_weight", batch))
        if not 0 <= weight < math.inf:
            raise ValueError(f"`micro_batch_weight` must return a finite number of at least 0, got {weight}.")
        return weight

    def part_of(self, samples: _Samples, is_regrouped: bool = False) -> _Part:
        batch = samples.build()
        weight = self.weigh(batch) if self.has_weights and batch is not None else samples.count
        return _Part(batch, samples.count, weight, samples.indices[0] if is_regrouped else None)  # type: ignore[union-attr]

    def to_device(self, part: _Part) -> Any:
        batch = part.batch
        part.batch = None
        return call._call_strategy_hook(self.trainer, "batch_to_device", batch, dataloader_idx=self._dataloader_idx)

    def _parts(self, batch: _Batch, size: Optional[int]) -> list[_Part]:
        trainer = self.trainer
        if size is None or self.uses_in_parts:
            weight = self.weigh(batch.whole) if self.has_weights and trainer.training else 1.0
            parts = [_Part(batch.whole, 1, weight)]
        else:
            assert self.verdict is not None
            samples = batch.samples
            has_batch_norm = bool(_training_batch_norms(self.undo.modules))
            by_length = self.verdict.joiner.can_reorder and not has_batch_norm and bool(samples.lengths)
            selections = samples.split(size, 2 if has_batch_norm and size > 1 else 1, by_length)
            self._warn_of_parts(samples, len(selections), has_batch_norm)
            parts = [self.part_of(selection, by_length) for selection in selections]
            parts = [part for part in parts if part.batch is not None]  # a `collate_fn` may drop all of its samples
        if _is_sharded(trainer):
            count = torch.tensor(len(parts), device=trainer.strategy.root_device)
            if len(set(trainer.strategy.all_gather(count).tolist())) > 1:
                raise ValueError(
                    "The ranks of a sharded model split this batch into different numbers of micro-batches, and would"
                    " wait for each other for ever. Give them batches of one size, for example with `drop_last=True`."
                )
        return parts

    def _warn_of_parts(self, samples: _Samples, count: int, has_batch_norm: bool) -> None:
        assert self.verdict is not None
        findings = [*self.verdict.findings, *[_BATCH_NORM] * has_batch_norm]
        if not samples.is_split_evenly(count):
            findings.append(
                "the batches of the combined dataloaders do not divide into the same number of equal parts (give them"
                " sizes with a common divisor)"
            )
        if count > 1:
            self._warn_of_findings(findings)

    def _warn_of_findings(self, findings: list[str]) -> None:
        if new := [finding for finding in findings if finding not in self._warned]:
            self._warned.update(new)
            step = f"{self.trainer.state.stage.value} step"  # type: ignore[union-attr]
            message = f"In micro-batches, the {step} may not give the whole batch's result: {'; '.join(new)}."
            warnings.warn(message, MicroBatchWarning, stacklevel=1)

    def run_parts(self, job: _Job, after_step: Optional[Callable[[Any, _Part, list[_Part]], None]] = None) -> _Attempt:
        """Runs the job by its plan, and calls ``after_step`` with each part's output."""
        self._dataloader_idx = job.batch.dataloader_idx
        self.inner_size = self.fixed or job.plan.size
        job.attempts += 1
        with self._recompute.applied() if job.plan.recomputes else nullcontext():
            parts = self._parts(job.batch, job.plan.size)
            is_split = len(parts) > 1
            ran = _Attempt(parts, [], _HeldLogs(self.trainer._results, self.undo.modules if is_split else ()))
            updates = _MetricUpdates(self.undo.modules if is_split else (), self.joiner.rules)
            has_warned = is_split and self.verdict is not None and bool(self.verdict.findings)
            for part in parts:
                is_repeat = job.attempts > 1 and part is parts[0] and not has_warned
                if is_split and _uses_cuda_graphs():
                    torch.compiler.cudagraph_mark_step_begin()
                with ran.logs.of(part):
                    with self._warn_of_repeated_effects() if is_repeat else nullcontext():
                        output = job.step(self.to_device(part))
                    if after_step is not None:
                        after_step(output, part, parts)
                # the next part may overwrite these tensors, as `torch.compile(mode="reduce-overhead")` has it do
                ran.outputs.append(
                    apply_to_collection(output, torch.Tensor, _copy_of, allow_frozen=True) if is_split else output
                )
                del output
                updates.note()
            updates.join(self.joiner, parts)
        return ran

    @contextmanager
    def _warn_of_repeated_effects(self) -> Iterator[None]:
        """Warns if a step that runs again writes to parameters, draws from an iterator or communicates.

        Parameters are too large to copy before every step.

        """
        before = _parameter_fingerprints(self.trainer.lightning_module)
        drawn: set[str] = set()
        warn = partial(self.warn_once, f"A batch runs again after memory has run out, and {_COMMUNICATES}.")
        with (
            _watch_iterators(self.trainer, drawn.add),
            _before_each_collective(warn) if self.runs_alone else nullcontext(),
        ):
            yield
        after = _parameter_fingerprints(self.trainer.lightning_module)
        known = self.verdict.changed if self.verdict else ()
        if changed := drawn | {name for name in before if name in known or after.get(name) != before[name]}:
            self.warn_once(
                f"The step changes {_list_names(changed)}, and ran again after memory had run out. Parameters and"
                " iterators are not put back, so that change may have been made twice. Move it to a batch hook, such as"
                " `on_train_batch_start`."
            )

    @property
    def _recompute(self) -> _BlockRecompute:
        if self._blocks is None:
            self._blocks = _BlockRecompute(self.trainer.lightning_module, self.trainer.strategy.root_device)
        return self._blocks

    def _check(self, job: _Job, size: int) -> _CheckResult:
        if self.verdict is None:
            self._dataloader_idx = job.batch.dataloader_idx
            self.inner_size = None
            self.verdict = _StepCheck(self, job.step).run(job.batch, size)
            # a resumed run checks other samples, and has to join and group its parts as the first run did
            saved = self._saved_joiner
            is_reliable = not self.verdict.changed  # what each part changes can make any rule hold by chance
            if saved is not None and not (is_reliable and saved.contradicts(self.verdict.joiner)):
                self.verdict.joiner = saved
        return self.verdict

    def _check_new_logs(self, job: _Job, logs: _HeldLogs) -> None:
        """Checks the step again if it has logged a value that no check has seen, as one may every 50 steps."""
        verdict = self.verdict
        if verdict is None or verdict.findings or job.plan.size is None:
            return
        if paths := logs.joined_paths - verdict.joiner.rules.keys():
            again = _StepCheck(self, job.step).run_for_new_logs(job.batch, job.plan.size, paths)
            verdict.joiner.rules = {**dict.fromkeys(paths, []), **again.joiner.rules, **verdict.joiner.rules}
            self._warn_of_findings(again.findings)

    def run(self, job: _Job, attempt: Callable[[], _Attempt], may_probe: bool = True) -> _Attempt:
        """Returns ``attempt()`` for the first plan of the job under which memory does not run out."""
        if job.batch.note_edits() and self.has_transfer_hook:
            self.warn_once(
                "A hook that starts the batch has changed it. With `micro_batch_size`, that hook runs before"
                " `on_after_batch_transfer` and not after it, so the result can differ from a plain run's. Make both"
                " changes in the same hook."
            )
        attempt = partial(self._warn_of_lost_hooks, attempt, _next_hook_id())
        if self.fixed is None:
            ran = self._run_with_retries(job, attempt, may_probe)
        else:
            ran = self._run_fixed(job, attempt, self.fixed)
        self._check_new_logs(job, ran.logs)
        return ran

    def _run_with_retries(self, job: _Job, attempt: Callable[[], _T], may_probe: bool) -> _T:
        undo = self.undo
        job.start = undo.capture(job.batch.whole)
        job.plan = self._plan(job, may_probe)
        while True:
            try:
                with torch.set_grad_enabled(torch.is_grad_enabled()):  # the step may fail while it has switched it
                    result = attempt()
                break
            except Exception as error:
                plan_failed = self._raise_unless_retryable(error, job)
                cause = error
            undo.learn(job.start)
            if job.start.lost():
                self.warn_once(
                    "An attempt that ran out of memory had written to a large tensor or container, which could not be"
                    " put back."
                )
            job.start.restore()
            self._free_memory()
            self.retries += 1
            if plan_failed:
                job.plan = self._smaller_plan(job, cause)
            del cause
        undo.learn(job.start)
        undo.end_first_step()
        job.start.restore_batch_containers()  # an in-place `.to()` would keep the batch on the device
        self._note_success(job)
        return result

    def _warn_of_lost_hooks(self, attempt: Callable[[], _T], first_id: int) -> _T:
        """Returns ``attempt()``, which should register again the hooks that were undone since ``first_id``."""
        were_undone = self._hooks.removed_at > first_id
        next_id = _next_hook_id()
        result = attempt()
        if were_undone and _next_hook_id() == next_id:
            self.warn_once(
                "The step registered a hook on a module or a parameter in a failed attempt or in the check of the step."
                " That was undone, and the step has not registered it again. Register it before the step, for example"
                " in `setup`."
            )
        return result

    def _run_fixed(self, job: _Job, attempt: Callable[[], _T], size: int) -> _T:
        if not (self.uses_in_parts or self._is_within(job, size)):
            self._check(job, size)
            job.plan = _Plan(size)
        try:
            return attempt()
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            raise _OutOfMemory(
                f"Micro-batches of {size if job.plan.size else min(size, job.batch.likely_count)} ran out of memory."
                " Lower `micro_batch_size`, or set it to 'auto'."
            ) from error

    def _is_within(self, job: _Job, size: int) -> bool:
        try:
            return job.batch.is_within(size)
        except _CannotSplit:
            if not _mentions_in_parts(self.trainer.lightning_module):
                raise
            self.uses_in_parts = True
            return True

    def _count(self, job: _Job) -> int:
        return self.inner_samples if self.uses_in_parts else job.batch.samples.count

    def _policy(self, job: _Job) -> _PartSize:
        return self.sizes.of(job.batch.data_size / max(self._count(job), 1))

    def _plan(self, job: _Job, may_probe: bool) -> _Plan:
        recomputes = self.recompute_from < math.inf and job.batch.data_size >= self.recompute_from
        if not self.sizes:
            return _Plan(None, recomputes)
        self._send_samples(job.batch)
        try:
            count = self._count(job)
        except _CannotSplit:
            return _Plan(None, recomputes)
        size = self._policy(job).propose(count, may_probe)
        if size < count and not self.uses_in_parts:
            self._check(job, size)
        return _Plan(size if size < count else None, recomputes)

    def _send_samples(self, batch: _Batch) -> None:
        for collator in batch.collators:
            if isinstance(collator, _Collator):
                collator.send_above(1)

    def _raise_unless_retryable(self, error: Exception, job: _Job) -> bool:
        """Raises ``error`` unless another attempt may succeed, and returns whether that needs another plan."""
        is_certain = _is_out_of_memory(error)
        is_possible = is_certain or _may_be_out_of_memory(error)
        may_blame_a_block = job.plan.recomputes and not isinstance(error, Warning)
        if not is_possible and not (may_blame_a_block and self._recompute.drop_suspect()):
            raise error
        _drop_frames(error)
        if is_possible and not is_certain and _onednn_is_stuck():
            _turn_onednn_off("Give `micro_batch_size` a fixed value in a new process to keep it.")
            return job.plan.size != 1
        return is_possible

    def _smaller_plan(self, job: _Job, error: Exception) -> _Plan:
        may_recompute = self.trainer.training and not job.plan.recomputes and bool(self._recompute)
        try:
            size = job.plan.size or self._count(job)
            verdict = _CheckResult() if size == 1 or self.uses_in_parts else self._check(job, size)
        except _CannotSplit as refusal:
            if not may_recompute:
                raise refusal from error
            size = 1
            verdict = _CheckResult()
        size = job.plan.size or (self.inner_samples if self.uses_in_parts else size)
        changes_in_parts = verdict.findings or (not self.uses_in_parts and _training_batch_norms(self.undo.modules))
        if may_recompute and (size == 1 or changes_in_parts):
            self.recompute_from = min(self.recompute_from, job.batch.data_size)
            return job.plan._replace(recomputes=True)
        if size <= 1 and not _is_out_of_memory(error):
            raise error
        if size <= 1:
            raise _OutOfMemory(
                f"One sample alone runs out of memory, so no `micro_batch_size` can help. {_REMEDIES}, shorter samples"
                " or activation checkpointing."
            ) from error
        self._policy(job).failed(size)
        return self._plan(job, may_probe=False)._replace(recomputes=job.plan.recomputes)

    def _free_memory(self) -> None:
        device = self.trainer.strategy.root_device
        gc.collect(1)  # the failed step's cycles are young, and a full collection can cost more than the step
        _limit_heap_growth(device)  # the rlimit may be new
        gauge._gauge_for(device, self.trainer.num_devices).release()

    def _note_success(self, job: _Job) -> None:
        before = self.limit
        self.limit = None
        if self.sizes:
            try:
                policy = self._policy(job)
            except _CannotSplit:
                policy = _PartSize()
            else:
                policy.passed(job.plan.size or self._count(job))
            self.limit = None if policy.limit == math.inf else int(policy.limit)
        self.in_use = self.limit or max(job.batch.likely_count, 0 if self.sizes else self.in_use or 0)
        if job.plan.recomputes and self._recompute.used and "recompute" not in self._warned:
            self._warned.add("recompute")
            self._log_info(
                f"To fit the batch, the activations of {len(self._recompute.used)} blocks are now recomputed."
            )
        if self.retries == 0 and not self.sizes or (self.in_use, self.retries) == self._reported:
            return
        has_retried = self._reported is None or self._reported[1] != self.retries
        if self.limit is not None and self.limit != before and (has_retried or self.sizes.has_one_class):
            self._log_info(f"The micro-batch size for {self.trainer.state.stage.value} is now {self.limit}.")  # type: ignore[union-attr]
        self._reported = (self.in_use, self.retries)
        prefix = "" if self.name == "train" else f"{self.name}_"
        values = {f"{prefix}micro_batch_size": float(self.in_use), f"{prefix}micro_batch_retries": float(self.retries)}
        for logger in self.trainer.loggers:
            logger.log_metrics(values, step=self.trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _log_info(self, message: str) -> None:
        log.info(rank_prefixed_message(message, self.trainer.global_rank if self.trainer.world_size > 1 else None))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, MicroBatchWarning, stacklevel=1)

    def state(self) -> _StageState:
        return _StageState(
            self.fixed,
            self._saved_joiner if self.verdict is None else self.verdict.joiner,
            self.sizes,
            self.limit,
            self.in_use,
            self.recompute_from,
            self.retries,
            self.inner_samples,
            self.uses_in_parts,
            self._reported,
        )

    def load(self, state: _StageState) -> None:
        if state.fixed != self.fixed:
            return
        self._saved_joiner = state.joiner
        self.sizes = state.sizes
        self.limit = state.limit
        self.in_use = state.in_use
        self.recompute_from = state.recompute_from
        self.retries = state.retries
        self.inner_samples = state.inner_samples
        self.uses_in_parts = state.uses_in_parts
        self._reported = state.reported


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _has_hook(trainer: "pl.Trainer", *names: str) -> bool:
    """Returns whether the model or a callback overrides one of these hooks."""
    owners = (trainer.lightning_module, *trainer.callbacks)
    hooks = [getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)]
    return any(not getattr(hook, "__qualname__", "").startswith(_DEFAULT_HOOKS) for hook in hooks)


@contextmanager
def _explain_oom(what: str, remedies: str) -> Iterator[None]:
    """Says that it was ``what`` that ran out of memory."""
    try:
        yield
    except Exception as error:
        if isinstance(error, _OutOfMemory) or not _is_out_of_memory(error) or isinstance(error, _CannotSplit):
            raise
        raise _OutOfMemory(
            f"{what} ran out of memory, which no `micro_batch_size` can help. {_REMEDIES}, {remedies}."
        ) from error
