"""Lays the fork on upstream in a git repository, and writes edits made there back to ``patches/``."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import upstream
from upstream import LIGHTNING, ROOT, Flavour, ForkError

TREE = ROOT / "build" / "tree"
LICENCE_URL = "http://www.apache.org/licenses/LICENSE-2.0"
FEATURES = "features"  # the topic of the one patch that holds all that no small patch does
AUTHOR = ("Lightning tuner fork", "maintainers@lightning-tuner.invalid")


def git(tree: Path, *args: str, stdin: str = "") -> str:
    """Runs git without the user's configuration, so that every machine gets the same patches."""
    if shutil.which("git") is None:
        raise ForkError("git was not found on PATH. The build applies its patches with git: install it.")
    env = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    env.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1", GIT_EDITOR="true")
    command = ["git", "-c", f"user.name={AUTHOR[0]}", "-c", f"user.email={AUTHOR[1]}", *args]
    result = subprocess.run(command, cwd=tree, env=env, input=stdin.encode(), capture_output=True)
    if result.returncode:
        raise ForkError(f"`git {' '.join(args)}` failed:\n{(result.stdout + result.stderr).decode().strip()}")
    return result.stdout.decode()


def small_patches() -> list[Path]:
    """The patches that apply alone. Each is written against upstream, so that none changes with another."""
    return sorted((ROOT / "patches").glob("[0-9]*.patch"))


def patches() -> list[Path]:
    """The small patches, and then the patch of features, which is written against their sum."""
    return [*small_patches(), ROOT / "patches" / f"{FEATURES}.patch"]


def modules() -> list[str]:
    """Our whole modules, as paths from the root."""
    return sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "src").rglob("*.py"))


def trailers(message: str, key: str) -> list[str]:
    return re.findall(rf"^{key}: (.+)$", message, flags=re.MULTILINE)


def unpack(wheel: Path, tree: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tree / "src", [name for name in archive.namelist() if ".dist-info/" not in name])


def start(tree: Path, wheel: Path, ignored: list[str]) -> None:
    """Makes ``tree`` a repository with one commit: the wheel's files, less the ``ignored`` ones."""
    unpack(wheel, tree)
    git(tree, "init", "-q")
    info = tree / ".git" / "info"
    info.mkdir(exist_ok=True)
    (info / "attributes").write_text("*.py diff=python\n")
    _ignore(tree, ignored)
    git(tree, "add", "-A")
    git(tree, "commit", "-qm", wheel.name)


def _ignore(tree: Path, paths: list[str]) -> None:
    (tree / ".git" / "info" / "exclude").write_text("\n".join(["__pycache__", "version.info", *paths, ""]))


def apply(tree: Path, patch: Path, flavour: Flavour = LIGHTNING) -> tuple[str, str]:
    """Stages a patch, and returns its commit message and date."""
    mail = flavour.translate(patch.read_bytes().decode())
    try:
        git(tree, "apply", "--unidiff-zero", "--index", "--whitespace=nowarn", stdin=mail)
    except ForkError as error:
        raise ForkError(
            f"patches/{patch.name} does not apply. Restore it from git, and change patches only through"
            f" `tools/fork.py refresh`. {error}"
        ) from None
    headers = git(tree, "mailinfo", ".git/message", os.devnull, stdin=mail)
    body = (tree / ".git" / "message").read_text(encoding="utf-8")
    return f"{trailers(headers, 'Subject')[0]}\n\n{body}", trailers(headers, "Date")[0]


def commit(tree: Path, message: str, date: str) -> None:
    git(tree, "commit", "-q", "--cleanup=whitespace", "--date", date, "-F", "-", stdin=message)


def module_text(module: str, tree: Path) -> str:
    """One of our files. Its licence header is completed with the disclaimer that upstream's files have."""
    text = (ROOT / module).read_text(encoding="utf-8")
    upstreams = next(tree.glob("src/*/__about__.py")).read_text(encoding="utf-8")
    disclaimer = re.search(rf"{re.escape(LICENCE_URL)}\n((?:#.*\n)+)", upstreams)
    return text.replace(f"{LICENCE_URL}\n", f"{LICENCE_URL}\n{disclaimer[1] if disclaimer else ''}", 1)


