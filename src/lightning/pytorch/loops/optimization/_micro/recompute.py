# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Activation checkpointing that leaves weights, buffers and random numbers as a plain call does."""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Optional

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning.pytorch.utilities._snapshot.undo import _Undo
from lightning.pytorch.utilities._torch_internals import _tensor_version

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _call_with_recompute(function: Callable[..., Any], undo: _Undo, *args: Any, **kwargs: Any) -> Any:
    """Calls ``function``, keeps none of its activations, and calls it again in the backward pass.

    The second call starts from the state that the first one found, and its effects are taken back. That covers the
    generators, BatchNorm's statistics, and a key-value cache among the arguments.

    """
    before = undo.capture((args, kwargs), with_batch_arrays=False)
    has_run = False

    def run(*arguments: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*arguments, **kwargs)
        present = undo.capture((args, kwargs), is_complete=True, with_batch_arrays=False)
        before.restore()
        try:
            return function(*arguments, **kwargs)
        finally:
            present.restore()

    # the reentrant form gives no gradients if all inputs are integers
    output = torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
    undo.learn(before)
    undo.end_first_step()
    return output


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _has_several_layers(module: nn.Module) -> bool:
    """Returns whether a module has several weight matrices.

    A convolution with its norm has one.

    """
    return sum(is_lazy(parameter) or parameter.ndim > 1 for parameter in module.parameters()) > 1


def _repeats_blocks(module: nn.Module) -> bool:
    """Returns whether ``module`` is a stage, which holds a list of blocks and is too large to be recomputed as one."""
    for inner in module.modules():
        kinds = Counter(type(child) for child in inner.children() if _has_several_layers(child))
        most = 1 if isinstance(inner, _CONTAINERS) else 2  # a block may have two attention modules
        if any(count > most and not issubclass(kind, _CONTAINERS) for kind, count in kinds.items()):
            return True
    return False


def _repeated_blocks(module: nn.Module, totals: Optional[Counter] = None) -> Iterator[nn.Module]:
    totals = totals or Counter(map(type, module.modules()))
    siblings = Counter(map(type, module.children()))
    for child in module.children():
        if isinstance(child, torch.jit.ScriptModule):  # its `forward` cannot be replaced
            continue
        is_repeated = (totals if isinstance(module, _CONTAINERS) else siblings)[type(child)] > 1
        is_callable = type(child).forward is not nn.Module.forward and _has_children(child)
        # a list with no siblings but other lists is a whole tower, unless it stands in a list itself
        is_tower = (
            isinstance(child, _CONTAINERS)
            and not isinstance(module, _CONTAINERS)
            and any(map(_has_children, child.children()))
        )
        if is_repeated and is_callable and not is_tower and not _repeats_blocks(child):
            yield child
        else:
            yield from _repeated_blocks(child, totals)


def _is_inside_a_checkpoint() -> bool:
    return any(frame.f_code.co_filename == torch.utils.checkpoint.__file__ for frame, _ in traceback.walk_stack(None))


class _BlockRecompute:
    """Recomputes the repeated blocks of a model, and leaves alone any that fails when it is run again."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        blocks = dict.fromkeys(_repeated_blocks(model))
        # the model comes first, since hooks inside a block may collect features in its lists
        self._undos = {block: _Undo([model, *block.modules()], (), device) for block in blocks}
        self._suspect: Optional[nn.Module] = None
        self.used: set[nn.Module] = set()

    def __bool__(self) -> bool:
        return bool(self._undos)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._suspect = None
        with ExitStack() as stack:
            for block in self._undos:
                if "forward" in vars(block):  # as accelerate's hooks and `torch.compile` leave it
                    stack.callback(setattr, block, "forward", block.forward)
                else:
                    stack.callback(delattr, block, "forward")
                block.forward = partial(self._forward, block, block.forward)
            yield

    def _forward(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _is_inside_a_checkpoint():
            return forward(*args, **kwargs)
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        versions = list(map(_tensor_version, inputs))
        calls = 0

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            self._suspect = block if calls > 1 else None
            return forward(*args, **kwargs)

        output = _call_with_recompute(run, self._undos[block], *args, **kwargs)
        if list(map(_tensor_version, inputs)) != versions:
            self._suspect = block
            raise RuntimeError("The block has changed its input in place, so it cannot be run again.")
        self.used.add(block)
        return output

    def drop_suspect(self) -> bool:
        """Stops recomputing the block that may have caused an error, and returns whether there is one."""
        self.used.discard(self._suspect)
        return self._undos.pop(self._suspect, None) is not None  # type: ignore[arg-type]
