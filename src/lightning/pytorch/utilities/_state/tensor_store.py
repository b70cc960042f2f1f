# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps one copy of tensors' values where it takes none of the memory that a search is measuring."""

import ctypes
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, Optional

import torch
from torch import Tensor
from typing_extensions import override

from lightning.pytorch.utilities._compat.torch import _dtensor_builder, _local_shard
from lightning.pytorch.utilities._memory import host

if TYPE_CHECKING:
    import lightning.pytorch as pl

_SMALL_BYTES = 4096  # not worth a trip to the file
_CHUNK_BYTES = 2**24  # pass through the host at a time
_SHARE_OF_HOST = 0.5  # of its free memory. The rest is for dataloader workers and pinned batches


def _has_own_memory(device: torch.device) -> bool:
    """Returns whether moving a tensor from the device to the host frees memory.

    MPS shares the host's. Its non-blocking copies are also unsafe, since they do not keep their source alive
    (pytorch/pytorch#139550).

    """
    return device.type not in ("cpu", "mps")


def _share_of(free_bytes: Optional[int], processes: int) -> float:
    """Returns how much of the host's free memory or disk one process may take."""
    return float("inf") if free_bytes is None else _SHARE_OF_HOST * free_bytes / processes


def _is_plain(tensor: Tensor) -> bool:
    special = tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_conj()
    return type(tensor.data) is Tensor and not special


def _distinct(tensor: Tensor) -> Tensor:
    """Returns a tensor's ``data``, without the repeats of an expanded tensor, which cannot be written to."""
    data = tensor.data
    for dim, stride in enumerate(data.stride() if data.layout == torch.strided and not data.is_nested else ()):
        if stride == 0 and data.size(dim) > 1:
            data = data.narrow(dim, 0, 1)
    return data


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])


def _chunks(flat: Tensor) -> Iterator[Tensor]:
    yield from flat.split(_CHUNK_BYTES // flat.element_size())


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _bytes_of(chunk: Tensor) -> Any:
    return (ctypes.c_char * (chunk.numel() * chunk.element_size())).from_address(chunk.data_ptr())


def _nameless_file(folder: str) -> IO[bytes]:
    """Opens a temporary file, which the system removes even if the process is killed."""
    with suppress(OSError):  # the system's folder comes second, because it may itself be held in memory
        return tempfile.TemporaryFile(dir=folder if os.path.isdir(folder) else os.curdir)
    return tempfile.TemporaryFile()


class _TensorStore:
    """Clones each tensor on its own device."""

    def put(self, tensor: Tensor) -> Any:
        """Returns a handle for `get`."""
        return tensor.data.clone()

    def get(self, handle: Any, target: Tensor) -> None:
        target.copy_(handle)


class _OffloadingStore(_TensorStore):
    """Uses host memory for an accelerator's tensors while there is plenty, and a temporary file otherwise."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._folder = trainer.default_root_dir
        self._file: Optional[IO[bytes]] = None
        # on any other device, host memory is what runs short
        has_own_memory = _has_own_memory(trainer.strategy.root_device)
        self._available = _share_of(host._system_headroom(), trainer.num_devices) if has_own_memory else 0

    @override
    def put(self, tensor: Tensor) -> Any:
        size = tensor.numel() * tensor.element_size()
        if size <= max(_SMALL_BYTES, self._available) or not _is_plain(tensor):
            self._available -= size
            return tensor.data.to("cpu", copy=True)
        try:
            file = self._file or _nameless_file(self._folder)
            self._file = file
            offset = file.seek(0, os.SEEK_END)
            for chunk in _chunks(tensor.data.permute(_memory_order(tensor)).contiguous().view(-1)):
                chunk = chunk.cpu()
                file.write(_bytes_of(chunk))
            file.flush()
        except OSError as error:
            raise OSError(
                f"The state of the run could not be set aside for the search ({error}). Nothing was changed. Free some"
                f" disk space, or point `Trainer(default_root_dir={self._folder!r})` at a disk that has some."
            ) from error
        return offset, _memory_order(tensor)

    @override
    def get(self, handle: Any, target: Tensor) -> None:
        if isinstance(handle, Tensor):
            super().get(handle, target)
            return
        assert self._file is not None
        offset, order = handle
        self._file.seek(offset)
        view = target.permute(order)
        dense = view if view.is_contiguous() else torch.empty_like(view, memory_format=torch.contiguous_format)
        for chunk in _chunks(dense.view(-1)):
            landing = chunk if chunk.device.type == "cpu" else torch.empty_like(chunk, device="cpu")
            self._file.readinto(_bytes_of(landing))
            if landing is not chunk:
                chunk.copy_(landing)
        if dense is not view:
            view.copy_(dense)

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()


class _SavedTensor:
    """Saves a tensor's value, or this rank's shard of a DTensor, and does not keep the tensor alive."""

    def __init__(self, tensor: Tensor, store: _TensorStore) -> None:
        shard = _local_shard(tensor)
        self._is_parameter = isinstance(tensor, torch.nn.Parameter)
        # torch cannot move a sharded parameter while it is weakly held
        self.tensor: Any = (lambda: tensor) if self._is_parameter and shard is not None else weakref.ref(tensor)
        self._build = None if shard is None else _dtensor_builder(tensor)
        self._shard = None if shard is None else _SavedTensor(shard, store)
        self._store = store
        self._form = self._form_of(tensor)
        self._is_inference = tensor.is_inference()
        self._requires_grad = tensor.is_leaf and tensor.requires_grad
        self._device = tensor.device
        self._handle = store.put(_distinct(tensor)) if shard is None else None
        self.is_restored = False

    @staticmethod
    def _form_of(tensor: Tensor) -> Optional[tuple[Any, ...]]:
        return (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) if _is_plain(tensor) else None

    def restore(self) -> Tensor:
        tensor = self.tensor()
        if tensor is not None and self.is_restored:
            return tensor
        restored = self._restore_values(tensor)
        if tensor is None:
            self.tensor = weakref.ref(restored)
        self.is_restored = True
        return restored

    def _restore_values(self, tensor: Optional[Tensor]) -> Tensor:
        if self._shard is not None and self._build is not None:
            self._shard.is_restored = False
            shard = self._shard.restore()
            return self._build(shard) if tensor is None else tensor
        with torch.inference_mode(self._is_inference), torch.no_grad():
            if tensor is None:
                tensor = self._allocate()
                tensor = torch.nn.Parameter(tensor, self._requires_grad) if self._is_parameter else tensor
            elif self._form_of(tensor) != self._form:
                tensor.data = self._allocate()
            # a sparse tensor's `data` is no view
            self._store.get(self._handle, tensor if tensor.is_sparse else _distinct(tensor))
            if tensor.is_leaf and tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
        return tensor

    def _allocate(self) -> Tensor:
        if self._form is None:
            return self._handle.to(self._device, copy=True)  # type: ignore[union-attr]
        shape, stride, dtype, device = self._form
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)
