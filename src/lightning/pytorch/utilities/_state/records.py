# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Converts the dataclasses that describe our checkpoint keys to plain data, and back."""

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


def _dump_record(record: Any) -> dict[str, Any]:
    """Returns a dataclass as versioned plain data.

    Optional fields that are ``None`` are left out.

    """
    return {"version": getattr(record, "VERSION", 1), **_dump(record)}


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
    if not isinstance(plain, dict) or not isinstance(version := plain.get("version"), int):
        raise _damaged(f"{key}.version", "is missing")
    if version > (newest := getattr(kind, "VERSION", 1)):
        raise MisconfigurationException(
            f"The checkpoint's `{key}` has format {version}, and this release reads format {newest}."
            " Upgrade Lightning to load it."
        )
    return _load(kind, plain, key)


def _damaged(path: str, problem: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"The checkpoint is damaged: `{path}` {problem}. Resume from another checkpoint, or load only the weights with"
        " `load_from_checkpoint`."
    )


def _load(kind: Any, value: Any, path: str) -> Any:
    """Builds the dataclasses that ``kind`` holds, and takes all other values as they are."""
    if value is None or not _holds_records(kind):
        return value
    if get_origin(kind) is Union:
        return _load(max(get_args(kind), key=lambda option: _fields_in_common(option, value)), value, path)
    if dataclasses.is_dataclass(kind):
        return _load_fields(kind, value, path)
    item_kind = get_args(kind)[-1]
    if isinstance(value, dict):
        return {key: _load(item_kind, item, f"{path}.{key}") for key, item in value.items()}
    return [_load(item_kind, item, f"{path}.{index}") for index, item in enumerate(value)]


def _load_fields(kind: Any, value: dict[str, Any], path: str) -> Any:
    fields = {}
    for name, (field_kind, is_required) in _saved_fields(kind).items():
        if name in value:
            fields[name] = _load(field_kind, value[name], f"{path}.{name}")
        elif is_required:
            raise _damaged(f"{path}.{name}", "is missing")
    return kind(**fields)


def _fields_in_common(kind: Any, value: Any) -> int:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return sum(field.name in value for field in fields)
