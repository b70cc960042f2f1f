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
import sys
import threading
from functools import partial
from multiprocessing import context

from torch.utils.data import DataLoader

from lightning.pytorch.utilities._compat.loaders import _after_torchs_signal_handlers, _terminate_with


def _ignore_sigterm() -> None:
    """Handles SIGTERM by doing nothing.

    Programs that the dataset starts do not inherit a handler, as they would a blocked or ignored signal.

    """
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    unblock()
    # a forked child does inherit the handler, so its signal has to wait until the default action is back
    os.register_at_fork(before=block, after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
    os.register_at_fork(after_in_child=unblock, after_in_parent=unblock)


def _exit_with(parent: int) -> None:
    """Ends this process when ``parent`` terminates it, or is gone."""
    while os.getppid() == parent and signal.sigtimedwait([signal.SIGRTMAX], 1) is None:
        pass
    os._exit(0)


class _Worker(multiprocessing.process.BaseProcess):
    """Ignores SIGTERM, and is terminated by its parent with SIGRTMAX instead."""

    def start(self) -> None:
        self._parent = os.getpid()
        # the child inherits the mask, which covers the seconds that spawning takes
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGRTMAX])
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        _terminate_with(self, signal.SIGRTMAX)

    def run(self) -> None:
        threading.Thread(target=_exit_with, args=(self._parent,), daemon=True).start()
        _after_torchs_signal_handlers(_ignore_sigterm)
        super().run()


_CONTEXTS: dict[type, context.BaseContext] = {}
if sys.platform == "linux":  # other systems lack SIGRTMAX and `sigtimedwait`
    from lightning.pytorch.utilities._workers.forks import _RetriedFork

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


def _shield_workers(loader: object, acts_on_sigterm: bool) -> None:
    """Shields the workers for a loop that stops after SIGTERM.

    For any other, undoes an earlier run's shield.

    """
    if not isinstance(loader, DataLoader) or getattr(loader, "num_workers", 0) == 0:
        return
    own = loader.multiprocessing_context or multiprocessing.get_context()
    if acts_on_sigterm and type(own) in _CONTEXTS:
        loader.multiprocessing_context = _CONTEXTS[type(own)]
    elif not acts_on_sigterm and type(own) in map(type, _CONTEXTS.values()):
        loader.multiprocessing_context = own.get_start_method()
