"""Exports the fork as a series of upstream pull requests."""

import re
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


def stands_alone(patch: Path) -> bool:
    return tree.trailers(patch.read_text(encoding="utf-8"), "Needs") == ["nothing"]


def copy(paths: list[str], checkout: Path) -> None:
    for path in paths:
        (checkout / path).parent.mkdir(parents=True, exist_ok=True)
        (checkout / path).write_bytes(tree.module_text(path, checkout).encode())


def _checkout_edits(patch: Path) -> str:
    """The patch's edits to upstream's tests and docs, which are in a checkout and not in the wheel."""
    edits = patch.parent / "checkout" / patch.name.split("-", 1)[1]
    return edits.read_text(encoding="utf-8") if edits.exists() else ""


def export(out: Path, with_checkout_edits: bool = True) -> list[Path]:
    """Writes one ``git format-patch`` mail for each pull request."""
    check_ownership()
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder)
        tree.start(checkout, upstream.base_wheel(), ignored=[])
        mails = {}
        for patch in tree.patches():
            message, date = tree.apply(checkout, patch)
            copy(carried(patch), checkout)
            git(checkout, "add", "-A")
            tree.commit(checkout, re.sub(r"^(Topic|Carries): .*\n", "", message, flags=re.MULTILINE), date)
            context = "-U1" if stands_alone(patch) else "-U3"  # more would hold the lines of other pull requests
            mail = git(checkout, "format-patch", "--stdout", "--no-signature", context, "-1")
            mails[out / patch.name] = mail + (_checkout_edits(patch) if with_checkout_edits else "")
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
