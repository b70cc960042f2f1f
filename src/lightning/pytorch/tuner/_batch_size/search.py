# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Asks a policy what to try, runs the trials, applies the answer, and warns of what the trials showed."""

import gc
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Callable, Optional

from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.tuner._batch_size.evidence import _Answer, _Evidence, _Outcome, _Policy
from lightning.pytorch.tuner._batch_size.meter import _Shapes
from lightning.pytorch.tuner._batch_size.options import _SearchOptions
from lightning.pytorch.tuner._batch_size.policy import _binsearch, _estimate, _power, _throughput
from lightning.pytorch.tuner._batch_size.trial import _Result, _SizeTrials
from lightning.pytorch.tuner._trial.hyperparameters import _record_tuned
from lightning.pytorch.tuner._trial.ranks import _Ranks
from lightning.pytorch.tuner._trial.session import _check_may_search, _TrialSession
from lightning.pytorch.tuner.report import OUT_OF_MEMORY, PASSED, TOO_FEW_SAMPLES, BatchSizeReport, BatchSizeTrial
from lightning.pytorch.utilities._batches.size import (
    _BatchSizeSetting,
    _declared_size,
    _ignored_size,
    _names_a_batch_size,
)
from lightning.pytorch.utilities._memory.cleanup import _limit_heap_growth, _turn_onednn_off
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng

if TYPE_CHECKING:
    import lightning.pytorch as pl

_POLICIES: dict[str, _Policy] = {
    "power": _power,
    "binsearch": _binsearch,
    "estimate": _estimate,
    "throughput": _throughput,
}


class _Search:
    """Runs one batch size search."""

    def __init__(self, trainer: "pl.Trainer", options: _SearchOptions) -> None:
        _check_may_search(trainer)
        self._trainer = trainer
        self._options = options
        self._ranks = _Ranks(trainer)
        self._results: list[_Result] = []
        self._memory_use = ""  # if no size fits
        self._setting = _BatchSizeSetting(trainer, options.batch_arg_name)
        self._before = self._setting.snapshot()
        for value in self._setting.values():
            if not isinstance(value, (Integral, type(None))):
                raise MisconfigurationException(
                    f"`{options.batch_arg_name}` is {value!r}, and the batch size finder needs an int. Make it one, or"
                    " name another attribute in `batch_arg_name`."
                )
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
            gc.collect()  # an earlier Trainer and its model refer to each other, and would count in every trial
            _limit_heap_growth(trainer.strategy.root_device)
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
        size = self.report.batch_size
        accumulation = self.report.accumulate_grad_batches
        if size is None:
            _explain_failure(self._results, self._options, self._memory_use)
            return
        _warn_about_data(self.report, self._results, self._options)
        is_new = any(value != size for value in self._setting.values()) or self._loader_is_outdated()
        self._setting.set(size)
        _record_tuned(self._trainer, self._options.batch_arg_name, size)
        if is_new or accumulation not in (None, self._trainer.accumulate_grad_batches):
            _use_new_size(self._trainer, accumulation)

    def _follow_policy(self, trials: _SizeTrials) -> None:
        options = self._options
        evidence = self._start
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
                history.append(_report_entry(decision.size, result))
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
        elif self._results[-1].outcome == OUT_OF_MEMORY:
            self._memory_use = trials.describe_memory(self._results[-1].batch_bytes)
        self.report = BatchSizeReport(options.mode, decision.size, decision.reason, history)

    def _loader_is_outdated(self) -> bool:
        """Returns whether the attribute got its present value only after the running loader was built."""
        loop: Any = self._trainer.fit_loop if self._trainer.state.fn == "fit" else self._trainer._active_loop
        live = tuple(map(_declared_size, getattr(loop._combined_loader, "flattened", ())))
        follows = [t.batch_size in r.loader_sizes for t, r in zip(self.report.trials, self._results) if t.passed]
        return bool(follows) and all(follows) and any(live) and self.report.batch_size not in live


def _without_last_batch_of_one(size: int, evidence: _Evidence) -> int:
    """Lowers a size that would leave a last batch of one sample, on which BatchNorm cannot train."""
    assert evidence.length is not None
    smaller = (evidence.at_most(candidate) for candidate in range(size, 1, -1))
    chosen = next((candidate for candidate in smaller if candidate > 1 and evidence.length % candidate != 1), size)
    if chosen != size:
        rank_zero_info(f"Reducing the batch size from {size} to {chosen}, so that BatchNorm gets no last batch of one")
    return chosen


