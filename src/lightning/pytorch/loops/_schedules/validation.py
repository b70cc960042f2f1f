# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves and loads what a resumed run needs to tell whether validation is due."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Optional

from lightning.pytorch.utilities._state.records import _dump_record, _load_record

if TYPE_CHECKING:
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

_KEY = "validation_schedule"
_VALIDATED_KEY = "validated"


@dataclass
class _ScheduleRecord:
    """Describes the checkpoint key ``validation_schedule``."""

    step_before_batch: Optional[int]


def _schedule_state(loop: "_TrainingEpochLoop") -> dict[str, Any]:
    """Returns what a checkpoint needs to tell whether validation is due.

    Only a manual step can move ``global_step`` by several.

    """
    trainer = loop.trainer
    if trainer._val_check_step_interval is None or getattr(trainer.lightning_module, "automatic_optimization", True):
        return {}
    return {_KEY: _dump_record(_ScheduleRecord(loop._step_before_batch))}


def _saved_step_before_batch(loop_state: dict[str, Any]) -> Optional[int]:
    return _load_record(_ScheduleRecord, loop_state[_KEY], _KEY).step_before_batch if _KEY in loop_state else None


@dataclass
class _ValidatedRecord:
    """Describes the checkpoint key ``validated``."""

    step: Optional[int]  # the `global_step` of the latest validation run


def _saved_validated_step(loop_state: dict[str, Any]) -> Optional[int]:
    if _VALIDATED_KEY not in loop_state:
        return None
    return _load_record(_ValidatedRecord, loop_state[_VALIDATED_KEY], _VALIDATED_KEY).step
