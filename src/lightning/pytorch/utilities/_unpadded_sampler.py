# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A distributed sampler that repeats no sample."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from typing_extensions import override

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper


class _UnpaddedSampler(DistributedSamplerWrapper):
    """Gives each sample to one rank.

    The last ranks may get one sample fewer than the first, or none.

    """

    @override
    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))  # type: ignore[arg-type]

    @override
    def __iter__(self) -> Iterator[Any]:
        return islice(super().__iter__(), len(self))  # the padding comes last
