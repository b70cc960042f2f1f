# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs micro-batches on a sharded model, whose ranks take part in each other's forward and backward passes."""

from typing import Any

import torch
from typing_extensions import override

from lightning.pytorch.loops._micro_batches.attempt import _RunningBatch
from lightning.pytorch.loops._micro_batches.fixed import _FixedSizeRunner
from lightning.pytorch.loops._micro_batches.split import _MicroBatch
from lightning.pytorch.loops._micro_batches.stage import _Stage
from lightning.pytorch.loops._micro_batches.terms import _accumulators
from lightning.pytorch.loops._micro_batches.training import _WindowRunner
from lightning.pytorch.utilities._ranks.collectives import _mean_over_ranks


class _ShardedRunner(_FixedSizeRunner):
    """Has all ranks call the step equally often, and never repeats it."""

    def __init__(self, stage: _Stage) -> None:
        super().__init__(stage)
        stage.communicates = True
        stage.reads_terms = False  # FSDP is upset by a graph whose backward pass never runs

    @override
    def _is_curable(self, batch: _RunningBatch, error: Exception) -> bool:
        return False

    @override
    def _micro_batches(self, batch: _RunningBatch, is_split: bool) -> list[_MicroBatch]:
        micro_batches = super()._micro_batches(batch, is_split)
        strategy = self._trainer.strategy
        if len(set(strategy.all_gather(torch.tensor(len(micro_batches), device=strategy.root_device)).tolist())) > 1:
            raise ValueError(
                "The ranks of a sharded model split this batch into different numbers of micro-batches, and would wait"
                " for each other for ever. Give them batches of one size, for example with `drop_last=True`."
            )
        return micro_batches


class _ShardedWindowRunner(_WindowRunner):
    """Has each rank join each backward pass, since all of them reduce the gradients."""

    _reduces_in_backward = True

    @override
    def _held_gradients(self) -> dict[str, torch.Tensor]:
        return {}  # no batch runs again

    @override
    def _estimate_weight(self, batch: _RunningBatch) -> float:
        return _mean_over_ranks(self._trainer, [super()._estimate_weight(batch)])[0]

    @override
    def _add_gradients(self, output: Any, share: float, is_split: bool) -> None:
        if output is None:
            raise RuntimeError(
                "A sharded model's `training_step` cannot return `None`, since the ranks share its backward pass."
            )
        if not share:  # a mean over nothing is not a number, so zeros take the place of its gradients
            for node in _accumulators(output["loss"].grad_fn):
                node.register_prehook(
                    lambda gradients: tuple(g if g is None else torch.zeros_like(g) for g in gradients)
                )
        self._call_backward(output["loss"], share, is_split)
