# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Calls the step once on each micro-batch of a batch, of which there may be only one."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Callable, NamedTuple, Optional

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning.pytorch.loops._micro_batches.batch import _Batch
from lightning.pytorch.loops._micro_batches.logs import _HeldLogs
from lightning.pytorch.loops._micro_batches.metrics import _MetricUpdates
from lightning.pytorch.loops._micro_batches.outputs import _Values
from lightning.pytorch.loops._micro_batches.plans import _Plan
from lightning.pytorch.loops._micro_batches.split import _MicroBatch
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.loops._micro_batches.terms import _read_loss, _TargetCounter
from lightning.pytorch.utilities._compat.torch import _uses_cuda_graphs
from lightning.pytorch.utilities._state.tracker import _State

# is called with a micro-batch's output, that micro-batch, and all of them
_AfterStep = Callable[[Any, _MicroBatch, list[_MicroBatch]], None]


class _OutOfMemory(torch.cuda.OutOfMemoryError):
    """Memory has run out, and no other plan can help."""


class _RunAgain(Exception):
    """Ends an attempt that may be repeated by the same plan."""


class _RunningBatch(_Batch):
    """Adds to a batch its step, and how the attempts to run that have gone."""

    step: Callable[[Any], Any]  # without a backward pass
    start: _State  # the state before the latest attempt
    plan = _Plan()
    may_fail = False  # nothing shows that it fits, so the state is copied with more care
    is_counted = False  # among the split batches
    is_checked = False  # the first check of the step has run on it
    has_uneven_lengths = False
    is_regrouped = False  # samples of like length share a micro-batch
    error: Exception  # of the latest attempt that has failed
    refusal: Optional[Exception] = None  # why it cannot be split

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.forget_attempts()

    def forget_attempts(self) -> None:
        self.sizes: set[int] = set()  # of the latest attempt's micro-batches
        self.shares: dict[Any, list[float]] = {}  # of their losses, by how the batch was split
        self.failures: list[str] = []  # a description of each attempt that has failed
        self.after_roll_back: list[Callable[[], None]] = []


class _Attempt(NamedTuple):
    """Holds the micro-batches that have run, their outputs, their logged values and their updates to metrics."""

    micro_batches: list[_MicroBatch]
    outputs: list[Any]
    logs: _HeldLogs
    updates: _MetricUpdates

    def returned(self) -> _Values:
        """Returns the outputs that are not ``None``, and their micro-batches."""
        kept = [pair for pair in zip(self.outputs, self.micro_batches) if pair[0] is not None]
        return _Values("outputs", [output for output, _ in kept], [micro_batch for _, micro_batch in kept])

    def values(self) -> Iterator[_Values]:
        """Yields all that has to be joined."""
        if (returned := self.returned()).values:
            yield returned
        yield from self.logs.values()
        yield from self.updates.values(self.micro_batches)


def _build_micro_batches(stage: _Stage, selections: list[Any], is_regrouped: bool = False) -> list[_MicroBatch]:
    """Collates or slices a micro-batch for each selection of samples."""
    micro_batches = []
    for samples in selections:
        if (batch := samples.build()) is not None:  # a `collate_fn` may drop all of its samples
            weight = stage.weigh(batch) if stage.has_weights else samples.count
            order = samples.indices[0] if is_regrouped else None
            micro_batches.append(_MicroBatch(batch, samples.count, weight, order))
    return micro_batches


def _run_micro_batches(
    stage: _Stage,
    micro_batches: list[_MicroBatch],
    step: Callable[[Any], Any],
    after_step: Optional[_AfterStep] = None,
    is_check: bool = False,
) -> _Attempt:
    """Calls ``step`` on each micro-batch, and then ``after_step``."""
    is_split = len(micro_batches) > 1 or is_check
    counts_targets = is_split and not stage.has_weights and (is_check or stage.joiner.counts_targets)
    metrics = stage.metrics if is_split else []
    updates = _MetricUpdates(metrics, None if is_check else stage.joiner.rules)
    attempt = _Attempt(micro_batches, [], _HeldLogs(stage.trainer._results, metrics, is_split), updates)
    for micro_batch in micro_batches:
        if is_split and _uses_cuda_graphs():
            torch.compiler.cudagraph_mark_step_begin()
        with attempt.logs.of(micro_batch):
            with _TargetCounter() if counts_targets else nullcontext() as counter:
                output = step(micro_batch.batch)
            if is_split and stage.state.uses_in_parts:
                raise _RunAgain("A step that calls `in_parts` gets the whole batch.")
            micro_batch.batch = None  # an in-place `to()` has left it on the device
            micro_batch.targets = counter and counter.total
            if is_split and stage.reads_terms and output is not None:
                micro_batch.loss = _read_loss(output["loss"], micro_batch.samples)
            if after_step is not None:
                after_step(output, micro_batch, micro_batches)
        if is_split:  # under CUDA graphs, the next micro-batch overwrites the outputs of this one
            output = apply_to_collection(output, torch.Tensor, lambda own: own.detach().clone(), allow_frozen=True)
        attempt.outputs.append(output)
        updates.note()
    if any(each.targets is not None for each in micro_batches):  # a step may leave out a mean that has no target
        for each in micro_batches:
            each.targets = each.targets or 0.0
    return attempt
