# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Changes the batch size at given optimizer steps."""

from collections.abc import Mapping
from typing import Any, Optional

from typing_extensions import override

import lightning.pytorch as pl
from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.loops._data.record import _IndexedPlace
from lightning.pytorch.utilities._arguments import _is_int
from lightning.pytorch.utilities._batches.size import _BatchSizeSetting
from lightning.pytorch.utilities.exceptions import MisconfigurationException


class BatchSizeScheduler(Callback):
    """Sets the batch size from given values of ``global_step`` on, also in the middle of an epoch.

    The epoch continues with the samples that it has not seen, as with
    :meth:`~lightning.pytorch.trainer.trainer.Trainer.reload_dataloaders`. The validation dataloaders are reloaded too.

    Args:
        schedule: Maps a ``global_step`` to the batch size from that step on. Before the first entry, the batch size
            is left as it is.
        batch_arg_name: The attribute that ``train_dataloader()`` reads the batch size from. It may be on the model,
            the datamodule, or the ``hparams`` of either. Dataloaders that are passed to ``fit`` need none.

    Raises:
        ValueError:
            If ``schedule`` is not a non-empty mapping from non-negative ints to positive ints.

    Example::

        trainer = Trainer(callbacks=[BatchSizeScheduler({0: 256, 2000: 64})])

    """

    def __init__(self, schedule: dict[int, int], batch_arg_name: str = "batch_size") -> None:
        if not isinstance(schedule, Mapping) or not schedule:
            raise ValueError(
                f"`schedule` must map steps to batch sizes, as in `{{0: 256, 2000: 64}}`, got {schedule!r}."
            )
        for step, size in schedule.items():
            if not _is_int(step) or step < 0:
                raise ValueError(f"The steps in `schedule` must be non-negative ints, got {step!r}.")
            if not _is_int(size) or size < 1:
                raise ValueError(f"The batch sizes in `schedule` must be positive ints, got {size!r} at step {step}.")
        self.schedule = {int(step): int(size) for step, size in sorted(schedule.items())}
        self.batch_arg_name = batch_arg_name

    @override
    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        trainer.fit_loop._position.records_order |= stage == "fit"
        if stage == "fit" and _BatchSizeSetting(trainer, self.batch_arg_name).exists:  # the model's `setup` is to come
            self._follow(trainer, trainer.global_step)

    @override
    def on_load_checkpoint(
        self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            self._follow(trainer, checkpoint["global_step"])

    @override
    def on_train_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        self._follow(trainer, trainer.global_step)
        loop = trainer.fit_loop
        # a loader without `len()` is read ahead, so a reload needs the state that it had a batch earlier
        loop._position.states.takes_every_state |= loop.max_batches == float("inf")
        places = loop._position.places() if loop._reloader.has_reloaded else []
        size = self._size_at(trainer.global_step)
        sizes = {place.batch_size for place in places if isinstance(place, _IndexedPlace) and not place.holds_batches}
        if size is not None and sizes - {size}:
            # the resumed epoch has the checkpoint's batch size, which may predate this step's entry
            loop._reloader.request(train=True, val=False)

    @override
    def on_train_batch_end(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", *_: Any) -> None:
        self._follow(trainer, trainer.global_step)

    def _size_at(self, global_step: int) -> Optional[int]:
        return next((size for step, size in reversed(self.schedule.items()) if step <= global_step), None)

    def _follow(self, trainer: "pl.Trainer", global_step: int) -> None:
        name = self.batch_arg_name
        if not (setting := _BatchSizeSetting(trainer, name)).exists:
            raise MisconfigurationException(
                f"`BatchSizeScheduler` found no `{name}` on the model, the datamodule or their `hparams`. Define it and"
                " use it in `train_dataloader()`, or pass the attribute's name as `batch_arg_name`."
            )
        size = self._size_at(global_step)
        if size is not None and any(value != size for value in setting.values()):
            setting.set(size)
            trainer.fit_loop._reloader.request(train=True, val=True)
