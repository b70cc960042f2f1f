# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Implements ``fit(ckpt_ignore=...)``, and warns of changed settings that a checkpoint overrides."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, repeat
from numbers import Real
from typing import TYPE_CHECKING, Any, Optional

from torch import Tensor

import lightning.pytorch as pl
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.callbacks.early_stopping import EarlyStopping, EarlyStoppingReason
from lightning.pytorch.callbacks.finetuning import BaseFinetuning
from lightning.pytorch.loops._data.record import _fit_loop_state
from lightning.pytorch.loops._resume.restore import _as_of_epoch
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities._compat.torch import _nested_schedulers
from lightning.pytorch.utilities._state.model import _is_torch_optimizer
from lightning.pytorch.utilities._state.records import _dump_record, _load_record
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop

_KEY = "settings"
_NAMES = ("schedule", "optimizer", "data", "callbacks")
_SCHEDULED = ("lr", "momentum", "betas")  # the options that schedulers move
_FIXED = ("initial_lr", "max_lr", "weight_decay")  # and some that nothing moves


@dataclass
class _SettingsRecord:
    """Describes the checkpoint key ``settings``."""

    configured: dict[str, str]  # as `configure_optimizers` had given them


def _parse_names(value: Any) -> frozenset[str]:
    items = [] if value is None else value.split(",") if isinstance(value, str) else value
    names = {str(item).strip().lower() for item in items} if isinstance(items, (list, tuple, set)) else {repr(items)}
    if unknown := sorted(names - set(_NAMES)):
        raise MisconfigurationException(f"`ckpt_ignore` takes any of {list(_NAMES)}, got {', '.join(unknown)}.")
    return frozenset(names)


def _as_text(value: Any) -> Optional[str]:
    """Returns a setting as text, or ``None`` for what is no setting, such as a function."""
    if isinstance(value, (Real, Tensor)) and not isinstance(value, bool):
        return f"{float(value):.12g}" if getattr(value, "ndim", 0) == 0 else None
    if isinstance(value, (list, tuple, dict)):
        items = [_as_text(item) for item in value]
        return None if None in items else f"({', '.join(items)})"  # type: ignore[arg-type]
    return repr(value) if isinstance(value, (str, bool)) else None


def _settings(trainer: "pl.Trainer") -> dict[str, str]:
    """Returns the optimizers' options and the schedulers' arguments, by path."""
    found: dict[str, Any] = {}
    for index, optimizer in enumerate(trainer.optimizers):
        for number, group in enumerate(optimizer.param_groups):
            keys = group.keys() - {"params", "param_names"} - ({"lr"} if "initial_lr" in group else set())
            found.update({f"optimizers[{index}].param_groups[{number}].{key}": group[key] for key in sorted(keys)})
    schedulers = (inner for config in trainer.lr_scheduler_configs for inner in _nested_schedulers(config.scheduler))
    for index, scheduler in enumerate(schedulers):
        names = inspect.signature(type(scheduler).__init__).parameters.keys() - {"last_epoch"}
        attributes = {name.lstrip("_"): value for name, value in getattr(scheduler, "__dict__", {}).items()}
        found.update({f"lr_schedulers[{index}].{name}": attributes.get(name) for name in sorted(names)})
    return {path: text for path, value in found.items() if (text := _as_text(value)) is not None}


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]


def _unmoved(trainer: "pl.Trainer", settings: dict[str, str]) -> dict[str, str]:
    """Returns the settings that the optimizers and schedulers do not change by themselves."""
    is_torchs = all(map(_is_torch_optimizer, trainer.optimizers))
    moved = {"lr"} if trainer.lr_scheduler_configs else set()
    moved |= {"momentum", "betas"} if "max_momentum" in map(_last_name, settings) else set()
    return {
        path: text
        for path, text in settings.items()
        if _last_name(path) not in moved and (is_torchs or _last_name(path) in ("lr", *_FIXED) or "lr_sched" in path)
    }


def _warn_of_overridden_arguments(model: Any, configured: Any, resumed: Any) -> None:
    """Names the model's float arguments that were given to ``LightningCLI``, and that a checkpoint has overridden."""
    if resumed is configured or resumed.get("ckpt_ignore") or not hasattr(configured.get("model"), "items"):
        return
    constructors = filter(inspect.isfunction, (vars(kind).get("__init__") for kind in reversed(type(model).__mro__)))
    defaults = {name: own.default for init in constructors for name, own in inspect.signature(init).parameters.items()}
    floats = {key: value for key, value in configured.model.items() if isinstance(value, float)}
    given = [key for key, value in floats.items() if value != defaults.get(_last_name(key), value)]
    if names := [key for key in given if floats[key] != resumed.model.get(key)]:
        rank_zero_warn(
            f"The checkpoint's hyperparameters override the model's arguments {names}. To use the given ones, pass"
            " `--ckpt_ignore=schedule`."
        )


