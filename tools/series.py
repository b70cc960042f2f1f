"""Exports the fork as a series of upstream pull requests, and proves that the series stands on its own."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tree
import upstream
from tree import git
from upstream import ROOT, ForkError


def carried(patch: Path) -> list[str]:
    """The modules and tests that the patch's ``Carries:`` lines name."""
    return tree.trailers(patch.read_text(encoding="utf-8").split("\ndiff --git")[0], "Carries")


def check_ownership() -> None:
    tests = [path.relative_to(ROOT).as_posix() for path in (ROOT / "tests" / "tests_pytorch").rglob("*.py")]
    ours = {*tree.modules(), *tests}
    owners = Counter(path for patch in tree.patches() for path in carried(patch))
    problems = [f"{path} belongs to no pull request" for path in sorted(ours - set(owners))]
    problems += [f"{path} belongs to {count} pull requests" for path, count in owners.items() if count > 1]
    problems += [f"{path} is carried by a patch but does not exist" for path in sorted(set(owners) - ours)]
    if problems:
        raise ForkError("\n".join([*problems, "Name each file on one `Carries:` line in the header of one patch."]))


def _copy(paths: list[str], checkout: Path) -> None:
    for path in paths:
        (checkout / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / path, checkout / path)


def export(out: Path) -> list[Path]:
    """Writes one ``git format-patch`` mail for each pull request."""
    check_ownership()
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder)
        tree.start(checkout, upstream.base_wheel(), ignored=[])
        mails = {}
        for patch in tree.patches():
            message, date = tree.apply(checkout, patch)
            _copy(carried(patch), checkout)
            git(checkout, "add", "-A")
            tree.commit(checkout, re.sub(r"^(Topic|Carries): .*\n", "", message, flags=re.MULTILINE), date)
            mails[out / patch.name] = git(checkout, "format-patch", "--stdout", "--no-signature", "-1")
    strangers = sorted(path.name for path in out.glob("*.patch") if path not in mails)
    if strangers:
        raise ForkError(f"{out} holds other patches ({', '.join(strangers)}). Remove them, or name an empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    for path, mail in mails.items():
        path.write_bytes(mail.encode())
    return list(mails)


def package_files(folder: Path) -> dict[str, bytes]:
    """The content of ``folder/src``, less the version and bytecode."""
    paths = (path for path in (folder / "src").rglob("*") if path.is_file() and path.suffix not in (".info", ".pyc"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _pytest(checkout: Path, tests: list[str], *options: str) -> int:
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(str(checkout / part) for part in ("src", "tests"))}
    settings = ["-q", "--disable-warnings", "--import-mode=importlib", "-o", "consider_namespace_packages=true"]
    command = [sys.executable, "-m", "pytest", *settings, *options, *tests]
    return subprocess.run(command, cwd=checkout, env=env).returncode


def prove() -> None:
    """Checks that each pull request's tests fail before it and pass after it, and that the series is the package."""
    with tempfile.TemporaryDirectory() as folder:
        checkout, built = Path(folder, "checkout"), Path(folder, "built")
        tree.start(checkout, upstream.base_wheel(), ignored=[])
        shutil.copyfile(ROOT / "tests" / "conftest.py", checkout / "conftest.py")
        for patch, mail in zip(tree.patches(), export(Path(folder, "series"))):
            files = [path for path in carried(patch) if path.startswith("tests/")]
            tests = [path for path in files if Path(path).name.startswith("test_")]
            print(f"== {patch.name}: before", flush=True)
            _copy(files, checkout)
            code = _pytest(checkout, tests, "-x", "--tb=no") if tests else 0
            if code not in (1, 2):  # a test failed, or could not import what the pull request adds
                raise ForkError(f"No test of {patch.name} fails without it. Add a regression test.")
            for path in files:
                (checkout / path).unlink()
            git(checkout, "am", str(mail))
            print(f"== {patch.name}: after", flush=True)
            if _pytest(checkout, tests, "-n2"):
                raise ForkError(f"The tests of {patch.name} fail at its place in the series. See the output above.")
        tree.build(built)
        ours, theirs = package_files(built), package_files(checkout)
        if differing := sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)):
            raise ForkError(f"The series differs from the built package in {', '.join(differing)}.")
    print("The series equals the built package but for the version.")
