# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Real signals to real processes, which find each other as under `torchrun`."""

import multiprocessing
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch

from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(linux_only=True)
DEADLINE = 20


def last_steps(tmp_path, ranks, number, receivers, hook, step, is_slurm=False):
    """Returns the step at which each rank ended and whether it was by SIGTERM, or `None` for a rank that hangs."""
    context = multiprocessing.get_context("fork")
    port = str(find_free_network_port())
    ends = context.Manager().list([None] * ranks)

    def send(trainer, *_):
        if trainer.global_step == step and trainer.global_rank in receivers:
            os.kill(os.getpid(), number)

    def run(rank):
        os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        if is_slurm:
            os.environ.update(
                SLURM_NTASKS=str(ranks), SLURM_NTASKS_PER_NODE=str(ranks), SLURM_JOB_ID="7", SLURM_NODEID="0"
            )
            os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
        trainer = Trainer(
            default_root_dir=tmp_path,
            accelerator="cpu",
            devices=ranks,
            strategy=DDPStrategy(timeout=timedelta(seconds=DEADLINE / 2)),
            plugins=[SLURMEnvironment()] if is_slurm else [],
            callbacks=LambdaCallback(**{hook: send}),
            max_epochs=2,
            limit_train_batches=4,
            limit_val_batches=3,
            barebones=True,
        )
        with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", side_effect=requeue):
            try:
                trainer.fit(BoringModel())
                ends[rank] = (trainer.global_step, False)
            except SIGTERMException:
                ends[rank] = (trainer.global_step, True)

    def requeue(command):
        with open(tmp_path / "requeued", "a") as file:
            print(*command, file=file)
        return 0

    processes = [context.Process(target=run, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + DEADLINE
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
    return list(ends)


@pytest.mark.parametrize(
    ("ranks", "receivers", "hook", "step", "last_step"),
    [
        (2, [1], "on_train_batch_start", 1, 2),
        (2, [0], "on_before_backward", 1, 2),
        (3, [0, 1, 2], "on_after_backward", 3, 4),
        (3, [2], "on_validation_batch_start", 4, 4),
    ],
)
def test_all_ranks_stop_at_the_same_step_after_sigterm(tmp_path, ranks, receivers, hook, step, last_step):
    assert last_steps(tmp_path, ranks, signal.SIGTERM, receivers, hook, step) == [(last_step, True)] * ranks


@pytest.mark.parametrize(("ranks", "receivers"), [(1, [0]), (2, [1]), (2, [0, 1])])
def test_requeue_signal_saves_once_between_two_batches(tmp_path, ranks, receivers):
    ends = last_steps(tmp_path, ranks, signal.SIGUSR1, receivers, "on_before_backward", 1, is_slurm=True)
    assert ends == [(8, False)] * ranks
    assert (tmp_path / "requeued").read_text() == "scontrol requeue 7\n"
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt", weights_only=True)["global_step"] == 2
