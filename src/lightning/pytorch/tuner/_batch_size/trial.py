# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tries one batch size in this process, and says how it went."""

import traceback
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Callable, Optional

from lightning.pytorch.callbacks.lambda_function import LambdaCallback
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.tuner._batch_size.options import _SearchOptions
from lightning.pytorch.tuner._batch_size.stopwatch import _Stopwatch
from lightning.pytorch.tuner._trial.data import _declared_size, _Demand, _TooFewSamples, _TrialLoader
from lightning.pytorch.tuner._trial.ranks import _Failure, _Ranks
from lightning.pytorch.tuner._trial.session import _Trial, _TrialSession
from lightning.pytorch.tuner.report import OUT_OF_MEMORY, PASSED, TOO_FEW_SAMPLES
from lightning.pytorch.utilities._batch import _fields, _is_array, _leading_size
from lightning.pytorch.utilities._memory.errors import _causes, _may_be_out_of_memory
from lightning.pytorch.utilities._memory.gauge import _gauge_for, _Reading
from lightning.pytorch.utilities._memory.onednn import _onednn_is_stuck
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.memory import garbage_collection_cuda
from lightning.pytorch.utilities.parsing import lightning_setattr

if TYPE_CHECKING:
    import lightning.pytorch as pl


@dataclass
class _Result:
    outcome: str = PASSED
    ambiguous_error: Optional[BaseException] = (
        None  # an error that counts as out of memory only if a smaller size passes
    )
    onednn_is_stuck: bool = False
    samples: Optional[int] = None  # in the data
    reading: Optional[_Reading] = None
    samples_per_second: Optional[float] = None
    batches: int = 0
    seconds: float = 0.0
    loader_sizes: tuple[Optional[int], ...] = ()  # the batch sizes that the loaders really had
    shapes: set[tuple[tuple[int, ...], ...]] = field(default_factory=set)  # of each batch's fields


def _worst(votes: list[_Result]) -> _Result:
    """The same on every rank, so that the policies decide alike."""
    outcomes = {vote.outcome for vote in votes}
    counted = [vote.samples for vote in votes if vote.samples is not None]
    readings = [vote.reading for vote in votes if vote.reading is not None]
    speeds = [vote.samples_per_second for vote in votes if vote.samples_per_second is not None]
    error: Any = next((vote.ambiguous_error for vote in votes if vote.ambiguous_error is not None), None)
    return replace(
        votes[0],
        outcome=next(outcome for outcome in (TOO_FEW_SAMPLES, OUT_OF_MEMORY, PASSED) if outcome in outcomes),
        ambiguous_error=error.rebuild() if isinstance(error, _Failure) else error,
        onednn_is_stuck=any(vote.onednn_is_stuck for vote in votes),
        samples=min(counted, default=None),
        reading=min(readings, key=lambda r: r.budget - r.peak) if len(readings) == len(votes) else None,
        samples_per_second=min(speeds) if len(speeds) == len(votes) else None,
        seconds=max(vote.seconds for vote in votes),
        shapes=max((vote.shapes for vote in votes), key=len),
    )


def _shapes(node: Any) -> tuple[tuple[int, ...], ...]:
    if _is_array(node):
        return () if getattr(node, "is_nested", False) else (tuple(node.shape),)
    return tuple(shape for child in (_fields(node) or {}).values() for shape in _shapes(child))


