# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Programs that use nothing new, and happen to touch what the fork adds."""

import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ExactResume, LambdaCallback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from tests_pytorch.helpers.resumed import Learner, fit
from tests_pytorch.helpers.traced import Stream, TracedModel, quiet_trainer

MODEL_NAMES = ["micro_batch_weight", "split_batch", "in_parts"]


@pytest.mark.parametrize("name", ["micro_batch_size", "tuning", "val_at_start", "val_at_end", "reload_dataloaders"])
def test_trainer_subclass_may_use_the_name(name):
    class Own(Trainer):
        def __init__(self):
            super().__init__(accelerator="cpu", barebones=True, max_steps=2)
            setattr(self, name, 4)

    model = TracedModel()
    trainer = Own()
    trainer.fit(model)
    assert (getattr(trainer, name), model.sizes(), model.val_steps) == (4, [8, 8], [])


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("kind", ["number", "parameter", "buffer", "submodule", "mixin"])
def test_model_may_use_the_name(name, kind, size):
    value = {"parameter": nn.Parameter(torch.ones(())), "buffer": torch.ones(()), "submodule": nn.ReLU()}.get(kind, 0.5)
    model = type("Mixed", (TracedModel, type("Mixin", (), {name: value} if kind == "mixin" else {})), {})()
    if kind == "buffer":
        model.register_buffer(name, value)
    elif kind != "mixin":
        setattr(model, name, value)
    quiet_trainer(max_steps=1, micro_batch_size=size).fit(model)
    assert getattr(model, name) is value


def test_plain_call_of_in_parts_compiles():
    model = TracedModel()
    compiled = torch.compile(
        lambda x: model.in_parts(model.layer, x), backend="eager", fullgraph=torch.__version__ >= "2.6"
    )
    assert compiled(torch.ones(1, 1)).item() == 1


def test_loader_that_is_swapped_into_the_combined_loader():
    def swap(trainer, _):
        trainer.fit_loop._combined_loader.flattened[0] = DataLoader([trainer.current_epoch])

    model = TracedModel(samples=1)
    quiet_trainer(max_epochs=3, callbacks=[LambdaCallback(on_train_epoch_start=swap)]).fit(model)
    assert model.order() == [0, 1, 2]


@pytest.mark.parametrize("callbacks", [[], [ExactResume()]])
def test_training_data_is_freed_by_a_later_run(callbacks):
    data = torch.ones(4)
    alive = weakref.ref(data)
    model = TracedModel()
    trainer = quiet_trainer(max_epochs=1, callbacks=callbacks)
    trainer.fit(model, DataLoader(data, shuffle=True))
    del data
    trainer.validate(model, DataLoader(range(2)), verbose=False)
    gc.collect()
    assert alive() is None


def test_skipping_the_last_batch_gives_no_warning():
    model = TracedModel(samples=32)
    model.on_train_batch_start = lambda batch, batch_idx: -1 if batch_idx == 3 else None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*dataloader_iter")
        quiet_trainer(max_epochs=1, accumulate_grad_batches=3).fit(model)
    assert model.sizes() == [8, 8, 8]


def test_reading_a_stream_forward_draws_no_bar_unasked(capsys):
    for at in (None, 2):
        fit(Learner(lambda: DataLoader(Stream(12), 3)), ExactResume(), at=at)
    assert "Reading up" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("word", ["AUTO", "Auto"])
def test_cli_takes_words_in_any_case(word):
    pytest.importorskip("jsonargparse")
    arguments = [f"--trainer.micro_batch_size={word}", "--trainer.use_distributed_sampler=Unpadded"]
    with mock.patch("sys.argv", ["train.py", *arguments]):
        trainer = LightningCLI(BoringModel, run=False).trainer
    assert (trainer._micro_batches is not None, trainer._is_unpadded) == (True, True)
