# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs each batch in micro-batches of the size that the user has given."""

from collections.abc import Iterator
from typing import NoReturn

from typing_extensions import override

from lightning.pytorch.loops._micro_batches.attempt import _Attempt, _OutOfMemory, _RunningBatch
from lightning.pytorch.loops._micro_batches.plans import _Plan
from lightning.pytorch.loops._micro_batches.runner import _Runner
from lightning.pytorch.loops._micro_batches.split import _CannotSplit
from lightning.pytorch.utilities._memory.errors import _is_memory_error, _is_out_of_memory


class _FixedSizeRunner(_Runner):
    """Has one plan for each batch, so running out of memory ends the run."""

    @override
    def _plans(self, batch: _RunningBatch, may_probe: bool) -> Iterator[_Plan]:
        size = self.stage.state.fixed
        assert size is not None
        try:
            is_whole = self.stage.state.uses_in_parts or batch.is_within(size)
        except _CannotSplit as refusal:  # which is no matter if the step turns out to call `in_parts`
            batch.refusal = refusal
            is_whole = True
        if not is_whole:
            self.checker.check_if_due(batch, size)
        yield _Plan(None if is_whole else size)

    @override
    def _is_curable(self, batch: _RunningBatch, error: Exception) -> bool:
        return super()._is_curable(batch, error) or (batch.is_regrouped and not _is_memory_error(error))

    @override
    def _give_up(self, batch: _RunningBatch, error: Exception) -> NoReturn:
        self._raise_if_refused(batch)
        if _is_out_of_memory(error):
            raise _OutOfMemory(
                f"Micro-batches of {batch.plan.size or min(self.stage.inner_size, batch.likely_count)} ran out of"
                " memory. Lower `micro_batch_size`, or set it to 'auto'."
            ) from error
        super()._give_up(batch, error)

    @override
    def _finish(self, batch: _RunningBatch, result: _Attempt) -> None:
        self._raise_if_refused(batch)
        super()._finish(batch, result)

    def _raise_if_refused(self, batch: _RunningBatch) -> None:
        if batch.refusal is not None and not self.stage.state.uses_in_parts:
            raise batch.refusal
