# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Replaces a local file so that a kill, a full disk or a power cut leaves either the old file or the new one."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_SUFFIX = ".lightning-partial"
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EBUSY)  # a mounted bucket, or a file that is a mount point


def _partial_path(path: str) -> str:
    """Returns an unused name beside ``path``, since a rename is only atomic within one disk."""
    return os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}{_SUFFIX}")


@contextmanager
def _atomic_write(path: str, mode: str = "wb", **kwargs: Any) -> Iterator[IO]:
    """Opens a file that takes the place of ``path`` once it is whole and on disk."""
    folder = Path(path).parent
    _remove_abandoned_files(folder)
    partial = _partial_path(path)
    try:
        with open(partial, mode, **kwargs) as file:
            with suppress(OSError):
                _lock(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(partial, path)
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            shutil.copyfile(partial, path)
    finally:
        with suppress(OSError):
            os.remove(partial)
    with suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_abandoned_files(folder: Path) -> None:
    """Removes what killed writes have left.

    A write that is under way holds a lock on its file.

    """
    for path in folder.glob(f".*{_SUFFIX}"):
        with suppress(OSError):
            with open(path, "r+b") as file:
                _lock(file)
            path.unlink()


def _lock(file: IO) -> None:
    if sys.platform != "win32":  # where an open file cannot be removed anyway
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
