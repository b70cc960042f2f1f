# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Applies activation checkpointing, and leaves weights, buffers and random numbers as a plain call does."""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Callable, Optional

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchmetrics import Metric

import lightning.pytorch as pl
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.utilities._compat.torch import _tensor_version
from lightning.pytorch.utilities._state.copies import _Copies
from lightning.pytorch.utilities._state.snapshot import _override_attributes, _swap_attribute
from lightning.pytorch.utilities._state.tracker import _Tracker
from lightning.pytorch.utilities._state.walk import _is_state, _Node, _roots, _walk

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _call_with_recompute(function: Callable[..., Any], tracker: _Tracker, *args: Any, **kwargs: Any) -> Any:
    """Calls ``function``, keeps none of its activations, and calls it again in the backward pass.

    The second call starts from the state that the first one found, and its effects are taken back. That covers the
    generators, BatchNorm's statistics, and a key-value cache among the arguments.

    """
    before = tracker.capture()
    before.random.restore()  # cuDNN seeds the dropout of RNNs anew whenever the state is set, as it will be again
    arguments_before = _copy_arguments(args, kwargs)
    has_run = False

    def run(*arguments: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return function(*arguments, **kwargs)
        arguments_now = _copy_arguments(arguments, kwargs)
        arguments_before.restore()
        try:
            with before.revisited(), _without_logging(tracker.roots[""].trainer):
                return function(*arguments, **kwargs)
        finally:
            arguments_now.restore()

    # the reentrant form gives no gradients if all inputs are integers
    output = torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
    tracker.learn(before)
    return output


def _without_logging(trainer: "pl.Trainer") -> AbstractContextManager:
    results = trainer._results
    return nullcontext() if results is None else _override_attributes(results, log=lambda *_, **__: None)


def _copy_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Copies:
    """Copies the containers and objects among the arguments.

    Holding the tensors would keep them on the device.

    """

    def includes(node: _Node) -> bool:
        return _is_state(node) and not isinstance(node.value, (Tensor, nn.Module))

    named = {**{str(index): value for index, value in enumerate(args)}, **kwargs}
    return _Copies.of(_walk(_roots(named), includes), lambda _: False)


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


def _block_tracker(block: nn.Module, stage: _Stage) -> _Tracker:
    """Returns a tracker of a block, and of the model's and the callbacks' lists, in which hooks collect features."""
    inside = set(map(id, block.modules()))

    def includes(node: _Node) -> bool:
        is_other = isinstance(node.value, nn.Module) and node.owner is not None and id(node.value) not in inside
        return _is_state(node) and (not is_other or isinstance(node.value, Metric))

    return _Tracker({"block": block, **stage.tracker.roots}, stage.trainer.strategy.root_device, includes)


class _BlockRecompute:
    """Recomputes the repeated blocks of a model, and leaves alone any that fails when it is run again."""

    def __init__(self, stage: _Stage) -> None:
        blocks = dict.fromkeys(_repeated_blocks(stage.trainer.lightning_module))
        self._trackers = {block: _block_tracker(block, stage) for block in blocks}
        self._suspect: Optional[nn.Module] = None
        self.used: set[nn.Module] = set()

    def __bool__(self) -> bool:
        return bool(self._trackers)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._suspect = None
        with ExitStack() as stack:
            for block in self._trackers:
                stack.enter_context(_swap_attribute(block, "forward", partial(self._forward, block, block.forward)))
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

        output = _call_with_recompute(run, self._trackers[block], *args, **kwargs)
        if list(map(_tensor_version, inputs)) != versions:
            self._suspect = block
            raise RuntimeError("The block has changed its input in place, so it cannot be run again.")
        self.used.add(block)
        return output

    @property
    def has_suspect(self) -> bool:
        """Whether an error has come up in a block that was running again, or that cannot be."""
        return self._suspect is not None

    def drop(self) -> None:
        """Stops recomputing the block that has caused an error, or all blocks if it is unknown which."""
        for block in list(self._trackers) if self._suspect is None else [self._suspect]:
            self.used.discard(block)
            del self._trackers[block]
        self._suspect = None
