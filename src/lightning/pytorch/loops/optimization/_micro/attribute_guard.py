# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Notices what a step changes in plain attributes, as it does with a counter, a schedule or an iterator."""

import io
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from lightning.pytorch.loops.optimization._micro.joining import _Evidence
from lightning.pytorch.loops.optimization._micro.options import _is_sharded
from lightning.pytorch.utilities._batch import _MAX_VISITED
from lightning.pytorch.utilities._plain_data import _is_numpy
from lightning.pytorch.utilities._snapshot.helpers import _is_helper
from lightning.pytorch.utilities._snapshot.tensor_store import _is_plain
from lightning.pytorch.utilities._snapshot.undo import _ROOT_ATTRIBUTES

if TYPE_CHECKING:
    import lightning.pytorch as pl

_SAMPLED_ITEMS = 1024  # of an array
_DTYPES = (torch.bfloat16, torch.half, torch.float, torch.double, torch.uint8, torch.int, torch.long, torch.bool)
_NEGLIGIBLE = 1e-2  # of what one call of the step changes

_Values = dict[str, Tensor]  # some numbers of each attribute, by its path


class _Entry(NamedTuple):
    """Holds a value, and where it was found."""

    path: str
    container: Any
    key: Any
    value: Any


def _children(model: Module, entry: _Entry) -> Iterator[_Entry]:
    value = entry.value
    if isinstance(value, (dict, list, tuple)):
        items = dict.items(value) if isinstance(value, dict) else enumerate(value)
        for index, (key, item) in enumerate(list(items) if len(value) <= _MAX_VISITED else ()):
            yield _Entry(f"{entry.path}[{key if isinstance(key, (str, int)) else index!r}]", value, key, item)
    elif _is_helper(model, value):
        for name, item in list(vars(value).items()):
            yield _Entry(f"{entry.path}.{name}", vars(value), name, item)


def _walk(model: Module, root: _Entry, seen: set[int]) -> Iterator[_Entry]:
    """Yields ``root`` and all that it holds, breadth first."""
    waiting = deque([root])
    while waiting:
        entry = waiting.popleft()
        yield entry
        if id(entry.value) not in seen:
            seen.add(id(entry.value))
            waiting += _children(model, entry)


def _roots(trainer: "pl.Trainer") -> list[_Entry]:
    model = trainer.lightning_module
    is_sharded = _is_sharded(trainer)  # its attributes hold its bookkeeping, and views of weights that were freed
    modules = [("", model)] if is_sharded else model.named_modules()
    roots = [
        _Entry(f"{prefix}.{name}".lstrip("."), vars(module), name, value)
        for prefix, module in modules
        for name, value in vars(module).items()
        if name not in _ROOT_ATTRIBUTES
        and not isinstance(module, Metric)
        and not (is_sharded and isinstance(value, Tensor))
    ]
    roots.append(_Entry("hparams", None, None, model.hparams))
    roots.append(_Entry("lr_schedulers()", None, None, [config.scheduler for config in trainer.lr_scheduler_configs]))
    return roots


def _entries(trainer: "pl.Trainer") -> Iterator[_Entry]:
    seen: set[int] = set()
    for root in _roots(trainer):
        yield from islice(_walk(trainer.lightning_module, root, seen), _MAX_VISITED)


def _is_dense_tensor(value: Any) -> bool:
    is_plain = type(value) is Tensor and _is_plain(value) and not value.is_meta
    return is_plain and value.dtype in _DTYPES and value.is_contiguous() and value.numel() > 0


def _attribute_tensors(trainer: "pl.Trainer") -> dict[str, Tensor]:
    return {path: value for path, _, _, value in _entries(trainer) if _is_dense_tensor(value)}


