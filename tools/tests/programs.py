"""Random programs that use no new feature. `python programs.py FIRST STOP OUT` runs some of them."""

import contextlib
import gc
import io
import json
import logging
import random
import sys
import tempfile
import warnings
import weakref
from datetime import timedelta
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger

SAMPLES = 12
TRACE = []
BUILT = []  # the training loaders
OWN_NAMES = ["micro_batch_size", "tuning", "val_at_start", "val_at_end", "micro_batch_weight", "split_batch"]
HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def logged(kind):
    """A subclass that notes the calls made on it, and reads its own batch sampler."""

    def noting(name):
        def call(self, *args):
            if not hasattr(self, "is_replaced"):
                TRACE.append(["loader", name, type(getattr(self, "batch_sampler", None)).__name__])
            return getattr(kind, name)(self, *args)

        return call

    names = [name for name in ("__iter__", "__len__", "state_dict", "load_state_dict") if hasattr(kind, name)]
    return type(kind.__name__, (kind,), {name: noting(name) for name in names})


class Stream(IterableDataset):
    def __iter__(self):
        for sample in range(SAMPLES):
            TRACE.append(["loader", "sample", sample])
            yield sample


class Declaring(Stream):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


class Counting:
    position = start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        return map(self.batch, range(self.position, SAMPLES // 2))

    def batch(self, index):
        self.position = index + 1
        return torch.tensor([2 * index, 2 * index + 1])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class SizedCounting(Counting):
    def __len__(self):
        return SAMPLES // 2


Plain, Stateful = logged(DataLoader), logged(StatefulDataLoader)
LOADERS = {
    "plain": lambda: Plain(range(SAMPLES), 2),
    "uneven": lambda: Plain(range(SAMPLES + 1), 2),
    "shuffled": lambda: Plain(range(SAMPLES), 2, shuffle=True, drop_last=True),
    "workers": lambda: Plain(range(SAMPLES), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "two": lambda: [Plain(range(SAMPLES), 2, shuffle=True), Plain(range(4), 2, shuffle=True)],
    "stream": lambda: Plain(Stream(), 2),
    "long stream": lambda: Plain(Declaring(SAMPLES - 4), 2),
    "short stream": lambda: Plain(Declaring(SAMPLES + 4), 2),
    "stateful": lambda: Stateful(range(SAMPLES), 2),
    "stateful shuffled": lambda: Stateful(range(SAMPLES), 2, shuffle=True),
    "custom": logged(SizedCounting),
    "custom unsized": logged(Counting),
}
TRIGGERS = [{}, {}, {"every_n_epochs": 2}, {"every_n_train_steps": 2}, {"every_n_train_steps": 3}, {"seconds": 0}]
EXTRAS = {
    "averaging": lambda: EMAWeightAveraging(decay=0.5, update_every_n_steps=2),
    "accumulation": lambda: GradientAccumulationScheduler({1: 2}),
    "rates": lambda: LearningRateMonitor("step"),
    "exceptions": lambda: OnExceptionCheckpoint(tempfile.mkdtemp(dir=".")),
    "swap": lambda: LambdaCallback(on_train_epoch_start=swap_loader),
    "overwrite": lambda: LambdaCallback(on_train_epoch_end=overwrite_value),
}


def swap_loader(trainer, model):
    trainer.fit_loop._combined_loader.flattened[0].is_replaced = True
    trainer.fit_loop._combined_loader.flattened[0] = DataLoader(range(trainer.current_epoch, SAMPLES + 9), 2)


def overwrite_value(trainer, model):
    trainer.callback_metrics["val_loss"] = torch.tensor(2.0)


def saver(pick):
    arguments = {
        **pick(TRIGGERS),
        "monitor": pick([None, None, "val_loss", "val_loss", "loss"]),
        "save_last": pick([None, None, True, "link"]),
        "save_on_train_epoch_end": pick([None, None, True, False]),
    }
    return {**arguments, "save_top_k": pick([-1, -1, -1, 0, 1, 2 if arguments["monitor"] else 1])}


def program(seed):
    pick = random.Random(seed).choice
    flags = {
        **pick([
            {"max_epochs": 3},
            {"max_epochs": 2},
            {"max_steps": 7, "max_epochs": 8},
            {"max_epochs": 3, "max_steps": 12},
        ]),
        **pick([{}, {}, {"limit_train_batches": 3}, {"limit_train_batches": 0.5}, {"min_epochs": 2}]),
        **pick([{}, {}, {"accumulate_grad_batches": 2}, {"accumulate_grad_batches": 4}]),
        **pick([
            {},
            {},
            {"limit_val_batches": 0},
            {"val_check_interval": 1},
            {"val_check_interval": 2},
            {"val_check_interval": 0.5},
            {"check_val_every_n_epoch": 2},
            {"val_check_interval": 4, "check_val_every_n_epoch": None},
        ]),
        **pick([{}, {}, {"reload_dataloaders_every_n_epochs": 1}, {"num_sanity_val_steps": 1}]),
    }
    return {
        "seed": seed,
        "flags": flags,
        "loader": pick(list(LOADERS)),
        "saver": pick([None, *[saver(pick)] * 5]),
        "extra": pick([None, None, *EXTRAS]),
        "stopper": {
            "patience": pick([0, 1, 2]),
            "min_delta": pick([0, 9]),
            "check_on_train_epoch_end": pick([None, True]),
        },
        "own_names": pick([False, True]),
        "stop": pick([None, None, None, "should_stop", "skip", "early"]),
        "stop_at": pick([1, 2, 3, 4, 7]),
        "outputs": pick([None, "from the epoch's start", "cleared at its end", "in a callback"]),
        "scheduler": pick([None, "step", "epoch", "plateau"]),
        "estimates": pick([False, False, True]),
        "resume_from": pick([0, 1, 2, -1]),
        "longer": pick([False, True]),
    }


class Model(LightningModule):
    def __init__(self, program):
        super().__init__()
        self.program, self.weight = program, torch.nn.Parameter(torch.ones(1, dtype=torch.float64))
        if program["outputs"] != "from the epoch's start":
            self.outputs = []

    def on_train_epoch_start(self):
        if self.program["outputs"] == "from the epoch's start":
            self.outputs = []

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if self.program["stop"] == "skip" and batch_idx == self.program["stop_at"] else None

    def training_step(self, batch, batch_idx):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        TRACE.append(["train", self.current_epoch, batch_idx, self.global_step, batch.tolist()])
        loss = (self.weight * batch.double().mean() - torch.rand(1)).square().sum()
        self.outputs.append(loss.detach())
        self.log("loss", loss, batch_size=1)
        return loss

    def on_train_batch_end(self, *_):
        if self.program["stop"] == "should_stop" and self.global_step == self.program["stop_at"]:
            self.trainer.should_stop, self.program = True, {**self.program, "stop": None}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", abs(self.global_step - 4.0), batch_size=1)

    def on_train_epoch_end(self):
        if self.program["outputs"] in ("from the epoch's start", "cleared at its end"):
            self.log("mean", torch.stack(self.outputs).mean())
            self.outputs.clear()

    def configure_optimizers(self):
        if self.program["estimates"]:
            assert self.trainer.estimated_stepping_batches
        optimizer, kind = torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.5), self.program["scheduler"]
        if kind == "plateau":
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": kind}] * bool(
            kind
        )

    def train_dataloader(self):
        TRACE.append(["loader", "train_dataloader"])
        loader = LOADERS[self.program["loader"]]()
        BUILT.append(weakref.ref(loader[0] if isinstance(loader, list) else loader))
        return loader

    def val_dataloader(self):
        return DataLoader(range(2), generator=torch.Generator())


class Witness(Callback):
    def __init__(self):
        for hook in HOOKS:
            setattr(self, hook, lambda trainer, *_, hook=hook: self.note(hook, trainer))

    def note(self, hook, trainer):
        TRACE.append([hook, trainer.current_epoch, trainer.global_step])


class Averaging(Callback):
    def on_train_epoch_end(self, trainer, model):
        self.mean = sum(model.outputs) / len(model.outputs)
        model.outputs.clear()


class Saver(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        self.saved.append([filepath, len(TRACE), trainer.global_step])


def callbacks_of(program, folder, saved):
    callbacks = [Witness()]
    if (saving := program["saver"]) is not None:
        arguments = {name: value for name, value in saving.items() if name != "seconds"}
        interval = timedelta(0) if "seconds" in saving else None
        callbacks.append(Saver(folder, "{epoch}-{step}", train_time_interval=interval, **arguments))
        callbacks[-1].saved = saved
    callbacks += [Averaging()] * (program["outputs"] == "in a callback")
    callbacks += [EarlyStopping("val_loss", **program["stopper"])] * (program["stop"] == "early")
    return callbacks + [EXTRAS[name]() for name in EXTRAS if name == program["extra"]]


def files_in(folder):
    """Returns the step of each checkpoint, and the text of each other file."""
    paths = (path for path in Path(folder).iterdir() if path.exists())
    return {
        path.name: torch.load(path)["global_step"] if path.suffix == ".ckpt" else path.read_text() for path in paths
    }


def fit(program, folder, ckpt_path=None, longer=False):
    TRACE.clear()
    BUILT.clear()
    seed_everything(program["seed"], verbose=False)
    saved = []
    flags = {"num_sanity_val_steps": 0, "log_every_n_steps": 2, **program["flags"]}
    if longer:
        flags.update({name: 2 * flags[name] for name in ("max_epochs", "max_steps") if name in flags})
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    model = Model(program)
    result = {"error": None, "saved": saved}
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stderr(io.StringIO()) as output:
        warnings.simplefilter("always")
        try:
            trainer = Trainer(
                callbacks=callbacks_of(program, folder, saved),
                enable_checkpointing=program["saver"] is not None,
                logger=CSVLogger(folder, name="", version=""),
                **quiet,
                **flags,
            )
            for name in OWN_NAMES if program["own_names"] else ():
                setattr(trainer, name, 3)
                setattr(model, name, 3)
            trainer.fit(model, ckpt_path=ckpt_path)
        except Exception as raised:
            result["error"] = repr(raised)
    result.update(trace=list(TRACE), weight=model.weight.item(), output=output.getvalue())
    result.update(warnings=sorted({str(warning.message)[:45] for warning in caught if warning.category is UserWarning}))
    if not result["error"]:
        result["files"] = files_in(folder)
        trainer.validate(model, verbose=False)
        gc.collect()
        result["keeps_data"] = any(loader() is not None for loader in BUILT)
    return result


def run(program):
    with tempfile.TemporaryDirectory() as folder:
        runs = {"first": fit(program, folder)}
        saved = [
            entry for entry in runs["first"]["saved"] if Path(entry[0]).exists() and "last" not in Path(entry[0]).name
        ]
        if saved and not runs["first"]["error"]:
            path, runs["saved_at"], _ = saved[min(program["resume_from"], len(saved) - 1)]
            runs["checkpoint"] = Path(path).name
            unstopped = {**program, "stop": None if program["stop"] == "should_stop" else program["stop"]}
            runs["resumed"] = fit(unstopped, folder, path, program["longer"])
    return runs


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    gc.freeze()
    programs = map(program, range(int(sys.argv[1]), int(sys.argv[2])))
    Path(sys.argv[3]).write_text(json.dumps([[program, run(program)] for program in programs]))
