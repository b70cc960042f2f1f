"""Saves and loads stateful dataloaders at the batch that training has reached, not the one that was fetched."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any, Optional, Union

from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.callbacks.on_exception_checkpoint import OnExceptionCheckpoint
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.utilities.combined_loader import CombinedLoader

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_END = object()


class _LoaderStateLog:
    """The loaders' states from before the latest fetches, by the number of batches that the epoch had then."""

    _DEPTH = 2  # one batch is prefetched, and one is in `training_step`

    def __init__(self, loop: "_FitLoop") -> None:
        self._batches = loop.epoch_loop.batch_progress
        self._saves_on_exception = any(
            isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)
            for callback in loop.trainer.callbacks
        )
        self.states: dict[int, list[dict[str, Any]]] = {}
        self._position = 0

    def restart(self) -> None:
        self.states.clear()
        self._position = self._batches.current.ready

    def record(self, loader: CombinedLoader, is_prefetching: bool) -> None:
        if is_prefetching or self._saves_on_exception:  # a state can be large, so it is copied only where needed
            self.states.pop(self._position - self._DEPTH, None)
            self.states[self._position] = deepcopy(loader._state_dicts())
        self._position += 1


def _attach_state_log(loop: "_FitLoop") -> None:
    fetcher = loop._data_fetcher
    if isinstance(fetcher, _PrefetchDataFetcher) and _stateful_parts(fetcher.combined_loader):
        fetcher._state_log = _LoaderStateLog(loop)


def _stateful_parts(loader: CombinedLoader) -> list[Any]:
    return [part for part in loader.flattened if isinstance(part, _Stateful)]


def _consumed_states(loop: "_FitLoop") -> list[dict[str, Any]]:
    """The states from which the loaders yield the first batch that has not been trained on."""
    assert loop._combined_loader is not None
    if loop._data_fetcher is None and loop._states_at_teardown:
        return loop._states_at_teardown
    log = getattr(loop._data_fetcher, "_state_log", None)
    logged = log.states.get(loop.epoch_loop.batch_progress.current.processed) if log is not None else None
    return logged or loop._combined_loader._state_dicts()


def _keep_states(loop: "_FitLoop") -> None:
    """Keeps the position for a checkpoint saved after ``fit``, since ending the iterators makes loaders forget it."""
    is_running = getattr(loop._data_fetcher, "iterator", None) is not None and loop._combined_loader is not None
    loop._states_at_teardown = _consumed_states(loop) if is_running and not loop.trainer.interrupted else []


def _end_restored_passes(loader: Optional[CombinedLoader]) -> None:
    """litdata replays a loaded state until a pass runs into ``StopIteration``, and an epoch stops short of that."""
    for part in _stateful_parts(loader) if loader is not None else ():
        if getattr(part, "restore", None) is True:
            part.restore = False


def _load_between_passes(
    loader: CombinedLoader, states: list[dict[str, Any]], batches_run: Optional[Union[int, float]]
) -> None:
    """Loads states so that the next ``iter()`` begins the next epoch, and not the empty rest of the last one.

    Args:
        loader: The loaders to restore.
        states: One state for each stateful loader.
        batches_run: The length of the epoch that has ended, or ``None`` if the states were taken as a pass began.

    """
    loader._load_state_dicts(deepcopy(states))
    for part, state in zip(_stateful_parts(loader), states):
        if not hasattr(part, "__iter__") or next(iter(part), _END) is _END:
            continue
        part.load_state_dict(state)  # gives back the batch just taken
        # torchdata says whether its pass has ended. For other loaders the length tells
        ended = state.get("_iterator_finished") if isinstance(state, dict) else None
        if ended is None:
            ended = batches_run == (sized_len(part) or float("inf"))
        if batches_run is not None and not ended:
            iter(part)  # the epoch stopped inside this pass, and the next `iter()` has to find it under way
    if batches_run is not None:
        _end_restored_passes(loader)
