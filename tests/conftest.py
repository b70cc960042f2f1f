import functools
import gc
import os

import pytest
import torch

# xdist would otherwise import Lightning from two threads at once, for the workers' warnings, and could deadlock
from lightning.fabric.utilities import rank_zero_only, registry


@pytest.fixture(autouse=True, scope="session")
def _cached_entry_points():
    """Each Trainer would read the metadata of every installed package, which takes a sixth of a small run."""
    registry.entry_points = functools.cache(registry.entry_points)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Runs each test in a folder of its own, on one thread, and undoes what it did to the environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rank_zero_only, "rank", 0)
    torch.set_num_threads(1)
    environment = dict(os.environ)
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.pop("PL_GLOBAL_SEED", None)  # which a fixture of another module may have left
    yield
    os.environ.clear()
    os.environ.update(environment)


def pytest_collection_finish():
    """Keeps the imported modules out of garbage collections, of which every search runs several."""
    gc.freeze()
