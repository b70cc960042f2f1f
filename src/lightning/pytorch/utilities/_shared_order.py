# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Has all ranks shard one order of a user's sampler, however they are seeded.

As a loader is set up, the ranks compare a pass of its sampler, which tells whether that shards itself. If it does not,
they take rank 0's order before each pass. Nothing communicates in ``__iter__``, which a program may call on one rank.

"""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper, _DatasetSamplerWrapper
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities._collectives import _from_all_ranks
from lightning.pytorch.utilities._state.data import _leaving_untouched
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.serialize import _fingerprint
from lightning.pytorch.utilities.data import _sampler_of
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


def _can_compare(trainer: "pl.Trainer") -> bool:
    """Returns whether there are other ranks to wait for. In a trial of a search, one may have run out of memory."""
    return trainer._signal_connector.has_other_ranks and not trainer._tuning


def _is_same_on_all_ranks(value: Any) -> bool:
    return len(set(_from_all_ranks(_fingerprint(value)))) == 1


def _order_of_first_rank(trainer: "pl.Trainer", own: list[Any]) -> list[Any]:
    """Returns ``own`` itself if the ranks agree, which spares sending it."""
    return own if _is_same_on_all_ranks(own) else list(trainer.strategy.broadcast(own))


def _key(index: Any) -> Any:
    """Returns an index in a form that can be counted."""
    return index.tolist() if getattr(index, "ndim", 1) == 0 else index if isinstance(index, (int, str)) else repr(index)


def _torch_generator(sampler: Any) -> Optional[torch.Generator]:
    """Returns the generator of a random sampler of torch's."""
    if type(sampler) in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        return sampler.generator or torch.default_generator
    return None


def _preview(trainer: "pl.Trainer", sampler: Any, list_pass: Callable[[], list[Any]]) -> list[Any]:
    """Lists a pass with the random state of rank 0, so that seeds alone make no difference, and restores all state."""
    generator = _torch_generator(sampler) or torch.default_generator
    with _leaving_untouched(sampler):
        global_states, state = trainer.strategy.broadcast((_RNGState().state_dict(), generator.get_state()))
        _RNGState().load_state_dict(global_states)
        generator.set_state(state)
        # a hook may have to prepare the sampler first. Any other error comes again in the real pass
        with suppress(Exception):
            return list_pass()
    return []


def _shards_itself(trainer: "pl.Trainer", own: Iterable[Any], first: Iterable[Any], loader: DataLoader) -> bool:
    """Returns whether the other ranks' batches have none of rank 0's indices, but for padding.

    Args:
        trainer: The Trainer, on each rank.
        own: The batches of a pass on this rank.
        first: Those on rank 0.
        loader: The loader that they are for.

    """
    shards = trainer.distributed_sampler_kwargs or {}
    indices_of_first = list(map(_key, chain.from_iterable(first)))
    known = set(indices_of_first)
    batches = [set(map(_key, batch)) for batch in own]
    overlapping = sum(not batch.isdisjoint(known) for batch in batches)
    has_same_indices = known == set().union(*batches)
    # by replica, since the ranks that share one model are meant to have the same data
    replicas = dict(_from_all_ranks((shards["rank"], (overlapping, has_same_indices))))
    counts, are_same = zip(*replicas.values())
    if all(are_same) or not known:
        return False
    if sum(counts[1:]) < len(replicas):  # padding gives each rank at most one batch or index more
        return True
    if len(indices_of_first) < (sized_len(loader.dataset) or 0):
        rank_zero_warn(
            "The ranks' samplers give different indices that overlap, so those of rank 0 are sharded across the ranks."
            " If your sampler shards itself, pass `use_distributed_sampler=False`. If not, seed the ranks alike."
        )
    return False


