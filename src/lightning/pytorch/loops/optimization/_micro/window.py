# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The gradients of one accumulation window, from the parts of its batches."""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch.optim import Optimizer

from lightning.pytorch.loops.optimization._micro.attempts import _Attempt, _explain_oom, _Job, _Stage
from lightning.pytorch.loops.optimization._micro.backward_hooks import _WarnOfGradientUse
from lightning.pytorch.loops.optimization._micro.joining import _weighted_mean
from lightning.pytorch.loops.optimization._micro.options import _is_sharded
from lightning.pytorch.loops.optimization._micro.parts import _Part
from lightning.pytorch.loops.optimization._micro.vote import _mean_over_ranks, _vote_after_batch
from lightning.pytorch.loops.optimization._micro.zero_grad import _call_zero_grad
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._ddp_internals import _broadcast_buffers, _bypass_ddp, _reduce_gradients
from lightning.pytorch.utilities._memory import gauge
from lightning.pytorch.utilities._memory.errors import _drop_frames, _is_out_of_memory, _may_be_out_of_memory
from lightning.pytorch.utilities._snapshot.module_state import _load_gradients, _pending_gradients
from lightning.pytorch.utilities._torch_internals import _uses_cuda_graphs

if TYPE_CHECKING:
    import lightning.pytorch as pl


class _WindowRunner:
    """Runs the batches of one accumulation window, and adds up their gradients.

    A failure can leave gradients half added. They are then dropped, and the window's batches run again. That takes less
    memory than a copy of the gradients, and unlike a list of the finished ones it is right for tied weights.

    """

    def __init__(
        self, trainer: "pl.Trainer", stage: _Stage, optimizer: Optimizer, zero_grad: Optional[Callable[[], None]]
    ) -> None:
        """``zero_grad`` is ``None`` for a window that is already open."""
        is_new = zero_grad is not None
        self._trainer = trainer
        self._stage = stage
        self._optimizer = optimizer
        self._zero_grad = zero_grad  # until it has been called
        self._window = trainer.fit_loop.epoch_loop._window
        self._done: list[_Job] = []  # their batches stay on the host, in case they have to run again
        self._has_partial_gradients = False
        self._may_probe = is_new  # a failed probe later on would have the window's batches run again
        # gradients whose batches cannot run again: a checkpoint's, or those of an earlier call of LBFGS's closure
        self._base = {} if is_new or stage.fixed else _pending_gradients(trainer.lightning_module)
        self.has_gradients = False  # on any rank, once the window has closed
        if is_new:
            self._window.clear()

    def run(self, job: _Job, closes: bool) -> ClosureResult:
        trainer = self._trainer
        stage = self._stage
        window = self._window
        if stage.has_weights and not window.scale:
            window.scale = self._estimate_weight(job) * window.size
        _broadcast_buffers(trainer.model)
        retries = stage.retries
        with _bypass_ddp(trainer.strategy):
            ran = stage.run(job, partial(self._attempt, job), self._may_probe)
        self._may_probe = False
        self._zero_gradients(job, ran.parts)  # a `collate_fn` may have left no part to run
        joiner = stage.joiner
        ran.logs.release(joiner, job.batch.likely_count, with_synced=self._count_batch(ran))
        if job.start is not None and not closes:
            self._done.append(job)
        if closes:
            self._close(frees_cache=stage.retries > retries or trainer.global_step == 0)
        kept = [(output, part) for output, part in zip(ran.outputs, ran.parts) if output is not None]
        if not kept:
            return ClosureResult(None)
        if any(output is None and part.weight for output, part in zip(ran.outputs, ran.parts)):
            stage.warn_once(
                "`training_step` returned `None` for only some micro-batches of a batch. The others were trained on,"
                " whereas the whole batch would have been skipped or kept as one."
            )
        outputs = [output for output, _ in kept]
        parts = [part for _, part in kept]
        losses = [output["loss"].detach() for output in outputs]
        loss = losses[0] if len(kept) == 1 else _weighted_mean(losses, [part.weight for part in parts])
        extras = [{key: value for key, value in output.items() if key != "loss"} for output in outputs]
        return ClosureResult(loss / window.size, extra=joiner.join(extras, parts, "outputs") if extras[0] else {})

    def _estimate_weight(self, job: _Job) -> float:
        """Returns the weight by which losses are divided until the window's own is known.

        A sharded model reduces gradients in every backward pass, so its ranks need the same estimate.

        """
        weight = max(self._stage.weigh(job.batch.whole), 1.0)
        return _mean_over_ranks(self._trainer, [weight])[0] if _is_sharded(self._trainer) else weight

    def _count_batch(self, ran: _Attempt) -> bool:
        """Adds to the window what the ranks have run of this batch.

        Returns whether they have logged the same number of synced values. A rank that has skipped its batch may not.

        """
        trainer = self._trainer
        weight = sum(part.weight for part, output in zip(ran.parts, ran.outputs) if output is not None)
        skipped = sum(part.samples for part, output in zip(ran.parts, ran.outputs) if output is None)
        skipped_share = skipped / sum(part.samples for part in ran.parts) if ran.parts else 1.0
        synced = ran.logs.synced_steps
        own = [weight, skipped_share, synced, synced**2]
        weight, skipped_share, mean, mean_square = _vote_after_batch(trainer, own)
        if self._window.weighed_batch != trainer.fit_loop.total_batch_idx:  # LBFGS runs a batch several times
            self._window.weighed_batch = trainer.fit_loop.total_batch_idx
            self._window.weight += weight if self._stage.has_weights else 0.0
            self._window.skipped += skipped_share
        return abs(mean_square - mean**2) < 1e-6

    def _close(self, frees_cache: bool) -> None:
        trainer = self._trainer
        self.has_gradients = _rescale_gradients(trainer)
        if self.has_gradients and trainer.world_size > 1:
            if trainer.scaler is not None:  # it starts in its first `scale`, and this rank may have skipped every batch
                trainer.scaler.scale(torch.zeros((), device=trainer.strategy.root_device))
            if frees_cache and trainer.strategy.root_device.type == "cuda":  # NCCL allocates outside torch's cache
                gauge._gauge_for(trainer.strategy.root_device, trainer.num_devices).release()
            with _explain_oom("Reducing the gradients across ranks", "or a smaller `bucket_cap_mb`"):
                _reduce_gradients(trainer.model)

    def _attempt(self, job: _Job) -> _Attempt:
        if self._has_partial_gradients:
            present = self._stage.undo.capture(job.batch.whole, is_complete=True)
            try:
                self._replay_window(job)
            finally:
                present.restore()
        return self._run_parts(job)

    def _replay_window(self, job: _Job) -> None:
        """Computes the gradients of the window's earlier batches again.

        Each runs by its own plan, so it draws the same random numbers. If one of them now fails, it takes the plan of
        the batch that failed first.

        """
        while True:
            self._trainer.lightning_module.zero_grad()
            self._optimizer.zero_grad()
            _load_gradients(self._trainer.lightning_module, self._base)
            try:
                for earlier in self._done:
                    assert earlier.start is not None
                    earlier.start.restore()
                    self._run_parts(earlier)
                    earlier.start.restore_batch_containers()
                break
            except Exception as error:
                smaller = earlier.plan.at_most(job.plan)
                if not (_is_out_of_memory(error) or _may_be_out_of_memory(error)) or smaller == earlier.plan:
                    raise
                _drop_frames(error)
            earlier.plan = smaller
        self._has_partial_gradients = False

    def _run_parts(self, job: _Job) -> _Attempt:
        had_partial_gradients = self._has_partial_gradients
        ran = self._stage.run_parts(job, partial(self._backward, job))
        self._has_partial_gradients = had_partial_gradients
        return ran

    def _zero_gradients(self, job: _Job, parts: list[_Part]) -> None:
        if self._zero_grad is not None:
            _call_zero_grad(self._zero_grad, self._stage, job.start, is_split=len(parts) > 1)
            self._zero_grad = None

    def _backward(self, job: _Job, output: Optional[dict[str, Any]], part: _Part, parts: list[_Part]) -> None:
        trainer = self._trainer
        window = self._window
        self._zero_gradients(job, parts)
        if output is None and _is_sharded(trainer):
            raise RuntimeError(
                "A sharded model's `training_step` cannot return `None`, since the ranks share its backward pass."
            )
        if output is None or not (part.weight or _is_sharded(trainer)):
            return
        self._has_partial_gradients = True
        loss = output["loss"] / window.size
        if not part.weight:  # the other ranks wait for this backward pass, and a mean over nothing is not a number
            _zero_backward(loss)
        total = window.scale / window.size if self._stage.has_weights else sum(each.weight for each in parts)
        parameters = trainer.lightning_module.parameters() if len(parts) > 1 and _uses_cuda_graphs() else ()
        fresh = [parameter for parameter in parameters if parameter.grad is None]
        is_share = len(parts) > 1 or part.weight != total
        is_watched = self._stage.has_backward_hook and (is_share or _reduces_after_backward(trainer))
        with _WarnOfGradientUse(self._stage.warn_once) if is_watched else nullcontext():
            call._call_strategy_hook(
                trainer, "backward", loss if part.weight == total else loss * (part.weight / total), self._optimizer
            )
        for parameter in fresh:  # a first gradient lies in the graph's memory, which the next part overwrites
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()


