# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Draws the conclusions from a check of the step: the rules for joining, and the ways in which parts differ."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Optional

from torch import Tensor

from lightning.pytorch.loops._micro_batches.attempt import _Attempt
from lightning.pytorch.loops._micro_batches.outputs import _NUMBER_RULES, _Evidence, _gap, _Joiner
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.loops._micro_batches.state_changes import _Changes, _StateComparison
from lightning.pytorch.utilities._state.walk import _list_names

_LOSS = "outputs['loss']"
_LOSS_RULES = ("weighted mean", "mean by targets", "sum")
_GRADIENT_ROUNDING = 1e-6  # a model that has converged has gradients that are mostly rounding errors


@dataclass
class _CheckResult:
    """Holds the ways in which parts differ from the whole, and the rules for joining their outputs."""

    findings: dict[str, str] = field(default_factory=dict)  # by what they are about
    joiner: Optional[_Joiner] = None  # `None` if the step could not be checked
    changed: set[str] = field(default_factory=set)  # the paths of the values that each part adds to
    overwritten: set[str] = field(default_factory=set)  # and of those that hold the last part's value
    tolerance: float = 0.0

    @property
    def differs(self) -> bool:
        return bool(self.findings or self.changed)


class _Trial(NamedTuple):
    """Holds the results of one run of the step during the check."""

    attempt: _Attempt
    gradients: list[Tensor]
    changes: _Changes


class _Observations:
    """Collects how the parts of each draw relate to their whole."""

    def __init__(self, stage: _Stage) -> None:
        self._stage = stage
        self._outputs = _Evidence()
        self._metrics = _Evidence()
        self._gradient_gaps: dict[str, float] = defaultdict(float)  # the largest, by rule
        self._losses: list[tuple[float, list[float]]] = []  # of the whole, and of the parts
        self._order_gap = 0.0
        self._has_nan = False
        self._has_uneven_targets = False
        self.state = _StateComparison()
        self.has_collected = False  # a metric's list has grown

    def add(self, whole: _Trial, logged: dict[Any, Any], split: _Trial, draw: int) -> None:
        parts = split.attempt.parts
        outputs = split.attempt.outputs
        self._updates = split.attempt.updates
        self._has_uneven_targets |= len({part.targets / part.samples for part in parts if part.targets is not None}) > 1
        split.attempt.logs.compare(logged, self._outputs, draw)
        split.attempt.updates.compare(whole.attempt.updates, parts, self._metrics, draw)
        self.state.compare(whole.changes, split.changes, parts, draw)
        if not outputs or any(output is None for output in (*whole.attempt.outputs, *outputs)):
            return
        self._outputs.observe("outputs", whole.attempt.outputs[0], outputs, parts, draw)
        if not self._stage.is_training:
            return
        if math.isnan(loss := float(whole.attempt.outputs[0]["loss"])):
            self._has_nan |= bool(whole.attempt.parts[0].weight) and whole.attempt.parts[0].targets != 0
            return
        self._losses.append((loss, [float(output["loss"]) for output in outputs]))
        for rule in _LOSS_RULES if whole.gradients else ():
            error = (_NUMBER_RULES[rule](split.gradients, parts) - whole.gradients[0]).nan_to_num(math.inf)
            # the parts' gradients may nearly cancel out
            size = max(whole.gradients[0].norm(), *(gradient.nan_to_num().norm() / 2 for gradient in split.gradients))
            gap = float(error.norm() / size) if error.abs().max() > _GRADIENT_ROUNDING else 0.0
            self._gradient_gaps[rule] = max(self._gradient_gaps[rule], gap)

    def add_rotated(self, whole: _Trial, rotated: _Trial) -> None:
        """Notes whether the loss depends on which samples are neighbours."""
        losses: Any = [[output and output["loss"] for output in trial.attempt.outputs] for trial in (rotated, whole)]
        self._order_gap = max(self._order_gap, _gap(*losses))

    def conclude(self, tolerance: float, earlier: Optional[_Joiner]) -> _CheckResult:
        if self._has_nan and not self._losses:
            raise FloatingPointError("the loss is not a number")
        earlier = earlier or _Joiner({}, {}, can_reorder=True)
        rules = self._outputs.rules(tolerance, earlier.rules)
        findings = {path: self._describe(path) for path, held in rules.items() if not held and "batch_size" not in path}
        if self._losses:
            allowed = _LOSS_RULES[:1] if self._stage.has_weights else _LOSS_RULES
            held = [
                rule for rule in rules[_LOSS] if rule in _LOSS_RULES and self._gradient_gaps[rule] <= 10 * tolerance
            ]
            rules[_LOSS] = [rule for rule in held if rule in allowed]
            findings.update({} if rules[_LOSS] else {_LOSS: self._describe_loss("sum" in held)})
        # regrouping would change the order in which the step collects its outputs, or which samples are neighbours
        needs_order = self.has_collected or self.state.has_collected or self._order_gap > tolerance
        can_reorder = earlier.can_reorder and not needs_order and self._outputs.is_per_sample(rules)
        metric_rules, metrics = self._updates.conclude(self._metrics.rules(tolerance, earlier.rules))
        if metrics:
            findings[str(sorted(metrics))] = (
                f"a {_list_names(metrics)} gets a value for each part that differs from the batch's (update it with a"
                " value for each sample)"
            )
        changed, overwritten = self.state.conclude(tolerance)
        joiner = _Joiner(
            {**earlier.rules, **rules, **metric_rules},
            {**earlier.fills, **self._outputs.fills()},
            can_reorder,
            earlier.counts_targets or self._has_uneven_targets,
        )
        return _CheckResult(findings, joiner, changed, overwritten, tolerance)

    def _describe(self, path: str) -> str:
        if path.startswith("self.log"):
            remedy = "it is no mean, sum or extreme over samples: log a torchmetric, for the epoch"
        else:
            remedy = "return a value for each sample, and combine them in a batch hook"
        return f"`{path}` differs {_by(self._outputs.worst_gap(path))} ({remedy})"

    def _describe_loss(self, is_sum: bool) -> str:
        gaps = f"the loss differs {_by(self._outputs.worst_gap(_LOSS))}"
        if gradient_gap := self._gradient_gaps[_LOSS_RULES[0]]:
            gaps = f"the gradient differs {_by(gradient_gap)}, and {gaps}"
        if is_sum:
            return f"{gaps} (it is a sum over the samples: take the mean, or do without `micro_batch_weight`)"
        coupled = "a loss that couples samples, as a contrastive one does: run the encoder with `self.in_parts`"
        weighted = "a mean over tokens or with class weights: define `micro_batch_weight`"
        if self._stage.has_weights:
            weighted = "divided by something else than what `micro_batch_weight` returns"
        is_between = all(min(parts) <= whole <= max(parts) for whole, parts in self._losses)
        first, second = (weighted, coupled) if is_between else (coupled, weighted)
        return f"{gaps} (it is likely {first}; or else {second})"


def _by(gap: float) -> str:
    return f"by {100 * gap:.2g}%" if gap < 1 else "by more than its size" if math.isfinite(gap) else "in its form"
