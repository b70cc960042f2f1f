"""The runs whose checkpoints are in checkpoints/. Run as a script under a release, it writes that release's again."""

import random
import shutil
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanMetric

from lightning.pytorch import __version__, callbacks, seed_everything
from lightning.pytorch.utilities import RebatchedLoader
from tests_pytorch.helpers.blocks import Block, Device
from tests_pytorch.helpers.resizing import Resizing, SizedStatefulStream, StatefulStream
from tests_pytorch.helpers.traced import Stream, TracedModel, quiet_trainer

FOLDER, STEP = Path(__file__).with_name("checkpoints"), 4


class TwoStepsABatch(TracedModel):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.optimizers().step()
        self.optimizers().step()


def resizing(loader, at=2):
    return lambda resumed: Resizing({} if resumed else {at: 5}, batch_size=5 if resumed else 8, loader=loader)


RUNS = {
    "reload-shuffled": resizing(lambda m: DataLoader(range(64), m.batch_size, shuffle=True)),
    "reload-pending": resizing(lambda m: DataLoader(range(64), m.batch_size, shuffle=True), at=STEP),
    "reload-listed": resizing(lambda m: DataLoader(range(64), m.batch_size, sampler=list(range(63, -1, -1)))),
    "reload-stateful": resizing(lambda m: StatefulDataLoader(range(64), m.batch_size, shuffle=True)),
    "reload-stream": resizing(lambda m: StatefulDataLoader(SizedStatefulStream(64), m.batch_size)),
    "validation_schedule": lambda _: TwoStepsABatch(),
    "rebatched_loader": lambda _: TracedModel(
        loader=lambda _: RebatchedLoader(StatefulDataLoader(StatefulStream(64), 5), 8)
    ),
}


class Shuffling:
    def __len__(self):
        return 64

    def __iter__(self):
        return iter(random.sample(range(64), 64))


class AfterOneStep(callbacks.BatchSizeFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_batch_end(self, trainer, model, *_):
        if trainer.global_step == 1 and self.report is None:
            events = list(model.events)
            self.scale_batch_size(trainer, model)
            model.events[:] = events


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.layer)

    def finetune_function(self, model, epoch, optimizer):
        self.make_trainable(model.layer)


def exact(loader, **flags):
    return lambda: (TracedModel(loader=lambda _: loader()), [callbacks.ExactResume()], flags)


def stateful():
    return TracedModel(loader=lambda m: StatefulDataLoader(range(64), m.batch_size))


# each gives a model, callbacks and flags
SECOND_RUNS = {
    "position-shuffled": exact(lambda: DataLoader(range(64), 8, shuffle=True)),
    "position-listed": exact(lambda: DataLoader(range(64), 8, sampler=Shuffling())),
    "position-batches": exact(lambda: DataLoader(range(64), batch_sampler=[[i, i + 1] for i in range(0, 16, 2)])),
    "position-stream": exact(lambda: DataLoader(Stream(64), 8)),
    "position-stateful": exact(lambda: StatefulDataLoader(SizedStatefulStream(64), 8)),
    "micro_batch_size": lambda: (stateful(), [], {"micro_batch_size": 4}),
    "batch_size_finder": lambda: (stateful(), [AfterOneStep(max_val=4, effective_batch_size=8)], {}),
    "finetuning": lambda: (stateful(), [Thawing()], {}),
}


class Measuring(TracedModel):
    """Has metrics and a generator, and runs out of memory above four samples."""

    def __init__(self):
        super().__init__(loader=lambda _: DataLoader(range(64), 8, sampler=Shuffling()))
        self.mean = MeanMetric()
        self.generator = torch.Generator().manual_seed(3)

    def on_train_batch_start(self, batch, batch_idx):
        self.mean.update(batch)
        noise = int(torch.randint(99, (), generator=self.generator))
        self.events.append((
            "train",
            0,
            batch_idx,
            self.global_step,
            [*batch.tolist(), noise, float(self.mean.compute())],
        ))

    def training_step(self, batch, batch_idx):
        if len(batch) > 4:
            raise RuntimeError("CUDA out of memory.")
        return self.loss(batch)