def _report_entry(size: int, result: _Result) -> BatchSizeTrial:
    memory = result.memory if result.outcome == PASSED else None
    peak, budget = (None, None) if memory is None else (memory.peak, memory.budget)
    return BatchSizeTrial(
        size,
        result.outcome,
        peak,
        budget,
        result.samples_per_second,
        result.batches,
        result.seconds,
        result.samples_per_batch,
    )


def _log_answer(evidence: _Evidence, size: int, options: _SearchOptions) -> None:
    best = evidence.best
    if best >= evidence.max_val:
        rank_zero_info(f"Reached the maximum batch size limit of {evidence.max_val}. Stopping search.")
    if evidence.length is not None and best >= evidence.length:
        rank_zero_info(f"The batch size {best} is greater or equal than the length of your dataset: {evidence.length}.")
    if size < best and options.margin and options.mode in ("binsearch", "estimate"):
        rank_zero_info(f"Applying margin of {options.margin:.1%}, reducing batch size from {best} to {size}")


def _explain_failure(results: list[_Result], options: _SearchOptions, memory_use: str) -> None:
    if results[-1].ambiguous_error is not None:
        raise results[-1].ambiguous_error
    if results[-1].outcome == TOO_FEW_SAMPLES:
        raise MisconfigurationException(
            "A trial ran no batch, even at batch size 1. Make sure that the dataloader yields data every time that its"
            " hook is called."
        )
    rank_zero_warn(
        f"No batch size fits in memory, not even 1, so `{options.batch_arg_name}` is left as it was. {memory_use}"
        " `Trainer(micro_batch_size='auto')` can also recompute or offload activations."
    )


def _warn_about_data(report: BatchSizeReport, results: list[_Result], options: _SearchOptions) -> None:
    ran = {trial.batch_size: result for trial, result in zip(report.trials, results) if any(result.loader_sizes)}
    real_sizes = {result.loader_sizes for result in ran.values()}
    if len(real_sizes) == 1 and not set(ran) <= set(sizes := next(iter(real_sizes))):
        is_unchanged = len({shapes for result in ran.values() for shapes in result.shapes}) == 1
        if len(ran) > 1 and is_unchanged and sizes != (1,) and _names_a_batch_size(options.batch_arg_name):
            raise _ignored_size(
                options.batch_arg_name, f"its batches had {max(filter(None, sizes))} samples in every trial"
            )
        rank_zero_warn(
            f"The dataloader seems to ignore `{options.batch_arg_name}`: its batch size was {next(filter(None, sizes))}"
            " in every trial, so the result says nothing about memory. Build it from that attribute each time that its"
            " hook is called, or name the right one in `batch_arg_name`."
        )
    # between trials, only the fields that lead with the batch size can be compared
    across = {
        tuple(shape[1:] for shape in shapes if shape[0] == size) for size, r in ran.items() for shapes in r.shapes
    }
    varies = any(len(result.shapes) > 1 for result in results) or _differ_only_in_shape(across)
    if varies and options.worst_case is None:
        rank_zero_warn(
            "The shapes of the batches varied during the search, so a heavier batch than those tried may not fit. Pass"
            " `worst_case=`, a function that builds the heaviest batch of a given size."
        )


def _differ_only_in_shape(signatures: set[_Shapes]) -> bool:
    """Returns whether two batches have the same fields in other shapes.

    A batch with other fields has only matched the size by chance.

    """
    layouts = [tuple(map(len, signature)) for signature in signatures]
    return len(set(layouts)) < len(layouts)


def _use_new_size(trainer: "pl.Trainer", accumulation: Optional[int]) -> None:
    if trainer.state.fn == TrainerFn.FITTING:
        trainer.fit_loop._reloader.request(train=True, val=True, accumulation=accumulation)
        return
    loop: Any = trainer._active_loop
    fetcher = loop._data_fetcher
    if fetcher is None or fetcher.done:
        return
    if loop.batch_progress.current.ready:
        rank_zero_warn(
            "The new batch size applies from the next run on, because this one is under way. To use it at once, search"
            f" from the hook that starts `trainer.{trainer.state.fn.value}()`."  # type: ignore[union-attr]
        )
        return
    with isolate_rng(include_cuda=False):
        fetcher.teardown()
        loop.setup_data()
        loop.reset()


def _expose_loaders(trainer: "pl.Trainer") -> None:
    """Leaves ``trainer.train_dataloader`` and ``trainer.val_dataloaders`` for a ``Tuner``'s caller to look at."""
    if trainer.state.fn == TrainerFn.FITTING:
        trainer.fit_loop._reloader.build_without_workers()
        if trainer.enable_validation:
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
