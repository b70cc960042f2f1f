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

SCRIPT = """
import atexit, time
from unittest import mock
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=3, barebones=True)
if trainer.global_rank == 0:
    atexit.register(lambda: print("pauses at exit:", sleep.call_count))  # runs after any later handler
with mock.patch("time.sleep", wraps=time.sleep) as sleep:
    trainer.fit(BoringModel())
sleep.reset_mock()
"""


def test_process_pauses_once_before_it_exits(tmp_path):
    """Gloo aborts a process that shuts down before its threads have freed the last vote."""
    (tmp_path / "train.py").write_text(SCRIPT)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, env=env, text=True, timeout=100)
    assert "pauses at exit: 1\n" in output
