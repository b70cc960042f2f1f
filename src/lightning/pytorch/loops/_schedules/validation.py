# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Validation every so many optimizer steps, and what other code needs to know of the schedule."""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Optional

from lightning.pytorch.utilities._records import _dump_record, _load_record
from lightning.pytorch.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

_KEY = "validation_schedule"
_VALIDATED_KEY = "validated"
_DURATION_KEYS = ("weeks", "days", "hours", "minutes", "seconds", "milliseconds", "microseconds")


def _parse_step_interval(interval: Any, check_val_every_n_epoch: Optional[int]) -> Optional[int]:
    """Returns the ``N`` of ``val_check_interval={"steps": N}``, and ``None`` for every other kind of interval."""
    if not isinstance(interval, dict):
        return None
    if unknown := [key for key in interval if key != "steps" and key not in _DURATION_KEYS]:
        raise MisconfigurationException(
            f"`val_check_interval={interval!r}` has the unknown key {unknown[0]!r}. Use 'steps' for optimizer steps, or"
            f" any of {_DURATION_KEYS} for a duration."
        )
    if "steps" not in interval:
        return None
    steps = interval["steps"]
    if len(interval) > 1:
        raise MisconfigurationException(
            f"`val_check_interval={interval!r}` mixes 'steps' with other keys. Pass either steps or a duration."
        )
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 1:
        raise MisconfigurationException(f"The 'steps' in `val_check_interval={interval!r}` must be a positive int.")
    if check_val_every_n_epoch not in (None, 1):
        raise MisconfigurationException(
            f"`val_check_interval={interval!r}` counts steps across epochs, so it cannot be combined with"
            f" `check_val_every_n_epoch={check_val_every_n_epoch}`. Remove `check_val_every_n_epoch`."
        )
    return int(steps)


def _crossed(before: int, after: int, interval: int) -> bool:
    """Returns whether a multiple of ``interval`` lies in ``(before, after]``."""
    return after // interval > before // interval


def _is_due_by_steps(loop: "_TrainingEpochLoop", interval: int) -> bool:
    step = loop.global_step
    step_before = loop._step_before_batch
    if step_before is None:  # the batch ran before the checkpoint was saved
        step_before = step if loop._should_accumulate() else max(step - 1, 0)
    return _crossed(step_before, step, interval)


def _counts_across_epochs(trainer: "pl.Trainer") -> bool:
    return trainer.check_val_every_n_epoch is None and isinstance(trainer.val_check_interval, int)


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
