# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Joins what a step returns or logs for each micro-batch, by the rule that held in the check of the step."""

import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from numbers import Integral, Number
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor

from lightning.pytorch.loops._micro_batches.split import _MicroBatch
from lightning.pytorch.utilities._batches.layout import _fields, _is_array, _is_list, _open
from lightning.pytorch.utilities._state.serialize import _is_numpy
from lightning.pytorch.utilities.warnings import LoggedValueWarning

# raises `ValueError` for values that it does not apply to
_Rule = Callable[[Sequence[Any], Sequence[_MicroBatch]], Any]
_SMALLEST_SCALE = 1e-2  # a value near zero may be what is left of larger terms, with their rounding errors


class _Values(NamedTuple):
    """Holds the value that each of some micro-batches has at a path, such as ``outputs['loss']``."""

    path: str
    values: Sequence[Any]
    micro_batches: Sequence[_MicroBatch]


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) or ((isinstance(value, Tensor) or _is_numpy(value)) and value.ndim == 0)


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, Integral)


def _weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Returns the weighted mean.

    A micro-batch of weight 0 is left out, since its mean over nothing is not a number.

    """
    total = sum(weights)
    return sum(value * (weight / total) for value, weight in zip(values, weights) if weight) if total else values[0]


def _mean_by(weigh: Callable[[_MicroBatch], float], values: Sequence[Any], micro_batches: Sequence[_MicroBatch]) -> Any:
    is_inexact = isinstance(values[0], Tensor) and not _is_integer(values[0])  # comparing would wait for the device
    if not is_inexact and all(_gap(value, values[0]) == 0 for value in values):
        return values[0]
    if all(map(_is_integer, values)):
        raise ValueError("A count is no mean.")
    return _weighted_mean(values, list(map(weigh, micro_batches)))


def _extreme(
    pick: Callable[[Any, Any], Any], pick_tensor: Callable[[Any, Any], Any], values: Sequence[Any], _: Any
) -> Any:
    return reduce(pick_tensor if isinstance(values[0], Tensor) else pick, values)


_WEIGHTS: dict[str, Callable[[_MicroBatch], float]] = {
    "weighted mean": lambda micro_batch: micro_batch.weight,
    "mean": lambda micro_batch: micro_batch.samples,
    "mean by targets": lambda micro_batch: micro_batch.samples if micro_batch.targets is None else micro_batch.targets,
    "mean like the loss": lambda micro_batch: micro_batch.samples if micro_batch.share is None else micro_batch.share,
    "mean by batch_size": lambda micro_batch: (
        micro_batch.samples if micro_batch.logged_size is None else micro_batch.weight and micro_batch.logged_size
    ),
}
_NUMBER_RULES: dict[str, _Rule] = {
    **{name: partial(_mean_by, weigh) for name, weigh in _WEIGHTS.items()},
    "sum": lambda values, _: sum(values[1:], values[0]),
    "max": partial(_extreme, max, torch.maximum),
    "min": partial(_extreme, min, torch.minimum),
}


def _in_batch_order(micro_batches: Sequence[_MicroBatch]) -> Optional[list[int]]:
    """Returns where each of the batch's samples stands among those of the micro-batches, if they were regrouped."""
    order = [index for micro_batch in micro_batches for index in micro_batch.order or ()]
    return sorted(range(len(order)), key=order.__getitem__) or None


def _extend(values: Sequence[Any], micro_batches: Sequence[_MicroBatch]) -> Any:
    items = [item for value in values for item in value]
    order = _in_batch_order(micro_batches)
    return type(values[0])(items if order is None or len(order) != len(items) else [items[index] for index in order])


