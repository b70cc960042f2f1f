# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A dataloader wrapper whose batches all have one size."""

from collections import deque
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import Any, Optional

from torch.utils.data import default_collate

from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.utilities._arguments import _flag, _is_int
from lightning.pytorch.utilities._batches.collator import _Collator
from lightning.pytorch.utilities._batches.layout import _Layout
from lightning.pytorch.utilities._rebatch import _HeldBatch, _rebatch
from lightning.pytorch.utilities._state.records import _dump_record, _load_record
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.serialize import _fingerprint

_STATE_KEY = "rebatched_loader"


@dataclass
class _RebatchedRecord:
    """Describes the key ``rebatched_loader`` in a loader's state."""

    skip: int  # samples of the wrapped loader's next batch that were already yielded


@dataclass
class _Held(_HeldBatch):
    state_before: Optional[dict[str, Any]] = None  # of the inner loader


class RebatchedLoader(Iterable):
    """Cuts the batches of ``loader`` anew, so that all but the last have the same size.

    Each worker of a dataloader batches its own share of an iterable dataset, so a worker that runs out early yields a
    short batch in the middle of the epoch. This wrapper fills such batches from the next ones, and loses no sample.

    It is stateful if ``loader`` is, and passes other attributes on to ``loader``. It has no ``len()``.

    Args:
        loader: Yields tensors, arrays or lists of samples, also nested in dicts, tuples, named tuples and dataclasses.
        batch_size: The size to cut to. Defaults to ``loader.batch_size``.
        drop_last: Whether to leave out a last batch that is short.

    Raises:
        ValueError:
            If there is no positive ``batch_size``, or while iterating, if two batches cannot be joined.

    Example::

        def train_dataloader(self):
            return RebatchedLoader(DataLoader(dataset, batch_size=32, num_workers=4), drop_last=True)

    """

    _OWN = ("loader", "batch_size", "drop_last", "_held", "_skip", "_layout")

    def __new__(cls, loader: Any = None, *_: Any, **__: Any) -> "RebatchedLoader":
        # the Trainer takes any loader that has a `state_dict` for a resumable one
        is_stateful = cls is RebatchedLoader and isinstance(loader, _Stateful)
        return super().__new__(_StatefulRebatchedLoader if is_stateful else cls)

    def __init__(self, loader: Iterable, batch_size: Optional[int] = None, drop_last: bool = False) -> None:
        size = getattr(loader, "batch_size", None) if batch_size is None else batch_size
        if size is None:
            raise ValueError(f"The `{type(loader).__name__}` has no `batch_size`. Pass one to `RebatchedLoader`.")
        if not _is_int(size) or size < 1:
            raise ValueError(f"`batch_size` must be a positive int, got {size!r}.")
        self.loader: Any = loader
        self.batch_size = int(size)
        self.drop_last = _flag("drop_last", drop_last)
        self._held: deque[_Held] = deque()
        self._skip = 0  # samples of the next inner batch that were yielded before the state was saved
        self._layout: Optional[_Layout] = None

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN or name.startswith("__") or name in ("state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_inner = name not in self._OWN and "loader" in vars(self) and hasattr(self.loader, name)
        if is_inner:
            setattr(self.loader, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": deque()}

    def __iter__(self) -> Iterator[Any]:
        held: deque[_Held] = deque()
        self._held = held
        batches = self._inner_batches(self._skip)
        self._skip = 0
        first = next(batches)  # which shows the layout
        yield from _rebatch(chain([first], batches), held, self.batch_size, self.drop_last, self._layout)

    def _inner_batches(self, skip: int) -> Iterator[_Held]:
        """Yields the inner loader's batches without their first ``skip`` samples, and then an empty one."""
        collator = None if self._layout else _Collator.install(self.loader, sends_above=0)
        try:
            inner = iter(self.loader)
            while True:
                state = deepcopy(self.loader.state_dict()) if isinstance(self, _Stateful) else None
                if (batch := next(inner, inner)) is inner:
                    break
                if batch is None:
                    continue
                self._layout = self._layout or self._learn_layout(batch, collator)
                if collator is not None:
                    collator.uninstall(self.loader)
                    collator = None
                if (size := self._layout.size(batch)) > skip:
                    yield _Held(batch, size, skip, state)
                skip = max(skip - size, 0)
        finally:
            if collator is not None:
                collator.uninstall(self.loader)
        # a state from after the inner loader's end would begin a new pass, and this one may have a batch left
        yield _Held(None, 0, 0, state)

    def _learn_layout(self, batch: Any, collator: Optional[_Collator]) -> _Layout:
        if getattr(self.loader, "collate_fn", None) is default_collate:
            return _Layout.of_fields(batch)
        origin = None if collator is None else collator.claim(batch)
        if origin is None or (samples := origin.samples()) is None:
            return _Layout.from_shapes(batch, getattr(self.loader, "batch_size", None), is_strict=False)
        before = _RNGState()
        doubled = origin.collate([*samples, *samples])
        before.restore()
        layout = _Layout.from_doubling(batch, doubled)
        size = layout.size(batch)
        has_rows_per_sample = size > len(samples) and size % len(samples) == 0
        if has_rows_per_sample and _fingerprint(layout.take(doubled, range(size))) != _fingerprint(batch):
            raise ValueError(
                f"The `collate_fn` makes {size} rows of {len(samples)} samples, and a sample's rows are not next to"
                " each other, so `RebatchedLoader` cannot cut them. Stack them along a new dimension."
            )
        return layout


class _StatefulRebatchedLoader(RebatchedLoader):
    """Saves the inner loader's state from before the oldest held batch, and how much of that is used."""

    def state_dict(self) -> dict[str, Any]:
        held = self._held
        inner, skip = (held[0].state_before, held[0].start) if held else (self.loader.state_dict(), self._skip)
        # the inner state stays at the top level, so that the loader can also take it without this wrapper
        return {**(inner or {}), _STATE_KEY: _dump_record(_RebatchedRecord(skip))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # the key is absent if the state was saved without this wrapper
        own = (
            _load_record(_RebatchedRecord, state[_STATE_KEY], _STATE_KEY)
            if _STATE_KEY in state
            else _RebatchedRecord(0)
        )
        self.loader.load_state_dict({key: value for key, value in state.items() if key != _STATE_KEY})
        self._held = deque()
        self._skip = own.skip
