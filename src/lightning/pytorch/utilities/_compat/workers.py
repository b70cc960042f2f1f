# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The private names of torch's dataloader workers, and of the processes that run them."""

from functools import partial
from typing import Any, Callable

from torch.utils.data._utils import signal_handling


def _after_torchs_signal_handlers(callback: Callable[[], None]) -> None:
    """Calls ``callback`` in this worker once torch has set its handlers, which replace any earlier ones."""
    set_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers_and_call() -> None:
        set_handlers()
        callback()

    signal_handling._set_worker_signal_handlers = set_handlers_and_call


def _terminate_with(process: Any, signum: int) -> None:
    """Makes ``process.terminate()`` send another signal, and so the cleanup of ``multiprocessing`` at exit too."""
    process._popen.terminate = partial(process._popen._send_signal, signum)
