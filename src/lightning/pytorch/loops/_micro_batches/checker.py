# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Decides when the step is checked, and judges each split batch by what the checks have found."""

from collections.abc import Sequence
from typing import Optional

from lightning.pytorch.loops._micro_batches.attempt import _Attempt, _Job
from lightning.pytorch.loops._micro_batches.check import _StepCheck
from lightning.pytorch.loops._micro_batches.findings import _LOSS, _CheckResult
from lightning.pytorch.loops._micro_batches.outputs import _WEIGHTS
from lightning.pytorch.loops._micro_batches.split import _Part
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.loops._micro_batches.terms import (
    _is_even,
    _Loss,
    _normalized,
    _require_certain,
    _Uncertain,
    _weight,
)
from lightning.pytorch.utilities._collectives import _mean_over_ranks
from lightning.pytorch.utilities._state.walk import _list_names
from lightning.pytorch.utilities.warnings import KeptValueWarning, LoggedValueWarning

_SAMPLES = (4, 8, 16)  # a step may refuse the smaller ones
_FIRST_DRAWS = 4  # the samples of one draw may happen to have equal lengths or classes
_NEW_DRAWS = 2  # for a step that has taken another path
_MOST_DRAWS = 16  # for what a split batch has shown, and no check has met
# the graph does not show every way to couple samples, so the check is repeated at doubling intervals
_LONGEST_GAP = 256  # in split batches


