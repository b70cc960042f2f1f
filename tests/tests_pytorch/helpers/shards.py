# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A stream whose workers have shares of different lengths."""

import torch
from torch.utils.data import IterableDataset, get_worker_info


class Shards(IterableDataset):
    """Worker ``w`` yields ``100 * w``, ``100 * w + 1``, and so on.

    ``by_rank`` gives the shares to ranks instead.

    """

    def __init__(self, *lengths, by_rank=False):
        self.lengths, self.by_rank = lengths, by_rank

    def __iter__(self):
        worker = get_worker_info()
        share = torch.distributed.get_rank() if self.by_rank else worker.id if worker else 0
        return iter(range(100 * share, 100 * share + self.lengths[share]))