def head(tree: Path) -> str:
    return git(tree, "rev-parse", "HEAD").strip()


def _base_commit(tree: Path) -> str:
    return git(tree, "rev-list", "--max-parents=0", "HEAD").strip()


def _merge(tree: Path, alone: list[str]) -> None:
    """Lines up commits that each lie on upstream's."""
    git(tree, "reset", "-q", "--hard", _base_commit(tree))
    git(tree, "cherry-pick", *alone)


def commit_patches(tree: Path, flavour: Flavour = LIGHTNING) -> None:
    """Makes ``tree`` a repository with one commit for upstream, and one for each patch."""
    start(tree, upstream.base_wheel(flavour), [])
    base = head(tree)
    *small, features = patches()
    alone = []
    for patch in small:
        git(tree, "reset", "-q", "--hard", base)
        commit(tree, *apply(tree, patch, flavour))
        alone.append(head(tree))
    _merge(tree, alone)
    commit(tree, *apply(tree, features, flavour))
    _stamp_version(tree)


def build(tree: Path, flavour: Flavour = LIGHTNING) -> None:
    """Assembles the whole package under ``tree/src``, with copies of our modules."""
    commit_patches(tree, flavour)
    for module in modules():
        target = tree / flavour.translate(module)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(flavour.translate(module_text(module, tree)).encode())


def _stamp_version(tree: Path) -> None:
    for path in tree.glob("src/*/version.info"):
        path.write_bytes(f"{upstream.fork_version()}\n".encode())


def _fingerprint() -> str:
    content = b"".join(path.read_bytes() for path in patches()) + upstream.release()["base"].encode()
    return hashlib.sha256(content).hexdigest()


def _mark_in_step() -> None:
    marks = {"patches": _fingerprint(), "head": head(TREE)}
    (TREE / ".git" / "fork.json").write_text(json.dumps(marks))


def _marks() -> dict[str, str]:
    try:
        return json.loads((TREE / ".git" / "fork.json").read_text())
    except FileNotFoundError:
        raise ForkError(f"{TREE} was not made by `tools/fork.py assemble`. Move it away and run that.") from None


def _has_edits() -> bool:
    return bool(git(TREE, "status", "--porcelain")) or head(TREE) != _marks()["head"]


def _replaced() -> list[str]:
    """The files of upstream's that a module of ours takes the place of. Patches may still edit them."""
    return git(TREE, "ls-files", "--", *modules()).split()


def _link_modules() -> None:
    for path in TREE.glob("src/**/*.py"):
        if path.is_symlink() and not path.exists():
            path.unlink()
    for module in modules():
        link = TREE / module
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(ROOT / module, link.parent))
    git(TREE, "update-index", "--skip-worktree", *_replaced())
    _ignore(TREE, modules())


def unlink() -> None:
    """Shows the files that our modules replace as the patches leave them, until the next `refresh` or `assemble`."""
    linked = [module for module in _replaced() if (TREE / module).is_symlink()]
    if linked:
        git(TREE, "update-index", "--no-skip-worktree", *linked)
        git(TREE, "checkout", "--", *linked)


def assemble() -> None:
    """Brings ``build/tree`` up to date. Our modules in it are links to ``src/``."""
    if TREE.exists():
        if _marks()["patches"] == _fingerprint():
            if git(TREE, "status", "--porcelain", "--untracked-files=no", "--", *modules()):
                raise ForkError(f"{TREE} holds edits to a file that we replace. Run `tools/fork.py refresh` first.")
            _link_modules()
            _stamp_version(TREE)
            return
        if _has_edits():
            raise ForkError(
                f"{TREE} holds edits that were not written back, and patches/ has changed since it was assembled."
                " Nothing was touched. Move the tree away, assemble again, and redo the edits."
            )
    TREE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TREE.parent) as folder:
        commit_patches(Path(folder, "tree"))
        if TREE.exists():
            TREE.rename(Path(folder, "old"))
        Path(folder, "tree").rename(TREE)
    _link_modules()
    _mark_in_step()


