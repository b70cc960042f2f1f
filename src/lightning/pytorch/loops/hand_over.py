"""Moves new training dataloaders to where the old ones stood in the epoch."""

import math
from typing import TYPE_CHECKING, Any, Union

from lightning.pytorch.loops.epoch_position import _Position
from lightning.pytorch.loops.loader_state import _consumed_states, _stateful_parts
from lightning.pytorch.loops.stream_position import _batches_left, _carry_state, _is_stateful_stream, _share_per_batch
from lightning.pytorch.utilities.combined_loader import CombinedLoader, _shutdown_workers_and_reset_iterator
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop


class _HandOver:
    """Reads the old loaders before the dataloader hook runs, which may return and change the same objects."""

    def __init__(self, loop: "_FitLoop", positions: list[_Position], consumed: int) -> None:
        loader, limit = loop._combined_loader, loop.trainer.limit_train_batches
        assert loader is not None
        self._loop, self._old, self._consumed = loop, positions, consumed
        self._fraction = limit if isinstance(limit, float) else 1.0
        self._states = dict(zip(map(id, _stateful_parts(loader)), _consumed_states(loop)))
        self._cycled = list(getattr(loader._iterator, "_consumed", [False] * len(positions)))
        self._shares = [p.share + (consumed - p.anchor) * _share_per_batch(p.loader) for p in positions]
        for position, batches in zip(positions, loader.limits or []):
            feed = position.feed
            if self._fraction < 1 and feed is not None and not feed.is_carried:
                feed.order.end = min(feed.order.end, (batches - position.anchor) * feed.size + feed.start)

    def to(self, positions: list[_Position]) -> Union[int, float]:
        """Returns the number of batches that the epoch has left."""
        loader, limit = self._loop._combined_loader, self._loop.trainer.limit_train_batches
        assert loader is not None
        lefts, reasons = list(loader.limits or []), []
        if len(positions) != len(self._old):
            reasons.append("the number of dataloaders has changed")
        else:
            for index, position in enumerate(positions):
                left = self._carry(index, position)
                if isinstance(left, str):
                    reasons.append(f"dataloader {index}: {left}" if len(positions) > 1 else left)
                else:
                    lefts[index] = left
                if self._cycled[index] and lefts[index] != math.inf:
                    lefts[index] = 0  # this part is only being repeated until the longest one ends
        if reasons:
            rank_zero_warn(
                f"The reloaded training dataloader starts from its first batch, at `batch_idx={self._consumed}`, so"
                f" this epoch may repeat samples. The position could not be carried over ({'; '.join(reasons)})."
                " To avoid that, reload from `on_train_epoch_start`."
            )
        batches = min(lefts) if loader._mode == "min_size" else max(lefts)
        return max(min(batches, limit - self._consumed), 0) if isinstance(limit, int) else batches

    def mark_cycled(self, loader: CombinedLoader) -> None:
        """Tells the new iterator of ``max_size_cycle`` which parts have been through their data."""
        flags = getattr(loader._iterator, "_consumed", [])
        if len(flags) == len(self._cycled):
            flags[:] = [new or old for new, old in zip(flags, self._cycled)]

    def _carry(self, index: int, new: _Position) -> Union[int, float, str]:
        """Returns the batches left in this part, or the reason why it starts again."""
        old = self._old[index]
        if not (_is_stateful_stream(old.loader) and _is_stateful_stream(new.loader)):
            return old.hand_over(new) or new.batches_left()
        if reason := _carry_state(old.loader, self._states[id(old.loader)], new.loader):
            return reason
        new.share = self._shares[index]
        return _batches_left(old.loader, new.loader, self._fraction - new.share)


def _stop_workers(mode_iterator: Any, loaders: list[Any]) -> None:
    """Ends the workers now. Left to the garbage collector, they would run beside the new ones."""
    for iterator in getattr(mode_iterator, "iterators", []):
        if hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()
    if mode_iterator is not None:
        mode_iterator.reset()
    for loader in loaders:
        _shutdown_workers_and_reset_iterator(loader)
