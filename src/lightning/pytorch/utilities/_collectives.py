# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gathers objects from the ranks, and notices when a user's code communicates with them."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, Callable

import torch.distributed as dist

# the methods of a process group that communicate. Each version of torch has other variants of them
_COLLECTIVE = re.compile(
    r"_?(all_?(gather|reduce|to_?all)|(monitored_)?barrier|broadcast|gather|reduce|scatter|send|recv)"
)


def _from_all_ranks(value: Any, group: Any = None) -> list[Any]:
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, value, group)
    return gathered


@lru_cache(maxsize=1)
def _host_group(world: Any) -> Any:
    """Returns a group of all ranks whose messages stay in host memory.

    NCCL would stage each on the receiver's GPU.

    """
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")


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

    methods = {name: vars(dist.ProcessGroup)[name] for name in _collective_names()}
    try:
        for name, method in methods.items():
            setattr(dist.ProcessGroup, name, watched(method))
        yield
    finally:
        for name, method in methods.items():
            setattr(dist.ProcessGroup, name, method)
