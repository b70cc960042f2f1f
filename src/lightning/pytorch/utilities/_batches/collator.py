# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Wraps a loader's ``collate_fn``, so that the samples of a batch can be collated again in other groups.

The loader yields the same batches as before. What each was made from travels beside it, and is looked up by the objects
that the batch holds.

"""

import io
import itertools
import os
import pickle
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate, get_worker_info

from lightning.pytorch.utilities._batches.layout import _batch_nodes, _Layout
from lightning.pytorch.utilities._compat.loaders import _indices_being_collated, _load_samples, _pinned
from lightning.pytorch.utilities._compat.torch import _tensor_version
from lightning.pytorch.utilities._state.copies import _Copies, _item_count
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.serialize import _bytes_as_tensor, _CalledOnArrival, _fingerprint, _is_numpy
from lightning.pytorch.utilities._state.tensor_store import _bytes_of
from lightning.pytorch.utilities._state.walk import _SCALARS

_NEVER = 2**62
_MAX_MARKED = 512  # objects of a batch
_installed: "weakref.WeakValueDictionary[tuple[int, int], _Collator]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _signature(batch: Any) -> list[Any]:
    """Returns a value that changes when anything in ``batch`` is replaced or written to, but not when it is pinned."""
    marks: list[Any] = []
    for node in itertools.islice(_batch_nodes(batch), _MAX_MARKED):
        value = node.value
        if isinstance(value, (list, tuple, dict)):
            items = itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_MARKED)
            marks.append([item for item in items if type(item) in _SCALARS])
        elif (isinstance(value, Tensor) or _is_numpy(value)) and _item_count(value):  # an empty one is pinned anew
            has_version = isinstance(value, Tensor) and not value.is_inference()
            marks.append((id(value), _tensor_version(value) if has_version else _fingerprint(value, max_items=16)))
    return marks


def _copy_samples(samples: list[Any], with_arrays: bool) -> dict[int, _Copies]:
    return {id(sample): _Copies.of(_batch_nodes(sample), lambda _: with_arrays) for sample in samples}


class _SamplePickler(pickle.Pickler):
    """Pickles only a tensor's own values.

    Torch would pickle the whole dataset for a view of it.

    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return NotImplemented
        with suppress(TypeError, RuntimeError):
            return torch.from_numpy, (value.numpy(),)
        return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _pack(samples: list[Any]) -> Optional[Tensor]:
    """Returns the samples as one pickle, which travels several times faster than many small tensors."""
    file = io.BytesIO()
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        _SamplePickler(file, protocol=4).dump(samples)
        return _bytes_as_tensor(file.getvalue())
    return None


@dataclass
class _BatchOrigin:
    """Holds what one batch was made from: its samples, their pickle, or their indices.

    A ``collate_fn`` may edit its samples, so each call gets them as they were before the first.

    """

    count: int
    kept: Optional[list[Any]] = None
    copies: Optional[dict[int, _Copies]] = None  # of each sample, by its `id`
    packed: Optional[Tensor] = None
    indices: Any = None
    collator: Any = None

    def samples(self) -> Optional[list[Any]]:
        """Returns the samples, or ``None`` if they cannot be had."""
        if self.kept is None and self.packed is not None:
            self.kept = pickle.loads(_bytes_of(self.packed))  # noqa: S301 (from a worker of this run)
        elif self.kept is None and self.indices is not None:
            before = _RNGState()
            with suppress(Exception):  # the dataset may work only in a worker that has been set up
                self.kept = _load_samples(self.collator.dataset, self.indices)
            before.restore()
        if self.kept is not None and self.copies is None:
            self.copies = _copy_samples(self.kept, with_arrays=self.collator.edits_samples is not False)
        return self.kept

    def collate(self, samples: list[Any]) -> Any:
        assert self.copies is not None
        if lost := {path for sample in samples for path in self.copies[id(sample)].restore()}:
            raise ValueError(
                f"The `collate_fn` has written to `{min(lost).replace('batch', 'sample', 1)}`, which it had not done to"
                " earlier samples, and that cannot be undone. Have it change a copy."
            )
        return self.collator.collate(list(samples), self.copies)


@dataclass(eq=False)
class _PendingBatch:
    """A batch that has been collated, and has not reached the loop."""

    batch: Any
    mark: list[Any]
    origin: _BatchOrigin


def _deliver(key: tuple[int, int], batch: Any, origin: _BatchOrigin) -> Any:
    """Returns a worker's bare batch in the main process, and leaves its origin with the collator there."""
    collator = _installed.get(key)
    return batch if collator is None else collator.note(batch, origin)


