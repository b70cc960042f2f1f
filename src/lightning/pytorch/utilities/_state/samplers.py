# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves and loads what a dataloader's samplers carry from one epoch to the next."""

import inspect
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Optional

from torch import Tensor
from torch.nn import Module
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.utilities._compat.loaders import _inner_sampler, _is_torchdata
from lightning.pytorch.utilities._ranks.batch_samplers import _ShardedBatchSampler
from lightning.pytorch.utilities._state.copies import _replace_items
from lightning.pytorch.utilities._state.rng import (
    _generator_state,
    _is_generator,
    _plain_state,
    _set_generator_state,
)
from lightning.pytorch.utilities._state.serialize import _decode, _encode, _fingerprint, _is_numpy, _NotPlain
from lightning.pytorch.utilities._state.walk import (
    _ATTRIBUTES,
    _children,
    _container_type,
    _is_state,
    _Node,
    _roots,
    _walk,
)

_STATELESS = (
    BatchSampler,
    SequentialSampler,
    RandomSampler,
    DistributedSampler,
    DistributedSamplerWrapper,
    _ShardedBatchSampler,
)
_MAX_HELPERS = 64  # a longer list is not searched for more objects
_MAX_CONSTANT_ITEMS = 100_000  # a longer attribute that has not changed is compared, and not saved


@dataclass
class _SamplerState:
    """The state of one sampler, or of one helper object that a sampler holds."""

    name: str  # of its class
    changed: dict[str, Any] = field(default_factory=dict)  # attributes that training has changed
    constant: dict[str, Any] = field(default_factory=dict)  # others, which may have been drawn at random
    settings: dict[str, int] = field(default_factory=dict)  # fingerprints of the constructor's arguments
    generators: dict[str, Any] = field(default_factory=dict)
    iterators: list[str] = field(default_factory=list)  # attributes that cannot be saved
    state_dict: Any = None


def _owners(sampler: Any) -> list[Any]:
    """Returns the objects in which a sampler may keep state, in the order of their paths."""

    def includes(node: _Node) -> bool:
        kind = type(node.value)
        is_data = node.owner is not None and hasattr(kind, "__getitem__") and not _container_type(kind)
        is_foreign = issubclass(kind, (Module, pl.LightningDataModule, pl.Callback)) or _is_generator(node.value)
        return not (is_data or is_foreign) and (node.owner is None or _is_state(node))

    nodes = _walk(_roots({"": _unwrapped(sampler)}), includes, max_items=_MAX_HELPERS)
    objects = (node for node in nodes if not _container_type(type(node.value)) and type(node.value) not in _STATELESS)
    return [node.value for node in sorted(objects, key=lambda node: node.path) if _children(node.value)]


def _unwrapped(sampler: Any) -> Any:
    """Returns the user's own sampler inside those of torch and of the Trainer, or ``None``."""
    while (
        type(sampler) in _STATELESS or _is_torchdata(sampler, "BatchSampler") or _is_torchdata(sampler, "RandomSampler")
    ):
        inner = sampler.source if type(sampler) is _ShardedBatchSampler else _inner_sampler(sampler)
        sampler = getattr(sampler, "sampler", None) if inner is sampler else inner
    return sampler


def _attributes(owner: Any) -> dict[str, Any]:
    fields = dict(_children(owner))
    fields.update(fields.pop(_ATTRIBUTES, {}))
    return {name: value for name, value in fields.items() if not name.startswith("__pl_")}


def _is_setting(owner: Any, name: str, value: Any) -> bool:
    """Returns whether an attribute is a setting, which a resumed run takes from its own program.

    A seed is not one, because programs draw it at random.

    """
    constructors = (vars(kind).get("__init__") for kind in type(owner).__mro__)
    arguments = {
        name for init in filter(inspect.isfunction, constructors) for name in inspect.signature(init).parameters
    }
    is_long = (sized_len(value) or 0) > _MAX_CONSTANT_ITEMS if getattr(value, "ndim", 1) else False
    return is_long or (name.lstrip("_") in arguments and "seed" not in name)


