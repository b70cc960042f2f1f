# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Draws the conclusions from a check of the step: the laws of its loss, the rules for joining, and what differs."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

from lightning.pytorch.loops._micro_batches.attempt import _Attempt
from lightning.pytorch.loops._micro_batches.outputs import _Evidence, _gap, _Joiner
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.loops._micro_batches.state_changes import _Changes, _StateComparison
from lightning.pytorch.loops._micro_batches.terms import (
    _are_close,
    _find_laws,
    _Form,
    _Gradient,
    _is_even,
    _Laws,
    _normalized,
    _weight,
)
from lightning.pytorch.utilities._state.walk import _list_names

_LOSS = "outputs['loss']"
_GRADIENT_ERROR = 4  # times that of a value, since it has come through the backward pass too


@dataclass
class _CheckResult:
    """Holds what one or more checks have found."""

    differences: dict[str, str] = field(default_factory=dict)  # how the step's gradients or state differ, by subject
    joiner: Optional[_Joiner] = None  # `None` if the step could not be checked
    unjoinable: dict[str, str] = field(default_factory=dict)  # how logged and returned values differ, by path
    changed: set[str] = field(default_factory=set)  # the paths of the values that each micro-batch adds to
    overwritten: set[str] = field(default_factory=set)  # and of those that hold the last one's value
    laws: dict[_Form, _Laws] = field(default_factory=dict)
    uneven: set[_Form] = field(default_factory=set)  # those that were met with denominators unlike the samples
    loops: list[set[tuple[str, ...]]] = field(default_factory=list)  # the terms of a loss that has some for each sample
    lacks_gradients: bool = False  # so only the value of the loss shows whether it couples the samples
    is_noisy: bool = False  # it draws random numbers that could not be held fixed
    tolerance: float = 0.0

    @property
    def differs(self) -> bool:
        return bool(self.differences or self.changed) or not all(map(all, self.laws.values()))

    def add_laws(self, form: _Form, laws: _Laws) -> None:
        self.laws[form] = [new & old for new, old in zip(laws, self.laws.get(form, laws))]

    def add(self, later: "_CheckResult") -> None:
        self.differences.update(later.differences)
        self.unjoinable.update(later.unjoinable)
        self.changed |= later.changed
        self.overwritten |= later.overwritten
        for form, laws in later.laws.items():
            self.add_laws(form, laws)
        self.uneven |= later.uneven
        self.loops += [loop for loop in later.loops if loop not in self.loops]
        self.is_noisy |= later.is_noisy


class _CheckRun(NamedTuple):
    """Holds the results of one run of the step during the check."""

    attempt: _Attempt
    gradients: list[list[_Gradient]]  # of each term of each micro-batch
    changes: _Changes


