# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tries one batch size on every rank, and says how it went."""

import gc
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING, Any, Callable, Optional, Union

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.tuner._batch_size.evidence import _Memory, _Try
from lightning.pytorch.tuner._batch_size.meter import (
    _count_state,
    _MemoryMeter,
    _RepeatFilter,
    _Shapes,
    _shapes,
    _uses_cudnn_benchmark,
)
from lightning.pytorch.tuner._batch_size.options import _SearchOptions
from lightning.pytorch.tuner._batch_size.stopwatch import _Stopwatch
from lightning.pytorch.tuner._trial.data import _BatchRequest, _TooFewSamples, _TrialLoader
from lightning.pytorch.tuner._trial.ranks import _Failure, _Ranks
from lightning.pytorch.tuner._trial.session import _Trial, _TrialSession
from lightning.pytorch.tuner.report import OUT_OF_MEMORY, PASSED, TOO_FEW_SAMPLES
from lightning.pytorch.utilities._batches.layout import _leading_size
from lightning.pytorch.utilities._batches.size import _BatchSizeSetting, _declared_size, _names_a_batch_size
from lightning.pytorch.utilities._memory import gauge
from lightning.pytorch.utilities._memory.cleanup import _drop_frames, _onednn_is_stuck
from lightning.pytorch.utilities._memory.errors import _may_be_out_of_memory
from lightning.pytorch.utilities._memory.usage import _bytes_in, _describe_memory, _measure_activations
from lightning.pytorch.utilities._state.model import _training_batch_norms
from lightning.pytorch.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    import lightning.pytorch as pl

_SHORT_WINDOW = 2  # batches. The second finds gradients to add to, and later ones take no more memory
_PROBED_STEPS = 2  # of a trial's steps, the first makes the optimizer's state and the second finds it there


@dataclass
class _Result:
    """Holds how one trial went on one rank."""

    outcome: str = PASSED
    ambiguous_error: Any = None  # counts as out of memory only if a smaller size passes
    onednn_is_stuck: bool = False
    samples: Optional[int] = None  # in the data
    memory: Optional[_Memory] = None
    samples_per_second: Optional[float] = None
    is_timing_steady: bool = False
    batches: int = 0
    seconds: float = 0.0
    loader_sizes: tuple[Optional[int], ...] = ()  # the batch sizes that the loaders really had
    keeps_last_batch: bool = False  # a short one, of a model whose BatchNorm layers train
    shapes: set[_Shapes] = field(default_factory=set)  # of each batch's fields
    batch_bytes: int = 0
    counted: list[int] = field(default_factory=list)  # the samples in each batch, of a loader that declares no size

    @property
    def samples_per_batch(self) -> Optional[float]:
        return fmean(self.counted) if self.counted else max(filter(None, self.loader_sizes), default=None)


def _worst_result(votes: list[_Result]) -> _Result:
    """Combines the ranks' results into the worst one, so that the policy decides alike on all ranks."""
    outcomes = {vote.outcome for vote in votes}
    counted = [vote.samples for vote in votes if vote.samples is not None]
    memories = [vote.memory for vote in votes if vote.memory is not None]
    speeds = [vote.samples_per_second for vote in votes if vote.samples_per_second is not None]
    error: Any = next((vote.ambiguous_error for vote in votes if vote.ambiguous_error is not None), None)
    return replace(
        votes[0],
        outcome=next(outcome for outcome in (TOO_FEW_SAMPLES, OUT_OF_MEMORY, PASSED) if outcome in outcomes),
        ambiguous_error=error.rebuild() if isinstance(error, _Failure) else error,
        onednn_is_stuck=any(vote.onednn_is_stuck for vote in votes),
        samples=min(counted, default=None),
        memory=min(memories, key=lambda m: m.budget - m.peak) if len(memories) == len(votes) else None,
        samples_per_second=min(speeds) if len(speeds) == len(votes) else None,
        seconds=max(vote.seconds for vote in votes),
        shapes=max((vote.shapes for vote in votes), key=len),
    )


def _has_no_batch(loader: Any, limit: Union[int, float]) -> bool:
    """Returns whether a run with ``limit`` as its ``limit_*_batches`` would get no batch from ``loader``."""
    return (batches := sized_len(loader)) is not None and batches * min(limit, 1) < 1


