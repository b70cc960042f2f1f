# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The search beside other callbacks, schedulers and resumes, and on loaders that no hook builds."""

import warnings

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    BatchSizeScheduler,
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
)
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import RebatchedLoader
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.searching import Limited, finder_at
from tests_pytorch.helpers.traced import Stream, fit_on_ranks, quiet_trainer

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


def fit(model, *loaders, callbacks=(), ckpt_path=None, **flags):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    flags = {"max_epochs": 1, "limit_val_batches": 0, "enable_checkpointing": saves, **flags}
    quiet_trainer(callbacks=list(callbacks), **flags).fit(model, *loaders, ckpt_path=ckpt_path, weights_only=True)
    return model


def saver(folder):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


def test_finder_searches_after_the_callback_listed_before_it():
    class Backboned(Limited):
        def check(self, stage, batch, fits):
            super().check(stage, batch, 8 if self.backbone.weight.requires_grad else 64)

        def configure_optimizers(self):
            return torch.optim.SGD(self.layer.parameters(), lr=0.01)

    model = Backboned(64, 64, 32)
    model.backbone = torch.nn.Linear(2, 2)
    finder = finder_at("on_train_epoch_start", lambda trainer: trainer.current_epoch == 1)
    assert fit(model, callbacks=[BackboneFinetuning(1), finder], max_epochs=2).sizes() == [32] * 2 + [8] * 8


class Planned(Limited):
    def configure_optimizers(self):
        optimizer, self.planned = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.planned)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_schedule_is_planned_again_at_the_start(hook):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*was planned")
        model = fit(Planned(4, 64, 32), callbacks=[finder_at(hook)], max_epochs=2)
    assert model.planned == model.global_step == 32
    assert model.layer.weight == fit(Planned(4, 64, 4), max_epochs=2).layer.weight


def test_schedule_in_mid_run_warns_once():
    with pytest.warns(UserWarning, match="= 64 steps, but .* takes 17. Set the batch size before") as caught:
        fit(Planned(8, 64), callbacks=[finder_at("on_train_batch_end")], max_epochs=2)
    assert sum("was planned" in str(warning.message) for warning in caught) == 1


def test_size_found_in_mid_run_is_kept_on_resume_and_one_found_at_the_start_adds_no_key(tmp_path):
    def finder():
        return finder_at("on_train_batch_end", lambda trainer: trainer.global_step == 2)

    control = fit(Limited(8, 32), callbacks=[finder(), saver(tmp_path)], max_epochs=3)
    for step in (2, 3, 6):
        model = fit(Limited(8, 32), callbacks=[finder()], max_epochs=3, ckpt_path=tmp_path / f"step={step}.ckpt")
        assert model.batches() == control.batches()[step:]
    fit(Limited(8, 32), callbacks=[BatchSizeFinder(), saver(tmp_path / "start")])
    assert "batch_size_finder" not in torch.load(tmp_path / "start" / "step=1.ckpt")


@pytest.mark.parametrize("max_val", [5, 64])
def test_max_val_that_fits_well_is_the_estimate(max_val):
    assert Tuner(quiet_trainer()).scale_batch_size(Limited(1000), mode="estimate", max_val=max_val) == max_val


class Bare(Limited):
    """Has neither a batch size nor a training loader."""

    train_dataloader = LightningModule.train_dataloader

    def __init__(self, fits=16):
        super().__init__(fits)
        del self.batch_size


class Doubling(DataLoader):
    def __init__(self, samples, size):
        super().__init__(
            range(samples), size, collate_fn=lambda ids: 2 * torch.tensor(ids), sampler=range(samples)[::-1]
        )


class Sorting(BatchSampler):
    def __iter__(self):
        return map(sorted, super().__iter__())


LOADERS = {
    "subclass": lambda: Doubling(64, 2),
    "workers": lambda: DataLoader(range(64), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "batch sampler": lambda: DataLoader(range(64), batch_sampler=Sorting(range(64), 2, False)),
    "stream": lambda: DataLoader(Stream(64), 2),
    "stateful": lambda: StatefulDataLoader(range(64), 2, shuffle=True),
    "rebatched": lambda: RebatchedLoader(DataLoader(Stream(64), 3), 2),
}


@pytest.mark.parametrize("kind", list(LOADERS))
def test_loader_passed_to_fit_or_the_tuner(kind):
    samples = sorted(torch.cat(list(LOADERS[kind]())).tolist())
    with_finder = fit(Bare(), LOADERS[kind](), callbacks=[BatchSizeFinder()])
    loader = LOADERS[kind]()
    assert Tuner(quiet_trainer(limit_val_batches=0)).scale_batch_size(Bare(), loader) == 16
    for model in (with_finder, fit(Bare(), loader)):
        assert (model.sizes(), sorted(model.order())) == ([16] * 4, samples)


def test_validation_and_test_loaders_that_are_passed():
    train, val, test = (DataLoader(range(64), 2) for _ in range(3))
    model = Bare()
    model.val_fits = 8
    assert Tuner(quiet_trainer()).scale_batch_size(model, train, val) == val.batch_size == 8
    assert (
        Tuner(quiet_trainer()).scale_batch_size(model, dataloaders=test, method="test") == len(next(iter(test))) == 16
    )


def test_loader_keeps_its_size_when_nothing_fits():
    loader = DataLoader(range(64), 7)
    with pytest.warns(UserWarning, match="No batch size fits"):
        Tuner(quiet_trainer(limit_val_batches=0)).scale_batch_size(Bare(0), loader)
    assert len(next(iter(loader))) == loader.batch_size == 7


def test_passed_loader_under_ddp_reaches_the_main_process():
    loader = DataLoader(range(64), 2)
    trainer = quiet_trainer(devices=2, strategy="ddp_fork", limit_val_batches=0)
    assert Tuner(trainer).scale_batch_size(Bare(), loader, effective_batch_size=48) == loader.batch_size == 12
    assert trainer.accumulate_grad_batches == 2


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: AttributeDict(x=torch.tensor(samples)),
        lambda samples: {"x": torch.tensor(samples), "rows": torch.nested.nested_tensor([[1.0] * n for n in samples])},
    ],
)
def test_batch_that_raises_when_it_is_asked_for_its_shape(collate):
    class Collated(Limited):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["x"], batch_idx)

        def train_dataloader(self):
            return DataLoader(range(1, 65), self.batch_size, collate_fn=collate)

    assert Tuner(quiet_trainer(max_epochs=1, limit_val_batches=0)).scale_batch_size(Collated(8)) == 8


