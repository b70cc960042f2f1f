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

import inspect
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
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning.pytorch.utilities._compat.autograd import _Edge, _find_terms, _operation, _Term

_TERMS_JUDGED_ALONE = 8  # each takes a backward pass, so beyond that those of one form share one
_NEAREST_NODES = 32
_GRADIENT_PARAMETERS = 4
_MAX_GRADIENT_ITEMS = 2**20
_GRADIENT_ROUNDING = 1e-6  # a model that has converged has gradients that are mostly rounding errors
_SHARE_ROUNDING = 1e-6  # counts and factors may be in single precision

_SIGNATURES = {loss: list(inspect.signature(loss).parameters) for loss in (F.cross_entropy, F.nll_loss)}
_Form = tuple[tuple[str, ...], ...]  # the operations of each term


class _Law(Enum):
    """Says how a term of the whole batch follows from those of its micro-batches."""

    CONSTANT = auto()  # it does not depend on the batch, as a penalty on the weights
    MEAN = auto()  # numerators and denominators add up
    SUM = auto()  # numerators add up, over one denominator


_Laws = list[set[_Law]]  # for each term, those that no check has refuted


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
    whole, *micro_batches = (gradient.values for gradient in gradients)
    # a mean over nothing has no gradient, whatever its backward pass gives
    micro_batches = [
        micro_batch if size else torch.zeros_like(micro_batch) for micro_batch, size in zip(micro_batches, sizes)
    ]
    # the gradients of the micro-batches may nearly cancel out
    scale = max(whole.norm(), *(micro_batch.nan_to_num().norm() / 2 for micro_batch in micro_batches))

    def equals_whole(gradient: Any) -> bool:
        error = (gradient - whole).abs().nan_to_num(math.inf)
        return bool(error.max() <= _GRADIENT_ROUNDING or error.norm() <= tolerance * scale)

    laws = set()
    has_one_size = _are_close(sizes, [term.size] * len(sizes), tolerance)
    # a gradient of zeros may be that of a hinge on a statistic of the batch, but not if it has one parameter alone
    is_telling = whole.any() or gradients[0].has_one_parameter
    if (has_one_size or term.is_in_product) and is_telling and all(map(equals_whole, micro_batches)):
        laws.add(_Law.CONSTANT)
    if shares is not None:
        ratios = [share * term.size / size if size else 0.0 for share, size in zip(shares, sizes)]
        weighted = (micro_batch * ratio for micro_batch, ratio in zip(micro_batches, ratios) if ratio)
        if equals_whole(sum(weighted)) and (is_telling or term.is_reduction):
            laws.add(_Law.MEAN)
    elif term.is_reduction and equals_whole(sum(micro_batches)):
        if math.isclose(sum(sizes), term.size, rel_tol=tolerance):
            laws.add(_Law.MEAN)
        if has_one_size:
            laws.add(_Law.SUM)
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


def _why_uncertain(losses: Sequence[_Loss], laws: _Laws, samples: Sequence[int], has_weights: bool) -> Optional[str]:
    """Returns why these micro-batches of one form may not add up to their whole batch, or ``None`` if they do."""
    wanted = []  # the shares that each term needs
    for own, terms in zip(laws, zip(*(loss.terms for loss in losses))):
        if not own:
            return (
                f"a term of the loss ({' of '.join(terms[0].operations)}) is no mean or sum over the samples"
                f"{' by `micro_batch_weight`' if has_weights else ''} (if it couples them, as a contrastive loss does,"
                " run the encoder with `self.in_parts`)"
            )
        sizes = [term.size for term in terms]
        if _Law.CONSTANT in own:
            is_steady = _are_close(sizes, sizes[1:]) or terms[0].is_in_product
        elif _Law.SUM in own:
            is_steady = _are_close(sizes, sizes[1:])
            wanted.append([1.0] * len(sizes))
        else:
            factors = [term.factor for term in terms]
            is_steady = _are_close(factors, factors[1:]) or _are_close(_normalized(sizes), _normalized(samples))
            wanted.append(_normalized(sizes))
        if not (is_steady or has_weights):
            return "a term of the loss has another factor in each micro-batch (compute it in a batch hook)"
    has_penalty = any(_Law.CONSTANT in own for own in laws)  # which a sum would count once for each micro-batch
    if has_weights or all(_are_close(own, wanted[0]) and not (has_penalty and min(own) == 1) for own in wanted):
        return None
    return "the terms of the loss have different denominators (divide all of them by the same count)"


class _TargetCounter(TorchFunctionMode):
    """Adds up the denominators of ``cross_entropy`` and ``nll_loss``, for a loss that has no graph to read."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Optional[dict] = None) -> Any:
        if func is F.cross_entropy or func is F.nll_loss:
            self._count(**dict(zip(_SIGNATURES[func], args)), **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _count(
        self, target: Tensor, weight: Any = None, ignore_index: int = -100, reduction: str = "mean", **_: Any
    ) -> None:
        if reduction == "mean" and not target.is_floating_point():
            is_counted = target != ignore_index
            weights = 1 if weight is None else weight.detach()[(target * is_counted).long()]
            self._counts.append((is_counted * weights).sum())

    @property
    def total(self) -> Optional[float]:
        """The sum of the denominators, or ``None`` if the step has taken no such mean.

        Reading it waits for the device.

        """
        return float(sum(self._counts)) if self._counts else None
