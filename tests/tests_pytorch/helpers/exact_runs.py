# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Random runs in which everything depends on random numbers, metrics and the order of samples."""

import itertools
import random
import re
import signal
import warnings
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
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    BatchSizeScheduler,
    EarlyStopping,
    ExactResume,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.resizing import StatefulStream
from tests_pytorch.helpers.traced import quiet_trainer

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

SAMPLES = 22


def noise():
    """Random augmentation, which is exact outside workers."""
    return 0.0 if torch.utils.data.get_worker_info() else torch.rand(1).item() + random.random()


class Augmented(Dataset):
    is_seeded = False

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return float(index) + (torch.rand(1).item() + np.random.rand() if self.is_seeded else noise())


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


class ShufflesInPlace(OwnShuffle):
    """Each order is made from the one before."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(SAMPLES)

    def __iter__(self):
        self.generator.shuffle(self.order)
        return iter(self.order)


class Rotating(Sampler):
    """Counts its passes after their last index, which only some loaders get to."""

    def __init__(self):
        self.passes = 0
        self.generator = random.Random(random.getrandbits(32))

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        for index in range(SAMPLES):
            yield (index + 5 * self.passes + self.generator.randrange(2)) % SAMPLES
        self.passes += 1


class Endless(Sampler):
    def __init__(self):
        self.generator = seeded()

    def __iter__(self):
        for _ in itertools.count():
            yield from torch.randperm(SAMPLES, generator=self.generator).tolist()


class TensorBatches:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return -(-SAMPLES // self.size)

    def __iter__(self):
        return iter(torch.randperm(SAMPLES).split(self.size))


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
    "in place": lambda size, **workers: DataLoader(Augmented(), size, sampler=ShufflesInPlace(), **workers),
    "rotating": lambda size, **workers: DataLoader(Augmented(), size, sampler=Rotating(), **workers),
    "endless": lambda size, **workers: DataLoader(Augmented(), size, sampler=Endless(), **workers),
    "stateful custom": lambda size, **workers: StatefulDataLoader(
        Augmented(), batch_size=size, sampler=OwnShuffle(), **workers
    ),
    "stateful": lambda size, **workers: StatefulDataLoader(Augmented(), batch_size=size, shuffle=True, **workers),
    "two": lambda size, **workers: [
        DataLoader(data, size, shuffle=True, **workers) for data in (Augmented(), range(8))
    ],
    "stateful stream": lambda size, **workers: StatefulDataLoader(StatefulStream(SAMPLES), batch_size=size, **workers),
    # these cannot go on from a reload
    "stream": lambda size, **workers: DataLoader(Shuffled(), size, **workers),
    "tensors": lambda size, **workers: DataLoader(Augmented(), batch_sampler=TensorBatches(size), **workers),
    "batches": lambda size, **workers: DataLoader(
        Augmented(), batch_sampler=Batches(RandomSampler(range(SAMPLES)), size, False), **workers
    ),
}


class Batches(BatchSampler):
    pass


def case(seed):
    pick = random.Random(seed).choice
    loader = pick(list(LOADERS))
    can_reload = loader not in ("stream", "batches", "tensors")
    ranks = 1 if loader in ("endless", "tensors") else pick([1] * 7 + [2])
    micro = pick([None, 2, "auto"])
    return {
        "loader": loader,
        "workers": pick([{}] * 6 + [{"num_workers": 1}, {"num_workers": 2, "persistent_workers": loader != "stream"}]),
        "ranks": ranks,
        "schedule": pick([None, None, {2: 2}, {1: 4, 4: 2}, {4: 5}]) if can_reload else None,
        "finder": can_reload and ranks == 1 and pick([False] * 5 + [True]),
        "weights": micro is not None and pick([True, False]),
        "seed_samples": pick([False, False, True]),
        "saving": pick([{"every_n_train_steps": 1}, {"every_n_train_steps": 2}, {}, {"save_on_train_epoch_end": True}]),
        "saves_first": pick([True, False]),
        "plateau": pick(["step", "epoch"]),
        # each is a checkpoint among those that were saved, or SIGTERM in one of the next batches
        "interrupts": [(pick(["checkpoint", "signal"]), pick(range(100)) / 100) for _ in range(2)],
        "flags": {
            "accumulate_grad_batches": pick([1, 1, 2, 3]),
            "micro_batch_size": micro,
            **({"limit_train_batches": 7} if loader == "endless" else {}),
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
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.mean, self.all = MeanMetric(), CatMetric()
        self.shift = None

    def on_train_epoch_start(self):
        self.shift = self.current_epoch / 10
        self.average *= 0.5
        self.net[1].train(self.current_epoch != 1)

    def training_step(self, batch, batch_idx):
        batch = (torch.cat(batch) if isinstance(batch, list) else batch).float().reshape(-1, 1)
        self.drift += 0.01
        output = self.net(batch / SAMPLES + self.shift + self.drift)
        if self.case["flags"].get("micro_batch_size") == "auto" and batch.sum() > 30 and len(batch) > 1:
            output.register_hook(run_out_of_memory)
        loss = (output - random.random() - np.random.rand()).square().mean()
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


class Weighted(Model):
    def micro_batch_weight(self, batch):
        return (torch.cat(batch) if isinstance(batch, list) else batch).sum() + 1


def run_out_of_memory(_):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory.")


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


def fit(case, folder, seed, ckpt_path=None, callbacks=(), interrupt_after=None):
    """Returns how each rank's run ended."""

    def interrupt(*_):
        if next(batches) == interrupt_after:
            signal.raise_signal(signal.SIGTERM)

    def run(_):
        seed_everything(seed, verbose=False)
        Augmented.is_seeded = case["seed_samples"]
        saver = Saver(
            Path(folder, "all"), "{epoch}-{step}", save_top_k=-1, enable_version_counter=False, **case["saving"]
        )
        best = ModelCheckpoint(
            Path(folder, "best"), "{step}", "val", enable_version_counter=False, save_on_train_epoch_end=False
        )
        saver.saved = []
        logger = Logs()
        model = (Weighted if case["weights"] else Model)(case)
        listed = [ExactResume(case["seed_samples"]), EarlyStopping("val", patience=4, strict=False), *callbacks]
        listed += [BatchSizeScheduler(case["schedule"])] if case["schedule"] else []
        listed += [BatchSizeFinder(max_val=4, steps_per_trial=1)] if case["finder"] else []
        listed += [saver, best] if case["saves_first"] else [best, saver]
        if interrupt_after is not None:
            listed += [OnExceptionCheckpoint(folder), LambdaCallback(on_train_batch_start=interrupt)]
        trainer = quiet_trainer(
            max_epochs=3,
            devices=case["ranks"],
            strategy=DDPStrategy() if case["ranks"] > 1 else "auto",
            callbacks=listed,
            enable_checkpointing=True,
            logger=logger,
            log_every_n_steps=1,
            **case["flags"],
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", ".*before torchdata 0.11")  # most such runs are exact all the same
            try:
                trainer.fit(model, ckpt_path=ckpt_path, weights_only=True)
            except (InterruptedError, SIGTERMException):
                saver.saved = [(Path(folder, "on_exception.ckpt"), len(logger.rows))]
            finally:
                Augmented.is_seeded = False
        weights = [value.tolist() for value in model.state_dict().values()]
        return {
            "end": (weights, trainer.global_step, Path(best.best_model_path).name),
            "logs": logger.rows,
            "saved": saver.saved,
            "inexact": [str(w.message) for w in caught if re.search("not (resume )?exact", str(w.message))],
        }

    batches = itertools.count()
    return on_ranks(case["ranks"], run) if case["ranks"] > 1 else [run(0)]


def check(case, folder):
    """Interrupts a run twice, and compares its end and all that it logged with the uninterrupted run's."""
    whole = fit(case, folder, seed=1)
    logs = [[] for _ in whole]
    path = None
    for number, (kind, when) in enumerate(case["interrupts"]):
        after = int(when * 12) if kind == "signal" else None
        ranks = whole if path is None and after is None else fit(case, folder, number + 1, path, interrupt_after=after)
        assert not any(rank["inexact"] for rank in ranks), ranks[0]["inexact"]
        if ranks[0]["saved"]:
            index = int(when * len(ranks[0]["saved"]))
            path = ranks[0]["saved"][index][0]
            logs = [rows + rank["logs"][: rank["saved"][index][1]] for rows, rank in zip(logs, ranks)]
    for expected, rows, resumed in zip(whole, logs, fit(case, folder, 3, path)):
        assert not resumed["inexact"], resumed["inexact"]
        was_finished = not resumed["logs"] and rows == expected["logs"][:-1]  # such a `fit` returns at once
        for found, row in () if was_finished else itertools.zip_longest(rows + resumed["logs"], expected["logs"]):
            assert found == row, (len(rows), found, row)
        assert resumed["end"] == expected["end"]
