# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Compares a resumed run with the one that was saved, and saves the attributes that have a ``state_dict()``."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchmetrics import Metric, MetricCollection

import lightning.pytorch as pl
from lightning.pytorch.loops._data.record import _ExactState
from lightning.pytorch.loops._resume.model_state import _local
from lightning.pytorch.utilities._compat.torch import _MODULE_ATTRIBUTES
from lightning.pytorch.utilities._memory.usage import _bytes_in
from lightning.pytorch.utilities._state.data import _generators_of
from lightning.pytorch.utilities._state.model import _is_sharded
from lightning.pytorch.utilities._state.rng import _set_generator_states
from lightning.pytorch.utilities._state.serialize import _decode, _deep_fingerprint, _encode, _fingerprint, _NotPlain
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities._state.tensor_store import _is_plain
from lightning.pytorch.utilities._state.walk import _is_state, _list_names, _Node, _roots, _walk
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

_SAMPLED_ITEMS = 256  # of each array and container in an attribute
_BYTES_PER_RANK = 2**20  # of a larger state, only the first rank's is saved
_NAMES_SHOWN = 10


def _checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Returns a checksum of all bits of each tensor.

    It is a sum, which a device computes as fast as it can read.

    """
    sums = []
    for tensor in (torch.empty(0) if is_lazy(each) else _local(each.detach()) for each in tensors):
        flat = tensor.contiguous().as_strided((tensor.numel(),), (1,)) if _is_plain(tensor) else torch.empty(0)
        data = (flat.clone() if flat.storage_offset() else flat).view(torch.uint8)
        whole = len(data) // 8 * 8
        total = data[:whole].view(torch.int64).sum()
        sums.append(total if whole == len(data) else total + data[whole:].sum())
    return [int(total) for total in sums]


def _fingerprints(trainer: "pl.Trainer") -> dict[str, int]:
    """Returns the fingerprints of the weights, the buffers, the optimizers and the schedulers, by path."""
    model = trainer.lightning_module
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    if trainer.is_global_zero and not _is_sharded(trainer):  # DDP gives the others these
        tensors.update(model.named_buffers())
    found = dict(zip(tensors, _checksums(tensors.values())))
    for index, optimizer in enumerate(trainer.optimizers):
        groups = optimizer.param_groups
        states = getattr(optimizer, "state", {})
        values = [v for group in groups for p in group["params"] if p in states for _, v in sorted(states[p].items())]
        sums = _checksums(value for value in values if isinstance(value, Tensor))
        others = [value for value in values if not isinstance(value, Tensor)]
        found[f"optimizers[{index}].state"] = _fingerprint([sums, others])
        options = [sorted(item for item in group.items() if item[0] != "params") for group in groups]
        found[f"optimizers[{index}].param_groups"] = _fingerprint(options)
    for index, config in enumerate(trainer.lr_scheduler_configs):
        found[f"lr_schedulers[{index}]"] = _fingerprint(sorted(config.scheduler.state_dict().items()))
    return found


def _attribute_fingerprints(trainer: "pl.Trainer") -> dict[str, int]:
    """Returns the fingerprints of the plain attributes of the model, its submodules and the datamodule, by path."""
    model = trainer.lightning_module
    owners = {
        "datamodule": trainer.datamodule,
        **({"": model} if _is_sharded(trainer) else dict(model.named_modules())),
    }
    # DDP redirects `forward` in each step
    internal = {*vars(pl.LightningModule()), "forward"} - {"_hparams"}
    for owner in (model, trainer.datamodule):
        getattr(owner, "hparams", None)  # which is made when it is first read, as by a save
    by_id: dict[int, int] = {}  # all layers of a model may hold one configuration
    found = {}
    for prefix, owner in owners.items():
        if isinstance(owner, (Metric, MetricCollection)):  # its state is saved with the logged values
            continue
        for name, value in getattr(owner, "__dict__", {}).items():
            if name not in internal and not (isinstance(value, Tensor) and value.requires_grad):
                by_id[id(value)] = by_id.get(id(value)) or _deep_fingerprint(value, _SAMPLED_ITEMS)
                found[f"{prefix}.{name}".lstrip(".")] = by_id[id(value)]
    return found


def _stateful_attributes(trainer: "pl.Trainer") -> dict[str, Any]:
    """Returns the model's and the datamodule's objects with a ``state_dict()`` that the Trainer does not save."""
    model = trainer.lightning_module
    positions = trainer.fit_loop._position.positions
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    data = [owner for position in positions for owner in (position.loader, getattr(position, "sampler", None))]
    optimizers = [*trainer.optimizers, *trainer.strategy._lightning_optimizers]
    saved = set(map(id, (*optimizers, *schedulers, *trainer.callbacks, *data, trainer.scaler)))
    holders = {id(trainer.datamodule), *map(id, model.modules())}
    known = saved | holders

    def is_stateful(node: _Node) -> bool:
        kind = type(node.value)
        return id(node.value) not in holders and hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")

    def includes(node: _Node) -> bool:
        is_inside = node.owner is not None and is_stateful(node.owner)
        is_metric = isinstance(node.value, Metric)
        return (_is_state(node) or isinstance(node.value, Optimizer)) and not (is_inside or is_metric)

    attributes = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, owner in (*model.named_modules(), ("datamodule", trainer.datamodule))
        for name, value in getattr(owner, "__dict__", {}).items()
        if name not in _MODULE_ATTRIBUTES and id(value) not in known
    }
    nodes = _walk(_roots(attributes), includes, known, _SAMPLED_ITEMS)
    return {node.path: node.value for node in nodes if is_stateful(node)}


class _Attributes:
    """Knows the attributes as training began, so that a checkpoint holds only what has changed since."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._fingerprints = _attribute_fingerprints(trainer)
        self._modules = {path: _module_checksums(owner) for path, owner in _stateful_attributes(trainer).items()}

    def changed(self) -> dict[str, int]:
        present = _attribute_fingerprints(self._trainer)
        return {
            path: fingerprint for path, fingerprint in present.items() if self._fingerprints.get(path) != fingerprint
        }

    def states(self) -> dict[str, Any]:
        """Returns the ``state_dict()`` of each attribute that has one.

        A module may have been kept out of the checkpoint on purpose, so it is saved only if it has changed.

        """
        states = {}
        for path, owner in _stateful_attributes(self._trainer).items():
            if isinstance(owner, Module) and _module_checksums(owner) == self._modules.get(path):
                continue
            state = owner.state_dict()
            if self._trainer.is_global_zero or _bytes_in(state) <= _BYTES_PER_RANK:
                with suppress(_NotPlain):  # it is then named with the other attributes
                    states[path] = _encode(state)
        return states


