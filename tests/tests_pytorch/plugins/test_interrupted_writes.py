# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import errno
import multiprocessing
import os
import signal
import tempfile
import tracemalloc
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(linux_only=True)
save = TorchCheckpointIO().save_checkpoint


@contextmanager
def disk_with_room_for(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class Calls:
    """Calls a function while it is being saved."""

    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        self.function()
        return int, ()


def test_save_without_permission_raises():
    with mock.patch.object(MemoryFileSystem, "_open", side_effect=PermissionError), pytest.raises(PermissionError):
        save({}, "memory://refused/last.ckpt")


def test_folder_without_permission_raises():
    def refused():
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(PermissionError, match=folder):
            save({}, f"{folder}/last.ckpt")

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o555)  # noqa: S103
        child = multiprocessing.get_context("fork").Process(target=refused)
        child.start()
        child.join()
    assert child.exitcode == 0


def test_killed_save_keeps_the_old_file_and_is_cleared_away(tmp_path):
    save({"step": 1}, tmp_path / "last.ckpt")
    fatal = {"step": Calls(lambda: os.kill(os.getpid(), signal.SIGKILL))}
    child = multiprocessing.get_context("fork").Process(target=save, args=(fatal, tmp_path / "last.ckpt"))
    child.start()
    child.join()
    assert len(os.listdir(tmp_path)) == 2, "the write was not staged beside its target"
    assert torch.load(tmp_path / "last.ckpt", weights_only=True) == {"step": 1}
    save({}, tmp_path / "other.ckpt")
    assert sorted(os.listdir(tmp_path)) == ["last.ckpt", "other.ckpt"]


def test_save_leaves_one_that_is_under_way_alone(tmp_path):
    save({"inner": Calls(lambda: save({}, tmp_path / "inner.ckpt"))}, tmp_path / "outer.ckpt")
    assert sorted(os.listdir(tmp_path)) == ["inner.ckpt", "outer.ckpt"]


def test_runs_that_save_into_one_folder_leave_each_other_alone(tmp_path):
    def save_often(name):
        for _ in range(300):
            save({}, tmp_path / name)

    runs = [multiprocessing.get_context("fork").Process(target=save_often, args=(name,)) for name in "abc"]
    for run in runs:
        run.start()
    for run in runs:
        run.join()
    assert ([run.exitcode for run in runs], sorted(os.listdir(tmp_path))) == ([0, 0, 0], ["a", "b", "c"])


def test_partial_file_of_another_machine_stays_for_a_day(tmp_path):
    partial = tmp_path / ".0-4194305-0.lightning-partial"
    partial.touch()
    save({}, tmp_path / "last.ckpt")
    assert partial.exists()
    os.utime(partial, (0, 0))
    save({}, tmp_path / "last.ckpt")
    assert not partial.exists()


def test_mount_without_fsync_works_and_a_failed_fsync_raises(tmp_path):
    with mock.patch("os.fsync", side_effect=OSError(errno.EINVAL, "invalid argument")):
        save({"step": 1}, tmp_path / "last.ckpt")
    with mock.patch("os.fsync", side_effect=OSError(errno.EIO, "I/O error")), pytest.raises(OSError, match="I/O"):
        save({"step": 2}, tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt", weights_only=True) == {"step": 1}


def test_full_disk_is_named_and_keeps_the_old_file(tmp_path):
    save({"step": 1}, tmp_path / "last.ckpt")
    with disk_with_room_for(20_000), pytest.raises(OSError, match="File too large"):
        save({"weights": torch.zeros(100_000)}, tmp_path / "last.ckpt")
    assert os.listdir(tmp_path) == ["last.ckpt"]
    assert torch.load(tmp_path / "last.ckpt", weights_only=True) == {"step": 1}


def test_save_holds_no_second_copy(tmp_path):
    weights = torch.zeros(2**22)
    tracemalloc.start()
    save({"weights": weights}, tmp_path / "last.ckpt")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights.nbytes / 2


def test_save_on_a_mount_that_cannot_rename(tmp_path):
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSYS, "not implemented")):
        save({"step": 1}, tmp_path / "last.ckpt")
    assert os.listdir(tmp_path) == ["last.ckpt"]


def test_link_that_cannot_be_replaced_stays(tmp_path):
    old, new, link = (str(tmp_path / name) for name in ("old.ckpt", "new.ckpt", "last.ckpt"))
    save({"step": 1}, old)
    save({"step": 2}, new)
    ModelCheckpoint._link_checkpoint(mock.Mock(), old, link)
    with mock.patch("os.symlink", side_effect=OSError), disk_with_room_for(9), pytest.raises(OSError, match="large"):
        ModelCheckpoint._link_checkpoint(mock.Mock(), new, link)
    assert torch.load(link, weights_only=True) == {"step": 1}


def test_new_column_on_a_full_disk_keeps_the_rows(tmp_path):
    logger = CSVLogger(tmp_path, name="", version=0)
    logger.log_metrics({"loss": 1.0}, 0)
    logger.save()
    logger.log_metrics({"accuracy": 0.5}, 1)
    with disk_with_room_for(9), pytest.raises(OSError, match="File too large"):
        logger.save()
    assert (tmp_path / "version_0" / "metrics.csv").read_text() == "loss,step\n1.0,0\n"