class Deep(TracedModel):
    """Has BatchNorm, and room for its batch only if some blocks are recomputed."""

    def __init__(self):
        super().__init__(loader=lambda _: StatefulDataLoader(range(64), 8))
        device = Device(room=200)
        self.net = torch.nn.Sequential(*(Block(device, torch.nn.BatchNorm1d, dropout=0) for _ in range(8)))

    def training_step(self, batch, batch_idx):
        return self.net(batch[:, None] * torch.arange(4.0)).square().mean()

    def on_train_batch_start(self, batch, batch_idx):
        self.events.append(("train", 0, batch_idx, self.global_step, batch.tolist()))


class Halving(TracedModel):
    def on_train_batch_end(self, *_):
        self.optimizers().param_groups[0]["lr"] /= 2


def shuffled(kind=TracedModel):
    return kind(loader=lambda _: DataLoader(range(64), 8, shuffle=True))


THIRD_RUNS = {
    "validated": lambda: (stateful(), [], {"val_at_start": True, "val_at_end": True}),
    "position-parts": lambda: (Measuring(), [callbacks.ExactResume()], {"micro_batch_size": "auto"}),
    "position-seeded": lambda: (shuffled(), [callbacks.ExactResume(seed_samples=True)], {}),
    "position-counted": exact(lambda: DataLoader(Stream(64), 8)),
    "micro_batch_size-recomputed": lambda: (Deep(), [], {"micro_batch_size": "auto"}),
}
FOURTH_RUNS = {
    "settings": lambda: (shuffled(Halving), [], {}),
    "position-default": lambda: (shuffled(), [], {}),
    "position-compared": THIRD_RUNS["position-parts"],
    "micro_batch_size-ladder": lambda: (Deep(), [], {"micro_batch_size": "whole"}),
}
FIFTH_RUNS = {
    "position-replayed": SECOND_RUNS["position-listed"],
    "position-fingerprint": FOURTH_RUNS["position-default"],
    "position-terms": THIRD_RUNS["position-parts"],
    "micro_batch_size-levels": FOURTH_RUNS["micro_batch_size-ladder"],
}
LATER_RUNS = {**SECOND_RUNS, **THIRD_RUNS, **FOURTH_RUNS, **FIFTH_RUNS}


class Saver(callbacks.ModelCheckpoint):
    def state_dict(self):
        return {}  # it would hold the paths of the machine that wrote the file

    def on_train_batch_end(self, *args):
        args[1].on_train_batch_end(*args[2:])  # so that a reload at this step is pending in the checkpoint
        super().on_train_batch_end(*args)


def fit(name, ckpt_path=None, savers=()):
    seed_everything(int(ckpt_path is not None), verbose=False)
    model, listed, flags = (RUNS[name](ckpt_path is not None), [], {}) if name in RUNS else LATER_RUNS[name]()
    trainer = quiet_trainer(
        max_epochs=1,
        val_check_interval={"steps": 3},
        callbacks=[*listed, *savers],
        enable_checkpointing=bool(savers),
        **flags,
    )
    trainer.fit(model, ckpt_path=ckpt_path, weights_only=True)
    return model


RELEASES = {
    "2.6.6+tuner.1": RUNS,
    "2.6.6+tuner.2": SECOND_RUNS,
    "2.6.6+tuner.3": THIRD_RUNS,
    "2.6.6+tuner.4": FOURTH_RUNS,
    "2.6.6+tuner.5": FIFTH_RUNS,
}

if __name__ == "__main__":
    for name in RELEASES[__version__]:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            fit(name, savers=[Saver(folder, "{step}", every_n_train_steps=STEP, save_top_k=-1)])
            shutil.copy(Path(folder, f"step={STEP}.ckpt"), FOLDER / f"{name}.ckpt")
