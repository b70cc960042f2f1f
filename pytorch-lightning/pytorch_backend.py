"""The project's build backend, set to the other flavour. A backend has to lie inside the folder that it builds."""

import os
import sys
from pathlib import Path

os.environ["PACKAGE_NAME"] = "pytorch"
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tools"))

from backend import build_editable, build_sdist, build_wheel

__all__ = ["build_editable", "build_sdist", "build_wheel"]