class _Observations:
    """Collects how the two halves of each subset relate to their whole."""

    def __init__(self, stage: _Stage) -> None:
        self._stage = stage
        self.result = _CheckResult()
        self._outputs = _Evidence()
        self._metrics = _Evidence()
        self._order_gap = 0.0
        self._losses: list[float] = []
        self._counts_targets = False
        self.state = _StateComparison()
        self.has_collected = False  # a metric's list has grown

    def add(self, whole: _CheckRun, logged: dict[Any, Any], split: _CheckRun, tolerance: float) -> None:
        micro_batches = split.attempt.micro_batches
        outputs = split.attempt.outputs
        has_outputs = outputs and all(output is not None for output in (*whole.attempt.outputs, *outputs))
        if has_outputs and self._stage.is_training:
            self._add_loss(whole, split, tolerance)
        if has_outputs:
            self._outputs.observe("outputs", whole.attempt.outputs[0], outputs, micro_batches)
        self._updates = split.attempt.updates
        self._counts_targets |= any(micro_batch.targets is not None for micro_batch in micro_batches)
        split.attempt.logs.compare(logged, self._outputs)
        split.attempt.updates.compare(whole.attempt.updates, micro_batches, self._metrics)
        self.state.compare(whole.changes, split.changes, micro_batches)

    def _add_loss(self, whole: _CheckRun, split: _CheckRun, tolerance: float) -> None:
        """Finds the laws of the loss's terms, and by those the shares of the two halves."""
        result = self.result
        first = whole.attempt.micro_batches[0]
        micro_batches = split.attempt.micro_batches
        samples = [micro_batch.samples for micro_batch in micro_batches]
        if not first.weight or first.targets == 0 or (first.loss and not all(term.size for term in first.loss.terms)):
            return  # a mean over nothing shows nothing
        self._losses.append(float(whole.attempt.outputs[0]["loss"]))
        losses = [micro_batch.loss for micro_batch in micro_batches if micro_batch.loss is not None]
        if math.isnan(self._losses[-1]):
            return
        if first.loss is None:
            targets = _normalized([micro_batch.targets or 0 for micro_batch in micro_batches])
            if any(targets) and not _are_close(targets, _normalized(samples)):
                result.uneven.add(())
            return
        form = first.loss.form
        if any(loss.form != form for loss in losses):
            if all(set(loss.form) == set(form) and len(loss.form) < len(form) for loss in losses):
                result.loops.append(set(form))
            else:  # the samples decide which terms it has
                result.add_laws(form, [set() for _ in form])
            return
        shares = _normalized([micro_batch.weight for micro_batch in micro_batches]) if self._stage.has_weights else None
        terms = zip(first.loss.terms, *(loss.terms for loss in losses))
        gradients = zip(*whole.gradients, *split.gradients)
        result.add_laws(
            form, [_find_laws(*pair, shares, _GRADIENT_ERROR * tolerance) for pair in zip(terms, gradients)]
        )
        if not _is_even(losses, samples):
            result.uneven.add(form)
        for micro_batch, loss in zip(micro_batches, losses):
            micro_batch.share = micro_batch.weight if shares else _weight(loss, result.laws[form], micro_batch.samples)

    def add_rotated(self, whole: _CheckRun, rotated: _CheckRun) -> None:
        """Notes whether the loss depends on which samples are neighbours."""
        losses: Any = [[output and output["loss"] for output in trial.attempt.outputs] for trial in (rotated, whole)]
        self._order_gap = max(self._order_gap, _gap(*losses))

    def add_other_halves(self, whole: _CheckRun, logged: dict[Any, Any], split: _CheckRun, tolerance: float) -> None:
        """Compares the loss and the logged values of halves whose samples have changed places, if they may."""
        outputs = split.attempt.outputs
        if self._order_gap <= tolerance and outputs and all((*whole.attempt.outputs, *outputs)):
            self._add_loss(whole, split, tolerance)
            split.attempt.logs.compare(logged, self._outputs)

    def conclude(self, tolerance: float, earlier: Optional[_Joiner]) -> _CheckResult:
        if self._losses and all(map(math.isnan, self._losses)):
            raise FloatingPointError("the loss is not a number")
        result = self.result
        earlier = earlier or _Joiner({}, {}, can_reorder=True)
        rules = self._outputs.rules(tolerance, earlier.rules, result.is_noisy)
        for path, held in rules.items():
            if not held and "batch_size" not in path and not (self._stage.is_training and path == _LOSS):
                result.unjoinable[path] = self._describe(path)
        # regrouping would change the order in which the step collects its outputs, or which samples are neighbours
        needs_order = self.has_collected or self.state.has_collected or self._order_gap > tolerance
        can_reorder = earlier.can_reorder and not needs_order and self._outputs.is_per_sample(rules)
        metric_rules, metrics = self._updates.conclude(self._metrics.rules(tolerance, earlier.rules))
        if metrics:
            result.differences[str(sorted(metrics))] = (
                f"a {_list_names(metrics)} gets a value for each micro-batch that differs from the batch's (update it"
                " with a value for each sample)"
            )
        result.changed, result.overwritten = self.state.conclude(tolerance)
        result.tolerance = tolerance
        result.joiner = _Joiner(
            {**earlier.rules, **rules, **metric_rules},
            {**earlier.fills, **self._outputs.fills()},
            can_reorder,
            earlier.counts_targets or self._counts_targets,
        )
        return result

    def _describe(self, path: str) -> str:
        if path.startswith("self.log"):
            remedy = "it is no mean, sum or extreme over samples: log a torchmetric, for the epoch"
        else:
            remedy = "return a value for each sample, and combine them in a batch hook"
        gap = self._outputs.worst_gap(path)
        if not math.isfinite(gap):
            return f"`{path}` differs in its form ({remedy})"
        by = f"by {100 * gap:.2g}%" if gap < 1 else "by more than its size"
        return f"`{path}` differs {by} ({remedy})"
