# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Uses the private names of torch's and torchdata's dataloaders, and of their workers.

Each function does nothing, or returns ``None``, for a loader that lacks them.

"""

import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import chain
from typing import Any, Callable, Optional

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data._utils.pin_memory import pin_memory

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

_SAMPLER_STATES = ("_index_sampler_state", "_sampler_iter_state")


def _is_torchdata(value: Any, name: str) -> bool:
    return type(value).__module__.startswith("torchdata.stateful_dataloader") and type(value).__name__ == name


def _cached_iterator(loader: Any) -> Any:
    """Returns the iterator that a loader with persistent workers, or one of torchdata's, holds on to."""
    return vars(loader).get("_iterator") if isinstance(loader, DataLoader) else None


def _stop_workers(*iterators: Any) -> None:
    """Ends the workers now.

    Left to the garbage collector, they would run beside the next ones.

    """
    for iterator in iterators:
        if hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()


def _reset_loader(loader: Any) -> None:
    """Makes a loader forget its workers and any state that was loaded into it, without ending them."""
    if isinstance(loader, DataLoader):
        fresh = {"_iterator": None, "next_iter_state": None, "_initial_iter_for_state_dict": False, "restore": False}
        vars(loader).update({name: value for name, value in fresh.items() if name in vars(loader)})


def _is_outdated_torchdata(loader: Any) -> bool:
    """Returns whether it is from before torchdata 0.11, whose batch sampler draws an order as it is built."""
    batches = getattr(loader, "batch_sampler", None)
    return _is_torchdata(batches, "BatchSampler") and hasattr(batches, "sampler_iter")


def _draw_worker_seed(generator: Optional[torch.Generator]) -> int:
    """Draws what a new iterator draws, with or without workers."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def _index_source(loader: DataLoader) -> Any:
    """Returns the sampler from which the loader's iterator takes one item for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _inner_sampler(sampler: Any) -> Any:
    """Returns the user's sampler, if the Trainer has wrapped it for several ranks."""
    return sampler.dataset._sampler if type(sampler) is DistributedSamplerWrapper else sampler


def _indices_being_collated() -> Any:
    """Returns the indices of the samples, if a loader's fetcher has called the ``collate_fn`` that asks."""
    callers = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe(2)) if frame.f_code.co_name == "fetch")
    caller = next(callers, {})
    return caller.get("possibly_batched_index") if "Map" in type(caller.get("self")).__name__ else None


def _load_samples(dataset: Any, indices: Any) -> Any:
    return _MapDatasetFetcher(dataset, True, lambda samples: samples, False).fetch(indices)


def _pinned(batch: Any) -> Any:
    """Pins a batch as a loader does.

    Doing so again gives the same tensors.

    """
    return pin_memory(batch)


def _batches_in_flight(iterator: Any) -> int:
    """Returns how many batches workers were asked for that ``iterator`` has not yielded."""
    return getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)


def _undrawn_indices(iterator: Any, is_batched: bool) -> Optional[Iterator[Any]]:
    """Returns the iterator over the indices that a loader's ``iterator`` has not loaded or given to a worker."""
    source = getattr(iterator, "_sampler_iter", None)
    if source is None or not is_batched:
        return source
    # the batch sampler's own iterator also has the indices that `drop_last` would leave out
    held = inspect.getgeneratorlocals(source) if inspect.isgenerator(source) else getattr(source, "__dict__", {})
    return held["sampler_iter"] if "sampler_iter" in held else chain.from_iterable(source)


def _set_undrawn(iterator: Any, source: Iterable[Any]) -> None:
    iterator._sampler_iter = iter(source)


