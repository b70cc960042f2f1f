# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Finds the keys of a config through which a tuned value reaches the next run."""

from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException


def _keys_of(config: Any, owners: tuple[str, ...], name: str) -> list[str]:
    """The keys at which these classes are given the argument ``name``."""
    keys = (f"{owner}.{infix}{name}" for owner in owners for infix in ("", "init_args.", "dict_kwargs."))
    return [key for key in keys if key in config]


def _rate_keys(parser: Any, config: Any, name: str) -> list[str]:
    """An optimizer that the config describes has a rate of its own, also as an argument of the model."""
    keys = _keys_of(config, ("model",), name) + _keys_of(config, tuple(parser._optimizers), "lr")
    nested = [key for key in config.keys() if key.startswith("model.") and key.endswith(".init_args.lr")]  # noqa: SIM118
    return keys or (nested if len(nested) == 1 else [])


def _with_sources(parser: Any, keys: list[str], option: str, name: str) -> list[str]:
    """Adds the keys that ``keys`` are linked from, which a config must hold in their place."""
    if not keys:
        raise MisconfigurationException(
            f"`tune` could not write its result, because no class in the config has the argument `{name}`. Name the"
            f" argument in `--tune.{option}_arg_name`, or turn this search off. See `tune --help`."
        )
    links = getattr(getattr(parser, "_links_group", None), "_group_actions", ())
    sources = []
    for link in (link for link in links if link.target[0] in keys):
        if link.compute_fn is not None:
            raise MisconfigurationException(
                f"`tune` could not write its result, because `{link.target[0]}` is computed from other arguments. Link"
                " it without a `compute_fn`, or turn this search off. See `tune --help`."
            )
        if link.apply_on == "parse":
            sources.append(link.source[0][0])
    return keys + sources
