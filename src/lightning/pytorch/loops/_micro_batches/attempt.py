# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""One run of the step over the parts of a batch, of which there may be only one."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Optional

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning.pytorch.loops._micro_batches.batch import _Batch
from lightning.pytorch.loops._micro_batches.logs import _HeldLogs
from lightning.pytorch.loops._micro_batches.metrics import _MetricUpdates
from lightning.pytorch.loops._micro_batches.outputs import _Values
from lightning.pytorch.loops._micro_batches.plans import _Plan
from lightning.pytorch.loops._micro_batches.split import _Part, _Samples
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.loops._micro_batches.targets import _TargetCounter
from lightning.pytorch.loops._micro_batches.terms import _read_loss
from lightning.pytorch.utilities._compat.torch import _uses_cuda_graphs
from lightning.pytorch.utilities._state.tracker import _State

_AfterStep = Callable[[Any, _Part, list[_Part]], None]  # gets a part's output, that part and all parts


class _OutOfMemory(torch.cuda.OutOfMemoryError):
    """Memory has run out, and no other plan can help."""


class _RunAgain(Exception):
    """Ends an attempt whose plan is not to blame."""


class _StayWhole(Exception):
    """Ends an attempt whose micro-batches are not certain to give the whole batch's result."""


@dataclass(eq=False)
class _Job:
    """Holds a batch, the step that it is for, and how its attempts have gone."""

    batch: _Batch
    step: Callable[[Any], Any]  # without a backward pass
    plan: _Plan = _Plan()
    start: Optional[_State] = None  # the state before the latest attempt
    may_fail: bool = False  # nothing shows that it fits, so the state is copied with more care
    is_counted: bool = False  # among the split batches
    is_checked: bool = False  # the first check of the step has run on it
    shares: dict[Any, list[float]] = field(default_factory=dict)  # of its micro-batches, by how it was split
    part_sizes: set[int] = field(default_factory=set)  # of the latest attempt, if that was split
    has_uneven_lengths: bool = False  # as far as its samples are known
    is_regrouped: bool = False
    refusal: Optional[Exception] = None  # why it cannot be split
    outcome: tuple[Optional[_Plan], list[torch.Tensor]] = (None, [])  # the plan that succeeded, and its losses
    failures: list[str] = field(default_factory=list)  # a description of each plan that has failed
    after_roll_back: list[Callable[[], None]] = field(default_factory=list)
    restored_parameters: set[int] = field(default_factory=set)  # the ids of those that need no watching in a retry


class _Attempt(NamedTuple):
    """Holds the parts that have run, their outputs, what they have logged, and what they have added to metrics."""

    parts: list[_Part]
    outputs: list[Any]
    logs: _HeldLogs
    updates: _MetricUpdates

    def returned(self) -> _Values:
        """Returns the outputs, without the parts that have returned nothing while others did."""
        kept = [(output, part) for output, part in zip(self.outputs, self.parts) if output is not None]
        return "outputs", [output for output, _ in kept], [part for _, part in kept]

    def values(self) -> Iterator[_Values]:
        """Yields all that has to be joined."""
        if any(output is not None for output in self.outputs):
            yield self.returned()
        yield from self.logs.values()
        yield from self.updates.values(self.parts)


def _build_parts(stage: _Stage, selections: list[_Samples], is_regrouped: bool = False) -> list[_Part]:
    parts = []
    for samples in selections:
        if (batch := samples.build()) is not None:  # a `collate_fn` may drop all of its samples
            weight = stage.weigh(batch) if stage.has_weights else samples.count
            parts.append(_Part(batch, samples.count, weight, samples.indices[0] if is_regrouped else None))  # type: ignore[union-attr]
    return parts


def _run_parts(
    stage: _Stage,
    parts: list[_Part],
    step: Callable[[Any], Any],
    after_step: Optional[_AfterStep] = None,
    counts_targets: bool = False,
    reads_loss: bool = False,
    is_check: bool = False,
) -> _Attempt:
    """Calls ``step`` with each part's batch, and then ``after_step``."""
    is_joined = len(parts) > 1 or is_check
    metrics = stage.metrics if is_joined else []
    updates = _MetricUpdates(metrics, None if is_check else stage.joiner.rules)
    attempt = _Attempt(parts, [], _HeldLogs(stage.trainer._results, metrics, is_joined), updates)
    for part in parts:
        if is_joined and _uses_cuda_graphs():
            torch.compiler.cudagraph_mark_step_begin()
        with attempt.logs.of(part):
            with _TargetCounter() if counts_targets else nullcontext() as counter:
                output = step(part.batch)
            part.batch = None  # an in-place `to()` has left it on the device
            part.targets = counter and counter.total
            if reads_loss and output is not None:
                part.loss = _read_loss(output["loss"], part.samples)
            if after_step is not None:
                after_step(output, part, parts)
        if is_joined:  # the next part may overwrite these, as `torch.compile(mode="reduce-overhead")` has it do
            output = apply_to_collection(output, torch.Tensor, lambda own: own.detach().clone(), allow_frozen=True)
        attempt.outputs.append(output)
        updates.note()
    if any(part.targets is not None for part in parts):  # a step may leave out the mean where it has no target
        for part in parts:
            part.targets = part.targets or 0.0
    return attempt
