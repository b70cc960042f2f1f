# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Joins what a step returns or logs for each part, by the rule that the check of the step has found to be right."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from numbers import Integral, Number
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from lightning.pytorch.loops._micro_batches.split import _Part
from lightning.pytorch.utilities._batch import _fields, _is_array, _is_list, _open
from lightning.pytorch.utilities._state.serialize import _is_numpy
from lightning.pytorch.utilities.warnings import LoggedValueWarning

_Rule = Callable[[Sequence[Any], Sequence[_Part]], Any]  # raises `ValueError` for values that it does not apply to
_SMALLEST_SCALE = 1e-2  # a value near zero may be what is left of larger terms, with their rounding errors
_Values = tuple[str, Sequence[Any], Sequence[_Part]]  # a path, and the value that each of some parts has there


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) or ((isinstance(value, Tensor) or _is_numpy(value)) and value.ndim == 0)


def _is_integer(value: Any) -> bool:
    return (
        not (value.is_floating_point() or value.is_complex())
        if isinstance(value, Tensor)
        else isinstance(value, Integral)
    )


def _weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Returns the weighted mean.

    A part of weight 0 is left out, since its mean over nothing is not a number.

    """
    total = sum(weights)
    return sum(value * (weight / total) for value, weight in zip(values, weights) if weight) if total else values[0]


def _mean_by(weigh: Callable[[_Part], float], values: Sequence[Any], parts: Sequence[_Part]) -> Any:
    is_inexact = isinstance(values[0], Tensor) and not _is_integer(values[0])  # comparing would wait for the device
    if not is_inexact and all(_gap(value, values[0]) == 0 for value in values):
        return values[0]
    if all(map(_is_integer, values)):
        raise ValueError("A count is no mean.")
    return _weighted_mean(values, list(map(weigh, parts)))


def _extreme(
    pick: Callable[[Any, Any], Any], pick_tensor: Callable[[Any, Any], Any], values: Sequence[Any], _: Any
) -> Any:
    return reduce(pick_tensor if isinstance(values[0], Tensor) else pick, values)


_WEIGHTS: dict[str, Callable[[_Part], float]] = {
    "weighted mean": lambda part: part.weight,
    "mean": lambda part: part.samples,
    "mean by targets": lambda part: part.samples if part.targets is None else part.targets,
    "mean like the loss": lambda part: part.samples if part.share is None else part.share,
    "mean by batch_size": lambda part: part.samples if part.logged_size is None else part.weight and part.logged_size,
}
_NUMBER_RULES: dict[str, _Rule] = {
    **{name: partial(_mean_by, weigh) for name, weigh in _WEIGHTS.items()},
    "sum": lambda values, _: sum(values[1:], values[0]),
    "max": partial(_extreme, max, torch.maximum),
    "min": partial(_extreme, min, torch.minimum),
}


def _in_batch_order(parts: Sequence[_Part]) -> Optional[list[int]]:
    """Returns where each of the batch's samples stands among those of the parts, if they were regrouped."""
    order = [index for part in parts for index in part.order or ()]
    return sorted(range(len(order)), key=order.__getitem__) or None


def _extend(values: Sequence[Any], parts: Sequence[_Part]) -> Any:
    items = [item for value in values for item in value]
    order = _in_batch_order(parts)
    return type(values[0])(items if order is None or len(order) != len(items) else [items[index] for index in order])


def _concatenate(dim: int, fill: Any, values: Sequence[Any], parts: Sequence[_Part]) -> Any:
    """Pads the other dimensions at their ends with ``fill``, since each part has only its own padding."""
    first = values[0]
    shape = [max(sizes) for sizes in zip(*(value.shape for value in values))]
    if _is_ragged(values, dim):
        padded = []
        for value in values:
            own = [*shape[:dim], value.shape[dim], *shape[dim + 1 :]]
            padded.append(
                value.new_full(own, fill) if isinstance(value, Tensor) else _numpy().full(own, fill, value.dtype)
            )
            padded[-1][tuple(map(slice, value.shape))] = value
        values = padded
    joined = torch.cat(list(values), dim) if isinstance(first, Tensor) else _numpy().concatenate(values, dim)
    order = _in_batch_order(parts)
    return joined if order is None or len(order) != joined.shape[dim] else joined[(slice(None),) * dim + (order,)]


def _numpy() -> Any:
    import numpy  # only a user's arrays lead here, so it is installed

    return numpy


def _is_ragged(values: Sequence[Any], dim: int) -> bool:
    return len({(*value.shape[:dim], *value.shape[dim + 1 :]) for value in values}) > 1


def _same(values: Sequence[Any], _: Any) -> Any:
    if any(_gap(value, values[0]) for value in values):
        raise ValueError("They differ.")
    return values[0]


