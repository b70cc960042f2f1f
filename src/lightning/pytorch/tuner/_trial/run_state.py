# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Everything that trials share with the real run."""

from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._snapshot.data import _keep_data
from lightning.pytorch.utilities._snapshot.model import (
    _drop_new_graphs,
    _has_lazy_parameters,
    _keep_forward_state,
    _keep_weights,
    _modules,
)
from lightning.pytorch.utilities._snapshot.snapshot import _refill, _Snapshot, _swapped
from lightning.pytorch.utilities._snapshot.tensor_store import _is_plain, _TensorStore
from lightning.pytorch.utilities.model_helpers import is_overridden

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KNOWN_PACKAGES = ("torch", "torchmetrics", "lightning", "pytorch_lightning")  # their state is all in their attributes


class _RunState:
    """The live loops, their fetchers and their iterators are not in here, because no trial touches them.

    Args:
        trainer: A Trainer that is inside a hook.
        store: Where the values of tensors go.
        with_weights: ``False`` leaves the weights and the optimizers for the caller to put back.

    """

    def __init__(self, trainer: "pl.Trainer", store: _TensorStore, with_weights: bool = True) -> None:
        self._trainer, self._store = trainer, store
        self._surroundings, self._weights = _Snapshot(self._store), _Snapshot(self._store)
        self._loads: list[Callable[[], Any]] = []
        self._keep_surroundings(with_weights)
        if with_weights:
            self._keep_weights()
            self._ask_for_states()
            self._surroundings.restore()  # asking a loader for its state may have started it

    def restore(self, with_weights: bool) -> None:
        """Puts back what is needed between two trials."""
        if with_weights:
            self._weights.restore()
        self._surroundings.restore()

    def restore_all(self) -> None:
        self.restore(with_weights=True)
        for load in self._loads:
            load()
        if self._loads:  # loading replaces objects that others refer to, and may reset a running loader
            self.restore(with_weights=True)

    def _keep_surroundings(self, with_buffers: bool) -> None:
        trainer, snapshot = self._trainer, self._surroundings
        model, datamodule = trainer.lightning_module, trainer.datamodule
        _keep_forward_state(snapshot, model, with_buffers and not any(map(_has_lazy_parameters, model.modules())))
        for module in _modules(model):
            snapshot.keep_attribute(module, "training")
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
        loaders = [part for loop in loops for part in getattr(loop._combined_loader, "flattened", ())]  # type: ignore[union-attr]
        _keep_data(snapshot, *loaders, are_iterated=True)
        _keep_data(snapshot, *vars(model).values(), *getattr(datamodule, "__dict__", {}).values())
        snapshot.keep_random_state()

    def _keep_weights(self) -> None:
        trainer, strategy, model = self._trainer, self._trainer.strategy, self._trainer.lightning_module
        schedulers = [config.scheduler for config in strategy.lr_scheduler_configs]
        if any(map(_has_lazy_parameters, model.modules())):  # its buffers come into being with its weights
            _keep_forward_state(self._weights, model)
        _keep_weights(
            self._weights, model, (*strategy.optimizers, *strategy._lightning_optimizers, *schedulers, trainer.scaler)
        )
        for optimizer in strategy.optimizers:  # bitsandbytes lists its paged state in one list for the process
            if isinstance(paged := getattr(getattr(optimizer, "page_mng", None), "paged_tensors", None), list):
                self._weights.keep_items(paged)

    def _ask_for_states(self) -> None:
        """Goes through ``state_dict()`` and the checkpoint hooks, wherever the user's code has a part in them."""
        trainer, model = self._trainer, self._trainer.lightning_module
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for owner in (*trainer.optimizers, *schedulers, trainer.precision_plugin):
            if _loads_in_its_own_way(owner):
                self._loads.append(partial(_load, owner.load_state_dict, self._freeze(owner.state_dict())))
        if is_overridden("on_load_checkpoint", model) or any(map(_loads_in_its_own_way, model.modules())):
            with (
                _swapped(trainer, callbacks=[]),
                _swapped(trainer.fit_loop._position, exact=None, was_reloaded=False),  # these would run the samplers on
                _swapped(trainer.strategy, **_without_gathering(trainer)),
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
                if _place(value) is None or _place(value) in places:  # `restore` has put its value back by then
                    return lambda: value
                handle, like, device = self._store.put(value), value.to("meta"), value.device
                return lambda: self._thaw(handle, torch.empty_like(like, device=device))
            if isinstance(value, dict):
                empty, entries = copy(value), {key: freeze(item) for key, item in value.items()}
                empty.clear()
                return lambda: _refill(copy(empty), {key: item() for key, item in entries.items()})
            if type(value) in (list, tuple):
                items, kind = list(map(freeze, value)), type(value)
                return lambda: kind(item() for item in items)
            return partial(_copy, _copy(value))

        return freeze(state)

    def _thaw(self, handle: Any, tensor: Tensor) -> Tensor:
        self._store.get(handle, tensor)
        return tensor


def _without_gathering(trainer: "pl.Trainer") -> dict[str, Any]:
    """The snapshot holds the shards, so the checkpoint hooks are shown no state that would have to be gathered."""
    if isinstance(trainer.strategy, (FSDPStrategy, ModelParallelStrategy)):
        return {"lightning_module_state_dict": dict, "optimizer_state": lambda _: {}}
    return (
        {"optimizer_state": lambda o: {} if hasattr(o, "consolidate_state_dict") else o.state_dict()}
        if trainer.world_size > 1
        else {}
    )


def _load(load: Callable[[Any], Any], state: Callable[[], Any]) -> None:
    load(state())


def _place(tensor: Tensor) -> Optional[tuple[Any, ...]]:
    return (tensor.data_ptr(), tensor.shape, tensor.dtype) if not is_lazy(tensor) and _is_plain(tensor) else None


def _copy(value: Any) -> Any:
    with suppress(Exception):  # such as a hyperparameter that is an open file
        return deepcopy(value)
    return value


def _loads_in_its_own_way(owner: Any) -> bool:
    methods = (getattr(owner, name, None) for name in ("load_state_dict", "_load_from_state_dict"))
    hooks = (hooks for name, hooks in vars(owner).items() if "load_state_dict_p" in name)  # torch's pre and post hooks
    packages = ((getattr(method, "__module__", None) or "").split(".")[0] for method in methods if method is not None)
    has_hooks = any(hooks) and not (isinstance(owner, torch.nn.Module) and _has_lazy_parameters(owner))
    return has_hooks or any(package not in _KNOWN_PACKAGES for package in packages)
