# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The checkpoint key ``batch_size_finder``: a size that the resumed program would not come to by itself."""

from typing import TYPE_CHECKING, Any, Optional

from lightning.pytorch.loops._data.batch_size import _BatchSizeSetting
from lightning.pytorch.tuner._trial.hyperparameters import _set_initial_hyperparameter
from lightning.pytorch.tuner.report import BatchSizeReport
from lightning.pytorch.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    import lightning.pytorch as pl

_KEY, _VERSION = "batch_size_finder", 1


class _SavedAnswer:
    def __init__(self, name: str) -> None:
        self._name = name
        self._answer: Optional[dict[str, Any]] = None

    def note(self, trainer: "pl.Trainer", report: BatchSizeReport) -> None:
        """Called before the answer is applied.

        A search in ``on_fit_start`` runs again on resuming, so its plain answer is not saved.

        """
        if report.batch_size is None or trainer.state.fn != "fit":
            return
        if report.accumulate_grad_batches is None and set(_BatchSizeSetting(trainer, self._name).values()) == {
            report.batch_size
        }:
            return  # it changes nothing
        is_repeated = trainer.lightning_module._current_fx_name == "on_fit_start"
        answer = {"accumulate_grad_batches": report.accumulate_grad_batches}
        self._answer = None if is_repeated and report.accumulate_grad_batches is None else answer

    def save(self, trainer: "pl.Trainer", checkpoint: dict[str, Any]) -> None:
        if self._answer is None or trainer.state.fn != "fit":
            return
        loop = trainer.fit_loop.epoch_loop
        start = loop.batch_progress.current.ready if loop._accumulated_batches_reached() else loop._window_start
        size = int(_BatchSizeSetting(trainer, self._name).values()[-1])
        answers = checkpoint.setdefault(_KEY, {"version": _VERSION, "answers": {}})["answers"]
        answers[self._name] = {**self._answer, "batch_size": size, "window_start": start}

    def load(self, trainer: "pl.Trainer", checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(_KEY, {"version": _VERSION, "answers": {}})
        if saved["version"] > _VERSION:
            raise MisconfigurationException(
                f"The checkpoint's `{_KEY}` has a newer format. Upgrade Lightning to load it."
            )
        if trainer.state.fn == "fit" and (answer := saved["answers"].get(self._name)) is not None:
            accumulation = answer["accumulate_grad_batches"]
            self._answer = {"accumulate_grad_batches": accumulation}
            _BatchSizeSetting(trainer, self._name).set(answer["batch_size"])
            _set_initial_hyperparameter(
                (trainer.lightning_module, trainer.datamodule), self._name, answer["batch_size"]
            )
            trainer.fit_loop._reloader.request(train=True, val=True, accumulation=accumulation)
            if accumulation is not None:
                trainer.fit_loop.epoch_loop._window_start = answer["window_start"]
