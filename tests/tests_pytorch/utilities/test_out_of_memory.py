# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch.utilities.memory import is_cuda_out_of_memory, is_cudnn_snafu, is_oom_error, is_out_of_cpu_memory


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: out of memory",
        "HIP out of memory. Tried to allocate 2.00 GiB",
        "MPS backend out of memory (MPS allocated: 9.00 GB)",
        "XPU out of memory. Tried to allocate 2.00 GiB",
        "[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::1073741824",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
        "std::bad_alloc",
        "posix_memalign failed:Cannot allocate memory (12)",
    ],
)
def test_messages_of_the_backends(message):
    assert is_oom_error(RuntimeError(message))
    assert is_oom_error(RuntimeError(message, "a second argument"))
    assert not is_oom_error(KeyError(message))


def test_types():
    assert is_oom_error(MemoryError())
    assert is_oom_error(torch.cuda.OutOfMemoryError())


class Unprintable(RuntimeError):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(),
        RuntimeError(3),
        RuntimeError(None),
        RuntimeError(b"CUDA"),
        Unprintable(),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("could not create a primitive"),
    ],
    ids=range(7),
)
def test_other_errors(error):
    assert not any(
        check(error) for check in (is_oom_error, is_cuda_out_of_memory, is_cudnn_snafu, is_out_of_cpu_memory)
    )


def too_much(*_):
    return torch.empty(2**60, dtype=torch.uint8)


def too_much_for_numpy(*_):
    return pytest.importorskip("numpy").empty(2**60, dtype="uint8")


@pytest.mark.parametrize("allocate", [too_much, too_much_for_numpy])
def test_from_a_worker(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        next(iter(DataLoader(range(1), num_workers=1, collate_fn=allocate)))
    assert is_oom_error(caught.value)


def test_from_torch_compile():
    def backend(*_):
        raise MemoryError

    with pytest.raises(RuntimeError, match="backend") as caught:
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert is_oom_error(caught.value)


def test_error_raised_while_handling_one_is_not_one():
    with pytest.raises(RuntimeError) as real:
        too_much()
    error = RuntimeError("a bug in the handler")
    error.__context__ = real.value
    assert not is_oom_error(error)
    error.__cause__ = real.value
    assert is_oom_error(error)
