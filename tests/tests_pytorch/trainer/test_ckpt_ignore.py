# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A resumed run takes from the present code what ``ckpt_ignore`` names, and warns of changes that it overrides."""

import math
import os
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.traced import quiet_trainer, warnings_with

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cosine(optimizer, trainer):
    return {
        "scheduler": lr_scheduler.CosineAnnealingLR(optimizer, trainer.estimated_stepping_batches),
        "interval": "step",
    }


def one_cycle(optimizer, trainer):
    peak = optimizer.defaults["lr"]
    return {
        "scheduler": lr_scheduler.OneCycleLR(optimizer, peak, trainer.estimated_stepping_batches),
        "interval": "step",
    }


def warm_up(optimizer, trainer):
    phases = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), cosine(optimizer, trainer)["scheduler"]]
    return {"scheduler": lr_scheduler.SequentialLR(optimizer, phases, [3]), "interval": "step"}


def by_function(optimizer, trainer):
    steps = trainer.estimated_stepping_batches
    return {"scheduler": lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps), "interval": "step"}


def by_epoch(optimizer, trainer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def plateau(optimizer, trainer):
    return {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), "monitor": "flat"}


SCHEDULES = [None, cosine, one_cycle, warm_up, by_function, by_epoch]


class Planned(LightningModule):
    """Has four steps in an epoch."""

    def __init__(self, lr=0.1, schedule=None, kind=Adam, **options):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))
        self.lr = lr
        self.schedule = schedule
        self.kind = kind
        self.options = options
        self.rates = []
        self.seen = []

    def train_dataloader(self):
        return DataLoader(range(12), 3)

    def val_dataloader(self):
        return DataLoader(range(1))

    def training_step(self, batch, batch_idx):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        self.seen.append((self.current_epoch, batch_idx))
        return (self.w - batch).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("flat", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), self.lr, **self.options)
        if self.schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.schedule(optimizer, self.trainer)}


def fit(model, at=None, ignore=None, epochs=4, callbacks=(), **flags):
    options = {"auto_insert_metric_name": False, "enable_version_counter": False, "save_top_k": -1}
    savers = [
        ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_last=True, **options),
        ModelCheckpoint("saved", "end{step}", save_on_train_epoch_end=True, **options),
    ]
    trainer = quiet_trainer(max_epochs=epochs, callbacks=[*savers, *callbacks], enable_checkpointing=True, **flags)
    path = at if at in (None, "last") else f"saved/{at}.ckpt"
    weights_only = torch.__version__ >= "2.13"  # in older ones, some schedulers pickle a method
    trainer.fit(model, ckpt_path=path, ckpt_ignore=ignore, weights_only=weights_only)
    return model


def hints():
    return warnings_with("ckpt_ignore")


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("at", [6, 4, "end4"])
@pytest.mark.parametrize("ignore", ["schedule", ["optimizer"]])
def test_rates_are_those_of_a_run_that_had_the_new_code_from_its_start(schedule, at, ignore):
    step = int(str(at).removeprefix("end"))
    expected = fit(Planned(0.02, schedule)).rates
    fit(Planned(0.1, schedule), epochs=2)
    with hints() as said:
        model = fit(Planned(0.02, schedule), at, ignore)
    assert (model.rates, said) == (pytest.approx(expected[step:]), [])
    assert model.trainer.optimizers[0].state[model.w]["step"] == (16 if ignore == "schedule" else 16 - step)


@pytest.mark.parametrize(("first", "second"), [(cosine, None), (None, cosine), (one_cycle, by_epoch)])
def test_another_kind_of_schedule(first, second):
    expected = fit(Planned(0.02, second, AdamW, weight_decay=0.5))
    fit(Planned(0.1, first, AdamW), epochs=2)
    model = fit(Planned(0.02, second, AdamW, weight_decay=0.5), 6, "schedule")
    assert model.rates == pytest.approx(expected.rates[6:])
    groups = [each.trainer.optimizers[0].param_groups[0] for each in (model, expected)]
    assert [(group["weight_decay"], group["betas"]) for group in groups] == [(0.5, (0.9, 0.999))] * 2


def test_schedule_counts_steps_under_accumulation():
    expected = fit(Planned(0.02, cosine), accumulate_grad_batches=2).rates
    fit(Planned(0.1, cosine), epochs=2, accumulate_grad_batches=2)
    assert fit(Planned(0.02, cosine), 3, "schedule", accumulate_grad_batches=2).rates == pytest.approx(expected[6:])


@pytest.mark.parametrize(
    ("first", "second"), [(Adam, SGD), (SGD, Adam), (partial(SGD, momentum=0.9), Adam), (Adam, torch.optim.RMSprop)]
)
def test_another_optimizer(first, second):
    fit(Planned(kind=first), epochs=2)
    with pytest.raises(ValueError, match=f"another optimizer than `{second.__name__}`.*ckpt_ignore"):
        fit(Planned(0.02, kind=second), 6)
    assert fit(Planned(0.02, kind=second), 6, "optimizer").rates == [0.02] * 10


@pytest.mark.parametrize(("at", "epoch"), [(6, 2), (8, 2), ("end4", 1)])
def test_data_begins_the_next_epoch(at, epoch):
    fit(Planned(schedule=by_epoch))
    model = fit(Planned(schedule=by_epoch), at, "data")
    assert model.seen == [(each, index) for each in range(epoch, 4) for index in range(4)]
    assert model.rates[::4] == [0.1 * 0.5**each for each in range(epoch, 4)]


