import platform

import torch

import lightning
from tests_pytorch.helpers.devices import DEVICE


def pytest_terminal_summary(terminalreporter):
    """Ends a run on an accelerator with what a bug report needs.

    pytest adds the failures and the counts.

    """
    if DEVICE.name != "cpu":
        terminalreporter.section("For a bug report, paste from here on")
        terminalreporter.line(f"lightning {lightning.__version__}, torch {torch.__version__}")
        terminalreporter.line(f"Python {platform.python_version()} on {platform.platform()}")
        terminalreporter.line(DEVICE.description)
