# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The device on which the tests run: ``TEST_DEVICE`` is "cpu", "sim" for the simulated one, or "cuda"."""

import gc
import os
import warnings
from contextlib import contextmanager

import pytest
import torch

from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from tests_pytorch.helpers.capped import cap_memory, in_child, needs_cpu_scaler


class CPU:
    name = "cpu"
    start_method = "fork"
    ranks = 2

    def trainer_flags(self, ranks=None):
        """Returns the Trainer's arguments for this device.

        With ``ranks``, it runs DDP in a process of `on_ranks`.

        """
        return {"accelerator": self.name, "devices": ranks or 1, "strategy": DDPStrategy() if ranks else "auto"}

    @contextmanager
    def capped(self, room):
        """Makes allocations fail beyond ``room`` bytes more than are in use now."""
        cap_memory(room)
        yield

    def run_capped(self, room, function):
        """Returns ``function()`` under a cap, which on a CPU takes a process of its own."""
        return in_child(self.capped(room)(function))


class Accelerator(CPU):
    start_method = "spawn"  # a process cannot fork once autograd has a thread for the device

    @property
    def module(self):
        return getattr(torch, self.name)

    def run_capped(self, room, function):
        gc.collect()
        with self.capped(room):
            return function()

    def peak_memory(self, function):
        """Returns the most bytes that ``function()`` has added to those in use."""
        gc.collect()
        self.module.reset_peak_memory_stats()
        before = self.module.memory_allocated()
        function()
        return self.module.max_memory_allocated() - before


class Simulated(Accelerator):
    name = "sim"
    description = "the simulated device"

    def __init__(self):
        from sim import accelerator, backend

        self._lightning = accelerator
        self._backend = backend
        self.counters = backend.counters

    def trainer_flags(self, ranks=None):
        strategy = self._lightning.SimDDPStrategy() if ranks else SingleDeviceStrategy(self._backend.DEVICE)
        return {"accelerator": self._lightning.SimAccelerator(), "devices": ranks or 1, "strategy": strategy}

    @contextmanager
    def capped(self, room):
        before = self.counters.capacity
        self.counters.capacity = self.counters.allocated + room
        try:
            yield
        finally:
            self.counters.capacity = before

    def synchronizations(self, function):
        """Returns how often the host has waited for the device in ``function()``."""
        before = self.counters.synchronizations
        function()
        return self.counters.synchronizations - before

    def empty_pinned_cache(self):
        self._backend.library.sim_empty_pinned_cache()


class CUDA(Accelerator):
    name = "cuda"

    def __init__(self):
        if not torch.cuda.is_available():
            raise pytest.UsageError(f"torch {torch.__version__} finds no GPU. Without one, run `make test-device`.")
        count = torch.cuda.device_count()
        self.ranks = min(count, 2)  # NCCL wants a GPU for each
        gpu = torch.cuda.get_device_properties(0)
        self.description = f"{count} x {gpu.name} with {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"

    def _start_libraries(self):
        """Has cuBLAS take its workspaces, one for each thread, which would otherwise count as the test's memory."""
        torch.nn.Linear(64, 64).cuda()(torch.ones(64, 64, device="cuda")).sum().backward()

    @contextmanager
    def capped(self, room):
        self._start_libraries()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def peak_memory(self, function):
        self._start_libraries()
        return super().peak_memory(function)

    def synchronizations(self, function):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)


DEVICE = {"cpu": CPU, "sim": Simulated, "cuda": CUDA}[os.environ.get("TEST_DEVICE", "cpu")]()


def only_on(*names):
    return pytest.mark.skipif(DEVICE.name not in names, reason=f"needs TEST_DEVICE={' or '.join(names)}")


needs_accelerator = only_on("sim", "cuda")
PRECISIONS = [
    "32-true",
    pytest.param("bf16-mixed", marks=only_on("cpu", "cuda")),
    pytest.param("16-mixed", marks=[only_on("cpu", "cuda"), needs_cpu_scaler]),
]
