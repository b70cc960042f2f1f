# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds out, on a few samples and without a trace, whether a step gives in parts what it gives whole."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Optional

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.loops.optimization._micro.attribute_guard import (
    _attribute_tensors,
    _changed_paths,
    _Counters,
    _increments,
    _read_attributes,
    _watch_iterators,
)
from lightning.pytorch.loops.optimization._micro.held_logs import _HeldLogs
from lightning.pytorch.loops.optimization._micro.joining import _Evidence, _gap, _Joiner, _weighted_mean
from lightning.pytorch.loops.optimization._micro.kept_values import _KeptValues
from lightning.pytorch.loops.optimization._micro.metric_updates import _MetricUpdates, _reset_comparable_states
from lightning.pytorch.loops.optimization._micro.options import _is_sharded, _mentions_in_parts
from lightning.pytorch.loops.optimization._micro.parts import _Batch, _Part, _Samples, _Selection
from lightning.pytorch.loops.optimization._micro.weight_guard import _list_names, _WeightGuard
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.utilities._collectives import _before_each_collective
from lightning.pytorch.utilities._dispatch_internals import _Observer
from lightning.pytorch.utilities._memory.errors import _drop_frames, _is_out_of_memory
from lightning.pytorch.utilities._plain_data import _fingerprint
from lightning.pytorch.utilities._snapshot.generators import _RNGState
from lightning.pytorch.utilities._snapshot.model import _training_batch_norms
from lightning.pytorch.utilities._snapshot.snapshot import _override_attributes

if TYPE_CHECKING:
    from lightning.pytorch.loops.optimization._micro.attempts import _Stage

_LOSS = "outputs['loss']"
_SAMPLES = 4
_DRAWS = 4  # the samples of one draw may happen to have equal lengths or classes
_NOISY_DRAWS = 2
_NOISY_REPEATS = 20  # noise gives this many gaps one sign in two checks of a million
_GRADIENT_PARAMETERS = 4  # the last small ones, whose backward pass is short
_MAX_GRADIENT_ITEMS = 2**20
_MIN_TOLERANCE = 100 * torch.finfo(torch.float32).eps
_COMMUNICATES = (
    "the step communicates with other ranks, which under 'auto' may call it a different number of times, and then hang"
    " or exchange the wrong tensors (give `micro_batch_size` a fixed value)"
)


@dataclass
class _CheckResult:
    """Holds the ways in which parts differ from the whole, and the rules for joining their outputs."""

    findings: list[str] = field(default_factory=list)
    joiner: _Joiner = field(default_factory=lambda: _Joiner({}, {}, can_reorder=False))
    changed: set[str] = field(default_factory=set)  # the parameters, buffers and attributes that each part changes


class _Method(NamedTuple):
    """Says how to check a step.

    A simpler method is tried if the user's step fails under a more precise one.

    """

    is_precise: bool  # it runs without autocast, and compares gradients too
    fixes_noise: bool


_METHODS = (_Method(True, True), _Method(False, True), _Method(False, False))


class _Run(NamedTuple):
    """Holds the results of one run of the step during the check."""

    outputs: list[Any]
    gradients: list[Tensor]
    parts: list[_Part]
    logs: _HeldLogs
    updates: _MetricUpdates


