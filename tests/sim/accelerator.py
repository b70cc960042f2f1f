"""Gives the simulated device to Lightning."""

import torch

import sim.process_group  # noqa: F401
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import DDPStrategy
from sim.backend import DEVICE


class SimAccelerator(CPUAccelerator):
    """Has each process use the one simulated device that it holds."""

    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(DEVICE)] * devices

    @staticmethod
    def name():
        return "sim"


class SimDDPStrategy(DDPStrategy):
    def __init__(self, **kwargs):
        super().__init__(process_group_backend="simccl", **kwargs)

    def determine_ddp_device_ids(self):
        """Returns none, since for any the strategy would open a CUDA stream."""
        return
