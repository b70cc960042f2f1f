# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gives the last sample of a distributed sampler a batch of its own, since on some ranks it is padding."""

from collections.abc import Iterator
from typing import Any, Optional

from torch.utils.data import BatchSampler, DistributedSampler
from typing_extensions import override

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper


def _is_padded(sampler: Any) -> bool:
    """Returns whether it is a distributed sampler that repeats samples."""
    has_sizes = isinstance(sampler, DistributedSampler) and hasattr(sampler, "total_size")
    return has_sizes and sampler.total_size > len(sampler.dataset)


def _pads_at_the_end(sampler: Any) -> bool:
    """Returns whether it repeats samples where torch's does, which a subclass need not."""
    known = (DistributedSampler.__iter__, DistributedSamplerWrapper.__iter__)
    return _is_padded(sampler) and type(sampler).__iter__ in known


def _ends_with_padding(sampler: Any) -> bool:
    return sampler.total_size - sampler.num_replicas + sampler.rank >= len(sampler.dataset)


class _AllButLast(DistributedSampler):
    """Holds back the last sample of a distributed sampler.

    The others divide evenly among the ranks.

    """

    def __init__(self, source: DistributedSampler) -> None:
        super().__init__(source.dataset, source.num_replicas, source.rank, drop_last=True)
        self.source = source
        self.last: list[Any] = []

    @override
    def __iter__(self) -> Iterator[Any]:
        order = list(self.source)
        self.last = order[-1:]
        return iter(order[:-1])


class _LastSampleApart(BatchSampler):
    """Yields the batches that ``source`` makes of ``others``, and then the sample that was held back.

    It shows the attributes of ``source`` as its own.

    """

    def __init__(self, source: Any, others: _AllButLast) -> None:
        self.source = source
        self.sampler = others.source
        self._others = others
        self.padding_idx: Optional[int] = None  # known once a pass has reached it

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    @override
    def __len__(self) -> int:
        return len(self.source) + 1

    @override
    def __iter__(self) -> Iterator[list[int]]:
        self.padding_idx = None
        count = 0
        for batch in self.source:
            count += 1
            yield batch
        if self._others.last:
            self.padding_idx = count if _ends_with_padding(self.sampler) else None
            yield self._others.last
