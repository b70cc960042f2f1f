# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Adds members to Lightning's classes under names that a user's subclass may already be using."""

import inspect
from typing import Any, Optional

from torch import Tensor
from torch.nn import Module, Parameter

from lightning.pytorch.utilities._compat.torch import _REGISTRIES


class _FreeName:
    """Wraps a method or a property, and gives way to the user's attribute, mixin, parameter, buffer or submodule."""

    def __init__(self, member: Any) -> None:
        self._member = member
        self.__doc__ = member.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner
        self._name = name

    def __get__(self, instance: Any, kind: type) -> Any:
        for base in kind.__mro__[kind.__mro__.index(self._owner) + 1 :]:
            if hasattr(base, self._name):  # unlike `hasattr` of `super()`, `torch.compile` can trace this
                return getattr(super(self._owner, kind if instance is None else instance), self._name)
        for registry in _REGISTRIES:
            if self._name in getattr(instance, registry, ()):
                return getattr(instance, registry)[self._name]
        return self._member.__get__(instance, kind)


def _release_name(module: Any, name: str, registry: str) -> None:
    """Lets ``Module`` register ``name``, which it refuses to do for a member of the class."""
    if isinstance(name, str) and isinstance(inspect.getattr_static(module, name, None), _FreeName):
        getattr(module, registry).setdefault(name, None)


class _WithFreeNames(Module):
    """Registers parameters, buffers and submodules under free names too.

    ``Module`` refuses any name for which ``hasattr`` holds, so a descriptor alone cannot keep a name free for those.

    """

    def register_parameter(self, name: str, param: Optional[Parameter]) -> None:
        _release_name(self, name, "_parameters")
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Optional[Tensor], persistent: bool = True) -> None:
        _release_name(self, name, "_buffers")
        super().register_buffer(name, tensor, persistent)

    def add_module(self, name: str, module: Optional[Module]) -> None:
        _release_name(self, name, "_modules")
        super().add_module(name, module)


def _overrides(model: Module, name: str) -> bool:
    """Returns whether the model has a method of its own under a free name."""
    member = getattr(model, name)
    return inspect.isroutine(member) and not member.__qualname__.startswith("LightningModule.")