class _Changes:
    """Takes from the present code what the user asks for, and names the changes that the checkpoint overrides."""

    def __init__(self, loop: "_FitLoop") -> None:
        self._loop = loop
        self._trainer = loop.trainer
        self.ignored: frozenset[str] = frozenset()  # what the resumed run does not take from its checkpoint
        self.has_tuned_lr = False  # which may come out otherwise in each run
        self._configured: dict[str, str] = {}
        self._groups: list[list[dict[str, Any]]] = []  # the options of each optimizer's groups, as configured
        self._overridden: list[tuple[str, str, str]] = []  # a path, its value in the code, and that in the checkpoint
        self._saved_steps: Optional[list[int]] = None  # of the checkpoint's schedulers, if ours have to catch up

    def request(self, ckpt_ignore: Any, ckpt_path: Any) -> Any:
        """Returns the checkpoint to resume from.

        A job that is restarted must not lose its state again.

        """
        ignored = _parse_names(ckpt_ignore)
        connector = self._trainer._checkpoint_connector
        is_restarted = ckpt_path is None or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        if ignored and is_restarted and SLURMEnvironment.detect() and connector._hpc_resume_path:
            rank_zero_info("This job has been requeued, so it continues from its own checkpoint, and keeps its state.")
            ignored &= {"schedule"}
            ckpt_path = "hpc"
        if ignored and ckpt_path is None and not connector._user_managed:
            raise MisconfigurationException("`ckpt_ignore` needs a checkpoint. Pass `ckpt_path`, or leave it out.")
        if ckpt_path in ("last", "hpc") and ignored - {"schedule"}:
            raise MisconfigurationException(
                f"With `ckpt_path={ckpt_path!r}`, `ckpt_ignore` takes only 'schedule', since a restarted job would lose"
                f" its state each time. To ignore {sorted(ignored - {'schedule'})} once, pass the checkpoint's path."
            )
        strategy = self._trainer.strategy
        is_deepspeed = isinstance(strategy, pl.strategies.DeepSpeedStrategy)
        if is_deepspeed and ignored & {"schedule", "optimizer"}:
            raise MisconfigurationException(
                "DeepSpeed loads its optimizer itself, so `ckpt_ignore` cannot leave it out."
            )
        self.ignored = ignored
        self._overridden = []
        self._saved_steps = None
        return ckpt_path

    def before_callbacks(self, checkpoint: dict[str, Any]) -> None:
        """Edits the callbacks' states.

        A finetuning callback's holds the groups that the optimizer's state is for.

        """
        trainer = self._trainer
        if trainer.state.fn != "fit" or not (states := checkpoint.get("callbacks")):
            return
        if "callbacks" in self.ignored:
            kept = {callback.state_key for callback in trainer.callbacks if isinstance(callback, BaseFinetuning)}
            for key in states.keys() - kept:
                del states[key]
            return
        for stopper in (callback for callback in trainer.callbacks if isinstance(callback, EarlyStopping)):
            state = states.get(stopper.state_key, {})
            is_out_of_patience = state.get("stopping_reason") == EarlyStoppingReason.PATIENCE_EXHAUSTED.value
            if is_out_of_patience and stopper.patience > state["wait_count"]:
                state.update(
                    patience=stopper.patience, stopped_epoch=0, stopping_reason=0, stopping_reason_message=None
                )
            elif state.get("patience", stopper.patience) != stopper.patience:
                self._overridden.append(("EarlyStopping.patience", str(stopper.patience), str(state["patience"])))
            if state.get("stopping_reason"):
                outcome = "it continues until the next check" if self._loop._exact is None else "it stays ended"
                rank_zero_warn(
                    f"`EarlyStopping` has ended the run that is being resumed, and {outcome}. To train on, raise its"
                    " `patience`, remove it, or pass `ckpt_ignore=['callbacks']`."
                )

    def note_settings(self) -> None:
        """Notes the result of ``configure_optimizers``, before any hook can change it."""
        optimizers = self._trainer.optimizers
        self._configured = _settings(self._trainer)
        self._groups = [
            [deepcopy({key: group[key] for key in group if key != "params"}) for group in optimizer.param_groups]
            for optimizer in (optimizers if self.ignored else ())
        ]

    @contextmanager
    def loading_optimizers(self, checkpoint: dict[str, Any]) -> Iterator[None]:
        """Wraps the loading of the optimizers and schedulers."""
        trainer = self._trainer
        plain = _fit_loop_state(checkpoint).get(_KEY)
        saved = None if plain is None else _load_record(_SettingsRecord, plain, _KEY).configured
        # a plateau cannot be replayed, so a job that is restarted with the same settings keeps its scheduler
        has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if "optimizer" in self.ignored or (
            "schedule" in self.ignored and not (has_plateau and saved == self._configured)
        ):
            self._saved_steps = [state.get("last_epoch", 0) for state in checkpoint.get("lr_schedulers", ())]
            checkpoint["lr_schedulers"] = []
        if "optimizer" in self.ignored:
            checkpoint["optimizer_states"] = []
        try:
            yield
        except KeyError:  # Adam fails as it loads another optimizer's state
            self.check_optimizers()
            raise
        loaded = _settings(trainer)
        saved = _unmoved(trainer, loaded) if saved is None else saved
        if self._saved_steps is None:
            self._note_overridden(saved, loaded)
            self._configured = saved
        else:
            self._use_configured_options({path for path, text in saved.items() if loaded.get(path, text) != text})
        if self._overridden:
            listed = "; ".join(f"`{path}` is {own} in the code and {old} there" for path, own, old in self._overridden)
            rank_zero_warn(
                f"The checkpoint overrides settings that have changed: {listed}. To use the new ones, pass"
                " `ckpt_ignore=['schedule']` to `fit`, or `['callbacks']` for those of a callback."
            )

    def check_optimizers(self) -> None:
        """Raises if the next step would fail for an option that neither loading nor a hook has filled in."""
        for optimizer in filter(_is_torch_optimizer, self._trainer.optimizers):
            # loading adds `differentiable` to the defaults of optimizers that do not read it
            if missing := sorted(optimizer.defaults.keys() - optimizer.param_groups[0].keys() - {"differentiable"}):
                raise ValueError(
                    f"The checkpoint holds the state of another optimizer than `{type(optimizer).__name__}`: it lacks"
                    f" the options {missing}. To start this one anew, pass `ckpt_ignore=['optimizer']` to `fit`."
                )

    def _note_overridden(self, saved: dict[str, str], loaded: dict[str, str]) -> None:
        by_name: dict[Any, tuple[str, str, str]] = {}  # one of many groups is enough
        for path, text in self._without_tuned(self._configured).items():
            if text not in (saved.get(path, text), loaded.get(path, text)):
                by_name.setdefault((path.partition(".")[0], _last_name(path)), (path, text, saved[path]))
        self._overridden += by_name.values()

    def _without_tuned(self, settings: dict[str, str]) -> dict[str, str]:
        tuned = ("lr", "eta_min") if self.has_tuned_lr else ()
        return {path: text for path, text in settings.items() if not _last_name(path).endswith(tuned)}

    def _use_configured_options(self, moved: set[str]) -> None:
        """Gives the optimizers the options from the code.

        Those that training has ``moved`` and no scheduler sets stay, since they are an optimizer's state.

        """
        for index, (optimizer, configured) in enumerate(zip(self._trainer.optimizers, self._groups)):
            if "optimizer" in self.ignored:  # a sharded strategy has loaded it with the weights
                optimizer.state.clear()
            for number, (group, options) in enumerate(zip(optimizer.param_groups, configured)):
                for key, value in options.items():
                    is_state = f"optimizers[{index}].param_groups[{number}].{key}" in moved
                    if "optimizer" in self.ignored or key in (*_SCHEDULED, *_FIXED) or not is_state:
                        group[key] = value

    def move_schedulers(self) -> None:
        """Steps the schedulers on to the point from which the run continues."""
        trainer = self._trainer
        loop = self._loop
        assert loop._resume is not None
        if self._saved_steps is None:
            if loop._resume.skips_epoch_end:
                with _as_of_epoch(loop, trainer.current_epoch - 1):
                    loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            return
        epochs = trainer.current_epoch + (loop._resume.mid_epoch and loop.epoch_loop.batch_progress.is_last_batch)
        for config, saved_steps in zip(trainer.lr_scheduler_configs, chain(self._saved_steps, repeat(0))):
            steps = (trainer.global_step if config.interval == "step" else epochs) // config.frequency
            steps = steps if trainer.lightning_module.automatic_optimization else saved_steps
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of stepping before the optimizer
                for _ in range(0 if config.reduce_on_plateau else steps):
                    call._call_lightning_module_hook(trainer, "lr_scheduler_step", config.scheduler, None)

    def state_dict(self) -> dict[str, Any]:
        """Returns the key ``settings``, unless the optimizers and schedulers in the checkpoint say as much."""
        configured = self._without_tuned(self._configured)
        if not configured or configured == _unmoved(self._trainer, _settings(self._trainer)):
            return {}
        return {_KEY: _dump_record(_SettingsRecord(configured))}
