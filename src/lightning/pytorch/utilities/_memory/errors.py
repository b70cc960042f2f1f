# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Recognises the errors with which the backends report that memory has run out."""

from collections.abc import Iterator
from typing import Optional

import torch

# all parts of an entry have to be in the message
_CERTAIN = (
    ("CUDA", "out of memory"),  # the caching allocator, the runtime and the driver
    ("HIP", "out of memory"),  # the same on ROCm
    ("XPU out of memory",),
    ("UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",),  # the runtime beneath XPU
    ("MPS backend out of memory",),
    ("Invalid buffer size",),  # MPS, for one buffer beyond the device's limit
    ("MODULE:PT_DEVMEM", "Allocation failed"),  # HPU
    ("BLAS_STATUS_ALLOC_FAILED",),  # cuBLAS and hipBLAS
    ("FFT_ALLOC_FAILED",),  # cuFFT and hipFFT
    ("SOLVER_STATUS_ALLOC_FAILED",),  # cuSOLVER and hipSOLVER
    ("SPARSE_STATUS_ALLOC_FAILED",),  # cuSPARSE and hipSPARSE
    ("CUDNN_STATUS", "ALLOC", "_FAILED"),  # cuDNN 9 has a host and a device variant
    ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.",),  # no algorithm has a workspace that fits (pytorch/pytorch#4107)
    ("DefaultCPUAllocator: can't allocate memory",),  # Linux and macOS
    ("DefaultCPUAllocator: not enough memory",),  # Windows
    ("C10 Out of Memory",),  # the CPU allocator's accounting
    ("NCCL", "Cuda failure", "out of memory"),  # it allocates outside torch's cache
    ("NCCL", "Failed to CUDA calloc"),
    ("std::bad_alloc",),
    ("bad allocation",),  # the same from MSVC
    ("Cannot allocate memory",),  # ENOMEM: from `posix_memalign`, a batch in shared memory, or starting a worker
    ("Caught MemoryError in",),  # a worker's error whose type takes other arguments, such as NumPy's
)

# these depend on the size, and also have other causes
_AMBIGUOUS = (
    "could not create a primitive",  # oneDNN
    "could not execute a primitive",
    "BLAS_STATUS_NOT_INITIALIZED",  # cuBLAS, cuDNN and cuSOLVER report so a handle that they could not allocate
    "BLAS_STATUS_INTERNAL_ERROR",
    "CUDNN_STATUS_NOT_INITIALIZED",
    "CUDNN_STATUS_INTERNAL_ERROR",
    "SOLVER_STATUS_NOT_INITIALIZED",
    "SOLVER_STATUS_INTERNAL_ERROR",
    "Unable to find a valid cuDNN algorithm",
    "unable to find an engine to execute this computation",  # cuDNN
    # on a MIG slice or a Jetson, the allocator asserts while it puts its message together (pytorch/pytorch#112377)
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
    "is killed by signal: Killed",  # a worker, by the kernel
    "is killed by signal: Bus error",  # a worker without shared memory
    "exited unexpectedly",  # the same two, when the main process notices first
    "unable to allocate shared memory",
    "unable to write to file </torch_",  # the same in torch 2.1
    "can't start new thread",
    # a tensor beyond what a kernel can index, or a grid beyond what it can launch
    "canUse32BitIndexMath",
    "32-bit index",
    "32 bit index",
    "integer out of range",
    "CUDA error: invalid configuration argument",
)


def _causes(exception: BaseException) -> Iterator[BaseException]:
    """Yields ``exception`` and those that it wraps.

    One that was merely being handled when it was raised does not count.

    """
    seen: set[int] = set()
    current: Optional[BaseException] = exception
    while isinstance(current, BaseException) and id(current) not in seen:
        seen.add(id(current))
        yield current
        current = getattr(current, "inner_exception", None) or current.__cause__  # the first is `torch.compile`'s


def _message(exception: BaseException) -> str:
    if not isinstance(exception, (RuntimeError, OSError)):
        return ""
    try:
        return str(exception)
    except Exception:
        return ""


def _is_out_of_memory(exception: BaseException) -> bool:
    return any(
        isinstance(cause, (MemoryError, torch.cuda.OutOfMemoryError))  # `torch.OutOfMemoryError` is the same class
        or any(all(phrase in _message(cause) for phrase in phrases) for phrases in _CERTAIN)
        for cause in _causes(exception)
    )


def _may_be_out_of_memory(exception: BaseException) -> bool:
    """Returns whether the error means a lack of memory, provided that less data then succeeds."""
    return any(text in _message(cause) for cause in _causes(exception) for text in _AMBIGUOUS)


def _is_memory_error(exception: BaseException) -> bool:
    """Returns whether the error is worth another attempt with less data."""
    return _is_out_of_memory(exception) or _may_be_out_of_memory(exception)
