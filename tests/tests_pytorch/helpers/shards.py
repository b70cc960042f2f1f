"""A stream whose workers have shares of different lengths."""

import torch
from torch.utils.data import IterableDataset, get_worker_info


class Shards(IterableDataset):
    """Worker ``w`` yields ``100 * w``, ``100 * w + 1``, and so on. ``by_rank`` gives the shares to ranks instead."""

    def __init__(self, *lengths, by_rank=False):
        self.lengths, self.by_rank = lengths, by_rank

    def __iter__(self):
        worker = get_worker_info()
        share = torch.distributed.get_rank() if self.by_rank else worker.id if worker else 0
        return iter(range(100 * share, 100 * share + self.lengths[share]))
