"""Checkpoints go from stock Lightning to the fork and back. Stock runs in a process of its own."""

import json
import os

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import released_runs
import upstream
from lightning.pytorch.callbacks import ExactResume, ModelCheckpoint
from lightning.pytorch.utilities import RebatchedLoader
from tests_pytorch.helpers.resizing import Resizing, StatefulStream
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

pytestmark = pytest.mark.long

PRELUDE = f"""
import json, pathlib
import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

assert lightning.__version__ == "{upstream.release()["base"]}"
"""
FLAGS = {"max_epochs": 3, "max_steps": 12, "val_check_interval": 2}
SAVE = f"""
savers = [
    ModelCheckpoint(".", "batch-{{step}}", every_n_train_steps=1, save_top_k=-1),
    ModelCheckpoint(".", "val-{{step}}", save_top_k=-1),
    ModelCheckpoint(".", "epoch-{{step}}", monitor="step", save_top_k=-1, save_on_train_epoch_end=True),
]
model = TracedModel(loader=lambda _: StatefulDataLoader(range(4)))
quiet_trainer(enable_checkpointing=True, callbacks=savers, **{FLAGS}).fit(model)
print(json.dumps([model.events, model.layer.weight.item()]))
"""
OPEN = """
from tests_pytorch.helpers.resizing import StatefulStream

loaders = {
    "stateful": lambda _: StatefulDataLoader(range(64), 8),
    "rebatched": lambda _: StatefulDataLoader(StatefulStream(64), 5),
}
steps = {}
for path in sorted(pathlib.Path().glob("*.ckpt")):
    TracedModel.load_from_checkpoint(path, weights_only=True)
    model = TracedModel(loader=loaders.get(path.stem))
    model.automatic_optimization = path.stem != "manual"
    quiet_trainer(max_epochs=1).fit(model, ckpt_path=path, weights_only=True)
    steps[path.stem] = [event[3] for event in model.events if event[0] == "train"][:1]
print(json.dumps(steps))
"""


def on_stock(python, stock, code):
    return json.loads(python("-c", PRELUDE + code, PYTHONPATH=f"{stock}{os.pathsep}{upstream.ROOT / 'tests'}"))


def test_fork_resumes_stocks_checkpoints(tmp_path, python, stock):
    events, weight = on_stock(python, stock, SAVE)
    paths = list(tmp_path.glob("*.ckpt"))
    assert len(paths) == 12 + 6 + 3
    for path in paths:
        step, model = int(path.stem.split("=")[1]), TracedModel(loader=lambda _: StatefulDataLoader(range(4)))
        quiet_trainer(default_root_dir=tmp_path, **FLAGS).fit(model, ckpt_path=path, weights_only=True)
        first_check = step if path.stem.startswith("batch") else step + 1
        rest = [e for e in events if (e[3] >= step if e[0] == "train" else e[2] >= first_check)]
        assert ([list(event) for event in model.events], model.layer.weight.item()) == (rest, weight), path.name


class Manual(TracedModel):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().step()


def test_stock_opens_the_forks_checkpoints(tmp_path, python, stock):
    models = {
        "plain": TracedModel(),
        "reloaded": Resizing({1: 5}, loader=lambda m: DataLoader(range(64), m.batch_size, shuffle=True)),
        "stateful": Resizing({1: 5}, loader=lambda m: StatefulDataLoader(range(64), m.batch_size)),
        "rebatched": TracedModel(loader=lambda _: RebatchedLoader(StatefulDataLoader(StatefulStream(64), 5), 8)),
        "manual": Manual(),
        "exact": TracedModel(),
        "parts": TracedModel(),
    }
    for name, model in models.items():
        saver = ModelCheckpoint(tmp_path, name, every_n_train_steps=3)
        flags = {"enable_checkpointing": True, "callbacks": saver, "val_check_interval": {"steps": 2}}
        flags.update(
            {"exact": {"callbacks": [saver, ExactResume()]}, "parts": {"micro_batch_size": "auto"}}.get(name, {})
        )
        quiet_trainer(max_steps=4, **flags).fit(model)
    loops = {name: torch.load(tmp_path / f"{name}.ckpt", weights_only=True)["loops"]["fit_loop"] for name in models}
    assert loops["reloaded"]["state_dict"]["position"]["version"] == 3
    assert loops["manual"]["epoch_loop.state_dict"]["validation_schedule"]["version"] == 1
    assert on_stock(python, stock, OPEN) == {name: [3] for name in models}


@pytest.mark.parametrize(
    ("release", "name"), [(r, name) for r, runs in released_runs.RELEASES.items() for name in runs]
)
@pytest.mark.filterwarnings("error:The resumed run is not exact")
def test_fork_resumes_the_checkpoints_of_its_releases(release, name):
    path = released_runs.FOLDER / f"{name}.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["pytorch-lightning_version"] == release
    assert f"'{name.split('-')[0]}': {{'version': " in str(checkpoint)
    whole, resumed = released_runs.fit(name), released_runs.fit(name, path)
    step = released_runs.STEP
    rest = [event for event in whole.events if event[3 if event[0] == "train" else 2] >= step]
    compared = 4 if name == "validation_schedule" else None  # its plain loader starts again, as on stock
    assert [event[:compared] for event in resumed.events] == [event[:compared] for event in rest]
