# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tells the objects in which users keep training state, such as a meter or a moving average, from all others.

A library's object may keep part of its state where Python cannot put it back: in a thread, in native code, or on a
parameter, as bitsandbytes does. Putting back the rest would break it.

"""

import sys
from functools import lru_cache
from pathlib import PurePath
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# the last two for their namespaces
_STATELESS_BASES = ("builtins", "abc", "collections", "typing", "types", "argparse")
_LIGHTNING = ("lightning", "pytorch_lightning")
_THREADING = ("_thread", "threading", "_queue", "queue", "concurrent", "multiprocessing")


def _is_helper(model: Module, value: Any) -> bool:
    """Returns whether ``value`` is of the user's own class, or says with ``load_state_dict`` that it has a state."""
    kind: type = type(value)
    return _is_helper_class(kind, _package(type(model))) and isinstance(getattr(value, "__dict__", None), dict)


@lru_cache(maxsize=1024)
def _is_helper_class(kind: type, own_package: str) -> bool:
    if kind.__module__ == "builtins" or issubclass(kind, (Module, Optimizer, Dataset, DataLoader)):
        return False
    if any(_package(base) in _LIGHTNING for base in kind.__mro__):
        return False
    # the user's project may be installed too
    others = [base for base in kind.__mro__ if _package(base) not in (*_STATELESS_BASES, own_package)]
    return hasattr(kind, "load_state_dict") or not any(map(_is_installed, others))


def _is_for_threads(value: Any) -> bool:
    """Returns whether ``value`` shows that another thread or process may change the object which holds it."""
    return _package(type(value)) in _THREADING


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_installed(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return _package(kind) in sys.stdlib_module_names or not _INSTALL_FOLDERS.isdisjoint(PurePath(file).parts)