@dataclass
class _Concatenation:
    """Joins arrays along a dimension.

    Each micro-batch has only its own padding, so the other dimensions are padded at their ends with ``fill``.

    """

    dim: int
    fill: Any = 0

    def is_ragged(self, values: Sequence[Any]) -> bool:
        return len({(*value.shape[: self.dim], *value.shape[self.dim + 1 :]) for value in values}) > 1

    def __call__(self, values: Sequence[Any], micro_batches: Sequence[_MicroBatch]) -> Any:
        dim = self.dim
        shape = [max(sizes) for sizes in zip(*(value.shape for value in values))]
        is_tensor = isinstance(values[0], Tensor)
        library: Any = torch if is_tensor else sys.modules["numpy"]

        def pad(value: Any) -> Any:
            own = [*shape[:dim], value.shape[dim], *shape[dim + 1 :]]
            padded = value.new_full(own, self.fill) if is_tensor else library.full(own, self.fill, value.dtype)
            padded[tuple(map(slice, value.shape))] = value
            return padded

        joined = library.concatenate(list(map(pad, values) if self.is_ragged(values) else values), dim)
        order = _in_batch_order(micro_batches)
        return joined[(slice(None),) * dim + (order,)] if order and len(order) == joined.shape[dim] else joined


def _same(values: Sequence[Any], _: Any) -> Any:
    if any(_gap(value, values[0]) for value in values):
        raise ValueError("They differ.")
    return values[0]


def _rules_for(values: Sequence[Any], fill: Any = 0) -> dict[str, _Rule]:
    """Returns the ways in which these values can be joined, the likeliest first."""
    if all(map(_is_number, values)):
        return _NUMBER_RULES
    if all(_is_array(value) and value.ndim == values[0].ndim for value in values):
        rules: dict[str, _Rule] = {f"dim {dim}": _Concatenation(dim, fill) for dim in range(values[0].ndim)}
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
        if not expected.numel():
            return 0.0
        return float((found - expected).abs().max()) / max(float(expected.abs().max()), scale or _SMALLEST_SCALE)
    if (fields := _common_fields([found, expected])) is not None:
        return max(abs(_gap(fields[0][key], fields[1][key])) for key in fields[0])
    is_comparable = (
        type(found) is type(expected) and not _is_array(found) and not _fields(found) and not _fields(expected)
    )
    return 0.0 if is_comparable and (found == expected) is True else math.inf


def _is_per_sample(rule: _Rule, values: Sequence[Any], micro_batches: Sequence[_MicroBatch]) -> bool:
    """Returns ``False`` if the rule lines up items, and there is not exactly one for each sample."""
    counts = [each.samples for each in micro_batches]
    if isinstance(rule, _Concatenation):
        return [value.shape[rule.dim] for value in values] == counts
    return rule is not _extend or list(map(len, values)) == counts


class _Evidence:
    """Collects how far each rule is from the whole batch's value, for each output, over the subsets of a check."""

    def __init__(self) -> None:
        self._gaps: dict[str, dict[str, float]] = defaultdict(dict)  # the largest, by path and rule
        self._fills: dict[str, set[Any]] = defaultdict(set)  # what the whole has where a micro-batch is padded
        self._not_per_sample: set[tuple[str, str]] = set()

    def observe(self, path: str, whole: Any, values: Sequence[Any], micro_batches: Sequence[_MicroBatch]) -> None:
        if (fields := _common_fields([whole, *values])) is not None:
            self.note(path, "fields", 0.0)
            for key in fields[0]:
                self.observe(f"{path}[{key!r}]", fields[0][key], [own[key] for own in fields[1:]], micro_batches)
            return
        if _is_number(whole) and whole != whole:  # NaN shows nothing
            return
        scale = max(abs(complex(value)) for value in (*values, 0) if _is_number(value) and value == value)
        for name, rule in _rules_for(values).items():
            try:
                found = rule(values, micro_batches)
                if isinstance(rule, _Concatenation) and found.shape == whole.shape and rule.is_ragged(values):
                    is_real = rule([value == value for value in values], micro_batches)  # padding becomes `False`
                    found = self._with_padding_of(path, whole, found, is_real)
                self.note(path, name, _gap(found, whole, scale))
            except (ValueError, TypeError, RuntimeError, AttributeError):
                self.note(path, name, math.inf)
            if not _is_per_sample(rule, values, micro_batches):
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
        """Returns whether these rules could put all outputs into the order of the batch."""
        return all(held and (path, held[0]) not in self._not_per_sample for path, held in rules.items())


