# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds a way to run a batch that does not fit in memory, for ``"auto"`` and ``"whole"``."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import compress
from typing import Any, NoReturn, Optional

from typing_extensions import override

from lightning.fabric.utilities.rank_zero import rank_prefixed_message
from lightning.pytorch.loops._micro_batches.attempt import _AfterStep, _Attempt, _OutOfMemory, _RunAgain, _RunningBatch
from lightning.pytorch.loops._micro_batches.guards import _warn_of_repeated_effects
from lightning.pytorch.loops._micro_batches.offload import _Offload
from lightning.pytorch.loops._micro_batches.plans import _LEVELS, _Level, _Plan, _SizePolicy
from lightning.pytorch.loops._micro_batches.recompute import _BlockRecompute
from lightning.pytorch.loops._micro_batches.runner import _blame_micro_batch, _Runner
from lightning.pytorch.loops._micro_batches.split import _CannotSplit
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.utilities._memory.cleanup import _limit_heap_growth, _onednn_is_stuck, _turn_onednn_off
from lightning.pytorch.utilities._memory.errors import _is_memory_error, _is_out_of_memory

log = logging.getLogger(__name__)


class _Uncertain(Exception):
    """Ends an attempt whose micro-batches are not certain to give the whole batch's result."""


class _AutoRunner(_Runner):
    """Prefers micro-batches where they are certain to be right, and otherwise the whole batch at any cost."""

    is_in_lockstep = False
    restored_parameters: set[int] = set()  # the ids of those that a roll-back restores, which is usually none
    _setting = "`micro_batch_size='whole'`"  # that may keep a batch from being split

    def __init__(self, stage: _Stage) -> None:
        super().__init__(stage)
        trainer = stage.trainer
        self._state = stage.state
        self._offload = _Offload(trainer.strategy.root_device, trainer.default_root_dir, trainer.num_devices)
        # an error is the step's own if its size and its level have worked before
        self._passed_sizes: set[int] = set()
        self._passed_levels = {0}

    @cached_property
    def _recompute(self) -> _BlockRecompute:
        return _BlockRecompute(self.stage)

    @override
    def begin_pass(self) -> None:
        super().begin_pass()
        # the holes that a failed attempt leaves would be too small for the optimizer
        _limit_heap_growth(self._trainer.strategy.root_device)

    @override
    def _plans(self, batch: _RunningBatch, may_probe: bool) -> Iterator[_Plan]:
        """Yields the plans from the best to the worst, without those that have failed for earlier batches."""
        state = self._state
        # 1. whole, as in a plain run. Until memory runs out, the batch is not even counted
        if not state.sizes and state.ladder.level(batch.data_size) == 0:
            yield _Plan()
            state.ladder.failed(0, batch.data_size)
        # 2. in micro-batches, as long as those are certain to be right
        if not state.sizes and self._is_certain(batch):
            self.checker.check_if_due(batch, self._count(batch))
        yield from self._sizes(batch, may_probe, only_if_certain=True)
        if not self._is_certain(batch):
            # 3. whole, with activation checkpointing, and then with offloading too
            yield from self._levels(batch, None, may_probe)
            # 4. in micro-batches, with a warning
            yield from self._sizes(batch, may_probe, only_if_certain=False)
        if not batch.failures:  # all plans have failed for another batch, which says nothing for certain of this one
            yield _Plan(1 if self._count(batch) > 1 else None, len(_LEVELS) - 1)

    def _sizes(self, batch: _RunningBatch, may_probe: bool, only_if_certain: bool) -> Iterator[_Plan]:
        """Yields ever smaller micro-batches.

        The smallest also get activation checkpointing and offloading.

        """

        def may_split() -> bool:
            return self._is_certain(batch) if only_if_certain else self._count(batch) > 1

        while may_split():
            count = self._count(batch)
            policy = self._policy(batch)
            size = policy.propose(count, may_probe and not batch.failures)
            batch.may_fail |= size > max(policy.limit, 1)
            if size < count:
                self.checker.check_if_due(batch, size)
            if not may_split():
                return
            if size >= count:
                if not batch.failures:
                    yield _Plan()
            elif size > (2 if self.stage.has_batch_norm else 1):  # BatchNorm cannot train on one sample
                yield _Plan(size)
            else:
                yield from self._levels(batch, size, may_probe)
            if size == 1 or not may_split():
                return
            policy.failed(size)

    def _levels(self, batch: _RunningBatch, size: Optional[int], may_probe: bool) -> Iterator[_Plan]:
        """Yields plans of one size, with ever more activation checkpointing and offloading."""
        policy = self._state.ladder
        amount = self._amount(batch, size)
        while (level := policy.level(amount, may_probe and not batch.failures)) is not None:
            batch.may_fail |= level != policy.level(amount)
            # a level saves no more than a lower one if the model has no blocks, or the activations no place to go
            if not batch.failures or self._usable(level) not in map(self._usable, range(level)):
                yield _Plan(size, level)
                if not _is_memory_error(batch.error):
                    return
            policy.failed(level, amount)

    def _usable(self, level: int) -> _Level:
        """Returns what of a level applies to this model and device."""
        recomputes, offloads = _LEVELS[level if self.stage.is_training else 0]
        return _Level(recomputes and bool(self._recompute), offloads and self._offload.is_usable)

    def _count(self, batch: _RunningBatch) -> int:
        """Returns the number of samples that can be split, which is 1 for a batch that has to stay whole."""
        stage = self.stage
        if batch.refusal is not None or (stage.is_training and stage.setting == "whole"):
            return 1
        if self._state.uses_in_parts:
            return max(self._state.inner_samples, 1)
        batch.request_samples()
        try:
            return batch.count
        except _CannotSplit as refusal:
            batch.refusal = refusal.with_traceback(None)
            return 1

    def _is_certain(self, batch: _RunningBatch) -> bool:
        """Returns whether the batch can be split, and nothing so far says that its gradients would differ."""
        may_differ = self.stage.is_training and not self._state.uses_in_parts
        return self._count(batch) > 1 and not (may_differ and (self._state.prefers_whole or self.stage.has_batch_norm))

    def _amount(self, batch: _RunningBatch, size: Optional[int]) -> float:
        """Returns how much data the step gets at a time."""
        return batch.data_size * (size / self._count(batch) if size else 1)

    def _policy(self, batch: _RunningBatch) -> _SizePolicy:
        return self._state.sizes.of(self._amount(batch, 1))

    @override
    def run_step(self, batch: _RunningBatch, after_step: Optional[_AfterStep] = None) -> _Attempt:
        recomputes, offloads = self._usable(batch.plan.level)
        # micro-batches that are a last resort have a warning already
        self._is_repeated = bool(batch.failures) and not (batch.plan.size and self._state.prefers_whole)
        with ExitStack() as self._memory_savers:
            if recomputes:
                self._memory_savers.enter_context(self._recompute.applied())
            if offloads:
                self._memory_savers.enter_context(self._offload.applied())
            return super().run_step(batch, after_step)

    @override
    def _call_step(self, batch: _RunningBatch, data: Any) -> Any:
        if not self._is_repeated:
            return batch.step(data)
        self._is_repeated = False  # the first micro-batch shows what the step does
        changed = self.checker.result.changed
        with _warn_of_repeated_effects(self.stage, batch.start, self.restored_parameters, changed, self.is_in_lockstep):
            return batch.step(data)

    @override
    def _review(self, batch: _RunningBatch, attempt: _Attempt) -> None:
        self._memory_savers.close()  # the check runs without them
        was_certain = self._is_certain(batch)
        reason = self.checker.review(batch, attempt)
        if was_certain and not self._is_certain(batch):
            raise _Uncertain(reason or "")
        self.checker.warn(reason)

    @override
    def _is_curable(self, batch: _RunningBatch, error: Exception) -> bool:
        if isinstance(error, (_RunAgain, _Uncertain)) or _is_memory_error(error):
            return True
        return self._may_blame_level(batch) or batch.is_regrouped or not batch.sizes <= self._passed_sizes

    def _may_blame_level(self, batch: _RunningBatch) -> bool:
        """Returns whether an error may come from activation checkpointing or offloading, and not from the step."""
        level = self._usable(batch.plan.level)
        is_new = batch.plan.level not in self._passed_levels and any(level)
        return is_new or (level.recomputes and self._recompute.has_suspect)

    @override
    def _remove_cause(self, batch: _RunningBatch) -> bool:
        error = batch.error
        if _is_memory_error(error):
            batch.failures.append(self._describe(batch.plan))
            if _is_out_of_memory(error) or not _onednn_is_stuck():
                return False
            _turn_onednn_off("Give `micro_batch_size` a fixed value in a new process to keep it.")
            return batch.plan.size == 1
        batch.failures.append(f"{self._describe(batch.plan)} ({error!r:.200})")
        if isinstance(error, (_RunAgain, _Uncertain)):
            return isinstance(error, _RunAgain)
        if self._may_blame_level(batch):
            recomputes, offloads = self._usable(batch.plan.level)
            if offloads and not (recomputes and self._recompute.has_suspect):
                self._offload.is_usable = False
            else:
                self._recompute.drop()
            return True
        if batch.plan.size == 1 and not batch.is_regrouped:  # the step has rejected every size
            batch.refusal = _blame_micro_batch(error, batch)
        return super()._remove_cause(batch)

    def _describe(self, plan: _Plan) -> str:
        savers = " and ".join(compress(("activation checkpointing", "offloading"), self._usable(plan.level)))
        name = "the whole batch" if plan.size is None else f"micro-batches of {plan.size}"
        return f"{name} with {savers}" if savers else name

    @override
    def _give_up(self, batch: _RunningBatch, error: Exception) -> NoReturn:
        if batch.refusal is not None and _is_memory_error(error):
            raise batch.refusal from error
        if not _is_out_of_memory(error):
            super()._give_up(batch, error)
        cause = "One sample alone runs out of memory, so no `micro_batch_size` can help."
        if self.stage.is_training:
            if batch.plan.size is None and batch.likely_count > 1:
                cause = (
                    f"The whole batch runs out of memory, and {self._setting} never splits it. Lower the batch size."
                )
            if not self._recompute:
                cause += " The model has no repeated blocks for activation checkpointing."
        raise _OutOfMemory(f"{cause} Tried: {'; '.join(batch.failures)}. {self.describe_memory(batch)}") from error

    @override
    def _finish(self, batch: _RunningBatch, result: _Attempt) -> None:
        """Remembers that the plan has fitted."""
        super()._finish(batch, result)
        state = self._state
        size, level = batch.plan
        earlier_limit = state.limit
        self._passed_sizes |= batch.sizes
        self._passed_levels.add(level)
        state.ladder.passed(level, self._amount(batch, size))
        state.limit = None
        if state.sizes and self._count(batch) > 1 and (size or not level):
            policy = self._policy(batch)
            policy.passed(size or self._count(batch))
            state.limit = None if policy.limit == math.inf else int(policy.limit)
        state.in_use = state.limit or max(batch.likely_count, 0 if state.sizes else state.in_use or 0)
        if state.retries or state.sizes or level:
            self._report(self._usable(level), earlier_limit)

    def _report(self, level: _Level, earlier_limit: Optional[int]) -> None:
        """Tells the user and the loggers how batches now run."""
        stage = self.stage
        state = self._state
        if level.recomputes and self._recompute.used and stage.is_new("recompute"):
            self._log_info(
                f"To fit the batch, the activations of {len(self._recompute.used)} blocks are now recomputed."
            )
        if level.offloads and stage.is_new("offload"):
            size = self._offload.moved_bytes / 2**20
            self._log_info(f"To fit the batch, {size:,.1f} MiB of activations are now offloaded in each step.")
        if (state.in_use, state.retries) == state.reported:
            return
        # batches of different lengths have different sizes, which is no news
        has_retried = state.reported is None or state.reported[1] != state.retries
        if state.limit not in (None, earlier_limit) and (has_retried or len(state.sizes.classes) == 1):
            self._log_info(f"The micro-batch size for {self._trainer.state.stage.value} is now {state.limit}.")  # type: ignore[union-attr]
        state.reported = (state.in_use or 0, state.retries)
        prefix = "" if stage.is_training else f"{stage.name}_"
        values = {
            f"{prefix}micro_batch_size": float(state.reported[0]),
            f"{prefix}micro_batch_retries": float(state.retries),
        }
        for logger in self._trainer.loggers:
            logger.log_metrics(values, step=self._trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _log_info(self, message: str) -> None:
        log.info(rank_prefixed_message(message, self._trainer.global_rank if self._trainer.world_size > 1 else None))
