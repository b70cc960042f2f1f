# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Random runs in which everything depends on random numbers, metrics and the order of samples."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
)
from torchmetrics import CatMetric, MeanMetric

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import BatchSizeScheduler, EarlyStopping, ExactResume, ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.resizing import StatefulStream
from tests_pytorch.helpers.traced import quiet_trainer

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

SAMPLES = 22


def noise():
    """Random augmentation, which is exact outside workers."""
    return 0.0 if torch.utils.data.get_worker_info() else torch.rand(1).item() + random.random()


class Augmented(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index + noise()


class Shuffled(IterableDataset):
    def __iter__(self):
        return (index + noise() for index in torch.randperm(SAMPLES).tolist())


class OwnShuffle(Sampler):
    def __init__(self):
        self.generator = np.random.default_rng(random.getrandbits(32))

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        return iter(self.generator.permutation(SAMPLES).tolist())


def seeded():
    return torch.Generator().manual_seed(random.getrandbits(32))


LOADERS = {
    "sequential": lambda size, **workers: DataLoader(Augmented(), size, **workers),
    "shuffled": lambda size, **workers: DataLoader(Augmented(), size, shuffle=True, **workers),
    "generator": lambda size, **workers: DataLoader(Augmented(), size, shuffle=True, generator=seeded(), **workers),
    "dropping": lambda size, **workers: DataLoader(Augmented(), size, shuffle=True, drop_last=True, **workers),
    "weighted": lambda size, **workers: DataLoader(
        Augmented(), size, sampler=WeightedRandomSampler(range(1, 23), 20), **workers
    ),
    "custom": lambda size, **workers: DataLoader(Augmented(), size, sampler=OwnShuffle(), **workers),
    "stateful": lambda size, **workers: StatefulDataLoader(Augmented(), batch_size=size, shuffle=True, **workers),
    "two": lambda size, **workers: [
        DataLoader(data, size, shuffle=True, **workers) for data in (Augmented(), range(8))
    ],
    "stateful stream": lambda size, **workers: StatefulDataLoader(StatefulStream(SAMPLES), batch_size=size, **workers),
    # these cannot go on from a reload
    "stream": lambda size, **workers: DataLoader(Shuffled(), size, **workers),
    "batches": lambda size, **workers: DataLoader(
        Augmented(), batch_sampler=Batches(RandomSampler(range(SAMPLES)), size, False), **workers
    ),
}


class Batches(BatchSampler):
    pass


def case(seed):
    pick = random.Random(seed).choice
    loader = pick(list(LOADERS))
    workers = pick([{}] * 5 + [{"num_workers": 1}, {"num_workers": 2, "persistent_workers": loader != "stream"}])
    return {
        "loader": loader,
        "workers": workers,
        "ranks": pick([1] * 7 + [2]),
        "schedule": None if loader in ("stream", "batches") else pick([None, None, {2: 2}, {1: 4, 4: 2}, {4: 5}]),
        "saving": pick([{"every_n_train_steps": 1}, {"every_n_train_steps": 2}, {}, {"save_on_train_epoch_end": True}]),
        "saves_first": pick([True, False]),
        "plateau": pick(["step", "epoch"]),
        "resume_at": pick(range(100)) / 100,
        "flags": {
            "accumulate_grad_batches": pick([1, 1, 2, 3]),
            **pick([{}, {"val_check_interval": 2}, {"val_check_interval": {"steps": 3}}]),
            **pick([{}, {}, {}, {"reload_dataloaders_every_n_epochs": 1}]),
        },
    }


class Model(LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.batch_size = case, 3
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        self.register_buffer("average", torch.zeros(()))
        self.mean, self.all = MeanMetric(), CatMetric()

    def training_step(self, batch, batch_idx):
        batch = (torch.cat(batch) if isinstance(batch, list) else batch).float().reshape(-1, 1)
        loss = (self.net(batch / SAMPLES) - random.random() - np.random.rand()).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(batch))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.mean(loss.detach())
        self.all.update(batch.sum())
        self.log("mean", self.mean, on_step=True, on_epoch=True)
        return loss

    def on_train_batch_end(self, *_):
        self.average += 1

    def on_train_epoch_end(self):
        self.log("sum", self.all.compute().sum())
        self.all.reset()

    def validation_step(self, batch, batch_idx):
        self.log("val", self.net(batch).mean() * 0 + torch.rand(()), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [
            {"scheduler": plateau, "monitor": "val", "interval": self.case["plateau"], "strict": False}
        ]

    def train_dataloader(self):
        return LOADERS[self.case["loader"]](self.batch_size, **self.case["workers"])

    def val_dataloader(self):
        return DataLoader(torch.ones(4, 1), 1)


class Logs(DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append((step, sorted(metrics.items())))


class Saver(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        self.saved.append((filepath, len(trainer.logger.rows)))
        super()._save_checkpoint(trainer, filepath)


def fit(case, folder, seed, ckpt_path=None, model_class=Model, callbacks=()):
    """Returns how each rank's run ended."""

    def run(_):
        seed_everything(seed, verbose=False)
        saver = Saver(
            Path(folder, "all"), "{epoch}-{step}", save_top_k=-1, enable_version_counter=False, **case["saving"]
        )
        best = ModelCheckpoint(
            Path(folder, "best"), "{step}", "val", enable_version_counter=False, save_on_train_epoch_end=False
        )
        saver.saved, logger, model = [], Logs(), model_class(case)
        schedule = [BatchSizeScheduler(case["schedule"])] if case["schedule"] else []
        savers = [saver, best] if case["saves_first"] else [best, saver]
        trainer = quiet_trainer(
            max_epochs=3,
            devices=case["ranks"],
            strategy=DDPStrategy() if case["ranks"] > 1 else "auto",
            callbacks=[ExactResume(), EarlyStopping("val", patience=4, strict=False), *schedule, *callbacks, *savers],
            enable_checkpointing=True,
            logger=logger,
            log_every_n_steps=1,
            **case["flags"],
        )
        trainer.fit(model, ckpt_path=ckpt_path, weights_only=True)
        weights = [value.tolist() for value in model.state_dict().values()]
        return {
            "end": (weights, trainer.global_step, Path(best.best_model_path).name),
            "logs": logger.rows,
            "saved": saver.saved,
        }

    return on_ranks(case["ranks"], run) if case["ranks"] > 1 else [run(0)]


def check(case, folder):
    whole = fit(case, folder, seed=1)
    index = int(case["resume_at"] * len(whole[0]["saved"]))
    for rank, resumed in zip(whole, fit(case, folder, 2, whole[0]["saved"][index][0])):
        assert resumed["end"] == rank["end"]
        rest = rank["logs"][rank["saved"][index][1] :]
        was_finished = index == len(rank["saved"]) - 1 and len(rest) == 1  # such a `fit` returns at once
        assert resumed["logs"] == rest or (was_finished and not resumed["logs"])
