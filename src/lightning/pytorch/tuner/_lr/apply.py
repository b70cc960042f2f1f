# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Gives a learning rate to optimizers in a way that their schedulers do not undo."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    import lightning.pytorch as pl

# where schedulers keep the rates from which they compute the next one
_GROUP_KEYS = ("initial_lr", "max_lr", "min_lr")
_SCHEDULER_LISTS = ("base_lrs", "max_lrs")


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], Tensor):  # a captured or compiled optimizer reads this very tensor
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _nested(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _nested(inner)


def _rate_is_rising(trainer: "pl.Trainer") -> bool:
    """Steps the schedulers to find out, so it belongs inside a trial."""
    group = trainer.optimizers[0].param_groups[0]
    before = float(group["lr"])
    for config in trainer.lr_scheduler_configs:
        # a scheduler may need a metric, be at its end, or object to stepping before its optimizer
        with warnings.catch_warnings(), suppress(Exception):
            warnings.simplefilter("ignore")
            config.scheduler.step()  # type: ignore[call-arg]
    return float(group["lr"]) > before


def _base_rate(trainer: "pl.Trainer", group: dict[str, Any]) -> float:
    """The rate that the schedule was built from."""
    return float(
        group.get("max_lr", group.get("initial_lr", group["lr"])) if trainer.lr_scheduler_configs else group["lr"]
    )


def _shares(trainer: "pl.Trainer", nominal: Any) -> list[float]:
    """Each group's rate, relative to the group that was built with the model's ``nominal`` rate, or the fastest."""
    groups = trainer.optimizers[0].param_groups
    bases, rates = [_base_rate(trainer, group) for group in groups], [float(group["lr"]) for group in groups]
    is_known = isinstance(nominal, float) and nominal > 0 and nominal in bases
    lead = bases.index(nominal if is_known else max(bases))
    rates = rates if rates[lead] else bases  # a warm-up may start at zero
    return [rate / rates[lead] if rates[lead] else 1.0 for rate in rates]


def _use_new_rate(trainer: "pl.Trainer", rates: list[float], as_base: bool) -> None:
    """Scales the whole schedule.

    Args:
        trainer: Has one optimizer.
        rates: The new rate of each parameter group.
        as_base: Makes them the ones that the schedule was built from, instead of the current ones. In a warm-up the
            current rate is a small part of the peak, and scaling by it would send the peak far too high.

    """
    schedulers = [inner for config in trainer.lr_scheduler_configs for inner in _nested(config.scheduler)]
    for index, (group, rate) in enumerate(zip(trainer.optimizers[0].param_groups, rates)):
        current, base = float(group["lr"]), _base_rate(trainer, group)
        reference = base if as_base or not current else current
        _set_rate(group, rate * (current / reference) if reference else rate)
        scale = rate / reference if reference else 1.0
        group.update({key: group[key] * scale for key in _GROUP_KEYS if key in group})
        lists = {id(v): v for s in schedulers for name in _SCHEDULER_LISTS if (v := getattr(s, name, None))}
        for values in lists.values():
            if index < len(values):  # a group that was added later has no entry
                values[index] = values[index] * scale
    for scheduler in schedulers:
        if hasattr(scheduler, "_last_lr"):
            scheduler._last_lr = [float(group["lr"]) for group in trainer.optimizers[0].param_groups]
