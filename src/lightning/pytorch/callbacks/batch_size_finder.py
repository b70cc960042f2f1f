# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A callback that searches for the batch size."""

from dataclasses import fields
from functools import partial
from typing import Any, Callable, Optional

from typing_extensions import override

import lightning.pytorch as pl
from lightning.pytorch.callbacks.callback import Callback
from lightning.pytorch.tuner._batch_size.options import _MODES, _SearchOptions
from lightning.pytorch.tuner._batch_size.saved import _SavedResult
from lightning.pytorch.tuner._batch_size.search import _expose_loaders
from lightning.pytorch.tuner._trial.ranks import _check_strategy
from lightning.pytorch.tuner.batch_size_scaling import _scale_batch_size
from lightning.pytorch.tuner.report import BatchSizeReport
from lightning.pytorch.utilities._batches.size import _BatchSizeSetting
from lightning.pytorch.utilities.exceptions import MisconfigurationException, _TunerExitException
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.parsing import lightning_hasattr
from lightning.pytorch.utilities.rank_zero import rank_zero_warn


class BatchSizeFinder(Callback):
    """Tries batch sizes when ``fit``, ``validate``, ``test`` or ``predict`` starts, and sets the one that it finds.

    The trials leave the run as it was. Afterwards ``optimal_batch_size`` holds the answer, or ``None`` if no size fits,
    and ``report`` holds the trials.

    Args:
        mode: How to choose the sizes.

            - ``'power'`` doubles the size until memory runs out.
            - ``'binsearch'`` does the same, and then bisects between the size that passed and the one that failed.
            - ``'estimate'`` predicts the peak memory from a few small trials, and confirms it with a real one.
            - ``'throughput'`` finds the smallest size within 5% of the best samples per second.

        steps_per_trial: The steps for which each size runs.
        init_val: The first size. It is halved if it does not fit.
        max_trials: The search ends once this many trials have passed.
        batch_arg_name: The attribute or hyperparameter of the model or the datamodule that holds the size.
        margin: The share that ``'binsearch'`` and ``'estimate'`` leave in reserve, from 0 up to 1.
        max_val: The largest size to try.
        worst_case: A function from a batch size to the heaviest batch of that size, for data whose shapes vary.
            Trials use it in place of the dataloader's batches.
        effective_batch_size: The samples for each optimizer step, over all data-parallel ranks. The answer is then
            the largest size that fits and divides it, and ``accumulate_grad_batches`` is set to match.

    To search in the middle of training, call :meth:`scale_batch_size` from another hook::

        class AfterUnfreezing(BatchSizeFinder):
            def on_train_epoch_start(self, trainer, pl_module):
                if trainer.current_epoch == 5:
                    self.scale_batch_size(trainer, pl_module)

    """

    SUPPORTED_MODES = _MODES

    def __init__(
        self,
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
        worst_case: Optional[Callable[[int], Any]] = None,
        effective_batch_size: Optional[int] = None,
    ) -> None:
        # subclasses may change these between two searches
        self._batch_arg_name = batch_arg_name
        self._effective_batch_size = effective_batch_size
        self._init_val = init_val
        self._margin = margin
        self._max_trials = max_trials
        self._max_val = max_val
        self._mode = mode
        self._steps_per_trial = steps_per_trial
        self._worst_case = worst_case
        self._mode = _SearchOptions(**self._arguments()).mode  # raises for a bad argument

        self._early_exit = False  # the `Tuner` wants the search alone, and no run after it
        self._saved = _SavedResult(batch_arg_name)
        self.optimal_batch_size: Optional[int] = init_val
        self.report: Optional[BatchSizeReport] = None

    def _arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, f"_{field.name}") for field in fields(_SearchOptions)}

    def scale_batch_size(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        """Searches now, and gives the run the size that was found."""
        on_report = partial(self._note_report, trainer)
        self.optimal_batch_size = _scale_batch_size(trainer, **self._arguments(), on_report=on_report)
        if self._early_exit:
            _expose_loaders(trainer)
            raise _TunerExitException

    def _note_report(self, trainer: "pl.Trainer", report: BatchSizeReport) -> None:
        self.report = report
        self._saved.note(trainer, report)

    @override
    def setup(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: Optional[str] = None) -> None:
        name = self._batch_arg_name
        _check_strategy(trainer)
        setting = _BatchSizeSetting(trainer, name)
        has_own_loader = is_overridden("train_dataloader", pl_module) and lightning_hasattr(pl_module, name)
        if has_own_loader and not trainer.fit_loop._data_source.is_module():  # it is unclear which of the two is meant
            raise MisconfigurationException(
                "The Batch size finder cannot be used with dataloaders passed directly to `.fit()` while the model"
                f" also builds its own from `{name}`. Pass none, or remove `train_dataloader()`."
            )
        if not setting.exists:
            raise MisconfigurationException(_why_no_setting(trainer, name, stage))
        if hasattr(pl_module, name) and name in getattr(pl_module, "hparams", ()):
            rank_zero_warn(
                f"Field `model.{name}` and `model.hparams.{name}` are mutually exclusive! The search reads"
                f" `model.{name}`. Keep only one of the two."
            )

    @override
    def on_fit_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if (size := self._saved.resumed_size(trainer)) is None:
            self.scale_batch_size(trainer, pl_module)
        else:
            self.optimal_batch_size = size

    @override
    def on_validation_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        if trainer.state.fn == "validate" and not trainer.sanity_checking:
            self.scale_batch_size(trainer, pl_module)

    @override
    def on_predict_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        self.scale_batch_size(trainer, pl_module)

    @override
    def on_test_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        self.scale_batch_size(trainer, pl_module)

    @override
    def on_save_checkpoint(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", checkpoint: dict) -> None:
        self._saved.save(trainer, checkpoint)

    @override
    def on_load_checkpoint(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", checkpoint: dict) -> None:
        self._saved.load(trainer, checkpoint)


def _why_no_setting(trainer: "pl.Trainer", name: str, stage: Optional[str]) -> str:
    """Returns the error message for a run that has no batch size to set."""
    if stage != "fit":
        loop: Any = trainer._active_loop
        loop.setup_data()
        if len(loop._combined_loader.flattened) > 1:
            prefix = loop.trainer.state.stage.dataloader_prefix
            return (
                f"The Batch size finder cannot be used with multiple {prefix} dataloaders, unless they are built from"
                f" one `{name}`. Give the model or the datamodule that attribute."
            )
    return f"Field {name} not found in `model`, in the datamodule or in their `hparams`. Check `batch_arg_name`."
