# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps in checkpoints which parameters a finetuning callback has made trainable."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities._compat.torch import _is_batch_norm
from lightning.pytorch.utilities._state.records import _dump_record, _load_record

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KEY = "finetuning"


@dataclass
class _FinetuningRecord:
    requires_grad: dict[str, bool]


class _TrainableParameters:
    """Tracks which parameters are trainable.

    Parameters in a group that was added to an optimizer are assumed to be, so a checkpoint lists only the exceptions.

    """

    def __init__(self) -> None:
        self._at_start: dict[str, bool] = {}
        self._groups_at_start: list[int] = []
        self._saved: dict[str, bool] = {}

    def note_start(self, trainer: "pl.Trainer") -> None:
        self._at_start = {name: p.requires_grad for name, p in trainer.lightning_module.named_parameters()}
        self._groups_at_start = [len(optimizer.param_groups) for optimizer in trainer.optimizers]

    def _expected(self, trainer: "pl.Trainer") -> dict[str, bool]:
        groups = (
            g
            for optimizer, count in zip(trainer.optimizers, self._groups_at_start)
            for g in optimizer.param_groups[count:]
        )
        added = {id(parameter) for group in groups for parameter in group["params"]}
        parameters = trainer.lightning_module.named_parameters()
        return {name: self._at_start.get(name, p.requires_grad) or id(p) in added for name, p in parameters}

    def save(self, trainer: "pl.Trainer", checkpoint: dict[str, Any]) -> None:
        expected = self._expected(trainer)
        parameters = trainer.lightning_module.named_parameters()
        if changed := {name: p.requires_grad for name, p in parameters if p.requires_grad != expected[name]}:
            checkpoint[_KEY] = _dump_record(_FinetuningRecord(changed))

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._saved = (
            _load_record(_FinetuningRecord, checkpoint[_KEY], _KEY).requires_grad if _KEY in checkpoint else {}
        )

    def restore(self, trainer: "pl.Trainer") -> None:
        """Sets ``requires_grad`` as it was, once the optimizers have their groups back."""
        flags = {**self._expected(trainer), **self._saved}
        for name, parameter in trainer.lightning_module.named_parameters():
            if parameter.requires_grad != flags[name]:
                parameter.requires_grad = flags[name]
                module = trainer.lightning_module.get_submodule(name.rpartition(".")[0])
                if _is_batch_norm(module):
                    module.track_running_stats = flags[name]  # type: ignore[assignment]
