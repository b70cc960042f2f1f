"""The ``throughput`` mode: the smallest size that is about as fast as the fastest."""

from collections import Counter

from lightning.pytorch.tuner.policy import _Answer, _Decision, _descend, _Known, _out_of_trials, _power, _Try

_CLOSE = 0.95  # of the best speed
_CONTENDING = 0.7  # a busy machine can take this much off a reading
_READINGS = 2


def _speeds(known: _Known) -> dict[int, float]:
    """The best reading of each size, smallest size first. Other work on the machine only ever slows a trial."""
    speeds: dict[int, float] = {}
    for trial in known.passes:
        speeds[trial.batch_size] = max(speeds.get(trial.batch_size, 0.0), trial.samples_per_second or 0.0)
    return speeds


def _throughput(known: _Known) -> _Decision:
    if not known.passes:
        return _descend(known)
    speeds = _speeds(known)
    readings, top = list(speeds.values()), max(speeds.values())
    answer = next(size for size, speed in speeds.items() if speed >= _CLOSE * top)
    if reason := _out_of_trials(known):
        return _Answer(answer, reason)

    growth = _power(known)
    if len(readings) >= 3 and _CLOSE * max(readings[-2:]) <= max(readings[:-2]):
        reason = "two larger sizes were no faster"
    elif isinstance(growth, _Try):
        return growth
    else:
        reason = growth.reason
    if answer == min(speeds) > 1:
        return _Try(answer // 2)

    counts = Counter(trial.batch_size for trial in known.passes)
    for size, speed in speeds.items():
        if counts[size] < _READINGS and speed >= _CONTENDING * top:
            return _Try(size)
    return _Answer(answer, reason)
