"""Knows which samples of an epoch a dataloader has yet to yield, and lets another dataloader yield them.

A stand-in takes the batch sampler's place while ``iter(loader)`` runs. It hands the same batches on, and remembers
the few that workers may have been given ahead of training.
"""

import inspect
import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from numbers import Integral
from typing import Any, Callable, Optional, Union

import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops.order_replay import _capture_origin, _draws_in_iter, _is_torchdata, _replay

_MOST_LISTED_INDICES = 50_000_000  # beyond that a sampler is taken for an endless one


class _Order:
    """The indices of one pass, which can be cut into batches of any size."""

    def __init__(self, batches: Iterator[list[Any]], length: Optional[int]) -> None:
        self.batches = batches
        self.spare: deque[Any] = deque()  # taken from `batches`, and not handed out
        self.length = length
        self.end: Union[int, float] = math.inf if length is None else length
        self.handed = 0
        self.origin: Optional[dict[str, Any]] = None
        self.head: list[Any] = []  # the first indices, against which a replay is checked

    def take(self, size: int) -> list[Any]:
        size = int(min(size, self.end - self.handed))
        while len(self.spare) < size and (batch := next(self.batches, None)):
            self.spare.extend(batch)
        return [self.spare.popleft() for _ in range(min(size, len(self.spare)))]

    def put_back(self, batch: list[Any]) -> None:
        self.spare.extendleft(reversed(batch))


class _Feed:
    """What a dataloader's iterator gets for its batch sampler's iterator."""

    def __init__(self, batch_sampler: Any, carried: Optional[_Order], depth: int) -> None:
        self.sampler = batch_sampler.sampler
        self.size, self.drop_last = batch_sampler.batch_size, batch_sampler.drop_last
        if self.drop_last:  # the tail is held back in `__next__`, because a smaller batch size may have a use for it
            batch_sampler = type(batch_sampler)(self.sampler, self.size, drop_last=False)
        is_drawn = type(batch_sampler) is not BatchSampler and _draws_in_iter(self.sampler)
        origin = _capture_origin(self.sampler) if is_drawn else None
        self.own: Any = iter(batch_sampler)
        self.order = carried or _Order(self.own, sized_len(self.sampler))
        self.is_carried = carried is not None
        if carried is None:
            self.order.origin = origin
        self.origin_is_due = not (self.is_carried or is_drawn)
        self.recent: deque[list[Any]] = deque(maxlen=depth)
        self.count = 0
        self.start = 0  # the samples that a loaded state skipped

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> list[Any]:
        order = self.order
        if self.origin_is_due:
            order.origin, self.origin_is_due = _capture_origin(self.sampler), False
        batch = order.take(self.size) if self.is_carried or order.spare else next(order.batches)
        if not batch or (self.drop_last and len(batch) < self.size):
            order.put_back(batch)
            raise StopIteration
        if not order.handed:
            order.head = batch[:8]
        order.handed += len(batch)
        self.recent.append(batch)
        self.count += 1
        return batch


class _StatefulFeed(_Feed):
    """Leaves the state of torchdata's ``StatefulDataLoader`` as it is without a stand-in."""

    def state_dict(self) -> dict[str, Any]:
        return self.own.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.own.load_state_dict(state)
        if not self.is_carried:
            self.start = self.order.handed = self.own.samples_yielded
            self.order.origin, self.origin_is_due = None, False


class _Reopen:
    """An iterable that calls ``open_feed`` for each iterator."""

    def __init__(self, open_feed: Callable[[], _Feed], batch_sampler: Any) -> None:
        self._open_feed, self._batch_sampler = open_feed, batch_sampler

    def __iter__(self) -> _Feed:
        return self._open_feed()

    def __len__(self) -> int:
        return len(self._batch_sampler)


def _obstacle(loader: Any) -> Optional[str]:
    """Why the position in ``loader``'s sampler cannot be followed, if it cannot."""
    if not isinstance(loader, DataLoader) or has_iterable_dataset(loader):
        return "it is a stream without `state_dict()`"
    batch_sampler = vars(loader).get("batch_sampler")
    if batch_sampler is None:
        return "it does no batching"
    is_stateful = isinstance(loader, _Stateful)
    if not (_is_torchdata(batch_sampler, "BatchSampler") if is_stateful else type(batch_sampler) is BatchSampler):
        return "it has a custom batch sampler"
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "it has `in_order=False`"
    if loader.num_workers and getattr(loader, "snapshot_every_n_steps", 1) != 1:
        return "its `snapshot_every_n_steps` is not 1"
    if inspect.isgeneratorfunction(type(loader).__iter__):
        return "its `__iter__` is a generator"
    return None