class _SizeTrials:
    """Runs the trials of one search.

    Weights and optimizers continue from one trial to the next, so that only the first has to make their state.

    """

    def __init__(
        self,
        trainer: "pl.Trainer",
        session: _TrialSession,
        options: _SearchOptions,
        setting: _BatchSizeSetting,
        ranks: _Ranks,
        is_oom_error: Callable[[BaseException], bool],
    ) -> None:
        self._trainer = trainer
        self._session = session
        self._options = options
        self._ranks = ranks
        self._setting = setting
        self._is_oom_error = is_oom_error
        self._gauge = gauge._gauge_for(trainer.strategy.root_device, trainer.num_devices)
        self._request = _BatchRequest(0)
        self._has_probed = False
        self._whole_data: dict[int, Optional[int]] = {}  # by size: the samples of a pass that had only one batch

    def run(self, wanted: _Try) -> _Result:
        return _worst_result(self._ranks.vote(partial(self._attempt, wanted)))

    def describe_memory(self, batch_bytes: int) -> str:
        """Measures the forward pass at size 1, and says what takes the memory."""
        model = self._trainer.lightning_module
        with _measure_activations() as activations:
            self.run(_Try(1))
        return _describe_memory(model, self._trainer.optimizers, batch_bytes, sum(activations.values()))

    def _attempt(self, wanted: _Try) -> _Result:
        result = _Result()
        start = perf_counter()
        meter = _MemoryMeter(self._gauge, by_operation=wanted.is_probe)
        self._gauge.release()
        with self._session.trial([meter]) as trial:
            states_before, had_gradients = _count_state(self._trainer)
            try:
                self._try(trial, meter, wanted, result)
            except _TooFewSamples as shortage:
                result.outcome = TOO_FEW_SAMPLES
                result.samples = shortage.available
            except Exception as error:
                meter.stop()
                is_certain = self._is_oom_error(error)
                if not is_certain and not _may_be_out_of_memory(error):
                    raise
                _drop_frames(error)
                result.outcome = OUT_OF_MEMORY
                result.ambiguous_error = None if is_certain else self._ranks.sendable(error)
            finally:
                meter.stop()
            trial.release()
            if result.outcome == OUT_OF_MEMORY:
                self._session.clean_up_after_a_failure(
                    has_partial_state=_count_state(self._trainer)[0] != states_before
                )
                if not had_gradients:  # else they stay, so that the next size that is too large fails in its first step
                    self._trainer.lightning_module.zero_grad()
                gc.collect()
        self._gauge.release()  # the vote needs room too
        if (after := self._gauge.read()) is not None:
            peak = max(meter.constant_peak, *meter.peaks, after.in_use)
            budget = after.budget
            if result.memory is not None:
                budget = min(budget, result.memory.budget)
            peaks = meter.peaks if wanted.is_probe else ()
            result.memory = _Memory(peak, budget, after.in_use, after.overrun_is_fatal, peaks)
            if result.outcome == PASSED and after.overrun_is_fatal and peak > budget > after.in_use:
                result.outcome = OUT_OF_MEMORY
        result.onednn_is_stuck = result.ambiguous_error is not None and _onednn_is_stuck()
        result.seconds = perf_counter() - start
        return result

    def _try(self, trial: _Trial, meter: _MemoryMeter, wanted: _Try, result: _Result) -> None:
        trainer = self._trainer
        options = self._options
        size = wanted.size
        steps = 1 if wanted.is_probe else options.steps_per_trial
        may_skip = self._has_probed and options.mode == "estimate" and not trial.model_controls_steps
        sure_steps = max(steps - _PROBED_STEPS, 1)
        self._has_probed |= wanted.is_probe
        evaluation_batches = max(steps, 1 + _uses_cudnn_benchmark(trainer))
        self._setting.set(size)
        trainer._micro_batches = None  # in micro-batches, any size would fit
        if (window := options.accumulation_for(size, trainer)) is not None or wanted.is_probe:
            trainer.accumulate_grad_batches = min(window or trainer.accumulate_grad_batches, _SHORT_WINDOW)
        # the hooks run on all ranks together, since they may wait for each other
        loader = trial.load()
        is_training = trial.stage == RunningStage.TRAINING
        if not is_training and len(loader.flattened) > 1:
            raise MisconfigurationException(
                f"The Batch size finder cannot be used with multiple {trial.stage.dataloader_prefix} dataloaders."
                " Search with the one whose batches are heaviest."
            )
        if is_training and trainer.enable_validation:
            validation = trial.load(validation=True)
            if size > 1 and any(
                _declared_size(each) == size and _has_no_batch(each, trainer.limit_val_batches)
                for each in validation.flattened
            ):
                raise _TooFewSamples(None)
            # each of several loaders may have a step of its own
            repeats = _RepeatFilter(meter, sure_steps) if may_skip and len(validation.flattened) == 1 else None
            validation.serve(_BatchRequest(evaluation_batches, should_skip=repeats))
        declared = tuple(map(_declared_size, loader.flattened))
        result.loader_sizes = declared
        if size in result.loader_sizes or _names_a_batch_size(options.batch_arg_name):  # else it counts no samples
            result.samples = loader.samples
        keeps_short = any(getattr(each, "drop_last", True) is False for each in loader.flattened)
        has_batch_norm = is_training and bool(_training_batch_norms(trainer.lightning_module.modules()))
        result.keeps_last_batch = keeps_short and has_batch_norm
        if result.samples is not None and 0 < result.samples < size:
            raise _TooFewSamples(result.samples)
        limit = getattr(trainer, f"limit_{trial.stage.dataloader_prefix}_batches")
        if size > 1 and 0 < limit < 1 and any(_has_no_batch(each, limit) for each in loader.flattened):
            raise _TooFewSamples(None)

        def note(batch: Any) -> None:
            result.batches += 1
            result.shapes.add(_shapes(batch))
            result.batch_bytes = _bytes_in(batch) if size == 1 else 0
            if not any(declared) and (samples := _leading_size(batch)):
                result.counted.append(samples)
                result.loader_sizes = (result.counted[0],)

        def after_steps() -> None:
            watch.finish(result.batches)
            if (reading := self._gauge.read()) is not None:  # the workers take from the host's budget while they live
                result.memory = _Memory(reading.peak, reading.budget, reading.in_use)

        is_timed = options.mode == "throughput" and not wanted.is_probe
        watch = self._stopwatch(trial, loader, is_timed)
        batches = trial.batches_for(steps + 1) if is_training else evaluation_batches  # the meter may add a step
        self._request = replace(
            self._request,
            batches=watch.max_batches if is_timed else batches,
            size=size,
            make_batch=partial(options.worst_case, size) if options.worst_case is not None else None,
            before_fetch=watch.lap,
            should_skip=_RepeatFilter(meter, trial.batches_for(sure_steps)) if may_skip else None,
            after_fetch=note,
        )
        loader.serve(self._request)
        with self._ranks.without_collectives():
            trial.run(None if is_timed else steps, after_steps)
        self._check_if_data_has_grown(size, result.counted[0] if result.counted and loader.has_one_batch else None)
        if (speed := watch.batches_per_second) is not None and not wanted.is_probe:
            result.samples_per_second = speed * (result.samples_per_batch or size)
            result.is_timing_steady = watch.is_steady

    def _check_if_data_has_grown(self, size: int, samples: Optional[int]) -> None:
        """Raises if a smaller size has already held all ``samples`` of a loader that has no length."""
        self._whole_data[size] = samples
        smallest = min(other for other, found in self._whole_data.items() if found == samples)
        if samples is not None and smallest < size and None in self._whole_data.values():
            raise _TooFewSamples(smallest)

    def _stopwatch(self, trial: _Trial, loader: _TrialLoader, is_timed: bool) -> _Stopwatch:
        window = self._trainer.accumulate_grad_batches if trial.stage == RunningStage.TRAINING else 1
        if not is_timed:
            return _Stopwatch(self._gauge.wait, warm_up=window, group=window)
        workers = max(getattr(each, "num_workers", 0) for each in loader.flattened)
        prefetched = workers * max(getattr(each, "prefetch_factor", 0) or 0 for each in loader.flattened)
        return _Stopwatch.steady(self._gauge.wait, self._options.steps_per_trial, window, workers, prefetched)
