# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Lets dataloader workers outlive a SIGTERM that is not their parent's.

torchrun and SLURM signal the workers along with their rank. If those die, torch raises in the rank at whichever line it
has reached, and the Trainer never gets to stop between two batches.

"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import context

from torch.utils.data import DataLoader


@contextmanager
def _sigterm_mask(change: int) -> Iterator[None]:
    """Blocks or unblocks SIGTERM in this thread.

    Threads and processes that it starts inherit that.

    """
    before = signal.pthread_sigmask(change, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _exit_with(parent: int) -> None:
    """Ends this process when ``parent`` terminates it, or is gone."""
    while os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 1)
        if received is not None and received.si_pid == parent:
            break
    os._exit(0)


class _Worker(multiprocessing.process.BaseProcess):
    """Has SIGTERM blocked from its first instruction, since spawning takes seconds."""

    def start(self) -> None:
        self._parent = os.getpid()
        with _sigterm_mask(signal.SIG_BLOCK):
            super().start()

    def run(self) -> None:
        threading.Thread(target=_exit_with, args=(self._parent,), daemon=True).start()
        # so that the dataset can terminate a program that it has started
        subprocess.Popen.__init__ = _sigterm_mask(signal.SIG_UNBLOCK)(subprocess.Popen.__init__)  # type: ignore[method-assign]
        super().run()


_CONTEXTS: dict[type, context.BaseContext] = {}
if sys.platform == "linux":  # other systems do not say who has sent a signal
    from lightning.pytorch.utilities._worker_forks import _RetriedFork

    _ForkProcess = _RetriedFork if sys.version_info < (3, 11, 10) else context.ForkProcess

    class _ForkedWorker(_Worker, _ForkProcess):  # type: ignore[valid-type,misc]
        pass

    class _SpawnedWorker(_Worker, context.SpawnProcess):
        pass

    class _ForkContext(context.ForkContext):
        Process = _ForkedWorker

    class _SpawnContext(context.SpawnContext):
        Process = _SpawnedWorker

    _CONTEXTS = {context.ForkContext: _ForkContext(), context.SpawnContext: _SpawnContext()}


def _shield_workers(loader: object) -> None:
    if isinstance(loader, DataLoader) and getattr(loader, "num_workers", 0) > 0:
        own = loader.multiprocessing_context or multiprocessing.get_context()
        if type(own) in _CONTEXTS:
            loader.multiprocessing_context = _CONTEXTS[type(own)]
