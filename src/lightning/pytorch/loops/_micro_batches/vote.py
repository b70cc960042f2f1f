# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Takes the ranks' vote after a batch's backward pass, since only then is it known what each rank has skipped."""

from typing import TYPE_CHECKING

import torch

from lightning.pytorch.loops._data.length import _end_together

if TYPE_CHECKING:
    import lightning.pytorch as pl


def _mean_over_ranks(trainer: "pl.Trainer", values: list[float]) -> list[float]:
    if trainer.world_size == 1:
        return values
    total = torch.tensor(values, dtype=torch.float64, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(total)  # `Strategy.reduce` would add a barrier
    return [value / trainer.world_size for value in total.tolist()]


def _vote_after_batch(trainer: "pl.Trainer", values: list[float]) -> list[float]:
    """Returns the means of ``values``.

    This vote replaces the one before the next batch, unless a rank has got a signal or is unsure of that batch.

    """
    position = trainer.fit_loop._position
    fetcher = position.fetcher
    if trainer.world_size == 1 or fetcher is None or trainer._tuning:
        return _mean_over_ranks(trainer, values)
    loop = trainer.fit_loop.epoch_loop
    signals = trainer._signal_connector
    # an epoch's last batch closes its accumulation window, so the ranks have to know it beforehand
    is_sure = position.certain_batches() >= min(loop._window.size, 2)
    needs_vote = signals.received_sigterm or signals.received_requeue or signals.stop_awaits_vote or not is_sure
    *means, unsure, done = _mean_over_ranks(trainer, [*values, needs_vote, fetcher.done])
    position.has_voted = not unsure
    _end_together(loop, fetcher, dry=0, done=round(done * trainer.world_size))
    loop.batch_progress.is_last_batch |= fetcher.done
    return means
