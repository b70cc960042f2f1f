# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gives a trial as many batches as it needs, and leaves the dataloaders of the real run as they were."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import TYPE_CHECKING, Any, Callable, Optional

from torch.utils.data import BatchSampler, DataLoader, default_collate

from lightning.fabric.utilities.data import (
    _set_batch_sampler_epoch,
    _set_sampler_epoch,
    has_iterable_dataset,
    sized_len,
)
from lightning.pytorch.trainer.connectors.data_connector import (
    _check_dataloader_iterable,
    _DataLoaderSource,
    _parse_num_batches,
    _process_dataloader,
    _request_dataloader,
)
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities._batches.layout import _leading_size
from lightning.pytorch.utilities._batches.size import _declared_size
from lightning.pytorch.utilities._compat.loaders import _cached_iterator, _reset_loader, _stop_workers
from lightning.pytorch.utilities._pytree import tree_unflatten
from lightning.pytorch.utilities._state.data import _keep_data
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities.combined_loader import _ITERATOR_RETURN, _SUPPORTED_MODES, CombinedLoader
from lightning.pytorch.utilities.rebatched_loader import RebatchedLoader

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MAX_SHORT_IN_A_ROW = 8  # beyond one for each worker. More come from a `collate_fn` that drops samples


class _TooFewSamples(Exception):
    """The data cannot fill one batch."""

    def __init__(self, available: Optional[int]) -> None:
        self.available = available


@dataclass
class _BatchRequest:
    """Says which batches a trial needs from a loader."""

    batches: int
    full_only: bool = True  # leaves out short batches, which prove nothing about a size
    size: Optional[int] = None  # raises `_TooFewSamples` if a batch of this size cannot be filled
    first_field_has_size: bool = False  # an earlier trial has shown that a batch's first field has the batch size
    make_batch: Optional[Callable[[], Any]] = None  # replaces the loader's batches
    before_fetch: Callable[[], bool] = lambda: True  # returns whether to continue
    should_skip: Optional[Callable[[Any], bool]] = None  # such a batch is fetched, and left out
    after_fetch: Callable[[Any], None] = lambda batch: None


