# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Forks a dataloader worker again if it hangs inside ``os.fork``.

Before Python 3.10.15 and 3.11.10, a child waits for a lock that a native thread of its parent may have held
(python/cpython#112275). It was seen right after a collective, whose tensor gloo's threads then free.

"""

from multiprocessing import connection, context
from typing import Any

_FIRST_TIMEOUT_SECONDS = 5.0


class _RetriedFork(context.ForkProcess):
    """Waits for the child's first line, before which it can be killed without loss."""

    _sender: connection.Connection

    @staticmethod
    def _Popen(process_obj: Any) -> Any:
        timeout = _FIRST_TIMEOUT_SECONDS
        while True:
            receiver, process_obj._sender = connection.Pipe(duplex=False)
            with receiver, process_obj._sender:
                child = context.ForkProcess._Popen(process_obj)
                if connection.wait([receiver, child.sentinel], timeout):
                    return child
            child.kill()
            child.wait()
            child.close()
            timeout *= 2  # it may only have been slow

    def run(self) -> None:
        self._sender.send(None)
        super().run()
