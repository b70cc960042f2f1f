# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Checks arguments, which may come from YAML or a command line."""

import math
from contextlib import suppress
from numbers import Integral, Real
from typing import Any


def _number(name: str, value: Any) -> float:
    """Returns ``value`` as a float.

    It accepts strings, because YAML reads ``1e-5`` as one.

    """
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and not math.isnan(float(value)):
            return float(value)
    raise ValueError(f"`{name}` must be a number, got {value!r}.")


def _is_int(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_whole_number(value: Any, minimum: int = 1) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0 and not value < minimum


def _whole_number(name: str, value: Any, minimum: int = 1) -> int:
    if not _is_whole_number(value, minimum):
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, got {value!r}.")
    return int(value)


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, str) or value not in (True, False, None):
        raise ValueError(f"`{name}` must be `True` or `False`, got {value!r}. In YAML, write it without quotes.")
    return bool(value)
