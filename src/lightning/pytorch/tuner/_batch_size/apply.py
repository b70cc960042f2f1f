# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Makes the running loop use the batch size that a search has found."""

from typing import TYPE_CHECKING, Any, Optional

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSamplerWrapper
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
    with isolate_rng(include_cuda=False):
        if loop.batch_progress.current.ready == 0:
            fetcher.teardown()
            loop.setup_data()
            loop.reset()
        elif not _switch_in_mid_evaluation(loop):
            rank_zero_warn(
                "The new batch size applies from the next run on, because this dataloader cannot go on from the middle."
                f" To use it at once, search from the hook that starts `trainer.{trainer.state.fn.value}()`."  # type: ignore[union-attr]
            )


def _ordered_batch_sampler(loader: Any) -> Any:
    """Returns the loader's batch sampler, if it gives the same order every time."""
    outer = getattr(loader, "batch_sampler", None)
    batch_sampler = getattr(outer, "_batch_sampler", outer)  # prediction wraps it
    sampler = getattr(batch_sampler, "sampler", None)
    if type(sampler) is UnrepeatedDistributedSamplerWrapper:
        sampler = sampler.dataset._sampler
    is_ordered = type(sampler) in (SequentialSampler, DistributedSampler, range)
    return batch_sampler if type(batch_sampler) is BatchSampler and is_ordered else None


def _switch_in_mid_evaluation(loop: Any) -> bool:
    """Points the running fetcher at a new loader over the samples that are left.

    Returns whether it could.

    """
    trainer = loop.trainer
    fetcher = loop._data_fetcher
    old = loop._combined_loader
    before = _ordered_batch_sampler(old.flattened[0])
    done = fetcher.fetched
    is_given = not loop._data_source.is_module()  # it has its new size already, and is not ours to cut short
    if before is None or is_given or len(old.flattened) > 1 or old._mode != "sequential":
        return False
    lengths = list(loop.max_batches)
    steps = getattr(loop, "_seen_batches_per_dataloader", None)
    rest = list(before.sampler)[done * before.batch_size : lengths[0] * before.batch_size]
    seen = getattr(old.flattened[0].batch_sampler, "seen_batch_indices", [])[:done]
    loop.setup_data()
    new = loop._combined_loader
    after = _ordered_batch_sampler(new.flattened[0])
    loop._seen_batches_per_dataloader = steps
    if after is None or after is before:
        loop._combined_loader = old
        loop.max_batches[:] = lengths
        return after is before
    old.reset()
    after.sampler = rest
    total = done + len(after)
    limit = getattr(trainer, f"limit_{trainer.state.stage.dataloader_prefix}_batches")
    new.limits = [min(total, limit) if isinstance(limit, int) else total]
    loop.max_batches[:] = new.limits
    fetcher.setup(new)
    iter(fetcher)
    fetcher.fetched = done
    new._iterator._idx = done
    fetcher.length = new.limits[0]
    fetcher.done = done >= fetcher.length
    getattr(new.flattened[0].batch_sampler, "seen_batch_indices", [])[:0] = seen  # indexed by `batch_idx`
    return True


def _expose_loaders(trainer: "pl.Trainer") -> None:
    """Leaves ``trainer.train_dataloader`` and ``trainer.val_dataloaders`` for a ``Tuner``'s caller to look at."""
    if trainer.state.fn == TrainerFn.FITTING:
        trainer.fit_loop._reloader.build_without_workers()
        if trainer.enable_validation:
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
