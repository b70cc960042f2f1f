# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Has all ranks shard one order of a user's sampler, however they are seeded.

As a dataloader is set up, the ranks compare a preview of its sampler, which tells whether that shards itself. If it
does not, they draw each pass from the random state of rank 0. Nothing communicates in ``__iter__``, which a program may
call on one rank.

"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from typing_extensions import override

import lightning.pytorch as pl
from lightning.fabric.utilities.data import has_iterable_dataset, sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper, _DatasetSamplerWrapper
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities._compat.loaders import _is_torchdata
from lightning.pytorch.utilities._ranks.collectives import _from_all_ranks
from lightning.pytorch.utilities._state.copies import _Copies
from lightning.pytorch.utilities._state.data import _walk_data
from lightning.pytorch.utilities._state.rng import (
    _generator_states,
    _global_generators,
    _is_generator,
    _RNGState,
    _set_generator_states,
)
from lightning.pytorch.utilities._state.serialize import _fingerprint
from lightning.pytorch.utilities._state.walk import _is_opaque_iterator
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.data import _sampler_of
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


def _can_compare(trainer: "pl.Trainer") -> bool:
    """Returns whether there are other ranks to wait for.

    In a trial of a search, one may have run out of memory.

    """
    return trainer._signal_connector.has_other_ranks and not trainer._tuning


def _is_same_on_all_ranks(value: Any) -> bool:
    return len(set(_from_all_ranks(_fingerprint(value)))) == 1


def _has_like_loaders(trainer: "pl.Trainer", loader: Any) -> bool:
    """Returns whether all ranks have this kind of loader and as many samples, so that their indices can be compared.

    They ask for each loader that has a ``len()``, for which stock communicates too.

    """
    has_length = hasattr(type(loader), "__len__") and not (has_iterable_dataset(loader) and sized_len(loader) is None)
    if not (has_length and trainer._accelerator_connector.use_distributed_sampler and _can_compare(trainer)):
        return False
    sampler = _sampler_of(loader)
    samples = sized_len(getattr(loader, "dataset", None))
    kinds = [type(each).__name__ for each in (loader, getattr(loader, "batch_sampler", None), sampler)]
    return _is_same_on_all_ranks([*kinds, samples, sized_len(sampler) == samples, _has_workers(loader)])


def _has_workers(loader: Any) -> bool:
    return bool(getattr(loader, "num_workers", 0))


def _order_of_first_rank(trainer: "pl.Trainer", own: list[Any]) -> list[Any]:
    """Returns rank 0's order, which is ``own`` itself if the ranks agree."""
    return own if _is_same_on_all_ranks(own) else list(trainer.strategy.broadcast(own))


def _key(index: Any) -> Any:
    """Returns an index in a form that can be counted."""
    if getattr(index, "ndim", 1) == 0:
        return index.tolist()
    return index if isinstance(index, (int, str)) else repr(index)


def _torch_generator(sampler: Any) -> Optional[torch.Generator]:
    """Returns the generator of a random sampler of torch's."""
    kinds = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
    if type(sampler) in kinds or _is_torchdata(sampler, "RandomSampler"):
        return sampler.generator or torch.default_generator
    return None


@contextmanager
def _seeded_as_first_rank(trainer: "pl.Trainer", sampler: Any) -> Iterator[None]:
    """Lends each rank the state of rank 0's generators, the global ones and those of the sampler."""
    nodes = _walk_data({"sampler": sampler}, with_datasets=False)
    generators = {**_global_generators(), **{node.path: node.value for node in nodes if _is_generator(node.value)}}
    own = _generator_states(generators)
    first = trainer.strategy.broadcast(own)
    _set_generator_states(generators, first)
    yield
    if _fingerprint(own) != _fingerprint(first):
        _set_generator_states(generators, own)


def _preview(trainer: "pl.Trainer", sampler: Any, list_pass: Callable[[], list[Any]]) -> list[Any]:
    """Lists a pass, and restores all that the sampler holds.

    Returns nothing where that cannot be done.

    """
    nodes = list(_walk_data({"sampler": sampler}))
    # a dataset may hold a cursor, but its arrays are data
    before = _Copies.of(nodes, lambda node: not any(isinstance(owner.value, Dataset) for owner in node.owners()))
    random_state = _RNGState()
    listed = []
    # a hook may have to prepare the sampler first. Any other error comes again in the real pass
    with _seeded_as_first_rank(trainer, sampler), suppress(Exception):
        if not any(_is_opaque_iterator(node.value) for node in nodes):
            listed = list_pass()
    before.restore()
    random_state.restore()
    return listed


def _shards_itself(trainer: "pl.Trainer", own: list[Any], first: list[Any], stage: RunningStage) -> bool:
    """Returns whether the other ranks' batches have none of rank 0's indices, but for padding.

    Args:
        trainer: The Trainer, on each rank.
        own: The batches of a pass on this rank.
        first: Those on rank 0.
        stage: What they are for.

    """
    shards = trainer.distributed_sampler_kwargs or {}
    known = set(map(_key, chain.from_iterable(first)))
    batches = [set(map(_key, batch)) for batch in own]
    overlapping = sum(not batch.isdisjoint(known) for batch in batches)
    has_same_indices = known == set().union(*batches)
    # by replica, since the ranks that share one model are meant to have the same data
    replicas = dict(_from_all_ranks((shards["rank"], (overlapping, has_same_indices))))
    counts, are_same = zip(*replicas.values())
    repeated = sum(counts[1:])
    is_sharded = bool(known) and not all(are_same) and repeated < len(replicas)  # padding adds at most one to each rank
    if is_sharded and repeated and stage.evaluating and trainer._is_unpadded:
        rank_zero_warn(
            "`use_distributed_sampler='unpadded'` cannot give each sample once, because a sampler shards itself and"
            " pads. Remove it."
        )
    return is_sharded


