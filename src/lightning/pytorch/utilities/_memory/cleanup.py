# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Clears away what an attempt that has run out of memory leaves behind."""

import os
import platform
import traceback
from ctypes import CDLL
from functools import cache
from itertools import count
from typing import Optional

import torch

from lightning.pytorch.utilities._memory import host
from lightning.pytorch.utilities._memory.errors import _causes
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_INITIAL_THRESHOLD = 2**17  # bytes: glibc's own, for both. Setting them stops them from rising
_new_widths = count(3)


@cache
def _glibc() -> Optional[CDLL]:
    return CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _trim() -> None:
    if (libc := _glibc()) is not None:
        libc.malloc_trim(0)


def _limit_heap_growth(device: torch.device) -> None:
    """Makes glibc map large blocks, so that freeing a tensor returns its memory.

    glibc comes to serve blocks of up to 32 MiB from its heap, which cannot shrink below its last live block. The holes
    that a large attempt leaves there count against an rlimit, so a size that passed before it fails after it. The
    setting lasts for the process, because training has to allocate as the trials did.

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


def _drop_frames(exception: BaseException) -> None:
    """Frees the tensors of the step that failed, and keeps the traceback as text.

    Clearing the frames would not be enough, since their functions hold closures.

    """
    for cause in _causes(exception):
        if cause.__traceback__ is not None:
            where = "".join(["It was raised at:\n", *traceback.format_tb(cause.__traceback__)])
            vars(cause).setdefault("__notes__", []).append(where)
            traceback.clear_frames(cause.__traceback__)
        cause.__traceback__ = None
        cause.__context__ = None
    # what a failed backward pass has queued on the CPU keeps its graph alive, until the next pass clears the queue
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).clone().backward()


def _onednn_is_stuck() -> bool:
    """Returns whether oneDNN has run out of memory while compiling a kernel, after which every new shape fails."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    images, weight = (torch.ones(n, 16, 3, w, dtype=torch.float32) for n, w in ((2, next(_new_widths)), (16, 3)))
    try:
        torch.mkldnn_convolution(images, weight, None, (1, 1), (1, 1), (1, 1), 1)
    except RuntimeError as error:
        return "could not create a primitive" in str(error)
    return False


def _turn_onednn_off(remedy: str) -> None:
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    rank_zero_warn(
        "oneDNN ran out of memory while compiling a kernel, and cannot compile another in this process. It is now"
        f" turned off, which makes convolutions slower. {remedy}"
    )
