# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Converts the dataclasses that describe our checkpoint keys to plain data, and back with validation."""

import dataclasses
from functools import cache
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from lightning.pytorch.utilities.exceptions import MisconfigurationException

_T = TypeVar("_T")
_NOT_SAVED = {"saved": False}  # as a field's metadata


@cache
def _saved_fields(kind: Any) -> dict[str, tuple[Any, bool]]:
    """Returns each saved field's type, and whether a checkpoint must have it."""
    types = get_type_hints(kind)
    missing = dataclasses.MISSING
    return {
        field.name: (types[field.name], field.default is missing and field.default_factory is missing)
        for field in dataclasses.fields(kind)
        if field.metadata != _NOT_SAVED
    }


def _version(kind: type) -> int:
    return getattr(kind, "VERSION", 1)


def _dump_record(record: Any) -> dict[str, Any]:
    """Returns a dataclass as versioned plain data.

    Optional fields that are ``None`` are left out.

    """
    return {"version": _version(type(record)), **_dump(record)}


def _dump(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        plain = {}
        record_type: Any = type(value)
        for name, (kind, is_required) in _saved_fields(record_type).items():
            item = getattr(value, name)
            if item is not None or is_required:
                plain[name] = _dump(item) if _holds_records(kind) else item
        return plain
    if isinstance(value, dict):
        return {key: _dump(item) for key, item in value.items()}
    return [_dump(item) for item in value] if isinstance(value, list) else value


def _holds_records(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or any(map(_holds_records, get_args(kind)))


def _load_record(kind: type[_T], plain: Any, key: str) -> _T:
    """Returns the dataclass that ``plain`` describes.

    Raises:
        MisconfigurationException:
            If it is damaged, or has a newer format. The message names ``key``.

    """
    _load(dict, plain, key)
    version = _load(int, plain.get("version"), f"{key}.version")
    if version > _version(kind):
        raise MisconfigurationException(
            f"The checkpoint's `{key}` has format {version}, and this release reads format {_version(kind)}."
            " Upgrade Lightning to load it."
        )
    return _load(kind, plain, key)


def _damaged(path: str, problem: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"The checkpoint is damaged: `{path}` {problem}. Resume from another checkpoint, or load only the weights with"
        " `load_from_checkpoint`."
    )


def _load(kind: Any, value: Any, path: str) -> Any:
    if kind is Any:
        return value
    if get_origin(kind) is Union:
        return _load(max(get_args(kind), key=lambda option: _match_score(option, value)), value, path)
    if not _match_score(kind, value):
        raise _damaged(path, "is missing" if value is None else f"holds a {type(value).__name__}")
    if dataclasses.is_dataclass(kind):
        return _load_fields(kind, value, path)
    container = get_origin(kind)
    items = get_args(kind)
    if container is dict:
        return {_load(items[0], key, path): _load(items[1], item, f"{path}.{key}") for key, item in value.items()}
    if container is list:
        return [_load(items[0], item, f"{path}.{index}") for index, item in enumerate(value)]
    if container is tuple:
        if len(value) != len(items):
            raise _damaged(path, f"has {len(value)} items in place of {len(items)}")
        return tuple(_load(item_kind, item, path) for item_kind, item in zip(items, value))
    return value


def _load_fields(kind: Any, value: dict[str, Any], path: str) -> Any:
    fields = {}
    for name, (field_kind, is_required) in _saved_fields(kind).items():
        if name in value:
            fields[name] = _load(field_kind, value[name], f"{path}.{name}")
        elif is_required:
            raise _damaged(f"{path}.{name}", "is missing")
    try:
        return kind(**fields)
    except ValueError as error:  # from `__post_init__`
        raise _damaged(path, f"has {error}") from None


def _match_score(kind: Any, value: Any) -> int:
    """Returns 0 if ``value`` cannot be of that type, and more for each field of a dataclass that it has."""
    accepted: Any = get_origin(kind) or kind
    if dataclasses.is_dataclass(kind):
        return 1 + len(value.keys() & _saved_fields(accepted).keys()) if isinstance(value, dict) else 0
    accepted = {float: (int, float), tuple: (list, tuple)}.get(accepted, accepted)
    return int(isinstance(value, accepted))


def _require_counts(record: Any, *names: str, minimum: int = 0) -> None:
    """Checks, for a ``__post_init__``, that fields which count something are in range."""
    for name in names:
        value = getattr(record, name)
        if value is not None and not value >= minimum:
            raise ValueError(f"`{name}` = {value}")
