# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Warns if a hook around the backward pass uses gradients that differ from those of a plain run."""

from typing import Any, Callable, Optional

from torch import Tensor
from torch.overrides import TorchFunctionMode

_MESSAGE = (
    "`backward` or a hook around it, such as `on_after_backward`, uses the gradients. With `micro_batch_size` it runs"
    " for each part, and before the gradients are weighted and reduced across ranks, so the result can differ from a"
    " plain run's. Move that code to `on_before_optimizer_step`."
)


class _WarnOfGradientUse(TorchFunctionMode):
    """Calls ``warn`` when the ``grad`` of a tensor is read or set.

    The backward pass itself is not watched, since torch suspends a mode inside the functions that it has seen.

    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._warn = warn

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Optional[dict] = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.grad:
            self._warn(_MESSAGE)
        return func(*args, **(kwargs or {}))