def _rules_for(values: Sequence[Any], fill: Any = 0) -> dict[str, _Rule]:
    """Returns the ways in which these values can be joined, the likeliest first."""
    if all(map(_is_number, values)):
        return _NUMBER_RULES
    if all(_is_array(value) and value.ndim == values[0].ndim for value in values):
        rules: dict[str, _Rule] = {f"dim {dim}": partial(_concatenate, dim, fill) for dim in range(values[0].ndim)}
        return {**rules, **_NUMBER_RULES} if len({tuple(value.shape) for value in values}) == 1 else rules
    return {"extend": _extend} if all(map(_is_list, values)) else {"same": _same}


def _common_fields(values: Sequence[Any]) -> Optional[list[dict[Any, Any]]]:
    fields = [None if _is_array(value) else _fields(value) for value in values]
    is_alike = all(own and own.keys() == fields[0].keys() for own in fields)  # type: ignore[union-attr]
    return fields if is_alike else None  # type: ignore[return-value]


def _gap(found: Any, expected: Any, scale: float = 0.0) -> float:
    """Returns the relative difference, which has a sign for single numbers and is infinite if the forms differ."""
    if found is expected:
        return 0.0
    if _is_number(found) and _is_number(expected):
        if found == expected or (found != found and expected != expected):
            return 0.0
        gap = (complex(found) - complex(expected)).real / max(abs(complex(expected)), scale, _SMALLEST_SCALE)
        return gap if math.isfinite(gap) else math.inf
    if _is_array(found) and _is_array(expected):
        if tuple(found.shape) != tuple(expected.shape):
            return math.inf
        if _is_numpy(found) and found.dtype.kind not in "biuf":
            return _gap(found.tolist(), expected.tolist())
        found, expected = (
            torch.as_tensor(array).detach().cpu().to_dense().double().nan_to_num(0, 0, 0) for array in (found, expected)
        )
        largest = float(expected.abs().max()) if expected.numel() else 0.0
        return (
            float((found - expected).abs().max()) / max(largest, scale or _SMALLEST_SCALE) if expected.numel() else 0.0
        )
    if (fields := _common_fields([found, expected])) is not None:
        return max(abs(_gap(fields[0][key], fields[1][key])) for key in fields[0])
    is_comparable = (
        type(found) is type(expected) and not _is_array(found) and not _fields(found) and not _fields(expected)
    )
    return 0.0 if is_comparable and (found == expected) is True else math.inf


class _Evidence:
    """Collects how far each rule is from the whole batch's value, for each output, over the draws of a check."""

    def __init__(self) -> None:
        self._gaps: dict[str, dict[str, float]] = defaultdict(dict)  # the largest, by path and rule
        self._fills: dict[str, set[Any]] = defaultdict(set)  # what the whole has where a part is padded
        self._not_per_sample: set[tuple[str, str]] = set()

    def observe(self, path: str, whole: Any, values: Sequence[Any], parts: Sequence[_Part]) -> None:
        if (fields := _common_fields([whole, *values])) is not None:
            self.note(path, "fields", 0.0)
            for key in fields[0]:
                self.observe(f"{path}[{key!r}]", fields[0][key], [own[key] for own in fields[1:]], parts)
            return
        if _is_number(whole) and whole != whole:
            return
        scale = max(abs(complex(value)) for value in (*values, 0) if _is_number(value) and value == value)
        for name, rule in _rules_for(values).items():
            try:
                found = rule(values, parts)
                if name.startswith("dim") and found.shape == whole.shape and _is_ragged(values, int(name[4:])):
                    found = self._with_padding_of(path, whole, found, rule([value == value for value in values], parts))
                self.note(path, name, _gap(found, whole, scale))
            except (ValueError, TypeError, RuntimeError, AttributeError):
                self.note(path, name, math.inf)
            sizes = [
                value.shape[int(name[4:])] if "dim" in name else len(value)
                for value in values
                if name[:3] in ("dim", "ext")
            ]
            if sizes and sizes != [part.samples for part in parts]:
                self._not_per_sample.add((path, name))

    def _with_padding_of(self, path: str, whole: Any, found: Any, is_real: Any) -> Any:
        self._fills[path].update(whole[~is_real].reshape(-1)[:1000].tolist())
        found[~is_real] = whole[~is_real]
        return found

    def note(self, path: str, rule: str, gap: float) -> None:
        self._gaps[path][rule] = max(self._gaps[path].get(rule, 0.0), abs(gap))

    def worst_gap(self, path: str) -> float:
        """Returns the largest gap of the likeliest rule."""
        return next(iter(self._gaps[path].values()))

    def rules(
        self, tolerance: float, earlier: Optional[dict[str, list[str]]] = None, is_noisy: bool = False
    ) -> dict[str, list[str]]:
        """Returns for each path the rules that neither this evidence nor an ``earlier`` one has refuted.

        Of the arrays and lists of a step that ``is_noisy``, only the form counts.

        """

        def holds(rule: str, gap: float) -> bool:
            return gap <= tolerance or (is_noisy and rule not in _NUMBER_RULES and gap < math.inf)

        return {
            path: [rule for rule in (earlier or {}).get(path, gaps) if rule in gaps and holds(rule, gaps[rule])]
            for path, gaps in self._gaps.items()
        }

    def fills(self) -> dict[str, Any]:
        return {path: next(iter(found)) for path, found in self._fills.items() if len(found) == 1}

    def is_per_sample(self, rules: dict[str, list[str]]) -> bool:
        """Returns whether these rules could put all outputs back into the order of the batch."""
        return all(held and (path, held[0]) not in self._not_per_sample for path, held in rules.items())


