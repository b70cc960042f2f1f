# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs a batch in parts, and tries again with smaller ones when memory runs out."""

import gc
import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Optional

import torch
from torch.utils.data import default_collate

import lightning.pytorch as pl
from lightning.fabric.utilities.rank_zero import rank_prefixed_message
from lightning.pytorch.loops.optimization._micro.checks import _is_sharded
from lightning.pytorch.loops.optimization._micro.held_logs import _HeldLogs
from lightning.pytorch.loops.optimization._micro.part_size import _even_size, _PartSize
from lightning.pytorch.loops.optimization._micro.parts import _own_copy, _Part, _Splitter
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._batch_size import _declared_size
from lightning.pytorch.utilities._memory import gauge
from lightning.pytorch.utilities._memory.errors import _drop_frames, _is_out_of_memory, _may_be_out_of_memory
from lightning.pytorch.utilities._memory.heap import _keep_tensors_out_of_the_heap
from lightning.pytorch.utilities._memory.onednn import _onednn_is_stuck, _turn_onednn_off
from lightning.pytorch.utilities._snapshot.model import _keep_forward_state
from lightning.pytorch.utilities._snapshot.snapshot import _Snapshot
from lightning.pytorch.utilities.model_helpers import is_overridden

log = logging.getLogger(__name__)

_REMEDIES = "Try lower `precision`, a smaller model, a sharding strategy, or a device with more free memory"


