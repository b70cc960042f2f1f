# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Real memory caps."""

import ctypes
import gc
import multiprocessing
import sys
import traceback

import pytest
import torch

MIB = 2**20
ARENAS = 16  # more than a test's process has
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs `setrlimit` and /proc")


def cap_memory(headroom):
    """Makes allocations fail beyond ``headroom`` bytes more than the process has now."""
    import resource

    from lightning.pytorch.utilities._memory.host import _process_status  # stock imports these helpers too

    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: freed tensors leave no holes, so the limit is sharp
    # the garbage and the holes that earlier tests left in the heap would be room beyond the cap
    gc.collect()
    used = _process_status()["VmData"]
    libc.malloc.restype = ctypes.c_void_p
    limits = [(used + room, resource.RLIM_INFINITY) for room in (0, headroom)]
    resource.setrlimit(resource.RLIMIT_DATA, limits[0])
    for _ in range(ARENAS):  # each failure has glibc turn to another one
        while libc.malloc(MIB // 2):
            pass
    resource.setrlimit(resource.RLIMIT_DATA, limits[1])


def in_child(function):
    """Returns what ``function`` returns in a forked process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        try:
            sender.send((function(), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    process = context.Process(target=run)
    process.start()
    sender.close()
    value, error = receiver.recv()
    process.join()
    assert error is None, error
    return value


needs_cpu_scaler = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs torch 2.3")
