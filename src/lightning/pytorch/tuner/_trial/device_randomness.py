# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps trials from moving the accelerator's random state on.

cuDNN's RNN dropout has a state of its own, which cannot be read. It moves on with each call that has dropout, and is
seeded anew after any ``set_state`` on the CUDA generator. So trials must do neither.

"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch

from lightning.pytorch.utilities._snapshot.generators import _RandomState

if TYPE_CHECKING:
    import lightning.pytorch as pl


@contextmanager
def _device_randomness_set_aside(trainer: "pl.Trainer") -> Iterator[None]:
    device = trainer.strategy.root_device
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else None
    with ExitStack() as stack:
        if generator is not None and hasattr(generator, "graphsafe_set_state"):  # from torch 2.4. It seeds nothing anew
            stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        else:
            stack.callback(_RandomState(device).restore)
        for module in trainer.lightning_module.modules() if generator is not None else ():
            if isinstance(module, torch.nn.RNNBase):
                stack.callback(setattr, module, "dropout", module.dropout)
                module.dropout = 0.0
        yield
