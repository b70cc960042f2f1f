"""Proves that each pull request's tests fail before it and pass after it, and that the series is the package."""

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

CHANGELOG = "src/lightning/pytorch/CHANGELOG.md"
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
    """A fix needs a test that fails by an assertion. A feature's tests may also fail to import it."""
    files, tests = _tests(patch)
    print(f"== {patch.name}: before", flush=True)
    series.copy(files, checkout)
    status, failures = _pytest(checkout, tests, *_EXPECT_FAILURE) if tests else (0, [])
    for path in files:
        (checkout / path).unlink()
    if series.stands_alone(patch) and not any(message.startswith(_ASSERTIONS) for message in failures):
        raise ForkError(f"No test of {patch.name} fails by an assertion without it. Make its first test one that does.")
    if status not in (1, 2):  # a test failed, or could not be imported
        raise ForkError(f"No test of {patch.name} fails without it. Add a regression test.")


def _check_passes(patch: Path, checkout: Path, where: str) -> None:
    print(f"== {patch.name}: {where}", flush=True)
    if _pytest(checkout, _tests(patch)[1], *([] if series.stands_alone(patch) else ["-n2"]))[0]:
        raise ForkError(f"The tests of {patch.name} fail {where}. See the output above.")


def _base(checkout: Path) -> Path:
    tree.start(checkout, upstream.base_wheel(), ignored=["conftest.py"])
    shutil.copyfile(ROOT / "tests" / "conftest.py", checkout / "conftest.py")
    return checkout


def prove() -> None:
    with tempfile.TemporaryDirectory() as folder:
        stacked = _base(Path(folder, "stacked"))
        alone = _base(Path(folder, "alone"))
        built = Path(folder, "built")
        for patch, mail in zip(tree.patches(), series.export(Path(folder, "series"), with_checkout_edits=False)):
            if series.stands_alone(patch):
                check_fails_before(patch, alone)
                git(alone, "am", f"--exclude={CHANGELOG}", str(mail))
                _check_passes(patch, alone, "on the release alone")
                git(alone, "reset", "--hard", "HEAD^")
                git(stacked, "am", str(mail))
            else:
                check_fails_before(patch, stacked)
                git(stacked, "am", str(mail))
                _check_passes(patch, stacked, "at its place in the series")
        tree.build(built)
        ours = series.package_files(built)
        theirs = series.package_files(stacked)
        if differing := sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)):
            raise ForkError(f"The series differs from the built package in {', '.join(differing)}.")
    print("The series equals the built package but for the version.")
