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

import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch.optim import Optimizer

from lightning.pytorch.loops._micro_batches.attempt import _Job, _OutOfMemory, _RunAgain
from lightning.pytorch.loops._micro_batches.batch import _Batch
from lightning.pytorch.loops._micro_batches.in_parts import _Inputs, _run_in_parts
from lightning.pytorch.loops._micro_batches.manual import _ManualRunner
from lightning.pytorch.loops._micro_batches.options import _MANUAL, _check_supported, _parse_size, _unsupported
from lightning.pytorch.loops._micro_batches.plans import _Ladder, _PartSizes
from lightning.pytorch.loops._micro_batches.runner import _Runner
from lightning.pytorch.loops._micro_batches.stage import _Stage, _StageState
from lightning.pytorch.loops._micro_batches.training import _rescale_gradients, _WindowRunner
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._batch import _leading_size
from lightning.pytorch.utilities._collator import _NEVER, _Collator
from lightning.pytorch.utilities._compat.ddp import _broadcast_buffers, _bypass_ddp
from lightning.pytorch.utilities._free_names import _overrides
from lightning.pytorch.utilities._memory.errors import _drop_frames, _is_out_of_memory
from lightning.pytorch.utilities._records import _dump_record, _load_record

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KEY = "micro_batch_size"