class _Position(Iterable):
    """Stands for one dataloader inside a ``CombinedLoader``.

    Args:
        loader: The dataloader, which is left as it was.
        clock: Returns the number of batches that the epoch has consumed.

    """

    def __init__(self, loader: Any, clock: Callable[[], int]) -> None:
        self.loader, self._clock = loader, clock
        self.obstacle = _obstacle(loader)
        self.feed: Optional[_Feed] = None
        self.anchor = 0  # the clock when this pass began
        self.share = 0.0  # for a stream, how much of it had been consumed by then
        self._carried: Optional[_Order] = None
        self._cut: Optional[tuple[int, bool]] = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.feed, self.anchor = None, self._clock()
        attributes = vars(self.loader)
        real = attributes["batch_sampler"]
        attributes["batch_sampler"] = stand_in = _Reopen(lambda: self._open_feed(real), real)
        # an iterator with persistent workers keeps its own reference
        self._point_at(attributes.get("_iterator"), real, stand_in)
        try:
            iterator = iter(self.loader)
            self._point_at(iterator, stand_in, real)
            return iterator
        finally:
            attributes["batch_sampler"] = real
            self._point_at(attributes.get("_iterator"), stand_in, real)
            self._carried = self._cut = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "feed": None, "_carried": None}  # generators cannot be pickled

    @staticmethod
    def _point_at(iterator: Any, old: Any, new: Any) -> None:
        if getattr(iterator, "_index_sampler", None) is old:
            iterator._index_sampler = new

    def _open_feed(self, batch_sampler: Any) -> _Feed:
        feed_type = _Feed if type(batch_sampler) is BatchSampler else _StatefulFeed
        # the Trainer itself is at most two batches ahead: one prefetched, one in `training_step`
        depth = self.loader.num_workers * (self.loader.prefetch_factor or 0) + 2
        self.feed = feed_type(batch_sampler, self._carried, depth)
        if self._cut is not None:
            self.feed.size, self.feed.drop_last = self._cut
        return self.feed

    def _unconsumed(self) -> list[list[Any]]:
        assert self.feed is not None
        ahead = self.feed.count - (self._clock() - self.anchor)
        return list(self.feed.recent)[-ahead:] if ahead > 0 else []

    def hand_over(self, successor: "_Position") -> Optional[str]:
        """Makes the next pass of ``successor`` yield the rest of this one. Returns the reason where it cannot."""
        if obstacle := self.obstacle or successor.obstacle:
            return obstacle
        if self.feed is None:
            return "its iterator was not created by the Trainer"
        order = self.feed.order
        lengths = sized_len(successor.loader.dataset), sized_len(successor.loader.batch_sampler.sampler)
        if lengths != (sized_len(self.loader.dataset), order.length):
            return "its length has changed"
        for batch in reversed(self._unconsumed()):
            order.put_back(batch)
            order.handed -= len(batch)
        successor._carried = order
        return None

    def batches_left(self) -> Union[int, float]:
        """The length of the pass that was handed over."""
        assert self._carried is not None
        samples, sampler = max(self._carried.end - self._carried.handed, 0), self.loader.batch_sampler
        if samples == math.inf:
            return samples
        return samples // sampler.batch_size if sampler.drop_last else math.ceil(samples / sampler.batch_size)

    def describe(self) -> Optional[dict[str, Any]]:
        """Plain data from which `follow` finds the rest of this pass, if there is such."""
        if self.feed is None:
            return None
        order, unconsumed = self.feed.order, list(chain.from_iterable(self._unconsumed()))
        description = {
            "length": order.length,
            "end": order.end,
            "consumed": order.handed - len(unconsumed),
            "size": self.feed.size,
            "drop_last": self.feed.drop_last,
        }
        if order.origin is not None and all(isinstance(index, Integral) for index in order.head):
            return {**description, "origin": order.origin, "head": [int(index) for index in order.head]}
        if order.length is None or order.length - order.handed > _MOST_LISTED_INDICES:
            return None
        order.spare.extend(chain.from_iterable(order.batches))
        rest = [*unconsumed, *order.spare]
        if not all(isinstance(index, Integral) for index in rest):
            return None
        return {**description, "indices": torch.tensor(rest, dtype=torch.int64)}

    def follow(self, description: dict[str, Any], batches_since: int) -> bool:
        """Makes the next pass yield what was left ``batches_since`` batches after `describe`. Returns if it can."""
        if self.obstacle or sized_len(sampler := self.loader.batch_sampler.sampler) != description["length"]:
            return False
        skipped = batches_since * description["size"]
        if "indices" in description:
            rest: Iterator[Any] = iter(description["indices"][skipped:].tolist())
        else:
            indices = _replay(sampler, description["origin"])
            if indices is None or list(islice(indices, len(description["head"]))) != description["head"]:
                return False
            rest = islice(chain(description["head"], indices), description["consumed"] + skipped, None)
        order = _Order(iter(lambda: list(islice(rest, 1024)), []), description["length"])
        order.end, order.handed = description["end"], description["consumed"] + skipped
        order.origin, order.head = description.get("origin"), description.get("head", [])
        self._carried, self._cut = order, (description["size"], description["drop_last"])
        if getattr(self.loader, "_initial_iter_for_state_dict", False):  # torchdata would reuse that iterator
            self.loader.load_state_dict(self.loader.state_dict())
        return True
