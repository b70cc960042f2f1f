# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Splits each batch into parts that fit in memory, for ``Trainer(micro_batch_size=...)``.

The loops hand it each dataloader and each batch, and ask it to run the step.

"""

import math
import weakref
from collections import OrderedDict
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch.optim import Optimizer

from lightning.pytorch.loops.optimization._micro.attempts import (
    _explain_oom,
    _Job,
    _Stage,
    _StageState,
)
from lightning.pytorch.loops.optimization._micro.in_parts import _Inputs, _run_in_parts
from lightning.pytorch.loops.optimization._micro.options import (
    _MANUAL,
    _check_supported,
    _mentions_in_parts,
    _parse_size,
    _unsupported,
)
from lightning.pytorch.loops.optimization._micro.parts import _Batch
from lightning.pytorch.loops.optimization._micro.window import _rescale_gradients, _WindowRunner
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._batch import _leading_size
from lightning.pytorch.utilities._collator import _NEVER, _Collator
from lightning.pytorch.utilities._ddp_internals import _broadcast_buffers, _bypass_ddp
from lightning.pytorch.utilities._free_names import _overrides
from lightning.pytorch.utilities._records import _dump_record, _load_record

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KEY = "micro_batch_size"


@dataclass
class _SizesRecord:
    """Describes the checkpoint key ``micro_batch_size``."""

    sizes: dict[str, int]  # by stage and dataloader
    recompute_from: Optional[int] = None  # the amount of data from which a training batch's activations are recomputed

    def __post_init__(self) -> None:
        if min(self.sizes.values(), default=1) < 1:
            raise ValueError(f"`sizes` = {self.sizes}")


class _PartsClosure(Closure):
    """Runs a training batch in parts, each with its own backward pass."""

    has_gradients: Optional[bool] = None  # known once the window has closed

    def closure(self, *args: Any, **kwargs: Any) -> ClosureResult:
        with torch.enable_grad():
            result = self._step_fn()
        if result.loss is None:
            self.warning_cache.warn("`training_step` returned `None` for every micro-batch, so the batch is skipped.")
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Optional[torch.Tensor]:
        """Returns the loss, or ``None`` if no rank has gradients.

        Precision plugins take ``None`` to mean that there is no step, on which all ranks have to agree.

        """
        loss = super().__call__(*args, **kwargs)
        if self.has_gradients is None:
            return loss
        return None if not self.has_gradients else torch.zeros(()) if loss is None else loss


class _MicroBatches:
    """Runs the steps of a Trainer that has a ``micro_batch_size``."""

    def __init__(self, trainer: "pl.Trainer", size: Any) -> None:
        self._trainer = trainer
        self._fixed = _parse_size(size)
        self._stages: dict[str, _Stage] = {}  # one for each dataloader of each kind of run
        self._saved = _SizesRecord({})
        self._latest = "train"
        self._passes: dict[str, Any] = {}  # what tells each stage's pass from the next
        self._batch: Optional[_Batch] = None
        self._window: Optional[_WindowRunner] = None
        self._collators: list[tuple[Any, _Collator]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_window": None, "_batch": None, "_collators": []}

    def for_a_trial(self) -> "_MicroBatches":
        """Starts from the sizes in use, and shares nothing."""
        twin = _MicroBatches(self._trainer, self._fixed or "auto")
        twin._saved = self._record()
        twin._collators = self._collators
        return twin

    @property
    def size_in_use(self) -> Optional[int]:
        trainer = self._trainer
        is_training = trainer.state.fn == "fit" and not (trainer.validating or trainer.sanity_checking)
        key = "train" if is_training else self._latest
        return self._stages[key].in_use if key in self._stages else self._fixed or self._saved.sizes.get(key)

    def check(self) -> None:
        """Raises if the run does not support micro-batches.

        It is called once the model is complete.

        """
        _check_supported(self._trainer, is_auto=self._fixed is None)
        self._passes = {}
        self._window = None
        for stage in self._stages.values():
            stage.forget_model()

    def wrap_collate_fn(self, loader: Any) -> None:
        """Lets the samples of a loader's batches be collated again, until `teardown`."""
        if _overrides(self._trainer.lightning_module, "split_batch"):
            return
        if (collator := _Collator.install(loader, self._fixed or _NEVER)) is not None:
            self._collators[:] = [pair for pair in self._collators if pair[0]() not in (None, loader)]
            self._collators.append((weakref.ref(loader), collator))

    def teardown(self) -> None:
        while self._collators:
            reference, collator = self._collators.pop()
            if (loader := reference()) is not None:
                collator.uninstall(loader)
        self._batch = None
        self._window = None
        for stage in self._stages.values():
            stage.forget_model()

    def _stage(self, key: str) -> _Stage:
        if key not in self._stages:
            self._stages[key] = _Stage(self._trainer, key, self._fixed, self._saved.sizes.get(key))
            if key == "train":
                self._stages[key].recompute_from = self._saved.recompute_from or math.inf
        return self._stages[key]

    def receive(self, batch: Any, dataloader_idx: int) -> Any:
        """Takes a batch as the loop has fetched it, and returns what the batch hooks get."""
        trainer = self._trainer
        loop: Any = trainer._active_loop
        assert trainer.state.stage is not None
        key = f"{trainer.state.stage.dataloader_prefix}{dataloader_idx or ''}"
        self._latest = key
        combined = loop._data_fetcher.combined_loader
        this_pass = (id(combined), trainer.current_epoch, 0 if trainer.training else trainer.global_step)
        if is_new_pass := self._passes.get(key) != this_pass:
            self._passes[key] = this_pass
            self._stage(key).begin_pass()
        self._batch = _Batch(trainer, batch, combined, dataloader_idx, watches_edits=self._stage(key).has_transfer_hook)
        if trainer.training and not trainer.lightning_module.automatic_optimization:
            if not is_new_pass and not self._calls_in_parts():
                raise _unsupported(_MANUAL)
            return call._call_strategy_hook(trainer, "batch_to_device", self._take_batch().whole, dataloader_idx=0)
        return self._batch.whole

    def _calls_in_parts(self) -> bool:
        return self._stage("train").uses_in_parts or _mentions_in_parts(self._trainer.lightning_module)

    def _take_batch(self) -> _Batch:
        batch = self._batch
        self._batch = None
        assert batch is not None
        return batch

    def closure(self, kwargs: OrderedDict, optimizer: Optimizer, zero_grad: Any) -> Closure:
        """Returns the closure for the batch that was received last.

        ``zero_grad`` is ``None`` unless the batch opens an accumulation window.

        """
        trainer = self._trainer
        batch = self._take_batch()

        def step(part: Any) -> Optional[dict[str, Any]]:
            output = call._call_strategy_hook(trainer, "training_step", *OrderedDict(kwargs, batch=part).values())
            trainer.strategy.post_training_step()
            result = ClosureResult.from_training_step_output(output)
            return None if result.closure_loss is None else {"loss": result.closure_loss, **result.extra}

        def run() -> ClosureResult:
            window = self._window
            self._window = None
            if zero_grad is not None or window is None:
                window = _WindowRunner(trainer, self._stage("train"), optimizer, zero_grad)
            closes = not trainer.fit_loop._should_accumulate()
            result = window.run(_Job(batch, step), closes)
            if closes:
                reference().has_gradients = window.has_gradients  # type: ignore[union-attr]
            else:
                self._window = window
            return result

        closure = _PartsClosure(run)
        reference = weakref.ref(closure)  # a cycle would keep the batch until the next garbage collection
        return closure

    def close_window(self) -> None:
        """Rescales the gradients of an epoch whose data ends inside an accumulation window."""
        _rescale_gradients(self._trainer)
        self._window = None

    def explain_optimizer_oom(self) -> AbstractContextManager:
        return _explain_oom(
            "The optimizer's step", "an optimizer with less state, or `foreach=False` for fewer temporaries"
        )

    def evaluate(self, hook_name: str, step_args: tuple[Any, ...]) -> Any:
        trainer = self._trainer
        stage = self._stage(self._latest)
        job = _Job(self._take_batch(), lambda part: call._call_strategy_hook(trainer, hook_name, part, *step_args[1:]))
        _broadcast_buffers(trainer.model)
        with _bypass_ddp(trainer.strategy):
            ran = stage.run(job, lambda: stage.run_parts(job))
        joiner = stage.joiner
        ran.logs.release(joiner, job.batch.likely_count)
        return joiner.join(ran.outputs, ran.parts, "outputs") if ran.outputs else None

    def in_parts(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        stage = self._stage(self._latest)
        is_in_step = (self._trainer.lightning_module._current_fx_name or "").endswith("_step")
        stage.uses_in_parts |= is_in_step
        size = stage.inner_size if is_in_step else self._fixed or stage.limit
        if size is None:  # the layout is not looked at until memory has run out
            stage.inner_samples = max(stage.inner_samples, _leading_size(inputs) or 1)
            return function(*inputs)
        arguments = _Inputs(inputs)
        stage.inner_samples = max(stage.inner_samples, arguments.count)
        return function(*inputs) if arguments.count <= size else _run_in_parts(function, arguments, size, stage.undo)

    def _record(self) -> _SizesRecord:
        if self._fixed is not None:
            return _SizesRecord({"train": self._fixed})
        sizes = {**self._saved.sizes, **{key: stage.limit for key, stage in self._stages.items()}}
        recompute_from = self._stages["train"].recompute_from if "train" in self._stages else self._saved.recompute_from
        return _SizesRecord(
            {key: size for key, size in sizes.items() if size is not None},
            None if recompute_from in (None, math.inf) else int(recompute_from),
        )

    def policy_states(self) -> dict[str, Any]:
        """Returns all that decides how the next batches run on this rank."""
        return {key: _dump_record(stage.state()) for key, stage in self._stages.items()}

    def load_policy_states(self, states: dict[str, Any]) -> None:
        for key, state in states.items():
            self._stage(key).load(_load_record(_StageState, state, f"position.run.part_sizes.{key}"))

    def state_dict(self) -> dict[str, Any]:
        return {_KEY: _dump_record(self._record())}

    def load_state_dict(self, loop_state: dict[str, Any]) -> None:
        record = _load_record(_SizesRecord, loop_state[_KEY], _KEY) if _KEY in loop_state else _SizesRecord({})
        self._saved = record if self._fixed is None else _SizesRecord({})
        self._stages = {}
        self._passes = {}
