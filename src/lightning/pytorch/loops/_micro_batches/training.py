# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Adds up the gradients of one accumulation window, from the micro-batches of its batches."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch.optim import Optimizer

from lightning.pytorch.loops._micro_batches.attempt import _Attempt, _OutOfMemory, _RunAgain, _RunningBatch
from lightning.pytorch.loops._micro_batches.guards import _OnGradientUse, _WriteGuard
from lightning.pytorch.loops._micro_batches.outputs import _weighted_mean
from lightning.pytorch.loops._micro_batches.plans import _Plan
from lightning.pytorch.loops._micro_batches.runner import _Runner
from lightning.pytorch.loops._micro_batches.split import _MicroBatch
from lightning.pytorch.loops._micro_batches.terms import _are_close
from lightning.pytorch.loops._resume.model_state import _load_gradients, _pending_gradients
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._compat.ddp import _broadcast_buffers, _bypass_ddp, _reduce_gradients
from lightning.pytorch.utilities._compat.dispatch import _Observer
from lightning.pytorch.utilities._compat.torch import _REGISTRIES, _uses_cuda_graphs
from lightning.pytorch.utilities._memory import gauge
from lightning.pytorch.utilities._memory.cleanup import _drop_frames
from lightning.pytorch.utilities._memory.errors import _is_memory_error, _is_out_of_memory
from lightning.pytorch.utilities._ranks.collectives import _mean_over_ranks
from lightning.pytorch.utilities._state.snapshot import _override_attributes
from lightning.pytorch.utilities._state.walk import _list_names

if TYPE_CHECKING:
    import lightning.pytorch as pl

_EXACT = 1e-13  # shares that differ by less are the same but for rounding
_USES_GRADIENTS = (
    "`backward` or a hook around it, such as `on_after_backward`, uses the gradients. With `micro_batch_size` it runs"
    " for each micro-batch, and before the gradients are weighted and reduced across ranks, so the result can differ"
    " from a plain run's. Move that code to `on_before_optimizer_step`."
)


