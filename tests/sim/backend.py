"""Loads the simulated device, which `make test-device` builds, and registers it as the module ``torch.sim``."""

import ctypes
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import torch

LIBRARY = Path(__file__).parents[2] / "build" / "sim" / "device.so"
DEVICE = "sim:0"


class _Counters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("allocated", "peak", "capacity", "synchronizations", "bytes_to_host", "pinned")
    ]


if not LIBRARY.exists():
    raise FileNotFoundError(f"{LIBRARY} has not been built. Run `make test-device`.")
library = ctypes.CDLL(str(LIBRARY))
library.sim_counters.restype = ctypes.POINTER(_Counters)
counters = library.sim_counters().contents


class _DeviceModule(ModuleType):
    """Has the functions of ``torch.cuda`` that torch and Lightning call on any accelerator."""

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, device):
        return nullcontext()

    def synchronize(self, device=None):
        library.sim_synchronize()

    def get_amp_supported_dtype(self):
        """Lets activation checkpointing enter ``autocast``, which has no effect here."""
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.set_rng_state(torch.Generator().manual_seed(seed ^ 1).get_state())  # other numbers than the CPU's

    def get_rng_state(self, device=None):
        return torch.ops.sim.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.ops.sim.set_rng_state(state)

    def memory_allocated(self, device=None):
        return counters.allocated

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return counters.peak

    def reset_peak_memory_stats(self, device=None):
        counters.peak = counters.allocated

    def mem_get_info(self, device=None):
        return counters.capacity - counters.allocated, counters.capacity

    def empty_cache(self):
        """Does nothing, since freed memory is free at once."""


torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", _DeviceModule("torch.sim"))

# The operators below are those for which the CPU's kernel does not do


def _on_host(operator, *arguments):
    views = (torch.ops.sim.host_view(each) if isinstance(each, torch.Tensor) else each for each in arguments)
    results = operator(*views)
    if isinstance(results, torch.Tensor):
        return results.to(DEVICE, non_blocking=True)
    return tuple(None if each is None else each.to(DEVICE, non_blocking=True) for each in results)


def _convolution(*arguments):
    return _on_host(torch.ops.aten.convolution, *arguments)


def _convolution_backward(gradient, inputs, weight, *options):
    return _on_host(torch.ops.aten.convolution_backward, gradient, inputs, weight, [gradient.shape[1]], *options)


def _batch_norm(*arguments):
    """Updates the statistics in place, which the schema does not declare, so the fallback would lose that."""
    return _on_host(torch.ops.aten.native_batch_norm, *arguments)


def _dropout(inputs, probability, train):
    """Draws from the device's generator. Only training with a probability between 0 and 1 gets here."""
    mask = torch.empty_like(inputs, dtype=torch.bool).bernoulli_(1 - probability)
    return inputs * mask / (1 - probability), mask


def _can_swap_data(first, second):
    """Lets ``Module.to`` keep its ``Parameter`` objects, as between the CPU and CUDA."""
    return all(getattr(first, name) == getattr(second, name) for name in ("layout", "is_meta", "is_quantized"))


_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("convolution_overrideable", _convolution, "PrivateUse1")
_kernels.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
_kernels.impl("native_batch_norm", _batch_norm, "PrivateUse1")
_kernels.impl("native_dropout", _dropout, "PrivateUse1")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that it overrides torch's
    _kernels.impl("_has_compatible_shallow_copy_type", _can_swap_data, "CompositeImplicitAutograd")
