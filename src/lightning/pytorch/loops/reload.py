"""Replaces the training dataloaders between two accumulation windows, for ``Trainer.reload_dataloaders``."""

import math
from typing import TYPE_CHECKING, Any, Optional, Union

import torch

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.loops.epoch_length import _end_early, _ran_dry, _set_length
from lightning.pytorch.loops.epoch_position import _Position
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.loops.hand_over import _HandOver, _stop_workers
from lightning.pytorch.loops.reload_record import _check_record, _follow_record, _make_record, _own_share
from lightning.pytorch.loops.step_plan import _StepPlan
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_CLOCKS = ("_train_start_time", "_last_val_time")


class _Reloader:
    """Queues a request, and applies it before an epoch or before a batch that opens an accumulation window."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self.plan = _StepPlan(loop)
        self.is_pending = False
        self.is_building = False  # `setup_data` is running for a reload
        self.size_may_change = False
        self.record: Optional[dict[str, Any]] = None
        self._fetcher: Optional[_DataFetcher] = None  # set while an epoch runs
        self._positions: list[_Position] = []
        self._full_length: Optional[Union[int, float]] = None  # set while this epoch has another
        self._rng_before_setup: dict[str, Any] = {}
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []

    def request(self, train: bool, val: bool) -> None:
        loop, trainer = self._loop, self._loop.trainer
        if trainer.state.fn != TrainerFn.FITTING or trainer.state.status != TrainerStatus.RUNNING:
            raise MisconfigurationException(
                "`trainer.reload_dataloaders()` can only be called from a hook during `trainer.fit()`. Outside it there"
                " is nothing to reload: every run calls the dataloader hooks anew."
            )
        if val:
            loop.epoch_loop.val_loop._reload_requested = True
        if train and not self.is_building:
            if self._fetcher is not None and not self.is_pending:
                self.record = _make_record(trainer, self._positions, self._consumed())
            self.is_pending = self.size_may_change = True

    def state_dict(self) -> dict[str, Any]:
        epoch_is_over = self._fetcher is None and self._loop.epoch_loop.batch_progress.is_last_batch
        if self.record is None or (epoch_is_over and not self._resumes_mid_epoch):
            return {}
        return {"reload": {**self.record, "pending": self.is_pending}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record = state.get("reload")
        if self.record is not None:
            self._loop._combined_loader = None  # one built for `estimated_stepping_batches` lacks the saved length
            self.record = {**self.record, "pending": self.record["pending"] or self.is_pending}
            self.size_may_change = True

    def intercepts_setup(self) -> bool:
        """Turns ``_combined_loader = None`` followed by ``setup_data()`` in mid-epoch into a request."""
        if self.is_building:
            return False
        if self._fetcher is None:
            self._rng_before_setup = _collect_rng_states(include_cuda=False)
            return False
        self._loop._combined_loader = self._fetcher.combined_loader
        self.request(train=True, val=False)
        return True

    def track(self) -> None:
        """Follows the loaders that ``setup_data`` has just built."""
        loader = self._loop._combined_loader
        assert loader is not None
        self._positions = [_Position(part, self._consumed) for part in loader.flattened]
        loader._stand_ins = [position.loader if position.obstacle else position for position in self._positions]
        self._full_length = None
        if not self.is_building:
            self.is_pending = False
            owners = [owner for part in loader.flattened for owner in (part, getattr(part, "sampler", None))]
            generators = [getattr(owner, "generator", None) for owner in owners]
            self._generators = [(g, g.get_state()) for g in generators if isinstance(g, torch.Generator)]

    def clamp_interval(self) -> None:
        """A changed batch size must not end the run for leaving fewer batches than ``val_check_interval``."""
        trainer, batches = self._loop.trainer, self._loop.max_batches
        is_per_epoch = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches > 0
        if self.size_may_change and is_per_epoch and trainer.val_check_interval > batches:
            trainer.val_check_batch = batches
            rank_zero_warn(
                f"An epoch now has {batches} batches, fewer than `val_check_interval={trainer.val_check_interval}`, so"
                " validation runs at its end. To count across epochs, pass `val_check_interval={'steps': N}`."
            )

    def after_setup(self) -> None:
        """Gives a resumed epoch the length that it had."""
        if self.record is None or self.is_building or not self._resumes_mid_epoch:
            return
        trainer = self._loop.trainer
        _check_record(trainer, self.record, batches_remain=not trainer.is_last_batch)
        self.is_pending = self.record["pending"]
        self._set_epoch_length(_own_share(trainer, self.record)["batches"])

    def before_epoch(self) -> None:
        """Goes back to the full length, and replaces loaders from which this epoch has taken no batch yet."""
        loop, trainer = self._loop, self._loop.trainer
        if self._resumes_mid_epoch:
            return
        self.record = None
        for position in self._positions:
            position.share, position.anchor = 0.0, 0
        if self._full_length is not None:
            _set_length(loop, self._full_length)
            self._full_length = None
        if not self.is_pending or loop._combined_loader is None:
            return
        if trainer.current_epoch > 0 or loop._resume is not None:
            self._build(defer_iter=True)
        else:
            # the first epoch's iterator exists already. The new one draws the random numbers that the old one drew
            for generator, state in self._generators:
                generator.set_state(state)
            self._build(defer_iter=False)
        self._announce(consumed=0)

    def before_iter(self) -> None:
        trainer = self._loop.trainer
        if self.record is not None and self._resumes_mid_epoch and not trainer.is_last_batch:
            _follow_record(trainer, self.record, self._positions, self._loop.batch_idx + 1)

    def begin_epoch(self, fetcher: _DataFetcher) -> None:
        self._fetcher, batch = fetcher, self._loop.batch_idx + 1
        for position in self._positions:
            if position.obstacle is None:
                position.anchor = batch
            feed = position.feed
            if batch and feed is not None and not feed.is_carried and not isinstance(position.loader, _Stateful):
                feed.order.end -= batch * feed.size  # a resume restarts a plain loader, and cuts its pass short
        self._limit(fetcher)

    def before_batch(self, fetcher: _DataFetcher) -> _DataFetcher:
        """Returns the fetcher for the next batch."""
        if not self.is_pending or not self._loop.epoch_loop._accumulated_batches_reached():
            return fetcher
        loop, consumed = self._loop, self._consumed()
        expected, interval = loop.max_batches, loop.trainer.val_check_batch
        loop._combined_loader = fetcher.combined_loader
        hand_over = _HandOver(loop, self._positions, consumed)
        self._build(defer_iter=True)
        assert loop._data_fetcher is not None
        self._set_epoch_length(consumed + hand_over.to(self._positions))
        fetcher, profilers = loop._data_fetcher, (fetcher._start_profiler, fetcher._stop_profiler)
        fetcher._start_profiler, fetcher._stop_profiler = profilers
        iter(fetcher)
        fetcher.fetched += consumed
        hand_over.mark_cycled(fetcher.combined_loader)
        self._fetcher = fetcher
        for position in self._positions:
            position.anchor = consumed
        self._limit(fetcher)
        self.record = _make_record(loop.trainer, self._positions, consumed)
        self._announce(consumed)
        if fetcher.done:  # `drop_last` has left no batch. The checks that the epoch owes are those of its old length
            loop.max_batches, loop.trainer.val_check_batch = expected, interval
            _end_early(loop.epoch_loop, fetcher, expected)
            loop.max_batches = consumed
            raise StopIteration
        return fetcher

    def after_last_batch(self, fetcher: _DataFetcher) -> None:
        """Ends an epoch whose length was an upper bound, as that of a stream with several workers is."""
        if self._full_length is not None and _ran_dry(self._loop.epoch_loop, fetcher):
            _end_early(self._loop.epoch_loop, fetcher, self._loop.max_batches)

    def build_idle(self) -> None:
        """Builds the loaders for a run that is about to end, without starting their workers."""
        self._loop._combined_loader, self.is_building, self.size_may_change = None, True, True
        try:
            self._loop.setup_data()
        finally:
            self.is_building = False

    def end_epoch(self) -> None:
        self._fetcher = None

    def teardown(self) -> None:
        self._fetcher, self._positions, self._generators = None, [], []
        self.plan.steps = None

    @property
    def _resumes_mid_epoch(self) -> bool:
        return self._loop._resume is not None and self._loop._resume.mid_epoch

    def _consumed(self) -> int:
        if isinstance(self._fetcher, _DataLoaderIterDataFetcher):  # a step takes any number of batches
            return self._fetcher.fetched
        return self._loop.epoch_loop.batch_progress.current.processed

    def _build(self, defer_iter: bool) -> None:
        """Runs ``setup_data`` anew and ends the old workers. Draws no random numbers, and restarts no clock."""
        loop, trainer = self._loop, self._loop.trainer
        old = loop._combined_loader
        assert old is not None
        iterator, parts = old._iterator, old.flattened
        kept = loop._last_train_dl_reload_epoch
        clocks = {name: value for name, value in vars(trainer).items() if name in _CLOCKS}
        loop._combined_loader, self.is_building = None, True
        with isolate_rng(include_cuda=False):
            if not defer_iter:
                _set_rng_states(self._rng_before_setup)
            try:
                loop.setup_data()
            finally:
                self.is_building = False
                if loop._combined_loader is None:
                    loop._combined_loader = old  # an `on_exception` checkpoint still finds the run as it was
            _stop_workers(iterator, parts)
            for part in loop._combined_loader.flattened:
                _set_sampler_epoch(part, trainer.current_epoch)
            if not defer_iter:
                assert loop._data_fetcher is not None
                iter(loop._data_fetcher)
        self.is_pending = False
        loop._last_train_dl_reload_epoch = kept
        vars(trainer).update(clocks)

    def _set_epoch_length(self, batches: Union[int, float]) -> None:
        self._full_length = self._loop.max_batches
        _set_length(self._loop, batches)

    def _limit(self, fetcher: _DataFetcher) -> None:
        if self._full_length is not None and self._loop.max_batches != math.inf:
            fetcher.length = int(self._loop.max_batches)
            fetcher.done = fetcher.fetched >= fetcher.length

    def _announce(self, consumed: int) -> None:
        loop = self._loop
        self.plan.check(loop.max_batches - consumed, self._full_length or loop.max_batches)
        if (bar := loop.trainer.progress_bar_callback) is not None:
            bar._set_train_total(min(loop.max_batches, consumed + bar.total_train_batches))
