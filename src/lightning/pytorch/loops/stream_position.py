"""Carries the position of a stateful stream over to the dataloader that replaces it."""

import math
from typing import Any, Optional, Union

from torch.utils.data import DataLoader

from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from lightning.fabric.utilities.types import _Stateful


def _is_stateful_stream(loader: Any) -> bool:
    return isinstance(loader, _Stateful) and (not isinstance(loader, DataLoader) or has_iterable_dataset(loader))


def _counts_batches_only(state: Any) -> bool:
    """Whether this is torchdata's state of a dataset that has none, which it restores by skipping batches."""
    if not isinstance(state, dict):
        return False
    if "fetcher_state" in state:
        return state.get("dataset_state") is None and (state["fetcher_state"] or {}).get("dataset_iter_state") is None
    return any(_counts_batches_only(value) for value in state.values())


def _carry_state(old: Any, state: dict[str, Any], new: Any) -> Optional[str]:
    """Loads ``old``'s state into ``new``. Returns the reason where it cannot."""
    if getattr(old, "batch_size", None) != getattr(new, "batch_size", None) and _counts_batches_only(state):
        return "its dataset has no `state_dict()`"
    try:
        new.load_state_dict(state)
    except Exception as error:
        return f"it refused the state of the old one with {error!r}"
    return None


def _share_per_batch(loader: Any) -> float:
    """How much of the stream one batch is, or 0 if the stream has no length."""
    batches = sized_len(loader)
    if not batches:
        return 0.0
    size, samples = getattr(loader, "batch_size", None), sized_len(getattr(loader, "dataset", None))
    return size / samples if size and samples and abs(samples / size - batches) < 1 else 1 / batches


def _batches_left(old: Any, new: Any, share: float) -> Union[int, float]:
    """How many batches of ``new`` hold ``share`` of the stream, at most."""
    if not (per_batch := _share_per_batch(new)):
        return math.inf
    workers = getattr(new, "num_workers", 0)
    if workers > 1:  # each worker ends on a short batch, which was or will be counted as a full one
        share += (workers - 1) * (_share_per_batch(old) + per_batch)
    batches = round(max(share, 0) / per_batch, 6)
    return math.floor(batches) if getattr(new, "drop_last", False) else math.ceil(batches)
