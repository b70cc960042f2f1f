"""Proves that the tests of each small pull request fail on the release, and pass with that pull request alone."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import series
import tree
import upstream
from tree import git
from upstream import ROOT, ForkError

_ASSERTIONS = ("AssertionError", "Failed: DID NOT")
_PYTEST_CRASHED = 3
# Nobody reads why an expected failure failed, and where `CI` is set pytest can take minutes to diff the two sides.
_EXPECT_FAILURE = ("-x", "--assert=plain", "--tb=no", "--no-summary")


def _pytest(checkout: Path, tests: list[str], *options: str) -> tuple[int, list[str]]:
    """Returns the exit status, and the message of each test that ran and failed."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(str(checkout / part) for part in ("src", "tests"))}
    report = checkout.parent / "report.xml"
    settings = ["-q", "--disable-warnings", "--import-mode=importlib", "-o", "consider_namespace_packages=true"]
    command = [sys.executable, "-m", "pytest", *settings, "--timeout=180", f"--junitxml={report}", *options, *tests]
    status = subprocess.run(command, cwd=checkout, env=env).returncode
    if status == _PYTEST_CRASHED:
        raise ForkError(f"pytest itself failed on {', '.join(tests)}. See the output above.")
    failures = ElementTree.parse(report).iter("failure")  # noqa: S314
    return status, [failure.get("message", "") for failure in failures]


def _tests(patch: Path) -> tuple[list[str], list[str]]:
    files = [path for path in series.carried(patch) if path.startswith("tests/")]
    return files, [path for path in files if Path(path).name.startswith("test_")]


def check_fails_before(patch: Path, checkout: Path) -> None:
    """A fix needs a test that fails by an assertion, and not only by importing what the fix adds."""
    files, tests = _tests(patch)
    print(f"== {patch.name}: before", flush=True)
    series.copy(files, checkout)
    _, failures = _pytest(checkout, tests, *_EXPECT_FAILURE) if tests else (0, [])
    for path in files:
        (checkout / path).unlink()
    if not any(message.startswith(_ASSERTIONS) for message in failures):
        raise ForkError(f"No test of {patch.name} fails by an assertion without it. Make its first test one that does.")


def prove() -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder, "checkout")
        tree.start(checkout, upstream.base_wheel(), ignored=["conftest.py", series.RUNIF])
        shutil.copyfile(ROOT / "tests" / "conftest.py", checkout / "conftest.py")
        series.copy([series.RUNIF], checkout)
        for patch, mail in zip(tree.small_patches(), series.export(Path(folder, "series"), with_checkout_edits=False)):
            check_fails_before(patch, checkout)
            git(checkout, "am", str(mail))
            print(f"== {patch.name}: after", flush=True)
            if _pytest(checkout, _tests(patch)[1])[0]:
                raise ForkError(f"The tests of {patch.name} fail on the release with it alone. See the output above.")
            git(checkout, "reset", "--hard", "HEAD^")
