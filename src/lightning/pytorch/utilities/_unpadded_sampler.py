# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Deals the samples of an evaluation dataloader to the ranks, and repeats none."""

from collections.abc import Iterator
from typing import Any, Callable, Optional

from torch.utils.data import DataLoader, DistributedSampler
from typing_extensions import override

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.utilities.data import _sampler_of


class _UnpaddedSampler(DistributedSamplerWrapper):
    """Gives each sample of the loader's sampler to one rank.

    The last ranks may get one sample fewer than the first, or none.

    """

    def __init__(self, loader: DataLoader, **kwargs: Any) -> None:
        sampler = _sampler_of(loader)
        if isinstance(sampler, _UnpaddedSampler):  # an earlier run has put it into the batch sampler
            sampler = sampler.source
        self.source: Any = loader.sampler if isinstance(sampler, DistributedSampler) else sampler
        super().__init__(self.source, shuffle=False, **kwargs)
        self._order: Optional[list[Any]] = None

    def draw_order(self, broadcast: Callable[[Any], Any]) -> None:
        """Takes the first rank's order for the next pass, since a random sampler gives each rank another."""
        own = list(self.source)
        first = broadcast(own)
        self._order = first if len(first) == len(own) else own

    @override
    def __len__(self) -> int:
        return len(range(self.rank, len(self.source), self.num_replicas))

    @override
    def __iter__(self) -> Iterator[Any]:
        order = list(self.source) if self._order is None else self._order
        return iter(order[self.rank :: self.num_replicas])