def test_pytorch_geometric():
    geometric = pytest.importorskip("torch_geometric")

    class OnGraphs(Bare):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.y, batch_idx)

    graphs = [geometric.data.Data(x=torch.ones(1 + i % 3, 2), y=torch.tensor([i])) for i in range(64)]
    model = fit(OnGraphs(), geometric.loader.DataLoader(graphs, 2), callbacks=[BatchSizeFinder()])
    assert (model.sizes(), model.order()) == ([16] * 4, list(range(64)))


@pytest.mark.parametrize(
    ("loader", "why"), [(torch.ones(4, 2), "is not a `DataLoader`"), (DataLoader(range(4), None), "has no batch size")]
)
@pytest.mark.parametrize("callback", [BatchSizeFinder, lambda: BatchSizeScheduler({1: 2})])
def test_loader_that_cannot_be_resized(loader, why, callback):
    with pytest.raises(MisconfigurationException, match=f"because it {why}.*dataloader hook"):
        fit(Bare(), loader, callbacks=[callback()])


def from_datasets():
    return LightningDataModule.from_datasets(Subset(range(16), range(16)), batch_size=2)


@pytest.mark.parametrize("data", [from_datasets, lambda: DataLoader(range(16), 2, shuffle=True)])
def test_scheduler_and_reload_on_data_without_a_hook_of_the_users(data):
    def reload(trainer, model, *_):
        if trainer.global_step == 2:
            (trainer.datamodule or model).batch_size = 4
            trainer.reload_dataloaders()

    for callback in (BatchSizeScheduler({2: 4}), LambdaCallback(on_train_batch_end=reload)):
        model = fit(Bare(), data(), callbacks=[callback])
        assert (model.sizes(), sorted(model.order())) == ([2, 2, 4, 4, 4], list(range(16)))


def test_reload_of_a_passed_loader_says_that_nothing_changes():
    with pytest.warns(UserWarning, match="no hook to call"):
        fit(
            Bare(), DataLoader(range(4)), callbacks=[LambdaCallback(on_train_start=lambda t, _: t.reload_dataloaders())]
        )


@pytest.mark.parametrize("mode", ["power", "binsearch", "estimate"])
@pytest.mark.parametrize(("effective", "fits", "size"), [(96, 20, 16), (96, 24, 24), (96, 500, 96), (97, 20, 1)])
def test_effective_batch_size(mode, effective, fits, size):
    model = fit(Limited(fits, 2 * effective), callbacks=[BatchSizeFinder(mode, effective_batch_size=effective)])
    assert (model.batch_size, model.trainer.accumulate_grad_batches, model.global_step) == (size, effective // size, 2)


def test_effective_batch_size_in_mid_run_and_after_a_resume(tmp_path):
    def run(ckpt_path=None):
        finder = finder_at("on_train_batch_start", lambda t: t.fit_loop.total_batch_idx == 2, effective_batch_size=24)
        flags = {"accumulate_grad_batches": 2, "max_epochs": 2, "ckpt_path": ckpt_path}
        return fit(Limited(8, 96, 6), callbacks=[finder, saver(tmp_path / str(bool(ckpt_path)))], **flags)

    control, by_hand = run(), fit(Limited(24, 96, 12), callbacks=[BatchSizeScheduler({2: 24})], max_epochs=2)
    assert control.sizes(0) == [6] * 4 + [8] * 9
    assert control.layer.weight.item() == pytest.approx(by_hand.layer.weight.item(), abs=1e-6)
    for step in (2, 3, 5):
        assert run(tmp_path / "False" / f"step={step}.ckpt").layer.weight == control.layer.weight


def test_effective_batch_size_that_cannot_hold(tmp_path):
    with pytest.raises(MisconfigurationException, match="no `GradientAccumulationScheduler`"):
        fit(Limited(8), callbacks=[BatchSizeFinder(effective_batch_size=8), GradientAccumulationScheduler({0: 2})])
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="Make it a multiple of 2"):
        fit_on_ranks(Limited(8), tmp_path, callbacks=[BatchSizeFinder(effective_batch_size=9)], max_steps=1)


@pytest.mark.parametrize("size", [4, "auto"])
def test_finder_tries_whole_batches_and_micro_batches_stay_as_a_net(size):
    model = Limited(16, 64)
    shrink = LambdaCallback(on_train_epoch_end=lambda *_: setattr(model, "fits", 4))
    fit(model, callbacks=[BatchSizeFinder(), shrink], micro_batch_size=size, max_epochs=2)
    assert (model.batch_size, model.global_step, model.trainer.micro_batch_size) == (16, 8, 4)


def test_lr_find_runs_in_micro_batches():
    trainer = quiet_trainer(micro_batch_size="auto")
    assert (
        len(
            Tuner(trainer)
            .lr_find(Limited(4, 64, 16), num_training=5, update_attr=False, early_stop_threshold=None)
            .results["lr"]
        )
        == 5
    )
    assert trainer.micro_batch_size is None
