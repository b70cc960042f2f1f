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
import socket
import sys
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

_SUFFIX = ".lightning-partial"
_NO_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EBUSY)  # a mounted bucket, or a file that is a mount point
_NO_FSYNC = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)
_ABANDONED_AFTER_SECONDS = 24 * 60 * 60


def _partial_path(path: str) -> str:
    """Returns an unused name beside ``path``, since a rename is only atomic within one disk.

    The name says which process writes the file.

    """
    return os.path.join(os.path.dirname(path), f".{_machine_id()}-{os.getpid()}-{uuid.uuid4().hex}{_SUFFIX}")


def _machine_id() -> int:
    """Identifies the host, and on Linux the container, within which a process id has a meaning."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return zlib.crc32(f"{socket.gethostname()} {namespace}".encode())


@contextmanager
def _atomic_write(path: str, mode: str = "wb", **kwargs: Any) -> Iterator[IO]:
    """Opens a file that takes the place of ``path`` once it is whole and on disk."""
    folder = Path(path).parent
    for leftover in folder.glob(f".*{_SUFFIX}"):
        with suppress(OSError):
            if _is_abandoned(leftover):
                leftover.unlink()
    partial = _partial_path(path)
    try:
        with open(partial, mode, **kwargs) as file:
            yield file
            file.flush()
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in _NO_FSYNC:
                    raise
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


def _is_abandoned(partial: Path) -> bool:
    """Returns whether the file's writer was killed.

    Other runs may be saving into the same folder.

    """
    if partial.name.startswith(f".{_machine_id()}-") and sys.platform != "win32":
        try:
            os.kill(int(partial.name.split("-")[1]), 0)  # signal 0 only asks whether the process exists
        except ProcessLookupError:
            return True
    return time.time() - partial.lstat().st_mtime > _ABANDONED_AFTER_SECONDS
