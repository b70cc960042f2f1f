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
from lightning.pytorch.tuner._batch_size.findings import _explain_failure, _warn_about_data
from lightning.pytorch.tuner._batch_size.options import _SearchOptions
from lightning.pytorch.tuner._batch_size.policy import _Answer, _binsearch, _Evidence, _Policy, _power
from lightning.pytorch.tuner._batch_size.policy_confirm import _Confirming
from lightning.pytorch.tuner._batch_size.policy_estimate import _estimate
from lightning.pytorch.tuner._batch_size.policy_throughput import _throughput
from lightning.pytorch.tuner._batch_size.trial import _Result, _SizeTrials
from lightning.pytorch.tuner._trial.data import _declared_size
from lightning.pytorch.tuner._trial.ranks import _Ranks
from lightning.pytorch.tuner._trial.session import _check_may_search, _TrialSession
from lightning.pytorch.tuner.report import TOO_FEW_SAMPLES, BatchSizeReport, BatchSizeTrial
from lightning.pytorch.utilities._memory.heap import _keep_tensors_out_of_the_heap
from lightning.pytorch.utilities._memory.onednn import _turn_onednn_off
from lightning.pytorch.utilities.parsing import _lightning_get_all_attr_holders, lightning_getattr, lightning_setattr
from lightning.pytorch.utilities.rank_zero import rank_zero_info

if TYPE_CHECKING:
    import lightning.pytorch as pl

_POLICIES: dict[str, _Policy] = {
    "power": _power,
    "binsearch": _binsearch,
    "estimate": _estimate,
    "throughput": _throughput,
}
_MODES_WITH_MARGIN = ("binsearch", "estimate")


class _Search:
    def __init__(self, trainer: "pl.Trainer", options: _SearchOptions) -> None:
        _check_may_search(trainer)
        self._trainer, self._options, self._ranks = trainer, options, _Ranks(trainer)
        self._results: list[_Result] = []
        self.report = BatchSizeReport(options.mode, options.init_val, "`max_trials` is 0")
        model, name = trainer.lightning_module, options.batch_arg_name
        lightning_getattr(model, name)  # raises if there is none
        holders = _lightning_get_all_attr_holders(model, name)
        self._before = [(h, h[name] if isinstance(h, dict) else getattr(h, name)) for h in holders]

    def run(self, is_oom_error: Callable[[BaseException], bool]) -> None:
        """Fills the report, and leaves the batch size as it was."""
        if not self._options.max_trials:
            return
        if self._trainer.strategy.root_device.type == "cpu":
            _keep_tensors_out_of_the_heap()
        try:
            with _TrialSession(self._trainer) as session:
                self._follow_policy(_SizeTrials(self._trainer, session, self._options, self._ranks, is_oom_error))
        finally:
            for holder, value in self._before:
                put = holder.__setitem__ if isinstance(holder, dict) else holder.__setattr__
                put(self._options.batch_arg_name, value)

    def apply(self) -> None:
        size = self.report.batch_size
        if size is None:
            _explain_failure(self._results, self._options)
            return
        _warn_about_data(self.report, self._results, self._options)
        lightning_setattr(self._trainer.lightning_module, self._options.batch_arg_name, size)
        if any(value != size for _, value in self._before) or self._loader_lags():
            _use_new_size(self._trainer)

    def _follow_policy(self, trials: _SizeTrials) -> None:
        options = self._options
        evidence = _Evidence(options.init_val, options.max_val, options.max_trials)
        history: list[BatchSizeTrial] = []
        policy = _POLICIES[options.mode]
        if self._trainer.strategy.root_device.type == "cpu":
            policy = _Confirming(policy, lambda size: _less_margin(size, options))
        while not isinstance(decision := policy(evidence), _Answer):
            if evidence.trials:
                last = evidence.trials[-1]
                verb = "succeeded" if last.passed else "failed"
                rank_zero_info(f"Batch size {last.batch_size} {verb}, trying batch size {decision.size}")
            result = trials.run(decision.size)
            if result.samples:
                evidence = replace(evidence, length=min(result.samples, evidence.length or result.samples))
            if result.outcome != TOO_FEW_SAMPLES or evidence.cap >= decision.size:  # else only the cap was learned
                evidence = _with_trial(evidence, decision.size, result)
                history.append(evidence.trials[-1])
                self._results.append(result)
            if result.onednn_is_stuck:  # the other kernels take other amounts of memory, so the trials so far are void
                _turn_onednn_off()
                evidence = replace(evidence, trials=(), start=max(decision.size // 2, 1))
        size = decision.size
        if size is not None:
            _log_cap(evidence, size)
            if (reduced := _less_margin(size, options)) != size:
                rank_zero_info(f"Applying margin of {options.margin:.1%}, reducing batch size from {size} to {reduced}")
            size = reduced
        self.report = BatchSizeReport(options.mode, size, decision.reason, history)

    def _loader_lags(self) -> bool:
        """Whether the attribute had the right value already, but got it after the running loader was built."""
        loop: Any = self._trainer.fit_loop if self._trainer.state.fn == "fit" else self._trainer._active_loop
        live = tuple(map(_declared_size, getattr(loop._combined_loader, "flattened", ())))
        follows = [t.batch_size in r.loader_sizes for t, r in zip(self.report.trials, self._results) if t.passed]
        return bool(follows) and all(follows) and any(live) and self.report.batch_size not in live


def _with_trial(evidence: _Evidence, size: int, result: _Result) -> _Evidence:
    trial = BatchSizeTrial(size, result.outcome, None, None, result.samples_per_second, result.batches, result.seconds)
    if (reading := result.reading) is not None:
        trial = replace(trial, peak_memory=reading.peak, memory_budget=reading.budget)
        evidence = replace(
            evidence, floor=reading.floor, activations=reading.activations, overrun_is_fatal=reading.overrun_is_fatal
        )
    return replace(evidence, trials=[*evidence.trials, trial])


def _log_cap(evidence: _Evidence, size: int) -> None:
    if size >= evidence.max_val:
        rank_zero_info(f"Reached the maximum batch size limit of {evidence.max_val}. Stopping search.")
    if evidence.length is not None and size >= evidence.length:
        rank_zero_info(f"The batch size {size} is greater or equal than the length of your dataset: {evidence.length}.")


def _less_margin(size: int, options: _SearchOptions) -> int:
    return max(int(size * (1 - options.margin)), 1) if options.mode in _MODES_WITH_MARGIN else size