def _have_same_indices(own: list[Any], first: list[Any], samples: Optional[int]) -> bool:
    """Returns whether the ranks' passes differ only in their order, and warns if not.

    A pass that is as long as the dataset's ``samples`` is no shard, and may well draw with replacement.

    """
    are_same = all(_from_all_ranks(Counter(map(_key, own)) == Counter(map(_key, first))))
    if not are_same and len(first) < (samples or 0):
        rank_zero_warn(
            "The ranks' samplers give different indices, and sharding those may lose or repeat samples. If each rank"
            " has its own share already, pass `use_distributed_sampler=False`. If not, seed the samplers alike."
        )
    return are_same


class _SharedOrder(_DatasetSamplerWrapper):
    """Holds the order that a ``DistributedSamplerWrapper`` shards.

    A rank never gets an index that its own sampler has not given, since its data or its weights may be others.

    Args:
        sampler: The user's sampler.
        samples: The length of the dataset.
        follows_seed: Whether ranks with the same random state draw the same order from it.

    """

    def __init__(self, sampler: Any, samples: Optional[int], follows_seed: bool) -> None:
        super().__init__(sampler)
        self._samples = samples
        self.follows_seed = follows_seed
        self.order: Optional[list[Any]] = None  # without one, each rank draws as its pass begins
        self.generator_state: Optional[Tensor] = None  # from which it was drawn, for a sampler of torch's

    def draw(self, trainer: "pl.Trainer", is_preview: bool = False) -> None:
        """Draws the order of the next pass.

        All ranks must call it at the same point.

        """
        self.order = None
        if (generator := _torch_generator(self._sampler)) is not None:
            if self.follows_seed and _is_same_on_all_ranks(generator.get_state()):
                return
            self.generator_state = trainer.strategy.broadcast(generator.get_state())
        if is_preview:
            own = _preview(trainer, self._sampler, lambda: list(self._sampler))
        else:
            with _seeded_as_first_rank(trainer, self._sampler):
                own = list(self._sampler)
        first = _order_of_first_rank(trainer, own)
        is_reordered = first is not own and _have_same_indices(own, first, self._samples)
        self.follows_seed = not is_reordered
        self.order = (first if is_reordered else own) or None

    @override
    def reset(self) -> None:
        self._sampler_list = list(self._sampler) if self.order is None else self.order


class _UnpaddedSampler(DistributedSamplerWrapper):
    """Gives each sample to one rank, so the last ranks may get one sample fewer than the first, or none."""

    @override
    def __len__(self) -> int:
        return len(range(self.rank, len(self.dataset), self.num_replicas))  # type: ignore[arg-type]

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
    """Returns a wrapper that shards one order, or that keeps this rank's whole if the sampler shards itself."""
    if type(getattr(wrapper, "dataset", None)) is not _DatasetSamplerWrapper:
        return wrapper
    sampler = wrapper.dataset._sampler

    def list_pass() -> list[Any]:
        wrapper.set_epoch(trainer.current_epoch)
        return list(sampler)

    own = _preview(trainer, sampler, list_pass)
    first = _order_of_first_rank(trainer, own)
    if first is not own and _shards_itself(trainer, _as_batches(own), _as_batches(first), stage):
        whole = type(wrapper)(sampler, num_replicas=1, rank=0, shuffle=False)
        is_one_short = len(sampler) + 1 == max(_from_all_ranks(len(sampler)))
        if is_one_short and own and type(wrapper) is DistributedSamplerWrapper:  # which pads up to `total_size`
            whole.num_samples += 1
            whole.total_size += 1
        return whole
    wrapper.dataset = _SharedOrder(sampler, sized_len(loader.dataset), follows_seed=first is own)
    return wrapper


def _as_batches(indices: list[Any]) -> list[Any]:
    """Returns each index as a batch, which with ``batch_size=None`` it may be already."""
    return [index if isinstance(index, list) else [index] for index in indices]


def _draw_orders(trainer: "pl.Trainer", combined: Any, early: Optional[bool] = None, is_preview: bool = False) -> None:
    """Has the ranks agree on the next pass of each dataloader. All of them must call it at the same point.

    Args:
        trainer: The Trainer.
        combined: The ``CombinedLoader``.
        early: ``True`` takes only the loaders that read their sampler as soon as they are iterated, and ``False`` the
            others. Those read it after the hooks that start a run, which may change it.
        is_preview: Leaves the samplers and generators as they are, for a pass that a resumed run may not need.

    """
    is_unpadded = trainer._is_unpadded and not trainer.predicting
    if not (_can_compare(trainer) and (is_unpadded or trainer._logger_connector.ranks_are_in_step)):
        return
    for index, loader in enumerate(combined.flattened):
        shared = getattr(loader, "_shared_order", None)
        if isinstance(shared, _SharedOrder) and early in (None, _starts_early(combined, index)):
            shared.draw(trainer, is_preview)


def _starts_early(combined: CombinedLoader, index: int) -> bool:
    reads_ahead = _has_workers(combined.flattened[index]) or math.inf in (combined.limits or ())
    return reads_ahead and (index == 0 or combined._mode != "sequential")
