# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The gradients of one accumulation window, from the parts of its batches."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Optional

import torch
from torch.optim import Optimizer

from lightning.pytorch.loops.optimization._micro.attempts import _Stage
from lightning.pytorch.loops.optimization._micro.checks import _has_training_batch_norm, _is_sharded
from lightning.pytorch.loops.optimization._micro.part_size import _even_size
from lightning.pytorch.loops.optimization._micro.parts import _join, _Part, _weighted_mean
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._ddp_internals import _broadcast_buffers, _reduce_gradients, _wrapper_bypassed
from lightning.pytorch.utilities._memory.errors import _drop_frames, _is_out_of_memory, _may_be_out_of_memory
from lightning.pytorch.utilities._snapshot.module_state import _load_gradients, _unspent_gradients
from lightning.pytorch.utilities._snapshot.snapshot import _Snapshot
from lightning.pytorch.utilities.memory import recursive_detach

if TYPE_CHECKING:
    import lightning.pytorch as pl


@dataclass
class _Batch:
    """A batch of the open window.

    It stays on the host, in case its gradients have to be computed again.

    """

    kwargs: OrderedDict
    samples: int
    start: Optional[_Snapshot]
    size: int = 0


class _Window:
    """A failure can leave gradients half added. They are then dropped, and the window's batches run again.

    That takes less memory than a copy of the gradients, and unlike a list of the finished ones it is right for tied
    weights.

    """

    def __init__(self, trainer: "pl.Trainer", stage: _Stage, optimizer: Optimizer, is_new: bool) -> None:
        self._trainer = trainer
        self._stage = stage
        self._optimizer = optimizer
        self._window = trainer.fit_loop.epoch_loop._window
        self._done: list[_Batch] = []
        self._are_gradients_spoiled = False
        self._may_probe = is_new  # a failed probe later on would have the window's batches run again
        # gradients whose batches cannot run again: a checkpoint's, or those of an earlier call of LBFGS's closure
        self._base = {} if is_new or not stage.retries else _unspent_gradients(trainer.lightning_module)
        if is_new:
            self._window.weight = self._window.scale = 0.0
            self._window.weighed_batch = None

    def run(self, kwargs: OrderedDict, closes: bool) -> ClosureResult:
        trainer, stage = self._trainer, self._stage
        samples = stage.samples(kwargs["batch"])
        weight = self._weigh(stage.parts(kwargs["batch"], samples, max(samples, 1))) if stage.has_weights else 0.0
        _broadcast_buffers(trainer.model)
        batch = _Batch(kwargs, samples, stage.snapshot())
        with _wrapper_bypassed(trainer.strategy):
            parts, results, logs = stage.until_it_fits(samples, partial(self._attempt, batch), self._may_probe)
        self._may_probe = False
        logs.release()
        if self._window.weighed_batch != trainer.fit_loop.total_batch_idx:  # LBFGS runs a batch several times
            self._window.weighed_batch = trainer.fit_loop.total_batch_idx
            self._window.weight += weight
        if len(parts) > 1 and _has_training_batch_norm(trainer.lightning_module):
            trainer.fit_loop.epoch_loop._warning_cache.warn(
                "BatchNorm takes its statistics over each micro-batch, so this step differs from the whole batch's."
                " To avoid that, put it in eval mode, or use GroupNorm or LayerNorm."
            )
        if batch.start is not None and not closes:
            self._done.append(batch)
        if closes:
            _rescale_gradients(trainer)
            _reduce_gradients(trainer.model)
        return self._joined(results, parts)

    def _attempt(self, batch: _Batch, size: int) -> tuple[list[_Part], list[ClosureResult], Any]:
        is_retry, batch.size = batch.size > 0, size
        if self._are_gradients_spoiled:
            self._compute_again(size)
        if is_retry and batch.start is not None:
            batch.start.restore()
        return self._run_parts(batch, size)

    def _compute_again(self, size: int) -> None:
        """At their own sizes the earlier batches draw the same random numbers.

        If those now fail, ``size`` has to do.

        """
        limits = [_even_size(earlier.samples, size) for earlier in self._done]
        while True:
            self._trainer.lightning_module.zero_grad()
            self._optimizer.zero_grad()
            _load_gradients(self._trainer.lightning_module, self._base)
            try:
                for earlier in self._done:
                    assert earlier.start is not None
                    earlier.start.restore()
                    self._run_parts(earlier, earlier.size)
                break
            except Exception as error:
                is_memory = _is_out_of_memory(error) or _may_be_out_of_memory(error)
                if not is_memory or all(earlier.size <= limit for earlier, limit in zip(self._done, limits)):
                    raise
                _drop_frames(error)
            for earlier, limit in zip(self._done, limits):
                earlier.size = min(earlier.size, limit)
        self._are_gradients_spoiled = False

    def _run_parts(self, batch: _Batch, size: int) -> tuple[list[_Part], list[ClosureResult], Any]:
        parts = self._stage.parts(batch.kwargs["batch"], batch.samples, size)
        total = self._window.scale / self._window.size if self._stage.has_weights else batch.samples
        was_spoiled = self._are_gradients_spoiled
        results, logs = self._stage.run_parts(parts, partial(self._step, batch.kwargs, total, len(parts) > 1))
        self._are_gradients_spoiled = was_spoiled
        return parts, results, logs

    def _step(self, kwargs: OrderedDict, total: float, is_split: bool, batch: Any, part: _Part) -> ClosureResult:
        trainer = self._trainer
        result = trainer.fit_loop.epoch_loop.automatic_optimization._training_step(OrderedDict(kwargs, batch=batch))
        loss, result.closure_loss = result.closure_loss, None
        if loss is not None and (part.weight or _is_sharded(trainer)):
            self._are_gradients_spoiled = True
            if not part.weight:  # the other ranks wait for this backward pass, and a mean over nothing is not a number
                _mute(loss)
            loss = loss if part.weight == total else loss * (part.weight / total)
            call._call_strategy_hook(trainer, "backward", loss, self._optimizer)
        if is_split:
            result.extra = recursive_detach(result.extra)
        return result

    def _weigh(self, parts: list[_Part]) -> float:
        strategy = self._trainer.strategy
        own = torch.tensor(sum(part.weight for part in parts), device=strategy.root_device)
        weight = float(strategy.reduce(own, reduce_op="mean"))  # gradients are averaged over ranks too
        self._window.scale = self._window.scale or max(weight, 1.0) * self._window.size
        return weight

    @staticmethod
    def _joined(results: list[ClosureResult], parts: list[_Part]) -> ClosureResult:
        ran = [(result, part) for result, part in zip(results, parts) if result.loss is not None]
        if len(ran) <= 1:
            return ran[0][0] if ran else results[0]
        loss = _weighted_mean([result.loss for result, _ in ran], [part.weight for _, part in ran])
        return ClosureResult(loss, extra=_join([result.extra for result, _ in ran], [part for _, part in ran]))


def _rescale_gradients(trainer: "pl.Trainer") -> None:
    """Divides the gradients by the window's weight, in place of the estimate that its first batch gave."""
    window = trainer.fit_loop.epoch_loop._window
    if window.weight not in (0, window.scale):
        for parameter in trainer.lightning_module.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(window.scale / window.weight)
        window.scale = window.weight


def _mute(loss: torch.Tensor) -> None:
    """Has the backward pass from ``loss`` add zeros to the gradients."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                node.register_prehook(
                    lambda gradients: tuple(g if g is None else torch.zeros_like(g) for g in gradients)
                )