def commits(tree: Path) -> dict[str, str]:
    """The hash of each commit after upstream's, by its topic."""
    found = {}
    for sha in git(tree, "rev-list", "--reverse", "HEAD").split()[1:]:
        topic = trailers(git(tree, "log", "-1", "--format=%B", sha), "Topic")
        if not topic or topic[0] in found:
            raise ForkError(f"Commit {sha[:8]} in {tree} needs a `Topic: name` line of its own to name its patch.")
        found[topic[0]] = sha
    return found


def _fold_edits(topic: str) -> None:
    known = commits(TREE)
    if topic not in known:
        raise ForkError(f"Name the patch that the edits belong to: one of {', '.join(known)}.")
    git(TREE, "add", "-A")
    if git(TREE, "diff", "--cached", "--name-only"):
        git(TREE, "commit", "-q", "--fixup", known[topic])
        _rebase("-i", "--autosquash", f"{known[topic]}^")


def _rebase(*args: str) -> None:
    try:
        git(TREE, "rebase", *args)
    except ForkError as error:
        raise ForkError(
            f"{error}\nResolve the conflicts in {TREE}, run `git rebase --continue`, then `tools/fork.py refresh`."
        ) from None


def _mail(tree: Path) -> str:
    return git(tree, "format-patch", "--stdout", "-U0", "-N", "--zero-commit", "--no-signature", "--no-stat", "-1")


def _mails() -> dict[str, str]:
    """The text of each patch, by its file's name."""
    small = commits(TREE)
    features = small.pop(FEATURES)
    base = _base_commit(TREE)
    mails = {}
    alone = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        git(TREE, "worktree", "add", "-q", "--detach", folder)
        for number, (topic, sha) in enumerate(small.items(), 1):
            git(scratch, "reset", "-q", "--hard", base)
            try:
                git(scratch, "cherry-pick", sha)
            except ForkError as error:
                raise ForkError(
                    f"`{topic}` would not apply alone, since it edits or adjoins lines of another patch. Amend its"
                    f" commit in {TREE}, and move that edit to `{FEATURES}`. {error}"
                ) from None
            mails[f"{number:02}-{topic}.patch"] = _mail(scratch)
            alone.append(head(scratch))
        _merge(scratch, alone)
        git(scratch, "read-tree", head(TREE))
        git(scratch, "commit", "-q", "--reuse-message", features)
        mails[f"{FEATURES}.patch"] = _mail(scratch)
    git(TREE, "worktree", "prune")
    return mails


def refresh(topic: str = FEATURES) -> None:
    """Writes the tree's commits to ``patches/``. Uncommitted edits join ``topic``."""
    if _marks()["patches"] != _fingerprint():
        raise ForkError(f"patches/ has changed since {TREE} was assembled. Run `tools/fork.py assemble` first.")
    if (TREE / ".git" / "rebase-merge").exists():
        raise ForkError(f"A rebase is under way in {TREE}. Finish it with `git rebase --continue` first.")
    unlink()
    _fold_edits(topic)
    mails = _mails()
    for patch in patches():
        patch.unlink()
    for name, mail in mails.items():
        (ROOT / "patches" / name).write_bytes(mail.encode())
    _link_modules()
    _mark_in_step()


def move(version: str) -> None:
    """Rebases the patches onto another upstream release, and pins that release."""
    assemble()
    if _has_edits():
        raise ForkError(f"{TREE} holds edits that were not written back. Run `tools/fork.py refresh` first.")
    wheels = {flavour.distribution: upstream.download(flavour, version) for flavour in (LIGHTNING, upstream.PYTORCH)}
    with tempfile.TemporaryDirectory() as folder:
        start(Path(folder), wheels["lightning"], [])
        git(TREE, "fetch", "-q", folder)
    pins = {**upstream.release(), "base": version, "sha256": {k: upstream.sha256(v) for k, v in wheels.items()}}
    (ROOT / "release.json").write_text(json.dumps(pins, indent=2) + "\n")
    _mark_in_step()
    _stamp_version(TREE)
    unlink()
    _rebase("--onto", "FETCH_HEAD", _base_commit(TREE))
    refresh()
