# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Asks a policy what to try, runs the trials, and applies the answer."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable

from lightning.pytorch.tuner._batch_size.apply import _use_new_size
from lightning.pytorch.tuner._batch_size.evidence import _Answer, _Evidence, _Outcome, _Policy
from lightning.pytorch.tuner._batch_size.findings import _explain_failure, _warn_about_data
from lightning.pytorch.tuner._batch_size.options import _SearchOptions
from lightning.pytorch.tuner._batch_size.policy import _binsearch, _power
from lightning.pytorch.tuner._batch_size.policy_estimate import _estimate
from lightning.pytorch.tuner._batch_size.policy_throughput import _throughput
from lightning.pytorch.tuner._batch_size.trial import _Result, _SizeTrials
from lightning.pytorch.tuner._trial.hyperparameters import _record_tuned
from lightning.pytorch.tuner._trial.ranks import _Ranks
from lightning.pytorch.tuner._trial.session import _check_may_search, _TrialSession
from lightning.pytorch.tuner.report import PASSED, TOO_FEW_SAMPLES, BatchSizeReport, BatchSizeTrial
from lightning.pytorch.utilities._batch_size import _BatchSizeSetting, _declared_size
from lightning.pytorch.utilities._memory.heap import _keep_tensors_out_of_the_heap
from lightning.pytorch.utilities._memory.onednn import _turn_onednn_off
from lightning.pytorch.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    import lightning.pytorch as pl

_POLICIES: dict[str, _Policy] = {
    "power": _power,
    "binsearch": _binsearch,
    "estimate": _estimate,
    "throughput": _throughput,
}


class _Search:
    def __init__(self, trainer: "pl.Trainer", options: _SearchOptions) -> None:
        _check_may_search(trainer)
        self._trainer, self._options, self._ranks = trainer, options, _Ranks(trainer)
        self._results: list[_Result] = []
        self._setting = _BatchSizeSetting(trainer, options.batch_arg_name)
        self._before = self._setting.snapshot()
        self._start = _Evidence(
            options.init_val,
            options.max_val,
            options.max_trials,
            margin=options.margin,
            sizes=options.allowed_sizes(trainer),
        )
        self.report = BatchSizeReport(options.mode, self._start.at_most(options.init_val), "`max_trials` is 0")

    def run(self, is_oom_error: Callable[[BaseException], bool]) -> None:
        """Fills the report, and leaves the batch size as it was."""
        trainer = self._trainer
        if self._options.max_trials:
            _keep_tensors_out_of_the_heap(trainer.strategy.root_device)
            try:
                with _TrialSession(trainer) as session:
                    self._follow_policy(
                        _SizeTrials(trainer, session, self._options, self._setting, self._ranks, is_oom_error)
                    )
            finally:
                self._before.restore()
        if self.report.batch_size is not None:
            self.report.accumulate_grad_batches = self._options.accumulation_for(self.report.batch_size, trainer)

    def apply(self) -> None:
        size, accumulation = self.report.batch_size, self.report.accumulate_grad_batches
        if size is None:
            _explain_failure(self._results, self._options)
            return
        _warn_about_data(self.report, self._results, self._options)
        is_new = any(value != size for value in self._setting.values()) or self._loader_lags()
        self._setting.set(size)
        _record_tuned(self._trainer, self._options.batch_arg_name, size)
        if is_new or accumulation not in (None, self._trainer.accumulate_grad_batches):
            _use_new_size(self._trainer, accumulation)

    def _follow_policy(self, trials: _SizeTrials) -> None:
        options, evidence = self._options, self._start
        history: list[BatchSizeTrial] = []
        while not isinstance(decision := _POLICIES[options.mode](evidence), _Answer):
            if evidence.trials:
                last = evidence.trials[-1]
                verb = "succeeded" if last.passed else "failed"
                rank_zero_info(f"Batch size {last.size} {verb}, trying batch size {decision.size}")
            result = trials.run(decision)
            if result.samples:
                evidence = replace(evidence, length=min(result.samples, evidence.length or result.samples))
            if result.outcome != TOO_FEW_SAMPLES or evidence.cap >= decision.size:  # else only the cap was learned
                passed = result.outcome == PASSED
                outcome = _Outcome(
                    decision.size, passed, result.memory, result.samples_per_second, result.is_timing_steady
                )
                evidence = replace(evidence, trials=[*evidence.trials, outcome])
                history.append(_for_the_report(decision.size, result))
                self._results.append(result)
            if result.onednn_is_stuck:  # the other kernels take other amounts of memory, so the trials so far are void
                _turn_onednn_off(
                    "The search starts again. To keep it, use `mode='estimate'`, which stays clear of the limit, or set"
                    " the batch size yourself in a new process."
                )
                evidence = replace(evidence, trials=(), start=max(decision.size // 2, 1))
        if decision.size is not None:
            _log_answer(evidence, decision.size, options)
            if evidence.length and any(result.keeps_last_batch for result in self._results):
                decision = replace(decision, size=_without_last_batch_of_one(decision.size, evidence))
        self.report = BatchSizeReport(options.mode, decision.size, decision.reason, history)

    def _loader_lags(self) -> bool:
        """Whether the attribute had the right value already, but got it after the running loader was built."""
        loop: Any = self._trainer.fit_loop if self._trainer.state.fn == "fit" else self._trainer._active_loop
        live = tuple(map(_declared_size, getattr(loop._combined_loader, "flattened", ())))
        follows = [t.batch_size in r.loader_sizes for t, r in zip(self.report.trials, self._results) if t.passed]
        return bool(follows) and all(follows) and any(live) and self.report.batch_size not in live


def _without_last_batch_of_one(size: int, evidence: _Evidence) -> int:
    """BatchNorm cannot train on one sample."""
    assert evidence.length is not None
    smaller = (evidence.at_most(candidate) for candidate in range(size, 1, -1))
    chosen = next((candidate for candidate in smaller if candidate > 1 and evidence.length % candidate != 1), size)
    if chosen != size:
        rank_zero_info(f"Reducing the batch size from {size} to {chosen}, so that BatchNorm gets no last batch of one")
    return chosen


def _for_the_report(size: int, result: _Result) -> BatchSizeTrial:
    memory = result.memory if result.outcome == PASSED else None
    peak, budget = (None, None) if memory is None else (memory.peak, memory.budget)
    return BatchSizeTrial(size, result.outcome, peak, budget, result.samples_per_second, result.batches, result.seconds)


def _log_answer(evidence: _Evidence, size: int, options: _SearchOptions) -> None:
    best = evidence.best
    if best >= evidence.max_val:
        rank_zero_info(f"Reached the maximum batch size limit of {evidence.max_val}. Stopping search.")
    if evidence.length is not None and best >= evidence.length:
        rank_zero_info(f"The batch size {best} is greater or equal than the length of your dataset: {evidence.length}.")
    if size < best and options.margin and options.mode in ("binsearch", "estimate"):
        rank_zero_info(f"Applying margin of {options.margin:.1%}, reducing batch size from {best} to {size}")
