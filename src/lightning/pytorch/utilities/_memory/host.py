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

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Optional

_PROC = Path("/proc")
_CGROUP = Path("/sys/fs/cgroup")


def _table(path: Path) -> dict[str, int]:
    """Parses lines such as ``VmRSS: 12 kB`` and ``inactive_file 4096``."""
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    return {r[0].rstrip(":"): int(r[1]) * (1024 if r[-1] == "kB" else 1) for r in rows if r[1:] and r[1].isdigit()}


def _process_status() -> dict[str, int]:
    return _table(_PROC / "self" / "status")


def _reset_peak() -> bool:
    """Starts ``VmHWM`` anew.

    Returns whether the system allows it.

    """
    with suppress(OSError):
        (_PROC / "self" / "clear_refs").write_text("5")
        return True
    return False


def _rlimit_headroom(status: dict[str, int]) -> Optional[int]:
    """How much more can be allocated before an allocation fails."""
    import resource  # absent on Windows, where there is no `status` either

    limits = (
        (resource.getrlimit(kind)[0], used)
        for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"))
    )
    return min((limit - status[used] for limit, used in limits if limit != resource.RLIM_INFINITY), default=None)


def _cgroup_headrooms() -> Iterator[int]:
    try:
        entries = [line.split(":", 2) for line in (_PROC / "self" / "cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in entries:
        if not controllers:
            root, names = _CGROUP, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root, names = _CGROUP / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / part for part in (own, *own.parents)):  # a container sees its own group as the root
            with suppress(OSError, ValueError):  # "max" stands for no limit
                limit, used = (int((folder / name).read_text()) for name in names[:2])
                yield limit - used + _table(folder / "memory.stat").get(names[2], 0)


def _system_headroom() -> Optional[int]:
    """How much more can be used before the kernel kills a process."""
    available = _table(_PROC / "meminfo").get("MemAvailable")
    return min([*_cgroup_headrooms(), *([] if available is None else [available])], default=None)
