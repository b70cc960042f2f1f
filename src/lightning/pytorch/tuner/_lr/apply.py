# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gives a learning rate to optimizers in a way that their schedulers do not undo."""

import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Optional

from torch import Tensor

from lightning.pytorch.core.optimizer import _init_optimizers_and_lr_schedulers
from lightning.pytorch.utilities._compat.torch import _nested_schedulers, _set_last_lr
from lightning.pytorch.utilities._state.snapshot import _Snapshot
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_setattr
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    import lightning.pytorch as pl

# where schedulers keep the learning rates from which they compute the next one
_GROUP_KEYS = ("initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_LISTS = ("base_lrs", "max_lrs", "min_lrs")
_SCHEDULER_LRS = ("eta_min", "default_min_lr")  # one for all groups


def _set_lr(group: dict[str, Any], lr: float) -> None:
    if isinstance(group["lr"], Tensor):  # a captured or compiled optimizer reads this very tensor
        group["lr"].fill_(lr)
    else:
        group["lr"] = lr


def _lr_is_rising(trainer: "pl.Trainer") -> bool:
    """Returns whether the schedule is warming up.

    It steps the schedulers, so it belongs inside a trial.

    """
    group = trainer.optimizers[0].param_groups[0]
    before = float(group["lr"])
    for config in trainer.lr_scheduler_configs:
        # a scheduler may need a metric, be at its end, or object to stepping before its optimizer
        with warnings.catch_warnings(), suppress(Exception):
            warnings.simplefilter("ignore")
            config.scheduler.step()  # type: ignore[call-arg]
    return float(group["lr"]) > before


def _base_lr(trainer: "pl.Trainer", group: dict[str, Any]) -> float:
    """Returns the learning rate that the schedule was built from."""
    return float(
        group.get("max_lr", group.get("initial_lr", group["lr"])) if trainer.lr_scheduler_configs else group["lr"]
    )


def _relative_lrs(trainer: "pl.Trainer", nominal: Any) -> list[float]:
    """Returns each group's learning rate relative to the group with the model's ``nominal`` learning rate, or the
    fastest."""
    groups = trainer.optimizers[0].param_groups
    bases = [_base_lr(trainer, group) for group in groups]
    lrs = [float(group["lr"]) for group in groups]
    is_known = isinstance(nominal, float) and nominal > 0 and nominal in bases
    lead = bases.index(nominal if is_known else max(bases))
    lrs = lrs if lrs[lead] else bases  # a warm-up may start at zero
    return [lr / lrs[lead] if lrs[lead] else 1.0 for lr in lrs]


def _use_new_lr(trainer: "pl.Trainer", lrs: list[float], as_base: bool, lead: float) -> None:
    """Scales the whole schedule.

    Args:
        trainer: Has one optimizer.
        lrs: The new learning rate of each parameter group.
        as_base: Makes them the ones that the schedule was built from, instead of the current ones. In a warm-up the
            current learning rate is a small part of the peak, and scaling by it would send the peak far too high.
        lead: The learning rate that was found, whose group sets the scale of learning rates that all groups share.

    """
    schedulers = [inner for config in trainer.lr_scheduler_configs for inner in _nested_schedulers(config.scheduler)]
    lead_index = lrs.index(lead) if lead in lrs else 0
    for index, (group, lr) in enumerate(zip(trainer.optimizers[0].param_groups, lrs)):
        current = float(group["lr"])
        base = _base_lr(trainer, group)
        reference = base if as_base or not current else current
        _set_lr(group, lr * (current / reference) if reference else lr)
        scale = lr / reference if reference else 1.0
        group.update({key: group[key] * scale for key in _GROUP_KEYS if key in group})
        for scheduler in schedulers if index == lead_index else ():
            for name in _SCHEDULER_LRS:
                if value := getattr(scheduler, name, None):
                    setattr(scheduler, name, value * scale)
        lists = {id(v): v for s in schedulers for name in _SCHEDULER_LISTS if (v := getattr(s, name, None))}
        for values in lists.values():
            if index < len(values):  # a group that was added later has no entry
                values[index] = values[index] * scale
    for scheduler in schedulers:
        _set_last_lr(scheduler, [float(group["lr"]) for group in trainer.optimizers[0].param_groups])


def _configured_lrs(trainer: "pl.Trainer") -> Optional[list[float]]:
    """Returns the learning rates that ``configure_optimizers`` gives now, or ``None`` if it cannot be called again."""
    model = trainer.lightning_module
    before = _Snapshot()
    before.keep_rng_state()
    before.keep_items(vars(model))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimizers, _ = _init_optimizers_and_lr_schedulers(model)
    except Exception:
        return None
    finally:
        before.restore()
    return [float(group.get("initial_lr", group["lr"])) for optimizer in optimizers for group in optimizer.param_groups]


def _set_attribute(trainer: "pl.Trainer", name: str, lr: float) -> None:
    """Sets the model's learning rate, and warns if the optimizer does not follow it."""
    model = trainer.lightning_module
    nominal = lightning_getattr(model, name)
    # in mid-run, training continues with the optimizer that has been given the learning rate
    before = _configured_lrs(trainer) if trainer.global_step == 0 else None
    lightning_setattr(model, name, lr)
    if before is not None and lr != nominal and before == _configured_lrs(trainer):
        rank_zero_warn(
            f"`lr_find` has set `{name}` to {lr:.3g}, but `configure_optimizers` does not use it, so the next"
            f" `trainer.fit()` trains at {before[0]:.3g}, unless a hook applies it. Build the optimizer from `{name}`,"
            " or pass `attr_name`."
        )
