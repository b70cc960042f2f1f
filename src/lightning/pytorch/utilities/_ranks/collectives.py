# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gathers objects from the ranks, notices when a user's code communicates with them, and lets them exit safely."""

import atexit
import pickle
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, Callable

import torch
import torch.distributed as dist

from lightning.fabric.utilities.distributed import _distributed_is_initialized
from lightning.pytorch.utilities._state.snapshot import _swap_attribute

if TYPE_CHECKING:
    import lightning.pytorch as pl

_STAGED_BYTES = 2**22  # of all ranks together, at a time
# the methods of a process group that communicate. Each version of torch has other variants of them
_COLLECTIVE = re.compile(
    r"_?(all_?(gather|reduce|to_?all)|(monitored_)?barrier|broadcast|gather|reduce|scatter|send|recv)"
)


@cache
def _pause_at_exit() -> None:
    """Makes the process wait before it exits, so that gloo's threads can free the tensors of the last collective.

    That takes the GIL, which aborts the process once Python has begun to shut down (pytorch/pytorch#179291).

    """
    atexit.register(time.sleep, 0.1)


def _from_all_ranks(value: Any, group: Any = None) -> list[Any]:
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, value, group)
    return gathered


def _on_first_rank(value: Any) -> list[Any]:
    """Returns each rank's value on rank 0, and nothing on the others.

    NCCL stages pickled objects on the GPU, so a large one goes in chunks. It takes ``all_gather``, since ``gather``
    would open connections of its own between pairs of ranks, with their buffers.

    """
    data = pickle.dumps(value)
    size = max(_STAGED_BYTES // dist.get_world_size(), 1)
    received = [bytearray() for _ in range(dist.get_world_size()) if dist.get_rank() == 0]
    for start in range(0, max(_from_all_ranks(len(data))), size):
        chunks = _from_all_ranks(data[start : start + size])
        for own, chunk in zip(received, chunks):
            own += chunk
    return list(map(pickle.loads, received))


@cache
def _collective_names() -> list[str]:
    return [name for name in vars(dist.ProcessGroup) if _COLLECTIVE.match(name)]


@contextmanager
def _before_each_collective(callback: Callable[[], None]) -> Iterator[None]:
    """Calls ``callback`` before this thread communicates with another rank through ``torch.distributed``."""
    thread = threading.get_ident()

    def watched(method: Callable) -> Callable:
        def call(group: "dist.ProcessGroup", *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and group.size() > 1:
                callback()
            return method(group, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in _collective_names() if _distributed_is_initialized() else ():
            stack.enter_context(_swap_attribute(dist.ProcessGroup, name, watched(vars(dist.ProcessGroup)[name])))
        yield


def _mean_over_ranks(trainer: "pl.Trainer", values: list[float]) -> list[float]:
    if trainer.world_size == 1:
        return values
    total = torch.tensor(values, dtype=torch.float64, device=trainer.strategy.root_device)
    dist.all_reduce(total)  # `Strategy.reduce` would add a barrier
    return [value / trainer.world_size for value in total.tolist()]
