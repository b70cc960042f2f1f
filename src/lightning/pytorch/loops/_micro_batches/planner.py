# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Chooses how a batch runs: whole, in parts, with blocks recomputed or with activations offloaded."""

import math
from functools import cached_property
from typing import Optional

from lightning.pytorch.loops._micro_batches.attempt import _Job
from lightning.pytorch.loops._micro_batches.checker import _Checker
from lightning.pytorch.loops._micro_batches.offload import _Offload
from lightning.pytorch.loops._micro_batches.plans import _LEVELS, _PartSize, _Plan
from lightning.pytorch.loops._micro_batches.recompute import _BlockRecompute
from lightning.pytorch.loops._micro_batches.split import _CannotSplit
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.utilities._collator import _Collator


class _Planner:
    """Prefers parts for a step that passes the check, and the whole batch at any cost for one that does not."""

    def __init__(self, stage: _Stage, checker: _Checker) -> None:
        trainer = stage.trainer
        self._stage = stage
        self._state = stage.state
        self._checker = checker
        self.offload = _Offload(trainer.strategy.root_device, trainer.default_root_dir, trainer.num_devices)
        self._passed_sizes: set[int] = set()
        self._passed_levels = {0}

    @cached_property
    def recompute(self) -> _BlockRecompute:
        return _BlockRecompute(self._stage)

    def savings(self, plan: _Plan) -> tuple[bool, bool]:
        """Returns whether a plan really recomputes, and whether it really offloads."""
        recomputes, offloads = _LEVELS[plan.level if self._stage.is_training else 0]
        return recomputes and bool(self.recompute), offloads and self.offload.is_usable

    def plan(self, job: _Job, may_probe: bool) -> _Plan:
        ladder = self._state.ladder
        data = job.batch.data_size
        if self._stage.fixed is not None:
            return self._fixed_plan(job, self._stage.fixed)
        if not self._state.sizes and ladder.level(data) == 0:
            return _Plan()
        count = self._count(job)
        size = self._policy(job).propose(count, may_probe) if self._state.sizes and count > 1 else count
        if (size < count or ladder.level(data) != 0) and not self._stays_whole(job):
            self._checker.check_if_due(job, size)
        if self._stays_whole(job) and (level := ladder.level(data, may_probe)) is not None:
            job.may_fail |= level != ladder.level(data)
            return _Plan(None, level)
        job.may_fail |= size > 1 and bool(self._state.sizes) and size > self._policy(job).limit
        if size >= count:
            return _Plan()
        self._checker.check_if_due(job, size)
        return _Plan(size, (ladder.level(data * size / count, may_probe) or 0) if size <= self._smallest_part else 0)

    def _fixed_plan(self, job: _Job, size: int) -> _Plan:
        try:
            if self._state.uses_in_parts or job.batch.is_within(size):
                return _Plan()
        except _CannotSplit as refusal:  # which is no matter if the step turns out to call `in_parts`
            job.refusal = refusal
            return _Plan()
        self._checker.check_if_due(job, size)
        return _Plan(size)

    def after_out_of_memory(self, job: _Job) -> Optional[_Plan]:
        """Returns a plan that takes less memory than the one that has failed, if there is one."""
        plan = job.plan
        if plan.size is None and not self._stays_whole(job):
            self._checker.check_if_due(job, self._count(job))
        size = plan.size or self._count(job)
        if size <= self._smallest_part or (plan.size is None and self._stays_whole(job)):
            self._state.ladder.failed(self._last_level_like(plan), self._amount(job))
            if (level := self._state.ladder.level(self._amount(job))) is not None:
                return _Plan(plan.size, level)
        if size == 1:
            return None
        self._policy(job).failed(size)
        return self.plan(job, may_probe=False)

    def _last_level_like(self, plan: _Plan) -> int:
        """Skips the levels that would save no more, for lack of blocks or of a place for the activations."""
        tried = {self.savings(_Plan(None, level)) for level in range(plan.level + 1)}
        level = plan.level
        while level + 1 < len(_LEVELS) and self.savings(_Plan(None, level + 1)) in tried:
            level += 1
        return level

    def may_blame_savings(self, job: _Job) -> bool:
        """Returns whether an error may come from recomputing or offloading, and not from the step itself."""
        recomputes, offloads = self.savings(job.plan)
        is_new = job.plan.level not in self._passed_levels and (recomputes or offloads)
        return is_new or (recomputes and self.recompute.has_suspect)

    def drop_savings(self, job: _Job) -> None:
        recomputes, offloads = self.savings(job.plan)
        if offloads and not (recomputes and self.recompute.has_suspect):
            self.offload.is_usable = False
        else:
            self.recompute.drop()

    def may_blame_parts(self, job: _Job) -> bool:
        """Returns whether the step or the ``collate_fn`` may have rejected a new size or grouping."""
        return job.is_regrouped or (self._stage.fixed is None and not job.part_sizes <= self._passed_sizes)

    def after_rejection(self, job: _Job, error: Exception) -> _Plan:
        if job.is_regrouped:
            self._stage.joiner.can_reorder = False
            return job.plan
        if job.plan.size == 1:
            job.refusal = error
        else:
            self._policy(job).failed(job.plan.size or 1)
        return self.plan(job, may_probe=False)

    def passed(self, job: _Job) -> None:
        state = self._state
        self._passed_sizes |= job.part_sizes
        self._passed_levels.add(job.plan.level)
        if job.plan.size or state.ladder.level(job.batch.data_size) != 0:
            state.ladder.passed(job.plan.level, self._amount(job))
        state.limit = None
        if state.sizes and self._count(job) > 1 and (job.plan.size or not job.plan.level):
            policy = self._policy(job)
            policy.passed(job.plan.size or self._count(job))
            state.limit = None if policy.limit == math.inf else int(policy.limit)
        state.in_use = state.limit or max(job.batch.likely_count, 0 if state.sizes else state.in_use or 0)

    def _count(self, job: _Job) -> int:
        """Returns the number of samples that may be shared among parts, which is 1 for a batch that has to be
        whole."""
        stage = self._stage
        if job.refusal is not None or (stage.is_training and stage.setting == "whole"):
            return 1
        if self._state.uses_in_parts or stage.is_manual:
            return max(self._state.inner_samples, 1)
        for collator in job.batch.collators:
            if isinstance(collator, _Collator):
                collator.send_above(1)
        try:
            return job.batch.count
        except _CannotSplit as refusal:
            job.refusal = refusal.with_traceback(None)
            return 1

    @property
    def _smallest_part(self) -> int:
        """The size at which the other ways to save memory come in, since BatchNorm cannot train on one sample."""
        return 1 + self._stage.has_batch_norm

    def _stays_whole(self, job: _Job) -> bool:
        may_differ = self._stage.is_training and not self._state.uses_in_parts
        return self._count(job) == 1 or (may_differ and (self._state.prefers_whole or self._stage.has_batch_norm))

    def _amount(self, job: _Job) -> float:
        """Returns how much data the step gets at a time."""
        return job.batch.data_size * (job.plan.size / self._count(job) if job.plan.size else 1)

    def _policy(self, job: _Job) -> _PartSize:
        return self._state.sizes.of(job.batch.data_size / self._count(job))
