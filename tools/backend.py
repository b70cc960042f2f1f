"""The build backend (PEP 517 and 660). A wheel is upstream's wheel, its metadata included, with the fork laid on it."""

import base64
import functools
import hashlib
import io
import re
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import Any, Callable

import tree
import upstream
from upstream import ROOT, Flavour, ForkError

_SDIST = ("pyproject.toml", "release.json", "README.md", "CHANGELOG.md", "LICENSE", "NOTICE")


def _hook(build: Callable[[Path, Flavour], str]) -> Callable[..., str]:
    """Gives ``build`` a hook's signature, and ends with the message alone when it fails."""

    @functools.wraps(build)
    def hook(directory: str, *_: Any, **__: Any) -> str:
        try:
            return build(Path(directory), upstream.selected_flavour())
        except ForkError as error:
            raise SystemExit(f"error: {error}") from None

    return hook


def _stem(flavour: Flavour) -> str:
    return f"{flavour.package}-{upstream.fork_version()}"


def _dist_info(flavour: Flavour) -> dict[str, bytes]:
    with zipfile.ZipFile(upstream.base_wheel(flavour)) as base:
        files = {name.split("/", 1)[1]: base.read(name) for name in base.namelist() if ".dist-info/" in name}
    del files["RECORD"]
    headers = files["METADATA"].decode().split("\n\n", 1)[0]
    headers = re.sub(r"^Version: .*", f"Version: {upstream.fork_version()}", headers, flags=re.MULTILINE)
    files["METADATA"] = f"{headers}\nLicense-File: NOTICE\n\n".encode() + (ROOT / "README.md").read_bytes()
    files["WHEEL"] = b"Wheel-Version: 1.0\nGenerator: tools/backend.py\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files["licenses/NOTICE"] = (ROOT / "NOTICE").read_bytes()
    return {f"{_stem(flavour)}.dist-info/{name}": data for name, data in files.items()}


def _write_wheel(directory: Path, flavour: Flavour, files: dict[str, bytes]) -> str:
    files = {**files, **_dist_info(flavour)}
    record = f"{_stem(flavour)}.dist-info/RECORD"
    rows = [
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b'=').decode()},{len(data)}\n"
        for name, data in files.items()
    ]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    path = directory / f"{_stem(flavour)}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # carries a fixed date, which makes the wheel reproducible
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path.name


@_hook
def build_wheel(directory: Path, flavour: Flavour) -> str:
    with tempfile.TemporaryDirectory() as folder:
        tree.build(Path(folder), flavour)
        source = Path(folder, "src")
        paths = sorted(path for path in source.rglob("*") if path.is_file())
        return _write_wheel(directory, flavour, {p.relative_to(source).as_posix(): p.read_bytes() for p in paths})


@_hook
def build_editable(directory: Path, flavour: Flavour) -> str:
    if flavour.renames:
        raise ForkError("An editable install links to src/, which imports `lightning`. Drop `-e` or PACKAGE_NAME.")
    tree.assemble()
    return _write_wheel(directory, flavour, {"lightning_fork.pth": f"{tree.TREE / 'src'}\n".encode()})


@_hook
def build_sdist(directory: Path, flavour: Flavour) -> str:
    paths = [*(ROOT / name for name in (*_SDIST, *tree.modules())), *tree.patches(), *(ROOT / "tools").glob("*.py")]
    # metadata older than 2.2 tells installers to build the wheel to learn the requirements
    info = f"Metadata-Version: 2.1\nName: {flavour.distribution}\nVersion: {upstream.fork_version()}\n".encode()
    name = f"{_stem(flavour)}.tar.gz"
    with tarfile.open(directory / name, "w:gz") as sdist:
        for path in paths:
            sdist.add(path, f"{_stem(flavour)}/{path.relative_to(ROOT).as_posix()}")
        entry = tarfile.TarInfo(f"{_stem(flavour)}/PKG-INFO")
        entry.size = len(info)
        sdist.addfile(entry, io.BytesIO(info))
    return name
