"""Caps the memory of a process, so that the examples can run out of it on any machine."""

import sys
from pathlib import Path

import torch


def cap_memory(mebibytes: int, device: str = "cpu") -> None:
    """Allows ``mebibytes`` more than is in use now. The stacks of threads count too, so start those first."""
    if device == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + mebibytes * 2**20) / total)
    elif device == "cpu" and sys.platform == "linux":
        import resource

        used = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024
        hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (used + mebibytes * 2**20, hard_limit))
    else:
        print("Memory cannot be capped on this platform, so it may never run out.")
