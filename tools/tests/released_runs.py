"""The runs whose checkpoints are in checkpoints/. Run as a script under 2.6.6+tuner.1, it writes them again."""

import shutil
import tempfile
from pathlib import Path

from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import RebatchedLoader
from tests_pytorch.helpers.resizing import Resizing, SizedStatefulStream, StatefulStream
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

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


class Saver(ModelCheckpoint):
    def state_dict(self):
        return {}  # it would hold the paths of the machine that wrote the file

    def on_train_batch_end(self, *args):
        args[1].on_train_batch_end(*args[2:])  # so that a reload at this step is pending in the checkpoint
        super().on_train_batch_end(*args)


def fit(name, ckpt_path=None, **flags):
    seed_everything(int(ckpt_path is not None), verbose=False)
    model = RUNS[name](ckpt_path is not None)
    quiet_trainer(max_epochs=1, val_check_interval={"steps": 3}, **flags).fit(
        model, ckpt_path=ckpt_path, weights_only=True
    )
    return model


if __name__ == "__main__":
    for name in RUNS:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            fit(
                name,
                enable_checkpointing=True,
                callbacks=Saver(folder, "{step}", every_n_train_steps=STEP, save_top_k=-1),
            )
            shutil.copy(Path(folder, f"step={STEP}.ckpt"), FOLDER / f"{name}.ckpt")
