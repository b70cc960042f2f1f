# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Carries a batch from the dataloader to the step: whole for the hooks, and whole or split for the step."""

import math
import sys
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, Optional, Union

from torch import Tensor

import lightning.pytorch as pl
from lightning.pytorch.loops._micro_batches.split import (
    _CannotSplit,
    _CollatedBatch,
    _Samples,
    _Selection,
    _SlicedBatch,
    _SplitByHook,
)
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._batches.collator import _Collator, _signature
from lightning.pytorch.utilities._batches.layout import _batch_nodes, _data_size, _fields, _leading_size
from lightning.pytorch.utilities._batches.size import _declared_size
from lightning.pytorch.utilities._free_names import _overrides
from lightning.pytorch.utilities._memory.cleanup import _drop_frames
from lightning.pytorch.utilities._memory.errors import _is_out_of_memory
from lightning.pytorch.utilities._pytree import tree_unflatten
from lightning.pytorch.utilities._state.copies import _SMALL_ITEMS, _ArrayCopy, _Copies, _item_count
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.walk import _Node
from lightning.pytorch.utilities.combined_loader import CombinedLoader


def _prepare(trainer: "pl.Trainer", dataloader_idx: int, batch: Any) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    return trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)


class _Batch:
    """Holds a batch that the loop has fetched. Its layout is looked at only when it is taken apart.

    It is moved to the device as a whole only for the user's batch hooks, or for a step that takes it whole. The batch
    on the host is the one that is split, unless a hook has edited the one on the device.

    """

    def __init__(self, stage: _Stage, raw: Any, combined: CombinedLoader, dataloader_idx: int) -> None:
        self._stage = stage
        self._trainer = stage.trainer
        self._combined = combined
        self._dataloader_idx = dataloader_idx
        self._loaders = [combined.flattened[dataloader_idx]] if combined._mode == "sequential" else combined.flattened
        self._raw = self._per_loader(raw)
        self._collators = [getattr(loader, "__dict__", {}).get("collate_fn") for loader in self._loaders]
        self._origins = [
            collator.claim(batch) if isinstance(collator, _Collator) else None
            for collator, batch in zip(self._collators, self._raw)
        ]
        self._prepare = partial(_prepare, stage.trainer, dataloader_idx)
        self.on_host = self._prepare(raw)
        self._nodes = list(_batch_nodes(self.on_host))  # as long as no hook has seen it
        self.data_size = max(_data_size(self._nodes), 1)
        self._on_device: Any = None  # what the hooks have got
        self._signature: Optional[list[Any]] = None  # of that, before the hook that starts the batch
        self._is_edited = False
        self._fetched = _Copies()  # as it was before that transfer
        self._random: Optional[_RNGState] = None  # and the random state then
        self._start = _Copies()  # as it was before the step
        self._copies_arrays = False
        self._is_used = False  # since then
        self._is_apart = False

    def _per_loader(self, batch: Any, structure: Any = None) -> list[Any]:
        structure = self._combined.iterables if structure is None else structure
        if self._combined._mode == "sequential" or any(structure is loader for loader in self._loaders):
            return [batch]
        batches = _fields(batch) or {}
        return [
            found for key, item in (_fields(structure) or {}).items() for found in self._per_loader(batches[key], item)
        ]

    def _copy(self, nodes: Iterable[_Node], with_arrays: bool) -> _Copies:
        """Copies a batch, without the tensors that move to another device and so are not written to."""
        device = self._trainer.strategy.root_device
        nodes = [node for node in nodes if not isinstance(node.value, Tensor) or node.value.device == device]
        return _Copies.of(nodes, lambda node: with_arrays or _item_count(node.value) <= _SMALL_ITEMS)

    def _transfer(self, batch: Any) -> Any:
        return call._call_strategy_hook(self._trainer, "batch_to_device", batch, dataloader_idx=self._dataloader_idx)

    def for_hooks(self) -> Any:
        """Returns what a plain run gives to the batch hooks, if the user has any."""
        stage = self._stage
        if not (stage.has_start_hook or stage.has_end_hook):
            return self.on_host
        self._fetched = self._copy(self._nodes, with_arrays=stage.has_after_transfer)
        self._nodes = []
        self._random = _RNGState(self._trainer.strategy.root_device) if stage.has_after_transfer else None
        try:
            self._on_device = self._transfer(self.on_host)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            _drop_frames(error)
            self._fetched.restore()
            stage.warn_once("A whole batch does not fit on the device, so the batch hooks get it before its transfer.")
        seen = self.on_host if self._on_device is None else self._on_device
        self._signature = _signature(seen) if stage.has_start_hook else None
        return seen

    def begin(self, with_arrays: bool) -> None:
        """Copies the batch as the step is going to find it.

        Without ``with_arrays``, large ones are only watched.

        """
        seen = self.on_host if self._on_device is None else self._on_device
        self._is_edited = self._signature is not None and _signature(seen) != self._signature
        # on a CPU, the batch before its transfer may share its arrays with the one after it
        is_shared = self._stage.has_after_transfer and self._trainer.strategy.root_device.type == "cpu"
        self._copies_arrays = with_arrays or is_shared
        self._start = self._copy(self._nodes or _batch_nodes(seen), self._copies_arrays)

    def was_written(self) -> bool:
        """Returns whether the step has written to a large array of the batch."""
        arrays = (copy for _, copy in self._start.entries if isinstance(copy, _ArrayCopy))
        return any(_item_count(copy.target) > _SMALL_ITEMS and copy.was_written() for copy in arrays)

    def restore(self) -> set[str]:
        """Undoes what has been done to the batch since `begin`, and returns the paths at which that has failed."""
        lost = self._start.restore() if self._is_used else set()
        self._is_used = False
        self._is_apart = False
        return lost

    def put_together(self) -> None:
        """Lets the hook that ends the batch see it whole.

        A step that has had it whole may leave something in it.

        """
        if self._is_apart:
            self.restore()

    def whole(self) -> Any:
        """Returns the whole batch on the device."""
        self.restore()
        self._is_used = True
        if self._on_device is not None:
            return self._on_device
        if self._random is None:
            return self._transfer(self.on_host)
        present = _RNGState(self._trainer.strategy.root_device)
        self._random.restore()  # a batch that runs again gets the same augmentation
        batch = self._transfer(self.on_host)
        present.restore()
        return batch

    def micro_batch_on_device(self, micro_batch: Any) -> Any:
        return micro_batch if self._is_edited and self._on_device is not None else self._transfer(micro_batch)

    def leave_device(self) -> None:
        """Keeps the batch on the host from now on, where an in-place ``to()`` may not have left it."""
        self.restore()
        if self._on_device is not None and not self._is_edited:
            self._on_device = None
            self._fetched.restore()
            self._start = self._copy(_batch_nodes(self.on_host), self._copies_arrays)

    def before_transfer(self) -> Any:
        """Returns the whole batch as micro-batches are made from it, until the next `restore`."""
        self.restore()
        self._is_used = True
        self._is_apart = True
        if self._is_edited:
            return self.on_host if self._on_device is None else self._on_device
        self._fetched.restore()
        return self.on_host

    def request_samples(self) -> None:
        """Has dataloader workers send the samples of later batches along, which saves loading them again."""
        for collator in self._collators:
            if isinstance(collator, _Collator):
                collator.send_above(1)

    def take_apart(self) -> _Samples:
        self.before_transfer()
        return self._samples

    @cached_property
    def count(self) -> int:
        return self.take_apart().count

    @property
    def likely_count(self) -> int:
        """The number of samples, as far as a glance tells."""
        return (self._origins[0].count if self._origins[0] else _leading_size(self.on_host)) or 1

    def is_within(self, size: int) -> bool:
        """Returns whether the batch has at most ``size`` samples."""
        if all(self._origins) and not _overrides(self._trainer.lightning_module, "split_batch"):
            return all(origin.count <= size for origin in self._origins if origin)
        try:
            return self.count <= size
        except _CannotSplit:
            if all((_declared_size(loader) or math.inf) <= size for loader in self._loaders):
                return True
            raise

    @cached_property
    def _samples(self) -> _Samples:
        trainer = self._trainer
        whole = self.before_transfer()
        if _overrides(trainer.lightning_module, "split_batch"):
            total = sum(micro_batch.count for micro_batch in _SplitByHook(trainer, whole, 0).split(sys.maxsize))
            return _SplitByHook(trainer, whole, total)
        found = [None if origin is None or self._is_edited else origin.samples() for origin in self._origins]
        has_hook = self._stage.has_before_transfer or (self._is_edited and self._stage.has_after_transfer)
        if has_hook and not any(found):  # the hook has run on the whole batch, and may have given it any form
            count = self._origins[0].count if self._origins[0] else None
            source = _SlicedBatch(whole, self._loaders[0] if len(self._loaders) == 1 else None, count, False)
            return _Selection([source], [range(source.count)], lambda batches: batches[0])
        batches = self._raw if has_hook else self._per_loader(whole)
        present = [index for index, batch in enumerate(batches) if batch is not None]  # `max_size` has ended the others
        sources: list[Union[_SlicedBatch, _CollatedBatch]] = []
        for index in present:
            origin = self._origins[index]
            if origin is not None and (samples := found[index]):
                sources.append(_CollatedBatch(origin, samples))
            else:
                count = origin.count if origin else None
                sources.append(_SlicedBatch(batches[index], self._loaders[index], count, not self._is_edited))
        combined = self._combined
        prepare = self._prepare if any(found) else None

        def assemble(micro_batches: list[Any]) -> Any:
            leaves = [dict(zip(present, micro_batches)).get(index) for index in range(len(batches))]
            batch = leaves[0] if combined._mode == "sequential" else tree_unflatten(leaves, combined._spec)
            return batch if prepare is None or batch is None else prepare(batch)

        return _Selection(sources, [range(source.count) for source in sources], assemble)
