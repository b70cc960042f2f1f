# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Measures a trial's peak memory, and the budget that it has to stay within."""

from dataclasses import dataclass
from typing import Any, Optional

import torch

from lightning.pytorch.utilities._memory import host

_SHARE_OF_SYSTEM = 0.85  # the rest is left for errors in the prediction, which would get the process killed


@dataclass(frozen=True)
class _Reading:
    """In bytes."""

    peak: int
    budget: int
    floor: int  # in use between two steps
    overrun_is_fatal: bool = False
    activations: Optional[int] = None  # what a forward pass adds to the floor


class _Gauge:
    """Measures nothing.

    The subclasses know a kind of device.

    """

    def start(self) -> None:
        """Called before a trial."""

    def wait(self) -> None:
        """Called after each batch.

        Waits until the device has finished it.

        """

    def read(self) -> Optional[_Reading]:
        """Called after the last batch, while the trial still holds its optimizer state and its workers."""
        return None


class _AllocatorGauge(_Gauge):
    """CUDA, ROCm and XPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api: Any = getattr(torch, device.type)

    def start(self) -> None:
        self._api.empty_cache()
        self._api.reset_peak_memory_stats(self._device)

    def wait(self) -> None:
        self._api.synchronize(self._device)

    def read(self) -> Optional[_Reading]:
        api, device = self._api, self._device
        try:
            free, total = api.mem_get_info(device)  # `free` leaves out what other processes hold
        except (AttributeError, RuntimeError):  # some XPUs do not report it
            return None
        budget = api.memory_reserved(device) + free
        if hasattr(api, "get_per_process_memory_fraction"):
            budget = min(budget, int(api.get_per_process_memory_fraction(device) * total))
        return _Reading(api.max_memory_allocated(device), budget, api.memory_allocated(device))


class _MPSGauge(_Gauge):
    """MPS keeps no peak.

    What the driver holds after a batch stands for it, since freed blocks stay cached.

    """

    _peak = 0

    def start(self) -> None:
        torch.mps.empty_cache()
        self._peak = 0

    def wait(self) -> None:
        torch.mps.synchronize()
        self._peak = max(self._peak, torch.mps.driver_allocated_memory())

    def read(self) -> Optional[_Reading]:
        if not hasattr(torch.mps, "recommended_max_memory"):
            return None
        return _Reading(self._peak, torch.mps.recommended_max_memory(), torch.mps.current_allocated_memory(), True)


class _HostGauge(_Gauge):
    """The CPU, on Linux."""

    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._before: dict[str, int] = {}

    def start(self) -> None:
        host._reset_peak()  # where that is not allowed, an earlier peak makes the reading err on the safe side
        self._before = host._process_status()

    def read(self) -> Optional[_Reading]:
        now = host._process_status()
        if not {"VmHWM", "VmRSS", "VmPeak", "VmSize", "VmData"} <= now.keys():
            return None
        resident = reserved = now["VmHWM"] - now["VmRSS"]  # what the steps have given back
        if now["VmPeak"] > self._before["VmPeak"]:  # it cannot be reset, so it tells only when it has risen
            reserved = now["VmPeak"] - now["VmSize"]
        slacks = []
        if (headroom := host._rlimit_headroom(now)) is not None:
            slacks.append((headroom - reserved, False))
        if (headroom := host._system_headroom()) is not None:
            slacks.append((int(_SHARE_OF_SYSTEM * headroom / self._processes) - resident, True))
        if not slacks:
            return None
        slack, is_fatal = min(slacks)
        peak = now["VmRSS"] + (resident if is_fatal else max(resident, reserved))  # an rlimit counts untouched pages
        return _Reading(peak, peak + max(slack, 0), now["VmRSS"], is_fatal)


def _gauge_for(device: torch.device, processes_on_host: int) -> _Gauge:
    if device.type in ("cuda", "xpu"):
        return _AllocatorGauge(device)
    if device.type == "mps":
        return _MPSGauge()
    return _HostGauge(processes_on_host) if device.type == "cpu" else _Gauge()
