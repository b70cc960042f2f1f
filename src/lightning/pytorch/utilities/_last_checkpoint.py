# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds the newest checkpoint that opens, for ``ckpt_path="last"``."""

import os
import zipfile
from collections.abc import Iterable
from typing import Any, Callable, Optional

import lightning.pytorch as pl
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


def _checkpoints_in(folder: str, prefix: str = "", suffix: str = ".ckpt") -> set[str]:
    fs = get_filesystem(folder)
    if not fs.exists(folder):
        return set()
    # some versions of fsspec leave out a link that dangles
    paths = os.listdir(folder) if os.path.isdir(folder) else fs.ls(folder, detail=False)
    names = (os.path.basename(path.rstrip("/")) for path in paths)
    return {os.path.join(folder, name) for name in names if name.startswith(prefix) and name.endswith(suffix)}


def _requeue_checkpoints(trainer: "pl.Trainer") -> set[str]:
    return _checkpoints_in(str(trainer.default_root_dir), "hpc_ckpt_") if SLURMEnvironment.detect() else set()


def _newest_first(paths: Iterable[Any]) -> list[str]:
    """Sorts the paths that exist.

    A link that dangles comes first, since its age is unknown.

    """
    times = {path: float("inf") for path in paths if path and os.path.islink(path)}
    for path in filter(None, paths):
        if (fs := get_filesystem(path)).exists(path):
            times[path] = fs.modified(path).timestamp()
    return sorted(times, key=times.__getitem__, reverse=True)


def _is_whole(path: _PATH) -> Optional[bool]:
    """Returns whether an archive matches its checksums, which torch does not verify, or ``None`` for any other
    file."""
    fs = get_filesystem(path)
    if not fs.isfile(path):
        return None
    with fs.open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            return None
        try:
            archive = zipfile.ZipFile(file)
            has_checksums = any(entry.CRC for entry in archive.infolist())  # torch can be told to leave them out
            return not has_checksums or archive.testzip() is None
        except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError):
            return False


def _is_of_this_run(trainer: "pl.Trainer", path: str, checkpoint: dict[str, Any]) -> bool:
    """Tells by their checkpoint folders whose requeue file it is, since runs often share ``default_root_dir``."""
    states = checkpoint.get("callbacks", {}).values()
    theirs = {state["dirpath"] for state in states if isinstance(state, dict) and "dirpath" in state}
    ours = {getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks}
    return not (os.path.basename(path).startswith("hpc_ckpt_") and theirs and ours and theirs.isdisjoint(ours))


def _load_newest(trainer: "pl.Trainer", paths: list[str], load: Callable[[Optional[str]], dict[str, Any]]) -> None:
    """Loads the first of ``paths`` that opens on all ranks. After one that does not, their folders' other files count.

    Raises:
        RuntimeError:
            If there are files and none opens.

    """
    strategy = trainer.strategy
    tried: set[str] = set()
    failures: list[str] = []
    while path := next((path for path in paths if path not in tried), None):
        tried.add(path)
        error = None
        try:
            if trainer.is_global_zero and _is_whole(path) is False:
                raise zipfile.BadZipFile("its contents do not match their checksums")
            checkpoint = load(path)
        except Exception as raised:
            if _is_whole(path):  # an older file would not cure that
                raise
            error = raised
        if not strategy.reduce_boolean_decision(error is None):
            failures.append(f"{path} does not open ({repr(error) if error else 'on another rank'})")
            folders = {(os.path.dirname(found), os.path.splitext(found)[1]) for found in paths}
            others = [other for folder, suffix in folders for other in _checkpoints_in(folder, suffix=suffix)]
            paths = strategy.broadcast(_newest_first(others))
        elif failures and trainer.state.fn == "fit" and "lr_schedulers" not in checkpoint:
            failures.append(f"{path} holds only weights")
        elif _is_of_this_run(trainer, path, checkpoint):
            if failures:
                rank_zero_warn(f'`ckpt_path="last"` takes {path}, because {" and ".join(failures)}.')
            return
    if failures:
        raise RuntimeError(
            f'`ckpt_path="last"` found no checkpoint to go on from: {" and ".join(failures)}. Restore one of them, or'
            " remove them to start anew."
        )
    load(None)
