# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Uses the private names of Transformers and jsonargparse."""

from typing import Any

_ENCODINGS = "_encodings"  # where Transformers' `BatchEncoding` keeps one more list of samples, beside its items
_SHOWN_WARNINGS = "deprecation_warnings"  # where its tokenizers note which warnings they have given


def _argument_names(parser: Any) -> list[str]:
    return [action.dest for action in parser._actions]


def _argument_links(parser: Any) -> list[Any]:
    """Returns the actions that ``link_arguments`` has added."""
    return list(getattr(getattr(parser, "_links_group", None), "_group_actions", ()))
