# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Takes a batch apart: with the model's ``split_batch``, with the loader's ``collate_fn``, or by cutting it."""

import math
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Callable, Optional, Union

from torch.utils.data import default_collate

from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._batch import _data_size, _fields, _Layout, _leading_size
from lightning.pytorch.utilities._batch_size import _declared_size
from lightning.pytorch.utilities._collator import _BatchOrigin, _Collator, _signature
from lightning.pytorch.utilities._free_names import _overrides
from lightning.pytorch.utilities._pytree import tree_unflatten
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    import lightning.pytorch as pl


class _CannotSplit(ValueError):
    """Says that the layout of a batch is not certain enough to split it."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This batch cannot be split for `micro_batch_size`. {reason} Override `split_batch` on the LightningModule"
            " to split it yourself."
        )


@dataclass
class _Part:
    """Holds one micro-batch."""

    batch: Any  # dropped once it has run, since an in-place `.to()` has left it on the device
    samples: int
    weight: float
    order: Optional[Sequence[int]] = None  # where its samples stand in the whole batch, if they were regrouped


def _even_ranges(samples: int, count: int) -> list[range]:
    edges = [math.ceil(samples * index / count) for index in range(count + 1)]
    return [range(start, stop) for start, stop in zip(edges, edges[1:])]


class _SlicedBatch:
    """Makes parts of one loader's batch by slicing its first dimension."""

    lengths = None

    def __init__(
        self, batch: Any, loader: Any = None, count: Optional[int] = None, is_as_collated: bool = True
    ) -> None:
        is_default = is_as_collated and getattr(loader, "collate_fn", None) is default_collate
        declared = count or _declared_size(loader)
        try:
            known = getattr(loader, "__dict__", {}).get("_layout") if is_as_collated else None  # `RebatchedLoader`'s
            self._layout = known or (
                _Layout.of_fields(batch) if is_default else _Layout.from_shapes(batch, declared, True)
            )
            self.count = self._layout.size(batch, is_strict=True)
        except ValueError as error:
            raise _CannotSplit(error.args[0]) from None
        self.take = partial(self._layout.take, batch)
        if known or is_default or declared is None:
            return
        for path, shape in self._layout.shapes(batch).items():
            if self.count > declared or (self.count < declared and declared in shape[1:]):
                raise _CannotSplit(f"`{path}` has the shape {shape}, where {declared} samples were expected first.")


class _CollatedBatch:
    """Makes parts of one loader's batch by calling the ``collate_fn`` on some of its samples."""

    def __init__(self, origin: _BatchOrigin, samples: list[Any]) -> None:
        self._origin = origin
        self._samples = samples
        self.count = len(samples)

    @cached_property
    def lengths(self) -> list[int]:
        return list(map(_data_size, self._samples))

    def take(self, indices: Sequence[int]) -> Any:
        return self._origin.collate([self._samples[index] for index in indices])