@dataclass
class _SizesRecord:
    """Describes the checkpoint key ``micro_batch_size``."""

    sizes: dict[str, int]  # by stage and dataloader
    ladder: Optional[_Ladder] = None  # of training, once a batch that stays whole has run out of memory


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
        self._setting = _parse_size(size)
        self._fixed = self._setting if isinstance(self._setting, int) else None
        self._states: dict[str, _StageState] = {}  # one for each dataloader of each kind of run
        self._latest = "train"
        self._collators: list[tuple[Any, _Collator]] = []
        self._forget_run()

    def _forget_run(self) -> None:
        self._runners: dict[str, _Runner] = {}
        self._passes: dict[str, Any] = {}  # what tells each stage's pass from the next
        self._batch: Optional[_Batch] = None
        self._job: Optional[_Job] = None  # that has run, until the optimizer has stepped
        self._window: Optional[_WindowRunner] = None
        self._manual: Optional[_ManualRunner] = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.for_a_trial()) | {"_states": self._states, "_collators": []}

    def for_a_trial(self) -> "_MicroBatches":
        """Starts from the sizes in use, and shares nothing."""
        twin = _MicroBatches(self._trainer, self._setting)
        twin.load_state_dict(deepcopy(self.state_dict()))
        twin._collators = self._collators
        return twin

    @property
    def size_in_use(self) -> Optional[int]:
        trainer = self._trainer
        is_training = trainer.state.fn == "fit" and not (trainer.validating or trainer.sanity_checking)
        state = self._states.get("train" if is_training else self._latest)
        return self._fixed or (state.in_use if state else None)

    def check(self) -> None:
        """Raises if the run does not support micro-batches.

        It is called once the model is complete.

        """
        _check_supported(self._trainer, is_auto=self._fixed is None)
        self._forget_run()
        of_the_step: Any = {"uses_in_parts": False, "joiner": None, "prefers_whole": False, "counts_first": False}
        self._states = {key: replace(own, splits=0, **of_the_step) for key, own in self._states.items()}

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
        self._forget_run()

    def _state(self, key: str) -> _StageState:
        return self._states.setdefault(key, _StageState(self._fixed, _PartSizes()))

    def receive(self, batch: Any, dataloader_idx: int) -> Any:
        """Takes a batch as the loop has fetched it, and returns what the batch hooks get."""
        trainer = self._trainer
        loop: Any = trainer._active_loop
        assert trainer.state.stage is not None
        key = f"{trainer.state.stage.dataloader_prefix}{dataloader_idx or ''}"
        if key not in self._runners:
            self._runners[key] = _Runner(_Stage(trainer, self._setting, self._state(key)), key)
        self._latest = key
        combined = loop._data_fetcher.combined_loader
        this_pass = (id(combined), trainer.current_epoch, 0 if trainer.training else trainer.global_step)
        if self._passes.get(key) != this_pass:
            self._passes[key] = this_pass
            self._runners[key].begin_pass()
        self._batch = _Batch(self._runners[key].stage, batch, combined, dataloader_idx)
        return self._batch.for_hooks()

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
        kwargs = OrderedDict(kwargs, batch=None)  # the step outlasts the batch, which may be on the device

        def step(part: Any) -> Optional[dict[str, Any]]:
            output = call._call_strategy_hook(trainer, "training_step", *OrderedDict(kwargs, batch=part).values())
            trainer.strategy.post_training_step()
            result = ClosureResult.from_training_step_output(output)
            loss = output.get("loss") if isinstance(output, Mapping) else output  # the result's is divided by 1
            return None if loss is None else {"loss": loss, **result.extra}

        def run() -> ClosureResult:
            window = self._window
            self._window = None
            if zero_grad is not None or window is None:
                window = _WindowRunner(self._runners["train"], optimizer, zero_grad)
            closes = not trainer.fit_loop._should_accumulate()
            self._job = None
            job = _Job(batch, step)
            result = window.run(job, closes)
            self._job = job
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

    @contextmanager
    def explain_optimizer_oom(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._job is None or not _is_out_of_memory(error):
                raise
            _drop_frames(error)
            raise _OutOfMemory(
                "The optimizer's step ran out of memory, which no `micro_batch_size` can help. Try an optimizer with"
                " less state, or `foreach=False` for fewer temporaries. "
                + self._runners["train"].describe_memory(self._job)
            ) from error
        finally:
            self._job = None

    def step_manually(self, kwargs: OrderedDict) -> Any:
        runner = self._runners["train"]
        batch = self._take_batch()

        def step(whole: Any) -> Any:
            return call._call_strategy_hook(self._trainer, "training_step", *OrderedDict(kwargs, batch=whole).values())

        if self._fixed is None:
            self._manual = self._manual or _ManualRunner(runner)
            return self._manual.run(_Job(batch, step))
        output = step(batch.whole())
        if not runner.stage.state.uses_in_parts:
            raise _unsupported(_MANUAL)
        return output

    def evaluate(self, hook_name: str, step_args: tuple[Any, ...]) -> Any:
        trainer = self._trainer
        runner = self._runners[self._latest]
        job = _Job(self._take_batch(), lambda part: call._call_strategy_hook(trainer, hook_name, part, *step_args[1:]))
        _broadcast_buffers(trainer.model)
        with _bypass_ddp(trainer.strategy):
            ran = runner.run(job, lambda: runner.run_parts(job))
        ran.logs.release(runner.stage.joiner, job.batch.likely_count)
        return runner.stage.joiner.join(ran.outputs, ran.parts, "outputs") if ran.outputs else None

    def in_parts(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        state = self._state(self._latest)
        stage = self._runners[self._latest].stage if self._latest in self._runners else None
        size = self._fixed or state.limit
        if stage is not None and (self._trainer.lightning_module._current_fx_name or "").endswith("_step"):
            state.uses_in_parts = True
            size = stage.inner_size
            if stage.is_split:
                raise _RunAgain("A step that calls `in_parts` gets the whole batch.")
        if size is None:  # the layout is not looked at until memory has run out
            state.inner_samples = max(state.inner_samples, _leading_size(inputs) or 1)
            return function(*inputs)
        arguments = _Inputs(inputs)
        state.inner_samples = max(state.inner_samples, arguments.count)
        if arguments.count <= size:
            return function(*inputs)
        stage = stage or _Stage(self._trainer, self._setting, state)
        return _run_in_parts(function, arguments, size, stage.tracker)

    def policy_states(self) -> dict[str, Any]:
        """Returns all that decides how the next batches run on this rank."""
        return {key: _dump_record(state) for key, state in self._states.items()}

    def load_policy_states(self, states: dict[str, Any]) -> None:
        for key, plain in states.items():
            if (state := _load_record(_StageState, plain, f"position.run.part_sizes.{key}")).fixed == self._fixed:
                self._states[key] = state
        self._forget_run()

    def state_dict(self) -> dict[str, Any]:
        sizes = {key: state.limit for key, state in self._states.items() if state.limit is not None}
        ladder = self._states["train"].ladder if "train" in self._states else _Ladder()
        record = _SizesRecord({"train": self._fixed} if self._fixed else sizes, None if ladder == _Ladder() else ladder)
        return {_KEY: _dump_record(record)}

    def load_state_dict(self, loop_state: dict[str, Any]) -> None:
        record = _load_record(_SizesRecord, loop_state[_KEY], _KEY) if _KEY in loop_state else _SizesRecord({})
        self._forget_run()
        self._states = {}
        for key, size in record.sizes.items() if self._fixed is None else ():
            self._states[key] = _StageState(None, _PartSizes(size), limit=size, in_use=size)
        if record.ladder is not None and self._fixed is None:
            self._state("train").ladder = record.ladder
