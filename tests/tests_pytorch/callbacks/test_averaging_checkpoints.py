# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
from contextlib import suppress

import pytest
import torch

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel


def fit(*callbacks, ckpt_path=None):
    seed_everything(0, verbose=False)
    model = BoringModel()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    listed = [EMAWeightAveraging(decay=0.9), *callbacks]
    trainer = Trainer(max_epochs=1, limit_train_batches=4, limit_val_batches=2, callbacks=listed, **quiet)
    with suppress(InterruptedError):
        trainer.fit(model, ckpt_path=ckpt_path)
    return model.layer.weight.tolist()


def both_models(path):
    checkpoint = torch.load(path, weights_only=True)
    return [checkpoint[key]["layer.weight"].tolist() for key in ("current_model_state", "state_dict")]


def interrupt(*_):
    raise InterruptedError


@pytest.mark.parametrize("on_exception", [True, False])
def test_checkpoint_from_inside_validation_is_not_swapped(tmp_path, on_exception):
    def save(trainer, *_):
        trainer.save_checkpoint(tmp_path / "inside.ckpt")

    fit(ModelCheckpoint(tmp_path, "after"))
    if on_exception:
        fit(OnExceptionCheckpoint(tmp_path, "inside"), LambdaCallback(on_validation_batch_start=interrupt))
    else:
        fit(ModelCheckpoint(save_top_k=0), LambdaCallback(on_validation_batch_start=save))
    trained, average = both_models(tmp_path / "after.ckpt")
    assert both_models(tmp_path / "inside.ckpt") == [trained, average] != [average, trained]


def test_model_has_its_own_weights_after_an_exception_in_validation(tmp_path):
    fit(ModelCheckpoint(tmp_path, "after"))
    trained, _ = both_models(tmp_path / "after.ckpt")
    assert fit(ModelCheckpoint(save_top_k=0), LambdaCallback(on_validation_batch_start=interrupt)) == trained


def test_finished_run_that_is_started_again_ends_with_the_average(tmp_path):
    average = fit(ModelCheckpoint(tmp_path, "after"))
    assert fit(ModelCheckpoint(tmp_path, "after"), ckpt_path=tmp_path / "after.ckpt") == average