class _SharedOrder(_DatasetSamplerWrapper):
    """Holds the order that a ``DistributedSamplerWrapper`` shards.

    Args:
        sampler: The user's sampler.
        follows_seed: Whether ranks with the same random state draw the same order from it.

    """

    def __init__(self, sampler: Any, follows_seed: bool) -> None:
        super().__init__(sampler)
        self.follows_seed = follows_seed
        self.order: Optional[list[Any]] = None  # without one, each rank draws as its pass begins
        self.generator_state: Optional[Tensor] = None  # from which rank 0 drew it, for a sampler of torch's

    def draw(self, trainer: "pl.Trainer", preview: Optional[list[Any]] = None) -> None:
        """Takes rank 0's order for the next pass, or its ``preview``. All ranks must call it at the same point."""
        self.order = None
        if (generator := _torch_generator(self._sampler)) is not None and self.follows_seed:
            if _is_same_on_all_ranks(generator.get_state()):
                return
            self.generator_state = trainer.strategy.broadcast(generator.get_state())
        order = _order_of_first_rank(trainer, list(self._sampler)) if preview is None else preview
        self.order = order if len(order) == len(self) else None

    @override
    def reset(self) -> None:
        self._sampler_list = list(self._sampler) if self.order is None else self.order


class _UnpaddedSampler(DistributedSamplerWrapper):
    """Gives each sample to one rank, so the last ranks may get one sample fewer than the first, or none."""

    @override
    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))

    @override
    def __iter__(self) -> Iterator[Any]:
        self.dataset.reset()
        return iter(self.dataset._sampler_list[self.rank :: self.num_replicas])


def _unpadded_sampler(loader: DataLoader, **kwargs: Any) -> Any:
    """Returns the sampler for ``use_distributed_sampler="unpadded"``."""
    sampler = _sampler_of(loader)
    if isinstance(sampler, DistributedSamplerWrapper):  # an earlier run has put it into the batch sampler
        sampler = sampler.dataset._sampler
    elif type(sampler) is DistributedSampler:
        sampler = range(len(sampler.dataset))  # type: ignore[arg-type]
    return sampler if isinstance(sampler, DistributedSampler) else _UnpaddedSampler(sampler, shuffle=False, **kwargs)


def _share_order(trainer: "pl.Trainer", wrapper: Any, loader: DataLoader, stage: RunningStage) -> Any:
    """Returns a wrapper that shards rank 0's order, or that keeps this rank's if the sampler shards itself."""
    if type(getattr(wrapper, "dataset", None)) is not _DatasetSamplerWrapper or not _can_compare(trainer):
        return wrapper
    if not _is_same_on_all_ranks(sized_len(loader.dataset)):  # the ranks' indices do not stand for the same samples
        return wrapper
    sampler = wrapper.dataset._sampler

    def list_pass() -> list[Any]:
        wrapper.set_epoch(trainer.current_epoch)
        return list(sampler)

    own = _preview(trainer, sampler, list_pass)
    first = _order_of_first_rank(trainer, own)
    if first is not own and _shards_itself(trainer, _as_batches(own), _as_batches(first), loader):
        whole = type(wrapper)(sampler, num_replicas=1, rank=0, shuffle=False)
        is_one_short = len(sampler) + 1 == max(_from_all_ranks(len(sampler)))
        if is_one_short and own and type(wrapper) is DistributedSamplerWrapper:  # which pads up to `total_size`
            whole.num_samples += 1
            whole.total_size += 1
        return whole
    wrapper.dataset = _SharedOrder(sampler, follows_seed=first is own)
    if not stage.evaluating:
        wrapper.dataset.draw(trainer, preview=first)  # prediction and the first epoch's workers start at once
    return wrapper


def _as_batches(indices: list[Any]) -> list[Any]:
    """With ``batch_size=None``, a sampler's items may be batches already."""
    return [index if isinstance(index, list) else [index] for index in indices]


def _draw_orders(trainer: "pl.Trainer", loaders: Iterable[Any], keep_state: bool = False) -> None:
    """Has the ranks agree on each loader's next pass. All of them must call it at the same point.

    ``keep_state`` leaves the samplers and generators as they are, for a pass that a resumed run may not need.

    """
    for loader in loaders if _can_compare(trainer) else ():
        if (shared := getattr(loader, "_shared_order", None)) is not None:
            with _leaving_untouched(shared._sampler) if keep_state else nullcontext():
                shared.draw(trainer)
