# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Matplotlib, which is optional."""

from typing import Any

from lightning_utilities.core.imports import RequirementCache

from lightning.pytorch.utilities.exceptions import MisconfigurationException

_MATPLOTLIB_AVAILABLE = RequirementCache("matplotlib")


def _pyplot() -> Any:
    if not _MATPLOTLIB_AVAILABLE:
        raise MisconfigurationException("Plotting needs Matplotlib. Install it with `pip install matplotlib`.")
    import matplotlib.pyplot as plt

    return plt
