# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Splits each batch into micro-batches that fit in memory, for ``Trainer(micro_batch_size=...)``.

The loops hand it each dataloader and each batch, and ask it to run the step.

"""

import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch.optim import Optimizer

from lightning.pytorch.loops._micro_batches.attempt import _OutOfMemory, _RunningBatch
from lightning.pytorch.loops._micro_batches.auto import _AutoRunner
from lightning.pytorch.loops._micro_batches.fixed import _FixedSizeRunner
from lightning.pytorch.loops._micro_batches.in_parts import _call_in_parts
from lightning.pytorch.loops._micro_batches.manual import _ManualRunner
from lightning.pytorch.loops._micro_batches.options import _MANUAL, _check_supported, _parse_size, _unsupported
from lightning.pytorch.loops._micro_batches.plans import _LevelPolicy, _SizePolicies
from lightning.pytorch.loops._micro_batches.runner import _Runner
from lightning.pytorch.loops._micro_batches.sharded import _ShardedRunner, _ShardedWindowRunner
from lightning.pytorch.loops._micro_batches.stage import _Stage, _StageState
from lightning.pytorch.loops._micro_batches.training import _rescale_gradients, _WindowRunner
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._batches.collator import _NEVER, _Collator
from lightning.pytorch.utilities._compat.ddp import _broadcast_buffers, _bypass_ddp
from lightning.pytorch.utilities._free_names import _overrides
from lightning.pytorch.utilities._memory.cleanup import _drop_frames
from lightning.pytorch.utilities._memory.errors import _is_out_of_memory
from lightning.pytorch.utilities._state.model import _is_sharded
from lightning.pytorch.utilities._state.records import _dump_record, _load_record

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KEY = "micro_batch_size"


@dataclass
class _SizesRecord:
    """Describes the checkpoint key ``micro_batch_size``."""

    sizes: dict[str, int]  # by stage and dataloader
    ladder: Optional[_LevelPolicy] = None  # of training, once a batch that stays whole has run out of memory


class _MicroBatchClosure(Closure):
    """Runs a training batch in micro-batches, each with its own backward pass."""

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
        if self.has_gradients is False:
            return None
        return torch.zeros(()) if self.has_gradients and loss is None else loss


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
        self._batch: Optional[_RunningBatch] = None  # from the loop's fetch until its step
        self._stepped: Optional[_RunningBatch] = None  # and from then until the optimizer has stepped
        self._window: Optional[_WindowRunner] = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.for_a_trial()) | {"_states": self._states, "_collators": []}

    def for_a_trial(self) -> "_MicroBatches":
        """Returns a copy for a trial of a search, which starts from the sizes in use."""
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
        return self._states.setdefault(key, _StageState(self._fixed, _SizePolicies()))

    def _stage(self, key: str) -> _Stage:
        return _Stage(self._trainer, key, self._setting, self._state(key))

    def _runner_class(self) -> type[_Runner]:
        trainer = self._trainer
        if self._fixed is not None:
            return _ShardedRunner if _is_sharded(trainer) else _FixedSizeRunner
        is_manual = trainer.training and not trainer.lightning_module.automatic_optimization
        return _ManualRunner if is_manual else _AutoRunner

    def receive(self, batch: Any, dataloader_idx: int) -> Any:
        """Takes a batch as the loop has fetched it, and returns what the batch hooks get."""
        trainer = self._trainer
        loop: Any = trainer._active_loop
        assert trainer.state.stage is not None
        key = f"{trainer.state.stage.dataloader_prefix}{dataloader_idx or ''}"
        if key not in self._runners:
            self._runners[key] = self._runner_class()(self._stage(key))
        combined = loop._data_fetcher.combined_loader
        this_pass = (id(combined), trainer.current_epoch, 0 if trainer.training else trainer.global_step)
        is_new_pass = self._passes.get(key) != this_pass
        if is_new_pass or key != self._latest:
            for runner in self._runners.values():  # hooks and other stages drop tensors, such as a metric's
                runner.stage.tracker.release()
        self._latest = key
        if is_new_pass:
            self._passes[key] = this_pass
            self._runners[key].begin_pass()
        self._batch = _RunningBatch(self._runners[key].stage, batch, combined, dataloader_idx)
        return self._batch.for_hooks()

    def _take_batch(self, step: Callable[[Any], Any]) -> _RunningBatch:
        batch = self._batch
        self._batch = None
        assert batch is not None
        batch.step = step
        return batch

    def _training_step(self, kwargs: OrderedDict, batch: Any) -> Any:
        return call._call_strategy_hook(self._trainer, "training_step", *OrderedDict(kwargs, batch=batch).values())

    def closure(self, kwargs: OrderedDict, optimizer: Optimizer, zero_grad: Any) -> Closure:
        """Returns the closure for the batch that was received last.

        ``zero_grad`` is ``None`` unless the batch opens an accumulation window.

        """
        trainer = self._trainer
        kwargs = OrderedDict(kwargs, batch=None)  # the step outlasts the batch, which may be on the device

        def step(micro_batch: Any) -> Optional[dict[str, Any]]:
            output = self._training_step(kwargs, micro_batch)
            trainer.strategy.post_training_step()
            result = ClosureResult.from_training_step_output(output)
            loss = output.get("loss") if isinstance(output, Mapping) else output  # the result's is divided by 1
            return None if loss is None else {"loss": loss, **result.extra}

        batch = self._take_batch(step)

        def run() -> ClosureResult:
            window = self._window
            self._window = None
            if zero_grad is not None or window is None:
                kind = _ShardedWindowRunner if _is_sharded(trainer) else _WindowRunner
                window = kind(self._runners["train"], optimizer, zero_grad)
            closes = not trainer.fit_loop._should_accumulate()
            self._stepped = None
            batch.forget_attempts()  # LBFGS calls the closure several times
            result = window.run(batch, closes)
            self._stepped = batch
            if closes:
                reference().has_gradients = window.has_gradients  # type: ignore[union-attr]
            else:
                self._window = window
            return result

        closure = _MicroBatchClosure(run)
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
            if self._stepped is None or not _is_out_of_memory(error):
                raise
            _drop_frames(error)
            raise _OutOfMemory(
                "The optimizer's step ran out of memory, which no `micro_batch_size` can help. Try an optimizer with"
                " less state, or `foreach=False` for fewer temporaries. "
                + self._runners["train"].describe_memory(self._stepped)
            ) from error
        finally:
            self._stepped = None

    def step_manually(self, kwargs: OrderedDict) -> Any:
        runner = self._runners["train"]
        batch = self._take_batch(partial(self._training_step, kwargs))
        if isinstance(runner, _ManualRunner):
            return runner.run_manually(batch)
        output = batch.step(batch.whole())
        if not runner.stage.state.uses_in_parts:
            raise _unsupported(_MANUAL)
        return output

    def evaluate(self, hook_name: str, step_args: tuple[Any, ...]) -> Any:
        trainer = self._trainer
        runner = self._runners[self._latest]
        batch = self._take_batch(lambda data: call._call_strategy_hook(trainer, hook_name, data, *step_args[1:]))
        _broadcast_buffers(trainer.model)
        with _bypass_ddp(trainer.strategy):
            ran = runner.run(batch, lambda: runner.run_step(batch))
        ran.logs.release(runner.stage.joiner, batch.likely_count)
        return runner.stage.joiner.join(ran.outputs, ran.micro_batches, "outputs") if ran.outputs else None

    def in_parts(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        runner = self._runners.get(self._latest)
        return _call_in_parts(runner.stage if runner else self._stage(self._latest), function, inputs)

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
        ladder = self._states["train"].ladder if "train" in self._states else _LevelPolicy()
        record = _SizesRecord(
            {"train": self._fixed} if self._fixed else sizes, None if ladder == _LevelPolicy() else ladder
        )
        return {_KEY: _dump_record(record)}

    def load_state_dict(self, loop_state: dict[str, Any]) -> None:
        record = _load_record(_SizesRecord, loop_state[_KEY], _KEY) if _KEY in loop_state else _SizesRecord({})
        self._forget_run()
        self._states = {}
        if self._fixed is not None:
            return
        for key, size in record.sizes.items():
            self._states[key] = _StageState(None, _SizePolicies(size), limit=size, in_use=size)
        if record.ladder is not None:
            self._state("train").ladder = record.ladder
