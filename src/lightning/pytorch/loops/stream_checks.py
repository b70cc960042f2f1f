"""Tells the user when a training stream has uneven batches, or another length than it declares."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Optional

from torch.utils.data import DataLoader, default_collate

from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from lightning.pytorch.loops.epoch_length import _end_early, _ran_dry
from lightning.pytorch.loops.stream_peek import _has_more
from lightning.pytorch.utilities._pytree import tree_unflatten
from lightning.pytorch.utilities.batch_layout import _fields, _leading_size, _possible_sizes
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop


@dataclass
class _Watch:
    """One stream among the training loaders."""

    index: int
    keys: tuple[Any, ...]  # lead from the combined batch to this loader's
    size: int
    is_trusted: bool  # that the first field's length is the batch size. A `collate_fn` has to show it once
    short: Optional[tuple[int, int]] = None  # the index and size of the previous batch, if it was short


def _keys_by_part(node: Any, keys: tuple[Any, ...] = ()) -> dict[int, tuple[Any, ...]]:
    if isinstance(node, int):
        return {node: keys}
    return {
        i: path
        for key, child in (_fields(node) or {}).items()
        for i, path in _keys_by_part(child, (*keys, key)).items()
    }


def _watches(loader: CombinedLoader) -> list[_Watch]:
    keys = _keys_by_part(tree_unflatten(list(range(len(loader.flattened))), loader._spec))
    return [
        _Watch(index, keys[index], part.batch_size, part.collate_fn is default_collate)
        for index, part in enumerate(loader.flattened)
        if isinstance(part, DataLoader) and has_iterable_dataset(part) and part.batch_size and index in keys
    ]


class _StreamChecks:
    """Gives each warning once for a Trainer."""

    def __init__(self) -> None:
        self._watches: Optional[list[_Watch]] = None
        self._loader_id = 0
        self._warned: set[str] = set()

    def on_batch(self, loader: CombinedLoader, batch: Any, batch_idx: int) -> None:
        if self._watches is None or id(loader) != self._loader_id:
            self._watches, self._loader_id = [] if "uneven" in self._warned else _watches(loader), id(loader)
        for watch in self._watches:
            part = batch
            for key in watch.keys:
                part = getattr(part, key) if isinstance(part, tuple) and isinstance(key, str) else part[key]
            size = _leading_size(part)
            if size == watch.size and watch.short is None:
                watch.is_trusted = True
            elif part is not None:
                self._look_closer(loader, watch, part, size, batch_idx)

    def _look_closer(
        self, loader: CombinedLoader, watch: _Watch, batch: Any, size: Optional[int], batch_idx: int
    ) -> None:
        short, watch.short = watch.short, None
        if size is None or size not in (_possible_sizes(batch) or ()):
            return
        if size < watch.size:
            watch.short = (batch_idx, size)
        watch.is_trusted |= size == watch.size
        cycled = getattr(loader._iterator, "_consumed", None)  # in `max_size_cycle`, a new pass follows the last batch
        if short is not None and watch.is_trusted and not (cycled and cycled[watch.index]):
            self._watches = []
            self._warn(
                "uneven",
                f"Training batch {short[0]} has {short[1]} samples instead of {watch.size}, and is not the last. Each"
                " dataloader worker batches its own share of an iterable dataset, so a worker that runs out early"
                " yields a short batch in mid-epoch. That also makes `torch.compile` recompile. For batches of one"
                " size, wrap the dataloader in `lightning.pytorch.utilities.RebatchedLoader`.",
            )

    def on_epoch_end(self, loop: "_TrainingEpochLoop", fetcher: "_DataFetcher") -> None:
        self._watches = None
        batches, declared = loop.batch_progress.current.ready, loop.trainer.num_training_batches
        if _ran_dry(loop, fetcher):
            if all(sized_len(part) is not None for part in fetcher.combined_loader.flattened):
                self._warn(
                    "short",
                    f"The training dataloader ended after {batches} batches, but its `len()` promised {declared}. The"
                    " epoch ends here, with its optimizer step and validation. Correct `__len__`, or remove it.",
                )
            _end_early(loop, fetcher, declared)
        elif fetcher.done and "long" not in self._warned:
            loader = fetcher.combined_loader
            for part, iterator in zip(loader.flattened, getattr(loader._iterator, "iterators", [])):
                if _has_more(part, iterator):
                    self._warn(
                        "long",
                        f"The training dataloader has more batches than the {len(part)} that its `len()` promised, and"
                        " they are not trained on. With several workers, each one's short last batch adds to the count."
                        " Correct `__len__`, remove it, or wrap the dataloader in `RebatchedLoader`.",
                    )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            rank_zero_warn(message)
