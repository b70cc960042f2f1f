"""Saves all that trials change in the model and its optimization, and puts it back in place."""

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Callable

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric, MetricCollection

from lightning.pytorch.tuner.tensor_store import _SavedTensor, _TensorStore

if TYPE_CHECKING:
    import lightning.pytorch as pl

_Restore = Callable[[], Any]  # puts a value back, and returns it


def _modules(model: Module) -> Iterator[Module]:
    """The submodules, and the metrics that the model keeps in a plain list or dict."""
    yield from model.modules()
    for name, value in vars(model).items():
        if name != "_modules" and isinstance(value, (list, tuple, dict)) and len(value) <= 1000:
            for item in value.values() if isinstance(value, dict) else value:
                if isinstance(item, (Metric, MetricCollection)):
                    yield from item.modules()


class _ModelState:
    """Every object stays the one that it was, so references from outside, such as tied weights, stay right."""

    def __init__(self, trainer: "pl.Trainer", store: _TensorStore, with_weights: bool = True) -> None:
        self._store = store
        self._tensors: list[_SavedTensor] = []
        self._seen: dict[int, _Restore] = {}
        self._alive: list[Any] = []  # an `id` is unique only among living objects
        self._steps: list[_Restore] = []
        model, strategy = trainer.lightning_module, trainer.strategy
        for module in _modules(model):
            if with_weights or isinstance(module, (Metric, MetricCollection)):
                self._add_module(module)
            elif module._non_persistent_buffers_set:  # no checkpoint holds them
                self._steps.append(self._save(module._buffers))
            self._add_attribute(module, "training")
        self._add_attribute(model, "_param_requires_grad_state")
        self._add_attribute(model, "_metric_attributes")
        if with_weights:
            owned = [p for optimizer in strategy.optimizers for g in optimizer.param_groups for p in g["params"]]
            for parameter in {id(p): p for p in (*model.parameters(), *owned)}.values():
                self._add_attribute(parameter, "grad")
            schedulers = [config.scheduler for config in strategy.lr_scheduler_configs]
            for owner in (*strategy.optimizers, *strategy._lightning_optimizers, *schedulers, trainer.scaler):
                if hasattr(owner, "__dict__"):
                    self._steps.append(self._save(vars(owner)))
        self._seen.clear()
        self._alive.clear()

    def restore(self) -> None:
        for tensor in self._tensors:
            tensor.is_restored = False
        for step in self._steps:
            step()

    def _add_attribute(self, owner: Any, name: str) -> None:
        value = self._save(getattr(owner, name))
        set_attribute = setattr if isinstance(owner, Tensor) else object.__setattr__
        self._steps.append(lambda: set_attribute(owner, name, value()))

    def _add_module(self, module: Module) -> None:
        is_unshaped = any(map(is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False))))
        if is_unshaped or isinstance(module, (Metric, MetricCollection)):
            # their plain attributes are state too. A lazy module also changes its class in its first call
            self._add_attribute(module, "__class__")
            self._steps.append(self._save(vars(module)))
            return
        self._steps += [self._save(part) for part in (module._parameters, module._buffers, module._modules) if part]
        if type(module).set_extra_state is not Module.set_extra_state:
            extra = deepcopy(module.get_extra_state())
            self._steps.append(lambda: module.set_extra_state(deepcopy(extra)))

    def _save(self, value: Any) -> _Restore:
        if id(value) not in self._seen:
            self._alive.append(value)
            self._seen[id(value)] = lambda: value  # for a reference back to a container that is being saved
            self._seen[id(value)] = self._save_new(value)
        return self._seen[id(value)]

    def _save_new(self, value: Any) -> _Restore:
        if isinstance(value, Tensor) and is_lazy(value):
            return _save_unshaped(value)
        if isinstance(value, Tensor) and not value.is_meta:
            self._tensors.append(_SavedTensor(value, self._store))
            return self._tensors[-1].restore
        if isinstance(value, dict):
            return _refill(value, [(key, self._save(item)) for key, item in value.items()])
        if isinstance(value, (list, deque)):
            return _refill(value, [self._save(item) for item in value])
        if type(value) is tuple:
            items = [self._save(item) for item in value]
            return lambda: tuple(item() for item in items)
        if isinstance(value, (Optimizer, LRScheduler)):  # one that another wraps
            self._steps.append(self._save(vars(value)))
        elif isinstance(value, torch.Generator):
            state = value.get_state()
            return lambda: value.set_state(state)
        return lambda: value


def _refill(container: Any, items: list[Any]) -> _Restore:
    def restore() -> Any:
        if isinstance(container, dict):
            content = {key: item() for key, item in items}
            container.clear()
            container.update(content)
        else:
            values = [item() for item in items]
            container.clear()
            container.extend(values)
        return container

    return restore


def _save_unshaped(tensor: Tensor) -> _Restore:
    kind, placeholder = type(tensor), tensor.data

    def restore() -> Tensor:
        if not is_lazy(tensor):
            tensor.grad = None
            tensor.data, tensor.__class__ = placeholder, kind
        return tensor

    return restore
