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
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Callable, Optional, Union

from torch.utils.data import default_collate

from lightning.pytorch.loops._micro_batches.terms import _Loss
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._batches.collator import _BatchOrigin
from lightning.pytorch.utilities._batches.layout import _batch_nodes, _data_size, _Layout
from lightning.pytorch.utilities._batches.size import _declared_size
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.serialize import _deep_fingerprint

if TYPE_CHECKING:
    import lightning.pytorch as pl


class _CannotSplit(ValueError):
    """Says that the layout of a batch is not certain enough to split it."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This batch cannot be split for `micro_batch_size`. {reason} Override `split_batch` on the LightningModule"
            " to split it yourself."
        )


class _BadSplit(ValueError):
    """Says that ``split_batch`` has broken its contract, which no other plan may hide."""


@dataclass
class _MicroBatch:
    """Holds one micro-batch."""

    batch: Any  # until it has run
    samples: int
    weight: float
    order: Optional[Sequence[int]] = None  # where its samples stand in the whole batch, if they were regrouped
    targets: Optional[float] = None  # what its cross-entropy was divided by, if that was counted
    loss: Optional[_Loss] = None  # in training, where it has a graph
    share: Optional[float] = None  # the factor of its loss in that of the batch
    logged_size: Optional[float] = None  # the `batch_size` with which it has logged a value


def _unit(samples: int, size: float) -> int:
    """Returns the number of which each micro-batch's size is a multiple, since a step may pair its samples up."""
    return next(unit for unit in (8, 4, 2, 1) if samples % unit == 0 and unit <= size)


def _micro_batch_count(samples: int, size: float) -> int:
    """Returns the fewest micro-batches of at most ``size`` samples that keep the batch's divisibility."""
    return 1 if samples <= size else math.ceil(samples / (size - size % _unit(samples, size)))


def _even_ranges(samples: int, count: int, unit: int = 1) -> list[range]:
    edges = [unit * math.ceil(samples // unit * index / count) for index in range(count + 1)]
    return [range(start, stop) for start, stop in zip(edges, edges[1:])]


class _SlicedBatch:
    """Makes micro-batches of one loader's batch by slicing its first dimension."""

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
    """Makes micro-batches of one loader's batch by calling the ``collate_fn`` on some of its samples."""

    def __init__(self, origin: _BatchOrigin, samples: list[Any]) -> None:
        self._origin = origin
        self._samples = samples
        self.count = len(samples)

    @cached_property
    def lengths(self) -> list[int]:
        return [_data_size(_batch_nodes([sample])) for sample in self._samples]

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

    def is_sorted_by_collate_fn(self) -> bool:
        """Returns whether two samples of different lengths give the same batch in either order."""
        assert self.lengths is not None
        samples = {length: index for index, length in enumerate(self.lengths)}
        short, long = (samples[length] for length in sorted(samples)[-2:])  # the shortest may be one that it drops
        rng_state = _RNGState()

        def fingerprint(*order: int) -> int:
            try:
                return _deep_fingerprint(self.sources[0].take(order), sys.maxsize)
            finally:
                rng_state.restore()

        with suppress(Exception):  # it may need more samples
            # the last shows that the fingerprint can tell such batches apart at all
            return fingerprint(short, long) == fingerprint(long, short) != fingerprint(long, long)
        return False

    def build(self) -> Any:
        return self.assemble([source.take(indices) for source, indices in zip(self.sources, self.indices)])

    def split(self, size: int, minimum: int = 1, by_length: bool = False) -> list["_Selection"]:
        """Returns micro-batches of at most ``size`` samples, unless one would then have fewer than ``minimum``."""
        counts = set(map(len, self.indices))
        most = max(min(counts) // minimum, 1)
        count = min(math.ceil(self.count / size), most)
        unit = 1
        if len(counts) > 1:  # each loader's mean is exact only if every micro-batch has the same share of all of them
            count = next((even for even in range(count, most + 1) if math.gcd(*counts) % even == 0), count)
        elif self.count % size:
            unit = _unit(self.count, size)
            count = min(_micro_batch_count(self.count, size), most)
        orders = self.indices
        if by_length and (lengths := self.lengths):
            orders = [sorted(orders[0], key=lambda index: -lengths[index])]  # the longest run out of memory first
        groups = [[own[rows.start : rows.stop] for rows in _even_ranges(len(own), count, unit)] for own in orders]
        return [_Selection(self.sources, list(indices), self.assemble) for indices in zip(*groups)]

    def is_split_evenly(self, count: int) -> bool:
        counts = set(map(len, self.indices))
        return len(counts) == 1 or math.gcd(*counts) % count == 0

    def subset(self, size: int, number: int) -> "_Selection":
        """Returns up to ``size`` samples, the same number from each loader.

        Consecutive numbers give other samples, until the batch is used up.

        """
        fewest = min(map(len, self.indices))
        size = min(size, fewest)
        seed, place = divmod(number, fewest // size)
        generator = random.Random(seed)  # noqa: S311
        orders = [generator.sample(own, len(own)) for own in self.indices]
        indices: list[Sequence[int]] = [sorted(order[place * size : (place + 1) * size]) for order in orders]
        return _Selection(self.sources, indices, self.assemble)

    def rotated(self, position: int = 0) -> "_Selection":
        """Moves the sample at ``position`` to the end."""
        indices: list[Sequence[int]] = [
            [*own[:position], *own[position + 1 :], *own[position : position + 1]] for own in self.indices
        ]
        return _Selection(self.sources, indices, self.assemble)


@dataclass
class _SplitByHook:
    """Splits a batch, or a micro-batch of one, with the model's ``split_batch``."""

    trainer: "pl.Trainer"
    batch: Any
    count: int  # 0 until the hook has counted the samples
    lengths = None

    def build(self) -> Any:
        return self.batch

    def split(self, size: int, minimum: int = 1, by_length: bool = False) -> list["_SplitByHook"]:
        pairs = list(call._call_lightning_module_hook(self.trainer, "split_batch", self.batch, size))
        if not all(isinstance(p, tuple) and len(p) == 2 and isinstance(p[1], int) and p[1] <= size for p in pairs):
            raise _BadSplit(
                "`split_batch` must return pairs of a micro-batch and its number of samples, at most `size`."
            )
        if not pairs or min(count for _, count in pairs) < 1:
            raise _BadSplit(
                "`split_batch` returned no micro-batch, or a micro-batch of no samples. Leave out the empty ones."
            )
        if self.count not in (0, total := sum(count for _, count in pairs)):
            raise _BadSplit(
                f"`split_batch` returned {total} samples in all for a batch of {self.count}. Give each sample to one"
                " micro-batch, and return each micro-batch with its own number of samples."
            )
        return [_SplitByHook(self.trainer, batch, count) for batch, count in pairs]

    def is_split_evenly(self, count: int) -> bool:
        return True

    def subset(self, size: int, number: int) -> "_SplitByHook":
        micro_batches = [micro_batch for micro_batch in self.split(size) if micro_batch.count > 1] or [self]
        return micro_batches[number % len(micro_batches)]


_Samples = Union[_Selection, _SplitByHook]


def _split_evenly(batch: Any, size: int) -> list[tuple[Any, int]]:
    """Cuts any batch along its first dimension, into micro-batches of at most ``size`` samples."""
    source = _SlicedBatch(batch)
    count = max(math.ceil(source.count / size), 1)
    return [(source.take(indices), len(indices)) for indices in _even_ranges(source.count, count)]
