# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Decides when the step is checked, and keeps what all checks have found."""

from lightning.pytorch.loops._micro_batches.attempt import _Attempt, _Job
from lightning.pytorch.loops._micro_batches.check import _StepCheck
from lightning.pytorch.loops._micro_batches.findings import _LOSS, _CheckResult
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.utilities._state.walk import _list_names
from lightning.pytorch.utilities.warnings import KeptValueWarning

_SAMPLES = (4, 8, 16)  # a step may refuse the smaller ones
_FIRST_DRAWS = 4  # the samples of one draw may happen to have equal lengths or classes
_DRAWS_FOR_A_DOUBT = 16


class _Checker:
    """Checks the step before the first batch is split, again at doubling intervals, and when a rule is in doubt."""

    def __init__(self, stage: _Stage) -> None:
        self._stage = stage
        self.result = _CheckResult()  # of all checks so far
        self._has_run = False
        self._reported_doubts: set[str] = set()

    @property
    def loss_rule(self) -> str:
        return (self._stage.joiner.rules.get(_LOSS) or ["weighted mean"])[0]

    def check_if_due(self, job: _Job, size: int) -> None:
        """``size`` is the most samples that are known or hoped to fit."""
        stage = self._stage
        state = stage.state
        if job.is_checked or state.uses_in_parts or stage.trainer.predicting:  # a prediction step may write files
            return
        job.is_checked = True
        state.splits += 1
        is_in_lockstep = stage.trainer.world_size > 1 and stage.fixed is not None
        counts = [count for count in _SAMPLES if count <= size] or [max(size, 2) if is_in_lockstep else _SAMPLES[0]]
        if not self._has_run:
            self._has_run = True
            self.result = _StepCheck(stage, job, None, is_in_lockstep).run(counts, range(_FIRST_DRAWS))
            self._adopt_first_result()
        if self.result.joiner is not None and state.splits > 1 and state.splits.bit_count() == 1:
            draws = range(state.splits, state.splits + 1)
            self._add(_StepCheck(stage, job, stage.joiner, is_in_lockstep).run(counts, draws))

    def _adopt_first_result(self) -> None:
        """A resumed run has checked other samples, and has to join and group its parts as the first run did."""
        saved = self._stage.joiner
        found = self.result.joiner
        is_reliable = not self.result.changed  # what each part changes can make any rule hold by chance
        if found is not None and (not saved.rules or (is_reliable and saved.contradicts(found))):
            self._stage.state.joiner = found

    def _add(self, result: _CheckResult) -> None:
        """A later check may fail for lack of memory, which refutes nothing."""
        self._stage.state.joiner = result.joiner or self._stage.joiner
        self.result.findings.update({key: finding for key, finding in result.findings.items() if key != "error"})
        self.result.changed |= result.changed
        self.result.overwritten |= result.overwritten

    def warn(self) -> None:
        """Says how the parts differ, once a batch is really split."""
        findings = dict(self.result.findings)
        if paths := self._not_yet_named(self.result.changed):
            findings[min(paths)] = (
                f"the step changes {_list_names(paths)}, and does so for each part (move the update to a batch hook,"
                " such as `on_train_batch_end`, or collect a value for each sample)"
            )
        self._stage.warn_of_findings(findings)
        if paths := self._not_yet_named(self.result.overwritten):
            self._stage.warn_once(
                f"In micro-batches, each part overwrites {_list_names(paths)}, so a hook reads only the last part's"
                " value. If one does, return the value from the step and take it from the `outputs` of the hook that"
                " ends the batch. If none does, filter `KeptValueWarning`.",
                KeptValueWarning,
            )

    def _not_yet_named(self, paths: set[str]) -> set[str]:
        """A dict that gets a key for each batch is named once."""
        return {path for path in sorted(paths) if self._stage.is_new(f"attribute {path.partition('[')[0]}")}

    def settle_doubts(self, job: _Job, attempt: _Attempt) -> None:
        """Checks on this batch the values that no check has seen, or whose remaining rules disagree on its parts."""
        stage = self._stage
        if self._has_run and self.result.joiner is None:  # the warning has said that nothing was checked
            return
        if stage.trainer.predicting:
            stage.joiner.infer("outputs", attempt.outputs, attempt.parts)
        if not (doubts := self._doubts(attempt)):
            return
        if stage.trainer.predicting:
            stage.warn_once(
                f"The form of {_list_names(doubts)} does not tell how to join it across micro-batches, so"
                " `predict_step` runs on some samples again. Write files in `on_predict_batch_end`."
            )
        loss_rule = self.loss_rule
        counts = [max(*job.part_sizes, _SAMPLES[0])]
        for draw in range(0 if stage.is_sharded else _DRAWS_FOR_A_DOUBT):
            check = _StepCheck(stage, job, stage.joiner, is_in_lockstep=False)
            # fixed noise can make a value zero for any samples, as it does with a random mask
            result = check.run(counts, range(draw, draw + 1), fixes_noise=draw != _FIRST_DRAWS)
            if result.joiner is None:
                break
            self._add(result)
            doubts = self._doubts(attempt)
            if not doubts and (draw + 1 >= _FIRST_DRAWS or self._has_run):
                break
        doubts |= {_LOSS} if self.loss_rule != loss_rule else set()
        self._reported_doubts |= doubts
        self.warn()
        finding = "`{}` could not be checked, and is right only if it is a {}"
        rules = {path: (stage.joiner.rules.get(path) or ["mean"])[0] for path in sorted(doubts)}
        stage.warn_of_findings({path: finding.format(path, rule) for path, rule in rules.items()})

    def _doubts(self, attempt: _Attempt) -> set[str]:
        tolerance = 10 * self.result.tolerance  # or the check could not tell the rules apart
        joiner = self._stage.joiner
        return {
            path for values in attempt.values() for path in joiner.doubts(*values, tolerance)
        } - self._reported_doubts