class _SizeTrials:
    def __init__(
        self,
        trainer: "pl.Trainer",
        session: _TrialSession,
        options: _SearchOptions,
        ranks: _Ranks,
        is_oom_error: Callable[[BaseException], bool],
    ) -> None:
        self._trainer, self._session, self._options, self._ranks = trainer, session, options, ranks
        self._is_oom_error = is_oom_error
        self._gauge = _gauge_for(trainer.strategy.root_device, trainer.num_devices)
        self._demand = _Demand(0)
        self._marks: list[_Reading] = []  # after each forward pass
        self._callbacks = [LambdaCallback(on_before_zero_grad=self._mark)] if options.mode == "estimate" else []

    def run(self, size: int) -> _Result:
        return _worst(self._ranks.vote(partial(self._attempt, size)))

    def _mark(self, *_: Any) -> None:
        if (reading := self._gauge.read()) is not None:
            self._marks.append(reading)

    def _activations(self, floor: int) -> Optional[int]:
        if not self._marks:
            return None
        # A frozen layer frees its activations at once. They show only in the first peak, before any optimizer step
        first, last = self._marks[0], self._marks[-1]
        return (last.floor - floor) + (first.peak - first.floor)

    def _attempt(self, size: int) -> _Result:
        result, start = _Result(), perf_counter()
        self._marks = []
        with self._session.trial(self._callbacks) as trial:
            try:
                self._try(trial, size, result)
            except _TooFewSamples as shortage:
                result.outcome, result.samples = TOO_FEW_SAMPLES, shortage.available
            except Exception as error:
                is_certain = self._is_oom_error(error)
                if not is_certain and not _may_be_out_of_memory(error):
                    raise
                result.outcome, result.ambiguous_error = (
                    OUT_OF_MEMORY,
                    None if is_certain else self._ranks.sendable(error),
                )
                for cause in _causes(error):  # the frames hold the failed step's tensors
                    traceback.clear_frames(cause.__traceback__)
            if result.outcome == OUT_OF_MEMORY:
                trial.release()
                garbage_collection_cuda()  # before the run's gradients are allocated again
        result.onednn_is_stuck = result.ambiguous_error is not None and _onednn_is_stuck()
        result.seconds = perf_counter() - start
        return result

    def _try(self, trial: _Trial, size: int, result: _Result) -> None:
        trainer, options = self._trainer, self._options
        lightning_setattr(trainer.lightning_module, options.batch_arg_name, size)
        self._gauge.start()
        # the hooks run on all ranks together, since they may wait for each other
        loader = trial.load()
        if trial.stage != RunningStage.TRAINING and len(loader.flattened) > 1:
            raise MisconfigurationException(
                f"The Batch size finder cannot be used with multiple {trial.stage.dataloader_prefix} dataloaders."
                " Search with the one whose batches are heaviest."
            )
        if trial.stage == RunningStage.TRAINING and trainer.enable_validation:
            trial.load(validation=True).serve(_Demand(options.steps_per_trial))
        result.samples, result.loader_sizes = loader.samples, tuple(map(_declared_size, loader.flattened))
        if result.samples is not None and 0 < result.samples < size:
            raise _TooFewSamples(result.samples)

        def note(batch: Any) -> None:
            result.batches += 1
            result.shapes.add(_shapes(batch))
            if not any(result.loader_sizes):
                result.loader_sizes = (_leading_size(batch),)

        is_timed = options.mode == "throughput"
        watch = self._stopwatch(trial, loader, is_timed)
        self._demand = replace(
            self._demand,
            batches=watch.most_batches if is_timed else trial.batches_for(options.steps_per_trial),
            size=size,
            make_batch=partial(options.worst_case, size) if options.worst_case is not None else None,
            before_fetch=watch.lap,
            after_fetch=note,
        )
        loader.serve(self._demand)
        readings: list[Optional[_Reading]] = []

        def after_steps() -> None:
            watch.lap()
            readings.append(self._gauge.read())

        with self._ranks.without_collectives():
            trial.run(None if is_timed else options.steps_per_trial, after_steps)
        if readings[0] is not None and (reading := self._gauge.read()) is not None:
            floor = readings[0].floor  # validation has freed the gradients since
            result.reading = replace(reading, floor=floor, activations=self._activations(floor))
        if (speed := watch.batches_per_second) is not None:
            result.samples_per_second = speed * (max(filter(None, result.loader_sizes), default=0) or size)

    def _stopwatch(self, trial: _Trial, loader: _TrialLoader, is_timed: bool) -> _Stopwatch:
        window = self._trainer.accumulate_grad_batches if trial.stage == RunningStage.TRAINING else 1
        if not is_timed:
            return _Stopwatch(self._gauge.wait, warm_up=window, group=window)
        workers = max(getattr(part, "num_workers", 0) for part in loader.flattened)
        prefetched = workers * max(getattr(part, "prefetch_factor", 0) or 0 for part in loader.flattened)
        return _Stopwatch.steady(self._gauge.wait, self._options.steps_per_trial, window, workers, prefetched)
