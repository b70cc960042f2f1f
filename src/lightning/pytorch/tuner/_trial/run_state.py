# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves and restores everything that trials share with the real run."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy, deepcopy
from functools import partial
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    SingleDeviceXLAStrategy,
    XLAStrategy,
)
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._compat.torch import _has_load_hooks, _state_loaders
from lightning.pytorch.utilities._state.copies import _replace_items
from lightning.pytorch.utilities._state.data import _keep_data
from lightning.pytorch.utilities._state.model import (
    _drop_new_graphs,
    _has_lazy_parameters,
    _is_sharded,
    _keep_forward_state,
    _keep_training_modes,
    _keep_weights,
    _modules_and_metrics,
)
from lightning.pytorch.utilities._state.rng import _RNGState
from lightning.pytorch.utilities._state.snapshot import (
    _override_attributes,
    _Snapshot,
    _swap_attribute,
    _use_callbacks,
)
from lightning.pytorch.utilities._state.tensor_store import _is_plain, _TensorStore
from lightning.pytorch.utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KNOWN_PACKAGES = ("torch", "torchmetrics", "lightning", "pytorch_lightning")  # their state is all in their attributes


class _RunState:
    """Saves the state of the run before a search, and restores it.

    No trial touches the live loops.

    Args:
        trainer: A Trainer that is inside a hook.
        store: Where the values of tensors go.
        with_weights: ``False`` leaves the weights and the optimizers for the caller to restore.

    """

    def __init__(self, trainer: "pl.Trainer", store: _TensorStore, with_weights: bool = True) -> None:
        self._trainer = trainer
        self._store = store
        self._other_state = _Snapshot(self._store)
        self._weights = _Snapshot(self._store)
        self._loads: list[Callable[[], Any]] = []
        self._keep_other_state(with_weights)
        if with_weights:
            self._keep_weights()
            self._keep_custom_states()
            self._other_state.restore()  # asking a loader for its state may have started it

    def restore(self, with_weights: bool) -> None:
        """Restores what is needed between two trials."""
        if with_weights:
            self._weights.restore()
        self._other_state.restore()

    def restore_all(self) -> None:
        self.restore(with_weights=True)
        for load in self._loads:
            load()
        if self._loads:  # loading replaces objects that others refer to, and may reset a running loader
            self.restore(with_weights=True)

    def _keep_other_state(self, with_buffers: bool) -> None:
        trainer = self._trainer
        snapshot = self._other_state
        model = trainer.lightning_module
        datamodule = trainer.datamodule
        _keep_forward_state(snapshot, model, with_buffers and not any(map(_has_lazy_parameters, model.modules())))
        _keep_training_modes(snapshot, _modules_and_metrics(model))
        snapshot.keep_attribute(model, "_metric_attributes")
        _drop_new_graphs(snapshot, model)
        snapshot.keep_items(model._param_requires_grad_state)  # a step may fail between toggling an optimizer and back
        snapshot.on_restore(
            partial(object.__setattr__, model, "_param_requires_grad_state", model._param_requires_grad_state)
        )
        for parameter in filterfalse(is_lazy, model.parameters()):
            snapshot.keep_attribute(parameter, "requires_grad")
        if datamodule is not None and (state := _copy(datamodule.state_dict())):
            snapshot.on_restore(lambda: datamodule.load_state_dict(_copy(state)))
        # after the datamodule, which may load a state into a running loader
        loops = (trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop, trainer._active_loop)
        loaders = [loader for loop in loops for loader in getattr(loop._combined_loader, "flattened", ())]  # type: ignore[union-attr]
        _keep_data(snapshot, *loaders, are_iterated=True)
        _keep_data(snapshot, *vars(model).values(), *getattr(datamodule, "__dict__", {}).values())
        snapshot.keep_rng_state()

    def _keep_weights(self) -> None:
        trainer = self._trainer
        strategy = self._trainer.strategy
        model = self._trainer.lightning_module
        schedulers = [config.scheduler for config in strategy.lr_scheduler_configs]
        if any(map(_has_lazy_parameters, model.modules())):  # its buffers come into being with its weights
            _keep_forward_state(self._weights, model)
        _keep_weights(
            self._weights, model, (*strategy.optimizers, *strategy._lightning_optimizers, *schedulers, trainer.scaler)
        )
        for optimizer in strategy.optimizers:  # bitsandbytes lists its paged state in one list for the process
            if isinstance(paged := getattr(getattr(optimizer, "page_mng", None), "paged_tensors", None), list):
                self._weights.keep_items(paged)

    def _keep_custom_states(self) -> None:
        """Goes through ``state_dict()`` and the checkpoint hooks, wherever the user's code has a part in them."""
        trainer = self._trainer
        model = self._trainer.lightning_module
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for owner in (*trainer.optimizers, *schedulers, trainer.precision_plugin):
            if _has_custom_loading(owner):
                self._loads.append(partial(_load, owner.load_state_dict, self._freeze(owner.state_dict())))
        if is_overridden("on_load_checkpoint", model) or any(map(_has_custom_loading, model.modules())):
            with (
                _use_callbacks(trainer, []),
                _override_attributes(trainer.fit_loop, _exact=None),  # which has no state of the model's hooks
                _override_attributes(trainer.strategy, **_without_gathering(trainer)),
            ):
                checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
            self._loads.append(partial(_load, self._load_model, self._freeze(checkpoint)))

    def _load_model(self, checkpoint: dict[str, Any]) -> None:
        model = self._trainer.lightning_module
        call._call_lightning_module_hook(self._trainer, "on_load_checkpoint", checkpoint)
        if checkpoint["state_dict"]:
            with torch.inference_mode(False):
                model.load_state_dict(checkpoint["state_dict"], strict=False)

    def _freeze(self, state: Any) -> Callable[[], Any]:
        """Returns a function that gives a copy of ``state`` as it is now.

        No tensor is held on the accelerator.

        """
        trainer = self._trainer
        model = trainer.lightning_module
        states = (state for optimizer in trainer.optimizers for state in getattr(optimizer, "state", {}).values())
        live = [*model.parameters(), *model.buffers(), *(v for s in states if isinstance(s, dict) for v in s.values())]
        places = {_place(tensor) for tensor in live if isinstance(tensor, Tensor)} - {None}

        def freeze(value: Any) -> Callable[[], Any]:
            if isinstance(value, Tensor):
                if _place(value) is None or _place(value) in places:  # `restore` has restored its value by then
                    return lambda: value
                handle = self._store.put(value)
                like = value.to("meta")
                device = value.device
                return lambda: self._thaw(handle, torch.empty_like(like, device=device))
            if isinstance(value, dict):
                empty = copy(value)
                entries = {key: freeze(item) for key, item in value.items()}
                empty.clear()
                return lambda: _replace_items(copy(empty), [(key, item()) for key, item in entries.items()])
            if type(value) in (list, tuple):
                items = list(map(freeze, value))
                kind = type(value)
                return lambda: kind(item() for item in items)
            return partial(_copy, _copy(value))

        return freeze(state)

    def _thaw(self, handle: Any, tensor: Tensor) -> Tensor:
        self._store.get(handle, tensor)
        return tensor


