# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Models that run out of memory, really or by pretence, and a finder that searches from any hook."""

import contextlib
import ctypes
import gc
import multiprocessing
import sys
import traceback

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.utilities._memory.host import _process_status
from tests_pytorch.helpers.traced import TracedModel

MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs `setrlimit` and /proc")


class Limited(TracedModel):
    """Pretends to run out of memory beyond ``fits`` samples.

    ``tried`` lists the batches of trials.

    """

    def __init__(self, fits, samples=1000, batch_size=2, val_fits=None, **kwargs):
        super().__init__(samples, batch_size, **kwargs)
        self.fits, self.val_fits, self.tried = fits, val_fits or fits, []

    def check(self, stage, batch, fits):
        if self.trainer.tuning:
            self.tried.append((stage, len(batch)))
        if len(batch) > fits:
            raise RuntimeError("CUDA out of memory.")

    def training_step(self, batch, batch_idx):
        self.check("train", batch, self.fits)
        return self.loss(batch) if self.trainer.tuning else super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.check("val", batch, self.val_fits)

    def on_validation_epoch_end(self):
        if not self.trainer.tuning:
            super().on_validation_epoch_end()

    def test_step(self, batch, batch_idx):
        self.check("test", batch, self.fits)
        if not self.trainer.tuning:
            self.events.append(("train", 0, batch_idx, 0, batch.tolist()))

    predict_step = test_step

    def val_dataloader(self):
        return DataLoader(range(self.samples), batch_size=self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader


def at_hook(finder_class, search, hook, when):
    """A subclass that calls its method ``search`` from ``hook`` only, the first time that ``when`` holds."""

    def run(self, trainer, model, *_, **__):
        if not trainer.sanity_checking and not self.runs and when(trainer):
            self.runs += 1
            getattr(self, search)(trainer, model)

    silent = dict.fromkeys(
        ("on_fit_start", "on_validation_start", "on_test_start", "on_predict_start"), lambda *_: None
    )
    return type("AtHook", (finder_class,), {**silent, hook: run, "runs": 0})


def finder_at(hook, when=lambda trainer: True, **options):
    return at_hook(BatchSizeFinder, "scale_batch_size", hook, when)(**options)


class Hungry(Limited):
    """Really takes a MiB for each sample."""

    def __init__(self, **kwargs):
        super().__init__(fits=10**9, **kwargs)

    def check(self, stage, batch, fits):
        super().check(stage, batch, fits)
        torch.ones(len(batch), MIB, dtype=torch.uint8, device=self.device)


def cap_memory(headroom):
    """Makes allocations fail beyond ``headroom`` bytes more than the process has now."""
    import resource

    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: freed tensors leave no holes, so the limit is sharp
    # the garbage and the holes that earlier tests left in the heap would be room beyond the cap
    gc.collect()
    used = _process_status()["VmData"]
    while _process_status()["VmData"] <= used:
        libc.malloc(MIB // 2)
    resource.setrlimit(resource.RLIMIT_DATA, (_process_status()["VmData"] + headroom, resource.RLIM_INFINITY))


def in_child(function):
    """Returns what ``function`` returns in a forked process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        try:
            sender.send((function(), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    process = context.Process(target=run)
    process.start()
    sender.close()
    value, error = receiver.recv()
    process.join()
    assert error is None, error
    return value


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_cpu_scaler = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs torch 2.3")


@contextlib.contextmanager
def cuda_cap(size):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
