# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Takes back what the ``Tuner`` changes when it starts the Trainer for a search."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, Callable, TypeVar, cast

from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch.utilities._compat.torch import _uncompiled
from lightning.pytorch.utilities._state.snapshot import _use_callbacks

if TYPE_CHECKING:
    import lightning.pytorch as pl

_Method = TypeVar("_Method", bound=Callable)


def _is_inside_a_run(trainer: "pl.Trainer") -> bool:
    return trainer.state.status == "running" and trainer.lightning_module._current_fx_name is not None


def _leaves_trainer_unchanged(method: _Method) -> _Method:
    """Decorates a method of the ``Tuner``, which starts the Trainer unless that is running already."""

    @wraps(method)
    def wrapper(self: Any, model: "pl.LightningModule", *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if _is_inside_a_run(trainer):
            return method(self, model, *args, **kwargs)
        module = trainer.lightning_module if model is None else _uncompiled(model)
        with _preserve_trainer_state(trainer, module), _use_callbacks(trainer, trainer.callbacks):
            try:
                with _reraise_keyboard_interrupt():
                    return method(self, model, *args, **kwargs)
            finally:
                if hasattr(trainer.strategy, "_tuned_model"):
                    trainer.strategy._tuned_model = trainer.strategy.model

    return cast(_Method, wrapper)


@contextmanager
def _preserve_trainer_state(trainer: "pl.Trainer", model: "pl.LightningModule") -> Iterator[None]:
    strategy = trainer.strategy
    checkpoints = trainer._checkpoint_connector
    logs = trainer._logger_connector
    kept: list[tuple[Any, tuple[str, ...]]] = [
        (trainer, ("should_stop",)),
        (checkpoints, ("_ckpt_path", "_user_managed", "_loaded_checkpoint")),
        (logs, ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")),
        *((module, ("training",)) for module in model.modules()),
    ]
    if strategy.optimizers and strategy.lightning_module is model:  # those of an earlier `fit`
        kept.append((strategy, ("optimizers", "lr_scheduler_configs")))
    if hasattr(strategy.launcher, "_already_fit"):  # a spawning strategy may fit only once, and this is not that once
        kept.append((strategy.launcher, ("_already_fit",)))
    values = [(owner, name, getattr(owner, name)) for owner, names in kept for name in names]
    rng_state = _collect_rng_states(include_cuda=False)
    try:
        yield
    finally:
        _set_rng_states(rng_state)
        for owner, name, value in values:
            setattr(owner, name, value)


@contextmanager
def _reraise_keyboard_interrupt() -> Iterator[None]:
    """Raises Ctrl-C as ``KeyboardInterrupt``, and keeps its handler.

    The Trainer would exit, and ignore the key from then on.

    """
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as exit:
        if not isinstance(exit.__context__, KeyboardInterrupt):
            raise
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
        raise exit.__context__ from None
