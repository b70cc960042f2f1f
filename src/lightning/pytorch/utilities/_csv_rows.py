# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps the rows that a ``CSVLogger`` wrote up to a checkpoint, when the resumed run logs to the same folder."""

import csv
import locale
import os
import warnings
from typing import TYPE_CHECKING, Callable

from fsspec.implementations.local import LocalFileSystem

from lightning.fabric.loggers.csv_logs import CSVLogger, _ExperimentWriter

if TYPE_CHECKING:
    import lightning.pytorch as pl


def _csv_writers(trainer: "pl.Trainer") -> list[_ExperimentWriter]:
    writers = (logger.experiment for logger in trainer.loggers if isinstance(logger, CSVLogger))
    return [writer for writer in writers if isinstance(writer, _ExperimentWriter)]  # which only rank 0 has


def _reopen_csv_files(trainer: "pl.Trainer") -> list[_ExperimentWriter]:
    """Has each logger go on with the file that it set aside as it started, and returns the writers that had one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory")
        writers = [writer for writer in _csv_writers(trainer) if writer._fs.isfile(writer._earlier_file_path)]
    for writer in writers:
        writer._fs.mv(writer._earlier_file_path, writer.metrics_file_path)
        _cut_rows(writer, lambda index, row: False)
    return writers


def _drop_repeated_rows(trainer: "pl.Trainer", writers: list[_ExperimentWriter]) -> None:
    """Drops the rows of the steps after the checkpoint, which the resumed run is going to log again."""
    loop = trainer.fit_loop.epoch_loop
    is_automatic = trainer.lightning_module.automatic_optimization
    steps = loop.global_step if is_automatic else loop.batch_progress.total.processed
    for writer in writers:
        # a row without an epoch counts something else in its `step`, such as validation batches
        _cut_rows(writer, lambda index, row: bool(row.get("epoch")) and float(row["step"]) >= steps)


def _cut_rows(writer: _ExperimentWriter, is_past_the_end: Callable[[int, dict[str, str]], bool]) -> None:
    """Ends the file before the first row that is past the end, or that a kill has cut short."""
    fs = writer._fs
    path = fs._strip_protocol(writer.metrics_file_path)
    if not fs.isfile(path):
        return
    lines = [line for line in fs.cat_file(path).splitlines(keepends=True) if line.endswith(b"\n")]
    encoding = locale.getpreferredencoding(False)
    reader = csv.DictReader(line.decode(encoding) for line in lines)
    writer.metrics_keys = list(reader.fieldnames or [])
    writer._saved_rows = 0
    end = reader.line_num
    for row in reader:
        if is_past_the_end(writer._saved_rows, row):
            break
        writer._saved_rows += 1
        end = reader.line_num
    if not lines:
        fs.rm_file(path)
    elif isinstance(fs, LocalFileSystem):
        os.truncate(path, sum(map(len, lines[:end])))
    else:
        fs.pipe_file(path, b"".join(lines[:end]))
