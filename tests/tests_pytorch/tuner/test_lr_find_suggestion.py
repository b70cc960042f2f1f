# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import copy
import math
import random

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.traced import quiet_trainer


class Scripted(LightningModule):
    """Its loss is a function of the batch and the rate."""

    def __init__(self, loss, lr=0.125, batch_size=1):
        super().__init__()
        self.save_hyperparameters(ignore="loss")
        self.loss, self.head, self.body, self.rates = loss, torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.rates.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])
        self.last = 0 * self.head(self.body(torch.ones(1))).sum() + self.loss(batch.float(), self.rates[-1][1])
        self.outputs = {"all": [self.last]}
        return self.last

    def configure_optimizers(self):
        groups = [{"params": self.body.parameters(), "lr": self.hparams.lr / 8}, {"params": self.head.parameters()}]
        return torch.optim.SGD(groups, self.hparams.lr)

    def train_dataloader(self):
        return DataLoader(range(128), self.hparams.batch_size)


def find(model, flags=None, **options):
    return Tuner(quiet_trainer(max_epochs=1, **(flags or {}))).lr_find(model, **options)


def falling(at, seed=0):
    noise = random.Random(seed)
    return lambda _, rate: (
        1 + 1 / (1 + (rate / at) ** 2) + noise.gauss(0, 0.1) + (rate > 30 * at) * (3 + math.cos(rate))
    )


def test_constant_loss_is_reported_as_it_is():
    assert find(Scripted(lambda *_: 3), update_attr=False).results["loss"] == pytest.approx([3] * 100)


@on_linux
def test_loss_is_the_mean_of_the_window_on_all_ranks():
    def losses(batch_size, **flags):
        model = Scripted(lambda batch, _: batch.mean(), batch_size=batch_size)
        flags["use_distributed_sampler"] = False
        if "devices" in flags:
            model.train_dataloader = lambda: DataLoader(range(model.global_rank, 128, 2), batch_size)
        return find(model, flags, num_training=8, early_stop_threshold=None, update_attr=False).results["loss"]

    expected = pytest.approx(losses(8))
    assert losses(2, accumulate_grad_batches=4) == expected
    assert (
        on_ranks(2, lambda _: losses(2, accumulate_grad_batches=2, devices=2, strategy=DDPStrategy())) == [expected] * 2
    )


@pytest.mark.parametrize(
    ("mode", "at"), [("exponential", 1e-5), ("exponential", 1e-2), ("linear", 0.05), ("linear", 0.4)]
)
@pytest.mark.parametrize("seed", range(3))
def test_suggestion_is_in_the_fall(mode, at, seed):
    assert at / 2 < find(Scripted(falling(at, seed)), mode=mode).suggestion() < at * 2


@pytest.mark.parametrize("mode", ["exponential", "linear"])
@pytest.mark.parametrize(("noise", "rise"), [(0, 0), (0.1, 0), (0.1, 1)])
def test_loss_that_never_falls_changes_nothing(mode, noise, rise):
    draws = random.Random(0)
    model = Scripted(lambda _, rate: 2 + draws.gauss(0, noise) + rise * rate)
    with pytest.warns(UserWarning, match="the loss never fell"):
        find(model, mode=mode)
    assert model.hparams.lr == 0.125


def test_groups_keep_their_ratio_and_the_logs_hold_the_rate(tmp_path):
    model, logger = Scripted(falling(1e-3)), CSVLogger(tmp_path)
    trainer = quiet_trainer(max_steps=1, callbacks=[LearningRateFinder(min_lr="1e-5")], logger=logger)
    trainer.fit(model)
    assert [head / body for body, head in model.rates] == pytest.approx([8] * len(model.rates))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with open(f"{logger.log_dir}/hparams.yaml") as file:
        logged = yaml.safe_load(file)["lr"]
    assert model.rates[-1][1] == logged == torch.load(tmp_path / "last.ckpt")["hyper_parameters"]["lr"] < 0.01


def test_model_can_be_copied_afterwards():
    model = Scripted(falling(1e-3))
    find(model)
    assert copy.deepcopy(model).outputs["all"] == [model.last]


def test_bad_number_is_named():
    with pytest.raises(ValueError, match="`max_lr` must be a number, got '0,1'"):
        find(Scripted(falling(1)), max_lr="0,1")
