# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the sender of a signal")


def fit(loader, **hooks):
    trainer = Trainer(
        accelerator="cpu", max_epochs=1, barebones=True, limit_val_batches=0, callbacks=LambdaCallback(**hooks)
    )
    trainer.fit(BoringModel(), loader)
    return trainer


def outcome_of(function):
    """Runs ``function`` in a process group of its own, as torchrun runs a rank."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        os.setpgrp()
        try:
            sender.send(function())
        except BaseException as error:
            sender.send(type(error).__name__)

    process = context.Process(target=run)
    process.start()
    try:
        return receiver.recv() if receiver.poll(100) else "no end"
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def terminate_from_outside(*_):
    workers = " ".join(str(worker.pid) for worker in multiprocessing.active_children())
    subprocess.run(["sh", "-c", f"kill -TERM {workers}"], check=bool(workers))


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_outlive_a_sigterm_from_outside(method):
    loader = DataLoader(torch.zeros(20, 32), num_workers=1, multiprocessing_context=method)
    hooks = {"on_train_start": terminate_from_outside, "on_train_batch_start": terminate_from_outside}
    assert outcome_of(lambda: fit(loader, **hooks).global_step) == 20


def test_parent_can_terminate_its_workers():
    def run():
        codes = []

        def terminate(*_):
            (worker,) = multiprocessing.active_children()
            worker.terminate()
            worker.join(30)
            codes.append(worker.exitcode)

        fit(DataLoader(torch.zeros(2, 32), num_workers=1, persistent_workers=True), on_train_end=terminate)
        return codes

    assert outcome_of(run) == [0]


def test_workers_end_with_their_parent(tmp_path):
    def die(*_):
        (tmp_path / "pid").write_text(str(multiprocessing.active_children()[0].pid))
        os.kill(os.getpid(), signal.SIGKILL)

    loader = DataLoader(torch.zeros(20, 32), num_workers=1)
    parent = multiprocessing.get_context("fork").Process(target=lambda: fit(loader, on_train_batch_end=die))
    parent.start()
    parent.join()
    deadline = time.monotonic() + 30
    while is_running((tmp_path / "pid").read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def forked_sleep():
    if (pid := os.fork()) == 0:
        time.sleep(5)
        os._exit(0)
    return pid


@pytest.mark.parametrize(
    "start",
    [
        lambda: subprocess.Popen(["sleep", "5"]).pid,
        lambda: os.posix_spawnp("sleep", ["sleep", "5"], os.environ),
        forked_sleep,
    ],
)
def test_dataset_can_terminate_its_children(start):
    class Decoding(Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            os.kill(pid := start(), signal.SIGTERM)
            assert os.waitpid(pid, 0)[1] == signal.SIGTERM
            return torch.zeros(32)

    assert outcome_of(lambda: fit(DataLoader(Decoding(), num_workers=1)).global_step) == 1


def test_prediction_does_not_shield_its_workers():
    def run():
        loader = DataLoader(torch.zeros(2000, 32), num_workers=1)
        fit(loader, on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", True))
        callback = LambdaCallback(on_predict_batch_start=lambda *args: args[3] == 1 and terminate_from_outside())
        return len(Trainer(accelerator="cpu", barebones=True, callbacks=callback).predict(BoringModel(), loader))

    assert outcome_of(run) in ("RuntimeError", "ConnectionResetError", "FileNotFoundError", "EOFError")


def test_script_exits_beside_a_persistent_worker():
    def run():
        loader = DataLoader(torch.zeros(2, 32), num_workers=1, persistent_workers=True)
        fit(loader)
        workers = iter(loader)._workers
        multiprocessing.util._exit_function()
        return [worker.exitcode for worker in workers]

    assert outcome_of(run) == [0]


@pytest.mark.skipif(sys.version_info >= (3, 11, 10), reason="a child does not hang inside `fork`")
def test_a_worker_that_hangs_inside_fork_is_replaced():
    fork = os.fork
    children = []

    def fork_whose_first_child_hangs():
        pid = fork()
        if pid == 0 and not children:
            time.sleep(100)
        children.append(pid)
        return pid

    def run():
        with (
            mock.patch("os.fork", fork_whose_first_child_hangs),
            mock.patch("lightning.pytorch.utilities._workers.forks._FIRST_TIMEOUT_SECONDS", 0.5),
        ):
            trainer = fit(DataLoader(torch.randn(4, 32), num_workers=1, timeout=10))
        return trainer.global_step, Path(f"/proc/{children[0]}").exists()

    assert outcome_of(run) == (4, False)
