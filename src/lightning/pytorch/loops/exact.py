# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""What ``ExactResume`` adds to a checkpoint on each rank, and when a resumed run gets it back."""

import os
from typing import TYPE_CHECKING, Any, Optional

import torch
from torch.utils.data import DataLoader

import lightning.pytorch as pl
from lightning.pytorch.loops._data.checkpoint import _batches_read_ahead, _Moment, _present_moment
from lightning.pytorch.loops._data.epoch import _saves_on_exception
from lightning.pytorch.loops._data.record import _is_plain_data
from lightning.pytorch.loops._data.saved_position import _SavedPosition
from lightning.pytorch.loops.logged_state import _load_logged_state, _logged_state
from lightning.pytorch.loops.resume import _as_of_epoch
from lightning.pytorch.utilities._snapshot.data import _generators_of
from lightning.pytorch.utilities._snapshot.generators import (
    _generator_state,
    _plain_state,
    _RandomState,
    _set_generator_state,
)
from lightning.pytorch.utilities._snapshot.snapshot import _swapped
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_END_HOOKS = ("on_train_batch_end", "on_validation_end")  # in which `ModelCheckpoint` saves before the model's turn
_SAVER_ATTRIBUTES = ("_last_global_step_saved", "_defer_save_until_validation")


class _ExactRun:
    """A batch or validation run that an exception cuts short is run again, so it is its start that gets saved."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop, self._trainer = loop, loop.trainer
        self._keeps_starts = _saves_on_exception(loop.trainer)
        self._start: Optional[tuple[_Moment, dict[str, Any]]] = None
        self._saved: Optional[dict[str, Any]] = None
        self._last: Optional[dict[str, Any]] = None  # as `fit` left it
        self._was_pending = False
        self._generators: tuple[int, list[Any]] = -1, []  # the epoch in which they were looked for, and those found
        self._gradients_at_start: list[tuple[int, int]] = []
        self.model_hooks = {name for name in _END_HOOKS if is_overridden(name, loop.trainer.lightning_module)}

    def note_start(self) -> None:
        """Called before a batch is fetched, and before a validation run."""
        if self._keeps_starts:
            self._gradients_at_start = self._gradient_versions()
            held = _batches_read_ahead(self._loop)
            buffers = {name: buffer.clone() for name, buffer in self._trainer.lightning_module.named_buffers()}
            self._start = (
                _present_moment(self._loop, held if _is_plain_data(held) else []),
                {**self._present_state(self._own_generators(of_this_epoch=True)), "buffers": buffers},
            )

    def _gradient_versions(self) -> list[tuple[int, int]]:
        """Each write to a tensor raises its version."""
        gradients = (parameter.grad for parameter in self._trainer.lightning_module.parameters())
        return [(id(gradient), gradient._version) for gradient in gradients if gradient is not None]

    def note_end(self) -> None:
        self._start = None

    def teardown(self) -> None:
        self._last = self.state_dict() if self._loop._data_fetcher is not None else self._last

    def earlier_moment(self) -> Optional[_Moment]:
        return self._start[0] if self._start is not None else None

    def _own_generators(self, of_this_epoch: bool = False) -> list[Any]:
        """Looking through a large model takes milliseconds, so for each batch the epoch's list has to do."""
        if of_this_epoch and self._generators[0] == self._trainer.current_epoch:
            return self._generators[1]
        model, datamodule = self._trainer.lightning_module, self._trainer.datamodule
        held = (*vars(model).values(), *getattr(datamodule, "__dict__", {}).values())
        found = _generators_of(*(value for value in held if not isinstance(value, (DataLoader, CombinedLoader))))
        self._generators = self._trainer.current_epoch, found
        return found

    def _savers(self) -> list[Any]:
        return [callback for callback in self._trainer.callbacks if isinstance(callback, pl.callbacks.ModelCheckpoint)]

    def _present_state(self, generators: list[Any]) -> dict[str, Any]:
        return {
            "random": _RandomState(self._trainer.strategy.root_device).state_dict(),
            "generators": [_plain_state(_generator_state(generator)) for generator in generators],
            "logged": _logged_state(self._trainer),
        }

    def state_dict(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop.epoch_loop
        if self._loop._data_fetcher is None and self._last is not None:
            return self._last
        progress = loop.batch_progress.current
        is_in_batch = progress.ready > progress.processed
        if self._start is None and (
            is_in_batch or (trainer.validating and not loop.val_loop.batch_progress.is_last_batch)
        ):
            _warn_inexact("it was saved inside a batch. Save on exceptions with `OnExceptionCheckpoint`")
        is_open = (progress.processed - loop._window_start) % trainer.accumulate_grad_batches != 0
        is_open = (
            is_open and (is_in_batch or not loop._num_ready_batches_reached())
        ) or not trainer.lightning_module.automatic_optimization
        if is_open and is_in_batch and self._start and self._gradients_at_start != self._gradient_versions():
            _warn_inexact("its gradients hold a part of the batch that was cut short. An earlier checkpoint is exact")
        parameters = trainer.lightning_module.named_parameters() if is_open else ()
        stoppers = (callback for callback in trainer.callbacks if isinstance(callback, pl.callbacks.EarlyStopping))
        return {
            **(self._present_state(self._own_generators()) if self._start is None else self._start[1]),
            "seed": os.environ.get("PL_GLOBAL_SEED"),
            "gradients": {name: _local(p.grad).to("cpu", copy=True) for name, p in parameters if p.grad is not None},
            "should_stop": trainer.should_stop and any(stopper.stopping_reason.value for stopper in stoppers),
            "hook": None if trainer.interrupted else trainer.lightning_module._current_fx_name,
            "savers": [
                (max(saver._last_global_step_saved, saver._step_being_saved), saver._defer_save_until_validation)
                for saver in self._savers()
            ],
        }

    def before_loaders(self, position: _SavedPosition) -> None:
        self._saved = position.own.get("run")
        if self._saved is None:
            rank_zero_warn(
                "The checkpoint was saved without `ExactResume`, so random numbers, logged metrics and the place in a"
                " plain dataloader start anew. Checkpoints from here on resume exactly."
            )
        elif not position.is_own:
            rank_zero_warn(
                "The checkpoint does not hold this run's ranks, because there were others or it was saved on an"
                " exception. Random numbers, logged metrics and accumulated gradients start anew."
            )
            self._saved = None
        else:
            self._was_pending = position.record["reload_is_pending"]
            self._restore_random_state()

    def after_loaders(self, have_drawn: bool) -> None:
        """``have_drawn`` says that the uninterrupted run built its loaders at this point too."""
        if self._saved is not None:
            self._loop._position.reload_is_pending |= self._was_pending and not have_drawn
            if have_drawn:
                present = self._present_state(self._own_generators())
                self._saved = {**self._saved, **{key: present[key] for key in ("random", "generators")}}
            self._restore_random_state(with_generators=False)

    def _restore_random_state(self, with_generators: bool = True) -> None:
        assert self._saved is not None
        _RandomState(self._trainer.strategy.root_device).load_state_dict(self._saved["random"])
        generators = self._own_generators() if with_generators else []
        for generator, state in zip(generators, self._saved["generators"]):
            _set_generator_state(generator, state)

    def _restore(self) -> Optional[str]:
        """Returns the hook that saved the checkpoint."""
        trainer, saved = self._trainer, self._saved
        if saved is None:
            return None
        self._restore_random_state(with_generators=False)
        _load_logged_state(trainer, saved["logged"])
        model, self._saved = trainer.lightning_module, None
        for name, gradient in saved["gradients"].items():
            parameter = model.get_parameter(name)
            parameter.grad = gradient.to(parameter.device) if gradient.is_sparse else torch.zeros_like(parameter)
            _local(parameter.grad).copy_(gradient)
        for name, value in saved.get("buffers", {}).items():
            model.get_buffer(name).copy_(value)
        for saver, values in (
            zip(self._savers(), saved["savers"]) if len(self._savers()) == len(saved["savers"]) else ()
        ):
            vars(saver).update(zip(_SAVER_ATTRIBUTES, values))
        trainer.should_stop |= saved["should_stop"]
        return saved["hook"]

    def _call_later_savers(self, hook: str, *args: Any) -> None:
        """Those that were listed after the one that saved.

        The others know that they have.

        """
        model = self._trainer.lightning_module
        with _swapped(model, _current_fx_name=hook):
            for saver in self._savers():
                getattr(saver, hook)(self._trainer, model, *args)

    def resume_in_mid_epoch(self) -> None:
        connector, loop = self._trainer._logger_connector, self._loop.epoch_loop
        if self._saved is None:
            return
        hook = self._restore()
        if loop.batch_progress.current.ready:
            connector._first_loop_iter = False  # or the first value logged would reset the epoch's
        if hook == "on_train_batch_end":
            self._call_later_savers(hook, None, None, loop.batch_idx)
            connector.on_batch_end()
            connector.update_train_step_metrics()
        elif hook == "on_validation_end":
            self._call_later_savers(hook)

    def resume_between_epochs(self) -> None:
        if self._restore() != "on_train_epoch_end":
            return
        loop, connector = self._loop.epoch_loop, self._trainer._logger_connector
        with _as_of_epoch(self._loop, self._trainer.current_epoch - 1):
            self._call_later_savers("on_train_epoch_end")
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            loop._batches_that_stepped -= 1  # an epoch's values are logged at its last step
            connector.update_train_epoch_metrics()
            loop._batches_that_stepped += 1


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _warn_inexact(reason: str) -> None:
    rank_zero_warn(f"This checkpoint will not resume exactly, because {reason}.")