@dataclass
class _Joiner:
    """Joins the parts' values by the rules that the check found, and by their shapes where it found none.

    Args:
        rules: For each path, the rules that have given the whole's value in every check.
        fills: The value that pads each path's arrays, where the check has seen one.
        can_reorder: Whether all outputs can be put back into the order of the batch.
        counts_targets: Whether the step takes a mean by ``cross_entropy`` or ``nll_loss``.

    """

    rules: dict[str, list[str]]
    fills: dict[str, Any]
    can_reorder: bool
    counts_targets: bool = False

    def contradicts(self, other: "_Joiner") -> bool:
        """Returns whether the two must be of different steps, and not just of different samples."""
        pairs = ((set(rules), set(other.rules.get(path, ()))) for path, rules in self.rules.items())
        return any(own and theirs and not own & theirs for own, theirs in pairs)

    def doubts(self, path: str, values: Sequence[Any], parts: Sequence[_Part], tolerance: float) -> Iterator[str]:
        """Yields the paths that no check has seen, and those whose rules disagree on these values."""
        known = self.rules.get(path)
        if len(values) == 1:
            return
        if known and "fields" in known and (fields := _common_fields(values)) is not None:
            for key in fields[0]:
                yield from self.doubts(f"{path}[{key!r}]", [own[key] for own in fields], parts, tolerance)
        elif known is None or (len(known) > 1 and not _agree(known, values, parts, tolerance)):
            yield path

    def infer(self, path: str, values: Sequence[Any], parts: Sequence[_Part]) -> None:
        """Takes the rule for each output whose form allows only one reading, so that it needs no check."""
        counts = [part.samples for part in parts]
        fields = _common_fields(values)
        is_samples = all(map(_is_list, values)) and list(map(len, values)) == counts
        readings = ["fields"] * (fields is not None) + ["extend"] * is_samples
        if all(_is_array(value) and value.ndim == values[0].ndim for value in values):
            dims = [dim for dim in range(values[0].ndim) if [value.shape[dim] for value in values] == counts]
            readings = [] if any(_is_ragged(values, dim) for dim in dims) else [f"dim {dim}" for dim in dims]
        elif all(value is None or (isinstance(value, str) and value == values[0]) for value in values):
            readings = ["same"]
        if len(readings) == 1 and self.rules.setdefault(path, readings) == ["fields"] and fields is not None:
            for key in fields[0]:
                self.infer(f"{path}[{key!r}]", [own[key] for own in fields], parts)

    def join(self, values: Sequence[Any], parts: Sequence[_Part], path: str) -> Any:
        if len(values) == 1:
            return values[0]
        known = self.rules.get(path, [])
        fields = _common_fields(values)
        if fields is not None and ("fields" in known if known else not _look_like_samples(values, parts)):
            node = _open(values[0])
            assert node is not None
            return node.rebuild([
                self.join([own[key] for own in fields], parts, f"{path}[{key!r}]") for key in fields[0]
            ])
        rules = _rules_for(values, self.fills.get(path, 0))
        for name in [name for name in known if name in rules] + list(rules):
            if name.startswith("dim") and _is_ragged(values, int(name[4:])) and path not in self.fills:
                if name not in known:
                    _warn(f"`{path}` has other shapes in each micro-batch, so it becomes a list of samples.")
                    return _extend([list(value) for value in values], parts)
                _warn(f"`{path}` holds zeros where the whole batch would have had more padding than a micro-batch.")
            try:
                return rules[name](values, parts)
            except ValueError:
                continue
        _warn(f"`{path}` cannot be joined across micro-batches, so it becomes a list with an item for each of them.")
        return list(values)


def _agree(names: list[str], values: Sequence[Any], parts: Sequence[_Part], tolerance: float) -> bool:
    """Returns whether these rules give the same value.

    Means with the same shares do, without waiting for a device.

    """
    if set(names) <= _WEIGHTS.keys():
        weights = [list(map(_WEIGHTS[name], parts)) for name in names]
        if len({tuple(weight / (sum(own) or 1) for weight in own) for own in weights}) == 1:
            return True
    results = []
    for name, rule in _rules_for(values).items():
        with suppress(ValueError):
            results += [rule(values, parts)] if name in names else []
    return all(abs(_gap(result, results[0])) <= tolerance for result in results)


def _look_like_samples(values: Sequence[Any], parts: Sequence[_Part]) -> bool:
    return all(type(value) is list and len(value) == part.samples for value, part in zip(values, parts))


def _warn(message: str) -> None:
    warnings.warn(message, LoggedValueWarning, stacklevel=1)