def _sample(array: Any) -> Tensor:
    """Returns evenly spread items of a tensor or a NumPy array."""
    if isinstance(array, Tensor):
        return array.detach().flatten()[:: array.numel() // _SAMPLED_ITEMS + 1].to("cpu", copy=True)
    items = array.flat[:: array.size // _SAMPLED_ITEMS + 1]
    return torch.tensor(items.astype("float32" if array.dtype == "float32" else "float64")).flatten()


def _read_attributes(trainer: "pl.Trainer", with_lengths: bool = False) -> _Values:
    values = {}
    for path, _, _, value in _entries(trainer):
        if isinstance(value, (int, float)) and abs(value) < 2**63:
            values[path] = torch.tensor([value], dtype=torch.float64)
        elif _is_dense_tensor(value) or (_is_numpy(value) and value.dtype.kind in "biuf"):
            values[path] = _sample(value)
        elif with_lengths and isinstance(value, (list, dict, set, deque)):
            values[f"len({path})"] = torch.tensor([len(value)])
    return values


def _difference(found: Tensor, expected: Tensor) -> float:
    """Returns the largest difference, with its sign.

    Rounding errors and values of another form count as none.

    """
    if (found.shape, found.dtype) != (expected.shape, expected.dtype) or torch.equal(found, expected):
        return 0.0
    gaps = (found.double() - expected.double()).nan_to_num(0, 0, 0)
    if found.is_floating_point():
        gaps *= gaps.abs() > 4 * torch.finfo(found.dtype).eps * expected.double().abs()
    return float(gaps[gaps.abs().argmax()])


def _changed_paths(before: _Values, after: _Values) -> set[str]:
    return {path for path in before.keys() & after.keys() if _difference(after[path], before[path])}


def _increments(start: _Values, once: _Values, again: _Values, twice: _Values) -> dict[str, float]:
    """Returns how much a call of the step adds to each attribute that builds on its earlier value.

    An attribute that the step only overwrites, with its latest loss or with the time, is left out.

    Args:
        start: The values before the step.
        once: Those after one call.
        again: Those after the same call, made again from the start.
        twice: Those after two such calls in a row.

    """
    increments = {}
    for path in _changed_paths(once, twice) & again.keys():
        first = abs(_difference(once[path], start.get(path, torch.zeros_like(once[path]))))
        second = abs(_difference(twice[path], once[path]))
        noise = abs(_difference(again[path], once[path]))
        if second > _NEGLIGIBLE * first and noise < _NEGLIGIBLE * second:
            increments[path] = second
    return increments


class _Counters:
    """Finds out whether parts leave the attributes that add up as the whole batch does.

    Args:
        trainer: The running Trainer.
        increments: How much a call of the step adds to each of those attributes.

    """

    def __init__(self, trainer: "pl.Trainer", increments: dict[str, float]) -> None:
        self._trainer = trainer
        self._increments = increments
        self._evidence = _Evidence()

    def read(self) -> _Values:
        return _read_attributes(self._trainer) if self._increments else {}

    def compare(self, whole: _Values, draw: int) -> None:
        """Notes how the present values, which parts have left, differ from those that their ``whole`` left."""
        split = self.read()
        for path in self._increments.keys() & whole.keys() & split.keys():
            self._evidence.note(path, "sum", _difference(split[path], whole[path]) / self._increments[path], draw)

    def differing(self, tolerance: float) -> set[str]:
        rules = self._evidence.conclude(max(tolerance, _NEGLIGIBLE)).rules
        return {path for path, holding in rules.items() if not holding}


class _WatchedIterator:
    """Stands in for an iterator, and calls ``before_next`` for each item that is asked of it."""

    def __init__(self, iterator: Any, before_next: Callable[[], None]) -> None:
        self._iterator = iterator
        self._before_next = before_next

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __iter__(self) -> "_WatchedIterator":
        return self

    def __next__(self) -> Any:
        self._before_next()
        return next(self._iterator)


@contextmanager
def _watch_iterators(trainer: "pl.Trainer", before_next: Callable[[str], None]) -> Iterator[None]:
    """Calls ``before_next`` with the path of any iterator on the model that is about to be drawn from."""

    def put_back(entry: _Entry, watched: _WatchedIterator) -> None:
        if any(value is watched for value in entry.container.values()):  # the step may have started a new one
            entry.container[entry.key] = entry.value

    with ExitStack() as stack:
        for entry in list(_entries(trainer)):
            is_iterator = hasattr(type(entry.value), "__next__") and not isinstance(entry.value, io.IOBase)
            if is_iterator and type(entry.container) is dict and not _is_helper(trainer.lightning_module, entry.value):
                watched = _WatchedIterator(entry.value, partial(before_next, entry.path))
                entry.container[entry.key] = watched
                stack.callback(put_back, entry, watched)
        yield