@contextmanager
def _indices_from(loader: DataLoader, source: Any, generator: Optional[torch.Generator]) -> Iterator[None]:
    """Makes an iterator that starts in this context read ``source``, and seed from ``generator``."""
    attributes = vars(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    before = {name: attributes[name], "generator": loader.generator}
    if attributes.get("_initial_iter_for_state_dict"):  # torchdata would hand out one that it has made already
        _stop_workers(_cached_iterator(loader))
        _reset_loader(loader)

    def point_at(attributes_to_set: dict[str, Any]) -> None:
        attributes.update(attributes_to_set)
        if hasattr(kept := _cached_iterator(loader), "_index_sampler") and loader.persistent_workers:
            kept._index_sampler = attributes[name]

    point_at({name: source, "generator": generator})
    try:
        yield
    finally:
        point_at(before)


def _holds_loaded_order(loader: DataLoader) -> bool:
    """Returns whether a torchdata loader is going to continue an order from a state that was loaded into it."""
    return (_main_state(vars(loader).get("next_iter_state")) or {}).get("_sampler_iter_yielded", 0) > 0


def _end_restored_pass(loader: Any) -> None:
    """Makes a loader forget a loaded state that it would otherwise apply to later passes as well."""
    if getattr(loader, "restore", None) is True:  # litdata forgets it only in a pass that runs into `StopIteration`
        loader.restore = False
    dataset: Any = getattr(loader, "__dict__", {}).get("dataset")
    if getattr(dataset, "__dict__", {}).get("_starting_state_dict"):  # Hugging Face's `datasets` never does
        dataset._starting_state_dict = None


def _workers_keep_loaded_state(loader: Any) -> bool:
    """Returns whether `_end_restored_pass` cannot reach the datasets that got the state."""
    dataset = getattr(loader, "__dict__", {}).get("dataset")
    return "_starting_state_dict" in getattr(dataset, "__dict__", {}) and loader.persistent_workers


def _main_state(state: Any) -> Optional[dict[str, Any]]:
    """Returns the part of a torchdata loader's state that describes its sampler."""
    main = state.get("_snapshot", {}).get("_main_snapshot", state) if isinstance(state, dict) else None
    return main if isinstance(main, dict) and "_sampler_iter_yielded" in main else None


def _sampler_progress(state: Any) -> Optional[tuple[int, int, Optional[torch.Tensor]]]:
    """Returns a torchdata state's batches and samples so far, and the RNG state that shuffled them."""
    main = _main_state(state) or {}
    sampler: Any = next((main[key] for key in _SAMPLER_STATES if main.get(key)), {})
    if "samples_yielded" not in sampler or state.get("_steps_since_snapshot"):
        return None
    shuffle = sampler.get("sampler_iter_state")
    generator = shuffle.get("generator") if isinstance(shuffle, dict) else None
    return main["_sampler_iter_yielded"], sampler["samples_yielded"], generator


def _without_order(state: Any) -> Any:
    """Returns a torchdata loader's state without its place in the sampler.

    The states of its dataset and workers remain.

    """
    if _main_state(state) is None:
        return state
    state = copy(state)
    main = state
    if "_snapshot" in state:
        state["_snapshot"] = copy(state["_snapshot"])
        main = copy(state["_snapshot"]["_main_snapshot"])
        state["_snapshot"]["_main_snapshot"] = main
    main.update(dict.fromkeys(_SAMPLER_STATES), _sampler_iter_yielded=0)
    state["_iterator_finished"] = False
    return state


def _pass_has_ended(state: Any) -> Optional[bool]:
    """Returns whether a torchdata loader ran into the end of its data."""
    return state.get("_iterator_finished") if isinstance(state, dict) else None


def _counts_batches_only(state: Any) -> bool:
    """Returns whether torchdata restores this state by skipping batches, since the iterable dataset has none."""
    if not isinstance(state, dict):
        return False
    if "fetcher_state" in state:
        return state.get("dataset_state") is None and (state["fetcher_state"] or {}).get("dataset_iter_state") is None
    return any(_counts_batches_only(value) for value in state.values())


def _after_torchs_signal_handlers(callback: Callable[[], None]) -> None:
    """Calls ``callback`` in this worker once torch has set its handlers, which replace any earlier ones."""
    set_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers_and_call() -> None:
        set_handlers()
        callback()

    signal_handling._set_worker_signal_handlers = set_handlers_and_call


def _terminate_with(process: Any, signum: int) -> None:
    """Makes ``process.terminate()`` send another signal, and so the cleanup of ``multiprocessing`` at exit too."""
    process._popen.terminate = partial(process._popen._send_signal, signum)
