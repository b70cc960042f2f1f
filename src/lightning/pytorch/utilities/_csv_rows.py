# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps the rows that a ``CSVLogger`` wrote up to a checkpoint, when the resumed run logs to the same folder."""

import csv
import os
import warnings
from typing import TYPE_CHECKING, Any, Optional

from lightning.fabric.loggers.csv_logs import CSVLogger, _ExperimentWriter

if TYPE_CHECKING:
    import lightning.pytorch as pl


def _csv_loggers(trainer: "pl.Trainer") -> list[CSVLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, CSVLogger) and trainer.is_global_zero]


def _read_rows(logger: CSVLogger) -> list[dict[str, Any]]:
    path = os.path.join(logger.log_dir, _ExperimentWriter.NAME_METRICS_FILE)
    if not logger._fs.isfile(path):
        return []
    with logger._fs.open(path, "r", newline="") as file:
        return list(csv.DictReader(file))


def _write_rows(logger: CSVLogger, rows: list[dict[str, Any]]) -> None:
    writer = logger.experiment
    if logger._fs.isfile(writer.metrics_file_path):
        logger._fs.rm_file(writer.metrics_file_path)
    writer.metrics = rows
    _ExperimentWriter.save(writer)


def _open_csv_logs(trainer: "pl.Trainer") -> None:
    """Starts the loggers, which delete their files as they start, and writes the rows back."""
    if not any(getattr(callback, "_keeps_csv_rows", False) for callback in trainer.callbacks):
        return
    for logger in _csv_loggers(trainer):
        if logger._experiment is None and (rows := _read_rows(logger)):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Experiment logs directory")
                _write_rows(logger, rows)


def _count_csv_rows(trainer: "pl.Trainer") -> list[int]:
    """Writes the rows that each logger still holds, and returns how many each file then has."""
    for logger in _csv_loggers(trainer):
        _ExperimentWriter.save(logger.experiment)
    return [len(_read_rows(logger)) for logger in _csv_loggers(trainer)]


def _drop_later_csv_rows(trainer: "pl.Trainer", counts: Optional[list[int]]) -> None:
    """Drops the rows that the resumed run is going to log again.

    Without ``counts``, those are told by their step.

    """
    loggers = _csv_loggers(trainer)
    step = trainer.fit_loop.epoch_loop._batches_that_stepped
    for index, logger in enumerate(loggers):
        _ExperimentWriter.save(logger.experiment)
        rows = _read_rows(logger)
        if counts is not None and len(counts) == len(loggers):
            _write_rows(logger, rows[: counts[index]])
        else:
            _write_rows(logger, [row for row in rows if float(row["step"] or step) < step])