@dataclass
class _Selection:
    """Selects some samples from the batch of each loader."""

    sources: list[Union[_SlicedBatch, _CollatedBatch]]
    indices: list[Sequence[int]]
    assemble: Callable[[list[Any]], Any]  # makes what the step gets from a batch of each loader

    @property
    def count(self) -> int:
        return max(map(len, self.indices))

    @property
    def lengths(self) -> Optional[list[int]]:
        """The samples' lengths, if grouping by them can save padding."""
        lengths = self.sources[0].lengths if len(self.sources) == 1 else None
        return lengths if lengths and min(lengths) < max(lengths) else None

    def build(self) -> Any:
        return self.assemble([source.take(indices) for source, indices in zip(self.sources, self.indices)])

    def part_count(self, size: int, minimum: int = 1) -> int:
        """Returns the number of parts of at most ``size`` samples.

        ``minimum`` is the fewest samples that a part should have.

        """
        counts = set(map(len, self.indices))
        wanted = min(math.ceil(self.count / size), max(min(counts) // minimum, 1))
        # each loader's mean is exact only if every part has the same share of all of them
        even = (count for count in range(wanted, min(counts) // minimum + 1) if math.gcd(*counts) % count == 0)
        return wanted if len(counts) == 1 else next(even, wanted)

    def split(self, size: int, minimum: int = 1, by_length: bool = False) -> list["_Selection"]:
        count = self.part_count(size, minimum)
        orders = self.indices
        if by_length and (lengths := self.lengths):
            orders = [sorted(orders[0], key=lambda index: -lengths[index])]  # the longest run out of memory first
        groups = [[order[part.start : part.stop] for part in _even_ranges(len(order), count)] for order in orders]
        return [_Selection(self.sources, list(indices), self.assemble) for indices in zip(*groups)]

    def is_split_evenly(self, count: int) -> bool:
        counts = set(map(len, self.indices))
        return len(counts) == 1 or math.gcd(*counts) % count == 0

    def draw(self, size: int, seed: int) -> "_Selection":
        """Returns up to ``size`` samples, the same number from each loader."""
        generator = random.Random(seed)  # noqa: S311
        size = min(size, *map(len, self.indices))
        indices: list[Sequence[int]] = [sorted(generator.sample(own, size)) for own in self.indices]
        return _Selection(self.sources, indices, self.assemble)

    def rotated(self) -> "_Selection":
        return _Selection(self.sources, [[*own[1:], own[0]] for own in self.indices], self.assemble)


@dataclass
class _SplitByHook:
    """Splits a batch, or a part of one, with the model's ``split_batch``."""

    trainer: "pl.Trainer"
    batch: Any
    count: int
    lengths = None

    def build(self) -> Any:
        return self.batch

    def split(self, size: int, minimum: int = 1, by_length: bool = False) -> list["_SplitByHook"]:
        pairs = list(call._call_lightning_module_hook(self.trainer, "split_batch", self.batch, size))
        if not all(isinstance(p, tuple) and len(p) == 2 and isinstance(p[1], int) and p[1] <= size for p in pairs):
            raise ValueError("`split_batch` must return pairs of a part and its number of samples, at most `size`.")
        if not pairs or min(count for _, count in pairs) < 1:
            raise ValueError("`split_batch` returned no part, or a part of no samples. Leave out the empty ones.")
        return [_SplitByHook(self.trainer, batch, count) for batch, count in pairs]

    def is_split_evenly(self, count: int) -> bool:
        return True

    def draw(self, size: int, seed: int) -> "_SplitByHook":
        parts = [part for part in self.split(size) if part.count > 1] or [self]
        return parts[seed % len(parts)]


_Samples = Union[_Selection, _SplitByHook]


class _Batch:
    """Holds a batch as the loop has fetched it.

    Its layout is looked at only when ``samples`` is first read.

    """

    def __init__(
        self, trainer: "pl.Trainer", raw: Any, combined: CombinedLoader, dataloader_idx: int, watches_edits: bool
    ) -> None:
        self._trainer = trainer
        self._combined = combined
        self.dataloader_idx = dataloader_idx
        self._loaders = [combined.flattened[dataloader_idx]] if combined._mode == "sequential" else combined.flattened
        self._raw = self._per_loader(raw)
        self.collators = [getattr(loader, "__dict__", {}).get("collate_fn") for loader in self._loaders]
        self._origins = [
            collator.claim(batch) if isinstance(collator, _Collator) else None
            for collator, batch in zip(self.collators, self._raw)
        ]
        self.whole = self._prepare(raw)
        self._signature = _signature(self.whole) if watches_edits or any(self._origins) else None
        self._was_edited = False

    def _prepare(self, batch: Any) -> Any:
        batch = self._trainer.precision_plugin.convert_input(batch)
        return self._trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=self.dataloader_idx)

    def _per_loader(self, batch: Any, structure: Any = None) -> list[Any]:
        structure = self._combined.iterables if structure is None else structure
        if self._combined._mode == "sequential" or any(structure is loader for loader in self._loaders):
            return [batch]
        batches = _fields(batch) or {}
        return [
            found for key, item in (_fields(structure) or {}).items() for found in self._per_loader(batches[key], item)
        ]

    def note_edits(self) -> bool:
        """Notes and returns whether the hooks that start a batch have changed it.

        What they have changed in it would be missing from parts that are collated again.

        """
        is_edited = self._signature is not None and _signature(self.whole) != self._signature
        self._was_edited |= is_edited and any(self._origins)
        self._signature = None
        return is_edited

    @property
    def likely_count(self) -> int:
        """The number of samples, as far as a glance tells."""
        return (self._origins[0].count if self._origins[0] else _leading_size(self.whole)) or 1

    @cached_property
    def data_size(self) -> int:
        return max(_data_size(self.whole), 1)

    def is_within(self, size: int) -> bool:
        """Returns whether the batch has at most ``size`` samples."""
        if all(self._origins) and not _overrides(self._trainer.lightning_module, "split_batch"):
            return all(origin.count <= size for origin in self._origins if origin)
        try:
            return self.samples.count <= size
        except _CannotSplit:
            if all((_declared_size(loader) or math.inf) <= size for loader in self._loaders):
                return True
            raise

    @cached_property
    def samples(self) -> _Samples:
        trainer = self._trainer
        if _overrides(trainer.lightning_module, "split_batch"):
            whole = _SplitByHook(trainer, self.whole, sys.maxsize)
            return _SplitByHook(trainer, self.whole, sum(part.count for part in whole.split(sys.maxsize)))
        found = [None if origin is None or self._was_edited else origin.samples() for origin in self._origins]
        has_hook = _has_data_hook(trainer, "on_before_batch_transfer")
        if has_hook and not any(found):  # the hook has run on the whole batch, and may have given it any form
            count = self._origins[0].count if self._origins[0] else None
            source = _SlicedBatch(
                self.whole, self._loaders[0] if len(self._loaders) == 1 else None, count, is_as_collated=False
            )
            return _Selection([source], [range(source.count)], lambda batches: batches[0])
        batches = self._raw if has_hook else self._per_loader(self.whole)
        present = [index for index, batch in enumerate(batches) if batch is not None]  # `max_size` has ended the others
        sources: list[Union[_SlicedBatch, _CollatedBatch]] = []
        for index in present:
            origin = self._origins[index]
            if origin is not None and (samples := found[index]):
                sources.append(_CollatedBatch(origin, samples))
            else:
                sources.append(
                    _SlicedBatch(
                        batches[index], self._loaders[index], origin.count if origin else None, not self._was_edited
                    )
                )

        def assemble(parts: list[Any]) -> Any:
            leaves = [dict(zip(present, parts)).get(index) for index in range(len(batches))]
            batch = leaves[0] if self._combined._mode == "sequential" else tree_unflatten(leaves, self._combined._spec)
            return self._prepare(batch) if any(found) and batch is not None else batch

        return _Selection(sources, [range(source.count) for source in sources], assemble)


def _has_data_hook(trainer: "pl.Trainer", name: str) -> bool:
    return is_overridden(name, trainer._data_connector._datahook_selector.get_instance(name))  # type: ignore[union-attr]


def _split_evenly(batch: Any, size: int) -> list[tuple[Any, int]]:
    """Cuts any batch along its first dimension, into parts of at most ``size`` samples."""
    source = _SlicedBatch(batch)
    count = max(math.ceil(source.count / size), 1)
    return [(source.take(indices), len(indices)) for indices in _even_ranges(source.count, count)]
