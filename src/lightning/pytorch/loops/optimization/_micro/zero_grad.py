# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Zeroes the gradients where a plain run does: after a window's first step, and before its backward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Callable, Optional

from lightning.pytorch.loops.optimization._micro.attempts import _Stage
from lightning.pytorch.loops.optimization._micro.options import _is_sharded
from lightning.pytorch.loops.optimization._micro.weight_guard import _list_names, _WeightGuard
from lightning.pytorch.utilities._dispatch_internals import _Observer
from lightning.pytorch.utilities._snapshot.snapshot import _override_attributes
from lightning.pytorch.utilities._snapshot.undo_state import _State


def _call_zero_grad(zero_grad: Callable[[], None], stage: _Stage, start: Optional[_State], is_split: bool) -> None:
    """Calls the hooks that zero the gradients.

    They run once, so what they log and change has to outlast an attempt that fails after them.

    Args:
        zero_grad: Calls ``on_before_zero_grad`` and ``optimizer_zero_grad``.
        stage: The training stage.
        start: The state that a retry goes back to, if there can be one.
        is_split: Whether the batch runs in parts.

    """
    if not stage.has_zero_grad_hook:
        zero_grad()
        return
    results = stage.trainer._results
    assert results is not None
    with ExitStack() as stack:
        stack.enter_context(_override_attributes(results, log=partial(type(results).log, results)))
        if start is not None:
            stack.enter_context(start.keep_changes())
        if (is_split or stage.retries) and not stage.has_checked_zero_grad:
            stack.enter_context(_warn_of_writes(stage))
        zero_grad()


@contextmanager
def _warn_of_writes(stage: _Stage) -> Iterator[None]:
    """Warns if the hook changes the model, as the update of a moving-average teacher does."""
    guard = _WeightGuard(None if _is_sharded(stage.trainer) else stage.trainer.lightning_module)
    with _Observer(False, guard.before_write):
        yield
    stage.has_checked_zero_grad = True
    if changed := set(guard.changes()):
        stage.warn_once(
            f"`on_before_zero_grad` changes {_list_names(changed)}. Later micro-batches and retries see the new values,"
            " so a step that reads them may not give the whole batch's result. Move the update to a batch hook, such as"
            " `on_train_batch_end`."
        )
