# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Moves the activations that autograd saves off the device: to pinned host memory, or from a CPU to a file."""

import mmap
import os
import shutil
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import IO, Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn import Parameter

from lightning.pytorch.utilities._compat.torch import (
    _is_used_elsewhere,
    _is_view_of_parameter,
    _tensor_version,
    _version_watcher,
)
from lightning.pytorch.utilities._memory import host
from lightning.pytorch.utilities._state.tensor_store import (
    _as_bytes,
    _bytes_of,
    _has_own_memory,
    _is_plain,
    _nameless_file,
    _share_of,
)

_SMALL_BYTES = 2**14  # not worth the trip
_PINNED_BLOCK_BYTES = 2**22  # larger tensors are cut to this size, so that the same blocks serve any shape


class _ModifiedInPlace(RuntimeError):
    """Stands for autograd's own error, which it does not raise while it has hooks for saved tensors."""


class _SavedStorage:
    """Holds the memory of one or more saved tensors, on the device until it is given a way to ``load`` it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage: Optional[torch.UntypedStorage] = storage
        self.load: Callable[[], Tensor] = partial(_as_bytes, storage)


class _Offload:
    """Offloads the activations, and uses at most half of the host's free memory or disk for that.

    Args:
        device: On which the step runs.
        folder: For a CPU's file.
        processes: How many share this host.

    """

    def __init__(self, device: torch.device, folder: str, processes: int) -> None:
        self._device = device
        self._folder = folder if os.path.isdir(folder) else os.curdir
        self._processes = processes
        self.is_usable = device.type == "cpu" or _has_own_memory(device)
        self._cached_blocks: Counter = Counter()  # how many pinned ones of each size torch holds
        self.moved_bytes = 0  # in the latest step

    @cached_property
    def _budget(self) -> float:
        """Bytes of host memory or disk that offloading may use.

        It is read once, since the pinned memory that torch keeps for the next step would no longer count as free.

        """
        free = shutil.disk_usage(self._folder).free if self._device.type == "cpu" else host._system_headroom()
        return _share_of(free, self._processes)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._waiting: weakref.WeakValueDictionary[int, _SavedStorage] = weakref.WeakValueDictionary()
        self._file: Optional[IO[bytes]] = None
        self._used_blocks: Counter = Counter()
        self.moved_bytes = 0
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()):
                yield
        finally:
            self._file = None  # it is closed once no graph needs it

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        version = _tensor_version(tensor)
        is_weight = isinstance(tensor, Parameter) or _is_view_of_parameter(tensor)
        is_movable = not is_weight and tensor.device == self._device and _is_plain(tensor) and not tensor.is_neg()
        if not is_movable or (storage := tensor.untyped_storage()).nbytes() < _SMALL_BYTES:
            kept = tensor if tensor.grad_fn is None else tensor.detach()  # or it would hold its own graph
            return partial(_unless_modified, kept, version, lambda: kept)
        saved = self._waiting.setdefault(storage.data_ptr(), _SavedStorage(storage))
        layout: Any = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        self._move_unused()
        return partial(_unless_modified, _version_watcher(tensor), version, partial(_view, saved, *layout))

    def _move_unused(self) -> None:
        """Moves the storages that only autograd still needs.

        Moving others would free nothing, and they may change.

        """
        for address, saved in list(self._waiting.items()):
            assert saved.storage is not None
            if _is_used_elsewhere(saved.storage):
                continue
            del self._waiting[address]
            size = saved.storage.nbytes()
            if self._reserve(size):
                saved.load = self._move(saved.load())
                saved.storage = None
                self.moved_bytes += size

    def _reserve(self, size: int) -> bool:
        """Returns whether the budget has room for ``size`` more bytes, and if so takes it.

        torch rounds a pinned block up to a power of two, and keeps it for requests of that size alone. So the most
        blocks that any step has used of each size count.

        """
        if self._device.type == "cpu":
            return self.moved_bytes + size <= self._budget
        whole, rest = divmod(size, _PINNED_BLOCK_BYTES)
        used: Counter = self._used_blocks + Counter({_PINNED_BLOCK_BYTES: whole})
        if rest:
            used[2 ** (rest - 1).bit_length()] += 1
        cached: Counter = self._cached_blocks | used
        if sum(block * count for block, count in cached.items()) > self._budget:
            return False
        self._used_blocks = used
        self._cached_blocks = cached
        return True

    def _move(self, data: Tensor) -> Callable[[], Tensor]:
        """Returns a function that brings ``data`` back."""
        if self._device.type != "cpu":  # both copies are queued on the step's own stream, so nothing has to wait
            blocks = [block.to("cpu", non_blocking=True) for block in data.split(_PINNED_BLOCK_BYTES)]
            return partial(_to_device, blocks, self._device)
        self._file = self._file or _nameless_file(self._folder)
        offset = self._file.seek(-self._file.tell() % mmap.ALLOCATIONGRANULARITY, os.SEEK_CUR)
        self._file.write(_bytes_of(data))
        self._file.flush()
        return partial(_map, self._file, offset, len(data))


def _to_device(blocks: list[Tensor], device: torch.device) -> Tensor:
    data = torch.empty(sum(map(len, blocks)), dtype=torch.uint8, device=device)
    for target, block in zip(data.split(_PINNED_BLOCK_BYTES), blocks):
        target.copy_(block, non_blocking=True)
    return data


def _map(file: IO[bytes], offset: int, size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(file.fileno(), size, offset=offset), dtype=torch.uint8)


def _view(saved: _SavedStorage, dtype: torch.dtype, offset: int, shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
    """Rebuilds a tensor with the very same layout, since another one would pick other kernels."""
    data = saved.load()
    return torch.empty(0, dtype=dtype, device=data.device).set_(data.untyped_storage(), offset, shape, stride)


def _unless_modified(watched: Tensor, version: int, unpack: Callable[[], Tensor]) -> Tensor:
    if _tensor_version(watched) != version:
        raise _ModifiedInPlace(
            "one of the variables needed for gradient computation has been modified by an inplace operation: it is at"
            f" version {_tensor_version(watched)}; expected version {version} instead."
        )
    return unpack()
