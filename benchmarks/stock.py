"""Unpacks stock Lightning, for a child process to import."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tools"))

import tree  # noqa: E402
import upstream  # noqa: E402


def stock_path() -> Path:
    """The value for ``PYTHONPATH``."""
    folder = ROOT / "build" / "stock"
    if not folder.exists():
        tree.unpack(upstream.base_wheel(), folder)
    return folder / "src"


if __name__ == "__main__":
    print(stock_path())
