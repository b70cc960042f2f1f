"""Exports the fork as a series of upstream pull requests."""

import email
import re
import tempfile
from collections import Counter
from pathlib import Path

import tree
from tree import git
from upstream import ROOT, ForkError

CHANGELOG = "src/lightning/pytorch/CHANGELOG.md"
RUNIF = "tests/tests_pytorch/helpers/runif.py"  # upstream has its own, so no pull request carries ours


def _header(patch: Path) -> str:
    return patch.read_text(encoding="utf-8").split("\ndiff --git")[0]


def carried(patch: Path) -> list[str]:
    """The modules and tests of a pull request. A small patch names them, and the patch of features has the rest."""
    if patch in tree.small_patches():
        return tree.trailers(_header(patch), "Carries")
    tests = [path.relative_to(ROOT).as_posix() for path in (ROOT / "tests" / "tests_pytorch").rglob("*.py")]
    ours = {*tree.modules(), *tests} - {RUNIF}
    named = Counter(path for small in tree.small_patches() for path in carried(small))
    if wrong := [path for path, count in named.items() if count > 1 or path not in ours]:
        raise ForkError(f"`Carries:` lines name files twice, or files that do not exist: {', '.join(wrong)}.")
    return sorted(ours - set(named))


def copy(paths: list[str], checkout: Path) -> None:
    for path in paths:
        (checkout / path).parent.mkdir(parents=True, exist_ok=True)
        (checkout / path).write_bytes(tree.module_text(path, checkout).encode())


def _checkout_edits(topic: str) -> str:
    """The patch's edits to upstream's tests and docs, which are in a checkout and not in the wheel."""
    edits = ROOT / "patches" / "checkout" / f"{topic}.patch"
    return edits.read_text(encoding="utf-8") if edits.exists() else ""


def _changelog_edits(patch: Path, checkout: Path) -> str:
    """A diff that puts the patch's ``Changelog:`` lines right under their headings, so that it applies in any order."""
    lines = (checkout / CHANGELOG).read_text(encoding="utf-8").splitlines()
    sections: dict[str, list[str]] = {"### Added": [], "### Changed": [], "### Fixed": []}
    for entry in tree.trailers(_header(patch), "Changelog"):
        sections.get(f"### {entry.split()[0]}", sections["### Changed"]).append(f"+\n+- {entry}\n")
    diff = f"diff --git a/{CHANGELOG} b/{CHANGELOG}\n--- a/{CHANGELOG}\n+++ b/{CHANGELOG}\n"
    added = 0
    for heading, entries in sections.items():
        if entries:
            start = lines.index(heading) + 1
            diff += f"@@ -{start},2 +{start + added},{2 + 2 * len(entries)} @@\n {heading}\n{''.join(entries)} \n"
            added += 2 * len(entries)
    return diff


def export(out: Path, with_checkout_edits: bool = True) -> list[Path]:
    """Writes one ``git format-patch`` mail for each pull request."""
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder)
        tree.commit_patches(checkout)
        commits = tree.commits(checkout)
        git(checkout, "reset", "-q", "--hard", f"HEAD~{len(commits)}")
        mails = {}
        for patch, (topic, sha) in zip(tree.patches(), commits.items()):
            git(checkout, "cherry-pick", "--no-commit", sha)
            copy(carried(patch), checkout)
            git(checkout, "add", "-A")
            date, message = git(checkout, "log", "-1", "--format=%aD%n%B", sha).split("\n", 1)
            tree.commit(checkout, re.sub(r"^(Topic|Carries|Changelog): .*\n", "", message, flags=re.MULTILINE), date)
            context = "-U3" if topic == tree.FEATURES else "-U1"  # more would hold the lines of other pull requests
            mail = git(checkout, "format-patch", "--stdout", "--no-signature", context, "-1")
            mail += _changelog_edits(patch, checkout)
            mails[out / patch.name] = mail + (_checkout_edits(topic) if with_checkout_edits else "")
    strangers = sorted(path.name for path in out.glob("*.patch") if path not in mails)
    if strangers:
        raise ForkError(f"{out} holds other patches ({', '.join(strangers)}). Remove them, or name an empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    for path, mail in mails.items():
        path.write_bytes(mail.encode())
    return list(mails)


def print_table(out: Path, with_checkout_edits: bool = True) -> None:
    """Exports the pull requests, and prints the title, the reports and the added source lines of each."""
    print(f"{'Pull request':<80}  {'Reports':<30}  Added lines")
    for patch, mail in zip(tree.patches(), export(out, with_checkout_edits)):
        title = " ".join(email.message_from_string(_header(patch))["Subject"].split()).removeprefix("[PATCH] ")
        reports = ", ".join(re.findall(r"^Fixes (#\d+)", _header(patch), flags=re.MULTILINE)) or "none filed"
        print(f"{title:<80}  {reports:<30}  {added_source_lines(mail):>11}")


def added_source_lines(mail: Path) -> int:
    counts = git(Path(mail.resolve().anchor), "apply", "--numstat", str(mail.resolve())).splitlines()
    return sum(int(line.split()[0]) for line in counts if re.search(r"\tsrc/.*\.py$", line))
