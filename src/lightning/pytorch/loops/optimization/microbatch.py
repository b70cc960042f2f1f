# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Splits each batch into parts that fit in memory, for ``Trainer(micro_batch_size=...)``.

The loops call it in three places: for a training batch, for an evaluation batch, and for a checkpoint.

"""

from collections import OrderedDict
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Optional

import torch
from torch.optim import Optimizer

from lightning.pytorch.loops.optimization._micro.attempts import _optimizer_step_explained, _Stage
from lightning.pytorch.loops.optimization._micro.checks import _check_is_served, _parse_size
from lightning.pytorch.loops.optimization._micro.parts import _join
from lightning.pytorch.loops.optimization._micro.window import _rescale_gradients, _Window
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._ddp_internals import _broadcast_buffers, _wrapper_bypassed
from lightning.pytorch.utilities._records import _dump_record, _load_record

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KEY = "micro_batch_size"


@dataclass
class _SizesRecord:
    sizes: dict[str, int]  # by stage and dataloader

    def __post_init__(self) -> None:
        if min(self.sizes.values(), default=1) < 1:
            raise ValueError(f"`sizes` = {self.sizes}")


class _PartsClosure(Closure):
    """The parts have had their backward passes by the time that it returns."""

    def closure(self, *args: Any, **kwargs: Any) -> ClosureResult:
        with torch.enable_grad():
            result = self._step_fn()
        if result.loss is None:
            self.warning_cache.warn("`training_step` returned `None` for every micro-batch, so the batch is skipped.")
        return result


class _MicroBatches:
    def __init__(self, trainer: "pl.Trainer", size: Any) -> None:
        self._trainer, self._fixed = trainer, _parse_size(size)
        self._stages: dict[str, _Stage] = {}  # one for each dataloader of each kind of run
        self._loaders: dict[str, int] = {}
        self._saved: dict[str, int] = {}
        self._window: Optional[_Window] = None
        self._latest = "train"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_window": None}

    def for_a_trial(self) -> "_MicroBatches":
        """Starts from the sizes in use, and shares nothing."""
        twin = _MicroBatches(self._trainer, self._fixed or "auto")
        twin._saved = self._split_sizes()
        return twin

    @property
    def size_in_use(self) -> Optional[int]:
        trainer = self._trainer
        key = (
            "train"
            if trainer.state.fn == "fit" and not (trainer.validating or trainer.sanity_checking)
            else self._latest
        )
        return self._stages[key].in_use if key in self._stages else self._fixed or self._saved.get(key)

    def check(self) -> None:
        """Called as a run starts, once the model is complete."""
        _check_is_served(self._trainer, is_auto=self._fixed is None)
        self._loaders, self._window = {}, None

    def _stage(self, dataloader_idx: int = 0) -> _Stage:
        trainer = self._trainer
        assert trainer.state.stage is not None
        key = self._latest = f"{trainer.state.stage.dataloader_prefix}{dataloader_idx or ''}"
        if key not in self._stages:
            self._stages[key] = _Stage(trainer, self._fixed, self._saved.get(key))
        loop: Any = trainer._active_loop
        if self._loaders.get(key) != id(loader := loop._combined_loader):
            self._loaders[key] = id(loader)
            self._stages[key].start(loader.flattened[dataloader_idx], dataloader_idx)
        return self._stages[key]

    def closure(self, kwargs: OrderedDict, optimizer: Optimizer, zero_grad: Any) -> Closure:
        """``zero_grad`` is ``None`` unless the batch opens an accumulation window."""

        def run() -> ClosureResult:
            window, self._window, stage = self._window, None, self._stage()
            if zero_grad is not None:
                zero_grad()
            if zero_grad is not None or window is None:
                window = _Window(self._trainer, stage, optimizer, is_new=zero_grad is not None)
            closes = not self._trainer.fit_loop._should_accumulate()
            result = window.run(kwargs, closes)
            self._window = None if closes else window
            return result

        return _PartsClosure(run)

    def close_window(self) -> None:
        """For an epoch whose data ends inside a window."""
        _rescale_gradients(self._trainer)
        self._window = None

    def explaining_errors(self) -> AbstractContextManager:
        return _optimizer_step_explained()

    def evaluate(self, hook_name: str, step_args: tuple[Any, ...], dataloader_idx: int) -> Any:
        trainer, stage, (batch, *others) = self._trainer, self._stage(dataloader_idx), step_args
        _broadcast_buffers(trainer.model)
        samples, start = stage.samples(batch), stage.snapshot()
        sizes: list[int] = []

        def attempt(size: int) -> Any:
            if sizes and start is not None:
                start.restore()
            sizes.append(size)
            parts = stage.parts(batch, samples, size)
            outputs, logs = stage.run_parts(
                parts, lambda part, _: call._call_strategy_hook(trainer, hook_name, part, *others)
            )
            return _join(outputs, parts), logs

        with _wrapper_bypassed(trainer.strategy):
            output, logs = stage.until_it_fits(samples, attempt)
        logs.release()
        return output

    def _split_sizes(self) -> dict[str, int]:
        limits = {key: stage.policy.limit for key, stage in self._stages.items()}
        return {**self._saved, **{key: int(limit) for key, limit in limits.items() if limit != float("inf")}}

    def policy_states(self) -> dict[str, Any]:
        """Returns all that decides how ``"auto"`` splits the next batches on this rank."""
        return {key: dict(vars(stage.policy)) for key, stage in self._stages.items() if self._fixed is None}

    def load_policy_states(self, states: dict[str, Any]) -> None:
        for key, state in states.items() if self._fixed is None else ():
            self._stages[key] = _Stage(self._trainer, None, None if state["limit"] == float("inf") else state["limit"])
            vars(self._stages[key].policy).update(state)
            self._loaders.pop(key, None)

    def state_dict(self) -> dict[str, Any]:
        return {
            _KEY: _dump_record(_SizesRecord(self._split_sizes() if self._fixed is None else {"train": self._fixed}))
        }

    def load_state_dict(self, loop_state: dict[str, Any]) -> None:
        sizes = _load_record(_SizesRecord, loop_state[_KEY], _KEY).sizes if _KEY in loop_state else {}
        self._saved = sizes if self._fixed is None else {}
        self._stages = {}
        self._loaders = {}
