# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves and loads what training changes in a model outside its ``state_dict()``."""

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning.pytorch.utilities._compat.torch import _buffer_dict, _non_persistent_names, _tensor_version
from lightning.pytorch.utilities._state.serialize import _fingerprint

_SMALL_BYTES = 2**16  # a buffer of up to this size is saved also if it has not changed, since it may be random


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _non_persistent_buffers(model: Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in _non_persistent_names(module) and not is_lazy(buffer)
    }


def _is_small(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() <= _SMALL_BYTES


class _InitialModel:
    """Remembers the model as ``fit`` began, so that a checkpoint holds only what has changed since."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._training = {name: module.training for name, module in model.named_modules()}
        self._requires_grad = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
        large = {name: buffer for name, buffer in _non_persistent_buffers(model).items() if not _is_small(buffer)}
        self._fingerprints = {name: _fingerprint(_local(buffer)) for name, buffer in large.items()}

    def changed_training(self, modes: dict[str, bool]) -> dict[str, bool]:
        """Returns the modes of the modules whose mode has changed.

        ``modes`` overrides those of the modules, while a validation run has them in eval mode.

        """
        present = {name: modes.get(name, module.training) for name, module in self._model.named_modules()}
        return {name: mode for name, mode in present.items() if mode != self._training.get(name)}

    def changed_requires_grad(self) -> dict[str, bool]:
        present = {name: parameter.requires_grad for name, parameter in self._model.named_parameters()}
        return {name: flag for name, flag in present.items() if flag != self._requires_grad.get(name)}

    def buffers_to_save(self) -> dict[str, Tensor]:
        """Returns the buffers that ``state_dict()`` lacks."""
        return {
            name: _local(buffer).detach().to("cpu", copy=True)
            for name, buffer in _non_persistent_buffers(self._model).items()
            if _is_small(buffer) or _fingerprint(_local(buffer)) != self._fingerprints.get(name)
        }


def _load_flags(model: Module, training: dict[str, bool], requires_grad: dict[str, bool]) -> None:
    for name, module in model.named_modules():
        module.training = training.get(name, module.training)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad != requires_grad.get(name, parameter.requires_grad):
            parameter.requires_grad = requires_grad[name]


def _load_buffers(model: Module, buffers: dict[str, Tensor], device: torch.device) -> None:
    modules = dict(model.named_modules())
    for path, value in buffers.items():
        prefix, _, name = path.rpartition(".")
        if (module := modules.get(prefix)) is None:
            continue
        present = getattr(module, name, None)
        if isinstance(present, Tensor) and (_local(present).shape, present.dtype) == (value.shape, value.dtype):
            if _fingerprint(_local(present)) != _fingerprint(value):  # an expanded tensor cannot be written to
                _local(present).data.copy_(value)
        else:  # a cache that the step has built or grown
            is_persistent = name in _buffer_dict(module) and name not in _non_persistent_names(module)
            vars(module).pop(name, None)
            module.register_buffer(name, value.to(getattr(present, "device", device)), persistent=is_persistent)


def _mark_gradients_as_applied(optimizer: Optimizer, *_: object) -> None:
    """Marks the gradients that an optimizer has just stepped on, as its post-step hook.

    A later write to a gradient raises its version, and so removes the mark.

    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad._applied_version = _tensor_version(parameter.grad)


def _is_applied(gradient: Tensor) -> bool:
    return getattr(gradient, "_applied_version", None) == _tensor_version(gradient)


def _pending_gradients(model: Module) -> dict[str, Tensor]:
    return {
        name: _local(gradient).to("cpu", copy=True)
        for name, parameter in model.named_parameters()
        if (gradient := parameter.grad) is not None and not _is_applied(gradient)
    }


def _load_gradients(model: Module, gradients: dict[str, Tensor]) -> None:
    for name, gradient in gradients.items():
        parameter = model.get_parameter(name)
        parameter.grad = gradient.to(parameter.device) if gradient.is_sparse else torch.zeros_like(parameter)
        _local(parameter.grad).copy_(gradient)
