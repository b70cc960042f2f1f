# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The entry to the learning rate search, and its results."""

import logging
import math
from typing import TYPE_CHECKING, Any, Optional, Union

import torch

from lightning.pytorch.tuner._lr.apply import _use_new_rate
from lightning.pytorch.tuner._lr.sweep import _sweep
from lightning.pytorch.tuner._plot import _pyplot
from lightning.pytorch.utilities._arguments import _whole_number
from lightning.pytorch.utilities.parsing import lightning_hasattr, lightning_setattr
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

    import lightning.pytorch as pl

log = logging.getLogger(__name__)

_USUAL_NAMES = ("lr", "learning_rate")


class _LRFinder:
    """The rates that a search tried, and the smoothed loss at each.

    Args:
        mode: How the rate rises, ``"linear"`` or ``"exponential"``.
        lr_min: The first rate.
        lr_max: The last rate.
        num_training: The number of rates.

    Attributes:
        results: The lists ``"lr"`` and ``"loss"``. They are shorter than ``num_training`` if the loss diverged.

    """

    def __init__(self, mode: str, lr_min: float, lr_max: float, num_training: int) -> None:
        if mode not in ("linear", "exponential"):
            raise ValueError(f"`mode` must be 'linear' or 'exponential', got {mode!r}.")
        self.mode, self.lr_min, self.lr_max, self.num_training = mode, lr_min, lr_max, num_training
        self.results: dict[str, Any] = {}
        self._total_batch_idx = 0
        self._optimal_idx: Optional[int] = None

    def _rate(self, step: int) -> float:
        progress = (step + 1) / self.num_training if step else 0.0
        if self.mode == "linear":
            return self.lr_min + progress * (self.lr_max - self.lr_min)
        return self.lr_min * (self.lr_max / self.lr_min) ** progress

    def suggestion(self, skip_begin: int = 10, skip_end: int = 1) -> Optional[float]:
        """Returns the rate at which the loss fell most steeply, or ``None`` if there are too few points.

        Args:
            skip_begin: How many of the first rates to ignore, at which the smoothed loss is still unsteady.
            skip_end: How many of the last rates to ignore, at which training may already be diverging.

        """
        rates, losses = self.results["lr"], self.results["loss"]
        usable = [i for i in range(skip_begin, len(losses) - skip_end) if math.isfinite(losses[i])]
        self._optimal_idx = None
        if len(usable) < 2:
            log.error(
                f"Failed to compute suggestion for learning rate from {len(usable)} usable point(s). Raise"
                " `num_training`, or lower `min_lr` if the loss diverged at once."
            )
            return None
        x, y = (torch.tensor([float(values[i]) for i in usable]) for values in (rates, losses))
        self._optimal_idx = usable[int(torch.gradient(y, spacing=[x])[0].argmin())]
        return rates[self._optimal_idx]

    def plot(
        self, suggest: bool = False, show: bool = False, ax: Optional["Axes"] = None
    ) -> Optional[Union["Figure", "SubFigure"]]:
        """Plots the loss against the rate, and returns the figure.

        Args:
            suggest: Whether to mark the suggested rate.
            show: Whether to open the figure as well.
            ax: The axes to draw on. By default a new figure is made.

        """
        plt = _pyplot()
        axes = plt.subplots()[1] if ax is None else ax
        rates, losses = self.results["lr"], self.results["loss"]
        axes.plot(rates, losses)
        axes.set(xlabel="Learning rate", ylabel="Loss", xscale="log" if self.mode == "exponential" else "linear")
        if suggest and (rate := self.suggestion()) is not None:
            axes.plot(rate, losses[self._optimal_idx], "o", color="red", markersize=10)
        if show:
            plt.show()
        return axes.figure


def _determine_lr_attr_name(model: "pl.LightningModule", attr_name: str = "") -> str:
    for name in (attr_name,) if attr_name else _USUAL_NAMES:
        if lightning_hasattr(model, name):
            return name
    if attr_name:
        raise AttributeError(f"Neither the model nor its `hparams` has `{attr_name}`. Correct `attr_name`.")
    raise AttributeError(
        f"To be updated with the learning rate, the model or its `hparams` should have one of these fields:"
        f" {_USUAL_NAMES}. Name another in `attr_name`, or pass `update_attr=False`."
    )


def _lr_find(
    trainer: "pl.Trainer",
    model: "pl.LightningModule",
    min_lr: float = 1e-8,
    max_lr: float = 1,
    num_training: int = 100,
    mode: str = "exponential",
    early_stop_threshold: Optional[float] = 4.0,
    update_attr: bool = False,
    attr_name: str = "",
    weights_only: Optional[bool] = None,  # no checkpoint is read but one that this search has just written
) -> Optional[_LRFinder]:
    """Searches from inside a hook.

    :class:`~lightning.pytorch.callbacks.LearningRateFinder` explains the arguments.

    """
    if trainer.fast_dev_run:
        rank_zero_warn("Skipping learning rate finder since `fast_dev_run` is enabled.")
        return None
    finder = _LRFinder(mode, min_lr, max_lr, _whole_number("num_training", num_training))
    if mode == "exponential" and min(min_lr, max_lr) <= 0:
        raise ValueError(f"`min_lr` and `max_lr` must be positive in exponential mode, got {min_lr} and {max_lr}.")
    name = _determine_lr_attr_name(model, attr_name) if update_attr else None
    sweep = _sweep(trainer, list(map(finder._rate, range(finder.num_training))), early_stop_threshold)
    finder.results, finder._total_batch_idx = sweep.results, sweep.last_batch_idx
    if (tried := len(finder.results["lr"])) < finder.num_training:
        log.info(f"LR finder stopped early, after {tried} of {finder.num_training} steps.")
    if name is not None and (rate := finder.suggestion()) is not None:
        lightning_setattr(model, name, rate)
        _use_new_rate(trainer, rate, as_base=sweep.is_warming_up or trainer.global_step == 0)
        log.info(f"Learning rate set to {rate}")
    return finder
