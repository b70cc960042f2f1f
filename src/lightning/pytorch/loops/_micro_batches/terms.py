# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Decides from the terms of a loss whether its micro-batches add up to the whole batch, and by which shares.

The check of the step finds the law of each term on a few samples. Each split batch is then held against those laws.

"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from itertools import islice
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor

from lightning.pytorch.utilities._compat.autograd import _Edge, _find_terms, _operation, _Term

_TERMS_JUDGED_ALONE = 8  # each takes a backward pass, so beyond that those of one form share one
_NEAREST_NODES = 32
_GRADIENT_PARAMETERS = 4
_MAX_GRADIENT_ITEMS = 2**20
_GRADIENT_ROUNDING = 1e-6  # a model that has converged has gradients that are mostly rounding errors
_SHARE_ROUNDING = 1e-6  # counts and factors may be in single precision

_Form = tuple[tuple[str, ...], ...]  # the operations of each term


class _Law(Enum):
    """Says how a term of the whole batch follows from those of its micro-batches."""

    CONSTANT = auto()  # it does not depend on the batch, as a penalty on the weights
    MEAN = auto()  # numerators and denominators add up
    SUM = auto()  # numerators add up, over one denominator


_Laws = list[set[_Law]]  # for each term, those that no check has refuted


class _Uncertain(Exception):
    """Says why the micro-batches of a batch may not give its gradients."""


class _Loss(NamedTuple):
    """Describes the loss of one micro-batch, and holds nothing of its graph."""

    terms: list[_Term]
    outline: frozenset[str]  # the operations nearest to the loss, which tell when the step has taken another path

    @property
    def form(self) -> _Form:
        return tuple(term.operations for term in self.terms)

    @property
    def is_compiled(self) -> bool:
        return any("Compiled" in term.operations[-1] for term in self.terms)


