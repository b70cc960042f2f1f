# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Stops a real job at random moments.

``STOPS=25`` makes more stops for each way to launch it than the usual few.

"""

import itertools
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
from tests_pytorch.helpers.devices import only_on

STOPS = int(os.environ.get("STOPS", "2"))
WAYS = [
    ("launcher", signal.SIGTERM, "save"),
    ("everyone", signal.SIGKILL, "save"),
    ("everyone", signal.SIGTERM, "any"),
    ("one rank", signal.SIGKILL, "any"),
    ("launcher", signal.SIGTERM, "any"),
    ("everyone", signal.SIGKILL, "any"),
    ("one rank", signal.SIGTERM, "any"),
]
pytestmark = [pytest.mark.long, pytest.mark.skipif(sys.platform != "linux", reason="signals process groups")]


def start(folder, launch):
    folder.mkdir(exist_ok=True)
    for path in folder.glob("*.pid"):
        path.unlink()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1", "--local-addr=127.0.0.1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with open(folder / "output.txt", "a") as output:
        command = [sys.executable, *(torchrun + loopback if launch == "ddp" else []), preemptible.__file__, launch]
        return subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True)


def wait_until(condition, job):
    while job.poll() is None and not condition():
        time.sleep(0.001)


def stop(job, folder, launch, way, rng):
    """Returns whether the job was still training."""
    receivers, number, moment = way
    wait_until(lambda: len(list(folder.glob("*.pid"))) == (1 if launch == "one rank" else 2), job)
    time.sleep(rng.uniform(0, 0.5))
    if moment == "save":
        left_over = set(folder.glob("saved/.*"))
        wait_until(lambda: set(folder.glob("saved/.*")) - left_over, job)
    if job.poll() is not None or (folder / "weights.pt").exists():
        return False
    ranks = sorted(int(path.stem) for path in folder.glob("*.pid"))
    with suppress(ProcessLookupError):
        if receivers == "everyone":  # under torchrun each rank leads a process group with its workers
            for group in {os.getpgid(pid) for pid in (job.pid, *ranks)}:
                os.killpg(group, number)
        else:
            os.kill(job.pid if receivers == "launcher" else rng.choice(ranks), number)
    return True


def outcome(folder):
    best = {path.name: torch.load(path, weights_only=True)["state_dict"] for path in folder.glob("saved/best-*")}
    return {
        "weights": torch.load(folder / "weights.pt", weights_only=True),
        "logged": (folder / "logs/version_0/metrics.csv").read_text(),
        "best": {name: weights["net.0.weight"].tolist() for name, weights in best.items()},
        "partial files": [path.name for path in folder.glob("saved/.*")],
    }


def batches(folder):
    path = folder / "batches.txt"
    return list(map(int, path.read_text().split())) if path.exists() else []


@pytest.mark.timeout(300 + 60 * STOPS)
@pytest.mark.parametrize(
    "launch",
    [
        pytest.param("one rank", marks=pytest.mark.device),
        "ddp",
        pytest.param("ddp_spawn", marks=only_on("cpu", "cuda")),
    ],
)
def test_job_ends_as_if_it_was_never_stopped(tmp_path, launch):
    assert start(tmp_path / "whole", launch).wait() == 0, (tmp_path / "whole/output.txt").read_text()
    rng = random.Random(launch)
    ways = itertools.islice(itertools.cycle(WAYS), rng.randrange(len(WAYS)), None)
    stops = 0
    while stops < STOPS:
        folder = tmp_path / f"from stop {stops}"
        after_sigterm = []  # how many batches had run by then
        is_done = False
        while not is_done:
            before = len(batches(folder))
            job = start(folder, launch)
            way = next(ways)
            is_stopped = stops < STOPS and stop(job, folder, launch, way, rng)
            stops += is_stopped
            is_done = job.wait() == 0
            assert is_done or is_stopped, (folder / "output.txt").read_text()
            # without a batch of its own, a job resumes where the stop before it did, which may have been SIGKILL
            if is_stopped and way[1] == signal.SIGTERM and len(batches(folder)) > before:
                after_sigterm.append(len(batches(folder)))
        output = (folder / "output.txt").read_text()
        assert outcome(folder) == outcome(tmp_path / "whole"), output
        assert "resumed run is not exact" not in output
        assert "had changed" not in output
        ran = batches(folder)
        assert all(ran[count] == ran[count - 1] + 1 for count in after_sigterm if count < len(ran)), output
