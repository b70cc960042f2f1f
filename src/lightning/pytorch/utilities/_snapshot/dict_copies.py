# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Copies the attributes, buffers and children of many modules into flat lists.

A new dict for each module in each step would keep the garbage collector busy.

"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import getitem, methodcaller
from typing import Any, NamedTuple

from torch.nn import Module

_TORCH_BOOKKEEPING = frozenset(vars(Module())) - {"training"}  # where a module keeps its hooks, tensors and children


class _DictCopies(NamedTuple):
    """Holds the entries of many dicts, one dict after the other."""

    dicts: list[dict[str, Any]]
    sizes: list[int]
    keys: list[str]
    values: list[Any]

    def pairs(self) -> Iterator[tuple[dict, dict]]:
        """Yields each live dict, with a new dict of what it held."""
        items = zip(self.keys, self.values)
        for live, size in zip(self.dicts, self.sizes):
            saved = {key: value for key, value in live.items() if key in _TORCH_BOOKKEEPING}
            saved.update(islice(items, size))
            yield live, saved


def _copy_dicts(dicts: list[dict[str, Any]]) -> _DictCopies:
    keys = list(chain.from_iterable(map(methodcaller("keys"), dicts)))
    values = list(chain.from_iterable(map(methodcaller("values"), dicts)))
    return _DictCopies(list(dicts), list(map(len, dicts)), keys, values)


class _DictCopier:
    """Copies dicts whose order does not matter, without torch's bookkeeping, which is most of a module's attributes.

    It remembers their keys for as long as none is added or deleted.

    """

    def __init__(self) -> None:
        self._dicts: list[dict[str, Any]] = []
        self._find_names()

    def add(self, entries: dict[str, Any]) -> None:
        self._dicts.append(entries)

    def copy(self) -> _DictCopies:
        if list(map(len, self._dicts)) == self._lengths:
            with suppress(KeyError):  # one key was deleted, and another was added
                return self._read()
        self._find_names()
        return self._read()

    def _find_names(self) -> None:
        names = [[name for name, _ in entries.items() if name not in _TORCH_BOOKKEEPING] for entries in self._dicts]
        self._lengths = list(map(len, self._dicts))
        self._sizes = list(map(len, names))
        self._names = list(chain.from_iterable(names))
        self._owners = [entries for entries, own in zip(self._dicts, names) for _ in own]

    def _read(self) -> _DictCopies:
        return _DictCopies(self._dicts, self._sizes, self._names, list(map(getitem, self._owners, self._names)))