class _WindowRunner:
    """Runs the batches of one accumulation window, and adds up their gradients.

    A failure can leave gradients half added. They are then dropped, and the window's batches run again. That takes less
    memory than a copy of the gradients, and unlike a list of the finished ones it is right for tied weights.

    """

    _reduces_in_backward = False  # the gradients stay on this rank, and can be rescaled, until the window closes

    def __init__(self, runner: _Runner, optimizer: Optimizer, zero_grad: Optional[Callable[[], None]]) -> None:
        """Opens a window, or takes over an open one if ``zero_grad`` is ``None``."""
        self._runner = runner
        self._stage = runner.stage
        self._trainer = runner.stage.trainer
        self._optimizer = optimizer
        self._is_new = zero_grad is not None
        self._zero_grad = zero_grad  # until it has been called
        self._window = self._trainer.fit_loop.epoch_loop._window
        self._batches: list[_RunningBatch] = []  # their batches stay on the host, in case they have to run again
        self._outcomes: dict[_RunningBatch, tuple[_Plan, list[torch.Tensor]]] = {}  # each one's plan and losses
        self._has_partial_gradients = False
        self._shares: list[float] = []  # by which the running batch's micro-batches have been multiplied so far
        self._known_shares: Optional[list[float]] = None  # of all of them, from an earlier pass
        self._total = 0.0  # what the batch is expected to weigh
        # gradients whose batches cannot run again: a checkpoint's, or those of an earlier call of LBFGS's closure
        self._base = {} if self._is_new else self._held_gradients()
        self.has_gradients = False  # on any rank, once the window has closed
        if self._is_new:
            self._window.clear()

    def _held_gradients(self) -> dict[str, torch.Tensor]:
        return _pending_gradients(self._trainer.lightning_module)

    def run(self, batch: _RunningBatch, closes: bool) -> ClosureResult:
        trainer = self._trainer
        stage = self._stage
        if self._batches:
            self._batches[-1].leave_device()
        self._batches.append(batch)
        _broadcast_buffers(trainer.model)
        with _bypass_ddp(trainer.strategy):
            # a failed probe after the first batch would have the window's batches run again
            ran = self._runner.run(batch, partial(self._attempt, batch), may_probe=self._opens(batch))
        self._zero_gradients(batch, ran.micro_batches)  # a `collate_fn` may have left no micro-batch to run
        losses = _losses_of(ran)
        self._outcomes[batch] = batch.plan, losses
        ran.logs.release(stage.joiner, batch.likely_count, with_synced=self._count_batch(ran))
        if closes:
            del batch.start
            self._close(frees_cache=bool(batch.failures) or trainer.global_step == 0)
        _, outputs, micro_batches = ran.returned()
        if not outputs:
            return ClosureResult(None)
        if any(output is None and micro_batch.weight for output, micro_batch in zip(ran.outputs, ran.micro_batches)):
            stage.warn_once(
                "`training_step` returned `None` for only some micro-batches of a batch. The others were trained on,"
                " whereas the whole batch would have been skipped or kept as one."
            )
        is_sum = all(micro_batch.share == 1 for micro_batch in micro_batches)
        if is_sum or len(micro_batches) == 1:
            loss = sum(losses[1:], losses[0])
        else:
            loss = _weighted_mean(losses, _shares_of(micro_batches))
        extras = [{key: value for key, value in output.items() if key != "loss"} for output in outputs]
        extra = stage.joiner.join(extras, micro_batches, "outputs") if extras[0] else {}
        return ClosureResult(self._per_batch(loss), extra=extra)

    def _per_batch(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self._window.size == 1 else loss / self._window.size

    def _opens(self, batch: _RunningBatch) -> bool:
        return self._is_new and batch is self._batches[0]

    def _count_batch(self, ran: _Attempt) -> bool:
        """Adds to the window what the ranks have run of this batch.

        Returns whether they have logged the same number of synced values. A rank that has skipped its batch may not.

        """
        trainer = self._trainer
        weight = sum(micro_batch.weight for micro_batch in ran.returned().micro_batches)
        total = sum(micro_batch.samples for micro_batch in ran.micro_batches)
        trained = sum(micro_batch.samples for micro_batch in ran.returned().micro_batches)
        skipped_share = (total - trained) / total if total else 1.0
        synced = ran.logs.synced_steps  # the ranks agree on it if its variance is zero
        own = [weight, skipped_share, synced, synced**2]
        weight, skipped_share, mean, mean_square = _mean_over_ranks(trainer, own)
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
            if frees_cache and trainer.strategy.root_device.type != "cpu":  # NCCL allocates outside torch's cache
                gauge._gauge_for(trainer.strategy.root_device, trainer.num_devices).release()
            _reduce_across_ranks(trainer.model)

    def _attempt(self, batch: _RunningBatch) -> _Attempt:
        if self._stage.has_weights and not self._window.scale:
            self._window.scale = self._estimate_weight(batch) * self._window.size
        if self._has_partial_gradients:
            self._replay_window(batch)
        return self._run_micro_batches(batch)

    def _estimate_weight(self, batch: _RunningBatch) -> float:
        """Returns by what each batch's losses are divided until the window's weight is known."""
        return max(self._stage.weigh(batch.before_transfer()), 1.0)

    def _replay_window(self, batch: _RunningBatch) -> None:
        """Computes the gradients of the window's earlier batches again.

        Each runs by its own plan, so it draws the same random numbers. If one of them now fails, it takes the plan of
        the batch that failed first.

        """
        while True:
            self._trainer.lightning_module.zero_grad()
            self._optimizer.zero_grad()
            _load_gradients(self._trainer.lightning_module, self._base)
            try:
                for earlier in self._batches[:-1]:
                    self._replay(earlier)
                break
            except Exception as error:
                smaller = earlier.plan.at_most(batch.plan)
                if not _is_memory_error(error) or smaller == earlier.plan:
                    raise
                _drop_frames(error)
            earlier.plan = smaller
        self._has_partial_gradients = False

    def _replay(self, batch: _RunningBatch) -> None:
        """Runs an earlier batch again from the state that it had, and warns if it has not found that state."""
        with batch.start.revisited() as lost:
            losses = _losses_of(self._run_micro_batches(batch))
        batch.leave_device()
        plan, before = self._outcomes[batch]
        is_same = plan != batch.plan or all(map(partial(torch.allclose, rtol=1e-6, equal_nan=True), losses, before))
        if lost or not is_same:
            changed = _list_names(lost) if lost else "what a batch hook has changed since"
            self._stage.warn_once(
                f"The earlier batches of an accumulation window run again after a failed attempt, and {changed} could"
                " not be restored for them."
            )

    def _run_micro_batches(self, batch: _RunningBatch) -> _Attempt:
        """Runs forward and backward on each micro-batch, and sees that each has got its share of the loss.

        The shares are known only after the last forward pass. Gradients that hold nothing else are rescaled then.
        Otherwise the batch runs again, and later ones get a forward pass that finds their shares first.

        """
        stage = self._stage
        had_partial_gradients = self._has_partial_gradients
        is_weighted = batch.plan.size is not None and not (stage.has_weights or stage.state.uses_in_parts)
        rescales = self._opens(batch) and not (self._reduces_in_backward or stage.has_zero_grad_hook)
        if is_weighted and stage.state.counts_first and not rescales and self._split_of(batch) not in batch.shares:
            split = self._split_of(batch)
            with torch.set_grad_enabled(stage.reads_terms):
                batch.shares[split] = _shares_of(self._runner.run_step(batch).micro_batches)
            batch.start.restore()
        split = self._split_of(batch)
        self._shares = []
        self._known_shares = batch.shares.get(split)
        self._total = 0.0
        ran = self._runner.run_step(batch, partial(self._backward, batch))
        shares = _shares_of(ran.micro_batches)
        if is_weighted and len(shares) > 1 and not _are_close(shares, self._shares, _EXACT):
            factor = sum(shares) / (sum(self._shares) or 1.0)
            if rescales and _are_close(shares, [share * factor for share in self._shares], _EXACT):
                _scale_gradients(self._trainer, factor)
            elif split not in batch.shares and not stage.communicates:
                batch.shares[split] = shares
                stage.state.counts_first |= not rescales
                raise _RunAgain("The micro-batches have other shares than their samples.")
            else:
                self._runner.checker.warn("the shares of its loss were not foreseen (define `micro_batch_weight`)")
        self._has_partial_gradients = had_partial_gradients
        return ran

    def _split_of(self, batch: _RunningBatch) -> tuple[Optional[int], bool]:
        """Returns what decides which samples share a micro-batch."""
        return batch.plan.size, self._stage.joiner.can_reorder

    def _share(self, micro_batch: _MicroBatch, micro_batches: list[_MicroBatch]) -> float:
        """Returns the factor of a micro-batch's loss, as far as it is known before the others have run."""
        if self._stage.has_weights:
            return micro_batch.weight * self._window.size / self._window.scale
        if len(micro_batches) == 1:
            return 1.0
        if self._known_shares is not None:
            return self._known_shares[len(self._shares)]
        if (weight := self._runner.checker.weight(micro_batch)) is None:
            return 1.0
        self._total = self._total or weight * sum(each.samples for each in micro_batches) / micro_batch.samples
        return weight / self._total if weight else 0.0

    def _backward(
        self,
        batch: _RunningBatch,
        output: Optional[dict[str, Any]],
        micro_batch: _MicroBatch,
        micro_batches: list[_MicroBatch],
    ) -> None:
        self._stage.tracker.free_replaced(batch.start)
        self._zero_gradients(batch, micro_batches)
        share = 0.0 if output is None else self._share(micro_batch, micro_batches)
        self._shares.append(share)
        self._add_gradients(output, share, is_split=len(micro_batches) > 1)

    def _add_gradients(self, output: Any, share: float, is_split: bool) -> None:
        if share:
            self._call_backward(output["loss"], share, is_split)

    def _call_backward(self, loss: torch.Tensor, share: float, is_split: bool) -> None:
        trainer = self._trainer
        self._has_partial_gradients = True
        loss = self._per_batch(loss)
        parameters = trainer.lightning_module.parameters() if is_split and _uses_cuda_graphs() else ()
        fresh = [parameter for parameter in parameters if parameter.grad is None]
        is_partial = is_split or share != 1 or (trainer.world_size > 1 and not self._reduces_in_backward)
        warn = partial(self._stage.warn_once, _USES_GRADIENTS)
        with _OnGradientUse(warn) if self._stage.has_backward_hook and is_partial else nullcontext():
            call._call_strategy_hook(trainer, "backward", loss if share == 1 else loss * share, self._optimizer)
        for parameter in fresh:  # a first gradient lies in the graph's memory, which the next micro-batch overwrites
            parameter.grad = None if parameter.grad is None else parameter.grad.clone()

    def _zero_gradients(self, batch: _RunningBatch, micro_batches: list[_MicroBatch]) -> None:
        """Zeroes the gradients where a plain run does: between a window's first step and its backward pass."""
        if self._zero_grad is not None:
            with self._outlasting_a_failure(batch, micro_batches) if self._stage.has_zero_grad_hook else nullcontext():
                self._zero_grad()
            self._zero_grad = None

    @contextmanager
    def _outlasting_a_failure(self, batch: _RunningBatch, micro_batches: list[_MicroBatch]) -> Iterator[None]:
        """Keeps what the hooks that zero the gradients log and change if the attempt fails, since they run once."""
        stage = self._stage
        results = self._trainer._results
        assert results is not None
        before = stage.tracker.capture(verifies=batch.may_fail)
        is_watched = (len(micro_batches) > 1 or stage.state.retries) and stage.is_new("on_before_zero_grad")
        guard = _WriteGuard(stage.tracker.nodes() if is_watched else ())
        with ExitStack() as stack:
            stack.enter_context(_override_attributes(results, log=partial(type(results).log, results)))
            if is_watched:
                stack.enter_context(_Observer(guard.before_write).observing())
            yield
        batch.after_roll_back += [copy.change() for _, copy in before.changed() if copy.can_restore]
        if changed := {node.path for node in guard.changes() if node.owner and node.owner.key in _REGISTRIES}:
            stage.warn_once(
                f"`on_before_zero_grad` changes {_list_names(changed)}. Later micro-batches and retries see the new"
                " values, so a step that reads them may not give the whole batch's result. Move the update to a batch"
                " hook, such as `on_train_batch_end`."
            )


def _losses_of(attempt: _Attempt) -> list[torch.Tensor]:
    return [output["loss"].detach() for output in attempt.returned().values]


def _shares_of(micro_batches: Sequence[_MicroBatch]) -> list[float]:
    return [micro_batch.share or 0.0 for micro_batch in micro_batches]


def _reduce_across_ranks(ddp: Any) -> None:
    try:
        _reduce_gradients(ddp)
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        raise _OutOfMemory(
            "Reducing the gradients across ranks ran out of memory, which no `micro_batch_size` can help. Try a smaller"
            " `bucket_cap_mb`, lower `precision`, or a sharding strategy."
        ) from error


def _scale_gradients(trainer: "pl.Trainer", factor: float) -> None:
    if factor == 1:
        return
    for parameter in trainer.model.parameters():  # type: ignore[union-attr]
        if parameter.grad is not None:
            parameter.grad.mul_(factor)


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
    _scale_gradients(trainer, factor)
    return has_run
