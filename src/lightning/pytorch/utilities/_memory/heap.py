# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Stops glibc's heap from keeping the memory of trials, where an rlimit is what a CPU search runs into.

glibc comes to serve blocks of up to 32 MiB from its heap, which cannot shrink below its last live block. The holes that
a large trial leaves there count against an rlimit and are too small for large tensors, so a size that passed before
that trial fails after it.

"""

import os
import platform
from ctypes import CDLL
from functools import cache
from typing import Optional

import torch

from lightning.pytorch.utilities._memory import host
from lightning.pytorch.utilities.rank_zero import rank_zero_info

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_INITIAL_THRESHOLD = 2**17  # bytes: glibc's own, for both. Setting them stops them from rising


@cache
def _glibc() -> Optional[CDLL]:
    return CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _trim() -> None:
    if (libc := _glibc()) is not None:
        libc.malloc_trim(0)


def _limit_heap_growth(device: torch.device) -> None:
    """Makes glibc map large blocks, so that freeing a tensor returns its memory.

    It lasts for the process, because training has to allocate as the trials did.

    """
    is_chosen = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    if device.type != "cpu" or is_chosen or host._nearest_rlimit() is None or (libc := _glibc()) is None:
        return
    libc.mallopt(_M_MMAP_THRESHOLD, _INITIAL_THRESHOLD)
    # spare room at the heap's top would let in a tensor that is just too large to be mapped
    libc.mallopt(_M_TRIM_THRESHOLD, _INITIAL_THRESHOLD)
    libc.malloc_trim(0)
    _log_once()


@cache
def _log_once() -> None:
    rank_zero_info(
        "This process has a memory rlimit, so freed tensors now go back to the system, which can slow training."
        " Set `MALLOC_MMAP_THRESHOLD_` in the environment to choose otherwise."
    )