def _nodes(*starts: Any) -> Iterator[Any]:
    """Yields the nodes of a graph, those nearest to ``starts`` first."""
    waiting = deque(starts)
    seen = set()
    while waiting:
        if (node := waiting.popleft()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def _accumulators(*starts: Any) -> Iterator[Any]:
    """Yields the nodes that add to the gradient of their ``variable``."""
    return (node for node in _nodes(*starts) if hasattr(node, "variable"))


def _read_loss(loss: Tensor, samples: int) -> _Loss:
    terms = [term for term, _ in _find_terms(loss.clone())]
    # a masked mean by hand clamps its count to 1 where no sample has a target
    is_clamped = samples > 1 and all(term.denominator == 1 and "Div" in term.operations for term in terms)
    if is_clamped and loss == 0:
        terms = [term._replace(denominator=0.0) for term in terms]
    return _Loss(terms, frozenset(map(_operation, islice(_nodes(loss.grad_fn), _NEAREST_NODES))))


class _Gradient(NamedTuple):
    """Holds the gradient of a term's numerator, for a few parameters."""

    values: Tensor
    has_one_parameter: bool


def _term_gradients(loss: Tensor, chosen: dict[Any, list[Tensor]], grad: Callable) -> list[_Gradient]:
    """Returns the gradient of each term alone, whatever its weight in the loss.

    Args:
        loss: Its graph is kept.
        chosen: The parameters for each term, which the first call chooses, so that later calls can be compared with it.
        grad: Returns the gradients of a loss for some parameters.

    """
    loss = loss.clone()
    found = list(_find_terms(loss))
    is_few = len(found) <= _TERMS_JUDGED_ALONE
    keys = [(term.operations, index if is_few else 0) for index, (term, _) in enumerate(found)]
    values = {}
    for key in dict.fromkeys(keys):
        seeds = {edge: (term.own_count or 1.0) for own, (term, edge) in zip(keys, found) if own == key}
        if key not in chosen:
            chosen[key] = _nearest_parameters(edge.node for edge in seeds)
        values[key] = _gradient(loss, {edge: seeds.get(edge) for _, edge in found}, chosen[key], grad)
    counts = (len(list(islice(_accumulators(edge.node), 2))) for _, edge in found)
    return [_Gradient(values[key], count == 1) for key, count in zip(keys, counts)]


def _nearest_parameters(nodes: Iterable[Any]) -> list[Tensor]:
    """Returns a few small parameters whose backward pass is short, or else the smallest."""
    leaves: list[Tensor] = [
        node.variable for node in _accumulators(*nodes) if isinstance(node.variable, torch.nn.Parameter)
    ]
    small = [leaf for leaf in leaves if leaf.numel() <= _MAX_GRADIENT_ITEMS]
    return small[:_GRADIENT_PARAMETERS] or sorted(leaves, key=Tensor.numel)[:1]


def _gradient(loss: Tensor, seeds: dict[_Edge, Optional[float]], parameters: list[Tensor], grad: Callable) -> Tensor:
    """Runs a backward pass in which each edge gets its seed in place of its gradient, and ``None`` cuts it."""

    def replace(own: dict[int, Optional[float]], gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        replaced = list(gradients)
        for position, seed in own.items():
            is_cut = seed is None or replaced[position] is None
            replaced[position] = None if is_cut else torch.full_like(replaced[position], seed)  # type: ignore[arg-type]
        return tuple(replaced)

    by_parent: dict[Any, dict[int, Optional[float]]] = defaultdict(dict)
    for edge, seed in seeds.items():
        by_parent[edge.parent][edge.position] = seed
    with ExitStack() as stack:
        for parent, own in by_parent.items():
            stack.enter_context(parent.register_hook(partial(replace, own)))
        found = grad(loss, parameters) if parameters else ()
    gradients = [torch.zeros_like(own) if each is None else each.to_dense() for own, each in zip(parameters, found)]
    samples = (gradient.flatten()[:: gradient.numel() // _MAX_GRADIENT_ITEMS + 1] for gradient in gradients)
    return torch.cat([loss.new_zeros(1), *samples])


def _find_laws(
    terms: Sequence[_Term], gradients: Sequence[_Gradient], shares: Optional[list[float]], tolerance: float
) -> set[_Law]:
    """Returns the laws that hold for one term.

    Args:
        terms: The term of the whole batch, and then that of each micro-batch.
        gradients: The same for its gradient.
        shares: Those that ``micro_batch_weight`` gives, which take the place of the denominators.
        tolerance: For relative rounding errors.

    """
    term = terms[0]
    sizes = [each.size for each in terms[1:]]
    whole, *parts = (gradient.values for gradient in gradients)
    # a mean over nothing has no gradient, whatever its backward pass gives
    parts = [part if size else torch.zeros_like(part) for part, size in zip(parts, sizes)]
    # the gradients of the micro-batches may nearly cancel out
    scale = max(whole.norm(), *(part.nan_to_num().norm() / 2 for part in parts))

    def equals_whole(gradient: Any) -> bool:
        error = (gradient - whole).abs().nan_to_num(math.inf)
        return bool(error.max() <= _GRADIENT_ROUNDING or error.norm() <= tolerance * scale)

    laws = set()
    has_one_size = _are_close(sizes, [term.size] * len(sizes), tolerance)
    # a gradient of zeros may be that of a hinge on a statistic of the batch, but not if it has one parameter alone
    is_telling = whole.any() or gradients[0].has_one_parameter
    if (has_one_size or term.is_in_product) and is_telling and all(map(equals_whole, parts)):
        laws.add(_Law.CONSTANT)
    if shares is not None:
        ratios = [share * term.size / size if size else 0.0 for share, size in zip(shares, sizes)]
        weighted = (part * ratio for part, ratio in zip(parts, ratios) if ratio)
        laws.update([_Law.MEAN] if equals_whole(sum(weighted)) and (is_telling or term.is_reduction) else [])
    elif term.is_reduction and equals_whole(sum(parts)):
        laws.update([_Law.MEAN] if math.isclose(sum(sizes), term.size, rel_tol=tolerance) else [])
        laws.update([_Law.SUM] if has_one_size else [])
    return laws


def _are_close(found: Sequence[float], expected: Sequence[float], tolerance: float = _SHARE_ROUNDING) -> bool:
    return all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(found, expected))


def _normalized(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [weight / total if total else 0.0 for weight in weights]


def _is_even(losses: Sequence[_Loss], samples: Sequence[int]) -> bool:
    """Returns whether each term has a denominator that is constant, or in proportion to the number of samples."""
    sizes = ([term.denominator for term in terms] for terms in zip(*(loss.terms for loss in losses)))
    return all(len(set(own)) == 1 or _are_close(_normalized(own), _normalized(samples)) for own in sizes)


def _weight(loss: _Loss, laws: _Laws, samples: int) -> Optional[float]:
    """Returns what a micro-batch weighs in a mean, or ``None`` if the loss is a sum."""
    varying = [(term, own) for term, own in zip(loss.terms, laws) if _Law.CONSTANT not in own]
    if means := [term.size for term, own in varying if _Law.MEAN in own]:
        return means[0]
    return None if any(own for _, own in varying) else samples


def _require_certain(losses: Sequence[_Loss], laws: _Laws, samples: Sequence[int], has_weights: bool) -> None:
    """Raises `_Uncertain` unless these micro-batches of one form add up to their whole batch."""
    wanted = []  # the shares that each term needs
    for own, terms in zip(laws, zip(*(loss.terms for loss in losses))):
        if not own:
            raise _Uncertain(
                f"a term of the loss ({' of '.join(terms[0].operations)}) is no mean or sum over the samples"
                f"{' by `micro_batch_weight`' if has_weights else ''} (if it couples them, as a contrastive loss does,"
                " run the encoder with `self.in_parts`)"
            )
        sizes = [term.size for term in terms]
        if _Law.CONSTANT in own or _Law.SUM in own:
            is_steady = _are_close(sizes, sizes[1:]) or (_Law.CONSTANT in own and terms[0].is_in_product)
            wanted += [] if _Law.CONSTANT in own else [[1.0] * len(sizes)]
        else:
            factors = [term.factor for term in terms]
            is_steady = _are_close(factors, factors[1:]) or _are_close(_normalized(sizes), _normalized(samples))
            wanted += [_normalized(sizes)]
        if not (is_steady or has_weights):
            raise _Uncertain("a term of the loss has another factor in each micro-batch (compute it in a batch hook)")
    has_penalty = any(_Law.CONSTANT in own for own in laws)
    are_alike = all(_are_close(own, wanted[0]) and not (has_penalty and min(own) == 1) for own in wanted)
    if not (are_alike or has_weights):
        raise _Uncertain("the terms of the loss have different denominators (divide all of them by the same count)")
