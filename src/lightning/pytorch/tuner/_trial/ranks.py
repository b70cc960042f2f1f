# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Has each rank run its trial with no collective at all, and then has the ranks vote once.

Any collective inside a trial could deadlock, because a rank that has run out of memory never joins it.

"""

import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn import SyncBatchNorm
from torchmetrics import Metric

import lightning.pytorch as pl
from lightning.pytorch.utilities._compat import collectives
from lightning.pytorch.utilities._compat.ddp import _simulate_bucket_views, _steps_inside_ddp
from lightning.pytorch.utilities._compat.metrics import _without_sync
from lightning.pytorch.utilities._compat.torch import _unsynced_batch_norm
from lightning.pytorch.utilities._ranks.collectives import _from_all_ranks
from lightning.pytorch.utilities._state.model import _is_ddp, _is_sharded, _modules_and_metrics
from lightning.pytorch.utilities._state.snapshot import _override_attributes
from lightning.pytorch.utilities.exceptions import MisconfigurationException

_REMEDY = "Search on one device, or with DDP and a plain optimizer, or set the batch size yourself."
_NEEDS_NEWER_TORCH = f"That needs torch 2.6 or later. {_REMEDY}"


def _check_strategy(trainer: "pl.Trainer", error: type[Exception] = MisconfigurationException) -> None:
    is_sharded = _is_sharded(trainer)
    is_supported = _is_ddp(trainer) or (is_sharded and collectives._HAS_LOCAL_COLLECTIVES)
    if trainer._accelerator_connector.is_distributed and not is_supported:
        raise error(
            "The Batch size finder is not supported with distributed strategies such as"
            f" `{type(trainer.strategy).__name__}`. {_NEEDS_NEWER_TORCH if is_sharded else _REMEDY}"
        )


def _check_optimizers(trainer: "pl.Trainer") -> None:
    for optimizer in trainer.optimizers if trainer.state.fn == "fit" else ():
        name = type(optimizer).__name__
        if _steps_inside_ddp(optimizer):
            raise MisconfigurationException(
                f"The batch size finder cannot try a `{name}` that steps inside DDP. Set `overlap_with_ddp=False`."
            )
        talks = hasattr(optimizer, "consolidate_state_dict") or type(optimizer).__module__.startswith(
            "torch.distributed"
        )
        if talks and not collectives._HAS_LOCAL_COLLECTIVES:
            raise MisconfigurationException(
                f"The batch size finder is not supported with `{name}`. {_NEEDS_NEWER_TORCH}"
            )


@dataclass
class _Failure:
    """Carries an exception to the other ranks."""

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
                error = pickle.loads(self.pickled)  # noqa: S301 (from another rank of this run)
        note = f"(raised on rank {self.rank} in a trial of the batch size finder)"
        if isinstance(error, Exception):
            if len(error.args) <= 1 and all(isinstance(arg, str) for arg in error.args):
                error.args = (" ".join([*error.args, note]),)
            if note not in str(error):  # its message is not made from a single argument
                wrapper = RuntimeError(f"{self.text} {note}")
                wrapper.__cause__ = error
                return wrapper
        return error


class _Ranks:
    """Coordinates the processes that search together, which may be just one."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self._trainer = trainer
        self._are_several = trainer._accelerator_connector.is_distributed
        if self._are_several:
            _check_strategy(trainer)
            _check_optimizers(trainer)

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """Lets the model run without waiting for another process."""
        if not self._are_several:
            yield
            return
        strategy = self._trainer.strategy
        model = self._trainer.lightning_module
        with ExitStack() as stack:
            # Lightning's own broadcast has to return something of use on every rank, as for `trainer.log_dir`
            alone: dict[str, Any] = {"broadcast": lambda obj, *_, **__: obj}
            if isinstance(strategy, pl.strategies.DDPStrategy):
                # DDP's reducer cannot recover from a failed step. It stays alive, so its buckets take their memory
                stack.enter_context(_simulate_bucket_views(strategy.model))
                alone.update(_model=model, _model_averager=None)
            stack.enter_context(_override_attributes(strategy, **alone))
            for module in model.modules():
                if isinstance(module, SyncBatchNorm):  # its own kernels exist for accelerators only
                    stack.enter_context(_override_attributes(module, forward=partial(_unsynced_batch_norm, module)))
            is_local = collectives._HAS_LOCAL_COLLECTIVES
            stack.enter_context(
                collectives._local_collectives(strategy.root_device)
                if is_local
                else _local_lightning_collectives(self._trainer)
            )
            yield

    def vote(self, attempt: Callable[[], Any]) -> list[Any]:
        """Calls ``attempt`` in each process, and returns all results.

        An error on one rank is raised on all.

        """
        if not self._are_several:
            return [attempt()]
        own_error = None
        try:
            vote = attempt()
        except BaseException as error:
            vote = _Failure.of(error, self._trainer.global_rank)
            own_error = error
        votes = _from_all_ranks(vote)
        if own_error is not None:
            raise vote.rebuild(own_error)
        for other in votes:
            if isinstance(other, _Failure):
                raise other.rebuild()
        return votes

    def sendable(self, error: BaseException) -> Any:
        return _Failure.of(error, self._trainer.global_rank) if self._are_several else error


@contextmanager
def _local_lightning_collectives(trainer: "pl.Trainer") -> Iterator[None]:
    """Makes the collectives of Lightning and torchmetrics local, for torch before 2.6."""
    alone = {
        "barrier": lambda *_, **__: None,
        "reduce": lambda tensor, *_, **__: tensor,
        "reduce_boolean_decision": lambda decision, *_, **__: decision,
        "all_gather": partial(_gather_copies, trainer.world_size),
    }
    with _override_attributes(trainer.strategy, **alone), ExitStack() as stack:
        for module in _modules_and_metrics(trainer.lightning_module):
            if isinstance(module, Metric):
                stack.enter_context(_without_sync(module))
        yield


def _gather_copies(world_size: int, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
    """Returns a tensor with the shape and the memory of a real ``all_gather``."""
    is_subgroup = group is not None and group is not torch.distributed.group.WORLD
    copies = torch.distributed.get_world_size(group) if is_subgroup else world_size
    return torch.stack([tensor if sync_grads else tensor.detach()] * copies)
