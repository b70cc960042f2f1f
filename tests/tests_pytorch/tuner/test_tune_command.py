# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import sys

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

pytestmark = pytest.mark.long

pytest.importorskip("jsonargparse")

CONFIG = """
seed_everything: 0
trainer: {max_steps: 2, accelerator: cpu, enable_model_summary: false}
"""


class Bare(LightningModule):
    def __init__(self, batch_size: int = 2):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        if len(batch) > 16:
            raise torch.cuda.OutOfMemoryError
        self.used = len(batch), self.trainer.optimizers[0].param_groups[0]["lr"]
        return (self.layer(batch) - 3).square().mean()


class Model(Bare):
    def __init__(self, batch_size: int = 2, lr: float = 1e-9):
        super().__init__(batch_size)
        self.save_hyperparameters()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Data(LightningDataModule):
    def __init__(self, batch_size: int = 2):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(torch.rand(64, 4), self.hparams.batch_size)


class Linked(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_argument("--size", type=int, default=2)
        parser.link_arguments("size", "data.batch_size")
        parser.link_arguments("size", "model.batch_size")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["main.py"])
    (tmp_path / "config.yaml").write_text(CONFIG)


def tune_and_fit(cli, classes, *args):
    cli(*classes, args=["tune", "--config=config.yaml", "--tune.output_dir=out", "--tune.margin=0", *args])
    return cli(*classes, args=["fit", "--config=out/tuned.yaml"])


@pytest.mark.parametrize(
    ("cli", "classes", "args"),
    [
        (LightningCLI, (Model, Data), ["--tune.min_lr=1e-5"]),
        (Linked, (Model, Data), []),
        (LightningCLI, (), [f"--model={__name__}.Model", f"--data={__name__}.Data"]),
        (LightningCLI, (Bare, Data), ["--optimizer=Adam", "--optimizer.lr=1e-9"]),
    ],
)
def test_fit_takes_the_written_config(tmp_path, caplog, cli, classes, args):
    fit = tune_and_fit(cli, classes, *args)
    size, rate = fit.model.used
    assert size == 16
    assert 1e-3 < rate < 0.5
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"tuned.yaml", "batch_size.png", "lr_find.png"}
    with open(f"{fit.trainer.log_dir}/hparams.yaml") as file:
        logged = yaml.safe_load(file)
    assert (logged["batch_size"], logged.get("lr", rate)) == (16, rate)


def test_either_search_can_be_turned_off():
    assert tune_and_fit(LightningCLI, (Model, Data), "--tune.lr_find=false").model.used == (16, 1e-9)
    size, rate = tune_and_fit(LightningCLI, (Model, Data), "--tune.scale_batch_size=false").model.used
    assert size == 2
    assert rate > 1e-3


def test_effective_batch_size_is_written():
    fit = tune_and_fit(LightningCLI, (Model, Data), "--tune.effective_batch_size=48", "--tune.lr_find=false")
    assert (fit.model.used[0], fit.trainer.accumulate_grad_batches) == (16, 3)


def test_value_that_cannot_be_written_is_refused_before_any_search():
    class Computed(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.batch_size", "model.lr", compute_fn=lambda size: size / 1e3)

    with pytest.raises(MisconfigurationException, match="`model.lr` is computed"):
        Computed(Model, Data, args=["tune"])
    with pytest.raises(MisconfigurationException, match="argument `lr`.*--tune.lr_arg_name"):
        LightningCLI(Bare, Data, args=["tune"])


def test_subclass_keeps_its_own_use_of_the_name():
    class Flag(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_argument("--tune", type=bool, default=False)

    class Method(LightningCLI):
        def tune(self):
            pass

    class Fewer(LightningCLI):
        @staticmethod
        def subcommands():
            return {"fit": LightningCLI.subcommands()["fit"]}

    for cli in (Flag, Method, Fewer):
        assert "tune" not in cli(Model, Data, args=["fit", "--config=config.yaml"])._subcommand_parsers


def test_config_that_resumes_from_the_last_checkpoint(tmp_path):
    fit = tune_and_fit(LightningCLI, (Model, Data), "--ckpt_path=last", "--tune.lr_find=false")
    assert (fit.config.fit.ckpt_path, fit.model.used[0]) == ("last", 16)