class _StepCheck:
    """Runs a few samples whole and in two parts, with dropout and other noise held fixed, and compares the results.

    Args:
        stage: The stage whose step it is.
        step: Runs the step on a batch that is on the device, without a backward pass.

    """

    def __init__(self, stage: "_Stage", step: Callable[[Any], Any]) -> None:
        self._stage = stage
        self._step = step
        self._trainer = stage.trainer
        self._has_loss = stage.trainer.training
        self._is_sharded = _is_sharded(stage.trainer)
        # ranks that may communicate inside the step have to call it equally often, so nothing is tried twice there
        self._is_in_lockstep = stage.trainer.world_size > 1 and stage.fixed is not None
        self._iterators: set[str] = set()  # that the step has tried to draw from
        self._communicates = False

    def run(self, batch: _Batch, size: int) -> _CheckResult:
        """Checks the step on samples from ``batch``.

        ``size`` is the most samples that are known or hoped to fit.

        """
        before = _read_attributes(self._trainer, with_lengths=True)
        result = self._try_methods(batch, size)
        if lasting := _changed_paths(before, _read_attributes(self._trainer, with_lengths=True)):
            self._stage.warn_once(
                f"The step changes {_list_names(lasting)}, which cannot be put back. Each micro-batch, each retry and"
                " the check of the step change it again. Move the update to a batch hook, such as `on_train_batch_end`."
            )
        refused = [_COMMUNICATES] if self._communicates else []
        if self._iterators:
            refused.append(
                f"the step changes {_list_names(self._iterators)}, an iterator, and does so for each part (draw from it"
                " in `on_train_batch_start`, or pass its dataloader in a `CombinedLoader`)"
            )
        if not refused:
            return result
        self._stage.uses_in_parts |= _mentions_in_parts(self._trainer.lightning_module)  # the step may not get that far
        return _CheckResult() if self._stage.uses_in_parts else _CheckResult(refused)

    def run_for_new_logs(self, batch: _Batch, size: int, paths: set[str]) -> _CheckResult:
        """Checks a step again that has begun to log values at ``paths``, which it may do on this rank alone."""
        self._is_in_lockstep = False
        result = _CheckResult() if self._is_sharded else self._try_methods(batch, size)
        if self._communicates:
            result = _CheckResult()
        if not result.findings and (unseen := paths - result.joiner.rules.keys()):
            result.findings.append(f"{_list_names(unseen)} could not be checked, and is right only if it is a mean")
        return result

    def _try_methods(self, batch: _Batch, size: int) -> _CheckResult:
        samples = batch.samples
        count = min(max(size, 2), _SAMPLES) if self._is_in_lockstep else _SAMPLES
        methods = list(_METHODS[1:2] if self._is_sharded else _METHODS)
        while True:
            try:
                with self._isolated(batch, methods[0]):
                    return self._compare(samples, count, methods[0])
            except Exception as error:
                reason = repr(error)[:200]
                is_too_many = _is_out_of_memory(error) and count > 2 and not self._is_in_lockstep
                _drop_frames(error)
            if is_too_many:
                count //= 2
            else:
                methods.pop(0)
            if self._stage.uses_in_parts:
                return _CheckResult()
            if not methods:
                return _CheckResult([f"the step could not be checked, since on {count} samples it raised {reason}"])

    @contextmanager
    def _isolated(self, batch: _Batch, method: _Method) -> Iterator[None]:
        trainer = self._trainer
        undo = self._stage.new_undo(trainer.optimizers)
        outside = undo.capture(batch.whole, is_complete=True)
        self._modules = list(undo.modules)
        self._guard = _WeightGuard(None if self._is_sharded else trainer.lightning_module, _attribute_tensors(trainer))
        with ExitStack() as stack:
            stack.callback(outside.restore)
            stack.callback(self._guard.restore)
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(_override_attributes(trainer, _loggers=[DummyLogger()] if trainer.loggers else []))
            if method.is_precise and isinstance(trainer.precision_plugin, MixedPrecision):
                stack.enter_context(_override_attributes(trainer.precision_plugin, forward_context=nullcontext))
            if self._is_sharded:  # a forward pass that no backward pass follows would upset its bookkeeping
                stack.enter_context(torch.no_grad())
            for module in _training_batch_norms(self._modules):  # it gets a warning of its own
                stack.callback(setattr, module, "training", True)
                module.training = False
            stack.enter_context(_watch_iterators(trainer, self._refuse_to_draw))
            if self._trainer.world_size > 1 and not self._is_in_lockstep:
                stack.enter_context(_before_each_collective(self._refuse_to_communicate))
            _reset_comparable_states(self._modules)
            self._start = undo.capture(batch.whole)
            yield

    def _refuse_to_draw(self, path: str) -> None:
        self._iterators.add(path)
        raise RuntimeError(f"`{path}` could not be put back.")

    def _refuse_to_communicate(self) -> None:
        self._communicates = True
        raise RuntimeError("The other ranks are not checking the step.")

    def _run(self, selections: list[_Samples], rng_state: _RNGState, method: _Method) -> _Run:
        """Runs parts one after the other from the state before the check, each with the same random numbers."""
        self._guard.restore()
        self._start.restore(with_rng=False)
        run = _Run([], [], [], _HeldLogs(self._trainer._results, self._modules), _MetricUpdates(self._modules, None))
        for selection in selections:
            rng_state.restore()
            part = self._stage.part_of(selection)
            with run.logs.of(part), self._observer:
                output = self._step(self._stage.to_device(part))
                if method.is_precise and self._has_loss and output is not None:
                    run.gradients.append(self._gradient(output["loss"]))
            run.outputs.append(apply_to_collection(output, Tensor, lambda tensor: tensor.detach().clone()))
            run.parts.append(part)
            run.updates.note()
            del output
        return run

    def _gradient(self, loss: Tensor) -> Tensor:
        parameters = self._trainer.lightning_module.parameters()
        small = [p for p in parameters if p.requires_grad and p.numel() <= _MAX_GRADIENT_ITEMS][-_GRADIENT_PARAMETERS:]
        gradients = torch.autograd.grad(loss, small, allow_unused=True)
        return torch.cat([
            (torch.zeros_like(p) if g is None else g.to_dense()).flatten() for p, g in zip(small, gradients)
        ])

    def _compare(self, samples: _Samples, count: int, method: _Method) -> _CheckResult:
        device = self._trainer.strategy.root_device
        self._observer = _Observer(method.fixes_noise, self._guard.before_write)
        kept = _KeptValues(self._trainer)
        is_noisy = self._is_noisy(samples.draw(count, 0), method)
        if self._stage.uses_in_parts:
            return _CheckResult()
        evidence = _Evidence()
        metric_evidence = _Evidence()
        losses: list[tuple[float, list[float]]] = []
        gradient_gap = 0.0
        order_gap = 0.0
        counters, changed = self._find_counters(samples.draw(count, 0), method)
        keeps_lists = False
        for draw in range(_NOISY_DRAWS if is_noisy else _DRAWS):
            few = samples.draw(count, draw)
            for _ in range(_NOISY_REPEATS if is_noisy else 1):
                rng_state = _RNGState(device)
                whole = self._run([few], rng_state, method)
                logged = whole.logs.step_values()
                changes = self._guard.changes()
                counted = counters.read()
                left = kept.read()
                keeps_lists |= self._start.has_grown() or whole.updates.has_collected()
                split = self._run(list(few.split(math.ceil(few.count / 2))), rng_state, method)
                split.logs.compare(logged, evidence, draw)
                split.updates.compare(whole.updates, split.parts, metric_evidence, draw)
                changed |= self._guard.differing(changes)
                counters.compare(counted, draw)
                kept.compare(left, split.parts, draw)
                if self._has_loss and None in (*whole.outputs, *split.outputs):
                    continue
                evidence.observe("outputs", whole.outputs[0], split.outputs, split.parts, draw)
                if self._has_loss and (loss := float(whole.outputs[0]["loss"])) == loss:
                    losses.append((loss, [float(output["loss"]) for output in split.outputs]))
                    if whole.gradients and not is_noisy:
                        gradient_gap = max(gradient_gap, _gradient_gap(whole, split))
            if self._has_loss and isinstance(few, _Selection) and not is_noisy and whole.outputs[0] is not None:
                rotated = self._run([few.rotated()], rng_state, method._replace(is_precise=False)).outputs[0]
                order_gap = max(order_gap, abs(_gap(rotated and rotated["loss"], whole.outputs[0]["loss"])))
        if self._has_loss and not losses and whole.outputs[0] is not None and any(p.weight for p in whole.parts):
            raise FloatingPointError("the loss is not a number")
        tolerance = self._tolerance()
        changed |= counters.differing(tolerance)
        joiner = evidence.conclude(tolerance)
        # regrouping would change the order in which the step collects its outputs, or which samples are neighbours
        joiner.can_reorder &= not keeps_lists and order_gap <= tolerance
        findings = _findings(
            evidence, joiner, losses if self._has_loss else None, gradient_gap > 10 * tolerance and gradient_gap
        )
        metric_rules, metrics = split.updates.conclude(metric_evidence.conclude(tolerance).rules)
        joiner.rules.update(metric_rules)
        if metrics:
            findings.append(
                f"a {_list_names(metrics)} gets a value for each part that differs from the batch's (update it with a"
                " value for each sample)"
            )
        if changed:
            findings.append(
                f"the step changes {_list_names(changed)}, and does so for each part (move the update to a batch hook,"
                " such as `on_train_batch_end`)"
            )
        if paths := kept.differing(tolerance) - changed:
            findings.append(
                f"a hook reads {_list_names(paths)}, which each part sets or adds to (append a value for each sample,"
                " or return it from the step and take it from the `outputs` of the hook that ends the batch)"
            )
        return _CheckResult(findings, joiner, changed)

    def _is_noisy(self, few: _Samples, method: _Method) -> bool:
        """Returns whether the step draws random numbers that could not be held fixed."""
        before = _RNGState(self._trainer.strategy.root_device)
        first = self._run([few], before, method)
        after = _RNGState()
        if self._stage.uses_in_parts:
            return False
        has_drawn = any(
            _fingerprint(after.states[n]) != _fingerprint(before.states[n]) for n in after.states if n != "torch"
        )
        second = self._run([few], after, method)
        gap = _gap((first.outputs, first.logs.step_values()), (second.outputs, second.logs.step_values()))
        return self._observer.is_random or has_drawn or self._tolerance() < abs(gap) < math.inf

    def _find_counters(self, few: _Samples, method: _Method) -> tuple[_Counters, set[str]]:
        """Returns the attributes that add up from one call of the step to the next, and those that will in time."""
        trainer = self._trainer
        rng_state = _RNGState(trainer.strategy.root_device)
        method = method._replace(is_precise=False)
        values = []
        for calls in (0, 1, 1, 2):
            self._run([few] * calls, rng_state, method)
            values.append(_read_attributes(trainer))
        averages = self._guard.updated_copies(_attribute_tensors(trainer)) if self._has_loss else set()
        return _Counters(trainer, _increments(*values)), averages

    def _tolerance(self) -> float:
        epsilons = [4 * torch.finfo(dtype).eps for dtype in self._observer.dtypes]
        if self._trainer.strategy.root_device.type != "cpu":  # TF32 has the precision of float16
            epsilons.append(torch.finfo(torch.float16).eps)
        return max([_MIN_TOLERANCE, *epsilons])