def _without_gathering(trainer: "pl.Trainer") -> dict[str, Any]:
    """Returns overrides with which the strategy gathers no shards, since the snapshot holds those."""
    if _is_sharded(trainer):
        return {"lightning_module_state_dict": dict, "optimizer_state": lambda _: {}}
    if trainer.world_size == 1:
        return {}
    return {"optimizer_state": lambda each: {} if hasattr(each, "consolidate_state_dict") else each.state_dict()}


def _load(load: Callable[[Any], Any], state: Callable[[], Any]) -> None:
    load(state())


def _place(tensor: Tensor) -> Optional[tuple[Any, ...]]:
    return (tensor.data_ptr(), tensor.shape, tensor.dtype) if not is_lazy(tensor) and _is_plain(tensor) else None


def _copy(value: Any) -> Any:
    with suppress(Exception):  # such as a hyperparameter that is an open file
        return deepcopy(value)
    return value


def _has_custom_loading(owner: Any) -> bool:
    packages = ((getattr(method, "__module__", None) or "").split(".")[0] for method in _state_loaders(owner))
    has_hooks = _has_load_hooks(owner) and not (isinstance(owner, torch.nn.Module) and _has_lazy_parameters(owner))
    return has_hooks or any(package not in _KNOWN_PACKAGES for package in packages)


def _needs_checkpoint(trainer: "pl.Trainer") -> bool:
    return isinstance(trainer.strategy, (DeepSpeedStrategy, XLAStrategy, SingleDeviceXLAStrategy))


@contextmanager
def _restore_through_checkpoint(trainer: "pl.Trainer") -> Iterator[None]:
    """Restores weights, optimizers, schedulers and the precision plugin, and neither loops nor callbacks."""
    strategy = trainer.strategy
    connector = trainer._checkpoint_connector
    path = strategy.broadcast(os.path.join(trainer.default_root_dir, f".lr_find_{uuid.uuid4()}.ckpt"))
    with _use_callbacks(trainer, []):
        trainer.save_checkpoint(path, weights_only=False)
    try:
        yield
    finally:
        with _override_attributes(connector):
            connector.resume_start(path, weights_only=False)  # this process group has just written it
            connector.restore_model()
            connector.restore_precision_plugin_state()
            connector.restore_optimizers_and_schedulers()
        strategy.barrier()
        strategy.remove_checkpoint(path)


@contextmanager
def _preserve_device_rng(trainer: "pl.Trainer") -> Iterator[None]:
    """Keeps trials from advancing the accelerator's RNG.

    cuDNN's RNN dropout has a state of its own, which cannot be read. It advances with each call that has dropout, and
    is seeded anew after any ``set_state`` on the CUDA generator. So trials must do neither.

    """
    device = trainer.strategy.root_device
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else None
    with ExitStack() as stack:
        if generator is not None and hasattr(generator, "graphsafe_set_state"):  # from torch 2.4. It seeds nothing anew
            stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        else:
            stack.callback(_RNGState(device).restore)
        for module in trainer.lightning_module.modules() if generator is not None else ():
            if isinstance(module, torch.nn.RNNBase):
                stack.enter_context(_swap_attribute(module, "dropout", 0.0))
        yield
