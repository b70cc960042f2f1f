# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.capped import MIB, cap_memory, on_linux
from tests_pytorch.helpers.searching import Hungry, Limited, finder_at
from tests_pytorch.helpers.traced import fit_on_ranks, quiet_trainer
from tests_pytorch.helpers.untraced import Busy, prepare

pytestmark = [pytest.mark.long, on_linux, pytest.mark.timeout(120)]


class Talkative(Limited):
    """Uses every collective that Lightning offers.

    The last rank fits 8 samples at ``place``, and the others 32.

    """

    def __init__(self, place="forward", samples=200, **kwargs):
        super().__init__(32, samples, **kwargs)
        self.place, self.metric, self.unused = place, MeanMetric(), torch.nn.Linear(1, 1)
        self.error = RuntimeError("CUDA out of memory.")

    def trip(self, place):
        if place == self.place and self.global_rank == self.trainer.world_size - 1 and self.batch_size > 8:
            raise self.error

    def talk(self, batch):
        assert self.all_gather(batch).shape == (self.trainer.world_size, len(batch))
        assert self.trainer.log_dir
        self.metric.update(batch.float())
        self.log("synced", self.metric.compute(), sync_dist=True)
        self.trainer.strategy.barrier()

    def training_step(self, batch, batch_idx):
        self.trip("forward")
        self.talk(batch)
        if self.trainer.tuning:  # on a CPU, neither DDP nor a real step accepts this module
            self.norm(batch.float().reshape(-1, 1))
        return super().training_step(batch, batch_idx)

    def on_train_start(self):
        self.found = self.batch_size

    def validation_step(self, batch, batch_idx):
        self.trip("validation")
        self.talk(batch)

    def on_after_backward(self):
        self.trip("backward")

    def on_before_optimizer_step(self, optimizer):
        self.trip("step")

    def configure_optimizers(self):
        self.norm = torch.nn.SyncBatchNorm(1, affine=False, track_running_stats=False)
        return super().configure_optimizers()

    def train_dataloader(self):
        self.trainer.strategy.barrier()

        def collate(samples):
            self.trip("data")
            return torch.tensor(samples)

        return DataLoader(range(self.samples), self.batch_size, collate_fn=collate)


UNUSED = "ddp_fork_find_unused_parameters_true"


@pytest.mark.parametrize(
    ("place", "ranks", "mode"),
    [
        ("forward", 3, "binsearch"),
        ("backward", 2, "power"),
        ("step", 2, "estimate"),
        ("validation", 2, "power"),
        ("data", 3, "power"),
    ],
)
def test_one_rank_runs_out_of_memory(tmp_path, place, ranks, mode):
    flags = {"strategy": UNUSED, "max_steps": 2, "accumulate_grad_batches": 2}
    finder, model = BatchSizeFinder(mode, margin=0), Talkative(place)
    results = fit_on_ranks(model, tmp_path, ranks, ["found", "events"], callbacks=[finder], **flags)
    assert [(rank["found"], len(rank["events"][0][-1])) for rank in results] == [(8, 8)] * ranks
    assert model.batch_size == finder.optimal_batch_size == finder.report.batch_size == 8


def test_in_mid_epoch_each_sample_is_seen_once(tmp_path):
    finder = finder_at("on_train_batch_end", lambda trainer: trainer.global_step == 2)
    results = fit_on_ranks(Talkative(samples=40), tmp_path, callbacks=[finder], strategy=UNUSED, max_epochs=1)
    batches = [[event[-1] for event in rank["events"] if event[0] == "train"] for rank in results]
    assert [[len(batch) for batch in rank] for rank in batches] == [[2, 2, 8, 8]] * 2
    assert sorted(sample for rank in batches for batch in rank for sample in batch) == list(range(40))


class Data(LightningDataModule):
    def __init__(self, size=2):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(range(20), batch_size=self.hparams.size)

    test_dataloader = predict_dataloader = train_dataloader


@pytest.mark.parametrize(("strategy", "method"), [("ddp_spawn", "fit"), ("ddp_fork", "test"), ("ddp_fork", "predict")])
def test_tuner_reaches_the_main_process_and_the_cap_is_the_shard(strategy, method):
    model, data = Limited(64), Data()
    tuner = Tuner(quiet_trainer(devices=2, strategy=strategy, max_epochs=1, limit_val_batches=0))
    assert tuner.scale_batch_size(model, datamodule=data, method=method, batch_arg_name="size") == 10
    assert data.hparams.size == tuner.batch_size_report.batch_size == 10


def test_both_finders_then_fit():
    model, trainer = Limited(16), quiet_trainer(devices=2, strategy="ddp_fork", max_steps=1)
    model.lr = 0.5
    assert Tuner(trainer).scale_batch_size(model) == model.batch_size == 16
    assert Tuner(trainer).lr_find(model, num_training=20, early_stop_threshold=None).suggestion() == model.lr != 0.5
    assert model.layer.weight.item() == 1
    trainer.fit(model)
    assert model.layer.weight.item() < 1


