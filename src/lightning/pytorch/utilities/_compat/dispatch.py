# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Intercepts torch's operators, to measure memory and to check a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lightning.pytorch.utilities._compat.torch import _run_eagerly
from lightning.pytorch.utilities._state.snapshot import _swap_attribute

# what each of these yields in place of its random numbers
_FIXED_VALUES = {
    **dict.fromkeys(("bernoulli", "bernoulli_", "exponential_"), 1.0),
    **dict.fromkeys(("randn", "randn_like"), 0.5),
}


class _AfterEachOperation(TorchDispatchMode):
    """Calls ``callback`` after each operator."""

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Optional[dict] = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._callback()
        return result


def _as_subclass(tensor: Tensor, cls: type) -> Tensor:
    """Stands in for ``Tensor.as_subclass``, which refuses the view that it gets through a dispatch mode."""
    with _disable_current_modes():
        return super(Tensor, tensor).as_subclass(cls)


class _Observer(TorchDispatchMode):
    """Reports writes to tensors before they happen, and notes the precision and the randomness of what runs.

    Once ``noise`` is set, dropout drops nothing, uniform random numbers are that value, and other noise is one value
    for all elements. A sample then gets the same result wherever it stands in a batch.

    Args:
        before_write: Is called with the tensor and the operator's name.

    """

    supports_higher_order_operators = True  # such as FlexAttention

    def __init__(self, before_write: Callable[[Tensor, str], None]) -> None:
        super().__init__()
        self.noise: Optional[float] = None
        self._before_write = before_write
        self.is_random = False
        self.dtypes: set[torch.dtype] = set()

    @contextmanager
    def observing(self) -> Iterator[None]:
        with _swap_attribute(Tensor, "as_subclass", _as_subclass), _run_eagerly(), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Optional[dict] = None) -> Any:
        if not hasattr(func, "_schema"):
            return func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        names = [argument.name for argument in func._schema.arguments]
        given = {**dict(zip(names, args)), **(kwargs or {})}
        for argument in func._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                written = given.get(argument.name)
                for tensor in written if isinstance(written, (list, tuple)) else (written,):
                    if isinstance(tensor, Tensor):
                        self._before_write(tensor, name)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        probability = "p" if "dropout" in name and "p" in names else "dropout_p"
        if self.noise and probability in given:  # also in the backward pass of attention, which is not random
            given[probability] = 0.0
        if probability in names or "dropout" in names:  # the second is cuDNN's RNN
            is_random &= bool(given.get(probability) or given.get("dropout")) and given.get("train") is not False
        result = func(*(given[key] for key in names[: len(args)]), **{key: given[key] for key in kwargs or ()})
        if is_random and self.noise and (value := _fixed_value(name, given, self.noise)) is not None:
            result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)
        else:
            self.is_random |= is_random
        if isinstance(result, Tensor) and result.is_floating_point():
            self.dtypes.add(result.dtype)
        return result


def _fixed_value(name: str, given: dict[str, Any], uniform: float) -> Any:
    if name in ("normal", "normal_"):
        return given.get("mean", 0.0) + given.get("std", 1.0) / 2
    if (
        name == "randperm"
    ):  # a rotation gives each sample another partner in a micro-batch than in the whole, as in mixup
        return torch.arange(given["n"]).roll(1)
    if name in ("rand", "rand_like", "uniform_"):
        return (1 - uniform) * given.get("from", 0.0) + uniform * given.get("to", 1.0)
    if name in ("randint", "randint_like"):
        return (given.get("low", 0) + given["high"]) // 2
    return _FIXED_VALUES.get(name)
