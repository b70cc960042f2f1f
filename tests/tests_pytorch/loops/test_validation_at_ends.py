# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import csv
import inspect

import pytest

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    RichProgressBar,
    Timer,
    TQDMProgressBar,
)
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException


class Model(BoringModel):
    def __init__(self):
        super().__init__()
        self.validated = []

    def validation_step(self, batch, batch_idx):
        self.log("val", float(self.global_step))

    def on_validation_start(self):
        self.validated.append(self.global_step)


def fit(tmp_path, ckpt_path=None, **flags):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    schedule = {"val_check_interval": 4, "check_val_every_n_epoch": None, "limit_train_batches": 5}
    flags = {"val_at_start": True, "val_at_end": True, "limit_val_batches": 1, **schedule, **quiet, **flags}
    model = Model()
    Trainer(default_root_dir=tmp_path, **flags).fit(model, ckpt_path=ckpt_path)
    return model.validated


def test_both_are_off_by_default():
    parameters = inspect.signature(Trainer).parameters
    assert [getattr(parameters.get(name), "default", None) for name in ("val_at_start", "val_at_end")] == [False] * 2


def run_out_of_time(trainer, *_):
    (timer,) = (callback for callback in trainer.callbacks if isinstance(callback, Timer))
    timer._duration = 0


def stop_after_an_epoch():
    return LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ({"max_steps": 9}, [0, 4, 8, 9]),
        ({"max_steps": 8}, [0, 4, 8]),
        ({"max_steps": 0}, []),
        ({"max_epochs": 2}, [0, 4, 8, 10]),
        ({"max_epochs": 2, "callbacks": stop_after_an_epoch()}, [0, 4, 5]),
        ({"max_time": {"days": 1}, "callbacks": LambdaCallback(on_train_batch_start=run_out_of_time)}, [0, 1]),
        ({"max_steps": 5, "val_at_start": False, "num_sanity_val_steps": 0}, [4, 5]),
        ({"max_steps": 5, "val_at_end": False}, [0, 4]),
        ({"max_steps": 5, "limit_val_batches": 0}, []),
        ({"max_steps": 5, "enable_progress_bar": True, "callbacks": RichProgressBar()}, [0, 4, 5]),
        ({"max_steps": 5, "enable_progress_bar": True, "callbacks": TQDMProgressBar()}, [0, 4, 5]),
    ],
)
def test_steps_that_are_validated(tmp_path, flags, steps):
    assert fit(tmp_path, **flags) == steps


@pytest.mark.parametrize(("step", "steps"), [(0, [4, 6]), (4, [6]), (6, [])])
def test_runs_are_logged_and_ranked_and_not_repeated_after_a_resume(tmp_path, step, steps):
    saver = ModelCheckpoint(tmp_path, "{step}", monitor="val", save_top_k=5)
    logger = CSVLogger(tmp_path)
    fit(tmp_path, max_steps=6, callbacks=[saver, EarlyStopping("val", mode="max")], logger=logger)
    assert saver.best_k_models == {str(tmp_path / f"step={each}.ckpt"): each for each in (0, 4, 6)}
    with open(logger.experiment.metrics_file_path) as file:
        assert [float(row["val"]) for row in csv.DictReader(file)] == [0, 4, 6]
    assert fit(tmp_path, tmp_path / f"step={step}.ckpt", max_steps=6) == steps


def test_last_step_is_validated_after_a_resume_from_it(tmp_path):
    fit(tmp_path, max_steps=6, callbacks=ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6))
    assert fit(tmp_path, tmp_path / "step=6.ckpt", max_steps=6) == [6]


def test_text_is_refused():
    with pytest.raises(MisconfigurationException, match="`val_at_end` must be `True` or `False`, got 'false'"):
        Trainer(val_at_end="false")