SCRIPT = """
import json, pathlib
from lightning.pytorch.tuner import Tuner
from tests_pytorch.helpers.searching import Limited
from tests_pytorch.helpers.traced import quiet_trainer

trainer = quiet_trainer(devices=2, strategy="ddp", max_steps=2)
model = Limited(32)
model.on_train_start = lambda: setattr(model, "fits", (32, 8)[trainer.global_rank])
size = Tuner(trainer).scale_batch_size(model)
trainer.fit(model)
pathlib.Path(f"{trainer.global_rank}.json").write_text(json.dumps([size, model.sizes()]))
"""


@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--nproc-per-node=2"]], ids=["ddp", "torchrun"]
)
def test_script(tmp_path, launcher):
    (tmp_path / "train.py").write_text(SCRIPT)
    if launcher:
        port = LightningEnvironment().main_port
        launcher = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, *launcher, "train.py"], check=True, env=env, timeout=100)
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [[8, [8, 8]]] * 2


def test_throughput_goes_by_the_slowest_rank(tmp_path):
    clock = [0.0]

    class Uneven(Limited):
        def on_train_batch_end(self, outputs, batch, batch_idx):  # alone, rank 0 would go on to 64
            clock[0] += max(len(batch), 8) / 100 if self.global_rank else max(len(batch), 64) / 1000

    with mock.patch("lightning.pytorch.tuner._batch_size.stopwatch.perf_counter", side_effect=lambda: clock[0]):
        tuner = Tuner(quiet_trainer(devices=2, strategy="ddp_fork", max_epochs=1))
        assert tuner.scale_batch_size(Uneven(1000), mode="throughput") == 8


def test_other_error_is_raised_on_every_rank(tmp_path):
    class Catching(BatchSizeFinder):
        def on_fit_start(self, trainer, model):
            with pytest.raises(ValueError, match="on rank") as caught:
                self.scale_batch_size(trainer, model)
            model.message = str(caught.value)

    model = Talkative()
    model.error = ValueError("bad sample")
    results = fit_on_ranks(
        model, tmp_path, 3, ["message", "found"], callbacks=[Catching()], strategy=UNUSED, max_steps=1
    )
    expected = ("bad sample (raised on rank 2 in a trial of the batch size finder)", 2)
    assert [(rank["message"], rank["found"]) for rank in results] == [expected] * 3


@pytest.mark.parametrize("mode", ["binsearch", "estimate"])
def test_real_cap_on_one_rank_allows_for_the_buckets(tmp_path, mode):
    class Wide(Hungry):
        def __init__(self):
            super().__init__()
            self.wide = torch.nn.Parameter(torch.ones(5 * MIB))  # 20 MiB, as are its gradient and its bucket

        def setup(self, stage):
            torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1).step()  # imports what an optimizer needs
            if self.global_rank == 1:
                cap_memory(120 * MIB)

        def loss(self, batch):
            return super().loss(batch) + self.wide.sum()

        def state_dict(self):  # too large to be sent back
            return {}

    finder = BatchSizeFinder(mode, init_val=16)
    results = fit_on_ranks(Wide(), tmp_path, names=["batch_size", "global_step"], callbacks=[finder], max_steps=5)
    assert [(rank["batch_size"], rank["global_step"]) for rank in results] == [(finder.optimal_batch_size, 5)] * 2
    assert 60 < finder.optimal_batch_size <= 80  # 95 without the bucket


class SometimesUnused(Busy):
    def __init__(self):
        super().__init__()
        self.extra, self.early = (torch.nn.Parameter(torch.ones(1)) for _ in range(2))

    def loss(self, batch):
        """Only trials use ``extra``, and only a window's first batch uses ``early``."""
        loss = super().loss(batch) * (self.extra.sum() if self.trainer.tuning else 1)
        return loss * (1 if self.trainer.fit_loop.batch_idx % 2 else self.early.sum())

    def on_after_backward(self):
        assert self.trainer.tuning or self.extra.grad is None
        if self.global_rank == 1:
            super().on_after_backward()


@pytest.mark.parametrize(
    ("options", "accumulate"),
    [
        ({}, 2),
        ({"gradient_as_bucket_view": True}, 2),
        ({"find_unused_parameters": True}, 2),
        ({"static_graph": True}, 1),
    ],
    ids=str,
)
def test_run_equals_one_without_a_search(tmp_path, options, accumulate):
    def run(*finders):
        model, flags = prepare(None, {}, accumulate_grad_batches=accumulate)
        model = SometimesUnused() if "find_unused_parameters" in options else model
        flags["callbacks"] = [*finders, *flags["callbacks"]]
        return fit_on_ranks(
            model, tmp_path, names=["record"], strategy=DDPStrategy(start_method="fork", **options), **flags
        )

    assert run(*map(finder_at, ("on_fit_start", "on_train_batch_end", "on_validation_batch_end"))) == run()


def test_unknown_strategies_are_refused():
    class Own(ParallelStrategy):
        root_device, is_distributed = torch.device("cpu"), True
        model_to_device = reduce = barrier = broadcast = mock.Mock()

    with pytest.raises(ValueError, match="`Own`. Search on one device"):
        Tuner(quiet_trainer(devices=2, strategy=Own())).scale_batch_size(Limited(8))
    with pytest.raises(MisconfigurationException, match="set the batch size yourself"):
        BatchSizeFinder().setup(quiet_trainer(devices=2, strategy=Own()), Limited(8))
