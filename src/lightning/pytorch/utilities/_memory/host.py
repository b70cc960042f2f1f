# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Reads how much host memory the process uses and may use.

All sizes are bytes, and only Linux reports them.

"""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Optional

_PROC = Path("/proc")
_CGROUP = Path("/sys/fs/cgroup")
_STATUS_FIELDS = ("VmPeak", "VmSize", "VmHWM", "VmRSS", "VmData")


def _table(path: Path, *names: str) -> dict[str, int]:
    """Reads the rows whose names match ``names``, such as ``MemFree: 12 kB`` or ``inactive_file 4096``."""
    try:
        text = path.read_bytes().decode(errors="replace")  # a process's name may be any bytes
    except OSError:
        return {}
    rows = re.findall(rf"\n({'|'.join(names)}):?\s+(\d+)( kB)?", f"\n{text}")
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in rows}


def _process_status() -> dict[str, int]:
    return _table(_PROC / "self" / "status", *_STATUS_FIELDS)


def _reset_peak() -> None:
    """Starts ``VmHWM`` anew, where the system allows it."""
    with suppress(OSError):
        (_PROC / "self" / "clear_refs").write_text("5")


def _nearest_rlimit() -> Optional[tuple[str, int]]:
    """Returns the status field that an rlimit bounds and that limit, if it comes before the system's own."""
    status = _process_status()
    if not {"VmSize", "VmData"} <= status.keys():
        return None
    import resource  # absent on Windows, where there is no status either

    kinds = {"VmSize": resource.RLIMIT_AS, "VmData": resource.RLIMIT_DATA}
    limits = [(field, resource.getrlimit(kind)[0]) for field, kind in kinds.items()]
    headroom = _system_headroom() or sys.maxsize
    nearer = [(field, limit) for field, limit in limits if 0 <= limit < status[field] + headroom]
    return min(nearer, key=lambda entry: entry[1] - status[entry[0]], default=None)


def _cgroup_headrooms() -> Iterator[int]:
    try:
        entries = [line.split(":", 2) for line in (_PROC / "self" / "cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in entries:
        if not controllers:
            root = _CGROUP
            names = ("memory.max", "memory.current", "(?:in)?active_file")
        elif "memory" in controllers.split(","):
            root = _CGROUP / "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file")
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):  # a container sees its own group as the root
            with suppress(OSError, ValueError):  # "max" stands for no limit
                limit, used = (int((folder / name).read_text()) for name in names[:2])
                cached = _table(folder / "memory.stat", names[2])  # the kernel drops cached files before it kills
                yield limit - used + sum(cached.values())


def _system_headroom() -> Optional[int]:
    """Returns how much more can be used before the kernel kills a process."""
    return min([*_cgroup_headrooms(), *_table(_PROC / "meminfo", "MemAvailable").values()], default=None)
