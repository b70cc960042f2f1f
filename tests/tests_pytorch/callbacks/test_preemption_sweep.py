# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Stops a real ``torchrun`` job at random moments.

``STOPS=100`` makes more stops than the usual few.

"""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch

from tests_pytorch.helpers import preemptible

STOPS = int(os.environ.get("STOPS", "5"))
WAYS = [
    ("launcher", signal.SIGTERM, "save"),
    ("everyone", signal.SIGKILL, "save"),
    ("everyone", signal.SIGTERM, "any"),
    ("one rank", signal.SIGKILL, "any"),
    ("launcher", signal.SIGTERM, "any"),
    ("everyone", signal.SIGKILL, "any"),
    ("one rank", signal.SIGTERM, "any"),
]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals process groups")


def start(folder):
    folder.mkdir(exist_ok=True)
    for path in folder.glob("*.pid"):
        path.unlink()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with open(folder / "output.txt", "a") as output:
        command = [*launcher, *loopback, preemptible.__file__]
        return subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True)


def wait_until(condition, job):
    while job.poll() is None and not condition():
        time.sleep(0.001)


def stop(job, folder, way, rng):
    """Returns whether the job was still training."""
    receivers, number, moment = way
    wait_until(lambda: len(list(folder.glob("*.pid"))) == 2, job)
    time.sleep(rng.uniform(0, 0.5))
    if moment == "save":
        left_over = set(folder.glob("saved/.*"))
        wait_until(lambda: set(folder.glob("saved/.*")) - left_over, job)
    if job.poll() is not None or (folder / "weights.pt").exists():
        return False
    ranks = sorted(int(path.stem) for path in folder.glob("*.pid"))  # each leads a process group with its workers
    for group in {"launcher": [job.pid], "everyone": [job.pid, *ranks], "one rank": [rng.choice(ranks)]}[receivers]:
        with suppress(ProcessLookupError):
            os.killpg(group, number)
    return True


def outcome(folder):
    names = [path.name for path in folder.glob("saved/.*")]
    return (
        torch.load(folder / "weights.pt", weights_only=True),
        (folder / "logs/version_0/metrics.csv").read_text(),
        names,
    )


@pytest.mark.timeout(300 + 60 * STOPS)
def test_job_ends_as_if_it_was_never_stopped(tmp_path):
    assert start(tmp_path / "whole").wait() == 0, (tmp_path / "whole/output.txt").read_text()
    rng = random.Random(0)
    stops = 0
    while stops < STOPS:
        folder = tmp_path / f"from stop {stops}"
        is_done = False
        while not is_done:
            job = start(folder)
            is_stopped = stops < STOPS and stop(job, folder, WAYS[stops % len(WAYS)], rng)
            stops += is_stopped
            is_done = job.wait() == 0
            assert is_done or is_stopped, (folder / "output.txt").read_text()
        assert outcome(folder) == outcome(tmp_path / "whole"), (folder / "output.txt").read_text()
