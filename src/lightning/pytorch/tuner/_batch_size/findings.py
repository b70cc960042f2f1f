# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tells the user what the trials showed besides the answer."""

from lightning.pytorch.tuner._batch_size.options import _SearchOptions
from lightning.pytorch.tuner._batch_size.shapes import _Shapes
from lightning.pytorch.tuner._batch_size.trial import _Result
from lightning.pytorch.tuner.report import TOO_FEW_SAMPLES, BatchSizeReport
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


def _explain_failure(results: list[_Result], options: _SearchOptions) -> None:
    if results[-1].ambiguous_error is not None:
        raise results[-1].ambiguous_error
    if results[-1].outcome == TOO_FEW_SAMPLES:
        raise MisconfigurationException(
            "A trial ran no batch, even at batch size 1. Make sure that the dataloader yields data every time that its"
            " hook is called."
        )
    rank_zero_warn(
        f"No batch size fits in memory, not even 1, so `{options.batch_arg_name}` is left as it was. Try a smaller"
        " model or smaller samples, lower `precision`, activation checkpointing, or a device with more free memory."
    )


def _warn_about_data(report: BatchSizeReport, results: list[_Result], options: _SearchOptions) -> None:
    ran = {trial.batch_size: result for trial, result in zip(report.trials, results) if any(result.loader_sizes)}
    real_sizes = {result.loader_sizes for result in ran.values()}
    if len(real_sizes) == 1 and not set(ran) <= set(sizes := next(iter(real_sizes))):
        rank_zero_warn(
            f"The dataloader seems to ignore `{options.batch_arg_name}`: its batch size was {next(filter(None, sizes))}"
            " in every trial, so the result says nothing about memory. Build it from that attribute each time that its"
            " hook is called, or name the right one in `batch_arg_name`."
        )
    # between trials, only the fields that lead with the batch size can be compared
    across = {
        tuple(shape[1:] for shape in shapes if shape[0] == size) for size, r in ran.items() for shapes in r.shapes
    }
    varies = any(len(result.shapes) > 1 for result in results) or _differ_alike(across)
    if varies and options.worst_case is None:
        rank_zero_warn(
            "The shapes of the batches varied during the search, so a heavier batch than those tried may not fit. Pass"
            " `worst_case=`, a function that builds the heaviest batch of a given size."
        )


def _differ_alike(signatures: set[_Shapes]) -> bool:
    """Whether two of them have the same fields in other shapes.

    One with other fields has matched a size by chance.

    """
    layouts = [tuple(map(len, signature)) for signature in signatures]
    return len(set(layouts)) < len(layouts)
