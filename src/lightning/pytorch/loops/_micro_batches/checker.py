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

from lightning.pytorch.loops._micro_batches.attempt import _Attempt, _RunningBatch
from lightning.pytorch.loops._micro_batches.check import _StepCheck
from lightning.pytorch.loops._micro_batches.observations import _LOSS, _CheckResult
from lightning.pytorch.loops._micro_batches.outputs import _WEIGHTS
from lightning.pytorch.loops._micro_batches.split import _MicroBatch, _Selection
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.loops._micro_batches.terms import (
    _is_even,
    _Loss,
    _normalized,
    _weight,
    _why_uncertain,
)
from lightning.pytorch.utilities._batches.layout import _possible_sizes
from lightning.pytorch.utilities._ranks.collectives import _mean_over_ranks
from lightning.pytorch.utilities._state.walk import _list_names
from lightning.pytorch.utilities.warnings import KeptValueWarning, LoggedValueWarning

_SAMPLES = (4, 8, 16)  # a step may refuse the smaller ones
_FIRST_SUBSETS = 4  # the samples of one subset may happen to have equal lengths or classes
_NEW_SUBSETS = 2  # for a step that has taken another path
_MOST_SUBSETS = 16  # for what a split batch has shown, and no check has met
# the graph does not show every way to couple samples, so the check is repeated at doubling intervals
_LONGEST_GAP = 256  # in split batches


