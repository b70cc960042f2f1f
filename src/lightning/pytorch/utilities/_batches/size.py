# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Reads and sets the batch size of a run, in an attribute that its hooks read or in the dataloaders given to it."""

from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, Optional

from torch.utils.data import BatchSampler, DataLoader

from lightning.fabric.utilities.data import _replace_value_in_saved_args, sized_len
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities._compat.loaders import _is_torchdata
from lightning.pytorch.utilities._pytree import _tree_flatten
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.parsing import (
    _lightning_get_all_attr_holders,
    lightning_getattr,
    lightning_hasattr,
    lightning_setattr,
)
from lightning.pytorch.utilities.rebatched_loader import RebatchedLoader

if TYPE_CHECKING:
    import lightning.pytorch as pl


def _declared_size(loader: Any) -> Optional[int]:
    sizes = (getattr(owner, "batch_size", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    return next((size for size in sizes if isinstance(size, int)), None)


def _flatten(loaders: Any) -> list[Any]:
    return loaders.flattened if isinstance(loaders, CombinedLoader) else _tree_flatten(loaders)[0]


def _data_sources(trainer: "pl.Trainer") -> list[Any]:
    """Returns the source of the run's dataloaders, and in ``fit`` then that for validation."""
    if trainer.state.fn == TrainerFn.FITTING:
        return [trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source]
    return [getattr(trainer, f"{TrainerFn(trainer.state.fn).value}_loop")._data_source]


def _given_loaders(trainer: "pl.Trainer", train: bool = True, val: bool = True) -> list[Any]:
    """Returns the loaders that were passed to the Trainer's method.

    In ``fit``, validation loaders count only beside training loaders, and ``train`` and ``val`` choose among them.

    """
    source, *val_sources = _data_sources(trainer)
    if source.is_module():
        return []
    val_loaders = _flatten(val_sources[0].instance) if val and val_sources and not val_sources[0].is_module() else []
    return [*(_flatten(source.instance) if train else []), *filter(_is_resizable, val_loaders)]


def _is_resizable(loader: Any) -> bool:
    return isinstance(loader, (DataLoader, RebatchedLoader)) and _declared_size(loader) is not None


def _resize(loader: Any, size: int) -> None:
    """Gives ``loader`` a new batch sampler.

    All else stays, its class too. An iterator that is running is unaffected.

    """
    if isinstance(loader, RebatchedLoader):
        loader.batch_size = size
        return
    attributes = vars(loader)  # a `DataLoader` refuses to have these set
    old = loader.batch_sampler
    if type(old) is BatchSampler or _is_torchdata(old, "BatchSampler"):
        attributes["batch_sampler"] = type(old)(old.sampler, size, old.drop_last)
    else:
        attributes["batch_sampler"] = copy(old)
        loader.batch_sampler.batch_size = size
        _change_saved_argument(loader.batch_sampler, size)
    if loader.batch_size is not None:
        attributes["batch_size"] = size
        _change_saved_argument(loader, size)


def _change_saved_argument(owner: Any, size: int) -> None:
    """Updates the constructor arguments from which the Trainer rebuilds a loader or sampler for DDP."""
    names = ("args", "kwargs", "default_kwargs", "arg_names")
    saved: list[Any] = [getattr(owner, f"__pl_saved_{name}", None) for name in names]
    if saved[0] is not None:
        _, args, kwargs = _replace_value_in_saved_args("batch_size", size, saved[0], dict(saved[1]), *saved[2:])
        object.__setattr__(owner, "__pl_saved_args", args)
        object.__setattr__(owner, "__pl_saved_kwargs", kwargs)


def _names_a_batch_size(name: str) -> bool:
    return "batch_size" in name.lower() or name.lower() in ("bs", "bsz")


class _SizedHook:
    """Calls dataloader hooks, and resizes their loaders if the hook ignores the attribute.

    That is so for a hook that keeps its loader, or that reads a size which ``setup`` has derived.

    Args:
        source: The hook whose batch size is being set. A validation hook is only resized along with it.
        name: The attribute.
        first_size: Its value before it was changed.

    """

    def __init__(self, source: Any, name: str, first_size: Any) -> None:
        self.key = (type(source.instance), source.name, name)
        self._name = name
        self._first_size = first_size
        self._is_ignored: Optional[bool] = None
        self._stale_sizes: set[int] = set()

    def call(self, source: Any) -> Any:
        loaders = source.dataloader()
        trainer = source.instance.trainer if type(source.instance) is self.key[0] else None
        if trainer is None or not lightning_hasattr(trainer.lightning_module, self._name):
            return loaders
        size: Any = lightning_getattr(trainer.lightning_module, self._name)
        sizes = set(filter(None, map(_declared_size, _flatten(loaders))))
        if source.name == self.key[1] and sizes and size not in sizes:
            if self._is_ignored is None:
                self._is_ignored = self._is_meant_for(sizes) and self._ignores_attribute(source, loaders)
            self._stale_sizes |= sizes if self._is_ignored else set()
        is_split_among_ranks = self._first_size in [stale * trainer.world_size for stale in self._stale_sizes]
        for loader in _flatten(loaders):
            if _declared_size(loader) in self._stale_sizes:
                if not _is_resizable(loader):
                    raise _ignored_size(self._name, f"a `{type(loader).__name__}` cannot be resized")
                _resize(loader, max(size // trainer.world_size, 1) if is_split_among_ranks else size)
        return loaders

    def _is_meant_for(self, sizes: set[int]) -> bool:
        """Returns ``False`` for an attribute that sizes something else, such as images, or the step's own draws."""
        is_for_evaluation = self.key[1] == "train_dataloader" and self._name.startswith(("val", "eval", "test"))
        return not is_for_evaluation and (
            self._first_size in sizes or (_names_a_batch_size(self._name) and sizes != {1})
        )

    def _ignores_attribute(self, source: Any, loaders: Any) -> bool:
        """Calls the hook with other values, and returns whether its loaders stay the same."""

        def shape(loaders: Any) -> list[Any]:
            return [(_declared_size(loader), sized_len(loader)) for loader in _flatten(loaders)]

        model = source.instance.trainer.lightning_module
        size: Any = lightning_getattr(model, self._name)
        expected = shape(loaders)
        rng_state = _RNGState()
        try:
            for other in (1, max(self._first_size or 0, 2 * size)):
                lightning_setattr(model, self._name, other)
                if shape(source.dataloader()) != expected:
                    return False
        except Exception:  # which only that value can have caused
            return False
        finally:
            lightning_setattr(model, self._name, size)
            rng_state.restore()
        return True


def _ignored_size(name: str, reason: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"The dataloader hook ignores `{name}`, and {reason}. Build the loader from that attribute each time that the"
        " hook is called, or name the right one in `batch_arg_name`."
    )


class _BatchSizeSetting:
    """Reads and sets the batch size wherever the run has it."""

    def __init__(self, trainer: "pl.Trainer", name: str, train: bool = True, val: bool = True) -> None:
        self._model = trainer.lightning_module
        self._name = name
        self._sources = _data_sources(trainer)
        self._holders = _lightning_get_all_attr_holders(self._model, name)
        self._loaders = _given_loaders(trainer, train, val)
        for loader in self._loaders:
            if not _is_resizable(loader):
                is_loader = isinstance(loader, DataLoader)
                why = "has no batch size of its own or in its batch sampler" if is_loader else "is not a `DataLoader`"
                raise MisconfigurationException(
                    f"The `{type(loader).__name__}` that was passed to the Trainer cannot be given another batch size,"
                    f" because it {why}. Build it in a dataloader hook of the model or a datamodule, from `{name}`."
                )

    @property
    def exists(self) -> bool:
        return bool(self._holders or self._loaders)

    def values(self) -> list[Any]:
        held = [
            holder[self._name] if isinstance(holder, dict) else getattr(holder, self._name) for holder in self._holders
        ]
        return [*held, *map(_declared_size, self._loaders)]

    def set(self, size: int) -> None:
        first = self._sources[0]
        if first.is_module() and self._holders:
            sized = _SizedHook(first, self._name, lightning_getattr(self._model, self._name))
            if getattr(first._sized_hook, "key", None) != sized.key:
                for source in self._sources:
                    source._sized_hook = sized
        if self._holders or not self._loaders:
            lightning_setattr(self._model, self._name, size)
        for loader in self._loaders:
            _resize(loader, size)

    def snapshot(self) -> _Snapshot:
        if not self.exists:
            lightning_getattr(self._model, self._name)  # raises
        snapshot = _Snapshot()
        for holder, value in zip(self._holders, self.values()):
            assign = holder.__setitem__ if isinstance(holder, dict) else holder.__setattr__
            snapshot.on_restore(partial(assign, self._name, value))
        for loader in self._loaders:
            snapshot.keep_items(vars(loader))
        return snapshot