class _Checker:
    """Checks the step before the first batch is split, and again when a split batch shows something new."""

    def __init__(self, stage: _Stage) -> None:
        self._stage = stage
        self.result = _CheckResult()  # of all checks so far
        self._has_run = False
        self._seen: set[tuple] = set()  # the kinds of losses and of changes to the state that were checked
        self._reported_doubts: set[str] = set()

    def check_if_due(self, job: _Job, size: int) -> None:
        """Runs the first check, or a periodic one.

        ``size`` is the most samples that are known or hoped to fit.

        """
        stage = self._stage
        state = stage.state
        if job.is_counted or state.uses_in_parts or stage.trainer.predicting:  # a prediction step may write files
            return
        job.is_counted = True
        state.splits += 1
        is_in_lockstep = stage.trainer.world_size > 1 and stage.fixed is not None
        counts = [count for count in _SAMPLES if count <= size] or [max(size, 2) if is_in_lockstep else _SAMPLES[0]]
        if not self._has_run:
            self._has_run = job.is_checked = True
            self.result = _StepCheck(stage, job, None, is_in_lockstep).run(counts, range(_FIRST_DRAWS))
            self._adopt_first_result()
        elif self.result.joiner is not None and (state.splits.bit_count() == 1 or state.splits % _LONGEST_GAP == 0):
            draws = range(state.splits, state.splits + 1)
            self._add(_StepCheck(stage, job, stage.joiner, is_in_lockstep).run(counts, draws))
        state.prefers_whole |= self.result.differs

    def _adopt_first_result(self) -> None:
        """Takes the first check's rules, unless a resumed run has to join and group its samples as it did before."""
        stage = self._stage
        found = self.result.joiner
        is_reliable = not self.result.changed  # what each micro-batch changes can make any rule hold by chance
        if found is not None and (not stage.joiner.rules or (is_reliable and stage.joiner.contradicts(found))):
            stage.state.joiner = found
        is_uneven = bool(self.result.uneven)
        if stage.is_training and self.result.communicates:  # the ranks have to call the step equally often
            is_uneven = _mean_over_ranks(stage.trainer, [is_uneven])[0] > 0
        stage.state.counts_first |= is_uneven

    def _add(self, result: _CheckResult) -> None:
        if result.joiner is not None:  # a later check may fail for lack of memory, which refutes nothing
            self._stage.state.joiner = result.joiner
            self.result.add(result)

    def review(self, job: _Job, attempt: _Attempt) -> Optional[str]:
        """Checks on a split batch what no check has met, and gives each of its micro-batches its share of the loss.

        Returns why they may not give the whole batch's gradients, if that is so.

        """
        stage = self._stage
        parts = attempt.returned()[2]
        is_checkable = self.result.joiner is not None or not self._has_run  # or the warning says that it is not
        if stage.trainer.predicting:
            stage.joiner.infer("outputs", attempt.outputs, attempt.parts)
            if doubts := self._doubts(attempt):
                stage.warn_once(
                    f"Cannot tell how to join {_list_names(doubts)} across micro-batches, so `predict_step` runs on"
                    " some samples again. Write files in `on_predict_batch_end`."
                )
        assert job.start is not None
        kind = (*self._kind(parts), job.has_uneven_lengths, *(node.path for node, _ in job.start.changed()))
        for draw in range(_MOST_DRAWS if is_checkable and not stage.is_sharded else 0):
            self._share_out(attempt)
            is_early = draw < _NEW_DRAWS and not (job.is_checked or stage.trainer.predicting)
            is_new = kind not in self._seen and (is_early or not self._has_met(parts))
            if not (is_new or self._doubts(attempt) or (not self._has_run and 0 < draw < _FIRST_DRAWS)):
                break
            check = _StepCheck(stage, job, stage.joiner, is_in_lockstep=False)
            self._add(result := check.run([max(*job.part_sizes, _SAMPLES[0])], range(draw, draw + 1)))
            if result.joiner is None:
                break
        self._seen.add(kind)
        self._share_out(attempt)
        for path in self._doubts(attempt) if is_checkable else ():
            self._reported_doubts.add(path)
            rule = (stage.joiner.rules.get(path) or ["mean"])[0]
            self.result.unjoinable[path] = f"`{path}` could not be checked, and is right only if it is a {rule}"
        reason = self._why_uncertain(parts) if stage.is_training and parts and is_checkable else None
        # the terms of a loss that cannot be read may change unseen
        is_unread = stage.is_training and not all(map(self._is_readable, parts))
        stage.state.prefers_whole |= bool(reason) or is_unread or self.result.differs
        return reason

    def _is_readable(self, part: _Part) -> bool:
        loss = part.loss
        return not (loss is None or loss.is_compiled or set(loss.form) in self.result.loops)

    def _readable_losses(self, parts: Sequence[_Part]) -> list[_Loss]:
        return [part.loss for part in parts if part.loss is not None and self._is_readable(part)]

    def _kind(self, parts: Sequence[_Part]) -> tuple:
        """Returns what tells this batch's loss from those for which the step has been checked."""
        losses = self._readable_losses(parts)
        outlines = frozenset((loss.form, loss.outline, *(not term.factor for term in loss.terms)) for loss in losses)
        return outlines, _is_even(losses, [part.samples for part in parts])

    def _has_met(self, parts: Sequence[_Part]) -> bool:
        """Returns whether a check has met these terms, and with uneven denominators if they have those here."""
        forms, is_even = self._kind(parts)
        return all(form in (self.result.laws if is_even else self.result.uneven) for form, *_ in forms)

    def _doubts(self, attempt: _Attempt) -> set[str]:
        """Returns the paths of the values that no check has seen, or whose remaining rules disagree on this batch."""
        tolerance = 10 * self.result.tolerance  # or the check could not tell the rules apart
        joiner = self._stage.joiner
        doubts = {path for values in attempt.values() for path in joiner.doubts(*values, tolerance)}
        is_read = self._stage.is_training and all(map(self._is_readable, attempt.returned()[2]))
        return doubts - self._reported_doubts - ({_LOSS} if is_read else set())

    def _rule_for_unread_loss(self) -> Optional[str]:
        rules = ("weighted mean",) if self._stage.has_weights else ("mean by targets", "mean", "sum")
        return next((rule for rule in rules if rule in self._stage.joiner.rules.get(_LOSS, ())), None)

    def weight(self, part: _Part) -> Optional[float]:
        """Returns what a micro-batch's loss weighs in a mean, or ``None`` if the loss is a sum."""
        if self._stage.has_weights:
            return part.weight
        if part.loss is not None and self._is_readable(part):
            return _weight(part.loss, self.result.laws.get(part.loss.form, []), part.samples)
        rule = self._rule_for_unread_loss() or "mean"
        return None if rule == "sum" else _WEIGHTS[rule](part)

    def _share_out(self, attempt: _Attempt) -> None:
        """Sets the factor of each micro-batch's loss.

        Those that the step has skipped keep their samples' share.

        """
        parts = attempt.returned()[2] if self._stage.is_training else []
        weights: list = list(map(self.weight, parts))
        if len({loss.form for loss in self._readable_losses(parts)}) > 1:
            weights = [part.weight for part in parts]  # their denominators may count different things
        returned = sum(part.samples for part in parts) / sum(part.samples for part in attempt.parts)
        shares = [1.0] * len(parts) if None in weights else [returned * share for share in _normalized(weights)]
        for part, share in zip(parts, shares):
            part.share = share

    def _why_uncertain(self, parts: Sequence[_Part]) -> Optional[str]:
        result = self.result
        losses = self._readable_losses(parts)
        if losses:
            has_right_value = not result.lacks_gradients or bool(self._stage.joiner.rules.get(_LOSS))
        else:  # the check runs a compiled step eagerly, and so has seen its terms
            has_right_value = self._rule_for_unread_loss() is not None and all(map(all, result.laws.values()))
        if not has_right_value:
            return "the loss is no mean or sum over the samples (if it is over tokens, define `micro_batch_weight`)"
        if not losses:
            return None
        try:
            if len(losses) < len(parts) or len({loss.form for loss in losses}) > 1:
                raise _Uncertain("the loss has other terms in each micro-batch (choose them in a batch hook)")
            if (laws := result.laws.get(losses[0].form)) is None:
                raise _Uncertain("the loss has terms that the check has not met (choose them in a batch hook)")
            _require_certain(losses, laws, [part.samples for part in parts], self._stage.has_weights)
        except _Uncertain as reason:
            noise = ", or it comes from random numbers that the check cannot hold fixed" if result.is_noisy else ""
            return f"{reason}{noise}"
        return None

    def warn(self, reason: Optional[str] = None) -> None:
        """Says how a batch that is split may differ from the whole one.

        ``reason`` is that from `review`.

        """
        stage = self._stage
        findings = {**self.result.findings, **({_LOSS: reason} if reason else {})}
        if paths := self._not_yet_named(self.result.changed):
            findings[min(paths)] = (
                f"the step changes {_list_names(paths)}, and does so for each part (move the update to a batch hook,"
                " such as `on_train_batch_end`, or collect a value for each sample)"
            )
        step = f"the {stage.trainer.state.stage.value} step"  # type: ignore[union-attr]
        if new := [finding for key, finding in findings.items() if stage.is_new(key)]:
            stage.warn_once(f"In micro-batches, {step} may not give the whole batch's result: {'; '.join(new)}.")
        if new := [finding for path, finding in self.result.unjoinable.items() if stage.is_new(f"value {path}")]:
            stage.warn_once(
                f"In micro-batches, a value that {step} logs or returns may not be the whole batch's: {'; '.join(new)}."
                " That does not change the gradients. To accept it, filter `LoggedValueWarning`.",
                LoggedValueWarning,
            )
        if paths := self._not_yet_named(self.result.overwritten):
            stage.warn_once(
                f"In micro-batches, each part overwrites {_list_names(paths)}, so a hook reads only the last part's"
                " value. If one does, return the value from the step and take it from the `outputs` of the hook that"
                " ends the batch. If none does, filter `KeptValueWarning`.",
                KeptValueWarning,
            )

    def _not_yet_named(self, paths: set[str]) -> set[str]:
        """Returns the paths of which no warning has spoken.

        A dict that gets a key for each batch is named once.

        """
        return {path for path in sorted(paths) if self._stage.is_new(f"attribute {path.partition('[')[0]}")}
