# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Notices when a step writes to parameters or buffers, and copies only those, just before it does."""

from typing import Optional

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from lightning.pytorch.loops.optimization._micro.joining import _gap
from lightning.pytorch.utilities._plain_data import _fingerprint
from lightning.pytorch.utilities._snapshot.tensor_store import _is_plain

_IDEMPOTENT = ("clamp", "clip", "embedding_renorm")  # doing these for each part changes nothing
_MAX_COMPARED = 2**16  # items of a tensor
_FINGERPRINT_ITEMS = 1024


def _named_tensors(model: Optional[Module]) -> dict[str, Tensor]:
    named = () if model is None else (*model.named_parameters(), *model.named_buffers())
    return {name: tensor for name, tensor in named if not is_lazy(tensor) and _is_plain(tensor) and tensor.numel()}


def _parameter_fingerprints(model: Module) -> dict[str, int]:
    """Returns a checksum of some items of each parameter, since a write through ``.data`` leaves no other sign."""
    tensors = _named_tensors(model)
    return {
        name: _fingerprint(tensors[name], _FINGERPRINT_ITEMS) for name, _ in model.named_parameters() if name in tensors
    }


def _list_names(names: set[str]) -> str:
    return f"`{min(names)}`" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class _WeightGuard:
    """Tracks and undoes a step's writes to parameters and buffers, and to some ``others``."""

    def __init__(self, model: Optional[Module], others: Optional[dict[str, Tensor]] = None) -> None:
        self._model = model
        self._tensors = {**(others or {}), **_named_tensors(model)}
        self._data = {name: tensor.data for name, tensor in self._tensors.items()}  # for a step that assigns to `data`
        self._names: dict[int, list[str]] = {}
        for name, tensor in self._tensors.items():
            self._names.setdefault(tensor.untyped_storage().data_ptr(), []).append(name)
        self._copies: dict[str, Tensor] = {}
        self._written: set[str] = set()

    def before_write(self, tensor: Tensor, operator: str) -> None:
        is_dense = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
        for name in self._names.get(tensor.untyped_storage().data_ptr(), ()) if is_dense else ():
            if name not in self._copies:
                self._copies[name] = self._data[name].to("cpu", copy=True)
            if not operator.startswith(_IDEMPOTENT):
                self._written.add(name)

    def restore(self) -> None:
        for name, tensor in self._tensors.items():
            if name in self._copies:
                self._data[name].copy_(self._copies[name])
            if tensor.data_ptr() != self._data[name].data_ptr():
                tensor.data = self._data[name]
        self._written.clear()

    def changes(self) -> dict[str, Tensor]:
        """Returns by how much each tensor that was written to or replaced has changed, less rounding errors."""
        changes = {}
        for name, tensor in _named_tensors(self._model).items():
            if name not in self._data or tensor.shape != self._data[name].shape:
                continue
            if name in self._written or tensor.data_ptr() != self._data[name].data_ptr():
                stride = tensor.numel() // _MAX_COMPARED + 1
                pair = tensor.detach(), self._copies.get(name, self._data[name])
                now, before = (value.flatten()[::stride].cpu().double().nan_to_num(0, 0, 0) for value in pair)
                rounding = 4 * torch.finfo(tensor.dtype).eps * before.abs() if tensor.is_floating_point() else 0
                changes[name] = (now - before) * ((now - before).abs() > rounding)
        return changes

    def updated_copies(self, others: dict[str, Tensor]) -> set[str]:
        """Returns those of the present ``others`` that began as a copy of a parameter, and that the step has updated.

        A moving average of the weights shows no change until training has begun.

        """
        fingerprints = {}
        for name in others.keys() & self._data.keys():
            start = self._copies.get(name, self._data[name])
            is_updated = name in self._written or others[name].data_ptr() != self._data[name].data_ptr()
            if is_updated and not others[name].requires_grad and start.numel() > 1 and start.any():
                fingerprints[name] = _fingerprint(start, _FINGERPRINT_ITEMS)
        parameters = _parameter_fingerprints(self._model).values() if fingerprints and self._model is not None else ()
        return {name for name, fingerprint in fingerprints.items() if fingerprint in parameters}

    def differing(self, whole: dict[str, Tensor]) -> set[str]:
        """Returns the names of the tensors that the parts have changed otherwise than the whole did."""
        names = set()
        for name, change in self.changes().items():
            expected = whole.get(name, torch.zeros_like(change))
            # a teacher that still equals its student shows no change, and will once training has begun
            is_latent = not change.any() and isinstance(self._tensors[name], Parameter)
            if is_latent or (change.any() and _gap(change, expected, float(change.abs().max())) > 1e-2):
                names.add(name)
        return names
