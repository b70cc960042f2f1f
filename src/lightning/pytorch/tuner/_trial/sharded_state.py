# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves weights and optimizers that only their strategy knows how to reach."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    SingleDeviceXLAStrategy,
    XLAStrategy,
)
from lightning.pytorch.utilities._snapshot.snapshot import _swapped

if TYPE_CHECKING:
    import lightning.pytorch as pl


def _needs_checkpoint(trainer: "pl.Trainer") -> bool:
    return isinstance(trainer.strategy, (DeepSpeedStrategy, XLAStrategy, SingleDeviceXLAStrategy))


@contextmanager
def _kept_in_checkpoint(trainer: "pl.Trainer") -> Iterator[None]:
    """Restores weights, optimizers, schedulers and the precision plugin, and neither loops nor callbacks."""
    strategy, connector = trainer.strategy, trainer._checkpoint_connector
    path = strategy.broadcast(os.path.join(trainer.default_root_dir, f".lr_find_{uuid.uuid4()}.ckpt"))
    with _swapped(trainer, callbacks=[]):
        trainer.save_checkpoint(path, weights_only=False)
    try:
        yield
    finally:
        with _swapped(connector):
            connector.resume_start(path, weights_only=False)  # this process group has just written it
            connector.restore_model()
            connector.restore_precision_plugin_state()
            connector.restore_optimizers_and_schedulers()
        strategy.barrier()
        strategy.remove_checkpoint(path)
