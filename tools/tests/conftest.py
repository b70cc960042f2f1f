import os
import shutil
import subprocess
import sys

import pytest

import tree
import upstream

PARTS = ("src", "patches", "pytorch-lightning", "tools", "tests", "pyproject.toml", "release.json", ".gitignore")
TEXTS = ("README.md", "CHANGELOG.md", "LICENSE", "NOTICE")


@pytest.fixture
def project(tmp_path):
    """A copy of the working tree, with the base wheels already downloaded."""
    root = tmp_path / "project"
    (root / "build" / "base").mkdir(parents=True)
    for name in (*PARTS, *TEXTS):
        if (upstream.ROOT / name).is_dir():
            shutil.copytree(upstream.ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(upstream.ROOT / name, root)
    for flavour in (upstream.LIGHTNING, upstream.PYTORCH):
        shutil.copy(upstream.base_wheel(flavour), root / "build" / "base")
    return root


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """The folder from which stock Lightning can be imported."""
    folder = tmp_path_factory.mktemp("stock")
    tree.unpack(upstream.base_wheel(), folder)
    return folder / "src"


@pytest.fixture
def python(tmp_path):
    """Runs this interpreter outside the checkout. Returns its output, or its error output if it is to fail."""

    def run(*arguments, fails=False, cwd=tmp_path, **variables):
        env = {**os.environ, "OMP_NUM_THREADS": "1", **{name: str(value) for name, value in variables.items()}}
        result = subprocess.run(
            [sys.executable, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True
        )
        assert bool(result.returncode) == fails, result.stdout + result.stderr
        return result.stderr if fails else result.stdout

    return run
