# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs with a trial, sees that it reaches the steady state of training, and measures its peak there."""

import warnings
from contextlib import ExitStack
from typing import Any, Optional

import torch
from typing_extensions import override

import lightning.pytorch as pl
from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.utilities._batches.layout import _fields, _is_array
from lightning.pytorch.utilities._compat.dispatch import _AfterEachOperation
from lightning.pytorch.utilities._compat.torch import _has_compiled_method
from lightning.pytorch.utilities._memory.gauge import _Gauge

_Shapes = tuple[tuple[int, ...], ...]
_SKIPPABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)  # they accept empty groups


class _Peaks:
    """Collects the peak memory of each operation in a step.

    It takes each operation's maximum over two steps, because RSS grows only when a page is first touched.

    """

    def __init__(self) -> None:
        self.latest: list[int] = []
        self._earlier: list[int] = []

    def begin(self, forget: bool) -> None:
        self._earlier = [] if forget else self.peaks()
        self.latest = []

    def peaks(self) -> list[int]:
        return list(map(max, self._earlier, self.latest)) if len(self._earlier) == len(self.latest) else self.latest


class _MemoryMeter(Callback):
    """Keeps the peaks of a training step and of an evaluation batch.

    Args:
        gauge: Reads the device.
        by_operation: Whether to read after each operation, and not only at the hooks.

    """

    def __init__(self, gauge: _Gauge, by_operation: bool) -> None:
        self._gauge = gauge
        self._by_operation = by_operation
        self._training = _Peaks()
        self._evaluation = _Peaks()
        self._current = self._training
        self.constant_peak = 0  # of the optimizer's step, in a probe
        self._mode = ExitStack()
        self._state_before: Optional[tuple[int, int]] = None
        self._step_before = 0
        self._has_added_a_step = False
        self._held_before = 0  # the latest step or evaluation batch
        self._was_typical = False

    @property
    def peaks(self) -> list[int]:
        return self._training.peaks() + self._evaluation.peaks()

    @property
    def has_room_to_repeat(self) -> bool:
        """Whether a step has just ended that would fit again beside what it has left behind.

        Cached blocks count, since the next step may cut them up in a way that leaves no room.

        """
        if not self._was_typical or (now := self._gauge.read()) is None:
            return False
        return max(self._current.latest) + max(self._gauge.held() - self._held_before, 0) <= now.budget

    def mark(self) -> None:
        self._current.latest.append(self._gauge.peak())
        self._gauge.reset_peak()

    def stop(self) -> None:
        self._mode.close()

    def _open_step(self, peaks: _Peaks, trainer: "pl.Trainer") -> None:
        peaks.begin(forget=_uses_cudnn_benchmark(trainer))
        self._gauge.reset_peak()
        self._held_before = self._gauge.held()
        self._was_typical = False

    def _start(self, peaks: _Peaks, model: "pl.LightningModule") -> None:
        if self._by_operation and not _is_compiled(model):  # under a dispatch mode, compiled code runs eagerly
            self._mode.enter_context(_AfterEachOperation(self.mark))
        self._current = peaks

    @override
    def on_train_batch_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", *_: Any) -> None:
        self.stop()
        if self._state_before is None:  # this batch opens a step
            self._state_before = _count_state(trainer)
            self._step_before = trainer.global_step
            self._open_step(self._training, trainer)
        self._start(self._training, pl_module)

    @override
    def on_before_backward(self, *_: Any) -> None:
        self.mark()

    @override
    def on_after_backward(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        self.mark()
        if trainer.scaler is not None:  # it skips a step whose gradients overflow, and the first ones do
            for parameter in pl_module.parameters():
                if parameter.grad is not None:
                    parameter.grad.nan_to_num_(0.0, 0.0, 0.0)

    @override
    def on_before_optimizer_step(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", *_: Any) -> None:
        """Skips a probe's optimizer step once the optimizer has its state.

        The optimizer's memory is the same at every size, so a probe leaves out a step whose state is made.

        """
        if not (self._by_operation and pl_module.automatic_optimization):
            return
        self.stop()
        self.mark()
        if trainer.scaler is None and self._state_before == _count_state(trainer) and _count_state(trainer)[0]:
            for group in trainer.optimizers[0].param_groups if type(trainer.optimizers[0]) in _SKIPPABLE else ():
                self._mode.callback(group.__setitem__, "params", group["params"])
                group["params"] = []
            self._mode.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*empty generator, no gradient clipping")

    @override
    def on_train_batch_end(self, trainer: "pl.Trainer", *_: Any) -> None:
        self.stop()
        if self._by_operation and trainer.lightning_module.automatic_optimization:
            self.constant_peak = max(self.constant_peak, self._gauge.peak())
            self._gauge.reset_peak()
        self.mark()
        if trainer.global_step == self._step_before:
            return
        loop = trainer.fit_loop.epoch_loop
        # a step that made the optimizer's state ran without it, and cuDNN's first tries every workspace
        is_first = loop.batch_idx < trainer.accumulate_grad_batches
        is_unusual = _count_state(trainer) != self._state_before or (is_first and _uses_cudnn_benchmark(trainer))
        if is_unusual and trainer.global_step >= loop.max_steps > 0 and not self._has_added_a_step:
            loop.max_steps = 2 * trainer.global_step - self._step_before
            self._has_added_a_step = True
        self._was_typical = not is_unusual
        self._state_before = None

    def _on_evaluation_batch_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", *_: Any) -> None:
        self._open_step(self._evaluation, trainer)
        self._start(self._evaluation, pl_module)

    def _on_evaluation_batch_end(self, trainer: "pl.Trainer", *_: Any) -> None:
        self.stop()
        self.mark()
        self._was_typical = not _uses_cudnn_benchmark(trainer)

    on_validation_batch_start = _on_evaluation_batch_start  # type: ignore[assignment]
    on_test_batch_start = _on_evaluation_batch_start  # type: ignore[assignment]
    on_predict_batch_start = _on_evaluation_batch_start  # type: ignore[assignment]
    on_validation_batch_end = _on_evaluation_batch_end  # type: ignore[assignment]
    on_test_batch_end = _on_evaluation_batch_end  # type: ignore[assignment]
    on_predict_batch_end = _on_evaluation_batch_end  # type: ignore[assignment]


def _uses_cudnn_benchmark(trainer: "pl.Trainer") -> bool:
    return torch.backends.cudnn.benchmark and trainer.strategy.root_device.type == "cuda"


def _count_state(trainer: "pl.Trainer") -> tuple[int, int]:
    """Returns how many parameters have optimizer state, and how many have a gradient."""
    optimizers = [getattr(optimizer, "optim", optimizer) for optimizer in trainer.optimizers]  # ZeRO's is inside
    states = sum(bool(state) for optimizer in optimizers for state in getattr(optimizer, "state", {}).values())
    return states, sum(parameter.grad is not None for parameter in trainer.lightning_module.parameters())


def _is_compiled(model: "pl.LightningModule") -> bool:
    return model._compiler_ctx is not None or any(map(_has_compiled_method, model.modules()))


def _shapes(node: Any) -> _Shapes:
    if _is_array(node):
        return () if getattr(node, "is_nested", False) else (tuple(node.shape),)
    return tuple(shape for child in (_fields(node) or {}).values() for shape in _shapes(child))


def _is_all_arrays(node: Any) -> bool:
    if _is_array(node):
        return bool(_shapes(node)) and not getattr(node, "is_sparse", False)
    return bool(fields := _fields(node)) and all(map(_is_all_arrays, fields.values()))  # type: ignore[union-attr]


class _RepeatFilter:
    """Spots the batches whose step would only repeat the one before.

    Args:
        meter: Watches the steps.
        minimum: How many batches run whatever their shapes.

    """

    def __init__(self, meter: _MemoryMeter, minimum: int) -> None:
        self._meter = meter
        self._minimum = minimum
        self._ran: list[_Shapes] = []

    def __call__(self, batch: Any) -> bool:
        shapes = _shapes(batch)
        is_alike = len(self._ran) >= self._minimum and set(self._ran) == {shapes} and _is_all_arrays(batch)
        if is_alike and self._meter.has_room_to_repeat:
            return True
        self._ran.append(shapes)
        return False
