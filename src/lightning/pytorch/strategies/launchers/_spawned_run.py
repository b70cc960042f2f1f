# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Ends a run in spawned processes as it would end in the main one: on SIGTERM, an exception or a ``Tuner``'s exit."""

import signal
import threading
from contextlib import ExitStack
from typing import Any, Callable, Optional

from torch.multiprocessing import ProcessContext, ProcessExitedException

import lightning.pytorch as pl  # the launchers are imported before what is used of it here
from lightning.pytorch.utilities.exceptions import SIGTERMException, _TunerExitException

_SIGTERM_EXIT_CODES = (128 + signal.SIGTERM, -signal.SIGTERM)


def _run_on_rank(trainer: Any, function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Calls ``function``, and does what the main process cannot do after an exception, since it lacks the run."""
    try:
        return function(*args, **kwargs)
    except _TunerExitException:
        pl.trainer.call._call_teardown_hook(trainer)
        trainer._teardown()
        trainer.state.status = pl.trainer.states.TrainerStatus.FINISHED
        trainer.state.stage = None
        return None
    except BaseException as exception:
        if trainer is not None:
            trainer.state.status = pl.trainer.states.TrainerStatus.INTERRUPTED
            for callback in trainer.checkpoint_callbacks:
                callback.on_exception(trainer, trainer.lightning_module, exception)
            trainer.strategy.checkpoint_io.teardown()  # waits for an asynchronous save
        raise


def _join(launcher: Any, context: ProcessContext, trainer: Optional["pl.Trainer"]) -> None:
    """Waits for the ranks.

    During ``fit`` it passes SIGTERM on to them, so that they stop between two batches.

    """
    own_handler = signal.getsignal(signal.SIGTERM)
    received_sigterm = False

    def pass_on(signum: int, frame: Any) -> None:
        nonlocal received_sigterm
        received_sigterm = True
        launcher.kill(signum)
        if callable(own_handler):
            own_handler(signum, frame)

    with ExitStack() as stack:
        if trainer is not None and trainer.state.fn == "fit" and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, pass_on)
            stack.callback(signal.signal, signal.SIGTERM, own_handler or signal.SIG_DFL)
        try:
            while not context.join():
                pass
        except ProcessExitedException as error:
            if error.exit_code in _SIGTERM_EXIT_CODES:
                raise SIGTERMException from error
            raise
    if received_sigterm and not callable(own_handler):  # it came after the ranks' last vote
        raise SIGTERMException
