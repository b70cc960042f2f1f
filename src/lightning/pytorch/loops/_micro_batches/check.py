# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds out, on a few samples and without a trace, whether a step gives in micro-batches what it gives whole."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.loops._micro_batches.attempt import (
    _build_micro_batches,
    _run_micro_batches,
    _RunAgain,
    _RunningBatch,
)
from lightning.pytorch.loops._micro_batches.guards import _COMMUNICATES, _watch_iterators, _WriteGuard
from lightning.pytorch.loops._micro_batches.metrics import _reset_states
from lightning.pytorch.loops._micro_batches.observations import _CheckResult, _CheckRun, _Observations
from lightning.pytorch.loops._micro_batches.outputs import _Joiner
from lightning.pytorch.loops._micro_batches.split import _BadSplit, _Samples, _Selection
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.loops._micro_batches.state_changes import _read_changes
from lightning.pytorch.loops._micro_batches.terms import _term_gradients
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.utilities._compat.dispatch import _Observer
from lightning.pytorch.utilities._compat.torch import _without_tf32
from lightning.pytorch.utilities._memory.cleanup import _drop_frames
from lightning.pytorch.utilities._memory.errors import _is_out_of_memory
from lightning.pytorch.utilities._ranks.collectives import _before_each_collective
from lightning.pytorch.utilities._state.model import _step_tracker, _training_batch_norms
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.serialize import _fingerprint
from lightning.pytorch.utilities._state.snapshot import _override_attributes
from lightning.pytorch.utilities._state.walk import _list_names

_NOISE = (0.5, 0.05)  # what uniform random numbers are replaced with
_OTHER_PAIRINGS = 2  # four samples can be halved in three ways
_MIN_TOLERANCE = 100 * torch.finfo(torch.float32).eps


class _Method(NamedTuple):
    """Says how to check a step.

    A simpler method is tried if the user's step fails under a more precise one.

    """

    has_autocast: bool
    has_gradients: bool


_METHODS: tuple[_Method, ...] = (_Method(False, True), _Method(True, True), _Method(True, False))