class _Checker:
    """Checks the step before the first batch is split, and again when a split batch shows something new."""

    def __init__(self, stage: _Stage, is_in_lockstep: bool) -> None:
        self._stage = stage
        self._is_in_lockstep = is_in_lockstep and stage.trainer.world_size > 1  # all ranks check at the same batch
        self.result = _CheckResult()  # of all checks so far
        self._has_run = False
        self._seen: set[tuple] = set()  # the kinds of losses and of changes to the state that were checked
        self._reported_paths: set[str] = set()

    def check_if_due(self, batch: _RunningBatch, size: int) -> None:
        """Runs the first check, or a periodic one.

        ``size`` is the most samples that are known or hoped to fit.

        """
        stage = self._stage
        state = stage.state
        if batch.is_counted or state.uses_in_parts or stage.trainer.predicting:  # a prediction step may write files
            return
        batch.is_counted = True
        state.splits += 1
        is_in_lockstep = self._is_in_lockstep
        counts = [count for count in _SAMPLES if count <= size] or [max(size, 2) if is_in_lockstep else _SAMPLES[0]]
        if not self._has_run:
            self._has_run = batch.is_checked = True
            self.result = _StepCheck(stage, batch, None, is_in_lockstep).run(counts, range(_FIRST_SUBSETS))
            self._adopt_first_result()
        elif self.result.joiner is not None and (state.splits.bit_count() == 1 or state.splits % _LONGEST_GAP == 0):
            subsets = range(state.splits, state.splits + 1)
            self._add(_StepCheck(stage, batch, stage.joiner, is_in_lockstep).run(counts, subsets))
        state.prefers_whole |= self.result.differs

    def _adopt_first_result(self) -> None:
        """Takes the first check's rules, unless a resumed run has to join and group its samples as it did before."""
        stage = self._stage
        found = self.result.joiner
        is_reliable = not self.result.changed  # what each micro-batch changes can make any rule hold by chance
        if found is not None and (not stage.joiner.rules or (is_reliable and stage.joiner.contradicts(found))):
            stage.state.joiner = found
        is_uneven = bool(self.result.uneven)
        if stage.is_training and stage.communicates:  # the ranks have to call the step equally often
            is_uneven = _mean_over_ranks(stage.trainer, [is_uneven])[0] > 0
        stage.state.counts_first |= is_uneven

    def _add(self, result: _CheckResult) -> None:
        if result.joiner is not None:  # a later check may fail for lack of memory, which refutes nothing
            self._stage.state.joiner = result.joiner
            self.result.add(result)

    def review(self, batch: _RunningBatch, attempt: _Attempt) -> Optional[str]:
        """Checks on a split batch what no check has met, and gives each of its micro-batches its share of the loss.

        Returns why they may not give the whole batch's gradients, if that is so.

        """
        stage = self._stage
        micro_batches = attempt.returned().micro_batches
        if self._has_run and self.result.joiner is None:  # the step cannot be checked, which the warning says
            self._set_shares(attempt)
            return None
        self._check_order(batch, attempt)
        if stage.trainer.predicting:
            self._infer_rules(attempt)
        if not stage.communicates:  # the other ranks may have nothing new to check
            self._check_what_is_new(batch, attempt)
        self._set_shares(attempt)
        for path in self._unchecked_paths(attempt):
            self._reported_paths.add(path)
            rule = (stage.joiner.rules.get(path) or ["mean"])[0]
            self.result.unjoinable[path] = f"`{path}` could not be checked, and is right only if it is a {rule}"
        if not (stage.is_training and micro_batches):
            return None
        reason = self._why_uncertain(micro_batches)
        # the terms of a loss that cannot be read may change unseen
        stage.state.prefers_whole |= bool(reason) or self.result.differs or not self._are_readable(micro_batches)
        return reason

    def _check_order(self, batch: _RunningBatch, attempt: _Attempt) -> None:
        """Notes once whether the outputs are in another order than the batch, which a few samples may not show."""
        if batch.has_uneven_lengths and _possible_sizes(attempt.outputs[0]) and self._stage.is_new("order"):
            samples = batch.take_apart()
            if isinstance(samples, _Selection) and samples.is_sorted_by_collate_fn():
                self.result.unjoinable["order"] = (
                    "the `collate_fn` sorts its samples, so the outputs are in another order than the batch (return"
                    " the labels or ids along with them, or define `split_batch`)"
                )

    def _infer_rules(self, attempt: _Attempt) -> None:
        """Joins predictions by their shapes where it can, since a check would run ``predict_step`` again."""
        self._stage.joiner.infer("outputs", attempt.outputs, attempt.micro_batches)
        if paths := self._unchecked_paths(attempt):
            self._stage.warn_once(
                f"Cannot tell how to join {_list_names(paths)} across micro-batches, so `predict_step` runs on some"
                " samples again. Write files in `on_predict_batch_end`."
            )

    def _check_what_is_new(self, batch: _RunningBatch, attempt: _Attempt) -> None:
        """Checks subsets of a batch until they have met its kind of loss, and tell how to join all of its values."""
        stage = self._stage
        micro_batches = attempt.returned().micro_batches
        kind = (*self._kind(micro_batches), batch.has_uneven_lengths, *(node.path for node, _ in batch.start.changed()))
        is_new = kind not in self._seen
        self._seen.add(kind)
        fewest = _NEW_SUBSETS if is_new and not (batch.is_checked or stage.trainer.predicting) else 0
        for subset in range(_MOST_SUBSETS):
            self._set_shares(attempt)
            if subset >= fewest and (not is_new or self._has_met(micro_batches)) and not self._unchecked_paths(attempt):
                return
            check = _StepCheck(stage, batch, stage.joiner, is_in_lockstep=False)
            self._add(result := check.run([max(*batch.sizes, _SAMPLES[0])], range(subset, subset + 1)))
            if result.joiner is None:
                return
            fewest = fewest if self._has_run else _FIRST_SUBSETS

    def _are_readable(self, micro_batches: Sequence[_MicroBatch]) -> bool:
        return all(map(self._is_readable, micro_batches))

    def _is_readable(self, micro_batch: _MicroBatch) -> bool:
        loss = micro_batch.loss
        return not (loss is None or loss.is_compiled or set(loss.form) in self.result.loops)

    def _readable_losses(self, micro_batches: Sequence[_MicroBatch]) -> list[_Loss]:
        return [
            micro_batch.loss
            for micro_batch in micro_batches
            if micro_batch.loss is not None and self._is_readable(micro_batch)
        ]

    def _kind(self, micro_batches: Sequence[_MicroBatch]) -> tuple:
        """Returns what tells this batch's loss from those for which the step has been checked."""
        losses = self._readable_losses(micro_batches)
        outlines = frozenset((loss.form, loss.outline, *(not term.factor for term in loss.terms)) for loss in losses)
        return outlines, _is_even(losses, [micro_batch.samples for micro_batch in micro_batches])

    def _has_met(self, micro_batches: Sequence[_MicroBatch]) -> bool:
        """Returns whether a check has met these terms, and with uneven denominators if they have those here."""
        forms, is_even = self._kind(micro_batches)
        return all(form in (self.result.laws if is_even else self.result.uneven) for form, *_ in forms)

    def _unchecked_paths(self, attempt: _Attempt) -> set[str]:
        """Returns the paths of the values that no check has seen, or whose remaining rules disagree on this batch."""
        tolerance = 10 * self.result.tolerance  # or the check could not tell the rules apart
        joiner = self._stage.joiner
        unchecked_paths = {path for values in attempt.values() for path in joiner.unchecked_paths(*values, tolerance)}
        is_read = self._stage.is_training and self._are_readable(attempt.returned().micro_batches)
        return unchecked_paths - self._reported_paths - ({_LOSS} if is_read else set())

    def _rule_for_unread_loss(self) -> Optional[str]:
        rules = ("weighted mean",) if self._stage.has_weights else ("mean by targets", "mean", "sum")
        return next((rule for rule in rules if rule in self._stage.joiner.rules.get(_LOSS, ())), None)

    def weight(self, micro_batch: _MicroBatch) -> Optional[float]:
        """Returns what a micro-batch's loss weighs in a mean, or ``None`` if the loss is a sum."""
        if self._stage.has_weights:
            return micro_batch.weight
        if micro_batch.loss is not None and self._is_readable(micro_batch):
            return _weight(micro_batch.loss, self.result.laws.get(micro_batch.loss.form, []), micro_batch.samples)
        rule = self._rule_for_unread_loss() or "mean"
        return None if rule == "sum" else _WEIGHTS[rule](micro_batch)

    def _set_shares(self, attempt: _Attempt) -> None:
        """Sets the factor of each micro-batch's loss.

        Those that the step has skipped keep their samples' share.

        """
        micro_batches = attempt.returned().micro_batches if self._stage.is_training else []
        weights: list = list(map(self.weight, micro_batches))
        if len({loss.form for loss in self._readable_losses(micro_batches)}) > 1:
            # their denominators may count different things
            weights = [micro_batch.weight for micro_batch in micro_batches]
        total = sum(micro_batch.samples for micro_batch in attempt.micro_batches)
        returned = sum(micro_batch.samples for micro_batch in micro_batches) / total
        shares = [1.0] * len(micro_batches) if None in weights else [returned * share for share in _normalized(weights)]
        for micro_batch, share in zip(micro_batches, shares):
            micro_batch.share = share

    def _why_uncertain(self, micro_batches: Sequence[_MicroBatch]) -> Optional[str]:
        result = self.result
        losses = self._readable_losses(micro_batches)
        if losses:
            has_right_value = not result.lacks_gradients or bool(self._stage.joiner.rules.get(_LOSS))
        else:  # the check runs a compiled step eagerly, and so has seen its terms
            has_right_value = self._rule_for_unread_loss() is not None and all(map(all, result.laws.values()))
        if not has_right_value:
            return "the loss is no mean or sum over the samples (if it is over tokens, define `micro_batch_weight`)"
        if not losses:
            return None
        if len(losses) < len(micro_batches) or len({loss.form for loss in losses}) > 1:
            reason: Optional[str] = "the loss has other terms in each micro-batch (choose them in a batch hook)"
        elif (laws := result.laws.get(losses[0].form)) is None:
            reason = "the loss has terms that the check has not met (choose them in a batch hook)"
        else:
            reason = _why_uncertain(losses, laws, [each.samples for each in micro_batches], self._stage.has_weights)
        if reason and result.is_noisy:
            return f"{reason}, or it comes from random numbers that the check cannot hold fixed"
        return reason

    def warn(self, reason: Optional[str] = None) -> None:
        """Says how a batch that is split may differ from the whole one.

        ``reason`` is that from `review`.

        """
        stage = self._stage
        differences = {**self.result.differences, **({_LOSS: reason} if reason else {})}
        if paths := self._not_yet_named(self.result.changed):
            differences[min(paths)] = (
                f"the step changes {_list_names(paths)}, and does so for each micro-batch (move the update to a batch"
                " hook, such as `on_train_batch_end`, or collect a value for each sample)"
            )
        step = f"the {stage.trainer.state.stage.value} step"  # type: ignore[union-attr]
        if new := [difference for key, difference in differences.items() if stage.is_new(key)]:
            stage.warn_once(f"In micro-batches, {step} may not give the whole batch's result: {'; '.join(new)}.")
        if new := [difference for path, difference in self.result.unjoinable.items() if stage.is_new(f"value {path}")]:
            stage.warn_once(
                f"In micro-batches, a value that {step} logs or returns may not be the whole batch's: {'; '.join(new)}."
                " That does not change the gradients. To accept it, filter `LoggedValueWarning`.",
                LoggedValueWarning,
            )
        if paths := self._not_yet_named(self.result.overwritten):
            stage.warn_once(
                f"In micro-batches, each micro-batch overwrites {_list_names(paths)}, so a hook reads only the last"
                " micro-batch's value. If one does, return the value from the step and take it from the `outputs` of"
                " the hook that ends the batch. If none does, filter `KeptValueWarning`.",
                KeptValueWarning,
            )

    def _not_yet_named(self, paths: set[str]) -> set[str]:
        """Returns the paths of which no warning has spoken.

        A dict that gets a key for each batch is named once.

        """
        return {path for path in sorted(paths) if self._stage.is_new(f"attribute {path.partition('[')[0]}")}
