# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Reads a device's memory: what is in use, its peak, and the budget that it has to stay within."""

import platform
import sys
from dataclasses import dataclass
from typing import Any, Optional

import torch
from typing_extensions import override

from lightning.pytorch.utilities._memory import cleanup, host

_SHARE_OF_SYSTEM = 0.85  # of the host's free memory. The rest is left for errors in a prediction, which would be fatal


@dataclass(frozen=True)
class _Reading:
    """Holds one reading of memory, in bytes."""

    in_use: int
    peak: int
    budget: int
    overrun_is_fatal: bool = False  # going over the budget raises no error: the process is killed, or crawls


class _Gauge:
    """Measures nothing.

    The subclasses know a kind of device.

    """

    def release(self) -> None:
        """Frees cached memory, for the next trial and for libraries with their own allocators, such as NCCL."""

    def wait(self) -> None:
        """Waits until the device has finished its work."""

    def reset_peak(self) -> None:
        pass

    def peak(self) -> int:
        """Returns the peak since `reset_peak`.

        Cheap enough to be asked after each operation.

        """
        return 0

    def held(self) -> int:
        """Returns what is in use or cached.

        Only the difference between two of these has a meaning.

        """
        return self.peak()

    def read(self) -> Optional[_Reading]:
        return None


class _DeviceGauge(_Gauge):
    """Controls an accelerator through its module, such as ``torch.cuda``, and measures nothing."""

    def __init__(self, api: Any, device: torch.device) -> None:
        self._api = api
        self._device = device

    @override
    def release(self) -> None:
        self._api.empty_cache()

    @override
    def wait(self) -> None:
        self._api.synchronize(self._device)


class _AllocatorGauge(_DeviceGauge):
    """Reads the statistics of an accelerator's caching allocator."""

    def __init__(self, api: Any, device: torch.device) -> None:
        super().__init__(api, device)
        properties = api.get_device_properties(device) if hasattr(api, "get_device_properties") else None
        # these drivers continue in host memory when the device's is full
        is_windows = sys.platform == "win32" or "microsoft" in platform.release().lower()
        self._spills = is_windows or bool(getattr(properties, "is_integrated", False))
        self._budget = self._current_budget()

    def _current_budget(self) -> int:
        api = self._api
        device = self._device
        free, total = api.mem_get_info(device)  # `free` leaves out what other processes hold
        budget = api.memory_reserved(device) + free
        if hasattr(api, "get_per_process_memory_fraction"):
            budget = min(budget, int(api.get_per_process_memory_fraction(device) * total))
        return budget

    @override
    def reset_peak(self) -> None:
        self._api.reset_peak_memory_stats(self._device)

    @override
    def peak(self) -> int:
        return self._api.max_memory_allocated(self._device)

    @override
    def held(self) -> int:
        return self._api.memory_reserved(self._device)

    @override
    def read(self) -> Optional[_Reading]:
        # what has spilled counts as reserved, so there the budget cannot grow beyond what it was
        budget = min(self._budget, self._current_budget()) if self._spills else self._current_budget()
        return _Reading(self._api.memory_allocated(self._device), self.peak(), budget, self._spills)


class _MPSGauge(_Gauge):
    """Reads MPS, which keeps no peak.

    What the driver holds stands in for it, since freed blocks stay cached.

    """

    @override
    def release(self) -> None:
        torch.mps.empty_cache()

    @override
    def wait(self) -> None:
        torch.mps.synchronize()

    @override
    def peak(self) -> int:
        return torch.mps.driver_allocated_memory()

    @override
    def read(self) -> Optional[_Reading]:
        if not hasattr(torch.mps, "recommended_max_memory"):
            return None
        return _Reading(torch.mps.current_allocated_memory(), self.peak(), torch.mps.recommended_max_memory(), True)


class _HostGauge(_Gauge):
    """Reads the host's memory, on Linux.

    It counts what the nearer limit counts: mapped bytes for an rlimit, and else resident ones.

    """

    def __init__(self, processes: int) -> None:
        self._processes = processes
        status = host._process_status()
        self._limit: Optional[int]
        self._counter, self._limit = host._nearest_rlimit() or ("VmRSS", None)
        self._offset = status["VmRSS"] - status[self._counter]  # makes the figures read like resident memory
        self._highest_mapping = status["VmPeak"]

    @override
    def release(self) -> None:
        cleanup._trim()

    @override
    def reset_peak(self) -> None:
        host._reset_peak()  # where that is not allowed, an earlier peak makes the reading err on the safe side
        if self._limit is not None:
            self._highest_mapping = host._process_status()["VmPeak"]

    @override
    def peak(self) -> int:
        return self._peak(host._process_status())

    @override
    def held(self) -> int:
        return host._process_status()[self._counter]

    def _peak(self, now: dict[str, int]) -> int:
        given_back = now["VmHWM"] - now["VmRSS"]
        if self._limit is not None and now["VmPeak"] > self._highest_mapping:  # it has no reset, so only a rise tells
            given_back = max(given_back, now["VmPeak"] - now["VmSize"])  # an rlimit counts untouched pages too
        return now[self._counter] + self._offset + given_back

    @override
    def read(self) -> Optional[_Reading]:
        now = host._process_status()
        in_use = now[self._counter] + self._offset
        if self._limit is not None:
            return _Reading(in_use, self._peak(now), self._limit + self._offset)
        if (headroom := host._system_headroom()) is None:
            return None
        return _Reading(in_use, self._peak(now), in_use + int(_SHARE_OF_SYSTEM * headroom / self._processes), True)


def _gauge_for(device: torch.device, processes_on_host: int) -> _Gauge:
    if device.type == "cpu":
        is_readable = set(host._STATUS_FIELDS) <= host._process_status().keys()
        return _HostGauge(processes_on_host) if is_readable else _Gauge()
    if device.type == "mps":
        return _MPSGauge()
    api = getattr(torch, device.type, None)
    return _accelerator_gauge(api, device) if hasattr(api, "empty_cache") else _Gauge()


def _accelerator_gauge(api: Any, device: torch.device) -> _Gauge:
    try:
        api.max_memory_allocated(device)
        api.mem_get_info(device)
    except (AttributeError, RuntimeError):  # pluggable allocators such as RMM keep no statistics, nor do some XPUs
        return _DeviceGauge(api, device)
    return _AllocatorGauge(api, device)