def test_callbacks_start_anew():
    def stopper():
        return EarlyStopping("flat", patience=2)

    assert fit(Planned(), epochs=9, callbacks=[stopper()]).global_step == 12
    with hints() as said:
        assert fit(Planned(), "end12", "callbacks", epochs=9, callbacks=[stopper()]).global_step == 24
    assert said == []


def test_early_stopped_run_says_so_unless_its_patience_now_allows_more():
    fit(Planned(), epochs=9, callbacks=[EarlyStopping("flat", patience=1)])
    with hints() as said:
        assert fit(Planned(), "end8", epochs=9, callbacks=[EarlyStopping("flat", patience=3)]).global_step == 16
    assert said == []
    with pytest.warns(UserWarning, match="`EarlyStopping` has ended the run.*ckpt_ignore"):
        fit(Planned(), "end8", epochs=9, callbacks=[EarlyStopping("flat", patience=1)])


@pytest.mark.parametrize(
    ("first", "second", "epochs", "names"),
    [
        (Planned(), Planned(0.02, betas=(0.5, 0.9)), 2, ["lr` is 0.02 in the code and 0.1 there", "betas"]),
        (Planned(schedule=cosine), Planned(schedule=cosine), 4, ["T_max` is 16 in the code and 8 there"]),
        (Planned(schedule=cosine), Planned(0.02, cosine, weight_decay=0.1), 2, ["initial_lr", "weight_decay"]),
        (Planned(schedule=plateau), Planned(0.02, plateau), 2, ["lr` is 0.02 in the code and 0.1 there"]),
    ],
)
def test_one_warning_names_what_the_checkpoint_overrides(first, second, epochs, names):
    fit(first, epochs=2)
    with hints() as said:
        fit(second, 6, epochs=epochs)
    (message,) = said
    assert [name for name in names if name in message] == names
    assert message.count(" in the code ") == len(names)


def halve(trainer, model):
    trainer.optimizers[0].param_groups[0]["lr"] /= 2


@pytest.mark.parametrize("schedule", [*SCHEDULES, plateau])
@pytest.mark.parametrize("callbacks", [[], [LambdaCallback(on_train_epoch_end=halve)]])
def test_unchanged_program_gets_no_warning(schedule, callbacks):
    with hints() as said:
        for at in (None, 10, 14):
            fit(Planned(schedule=schedule), at, callbacks=callbacks)
    assert said == []


def test_restarted_job_keeps_its_plateau():
    whole = fit(Planned(schedule=plateau), "last", "schedule")
    assert whole.rates[-1] < 0.1
    assert fit(Planned(schedule=plateau), 10, "schedule").rates == whole.rates[10:]


def test_checkpoint_has_no_key_while_the_optimizer_says_it_all():
    fit(Planned(schedule=cosine), epochs=1)
    assert torch.load("saved/end4.ckpt")["loops"]["fit_loop"]["state_dict"] == {}


@pytest.mark.parametrize(
    ("at", "ignore", "message"),
    [
        (None, "schedule", "needs a checkpoint"),
        (6, ["schedule", "lr"], "takes any of .* got lr"),
        (6, True, "takes any of .* got True"),
        ("last", ["schedule", "data"], "takes only 'schedule'"),
    ],
)
def test_bad_requests(at, ignore, message):
    with pytest.raises(MisconfigurationException, match=message):
        fit(Planned(), at, ignore)


def test_requeued_job_ignores_only_the_schedule():
    fit(Planned(), epochs=2)
    os.replace("saved/7.ckpt", "hpc_ckpt_1.ckpt")
    slurm = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_RESTART_COUNT": "1"}
    slurm.update(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    with mock.patch.dict(os.environ, slurm):
        model = fit(Planned(0.02), 2, ["optimizer", "data", "schedule"])
    assert (model.seen[0], model.rates[0]) == ((1, 3), 0.02)
    assert model.trainer.optimizers[0].state[model.w]["step"] == 16


class Configured(Planned):
    def __init__(self, lr: float = 0.1, width: int = 1):
        super().__init__(lr, cosine)
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)


@pytest.mark.parametrize(
    "flag", ["--ckpt_ignore=schedule", "--ckpt_ignore=[schedule, callbacks]", "--ckpt_ignore=null"]
)
@pytest.mark.parametrize("is_subclass", [False, True])
def test_from_the_command_line(monkeypatch, flag, is_subclass):
    def run(*args):
        named = [f"--model={__name__}.Configured"] if is_subclass else []
        trainer = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
        options = {"trainer_defaults": trainer, "save_config_callback": None, "subclass_mode_model": is_subclass}
        return LightningCLI(Configured, args=["fit", *named, *args], **options).model

    monkeypatch.setattr(sys, "argv", ["main.py"])
    run("--model.width=5", "--trainer.max_epochs=2")
    with hints() as said:
        model = run("--model.lr=2e-2", "--trainer.max_epochs=4", "--ckpt_path=checkpoints/epoch=1-step=8.ckpt", flag)
    assert model.hparams.width == 5
    if flag.endswith("null"):
        assert "override the model's arguments" in said[0]
    else:
        assert model.rates == pytest.approx([0.01 * (1 + math.cos(math.pi * step / 16)) for step in range(8, 16)])
        assert (model.hparams.lr, said) == (0.02, [])
