# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Starts a learning rate search, and holds its results."""

import logging
import math
from typing import TYPE_CHECKING, Any, Optional, Union

from lightning.pytorch.tuner._lr.apply import _relative_lrs, _set_attribute, _use_new_lr
from lightning.pytorch.tuner._lr.curve import _UNSTEADY_STEPS, _middle_of_fall
from lightning.pytorch.tuner._lr.sweep import _check_may_sweep, _sweep
from lightning.pytorch.tuner._trial.hyperparameters import _record_tuned
from lightning.pytorch.tuner.report import _pyplot
from lightning.pytorch.utilities._arguments import _flag, _number, _whole_number
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

    import lightning.pytorch as pl

log = logging.getLogger(__name__)

_USUAL_NAMES = ("lr", "learning_rate")


class _LRFinder:
    """The learning rates that a search tried, and the smoothed loss at each.

    Args:
        mode: How the learning rate rises, ``"linear"`` or ``"exponential"``.
        lr_min: The first learning rate.
        lr_max: The last learning rate.
        num_training: The number of learning rates.

    Attributes:
        results: The lists ``"lr"`` and ``"loss"``. They are shorter than ``num_training`` if the loss diverged.

    """

    def __init__(self, mode: str, lr_min: float, lr_max: float, num_training: int) -> None:
        if mode not in ("linear", "exponential"):
            raise ValueError(f"`mode` must be 'linear' or 'exponential', got {mode!r}.")
        self.mode = mode
        self.lr_min = lr_min
        self.lr_max = lr_max
        self.num_training = num_training
        self.results: dict[str, Any] = {}
        self._total_batch_idx = 0
        self._optimal_idx: Optional[int] = None

    def _lr_at(self, step: int) -> float:
        progress = (step + 1) / self.num_training if step else 0.0
        if self.mode == "linear":
            return self.lr_min + progress * (self.lr_max - self.lr_min)
        return self.lr_min * (self.lr_max / self.lr_min) ** progress

    def suggestion(self, skip_begin: Optional[int] = None, skip_end: int = 1) -> Optional[float]:
        """Returns the learning rate in the middle of the loss's fall, or ``None`` if the loss fell no more than by
        chance.

        Args:
            skip_begin: How many of the first learning rates to ignore. By default 10, or none in linear mode, whose
                first steps span most of the orders of magnitude.
            skip_end: How many of the last learning rates to ignore, at which training may already be diverging.

        """
        if skip_begin is None:
            skip_begin = _UNSTEADY_STEPS if self.mode == "exponential" else 0
        lrs = self.results["lr"]
        losses = self.results["loss"]
        finite = [i for i in range(len(losses) - skip_end) if math.isfinite(losses[i])]
        skipped = sum(i < skip_begin for i in finite)
        self._optimal_idx = None
        if len(finite) - skipped < 2:
            log.error(
                f"Failed to compute suggestion for learning rate from {len(finite) - skipped} usable point(s). Raise"
                " `num_training`, or lower `min_lr` if the loss diverged at once."
            )
            return None
        middle = _middle_of_fall([float(losses[i]) for i in finite], skipped)
        if middle is None:
            rank_zero_warn(
                f"No learning rate is suggested: the loss never fell by more than its noise between {lrs[0]:.2g} and"
                f" {lrs[-1]:.2g}. Try a wider range, more steps, or larger batches."
            )
            return None
        self._optimal_idx = finite[middle]
        return lrs[self._optimal_idx]

    def plot(
        self, suggest: bool = False, show: bool = False, ax: Optional["Axes"] = None
    ) -> Optional[Union["Figure", "SubFigure"]]:
        """Plots the loss against the learning rate, and returns the figure.

        Args:
            suggest: Whether to mark the suggested learning rate.
            show: Whether to open the figure as well.
            ax: The axes to draw on. By default a new figure is made.

        """
        plt = _pyplot()
        axes = plt.subplots()[1] if ax is None else ax
        lrs = self.results["lr"]
        losses = self.results["loss"]
        axes.plot(lrs, losses)
        axes.set(xlabel="Learning rate", ylabel="Loss", xscale="log" if self.mode == "exponential" else "linear")
        if suggest and (lr := self.suggestion()) is not None:
            axes.plot(lr, losses[self._optimal_idx], "o", color="red", markersize=10)
        if show:
            plt.show()
        return axes.figure


def _find_lr_attr_name(model: "pl.LightningModule", attr_name: str) -> Optional[str]:
    return next((name for name in ([attr_name] if attr_name else _USUAL_NAMES) if lightning_hasattr(model, name)), None)


def _determine_lr_attr_name(model: "pl.LightningModule", attr_name: str = "") -> str:
    if name := _find_lr_attr_name(model, attr_name):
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
    min_lr = _number("min_lr", min_lr)
    max_lr = _number("max_lr", max_lr)
    if early_stop_threshold is not None:
        early_stop_threshold = _number("early_stop_threshold", early_stop_threshold)
    mode = str(mode).lower()
    finder = _LRFinder(mode, min_lr, max_lr, _whole_number("num_training", num_training))
    if min_lr > max_lr:
        raise ValueError(f"`min_lr` must not be above `max_lr`, got {min_lr} and {max_lr}. Swap them.")
    if mode == "exponential" and min(min_lr, max_lr) <= 0:
        raise ValueError(f"`min_lr` and `max_lr` must be positive in exponential mode, got {min_lr} and {max_lr}.")
    name = _determine_lr_attr_name(model, attr_name) if _flag("update_attr", update_attr) else None
    _check_may_sweep(trainer)
    nominal = _find_lr_attr_name(model, attr_name)
    ratios = _relative_lrs(trainer, nominal and lightning_getattr(model, nominal))
    sweep = _sweep(trainer, list(map(finder._lr_at, range(finder.num_training))), ratios, early_stop_threshold)
    finder.results = sweep.results
    finder._total_batch_idx = sweep.last_batch_idx
    if (tried := len(finder.results["lr"])) < finder.num_training:
        log.info(f"LR finder stopped early, after {tried} of {finder.num_training} steps.")
    if name is not None and (lr := finder.suggestion()) is not None:
        _set_attribute(trainer, name, lr)
        _record_tuned(trainer, name, lr)
        trainer.fit_loop._changes.has_tuned_lr = True
        as_base = sweep.is_warming_up or trainer.global_step == 0
        _use_new_lr(trainer, [lr * ratio for ratio in ratios], as_base, lead=lr)
        log.info(f"Learning rate set to {lr}")
    return finder
