"""Random programs on two gloo ranks that use no new feature. `python rank_programs.py FIRST STOP OUT` runs some."""

import contextlib
import gc
import io
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torchmetrics
from torch.utils import data

from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

SIZE = 4  # of a batch
EPOCHS = 3


class Batches(data.BatchSampler):
    pass


class Shard:
    def __init__(self, samples, rank):
        self.indices = range(rank, samples, 2)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.indices)


class Shuffler:
    def __init__(self, samples, seed):
        self.samples = samples
        self.random = random.Random(seed)

    def __len__(self):
        return self.samples

    def __iter__(self):
        return iter(self.random.sample(range(self.samples), self.samples))


class Files(data.IterableDataset):
    """Each file has a batch of samples, and goes to one rank."""

    def __init__(self, files, rank):
        self.own = range(rank, files, 2)

    def __iter__(self):
        return (file * SIZE + index for file in self.own for index in range(SIZE))


def subset(samples):
    return list(range(3, samples))


def loader(kind, samples, rank, seed):
    if kind == "stream":
        return data.DataLoader(Files(4, rank), SIZE)
    dataset = range(samples)
    in_batches = {
        "batches": lambda: data.SequentialSampler(dataset),
        "shard in batches": lambda: Shard(samples, rank),
        "distributed in batches": lambda: data.DistributedSampler(dataset, 2, rank),
        "distributed subset in batches": lambda: data.DistributedSampler(range(samples - 3), 2, rank),
    }
    if kind in in_batches:
        return data.DataLoader(dataset, batch_sampler=Batches(in_batches[kind](), SIZE, False))
    options = {
        "plain": {},
        "shuffled": {"shuffle": True},
        "full batches": {"drop_last": True},
        "workers": {"shuffle": True, "num_workers": 1},
        "distributed": {"sampler": data.DistributedSampler(dataset, 2, rank)},
        "listed": {"sampler": subset(samples)[::-1]},
        "subset": {"sampler": data.SubsetRandomSampler(subset(samples))},
        "subset with workers": {"sampler": data.SubsetRandomSampler(subset(samples)), "num_workers": 1},
        "weighted": {"sampler": data.WeightedRandomSampler([1] * samples, samples, replacement=False)},
        "shuffler": {"sampler": Shuffler(samples, seed)},
        "shard": {"sampler": Shard(samples, rank)},
    }
    return data.DataLoader(dataset, batch_size=SIZE, **options[kind])


# Under these the Trainer's or the program's own `DistributedSampler` decides, or nothing is sharded
AS_ON_STOCK = ["plain", "shuffled", "full batches", "workers", "distributed", "batches", "distributed in batches"]
AS_ON_STOCK += ["stream"]
RANDOM = ["subset", "subset with workers", "weighted", "shuffler"]
SHARDED = ["shard", "shard in batches", "distributed subset in batches"]


def program(seed):
    pick = random.Random(seed).choice
    monitor = pick(["mean", "spread", "metric", "rare"])
    return {
        "seed": seed,
        "seeds_differ": pick([False, True]),
        "train": pick([*AS_ON_STOCK * 2, "listed", *RANDOM, *SHARDED]),
        "train_samples": pick([16, 17, 22]),
        "val": pick([*AS_ON_STOCK, "listed", *RANDOM, *SHARDED]),
        "val_samples": pick([15, 16, 19, 23]),
        "second_val_files": pick([None, None, 1, 2]),
        "metric": pick(["mean", "r2", "listed"]),
        "sync_dist": pick([False, True]),
        "skips": pick([None, "an epoch", "a batch"]),
        "monitor": monitor,
        "patience": pick([None, None, 1, 5]),
        "plateau": pick([False, False, True]),
        "saver": pick([
            None,
            {},
            {"monitor": monitor, "save_top_k": 2},
            {"monitor": monitor, "save_last": pick([True, "link"])},
            {"every_n_train_steps": 1, "save_top_k": -1},
        ]),
        "flags": {
            "enable_progress_bar": pick([False, False, True]),
            "num_sanity_val_steps": pick([0, 1]),
            **pick([{}, {}, {"accumulate_grad_batches": 2}, {"reload_dataloaders_every_n_epochs": 1}]),
        },
    }


