# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Describes and plots what a batch size search has tried and found."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Optional

from lightning_utilities.core.imports import RequirementCache

from lightning.pytorch.utilities.exceptions import MisconfigurationException

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIB = 2**20

PASSED = "passed"
OUT_OF_MEMORY = "out of memory"
TOO_FEW_SAMPLES = "too few samples"
_MATPLOTLIB_AVAILABLE = RequirementCache("matplotlib")


@dataclass(frozen=True)
class BatchSizeTrial:
    """One trial. Under DDP it holds the worst outcome, the fullest memory and the slowest speed among the ranks.

    Attributes:
        batch_size: The size that was tried.
        outcome: ``"passed"``, ``"out of memory"``, or ``"too few samples"`` if the run would lack a batch.
        peak_memory: In bytes, if the trial passed and memory can be measured.
        memory_budget: The peak at which memory would have run out, in bytes.
        samples_per_second: Of one process, data loading included and the first batch left out.
        batches: How many batches the trial fetched, apart from those for validation during ``fit``.
        seconds: How long the trial took.
        samples_per_batch: On average, which differs from ``batch_size`` where that is a budget, such as one of tokens.

    """

    batch_size: int
    outcome: str
    peak_memory: Optional[int] = None
    memory_budget: Optional[int] = None
    samples_per_second: Optional[float] = None
    batches: int = 0
    seconds: float = 0.0
    samples_per_batch: Optional[float] = None

    @property
    def passed(self) -> bool:
        return self.outcome == PASSED


@dataclass
class BatchSizeReport:
    """The course of a search. ``str()`` gives it as a table.

    Attributes:
        mode: The search mode.
        batch_size: The answer, with the margin applied. ``None`` if no size passed.
        stop_reason: Why the search stopped.
        trials: In the order in which they ran.
        accumulate_grad_batches: What goes with the answer, if an effective batch size was asked for.

    """

    mode: str
    batch_size: Optional[int] = None
    stop_reason: str = ""
    trials: list[BatchSizeTrial] = field(default_factory=list)
    accumulate_grad_batches: Optional[int] = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as data that ``json`` can write."""
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"{'size':>7}  {'outcome':<15}  {'peak memory':>11}  {'samples/s':>10}"]
        is_budget = any(trial.samples_per_batch not in (None, trial.batch_size) for trial in self.trials)
        if is_budget:
            lines[0] += "  samples/batch"
        for trial in self.trials:
            peak = "-" if trial.peak_memory is None else f"{trial.peak_memory / _MIB:,.0f} MiB"
            speed = "-" if trial.samples_per_second is None else f"{trial.samples_per_second:,.1f}"
            lines.append(f"{trial.batch_size:>7}  {trial.outcome:<15}  {peak:>11}  {speed:>10}")
            if is_budget and trial.samples_per_batch is not None:
                lines[-1] += f"{trial.samples_per_batch:>15,.1f}"
        return "\n".join([*lines, f"The {self.mode} search stopped because {self.stop_reason}."])

    def plot(self, show: bool = False) -> "Figure":
        """Plots peak memory and throughput against the batch size.

        Args:
            show: Whether to open the figure as well as return it.

        """
        plt = _pyplot()
        figure, (memory, speed) = plt.subplots(1, 2, figsize=(9, 3.4), sharex=True, layout="constrained")
        passed = sorted((trial for trial in self.trials if trial.passed), key=lambda trial: trial.batch_size)
        peaks = [(t.batch_size, t.peak_memory / _MIB) for t in passed if t.peak_memory is not None]
        speeds = [(t.batch_size, t.samples_per_second) for t in passed if t.samples_per_second is not None]
        failed = [trial.batch_size for trial in self.trials if trial.outcome == OUT_OF_MEMORY]
        if passed and passed[-1].memory_budget is not None:
            budget = passed[-1].memory_budget / _MIB
            if budget < 4 * peaks[-1][1]:  # a far one would flatten the curve
                memory.axhline(budget, color="gray", linestyle=":", label="budget")
        for axes, points, label in ((memory, peaks, "Peak memory (MiB)"), (speed, speeds, "Samples per second")):
            axes.plot([x for x, _ in points], [y for _, y in points], marker="o", label="passed")
            for index, size in enumerate(failed):
                axes.axvline(size, color="tab:red", alpha=0.5, label=None if index else "out of memory")
            if self.batch_size is not None:
                axes.axvline(self.batch_size, color="tab:green", linestyle="--", label=f"answer: {self.batch_size}")
            axes.set(xlabel="Batch size", ylabel=label)
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        memory.legend(loc="best")
        if show:
            plt.show()
        return figure


def _pyplot() -> Any:
    if not _MATPLOTLIB_AVAILABLE:
        raise MisconfigurationException("Plotting needs Matplotlib. Install it with `pip install matplotlib`.")
    import matplotlib.pyplot as plt

    return plt