def _samples(loader: Any) -> Optional[int]:
    """Returns how many samples this process gets in an epoch, where that is known."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    if not (size := _declared_size(loader)):
        return None
    if has_iterable_dataset(loader) or batch_sampler is None:
        return sized_len(getattr(loader, "dataset", None))
    batch_sampler = getattr(batch_sampler, "_batch_sampler", batch_sampler)  # prediction wraps it
    if hasattr(batch_sampler, "sampler"):
        return sized_len(batch_sampler.sampler)
    samples = sum(map(len, batch_sampler)) if sized_len(batch_sampler) == 1 else size
    return samples if samples < size else None  # only a short batch shows that there are no more


class _CyclingLoader(Iterable):
    """Iterates over a loader again and again."""

    def __init__(
        self, loader: Any, request: _BatchRequest, epoch: int, per_pass: Optional[int], is_alone: bool
    ) -> None:
        self._loader = loader
        self._request = request
        self._epoch = epoch
        self._per_pass = per_pass
        self._is_alone = is_alone
        self._iterator: Any = None
        self.batches_per_pass: Optional[int] = None

    def __len__(self) -> int:
        return self._request.batches

    def __iter__(self) -> Iterator[Any]:
        for epoch in count(self._epoch):
            _set_sampler_epoch(self._loader, epoch)
            _set_batch_sampler_epoch(self._loader, epoch)
            self._iterator = iter(self._loader)
            batches = 0
            for batch in islice(self._one_pass(), self._per_pass):
                batches += 1
                yield batch
            self.batches_per_pass = batches
            if not batches:
                return

    def close(self) -> None:
        _stop_workers(self._iterator, _cached_iterator(self._loader))
        self._iterator = None

    def _one_pass(self) -> Iterator[Any]:
        loader = self._loader
        size = _declared_size(self._loader)
        if not self._request.full_only or size is None:
            return self._iterator
        if isinstance(loader, DataLoader) and not has_iterable_dataset(loader):
            batch_sampler = getattr(loader.batch_sampler, "_batch_sampler", loader.batch_sampler)  # predict wraps it
            samples = sized_len(batch_sampler.sampler) if isinstance(batch_sampler, BatchSampler) else None
            return islice(self._iterator, max(samples // size, 1) if samples else None)
        return self._full_batches_of_iterable(size)

    def _full_batches_of_iterable(self, size: int) -> Iterator[Any]:
        request = self._request
        loader = self._loader
        has_known_layout = isinstance(loader, RebatchedLoader) or getattr(loader, "collate_fn", None) is default_collate
        longest = None
        longest_size = 0
        shorts = 0
        has_yielded = False
        for batch in self._iterator:
            found = _leading_size(batch)
            request.first_field_has_size |= found == size
            shorts = shorts + 1 if found is not None and found < size else 0
            is_short = 0 < shorts <= getattr(loader, "num_workers", 0) + _MAX_SHORT_IN_A_ROW
            if not (is_short and (has_known_layout or request.first_field_has_size)):
                has_yielded = True
                longest = None
                yield batch
            elif not has_yielded and found is not None and found > longest_size:
                longest = batch
                longest_size = found
        if not has_yielded and request.size == size and self._is_alone:
            raise _TooFewSamples(longest_size or None)
        if longest is not None:
            yield longest


def _restore_attribute(owner: Any, name: str, before: dict[str, Any]) -> None:
    vars(owner).pop(name, None)
    vars(owner).update(before)


class _TrialLoader(CombinedLoader):
    """Calls a dataloader hook once, and serves a `_BatchRequest` from the result.

    `close` undoes what that did to it.

    """

    def __init__(self, trainer: "pl.Trainer", source: _DataLoaderSource, stage: RunningStage) -> None:
        attributes = dict(vars(source.instance)) if source.is_module() else {}
        loaders = _request_dataloader(source)
        if isinstance(loaders, CombinedLoader):
            super().__init__(tree_unflatten(loaders.flattened, loaders._spec), loaders._mode)
        else:
            super().__init__(loaders, "max_size_cycle" if stage == RunningStage.TRAINING else "sequential")
        self._trainer = trainer
        self._source = source
        self._stage = stage
        self._state = _Snapshot()
        self._request = _BatchRequest(0)
        self._cycling_loaders: list[_CyclingLoader] = []
        _keep_data(self._state, *self.flattened, are_iterated=True)
        for name, value in vars(source.instance).items() if attributes else ():
            if any(value is loader for loader in (loaders, *self.flattened)):  # kept by the hook, at the trial's size
                before = {name: attributes[name]} if name in attributes else {}
                self._state.on_restore(partial(_restore_attribute, source.instance, name, before))

    def prepare(self) -> None:
        """Adds the samplers that the run would add."""
        trainer = self._trainer
        prepared = []
        assert trainer.state.fn is not None
        for loader in self.flattened:
            # a cached loader would hand over the run's workers, or its loaded state
            _reset_loader(loader.loader if isinstance(loader, RebatchedLoader) else loader)
            _check_dataloader_iterable(loader, self._source, trainer.state.fn)
            prepared.append(_process_dataloader(trainer, trainer.state.fn, self._stage, loader))
        self.flattened = prepared

    @property
    def samples(self) -> Optional[int]:
        lengths = [length for length in map(_samples, self.flattened) if length is not None]
        is_known = lengths and (self._mode == "min_size" or len(lengths) == len(self.flattened))
        return _SUPPORTED_MODES[self._mode]["fn"](lengths) if is_known else None

    @property
    def has_one_batch(self) -> bool:
        return {cycling.batches_per_pass for cycling in self._cycling_loaders} == {1}

    def serve(self, request: _BatchRequest) -> None:
        trainer = self._trainer
        self._request = request
        self.limits = [request.batches] * len(self.flattened)
        if request.make_batch is not None:
            self._wrap = lambda loaders: [range(request.batches) for _ in loaders]
            return
        for loader in self.flattened:
            per_pass = None
            if not request.full_only:
                limit = _parse_num_batches(self._stage, sized_len(loader) or float("inf"), trainer.limit_train_batches)
                per_pass = None if limit == float("inf") else int(limit) or None
            self._cycling_loaders.append(
                _CyclingLoader(loader, request, trainer.current_epoch, per_pass, len(self.flattened) == 1)
            )
        self._wrap = lambda _: list(self._cycling_loaders)

    def __next__(self) -> _ITERATOR_RETURN:
        request = self._request
        if not request.before_fetch():
            raise StopIteration
        while True:
            batch, batch_idx, dataloader_idx = super().__next__()
            if request.make_batch is not None:
                batch = request.make_batch()
            if request.should_skip is None or not request.should_skip(batch):
                request.after_fetch(batch)
                return batch, batch_idx, dataloader_idx
            if batch_idx + 1 >= request.batches:
                raise StopIteration

    def close(self) -> None:
        try:
            for cycling in self._cycling_loaders:
                cycling.close()
        finally:
            self._iterator = None
            self._wrap = None
            self._cycling_loaders = []
            self._state.restore()
