"""Decides after which training batches validation runs. The predicates have no side effects."""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Optional

from lightning.pytorch.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop


def _parse_step_interval(interval: Any, check_val_every_n_epoch: Optional[int]) -> Optional[int]:
    """Returns the ``N`` of ``val_check_interval={"steps": N}``, and ``None`` for every other kind of interval."""
    if not isinstance(interval, dict) or "steps" not in interval:
        return None
    steps = interval["steps"]
    if len(interval) > 1:
        raise MisconfigurationException(
            f"`val_check_interval={interval!r}` mixes 'steps' with other keys. Pass either steps or a duration."
        )
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 1:
        raise MisconfigurationException(f"The 'steps' in `val_check_interval={interval!r}` must be a positive int.")
    if check_val_every_n_epoch not in (None, 1):
        raise MisconfigurationException(
            f"`val_check_interval={interval!r}` counts steps across epochs, so it cannot be combined with"
            f" `check_val_every_n_epoch={check_val_every_n_epoch}`. Remove `check_val_every_n_epoch`."
        )
    return int(steps)


def _crossed(before: int, after: int, interval: int) -> bool:
    """Whether a multiple of ``interval`` lies in ``(before, after]``."""
    return after // interval > before // interval


@dataclass(frozen=True)
class _BatchEnd:
    """Where training stands after a batch."""

    batches: int  # in this epoch, this batch included
    total_batches: int
    accumulate: int
    step_before: int  # `global_step` before this batch
    step: int

    @property
    def window_start(self) -> int:
        """The number of batches that the epoch had run when this accumulation window opened."""
        return (self.batches - 1) // self.accumulate * self.accumulate

    def is_due_by_steps(self, interval: int) -> bool:
        return _crossed(self.step_before, self.step, interval)

    def is_due_in_epoch(self, interval: int) -> bool:
        return _crossed(self.window_start, self.batches, interval)

    def is_due_across_epochs(self, interval: int) -> bool:
        if self.accumulate == 1:
            return self.total_batches % interval == 0
        # every step counts as a full window, or the short one that ends an epoch would shift all later checks
        return _crossed(self.step_before * self.accumulate, self.step * self.accumulate, interval)


def _batch_end(loop: "_TrainingEpochLoop") -> _BatchEnd:
    step, step_before = loop.global_step, loop._step_before_batch
    if step_before is None:  # the batch ran before the checkpoint was saved
        step_before = step if loop._should_accumulate() else max(step - 1, 0)
    return _BatchEnd(
        loop.batch_idx + 1, loop.total_batch_idx + 1, loop.trainer.accumulate_grad_batches, step_before, step
    )


def _counts_across_epochs(trainer: "pl.Trainer") -> bool:
    return trainer.check_val_every_n_epoch is None and isinstance(trainer.val_check_interval, int)


def _is_due_by_batches(loop: "_TrainingEpochLoop", interval: int) -> bool:
    """Whether a check fell due in the accumulation window that has just closed."""
    end = _batch_end(loop)
    return end.is_due_across_epochs(interval) if _counts_across_epochs(loop.trainer) else end.is_due_in_epoch(interval)


def _awaits_first_validation(loop: "_TrainingEpochLoop") -> bool:
    """Whether a validation metric may be missing only because the interval has not come round yet."""
    interval = loop.trainer.val_check_interval
    once_an_epoch = isinstance(interval, float) and interval == 1.0
    return loop.trainer.enable_validation and not once_an_epoch and not loop.val_loop._has_run


def _schedule_state(loop: "_TrainingEpochLoop") -> dict[str, Any]:
    """What a checkpoint needs to tell if a check is due. Only a manual step can move ``global_step`` by several."""
    trainer = loop.trainer
    if trainer._val_check_step_interval is None or getattr(trainer.lightning_module, "automatic_optimization", True):
        return {}
    return {"validation_schedule": {"version": 1, "step_before_batch": loop._step_before_batch}}
