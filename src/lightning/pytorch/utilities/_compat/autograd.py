# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Reads the terms of a loss, and what each was divided by, from autograd's graph."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Optional

from torch import Tensor

# these leave the sum of a tensor's elements as it is, or only change its sign
_NEUTRAL = {"Alias", "Clone", "Neg", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
_MEAN_REDUCTION = 1  # of torch's loss functions, for which 0 is "none" and 2 is "sum"


class _Term(NamedTuple):
    """Describes one summand of a loss: ``factor * numerator / denominator``."""

    operations: tuple[str, ...] = ()  # from the loss down to the numerator
    factor: float = 1.0
    denominator: float = 1.0
    ndim: int = 0  # of the tensor that is added up
    own_count: Optional[float] = None  # by which one of torch's loss functions has divided its sum
    is_in_product: bool = False  # with something else that has a gradient

    @property
    def is_reduction(self) -> bool:
        """Whether the numerator is a sum over elements, as a square root or a ratio is not."""
        return self.ndim > 0 or self.own_count is not None

    @property
    def size(self) -> float:
        """What the numerator is divided by in all.

        A term that is weighted by 0 keeps its denominator.

        """
        return self.denominator / (self.factor or 1.0)


class _Edge(NamedTuple):
    """Locates a term in the graph, as one input of a node."""

    parent: Any
    position: int

    @property
    def node(self) -> Any:
        return self.parent.next_functions[self.position][0]


def _operation(node: Any) -> str:
    return node.name().partition("Backward")[0]


def _find_terms(loss: Tensor) -> Iterator[tuple[_Term, _Edge]]:
    """Yields the terms of a loss that is the result of an operation, such as ``clone``."""
    waiting = [(_Term(), _Edge(loss.grad_fn, 0))] if loss.grad_fn else []
    while waiting:
        term, edge = waiting.pop()
        node = edge.node
        with suppress(AttributeError):  # the node of a nested tensor, or of a function of the user's with such a name
            if inputs := _through(node, term):
                waiting += [(inner, _Edge(node, position)) for position, inner in reversed(inputs.items())]
                continue
        count = _count(node)
        denominator = term.denominator * (1.0 if count is None else count)
        yield (
            term._replace(operations=(*term.operations, _operation(node)), denominator=denominator, own_count=count),
            edge,
        )


def _through(node: Any, term: _Term) -> dict[int, _Term]:
    """Returns what ``term`` is for each input of a node that is linear, and nothing for any other node."""
    name = _operation(node)
    positions = [position for position, (each, _) in enumerate(node.next_functions) if each is not None]
    # tensors with dimensions may be broadcast as they are added, so their sum is one term
    if name in _NEUTRAL or (name in ("Add", "Sub", "Rsub") and not term.ndim):
        return dict.fromkeys(positions, term)
    if name == "Stack" and term.ndim == 1:
        return dict.fromkeys(positions, term._replace(ndim=0))
    term = term._replace(operations=(*term.operations, name))
    if name in ("Sum", "Mean"):
        shape = node._saved_self_sym_sizes
        # a negative dimension is read as an unsigned number
        dims = [dim - 2**64 if dim >= 2**63 else dim for dim in getattr(node, "_saved_dim", None) or range(len(shape))]
        count = math.prod(shape[dim] for dim in dims) if name == "Mean" and shape else 1
        return {0: term._replace(denominator=term.denominator * count, ndim=len(shape))}
    if name not in ("Mul", "Div") or (len(positions) > 1 and term.ndim):
        return {}
    others = {position: node._saved_self if position else node._saved_other for position in positions}
    tensors = [other for other in others.values() if isinstance(other, Tensor)]
    if any(other.numel() != 1 or (term.ndim and other.ndim) for other in tensors):
        return {}
    values = {position: other.item() if isinstance(other, Tensor) else other for position, other in others.items()}
    term = term._replace(is_in_product=term.is_in_product or len(positions) > 1)
    if name == "Mul":
        return {position: term._replace(factor=term.factor * value) for position, value in values.items()}
    if positions == [0]:
        return {0: term._replace(denominator=term.denominator * values[0])}
    if positions == [1]:
        return {}
    # the loss is not linear in a divisor that has a gradient, so that has no factor
    return {0: term._replace(factor=term.factor / (values[0] or math.nan)), 1: term._replace(factor=math.nan)}


def _count(node: Any) -> Optional[float]:
    """Returns by what one of torch's loss functions has divided its sum, or ``None`` if it has taken none."""
    if not (reduction := getattr(node, "_saved_reduction", None)):
        return None
    if reduction != _MEAN_REDUCTION:
        return 1.0
    if _operation(node).startswith("NllLoss"):
        return float(node._saved_total_weight)
    scores = node._saved_self
    has_classes = "Margin" in _operation(node) and not _operation(node).startswith("Soft")
    return scores.shape[:-1].numel() if has_classes else scores.numel()