def _reduces_after_backward(trainer: "pl.Trainer") -> bool:
    return trainer.world_size > 1 and not _is_sharded(trainer)


def _rescale_gradients(trainer: "pl.Trainer") -> bool:
    """Makes the gradients the mean over what has run, now that the window's weight is known.

    Returns whether anything has run, on any rank.

    """
    loop = trainer.fit_loop.epoch_loop
    window = loop._window
    batches = window.held_after(loop.batch_progress.current.ready) or window.size
    if window.scale:
        has_run = window.weight > 0
        factor = window.scale / window.weight if has_run else 1.0
        window.scale = window.weight or window.scale
    else:
        has_run = batches - window.skipped > 1e-9
        # on one device a skipped batch counts as zeros, as it does without micro-batches
        factor = batches / (batches - window.skipped) if has_run and trainer.world_size > 1 else 1.0
    for parameter in trainer.model.parameters() if factor != 1 else ():  # type: ignore[union-attr]
        if parameter.grad is not None:
            parameter.grad.mul_(factor)
    return has_run


def _zero_backward(loss: torch.Tensor) -> None:
    """Makes the backward pass from ``loss`` add zeros to the gradients."""
    nodes = [loss.grad_fn]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                node.register_prehook(
                    lambda gradients: tuple(g if g is None else torch.zeros_like(g) for g in gradients)
                )