class _Collator:
    """Takes the place of a loader's ``collate_fn``, and passes other attributes on to it.

    Workers send the samples of a batch that has more than ``sends_above`` of them, and else only their indices.

    """

    _OWN = ("collate_fn", "dataset", "edits_samples", "_key", "_pins", "_sends_above", "_waiting")

    def __init__(self, loader: DataLoader, sends_above: int) -> None:
        self.collate_fn: Callable[[Any], Any] = loader.collate_fn
        self.dataset = loader.dataset
        self.edits_samples: Optional[bool] = None  # as by popping their labels. It is unknown until the first call
        self._key = (os.getpid(), next(_numbers))
        self._pins = loader.pin_memory and torch.cuda.is_available()
        with torch.inference_mode(False):
            self._sends_above = torch.tensor(sends_above).share_memory_()
        self._waiting: deque[_PendingBatch] = deque(maxlen=loader.num_workers * (loader.prefetch_factor or 0) + 3)
        _installed[self._key] = self

    @classmethod
    def install(cls, loader: Any, sends_above: int = _NEVER) -> Optional["_Collator"]:
        """Wraps the loader's ``collate_fn``, or returns ``None`` if it has none of its own."""
        if not isinstance(loader, DataLoader) or vars(loader).get("batch_sampler") is None:
            return None
        if isinstance(loader.collate_fn, cls):
            return loader.collate_fn
        if loader.collate_fn is default_collate:
            return None
        loader.collate_fn = cls(loader, sends_above)
        return loader.collate_fn

    def uninstall(self, loader: DataLoader) -> None:
        """Gives the loader its ``collate_fn`` back.

        Running workers keep calling this one, and send only batches.

        """
        if loader.collate_fn is self:
            loader.collate_fn = self.collate_fn
        self.send_above(-1)
        self._waiting = deque(maxlen=0)

    def send_above(self, count: int) -> None:
        self._sends_above.fill_(count)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in self._OWN:
            raise AttributeError(name)
        return getattr(self.collate_fn, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            super().__setattr__(name, value)
        else:
            setattr(self.collate_fn, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_waiting": deque(maxlen=0)}

    def __call__(self, samples: Any) -> Any:
        indices = _indices_being_collated()
        limit = int(self._sends_above)
        # a dataset's `__getitems__` may have made the batch itself
        if limit < 0 or type(samples) is not list or (isinstance(indices, list) and len(indices) != len(samples)):
            return self.collate_fn(samples)
        count = len(samples)
        if get_worker_info() is None:
            origin = _BatchOrigin(count, list(samples))  # a `collate_fn` may sort them
            if count > limit or self.edits_samples is not False:
                origin.copies = _copy_samples(samples, with_arrays=self.edits_samples is not False)
            return self.note(self.collate(samples, origin.copies or {}), origin)
        if count <= limit and (indices is not None or limit != _NEVER):
            return _CalledOnArrival(_deliver, self._key, self.collate_fn(samples), _BatchOrigin(count, indices=indices))
        packed = _pack(samples)
        batch = self.collate_fn(samples)
        # an iterable dataset's samples cannot be loaded again, so they are sent unless the batch can be sliced
        is_needed = count > limit or not _is_batch_first(batch, count)
        origin = _BatchOrigin(count, packed=packed if is_needed else None, indices=indices)
        return _CalledOnArrival(_deliver, self._key, batch, origin)

    def collate(self, samples: list[Any], copies: dict[int, _Copies]) -> Any:
        """Calls the ``collate_fn``, and notes whether it has edited the samples."""
        watched = [] if self.edits_samples else [copies[id(sample)] for sample in samples if id(sample) in copies]
        batch = self.collate_fn(samples)
        self.edits_samples = self.edits_samples or any(each.changed() for each in watched)
        return batch

    def note(self, batch: Any, origin: _BatchOrigin) -> Any:
        batch = _pinned(batch) if self._pins else batch  # or the loader would replace its tensors with pinned ones
        origin.collator = self
        self._waiting.append(_PendingBatch(batch, _signature(batch), origin))
        return batch

    def claim(self, batch: Any) -> Optional[_BatchOrigin]:
        """Returns the origin of ``batch``, unless a loader's subclass has changed it since it was collated."""
        mark = _signature(batch)
        for entry in self._waiting.copy():  # the thread that pins batches may be adding one
            if entry.mark == mark and (entry.batch is batch or self._pins):
                self._waiting.remove(entry)
                return entry.origin
        return None


def _is_batch_first(batch: Any, count: int) -> bool:
    """Returns whether each field has ``count`` as its first dimension, and as no other."""
    try:
        layout = _Layout.from_shapes(batch, count, is_strict=True)
        is_counted = layout.size(batch, is_strict=True) == count
    except ValueError:
        return False
    return is_counted and not any(count in shape[1:] for shape in layout.shapes(batch).values())
