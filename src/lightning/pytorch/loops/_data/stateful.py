# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The position in a stream that has a ``state_dict()``: that state, and how much of the stream it stands for."""

import math
from typing import Any, Optional

from typing_extensions import override

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops._data.position import _Count, _Epoch, _Place, _Position
from lightning.pytorch.utilities._loader_internals import _counts_batches_only


class _StatefulPosition(_Position):
    """The state itself is in ``place["state"]`` for a reload.

    A checkpoint holds it where stock Lightning does.

    """

    def __init__(self, loader: Any, epoch: _Epoch) -> None:
        super().__init__(loader, epoch)
        self._size = _batch_size(loader)  # a loader that was passed to `fit` is given its new one before the reload
        self.fraction = 1.0  # of the stream that an epoch uses
        self._share = 0.0  # of the stream that had been consumed when this pass began
        self._earlier_share_per_batch = 0.0

    @override
    def place(self) -> _Place:
        per_batch = _share_per_batch(self.loader) * (self._size or 1) / (_batch_size(self.loader) or 1)
        share = self._share + self._batches_in_pass * per_batch
        return {"share": share, "share_per_batch": per_batch, "size": self._size}

    @override
    def go_on_from(self, place: _Place) -> Optional[str]:
        if "share" not in place:
            return "the old one had no `state_dict()`"
        if "state" in place:
            if place["size"] != _batch_size(self.loader) and _counts_batches_only(place["state"]):
                return "its dataset has no `state_dict()`"
            try:
                self.loader.load_state_dict(place["state"])
            except Exception as error:
                return f"it refused the state of the old one with {error!r}"
        self._share, self._earlier_share_per_batch = place["share"], place["share_per_batch"]
        self.anchor = self._epoch.consumed()
        return None

    @override
    def batches_left(self) -> _Count:
        """With several workers, this is an upper bound."""
        if not (per_batch := _share_per_batch(self.loader)):
            return math.inf
        share, workers = self.fraction - self._share, getattr(self.loader, "num_workers", 0)
        if workers > 1:  # each worker ends on a short batch, which was or will be counted as a full one
            share += (workers - 1) * (self._earlier_share_per_batch + per_batch)
        batches = round(max(share, 0) / per_batch, 6)
        return math.floor(batches) if getattr(self.loader, "drop_last", False) else math.ceil(batches)

    @override
    def end_epoch(self) -> None:
        self._share = 0.0


def _batch_size(loader: Any) -> Optional[int]:
    size = getattr(loader, "batch_size", None)
    return size if isinstance(size, int) else None


def _share_per_batch(loader: Any) -> float:
    """How much of the stream one batch is, or 0 if the stream has no length."""
    batches = sized_len(loader)
    if not batches:
        return 0.0
    size, samples = _batch_size(loader), sized_len(getattr(loader, "dataset", None))
    return size / samples if size and samples and abs(samples / size - batches) < 1 else 1 / batches