class _StepCheck:
    """Runs a few samples whole and in two micro-batches, with all noise held fixed, and compares the results.

    Args:
        stage: The stage whose step it is.
        batch: Has the step and the batch.
        earlier: What earlier checks have found.
        is_in_lockstep: Whether all ranks check now. They may then communicate, but have to call the step equally often.

    """

    def __init__(self, stage: _Stage, batch: _RunningBatch, earlier: Optional[_Joiner], is_in_lockstep: bool) -> None:
        self._stage = stage
        self._trainer = stage.trainer
        self._batch = batch
        self._earlier = earlier
        self._is_in_lockstep = is_in_lockstep
        self._refusals: dict[str, str] = {}

    def run(self, counts: Sequence[int], subsets: range) -> _CheckResult:
        """Checks with the first of ``counts`` samples that the step accepts."""
        stage = self._stage
        methods = _METHODS
        if not stage.reads_terms:  # evaluation takes no gradient under any method, and a sharded model must take none
            methods = _METHODS[2:] if stage.is_training else _METHODS[:2]
        ways = [(method, count) for method in methods for count in counts]
        reasons = []
        while ways and not self._refusals:
            self._method, count = ways.pop(0)
            try:
                with self._isolated():
                    result = self._compare(count, subsets)
                return _CheckResult(self._refusals) if self._refusals else result  # the step may have caught the error
            except _RunAgain:  # the batch is not going to be split
                return _CheckResult()
            except _BadSplit:
                raise
            except Exception as error:
                reasons.append(f"on {count} samples it raised {repr(error)[:200]}")
                if _is_out_of_memory(error) and count > 2 and not self._is_in_lockstep:
                    ways = [(self._method, count // 2), *((method, count // 2) for method, _ in ways)]
                _drop_frames(error)
        return _CheckResult(self._refusals or {"error": f"the step could not be checked, since {reasons[0]}"})

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        trainer = self._trainer
        stage = self._stage
        tracker = _step_tracker(trainer, trainer.optimizers)
        nodes = tracker.nodes()
        modules = list(trainer.lightning_module.modules())
        with ExitStack() as stack:
            stack.enter_context(_override_attributes(trainer, _loggers=[DummyLogger()] if trainer.loggers else []))
            if not self._method.has_autocast and isinstance(trainer.precision_plugin, MixedPrecision):
                stack.enter_context(_override_attributes(trainer.precision_plugin, forward_context=nullcontext))
            stack.enter_context(_without_tf32())  # which has the precision of float16
            if stage.is_training and not stage.reads_terms:
                stack.enter_context(torch.no_grad())
            for module in _training_batch_norms(modules):  # it gets a warning of its own
                stack.enter_context(_override_attributes(module, training=False))
            for module in (module for module in modules if isinstance(module, torch.nn.RNNBase)):
                # cuDNN takes its dropout from a state of its own, and flattening moves the weights
                stack.enter_context(_override_attributes(module, dropout=0.0, flatten_parameters=lambda: None))
            stack.enter_context(_watch_iterators(nodes, self._refuse_to_draw))
            stack.enter_context(_before_each_collective(self._before_collective))
            self._guard = _WriteGuard(nodes)
            self._observer = _Observer(self._guard.before_write)
            outside = tracker.capture()
            try:
                _reset_states(stage.metrics)
                self._start = tracker.capture()
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    yield
            finally:
                guarded = self._guard.restore()
                lost = stage.restore(outside) - guarded
        if lost:
            stage.warn_once(
                f"The step changes {_list_names(lost)}, which cannot be restored. Each micro-batch, each retry and the"
                " check of the step change it again. Move the update to a batch hook, such as `on_train_batch_end`."
            )

    def _refuse_to_draw(self, path: str) -> None:
        self._refusals[path] = (
            f"the step changes `{path}`, an iterator, and does so for each micro-batch (draw from it in"
            " `on_train_batch_start`, or pass its dataloader in a `CombinedLoader`)"
        )
        raise RuntimeError(f"`{path}` could not be restored.")

    def _before_collective(self) -> None:
        if not self._is_in_lockstep:
            self._refusals["ranks"] = _COMMUNICATES
            raise RuntimeError("The other ranks are not checking the step.")
        self._stage.communicates = True  # the ranks then vote, so only a check that all of them run may say so

    def _try(self, selections: list[_Samples], rng_state: _RNGState, parameters: Optional[dict] = None) -> _CheckRun:
        """Runs micro-batches one after the other from the state before the check, each with the same random numbers.

        With ``parameters``, which `_term_gradients` fills, it also takes the gradient of each term of the loss.

        """
        stage = self._stage
        gradients = []

        def step(batch: Any) -> Any:
            rng_state.restore()
            with self._observer.observing():
                output = self._batch.step(self._batch.micro_batch_on_device(batch))
            if parameters is not None and output is not None:
                gradients.append(_term_gradients(output["loss"], parameters, self._grad))
            return output

        self._guard.restore()
        stage.restore(self._start, with_generators=False)
        self._batch.take_apart()
        rng_state.restore()
        micro_batches = _build_micro_batches(stage, selections)
        attempt = _run_micro_batches(stage, micro_batches, step, is_check=True)
        return _CheckRun(attempt, gradients, _read_changes(self._start, self._guard))

    def _grad(self, loss: Tensor, parameters: list[Tensor]) -> Sequence[Optional[Tensor]]:
        if not self._method.has_gradients:  # which torch's reentrant checkpoints refuse
            return ()
        with self._observer.observing():  # attention draws its dropout again in the backward pass
            return torch.autograd.grad(loss, parameters, allow_unused=True, retain_graph=True)

    def _compare(self, count: int, subsets: range) -> _CheckResult:
        stage = self._stage
        samples = self._batch.take_apart()
        found = _Observations(stage)
        found.result.lacks_gradients = not self._method.has_gradients
        for subset in subsets:
            few = samples.subset(count, subset)
            halves: list[_Samples] = list(few.split(math.ceil(few.count / 2)))
            # a random mask or a coin that one value leaves out shows with the other
            self._observer.noise = _NOISE[subset % len(_NOISE)]
            rng_state = _RNGState(self._trainer.strategy.root_device)
            parameters: Optional[dict] = {} if stage.reads_terms else None
            whole = self._try([few], rng_state, parameters)
            found.result.is_noisy |= self._observer.is_random or _has_drawn_outside_torch(rng_state)
            logged = whole.attempt.logs.step_values()
            found.has_collected |= whole.attempt.updates.has_collected()
            split = self._try(halves, rng_state, parameters)
            found.add(whole, logged, split, self._tolerance())
            if self._is_in_lockstep or found.state.differing(self._tolerance()):
                found.state.note_last_micro_batch(split.changes, self._try(halves[-1:], rng_state).changes)
            if stage.is_training and isinstance(few, _Selection) and subset == subsets[0]:
                found.add_rotated(whole, self._try([few.rotated()], rng_state))
                # a loss that picks samples, as the hardest half, passes if each half has as many of those
                for _ in range(_OTHER_PAIRINGS if stage.reads_terms and subset == 0 else 0):
                    few = few.rotated(position=1)
                    others = self._try(list(few.split(math.ceil(few.count / 2))), rng_state, parameters)
                    found.add_other_halves(whole, logged, others, self._tolerance())
        return found.conclude(self._tolerance(), self._earlier)

    def _tolerance(self) -> float:
        epsilons = [4 * torch.finfo(dtype).eps for dtype in self._observer.dtypes]
        return max([_MIN_TOLERANCE, *epsilons])


def _has_drawn_outside_torch(before: _RNGState) -> bool:
    present = _RNGState().states
    return any(_fingerprint(present[name]) != _fingerprint(before.states[name]) for name in present.keys() - {"torch"})
