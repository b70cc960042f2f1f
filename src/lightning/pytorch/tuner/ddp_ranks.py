"""Trials under DDP. Each rank runs its trial with no collective at all, and then the ranks vote once.

Any collective inside a trial could deadlock, because a rank that has run out of memory never joins it.
"""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import SyncBatchNorm, _BatchNorm
from torchmetrics import Metric
from typing_extensions import override

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner.model_state import _modules
from lightning.pytorch.tuner.report import OUT_OF_MEMORY, PASSED, TOO_FEW_SAMPLES
from lightning.pytorch.tuner.sharded_state import _SHARDING_STRATEGIES
from lightning.pytorch.tuner.size_trial import _Ranks, _Result
from lightning.pytorch.tuner.trial_session import _swapped

if TYPE_CHECKING:
    import lightning.pytorch as pl

_SUPPORTED = (
    "It supports a single device, and DDP (`ddp`, `ddp_spawn`, `ddp_fork`) with optimizers that keep their whole state"
    " on each rank. Search in one of those ways, or set the batch size yourself."
)


def _check_strategy(trainer: "pl.Trainer", error: type[Exception]) -> None:
    strategy = trainer.strategy
    is_ddp = isinstance(strategy, DDPStrategy) and not isinstance(strategy, _SHARDING_STRATEGIES)
    if trainer._accelerator_connector.is_distributed and not is_ddp:
        raise error(
            f"The batch size finder is not supported with distributed strategies such as `{type(strategy).__name__}`."
            f" {_SUPPORTED}"
        )


def _ranks_of(trainer: "pl.Trainer", error: type[Exception]) -> _Ranks:
    if not trainer._accelerator_connector.is_distributed:
        return _Ranks()
    _check_strategy(trainer, error)
    for optimizer in trainer.optimizers if trainer.state.fn == "fit" else ():
        # such an optimizer talks to the other ranks in its step
        if hasattr(optimizer, "consolidate_state_dict") or type(optimizer).__module__.startswith("torch.distributed"):
            raise error(f"The batch size finder is not supported with `{type(optimizer).__name__}`. {_SUPPORTED}")
    return _DDPRanks(trainer)


@dataclass
class _Failure:
    """An exception on its way to the other ranks."""

    rank: int
    text: str
    pickled: Optional[bytes]

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "_Failure":
        failure = cls(rank, f"{type(error).__name__}: {error}", None)
        with suppress(Exception):
            failure.pickled = pickle.dumps(error)
        return failure

    def rebuild(self, original: Optional[BaseException] = None) -> BaseException:
        error = original or RuntimeError(self.text)
        if original is None and self.pickled is not None:
            with suppress(Exception):
                error = pickle.loads(self.pickled)
        note = f"(raised on rank {self.rank} in a trial of the batch size finder)"
        if isinstance(error, Exception):
            if len(error.args) <= 1 and all(isinstance(arg, str) for arg in error.args):
                error.args = (" ".join([*error.args, note]),)
            if note not in str(error):  # its message is not made from a single argument
                error, error.__cause__ = RuntimeError(f"{self.text} {note}"), error
        return error


class _DDPRanks(_Ranks):
    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer

    @override
    @contextmanager
    def apart(self) -> Iterator[None]:
        strategy, model = self._trainer.strategy, self._trainer.lightning_module
        with ExitStack() as stack:
            # the wrapper stays alive, so its gradient buckets take their memory as they do in real steps
            alone = {
                "_model": model,  # DDP's forward broadcasts buffers, and makes the backward pass reduce gradients
                "_model_averager": None,
                "barrier": lambda *_, **__: None,
                "broadcast": lambda obj, *_, **__: obj,  # also behind `trainer.log_dir`
                "reduce": lambda tensor, *_, **__: tensor,  # also behind `self.log(sync_dist=True)`
                "reduce_boolean_decision": lambda decision, *_, **__: decision,
                "all_gather": partial(_gather_copies, self._trainer.world_size),
            }
            stack.enter_context(_swapped(strategy, **alone))
            for module in _modules(model):
                if isinstance(module, Metric):  # `compute` gathers its states
                    stack.callback(setattr, module, "distributed_available_fn", module.distributed_available_fn)
                    module.distributed_available_fn = lambda: False
                elif isinstance(module, SyncBatchNorm):
                    stack.enter_context(_swapped(module, forward=partial(_BatchNorm.forward, module)))
            yield

    @override
    def agree(self, attempt: Callable[[], _Result]) -> _Result:
        rank, own_error = self._trainer.global_rank, None
        vote: Any
        try:
            vote = attempt()
            vote = replace(vote, doubt=vote.doubt and _Failure.of(vote.doubt, rank))
        except BaseException as error:
            vote, own_error = _Failure.of(error, rank), error
        votes: list[Any] = [None] * self._trainer.world_size
        torch.distributed.all_gather_object(votes, vote)
        if own_error is not None:
            raise vote.rebuild(own_error)
        for other in votes:
            if isinstance(other, _Failure):
                raise other.rebuild()
        return _worst(votes)


def _worst(votes: list[Any]) -> _Result:
    """The same on every rank, so that the policies decide alike."""
    outcomes = {vote.outcome for vote in votes}
    outcome = next(outcome for outcome in (TOO_FEW_SAMPLES, OUT_OF_MEMORY, PASSED) if outcome in outcomes)
    counted = [vote.samples for vote in votes if vote.samples is not None]
    readings, speeds = [vote.reading for vote in votes], [vote.samples_per_second for vote in votes]
    doubt = next((vote.doubt for vote in votes if vote.doubt is not None), None)
    return replace(
        votes[0],
        outcome=outcome,
        doubt=doubt and doubt.rebuild(),
        onednn_is_stuck=any(vote.onednn_is_stuck for vote in votes),
        samples=min(counted, default=None),
        reading=None if None in readings else min(readings, key=lambda reading: reading.budget - reading.peak),
        samples_per_second=None if None in speeds else min(speeds),
        seconds=max(vote.seconds for vote in votes),
        shapes=max((vote.shapes for vote in votes), key=len),
    )


def _gather_copies(world_size: int, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
    """Has the shape, and takes the memory, of a real ``all_gather``."""
    is_subgroup = group is not None and group is not torch.distributed.group.WORLD
    copies = torch.distributed.get_world_size(group) if is_subgroup else world_size
    return torch.stack([tensor if sync_grads else tensor.detach()] * copies)
