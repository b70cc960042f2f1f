# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""`EXACT_CASES=1000` runs more than the usual sample."""

import os

import pytest

from tests_pytorch.helpers.exact_runs import case, check

pytestmark = pytest.mark.long


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXACT_CASES", "24"))))
def test_resumed_run_is_the_uninterrupted_one(tmp_path, seed):
    check(case(seed), tmp_path)
