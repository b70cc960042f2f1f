"""The build backend (PEP 517 and 660). A wheel is upstream's wheel, its metadata included, with the fork laid on it."""

import io
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Optional

from wheel.wheelfile import WheelFile

import tree
import upstream
from upstream import ROOT, Flavour, ForkError

_SDIST = ("pyproject.toml", "release.json", "README.md", "CHANGELOG.md", "LICENSE", "NOTICE")


@contextmanager
def _flavour() -> Iterator[Flavour]:
    """Ends with the message alone when the build fails."""
    try:
        yield upstream.selected_flavour()
    except ForkError as error:
        raise SystemExit(f"error: {error}") from None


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


def _write_wheel(directory: str, flavour: Flavour, files: dict[str, bytes]) -> str:
    name = f"{_stem(flavour)}-py3-none-any.whl"
    with WheelFile(Path(directory, name), "w") as wheel:
        for path, data in {**files, **_dist_info(flavour)}.items():
            wheel.writestr(path, data)
    return name


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: Optional[str] = None) -> str:
    with _flavour() as flavour, tempfile.TemporaryDirectory() as folder:
        tree.build(Path(folder), flavour)
        source = Path(folder, "src")
        paths = sorted(path for path in source.rglob("*") if path.is_file())
        return _write_wheel(wheel_directory, flavour, {p.relative_to(source).as_posix(): p.read_bytes() for p in paths})


def build_editable(wheel_directory: str, config_settings: Any = None, metadata_directory: Optional[str] = None) -> str:
    with _flavour() as flavour:
        if flavour.renames:
            raise ForkError(
                "An editable install links to src/, which imports `lightning`. Install this one without `-e`."
            )
        tree.assemble()
        return _write_wheel(wheel_directory, flavour, {"lightning_fork.pth": f"{tree.TREE / 'src'}\n".encode()})


def build_sdist(sdist_directory: str, config_settings: Any = None) -> str:
    paths = [*(ROOT / name for name in (*_SDIST, *tree.modules())), *tree.patches(), *(ROOT / "tools").glob("*.py")]
    with _flavour() as flavour:
        # metadata older than 2.2 tells installers to build the wheel to learn the requirements
        info = f"Metadata-Version: 2.1\nName: {flavour.distribution}\nVersion: {upstream.fork_version()}\n".encode()
        stem = _stem(flavour)
    with tarfile.open(Path(sdist_directory, f"{stem}.tar.gz"), "w:gz") as sdist:
        for path in paths:
            sdist.add(path, f"{stem}/{path.relative_to(ROOT).as_posix()}")
        entry = tarfile.TarInfo(f"{stem}/PKG-INFO")
        entry.size = len(info)
        sdist.addfile(entry, io.BytesIO(info))
    return f"{stem}.tar.gz"
