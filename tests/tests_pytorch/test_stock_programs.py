# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Programs that use nothing new, and happen to touch what the fork adds."""

import gc
import os
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ExactResume, LambdaCallback
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from tests_pytorch.helpers.resumed import Learner, fit
from tests_pytorch.helpers.traced import Stream, TracedModel, quiet_trainer, warnings_with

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


def reset_counters(checkpoint):
    for name in ("epoch_progress", "epoch_loop.batch_progress"):
        for counters in (checkpoint["loops"]["fit_loop"][name][part] for part in ("current", "total")):
            counters.update(dict.fromkeys(counters, 0))


@pytest.mark.parametrize("hook", ["on_save_checkpoint", "on_load_checkpoint", "on_train_start"])
def test_counters_that_a_hook_has_reset_win_over_the_position(hook):
    def make():
        model = Learner(lambda: DataLoader(range(12), 3))
        epoch_loop = lambda: model.trainer.fit_loop.epoch_loop  # noqa: E731
        edit = reset_counters if "checkpoint" in hook else lambda: epoch_loop().batch_progress.reset_on_run()
        setattr(model, hook, edit)
        return model

    fit(make(), max_steps=2)
    assert sum(fit(make(), at=2, max_epochs=1).seen, []) == list(range(12))


def test_epoch_counter_that_is_set_back_gives_all_epochs_again():
    class Again(Learner):
        def on_load_checkpoint(self, checkpoint):
            counters = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]
            counters.update(dict.fromkeys(counters, 0))

    whole = fit(Learner(), max_epochs=2)
    assert len(fit(Again(), at=len(whole.seen), max_epochs=2).seen) == len(whole.seen)


def test_checkpoint_whose_optimizer_has_other_options():
    class WithAdamW(Learner):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_save_checkpoint(self, checkpoint):
            """Gives the group the options of the AdamW that Transformers had."""
            (group,) = groups = checkpoint["optimizer_states"][0]["param_groups"]
            groups[0] = {key: group[key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
            groups[0]["correct_bias"] = True

    fit(WithAdamW(), max_epochs=1)
    assert len(fit(WithAdamW(), at=4).seen) == 8


def weighted(weights):
    return Learner(lambda: DataLoader(range(12), 3, sampler=WeightedRandomSampler(weights, 12, replacement=False)))


def test_saving_does_not_run_the_sampler_again():
    with mock.patch("torch.multinomial", side_effect=torch.multinomial) as draw:
        whole = fit(weighted([1] * 12), max_epochs=1)
    assert draw.call_count == 1
    assert fit(weighted([1] * 12), at=2, max_epochs=1).seen == whole.seen[2:]


def test_resume_notices_weights_that_change_only_the_end_of_the_order():
    order = sum(fit(weighted([1] * 12), max_epochs=1).seen, [])
    with warnings_with("could not be replayed") as said:
        fit(weighted([1e-9 if index == order[-2] else 1 for index in range(12)]), at=2, max_epochs=1)
    assert len(said) == 1


class Configurable(Learner):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs a path for a pipe")
@pytest.mark.parametrize(("flags", "lr"), [([], 0.5), (["--ckpt_ignore=schedule"], 0.1)])
def test_cli_resumes_with_a_config_from_a_pipe(monkeypatch, flags, lr):
    monkeypatch.setattr("sys.argv", ["main.py"])
    fit(Configurable(0.5), max_epochs=1)
    read, write = os.pipe()
    os.write(write, b"{model: {lr: 0.1}, trainer: {max_epochs: 2, logger: false, enable_progress_bar: false}}")
    os.close(write)
    args = ["fit", f"--config=/dev/fd/{read}", "--ckpt_path=saved/4.ckpt", *flags]
    cli = LightningCLI(Configurable, args=args, save_config_callback=None)
    os.close(read)
    assert (cli.trainer.global_step, cli.model.hparams.lr) == (8, lr)
