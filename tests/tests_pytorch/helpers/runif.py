# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Stands in for upstream's helper of this name, which the tests of the pull requests use."""

import pytest

from lightning.pytorch.utilities.testing import _runif_reasons


def RunIf(**requirements):
    unmet = _runif_reasons(**requirements)[0]
    return pytest.mark.skipif(bool(unmet), reason=f"needs {', '.join(unmet)}")
