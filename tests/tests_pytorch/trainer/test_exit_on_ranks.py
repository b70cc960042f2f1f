# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import os
import subprocess
import sys

import pytest

SCRIPT = """
import atexit, time
from unittest import mock
from torch.utils.data import DataLoader
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from lightning.pytorch.tuner import Tuner

class Model(BoringModel):
    batch_size, lr = 2, 0.1

    def train_dataloader(self):
        return DataLoader(RandomDataset(32, 16), self.batch_size)

model = Model()
trainer = Trainer(accelerator="cpu", devices={devices}, strategy="ddp", max_steps=3, barebones=True)
if trainer.global_rank == 0:
    atexit.register(lambda: print("pauses at exit:", sleep.call_count))  # runs after any later handler
with mock.patch("time.sleep", wraps=time.sleep) as sleep:
    {calls}
sleep.reset_mock()
"""


@pytest.mark.parametrize(
    ("calls", "devices", "pauses"),
    [
        ("Tuner(trainer).scale_batch_size(model)", 2, 1),
        pytest.param("Tuner(trainer).lr_find(model, num_training=12)", 2, 1, marks=pytest.mark.long),
        pytest.param("trainer.predict(model)", 2, 1, marks=pytest.mark.long),
        pytest.param("trainer.fit(model); trainer.test(model)", 2, 1, marks=pytest.mark.long),
        pytest.param("trainer.fit(model)", 1, 0, marks=pytest.mark.long),
    ],
)
def test_process_with_other_ranks_pauses_once_before_it_exits(tmp_path, calls, devices, pauses):
    """Gloo aborts a process that shuts down before its threads have freed the tensors of the last collective."""
    (tmp_path / "train.py").write_text(SCRIPT.format(calls=calls, devices=devices))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, env=env, text=True, timeout=100)
    assert f"pauses at exit: {pauses}\n" in output