def _gradient_gap(whole: _Run, split: _Run) -> float:
    weights = [part.weight for part in split.parts]
    scale = max(
        (float(gradient.abs().max()) for gradient, weight in zip(split.gradients, weights) if weight), default=0.0
    )
    return _gap(_weighted_mean(split.gradients, weights), whole.gradients[0], scale) if scale > 1e-6 else 0.0


def _findings(
    evidence: _Evidence, joiner: _Joiner, losses: Optional[list[tuple[float, list[float]]]], gradient_gap: float
) -> list[str]:
    findings = []
    loss_rules = joiner.rules.get(_LOSS, ["weighted mean"]) if losses is not None else ["weighted mean"]
    if "weighted mean" not in loss_rules:
        findings.append(
            f"the loss differs {_by(evidence.worst_gap(_LOSS))} ({_likely_cause(loss_rules, losses or [])})"
        )
    elif gradient_gap:
        findings.append(f"the gradient differs {_by(gradient_gap)} ({_likely_cause([], losses or [])})")
    for path, rules in joiner.rules.items():
        if rules or (path == _LOSS and losses is not None) or path.endswith(".batch_size"):
            continue
        if path.startswith("self.log"):
            remedy = "it is no mean, sum or extreme over samples: log a torchmetric, for the epoch"
        else:
            remedy = "return a value for each sample, and combine them in a batch hook"
        findings.append(f"`{path}` differs {_by(evidence.worst_gap(path))} ({remedy})")
    return findings


def _by(gap: float) -> str:
    return f"by {100 * gap:.2g}%" if gap < 1 else "by more than its size" if math.isfinite(gap) else "in its form"


def _likely_cause(rules: list[str], losses: list[tuple[float, list[float]]]) -> str:
    if "sum" in rules:
        return "it is a sum over the samples: take the mean"
    weights = "a mean over tokens or with class weights: define `micro_batch_weight`"
    coupled = "a loss that couples samples, as a contrastive one does: run the encoder with `self.in_parts`"
    is_between = all(min(parts) <= whole <= max(parts) for whole, parts in losses)
    return f"it is likely {weights}; or else {coupled}" if is_between else f"it is likely {coupled}; or else {weights}"
