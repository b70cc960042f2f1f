"""Everything that trials share with the real run, saved before them and put back after each."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch

from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch.tuner.data_state import _DataState
from lightning.pytorch.tuner.model_state import _ModelState
from lightning.pytorch.tuner.tensor_store import _TensorStore

if TYPE_CHECKING:
    import lightning.pytorch as pl


class _RandomState:
    """The global generators. Of the accelerators it reads this process's device only, which starts no other."""

    def __init__(self, device: torch.device) -> None:
        self._host, self._device = _collect_rng_states(include_cuda=False), device
        self._api: Any = None if device.type == "cpu" else getattr(torch, device.type, None)
        get_state = getattr(self._api, "get_rng_state", None)
        self._state = None if get_state is None else get_state(device)

    def restore(self) -> None:
        _set_rng_states(self._host)
        if self._state is not None:
            self._api.set_rng_state(self._state, self._device)


class _ResumeState:
    """The live loops, their fetchers and their iterators are not in here, because no trial touches them."""

    def __init__(self, trainer: "pl.Trainer", with_weights: bool = True) -> None:
        device = trainer.strategy.root_device
        self._random = _RandomState(device)
        self._datamodule = trainer.datamodule
        self._datamodule_state = deepcopy(self._datamodule.state_dict()) if self._datamodule is not None else None
        self._data = _DataState()
        fit_loop = trainer.fit_loop
        for loop in (fit_loop, fit_loop.epoch_loop.val_loop, trainer._active_loop):
            for loader in getattr(getattr(loop, "_combined_loader", None), "flattened", ()):
                self._data.add(loader, is_iterated=True)
        self._data.add_attributes_of(self._datamodule)
        self._data.add_attributes_of(trainer.lightning_module)
        self._store = _TensorStore(device, trainer.default_root_dir, trainer.num_devices)
        try:
            self._model = _ModelState(trainer, self._store, with_weights)
        except BaseException:
            self._store.close()
            raise

    def restore(self) -> None:
        self._model.restore()
        if self._datamodule_state:
            self._datamodule.load_state_dict(deepcopy(self._datamodule_state))
        self._data.restore()  # after the datamodule, which may have loaded a state into a running loader
        self._random.restore()

    def close(self) -> None:
        self._store.close()