class Model(LightningModule):
    def __init__(self, program, rank):
        super().__init__()
        self.program = program
        self.seed = program["seed"] + rank * program["seeds_differ"]
        self.weight = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))
        metrics = {
            "mean": torchmetrics.MeanMetric,
            "r2": torchmetrics.R2Score,
            "listed": torchmetrics.retrieval.RetrievalMRR,
        }
        self.metric = metrics[program["metric"]]()
        self.unlogged = torchmetrics.retrieval.RetrievalMRR()
        self.seen = {"train": [], "val": [], "logged": []}

    def train_dataloader(self):
        return loader(self.program["train"], self.program["train_samples"], self.global_rank, self.seed)

    def val_dataloader(self):
        first = loader(self.program["val"], self.program["val_samples"], self.global_rank, self.seed)
        files = self.program["second_val_files"]
        return first if files is None else [first, data.DataLoader(Files(files, self.global_rank), SIZE)]

    def predict_dataloader(self):
        return data.DataLoader(range(self.program["val_samples"]), batch_size=SIZE, drop_last=True)

    def on_train_epoch_start(self):
        self.seen["train"].append([])

    def training_step(self, batch, batch_idx):
        self.seen["train"][-1].append(batch.tolist())
        loss = (self.weight * batch.double().mean() - torch.rand(1)).square().sum()
        self.log("loss", loss, on_epoch=True, sync_dist=self.program["sync_dist"], batch_size=len(batch))
        return loss

    def on_validation_epoch_start(self):
        self.seen["val"].append([])
        self.unlogged.reset()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        values = (batch.float() - self.current_epoch).abs()
        options = {"add_dataloader_idx": False, "batch_size": len(batch)}
        if dataloader_idx:
            self.log("second", values.mean(), batch_size=len(batch))
            return
        self.seen["val"][-1].append(batch.tolist())
        self.log("mean", values.mean(), sync_dist=self.program["sync_dist"], **options)
        self.log("spread", values.std(), sync_dist=self.program["sync_dist"], **options)  # NaN for one sample
        ranked = (values / 30, batch % 3 == 0, batch // 5)
        arguments = {"mean": (values.mean(),), "r2": (values, batch.float()), "listed": ranked}
        self.metric(*arguments[self.program["metric"]])
        self.log("metric", self.metric, **options)
        self.unlogged.update(*ranked)
        is_skipped = {None: False, "an epoch": self.current_epoch == 1, "a batch": batch_idx == 1}
        if not (self.global_rank and is_skipped[self.program["skips"]]):
            self.log("rare", values.max(), **options)

    def on_validation_end(self):
        self.seen["logged"].append({name: f"{value:.5g}" for name, value in self.trainer.callback_metrics.items()})

    def predict_step(self, batch, batch_idx):
        return batch.tolist()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1e-4, momentum=0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": self.program["monitor"]}] * self.program["plateau"]


def run_rank(program, rank, folder):
    model = Model(program, rank)
    seed_everything(program["seed"], verbose=False)
    torch.manual_seed(model.seed)
    callbacks = []
    if program["saver"] is not None:
        callbacks.append(ModelCheckpoint(folder, **program["saver"]))
    if program["patience"] is not None:
        callbacks.append(EarlyStopping(program["monitor"], patience=program["patience"]))
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(timeout=timedelta(seconds=10)),
        max_epochs=EPOCHS,
        callbacks=callbacks,
        enable_checkpointing=program["saver"] is not None,
        enable_model_summary=False,
        logger=CSVLogger(folder, name="", version=""),
        log_every_n_steps=1,
        **program["flags"],
    )
    trainer.fit(model)
    trainer.validate(model, verbose=False)
    after_validate = f"{model.unlogged.compute():.5g}"
    predicted = trainer.predict(model)
    return {**model.seen, "weight": model.weight.item(), "after_validate": after_validate, "predicted": predicted}


def report(program, rank, port, folder, sender):
    os.setpgrp()  # so that its workers are killed with it. One that hangs would hold the test's pipes open
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        try:
            result = run_rank(program, rank, folder)
        except Exception as error:
            result = {"error": repr(error)}
    said = {str(warning.message)[:45] for warning in caught if warning.category is UserWarning}
    sender.send({**result, "warnings": sorted(said)})


def run(program):
    """Returns what each rank has seen and the files that they have left, or the error that ended the run."""
    context = multiprocessing.get_context("fork")
    port = str(find_free_network_port())
    pipes = [context.Pipe(duplex=False) for _ in range(2)]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=report, args=(program, rank, port, folder, pipes[rank][1])) for rank in (0, 1)]
        for process in ranks:
            process.start()
        results = [receiver.recv() if receiver.poll(30) else {"error": "no end"} for receiver, _ in pipes]
        for process in ranks:
            os.killpg(process.pid, signal.SIGKILL)
            process.join()
        if errors := [result["error"] for result in results if "error" in result]:
            return {"error": errors}
        paths = [path for path in Path(folder).iterdir() if path.exists()]
        steps = {path.name: torch.load(path)["global_step"] for path in paths if path.suffix == ".ckpt"}
        return {"error": None, "ranks": results, "checkpoints": steps, "csv": Path(folder, "metrics.csv").read_text()}


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)  # imports once what each rank would
    gc.freeze()
    programs = map(program, range(int(sys.argv[1]), int(sys.argv[2])))
    Path(sys.argv[3]).write_text(json.dumps([[program, run(program)] for program in programs]))