@dataclass
class _Joiner:
    """Joins the micro-batches' values by the rules that the check found, and by their shapes where it found none.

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

    def unchecked_paths(
        self, path: str, values: Sequence[Any], micro_batches: Sequence[_MicroBatch], tolerance: float
    ) -> Iterator[str]:
        """Yields the paths that no check has seen, and those whose rules disagree on these values."""
        known = self.rules.get(path)
        if len(values) == 1:
            return
        if known and "fields" in known and (fields := _common_fields(values)) is not None:
            for key in fields[0]:
                yield from self.unchecked_paths(
                    f"{path}[{key!r}]", [own[key] for own in fields], micro_batches, tolerance
                )
        elif known is None or (len(known) > 1 and not _agree(known, values, micro_batches, tolerance)):
            yield path

    def infer(self, path: str, values: Sequence[Any], micro_batches: Sequence[_MicroBatch]) -> None:
        """Takes the rule for each output whose form allows only one reading, so that it needs no check."""
        fields = _common_fields(values)
        readings = [] if fields is None else ["fields"]
        for name, rule in _rules_for(values).items():
            if name not in _NUMBER_RULES and _is_per_sample(rule, values, micro_batches):
                if isinstance(rule, _Concatenation) and rule.is_ragged(values):
                    return  # only a check can tell its padding
                if rule is not _same or all(
                    value is None or (isinstance(value, str) and value == values[0]) for value in values
                ):
                    readings.append(name)
        if len(readings) == 1 and self.rules.setdefault(path, readings) == ["fields"] and fields is not None:
            for key in fields[0]:
                self.infer(f"{path}[{key!r}]", [own[key] for own in fields], micro_batches)

    def join(self, values: Sequence[Any], micro_batches: Sequence[_MicroBatch], path: str) -> Any:
        if len(values) == 1:
            return values[0]
        known = self.rules.get(path, [])
        fields = _common_fields(values)
        if fields is not None and ("fields" in known if known else not _look_like_samples(values, micro_batches)):
            node = _open(values[0])
            assert node is not None
            return node.rebuild([
                self.join([own[key] for own in fields], micro_batches, f"{path}[{key!r}]") for key in fields[0]
            ])
        rules = _rules_for(values, self.fills.get(path, 0))
        for name in [name for name in known if name in rules] + list(rules):
            rule = rules[name]
            if isinstance(rule, _Concatenation) and rule.is_ragged(values) and path not in self.fills:
                if name not in known:
                    _warn(f"`{path}` has other shapes in each micro-batch, so it becomes a list of samples.")
                    return _extend([list(value) for value in values], micro_batches)
                _warn(f"`{path}` holds zeros where the whole batch would have had more padding than a micro-batch.")
            with suppress(ValueError):
                return rule(values, micro_batches)
        _warn(f"`{path}` cannot be joined across micro-batches, so it becomes a list with an item for each of them.")
        return list(values)


def _agree(names: list[str], values: Sequence[Any], micro_batches: Sequence[_MicroBatch], tolerance: float) -> bool:
    """Returns whether these rules give the same value.

    Means with the same shares do, without waiting for a device.

    """
    if set(names) <= _WEIGHTS.keys():
        weights = [list(map(_WEIGHTS[name], micro_batches)) for name in names]
        if len({tuple(weight / (sum(own) or 1) for weight in own) for own in weights}) == 1:
            return True
    results = []
    for name, rule in _rules_for(values).items():
        if name in names:
            with suppress(ValueError):
                results.append(rule(values, micro_batches))
    return all(abs(_gap(result, results[0])) <= tolerance for result in results)


def _look_like_samples(values: Sequence[Any], micro_batches: Sequence[_MicroBatch]) -> bool:
    return all(
        type(value) is list and len(value) == micro_batch.samples for value, micro_batch in zip(values, micro_batches)
    )


def _warn(message: str) -> None:
    warnings.warn(message, LoggedValueWarning, stacklevel=1)
