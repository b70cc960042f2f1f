# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs a step with manual optimization, which may have stepped an optimizer by the time that memory runs out."""

import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Optional

from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning.pytorch.loops._micro_batches.attempt import _Attempt, _OutOfMemory, _RunAgain, _RunningBatch
from lightning.pytorch.loops._micro_batches.auto import _AutoRunner
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.loops._micro_batches.training import _reduce_across_ranks
from lightning.pytorch.utilities._compat.ddp import _broadcast_buffers, _bypass_ddp
from lightning.pytorch.utilities._compat.torch import _tensor_version
from lightning.pytorch.utilities._ranks.collectives import _mean_over_ranks
from lightning.pytorch.utilities._state.model import _keep_weights
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _Snapshot
from lightning.pytorch.utilities._state.tensor_store import _OffloadingStore


class _ManualRunner(_AutoRunner):
    """Keeps the batch whole, and copies the parameters and the optimizers before a step that may well fail.

    Under DDP the ranks vote after each backward pass, so that all of them run the step again if one has to.

    """

    is_in_lockstep = True
    _setting = "manual optimization"

    def __init__(self, stage: _Stage) -> None:
        super().__init__(stage)
        stage.state.uses_in_parts = True  # a size can apply only there
        self._verifies = True
        self._progress = self._trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        self._backup: Optional[_Snapshot] = None
        self._states = 0  # how many parameters had an optimizer's state before the latest step

    @override
    def begin_pass(self) -> None:
        super().begin_pass()
        self.stage.has_weights = False  # the step calls `backward` itself

    def run_manually(self, batch: _RunningBatch) -> Any:
        """Returns the output of ``training_step``."""
        trainer = self._trainer
        states = sum(len(getattr(optimizer, "state", ())) for optimizer in trainer.optimizers)
        batch.may_fail = states != self._states
        self._states = states
        ddp = trainer.model
        _broadcast_buffers(ddp)
        store = _OffloadingStore(trainer)
        with closing(store), _bypass_ddp(trainer.strategy):
            ran = self.run(batch, partial(self._attempt, batch, store, ddp))
        self._backup = None
        ran.logs.release(self.stage.joiner, batch.likely_count)
        return ran.outputs[0]

    def _attempt(self, batch: _RunningBatch, store: _OffloadingStore, ddp: Any) -> _Attempt:
        trainer = self._trainer
        model = trainer.lightning_module
        if self._backup is None and _mean_over_ranks(trainer, [batch.may_fail])[0]:
            self._backup = _Snapshot(store)
            optimizers = (*trainer.optimizers, *trainer.strategy._lightning_optimizers)
            _keep_weights(self._backup, model, (*optimizers, trainer.scaler))
        if self._backup is None:
            groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
            self.restored_parameters = {id(parameter) for group in groups for parameter in group["params"]}
            gradients = [
                (p, p.grad is not None and (weakref.ref(p.grad), _tensor_version(p.grad))) for p in model.parameters()
            ]
            restore: Any = partial(self._drop_gradients, gradients, self._progress.total.ready)
        else:
            self.restored_parameters = set(map(id, model.parameters()))
            restore = self._backup.restore
        batch.after_roll_back[:] = [restore, partial(self._set_progress, self._progress.state_dict())]
        with self._in_step_with_other_ranks(ddp):
            return self.run_step(batch)

    def _drop_gradients(self, gradients: list[tuple[Any, Any]], steps: int) -> None:
        """Undoes an attempt without a copy, which is possible if it has only made new gradients."""
        obstacle = "stepped an optimizer" if self._progress.total.ready != steps else None
        for parameter, before in gradients:
            if not before or before[0]() is not parameter.grad:  # the step drops the earlier one itself
                parameter.grad = None
            elif parameter.grad is not None and before[1] != _tensor_version(parameter.grad):
                obstacle = obstacle or "added to the gradients of earlier batches"
        if obstacle is not None:
            raise _OutOfMemory(
                f"Memory ran out after `training_step` had {obstacle}, which cannot be undone. With manual"
                " optimization the weights are copied only before a step that may well fail, such as the first or one"
                " with more data, and this one was like others that had fitted. Resume from the latest checkpoint."
            )

    def _set_progress(self, state: dict[str, Any]) -> None:
        total = self._progress.total
        if total.ready - total.completed > state["total"]["ready"] - state["total"]["completed"]:
            self._trainer.profiler.stop("optimizer_step")
        self._progress.load_state_dict(state)

    @contextmanager
    def _in_step_with_other_ranks(self, ddp: Any) -> Iterator[None]:
        """Reduces the gradients after each backward pass that has succeeded on all ranks."""
        if not isinstance(ddp, DistributedDataParallel):
            yield
            return
        plugin = self._trainer.precision_plugin
        backward = plugin.backward

        def stop_if_another_has_failed() -> None:
            if _mean_over_ranks(self._trainer, [False])[0]:
                raise _RunAgain("Another rank has failed.")

        def backward_and_reduce(*args: Any, **kwargs: Any) -> None:
            backward(*args, **kwargs)
            stop_if_another_has_failed()
            _reduce_across_ranks(ddp)

        try:
            with _override_attributes(plugin, backward=backward_and_reduce):
                yield
        except Exception as error:
            if not isinstance(error, _RunAgain):
                _mean_over_ranks(self._trainer, [True])
            raise
        stop_if_another_has_failed()
