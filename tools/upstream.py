"""Gets the upstream release that the fork is laid on."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEEL_VARIABLE = "LIGHTNING_BASE_WHEEL"
_UV_VARIABLES = {
    "UV_INDEX_URL": "--index-url",
    "UV_DEFAULT_INDEX": "--index-url",
    "UV_EXTRA_INDEX_URL": "--extra-index-url",
    "UV_INDEX": "--extra-index-url",
    "UV_FIND_LINKS": "--find-links",
}


class ForkError(Exception):
    """A failure whose message names the cause and the remedy."""


@dataclass(frozen=True)
class Flavour:
    """One of the two distributions in which upstream publishes the same code."""

    distribution: str
    package: str
    renames: tuple[tuple[str, str], ...] = ()

    def translate(self, text: str) -> str:
        """Rewrites the import names and paths in ``text``, which is written for ``lightning``."""
        for old, new in self.renames:
            text = text.replace(old, new).replace(old.replace(".", "/"), new)
        return text


LIGHTNING = Flavour("lightning", "lightning")
PYTORCH = Flavour(
    "pytorch-lightning",
    "pytorch_lightning",
    (("lightning.pytorch", "pytorch_lightning"), ("lightning.fabric", "lightning_fabric")),
)


def selected_flavour() -> Flavour:
    flavours = {"lightning": LIGHTNING, "pytorch": PYTORCH}
    sdist_info = ROOT / "PKG-INFO"
    is_its_sdist = sdist_info.exists() and f"Name: {PYTORCH.distribution}\n" in sdist_info.read_text(encoding="utf-8")
    name = "pytorch" if is_its_sdist else os.environ.get("PACKAGE_NAME") or "lightning"
    if name not in flavours:
        raise ForkError(f"PACKAGE_NAME={name} is not built by this fork. Unset it, or set it to `pytorch`.")
    return flavours[name]


def release() -> dict:
    return json.loads((ROOT / "release.json").read_text(encoding="utf-8"))


def fork_version() -> str:
    return "{base}+{fork}".format(**release())


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _uv_index_options() -> list[str]:
    """The index settings that uv was given in the environment, as options of pip."""
    options = []
    for variable, option in _UV_VARIABLES.items():
        for value in re.split(r"[\s,]+", os.environ.get(variable, "").strip()):
            options += [option, re.sub(r"^[\w.-]+=", "", value)] if value else []  # uv's indexes may have a name
    is_offline = os.environ.get("UV_OFFLINE", "").lower() in ("1", "true")
    return [*options, "--no-index"] if is_offline else options


def download(flavour: Flavour, version: str) -> Path:
    """Downloads a wheel into ``build/base`` with pip, which honours the user's index settings."""
    wheel = ROOT / "build" / "base" / f"{flavour.package}-{version}-py3-none-any.whl"
    if wheel.exists():
        return wheel
    wheel.parent.mkdir(parents=True, exist_ok=True)
    requirement = f"{flavour.distribution}=={version}"
    with tempfile.TemporaryDirectory(dir=wheel.parent) as folder:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", folder]
        result = subprocess.run([*command, *_uv_index_options(), requirement], capture_output=True, text=True)
        found = list(Path(folder).glob("*.whl"))
        if result.returncode or not found:
            raise ForkError(
                f"Could not download the base, {requirement}. It is fetched with pip, which reads its own settings and"
                " the variables UV_DEFAULT_INDEX, UV_INDEX and UV_FIND_LINKS, but not uv's options or files. Set one of"
                f" those, or set {WHEEL_VARIABLE} to a local copy of {wheel.name}. pip said:\n{result.stderr.strip()}"
            )
        shutil.move(found[0], wheel)
    return wheel


def base_wheel(flavour: Flavour = LIGHTNING) -> Path:
    """Returns the pinned wheel, with its hash checked."""
    local = os.environ.get(WHEEL_VARIABLE)
    if local and not Path(local).is_file():
        raise ForkError(f"{WHEEL_VARIABLE}={local} is not a file. Give the wheel's absolute path, or unset it.")
    pins = release()
    wheel = Path(local) if local else download(flavour, pins["base"])
    found = sha256(wheel)
    expected = pins["sha256"][flavour.distribution]
    if found != expected:
        raise ForkError(
            f"Wrong hash: {wheel} has sha256 {found}, but {flavour.distribution} {pins['base']} has {expected}."
            f" Delete that file and build again, or set {WHEEL_VARIABLE} to the wheel as it was published."
        )
    return wheel
