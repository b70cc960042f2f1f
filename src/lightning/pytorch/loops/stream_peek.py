"""Looks past the declared end of a stream, where that cannot take a batch from the next epoch."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from numbers import Number
from pathlib import PurePath
from types import CodeType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.utilities.seed import isolate_rng

_SECONDS_TO_WAIT = 2.0
_WRITES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_SUBSCR"}
_CONSUMERS = {"pop", "popitem", "remove", "clear", "append", "extend", "setattr"}


def _has_more(loader: Any, iterator: Any) -> bool:
    """Whether ``iterator``, having yielded ``len(loader)`` batches, is known to have another."""
    if not isinstance(loader, DataLoader) or not has_iterable_dataset(loader) or isinstance(loader, _Stateful):
        return False
    if getattr(iterator, "_num_yielded", -1) != sized_len(loader):
        return False
    if loader.num_workers:
        # the workers have been asked ahead already. With no indices left, they are asked for nothing more
        iterator._sampler_iter = iter(())
    elif not _keeps_no_position(loader.dataset):
        return False
    timeout, iterator._timeout = iterator._timeout, _SECONDS_TO_WAIT
    has_more = False
    # this also takes `StopIteration`. Any other error belongs to a batch that nobody asked for
    with isolate_rng(include_cuda=False), suppress(Exception):
        next(iterator)
        has_more = True
    iterator._timeout = timeout
    return has_more


def _keeps_no_position(dataset: Any) -> bool:
    """Whether the dataset holds plain data only, and its methods change none of it."""
    classes = [cls for cls in type(dataset).__mro__ if cls not in IterableDataset.__mro__]
    members = {name: member for cls in reversed(classes) for name, member in vars(cls).items()}
    values = [*vars(dataset).values(), *(v for k, v in members.items() if not k.startswith("_") and not callable(v))]
    for name, member in members.items():
        if inspect.isfunction(member) and name not in ("__init__", "__post_init__", "set_epoch"):
            for code in _codes(member.__code__):
                if _CONSUMERS & set(code.co_names) or any(op.opname in _WRITES for op in dis.get_instructions(code)):
                    return False
            outer = inspect.getclosurevars(member)
            values += [v for v in (*outer.nonlocals.values(), *outer.globals.values()) if not _is_code(v)]
    return all(map(_is_plain, values))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_code(value: Any) -> bool:
    return inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return not value or _is_plain(next(iter(value.values() if isinstance(value, dict) else value)))
    return value is None or isinstance(value, (Number, str, bytes, range, PurePath)) or hasattr(value, "shape")
