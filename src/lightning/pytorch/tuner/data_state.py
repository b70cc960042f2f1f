"""Saves the state of dataloaders that a trial may share with the run: positions, iterators and generators."""

import random
from collections import deque
from copy import copy
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from lightning.fabric.utilities.distributed import _DatasetSamplerWrapper
from lightning.pytorch.utilities.rebatched_loader import RebatchedLoader

_MOVING = (DataLoader, RebatchedLoader, Sampler, IterableDataset, _DatasetSamplerWrapper)
_MOST_COPIED = 1_000_000  # items. A longer list is taken for data, which does not change
_MOST_SEARCHED = 64  # items. A longer list is not searched for more loaders and generators


class _DataState:
    """Reaches from its roots to the loaders, samplers, datasets and random generators that they hold.

    It works on attributes instead of ``state_dict()``, because loading a state ends a loader's running iterator.

    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._steps: list[Callable[[], Any]] = []

    def add_attributes_of(self, owner: Any) -> None:
        """Saves what ``owner`` holds, and leaves its own attributes alone."""
        for value in list(getattr(owner, "__dict__", {}).values()):
            self.add(value)

    def add(self, value: Any, is_iterated: bool = False, is_owned: bool = False) -> None:
        """Saves ``value``. ``is_iterated`` says that it is a loader of any class, ``is_owned`` that a loader has it."""
        if isinstance(value, torch.nn.Module) or self._add_generator(value):
            return
        if isinstance(value, (list, tuple, dict, deque, set)):
            self._add_container(value, is_owned)
            return
        has_state = hasattr(type(value), "load_state_dict") and (
            isinstance(value, Dataset) or hasattr(value, "__iter__")
        )
        is_moving = is_iterated or has_state or isinstance(value, _MOVING)
        if not (is_moving or isinstance(value, Dataset)) or not self._is_new(value) or not hasattr(value, "__dict__"):
            return
        if is_moving:
            self._keep(vars(value))
        for name, item in list(vars(value).items()):
            if name != "_iterator":  # the run's own iterator, which a trial never gets
                self.add(
                    item, is_iterated=is_moving and name in ("sampler", "batch_sampler", "loader"), is_owned=is_moving
                )

    def restore(self) -> None:
        for step in self._steps:
            step()

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _add_container(self, container: Any, is_owned: bool) -> None:
        if not self._is_new(container):
            return
        if is_owned and type(container) in (list, dict, deque, set) and len(container) <= _MOST_COPIED:
            self._keep(container)
        if len(container) <= _MOST_SEARCHED:
            for item in list(container.values() if isinstance(container, dict) else container):
                self.add(item, is_owned=is_owned)

    def _keep(self, container: Any) -> None:
        content = copy(container)

        def restore() -> None:
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(content)

        self._steps.append(restore)

    def _add_generator(self, value: Any) -> bool:
        if isinstance(value, torch.Generator) or _is_numpy(value, "RandomState"):
            get, put = value.get_state, value.set_state
        elif type(value) is random.Random:
            get, put = value.getstate, value.setstate
        elif _is_numpy(value, "Generator"):
            get, put = lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
        else:
            return False
        if self._is_new(value):
            state = get()
            self._steps.append(lambda: put(state))
        return True


def _is_numpy(value: Any, name: str) -> bool:
    return type(value).__name__ == name and type(value).__module__.startswith("numpy.random")