def _module_checksums(owner: Any) -> list[int]:
    return _checksums((*owner.parameters(), *owner.buffers())) if isinstance(owner, Module) else []


def _load_attribute_states(trainer: "pl.Trainer", states: dict[str, Any]) -> None:
    for path, owner in _stateful_attributes(trainer).items():
        if path in states:
            owner.load_state_dict(_decode(states[path], trainer.strategy.root_device))


def _generators(trainer: "pl.Trainer") -> dict[str, Any]:
    """Returns the random generators that the model and the datamodule hold."""
    held = {f"datamodule.{name}": own for name, own in getattr(trainer.datamodule, "__dict__", {}).items()}
    held = {**vars(trainer.lightning_module), **held}
    return _generators_of({
        name: own for name, own in held.items() if not isinstance(own, (DataLoader, CombinedLoader))
    })


def _subset_fingerprint(trainer: "pl.Trainer") -> int:
    """Returns a fingerprint of the training ``Subset`` indices, which a random split may have drawn anew."""
    datasets = [getattr(position.loader, "dataset", None) for position in trainer.fit_loop._position.positions]
    indices = []
    while datasets:
        dataset = datasets.pop()
        if isinstance(dataset, Subset):
            indices.append(_fingerprint(dataset.indices))
            datasets.append(dataset.dataset)
        elif isinstance(dataset, ConcatDataset):
            datasets += dataset.datasets
    return _fingerprint(indices)


def _known_causes(trainer: "pl.Trainer", saved: _ExactState, was_cut_short: bool) -> Iterator[str]:
    """Yields each way in which the resumed run is known to differ from the one that was saved."""
    yield from saved.inexact
    if saved.dataset_lengths not in (None, lengths := trainer.fit_loop._position.dataset_lengths):
        yield f"the datasets' lengths were {saved.dataset_lengths}, and are {lengths}"
    elif saved.subsets not in (None, _subset_fingerprint(trainer)):
        yield "a `Subset` has other indices (give `random_split` a seeded generator)"
    if was_cut_short and any(result.options.get("on_epoch") for result in saved.logged.results.values()):
        yield "this epoch had been ended early, so the means that it logs start anew"
    if trainer._val_check_time_interval is not None:
        yield "the clock of `val_check_interval` starts again"
    elif trainer.reload_dataloaders_every_n_epochs > 1 and trainer._val_check_step_interval is not None:
        yield "validation dataloaders may be reloaded in other epochs"
    recurrent = (module for module in trainer.lightning_module.modules() if isinstance(module, torch.nn.RNNBase))
    if trainer.strategy.root_device.type == "cuda" and any(rnn.dropout and rnn.num_layers > 1 for rnn in recurrent):
        yield "cuDNN keeps the state of an RNN's dropout where it cannot be saved"
    ddp = trainer.model
    if isinstance(ddp, DistributedDataParallel) and trainer.world_size > 2 and not ddp.find_unused_parameters:
        yield "DDP's first step sums the ranks' gradients in another order, which may change their last bits"


def _differences(trainer: "pl.Trainer", saved: _ExactState) -> Iterator[str]:
    """Yields what is not as it was when the checkpoint was saved, and warns of attributes that it does not hold."""
    loop = trainer.fit_loop
    # the loaders may have drawn from theirs since
    in_loaders = _Snapshot()
    in_loaders.keep([position.generators() for position in loop._position.positions])
    differing = _set_generator_states(_generators(trainer), saved.generators)
    in_loaders.restore()
    found = _fingerprints(trainer)
    schedule = (".param_groups", "lr_schedulers[")  # which also moves on where the rest of an epoch's data is ignored
    ignored = {"schedule": schedule, "data": schedule, "optimizer": ("optimizers[", "lr_schedulers[")}
    skipped = [text for name in loop._changes.ignored for text in ignored.get(name, ())]
    differing |= {
        path
        for path, fingerprint in saved.fingerprints.items()
        if found.get(path, fingerprint) != fingerprint and not any(text in path for text in skipped)
    }
    if differing:
        names = _list_names(differing, _NAMES_SHOWN)
        yield f"the checkpoint had other values for {names} (does a start hook set them?)"
    present = _attribute_fingerprints(trainer) if saved.changed_attributes else {}
    if lost := sorted(path for path, old in saved.changed_attributes.items() if present.get(path) != old):
        rank_zero_warn(
            f"Training had changed {_list_names(lost, _NAMES_SHOWN)}, which the checkpoint does not hold. If the"
            " run depends on that, save it in `on_save_checkpoint`, and load it in `on_load_checkpoint`."
        )
