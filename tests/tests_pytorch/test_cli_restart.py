# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import sys
from unittest import mock

import pytest
import yaml

from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

pytest.importorskip("jsonargparse")


def start(folder, *arguments):
    """Returns the step at which the job ends, or the error."""
    saver = {"class_path": "ModelCheckpoint", "init_args": {"save_last": True}}
    trainer = {"default_root_dir": str(folder), "max_steps": 2, "logger": False, "callbacks": [saver]}
    (folder / "job.yaml").write_text(yaml.dump({"seed_everything": 0, "trainer": trainer}))
    try:
        with mock.patch.object(sys, "argv", ["job.py", "fit", f"--config={folder / 'job.yaml'}", *arguments]):
            return LightningCLI(BoringModel).trainer.global_step
    except RuntimeError as error:
        return error


def test_job_is_started_again_in_its_folder(tmp_path):
    assert [start(tmp_path, "--ckpt_path=last") for _ in range(2)] == [2, 2]
    assert [path.name for path in tmp_path.glob("config*")] == ["config.yaml"]


def test_changed_config_is_kept_beside_the_first(tmp_path):
    start(tmp_path)
    assert start(tmp_path, "--ckpt_path=last", "--trainer.max_steps=3") == 3
    configs = (yaml.safe_load((tmp_path / name).read_text()) for name in ("config.yaml", "config-v1.yaml"))
    assert [config["trainer"]["max_steps"] for config in configs] == [2, 3]


def test_new_run_is_still_refused(tmp_path):
    start(tmp_path)
    assert "Aborting to avoid overwriting" in str(start(tmp_path))
