# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gets a CPU run going again after oneDNN has run out of memory while compiling a kernel.

Its assembler keeps that error for the thread's lifetime, so every shape that it has not seen fails from then on.

"""

from itertools import count

import torch

from lightning.pytorch.utilities.rank_zero import rank_zero_warn

_new_widths = count(3)


def _onednn_is_stuck() -> bool:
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
