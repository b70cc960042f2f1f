"""What a checkpoint holds about an epoch whose dataloaders were replaced, or are about to be."""

from typing import TYPE_CHECKING, Any

import torch

from lightning.fabric.utilities.distributed import _distributed_is_initialized
from lightning.pytorch.loops.epoch_position import _Position
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    import lightning.pytorch as pl

_VERSION = 1


def _make_record(trainer: "pl.Trainer", positions: list[_Position], batch: int) -> dict[str, Any]:
    """Gathers from all ranks now, because ``on_save_checkpoint`` may run on one rank alone."""
    parts = [{"order": p.describe(), "share": p.share, "anchor": p.anchor} for p in positions]
    ranks: list[Any] = [{"parts": parts, "batches": trainer.num_training_batches}]
    if trainer.world_size > 1 and _distributed_is_initialized():
        local, ranks = ranks[0], [None] * trainer.world_size
        torch.distributed.all_gather_object(ranks, local)
    return {"version": _VERSION, "world_size": trainer.world_size, "batch": batch, "ranks": ranks}


def _check_record(trainer: "pl.Trainer", record: dict[str, Any], batches_remain: bool) -> None:
    if record["version"] > _VERSION:
        raise MisconfigurationException(
            f"The checkpoint describes a dataloader reload in format {record['version']}, and this release reads"
            f" format {_VERSION}. Upgrade Lightning to resume from it."
        )
    if batches_remain and record["world_size"] != trainer.world_size:
        raise MisconfigurationException(
            f"The checkpoint was saved after a mid-epoch `reload_dataloaders()` on {record['world_size']} process(es),"
            f" and the rest of that epoch cannot be shared among {trainer.world_size}. Resume with the same world"
            " size, or from a checkpoint saved at the end of an epoch."
        )


def _own_share(trainer: "pl.Trainer", record: dict[str, Any]) -> dict[str, Any]:
    return record["ranks"][trainer.global_rank % len(record["ranks"])]


def _follow_record(trainer: "pl.Trainer", record: dict[str, Any], positions: list[_Position], batch: int) -> None:
    """Makes the next pass of each loader yield what was left of it after ``batch`` batches."""
    parts = _own_share(trainer, record)["parts"]
    is_whole = len(parts) == len(positions) and len(record["ranks"]) == trainer.world_size
    for part, position in zip(parts, positions if is_whole else []):
        position.share, position.anchor = part["share"], part["anchor"]
        if part["order"] is not None:
            is_whole &= position.follow(part["order"], batch - record["batch"])
        else:
            is_whole &= position.obstacle is not None
    if not is_whole:
        rank_zero_warn(
            "The order of this epoch could not be replayed from the checkpoint, so the training dataloader starts from"
            " its first sample. To keep the order, define the dataset, the sampler and its seed as they were."
        )
