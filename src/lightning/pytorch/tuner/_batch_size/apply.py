# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Makes the running loop use the batch size that a search has found."""

from typing import TYPE_CHECKING, Any, Optional

from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng

if TYPE_CHECKING:
    import lightning.pytorch as pl


def _use_new_size(trainer: "pl.Trainer", accumulation: Optional[int]) -> None:
    if trainer.state.fn == TrainerFn.FITTING:
        trainer.fit_loop._reloader.request(train=True, val=True, accumulation=accumulation)
        return
    loop: Any = trainer._active_loop
    fetcher = loop._data_fetcher
    if fetcher is None or fetcher.done:
        return
    if loop.batch_progress.current.ready:
        rank_zero_warn(
            "The new batch size applies from the next run on, because this one is under way. To use it at once, search"
            f" from the hook that starts `trainer.{trainer.state.fn.value}()`."  # type: ignore[union-attr]
        )
        return
    with isolate_rng(include_cuda=False):
        fetcher.teardown()
        loop.setup_data()
        loop.reset()


def _expose_loaders(trainer: "pl.Trainer") -> None:
    """Leaves ``trainer.train_dataloader`` and ``trainer.val_dataloaders`` for a ``Tuner``'s caller to look at."""
    if trainer.state.fn == TrainerFn.FITTING:
        trainer.fit_loop._reloader.build_without_workers()
        if trainer.enable_validation:
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