class _SamplerStates:
    """Tells a sampler's state from its settings by comparing its attributes with those that it had at first."""

    def __init__(self) -> None:
        self._first: dict[int, tuple[Any, dict[str, int]]] = {}
        self.changed: set[int] = set()  # the ids of the samplers that have other settings than their loaded state

    def track(self, samplers: list[Any]) -> None:
        """Notes the attributes of samplers that are new, and forgets those that are no longer in use."""
        known = self._first
        self._first = {}
        for owner in (owner for sampler in samplers for owner in _owners(sampler)):
            self._first[id(owner)] = known.get(id(owner)) or (owner, _fingerprints(owner))

    def save(self, sampler: Any) -> list[_SamplerState]:
        return [self._save(owner) for owner in _owners(sampler)]

    def _save(self, owner: Any) -> _SamplerState:
        state = _SamplerState(type(owner).__name__)
        _, first = self._first.get(id(owner), (None, {}))
        if isinstance(owner, _Stateful):
            with suppress(_NotPlain):
                state.state_dict = _encode(owner.state_dict())
        for name, value in _attributes(owner).items():
            if _is_generator(value):
                state.generators[name] = _plain_state(_generator_state(value))
            elif inspect.isgenerator(value) or type(value).__name__.endswith(("_iterator", "cycle")):
                state.iterators.append(name)
            elif not _may_be_plain(value):  # such as a dataset or a data frame
                continue
            elif (is_changed := first.get(name) != _fingerprint(value)) or not _is_setting(owner, name, value):
                with suppress(_NotPlain):
                    (state.changed if is_changed else state.constant)[name] = _encode(value)
            else:
                state.settings[name] = first[name]
        return state

    def load(self, sampler: Any, states: list[_SamplerState]) -> Optional[str]:
        """Returns the reason, if later epochs may get other orders than in the run that was saved."""
        owners = _owners(sampler)
        if [type(owner).__name__ for owner in owners[:1]] != [state.name for state in states[:1]]:
            return "the training dataloader has another sampler"
        reason = None
        for state in states:
            owner = next((owner for owner in owners if type(owner).__name__ == state.name), None)
            if owner is None:
                return f"the sampler no longer has a `{state.name}`"
            owners = [other for other in owners if other is not owner]
            present = _fingerprints(owner)
            differing = [name for name, saved in state.settings.items() if present.get(name) != saved]
            _load(owner, state, with_constants=not differing)
            if differing:
                self.changed.add(id(sampler))
                reason = f"`{state.name}.{differing[0]}` is not what it was"
            elif state.iterators and state.state_dict is None:
                reason = (
                    f"`{state.name}.{state.iterators[0]}` is an iterator, which cannot be saved (give the sampler"
                    " `state_dict()` and `load_state_dict()`)"
                )
        return reason


def _may_be_plain(value: Any) -> bool:
    return isinstance(
        value, (type(None), str, int, float, list, tuple, dict, set, frozenset, deque, range, Tensor)
    ) or _is_numpy(value)


def _fingerprints(owner: Any) -> dict[str, int]:
    return {name: _fingerprint(value) for name, value in _attributes(owner).items() if _may_be_plain(value)}


def _load(owner: Any, state: _SamplerState, with_constants: bool) -> None:
    if state.state_dict is not None and with_constants:
        owner.load_state_dict(_decode(state.state_dict))
    # these come second, because `load_state_dict` may prepare a pass to continue, and the loop does that itself
    for name, plain in {**(state.constant if with_constants else {}), **state.changed}.items():
        object.__setattr__(owner, name, _merged(_attributes(owner).get(name), _decode(plain)))
    for name, generator_state in state.generators.items():
        if _is_generator(generator := getattr(owner, name, None)):
            _set_generator_state(generator, generator_state)


def _merged(present: Any, saved: Any) -> Any:
    """Returns the saved value, and writes it into the present object where it can.

    That keeps a container's class, and a model or a dataset may share it with the sampler.

    """
    is_array = isinstance(present, Tensor) or (_is_numpy(present) and present.ndim and present.flags.writeable)
    if is_array and (present.shape, present.dtype) == (getattr(saved, "shape", None), getattr(saved, "dtype", None)):
        (present.data if isinstance(present, Tensor) else present)[...] = saved
        return present
    if isinstance(present, dict) and isinstance(saved, dict):
        get = present.__getitem__ if getattr(present, "default_factory", None) else present.get
        return _replace_items(present, [(key, _merged(get(key), item)) for key, item in saved.items()])
    if isinstance(present, (list, set, deque)) and isinstance(present, type(saved)):
        return _replace_items(present, saved)
    return saved
