# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Holds what one dataloader's batches have in common: the model's hooks, its state, and the warnings so far."""

import math
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from string import digits
from typing import Any, Optional, Union

from torchmetrics import Metric

import lightning.pytorch as pl
from lightning.pytorch.loops._micro_batches.outputs import _Joiner
from lightning.pytorch.loops._micro_batches.plans import _LevelPolicy, _SizePolicies
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._compat.torch import _count_hooks, _next_hook_id
from lightning.pytorch.utilities._free_names import _overrides
from lightning.pytorch.utilities._state.model import _step_tracker, _training_batch_norms
from lightning.pytorch.utilities._state.tracker import _State
from lightning.pytorch.utilities._state.walk import _LIGHTNING
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.warnings import MicroBatchWarning


@dataclass
class _StageState:
    """Holds what has been learned of one dataloader's batches, and so decides how the next ones run."""

    fixed: Optional[int]
    sizes: _SizePolicies
    ladder: _LevelPolicy = field(default_factory=_LevelPolicy)  # the levels that fit, under their name in checkpoints
    limit: Optional[int] = None  # of the latest batch's micro-batches, once memory has run out
    in_use: Optional[int] = None
    retries: int = 0
    reported: Optional[tuple[int, int]] = None  # the size and the retries that the loggers have got
    inner_samples: int = 0  # the most that a call of `in_parts` has had
    # these describe the step, and another run may have another one
    uses_in_parts: bool = False
    joiner: Optional[_Joiner] = None
    splits: int = 0  # how many batches have been split
    prefers_whole: bool = False  # a batch was not certain to give the same result in micro-batches
    counts_first: bool = False  # their shares are not those of their samples


class _Stage:
    """Holds what the steps of one dataloader have in common, for one call of ``fit``, ``validate`` and so on.

    Args:
        trainer: The running Trainer.
        name: Such as ``"train"`` or ``"val1"``.
        setting: The Trainer's ``micro_batch_size``.
        state: Outlasts this call.

    """

    def __init__(self, trainer: "pl.Trainer", name: str, setting: Union[int, str], state: _StageState) -> None:
        self.trainer = trainer
        self.name = name
        self.setting = setting
        self.state = state
        self.is_training = trainer.training
        self.reads_terms = trainer.training  # of the loss, from its graph
        self.communicates = False  # the step calls collectives
        self.inner_size: Any = state.fixed  # of the micro-batches in `in_parts`
        self.hook_id = _next_hook_id()  # as the batch began
        self.has_undone_hooks = False
        self._warned: set[str] = set()
        self.tracker = _step_tracker(trainer)

    def begin_pass(self) -> None:
        """Looks at the model again, since hooks may have changed it."""
        trainer = self.trainer
        kind = self.name.rstrip(digits).replace("val", "validation")
        data_hooks = trainer._data_connector._datahook_selector
        self.has_weights = _overrides(trainer.lightning_module, "micro_batch_weight") and not trainer.predicting
        self.has_start_hook = _has_hook(trainer, f"on_{kind}_batch_start")
        self.has_end_hook = _has_hook(trainer, f"on_{kind}_batch_end", "write_on_batch_end")
        self.has_zero_grad_hook = _has_hook(trainer, "on_before_zero_grad", "optimizer_zero_grad")
        self.has_backward_hook = _has_hook(trainer, "on_before_backward", "backward", "on_after_backward")
        self.has_before_transfer, self.has_after_transfer = (
            is_overridden(name, data_hooks.get_instance(name))  # type: ignore[union-attr]
            for name in ("on_before_batch_transfer", "on_after_batch_transfer")
        )
        vars(self).pop("metrics", None)
        tracker = _step_tracker(trainer)
        if list(map(id, tracker.roots.values())) != list(map(id, self.tracker.roots.values())):
            self.tracker = tracker

    @cached_property
    def metrics(self) -> list[Metric]:
        return [node.value for node in self.tracker.nodes() if isinstance(node.value, Metric)]

    @property
    def joiner(self) -> _Joiner:
        """Joins the values of micro-batches, and has no rules until the step has been checked."""
        if self.state.joiner is None:
            self.state.joiner = _Joiner({}, {}, can_reorder=False)
        return self.state.joiner

    @property
    def has_batch_norm(self) -> bool:
        return bool(_training_batch_norms(self.trainer.lightning_module.modules()))

    def restore(self, state: _State, with_generators: bool = True) -> set[str]:
        """Restores ``state``, and notes whether that has removed a hook.

        Returns what could not be restored.

        """
        model = self.trainer.lightning_module
        before = 0 if _next_hook_id() == self.hook_id else _count_hooks(model)
        lost = state.restore(with_generators)
        self.has_undone_hooks |= before > 0 and before > _count_hooks(model)
        return lost

    def weigh(self, batch: Any) -> float:
        weight = float(call._call_lightning_module_hook(self.trainer, "micro_batch_weight", batch))
        if not 0 <= weight < math.inf:
            raise ValueError(f"`micro_batch_weight` must return a finite number of at least 0, got {weight}.")
        return weight

    def is_new(self, key: str) -> bool:
        """Returns ``True`` the first time that it is called with ``key``."""
        is_new = key not in self._warned
        self._warned.add(key)
        return is_new

    def warn_once(self, message: str, category: type[Warning] = MicroBatchWarning) -> None:
        if self.is_new(message):
            warnings.warn(message, category, stacklevel=1)


def _has_hook(trainer: "pl.Trainer", *names: str) -> bool:
    """Returns whether the user's model or callbacks have one of these hooks."""
    hooks = (getattr(owner, name, None) for owner in (trainer.lightning_module, *trainer.callbacks) for name in names)
    return any(str(getattr(hook, "__module__", "")).partition(".")[0] != _LIGHTNING for hook in filter(None, hooks))
