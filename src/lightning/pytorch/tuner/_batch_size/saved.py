# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps in checkpoints a batch size that the resumed program would not come to by itself."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Optional

from lightning.pytorch.tuner._trial.hyperparameters import _set_initial_hyperparameter
from lightning.pytorch.tuner.report import BatchSizeReport
from lightning.pytorch.utilities._batches.size import _BatchSizeSetting
from lightning.pytorch.utilities._state.records import _dump_record, _load_record

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KEY = "batch_size_finder"


@dataclass
class _FinderResult:
    """Holds the result of one finder."""

    batch_size: int
    accumulate_grad_batches: Optional[int]
    window_start: int


@dataclass
class _FinderRecord:
    """Describes the checkpoint key ``batch_size_finder``."""

    answers: dict[str, _FinderResult]  # by `batch_arg_name`


def _read_answers(checkpoint: dict[str, Any]) -> dict[str, _FinderResult]:
    return _load_record(_FinderRecord, checkpoint[_KEY], _KEY).answers if _KEY in checkpoint else {}


class _SavedResult:
    """Saves a finder's result in checkpoints, and applies it on resuming."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_needed = False
        self._accumulation: Optional[int] = None

    def note(self, trainer: "pl.Trainer", report: BatchSizeReport) -> None:
        """Notes whether checkpoints need this result, before it is applied.

        Without ``ExactResume``, a search in ``on_fit_start`` runs again on resuming, so its plain answer is not saved.

        """
        if report.batch_size is None or trainer.state.fn != "fit":
            return
        is_plain = report.accumulate_grad_batches is None and trainer.fit_loop._exact is None
        if is_plain and set(_BatchSizeSetting(trainer, self._name).values()) == {report.batch_size}:
            return  # it changes nothing
        self._is_needed = not is_plain or trainer.lightning_module._current_fx_name != "on_fit_start"
        self._accumulation = report.accumulate_grad_batches

    def save(self, trainer: "pl.Trainer", checkpoint: dict[str, Any]) -> None:
        if not self._is_needed or trainer.state.fn != "fit":
            return
        loop = trainer.fit_loop.epoch_loop
        start = loop.batch_progress.current.ready if loop._accumulated_batches_reached() else loop._window.start
        size = int(_BatchSizeSetting(trainer, self._name).values()[-1])
        answers = {**_read_answers(checkpoint), self._name: _FinderResult(size, self._accumulation, start)}
        checkpoint[_KEY] = _dump_record(_FinderRecord(answers))

    def load(self, trainer: "pl.Trainer", checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or (answer := _read_answers(checkpoint).get(self._name)) is None:
            return
        self._is_needed = True
        self._accumulation = answer.accumulate_grad_batches
        _BatchSizeSetting(trainer, self._name).set(answer.batch_size)
        _set_initial_hyperparameter((trainer.lightning_module, trainer.datamodule), self._name, answer.batch_size)
        trainer.fit_loop._reloader.request(train=True, val=True, accumulation=self._accumulation)
        if self._accumulation is not None:
            trainer.fit_loop.epoch_loop._window.start = answer.window_start

    def resumed_size(self, trainer: "pl.Trainer") -> Optional[int]:
        """Returns the size with which ``ExactResume`` continues, in place of another search at the start of the
        fit."""
        exact = trainer.fit_loop._exact
        answer = None if exact is None else _read_answers(exact.checkpoint).get(self._name)
        return None if answer is None else answer.batch_size