class _Stage:
    """Splits the batches of one dataloader.

    Args:
        trainer: The running Trainer.
        fixed: The size of the parts, or ``None`` to find it.
        saved: The size that was in use when the checkpoint was saved.

    """

    def __init__(self, trainer: "pl.Trainer", fixed: Optional[int], saved: Optional[int] = None) -> None:
        self._trainer, self._fixed = trainer, fixed
        self.retries = fixed is None
        self.policy = _PartSize(saved)
        self.in_use: Optional[int] = fixed or saved

    def start(self, loader: Any, dataloader_idx: int) -> None:
        model = self._trainer.lightning_module
        lists_hold_fields = getattr(loader, "collate_fn", None) is default_collate
        self._splitter = _Splitter(None if lists_hold_fields else _declared_size(loader))
        self._dataloader_idx = dataloader_idx
        self._splits_itself = is_overridden("split_batch", model)
        self.has_weights = is_overridden("micro_batch_weight", model)
        if self._fixed is None:  # the holes that a failed attempt leaves would be too small for the optimizer's step
            _keep_tensors_out_of_the_heap(self._trainer.strategy.root_device)

    def samples(self, batch: Any) -> int:
        if self._splits_itself:
            return sum(samples for _, samples in self._split_by_hook(batch, sys.maxsize))
        return self._splitter.samples(batch)

    def _split_by_hook(self, batch: Any, size: int) -> list[tuple[Any, int]]:
        pairs = list(call._call_lightning_module_hook(self._trainer, "split_batch", batch, size))
        if not all(isinstance(p, tuple) and len(p) == 2 and isinstance(p[1], int) and p[1] <= size for p in pairs):
            raise ValueError("`split_batch` must return pairs of a part and its number of samples, at most `size`.")
        return pairs

    def parts(self, batch: Any, samples: int, size: int) -> list[_Part]:
        trainer = self._trainer
        pairs = self._split_by_hook(batch, size) if self._splits_itself else self._splitter.split(batch, samples, size)
        if _is_sharded(trainer) and len(set(trainer.strategy.all_gather(self._on_device(len(pairs))).tolist())) > 1:
            raise ValueError(
                "The ranks of a sharded model split this batch into different numbers of micro-batches, and would wait"
                " for each other for ever. Give them batches of one size, for example with `drop_last=True`."
            )
        if not self.has_weights:
            return [_Part(part, count, count) for part, count in pairs]
        weigh = partial(call._call_lightning_module_hook, trainer, "micro_batch_weight")
        return [_Part(part, count, float(weigh(part))) for part, count in pairs]

    def _on_device(self, number: float) -> torch.Tensor:
        return torch.tensor(number, device=self._trainer.strategy.root_device)

    def snapshot(self) -> Optional[_Snapshot]:
        """What an attempt changes, besides gradients.

        A fixed size makes no second attempt.

        """
        if self._fixed is not None:
            return None
        snapshot = _Snapshot()
        _keep_forward_state(snapshot, self._trainer.lightning_module)
        snapshot.keep_random_state(self._trainer.strategy.root_device)
        return snapshot

    def run_parts(self, parts: list[_Part], step: Callable[[Any, _Part], Any]) -> tuple[list[Any], _HeldLogs]:
        """Calls ``step`` with each part, which is on the device for that call only."""
        trainer, outputs = self._trainer, []
        logs = _HeldLogs(trainer._results, trainer.lightning_module, is_split=len(parts) > 1)
        needs_copy = self._fixed is None and trainer.strategy.root_device.type == "cpu"
        for part in parts:
            with logs.of(part):
                batch = _own_copy(part.batch) if needs_copy else part.batch
                batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=self._dataloader_idx)
                outputs.append(step(batch, part))
                del batch
        return outputs, logs

    def until_it_fits(self, samples: int, attempt: Callable[[int], Any], may_probe: bool = True) -> Any:
        """Returns ``attempt(size)`` for the first size at which memory does not run out."""
        if self._fixed is not None:
            try:
                return attempt(_even_size(samples, self._fixed))
            except Exception as error:
                if not _is_out_of_memory(error):
                    raise
                raise _OutOfMemory(
                    f"Micro-batches of {min(self._fixed, samples)} ran out of memory. Lower `micro_batch_size`, or set"
                    " it to 'auto'."
                ) from error
        size, model = self.policy.propose(samples, may_probe), self._trainer.lightning_module
        hook = model._current_fx_name
        while True:
            try:
                result = attempt(size)
            except Exception as error:
                if not self._may_try_again(error, size):
                    raise
            else:
                self._note(size, samples)
                return result
            model._current_fx_name = hook
            gc.collect(1)  # the failed step's cycles are young, and a full collection can cost more than the step
            _keep_tensors_out_of_the_heap(device := self._trainer.strategy.root_device)  # the rlimit may be new
            gauge._gauge_for(device, self._trainer.num_devices).release()
            size = self.policy.propose(samples, may_probe=False)

    def _may_try_again(self, error: Exception, size: int) -> bool:
        is_certain = _is_out_of_memory(error)
        if not is_certain and not _may_be_out_of_memory(error):
            return False
        _drop_frames(error)
        if not is_certain and _onednn_is_stuck():
            _turn_onednn_off("Give `micro_batch_size` a fixed value in a new process to keep it.")
        elif size == 1 and is_certain:
            raise _OutOfMemory(
                f"One sample alone runs out of memory, so no `micro_batch_size` can help. {_REMEDIES}, shorter samples"
                " or activation checkpointing."
            ) from error
        elif size == 1:
            return False
        self.policy.failed(size)
        return True

    def _note(self, size: int, samples: int) -> None:
        self.policy.passed(size)
        in_use = int(self.policy.limit) if self.policy.limit != math.inf else max(samples, self.in_use or 0)
        if in_use != self.in_use and self.policy.limit != math.inf:
            trainer = self._trainer
            message = f"The micro-batch size for {trainer.state.stage.value} is now {in_use}."  # type: ignore[union-attr]
            log.info(rank_prefixed_message(message, trainer.global_rank if trainer.world_size > 1 else None))
        self.in_use = in_use


class _OutOfMemory(torch.cuda.OutOfMemoryError):
    """Memory has run out where smaller parts cannot help."""


@contextmanager
def _optimizer_step_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, _OutOfMemory) or not _is_out_of_memory(error):
            raise
        raise _OutOfMemory(
            f"The optimizer's step ran out of memory, which no `micro_batch_size` can help. {_REMEDIES}, an optimizer"
            " with less state, or `foreach=False` for fewer temporaries."
        ) from error
