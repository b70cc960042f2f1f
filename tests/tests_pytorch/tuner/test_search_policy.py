# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import random
from dataclasses import replace
from itertools import product

import pytest

from lightning.pytorch.tuner._batch_size.evidence import _Evidence, _Memory, _Outcome, _Try
from lightning.pytorch.tuner._batch_size.search import _POLICIES

given = pytest.importorskip("hypothesis").given
settings = pytest.importorskip("hypothesis").settings
st = pytest.importorskip("hypothesis.strategies")

MIB = 2**20
START = _Evidence(2, 8192, 25)
quick = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def search(mode, fits, evidence, operations=None, budget=None, is_fatal=False, speed=lambda size: size):
    """``operations`` gives the MiB in use during each operation of a step."""
    for _ in range(200):
        decision = _POLICIES[mode](evidence)
        if not isinstance(decision, _Try):
            return decision.size, evidence.trials
        size, memory = decision.size, None
        if operations:
            peaks = [int(peak * MIB) for peak in operations(size)]
            memory = _Memory(max(peaks), budget * MIB, 0, is_fatal, peaks if decision.is_probe else ())
        evidence = replace(evidence, trials=[*evidence.trials, _Outcome(size, size <= fits, memory, speed(size))])
    raise AssertionError("the search does not end")


@quick
@given(
    mode=st.sampled_from(list(_POLICIES)),
    fits=st.integers(0, 3000),
    start=st.integers(1, 4000),
    max_val=st.integers(1, 4000),
    length=st.none() | st.integers(1, 4000),
    max_trials=st.sampled_from([1, 3, 50]),
    claimed=st.none() | st.integers(1, 6000),
    is_fatal=st.booleans(),
    effective=st.none() | st.integers(1, 4000),
)
def test_answer_ran_and_is_within_the_caps(
    mode, fits, start, max_val, length, max_trials, claimed, is_fatal, effective
):
    sizes = effective and [size for size in range(1, effective + 1) if effective % size == 0]
    evidence = _Evidence(start, max_val, max_trials, length=length, sizes=sizes)
    answer, trials = search(mode, fits, evidence, claimed and (lambda size: [size]), claimed, is_fatal)
    cap = min(max_val, length or max_val)
    assert all(1 <= trial.size <= cap and trial.size in (sizes or [trial.size]) for trial in trials)
    assert sum(trial.passed for trial in trials) <= max_trials
    if fits == 0:
        assert (answer, trials[-1].size) == (None, 1)
        return
    assert answer <= max(trial.size for trial in trials if trial.passed)
    if claimed:
        return
    assert answer in {trial.size for trial in trials if trial.passed}
    if max_trials == 50 and (mode in ("binsearch", "estimate") or (mode == "power" and sizes)):
        assert answer == evidence.at_most(min(fits, cap))
    elif max_trials == 50 and mode == "power":
        assert answer == cap if fits >= cap else 2 * answer >= fits


@quick
@given(fits=st.integers(50, 2500), is_fatal=st.booleans(), seed=st.integers(0, 9))
def test_estimate_is_cheap_and_close_on_noisy_readings(fits, is_fatal, seed):
    rng = random.Random(seed)

    def operations(size):
        return [share * 1000 * size / fits + rng.uniform(0, 2) for share in (0.2, 1, 0.5)]

    answer, trials = search("estimate", fits, replace(START, margin=0.05), operations, 1000, is_fatal)
    assert all(trial.passed for trial in trials)
    assert len(trials) <= 7
    assert sum(trial.size for trial in trials[:-1]) <= 0.75 * answer
    assert answer >= 0.9 * 0.95 * fits


@pytest.mark.parametrize(("fits", "least"), [(40, 40), (500, 500), (700, 700), (950, 860)])
def test_estimate_recovers_from_a_wrong_prediction(fits, least):
    assert least <= search("estimate", fits, START, lambda size: [size], 1000)[0] <= fits


@pytest.mark.parametrize(("fits", "is_fatal", "activations"), list(product([40, 110, 1000], [False, True], [9, 10.5])))
def test_estimate_is_not_misled_while_the_optimizer_makes_the_peak(fits, is_fatal, activations):
    answer, trials = search(
        "estimate", fits, START, lambda size: [activations * size, 11 * size, 180], 11 * fits, is_fatal
    )
    assert all(trial.passed for trial in trials)
    assert len(trials) <= 6
    assert answer >= 0.9 * fits


@pytest.mark.parametrize("is_fatal", [False, True])
def test_estimate_with_a_term_in_the_square_of_the_size(is_fatal):
    answer, trials = search("estimate", 400, replace(START, margin=0.05), lambda n: [n + n * n / 200], 1200, is_fatal)
    assert 0.85 * 400 <= answer <= 400
    assert not is_fatal or all(trial.passed for trial in trials)


@pytest.mark.parametrize("start", [2, 512])
def test_throughput_stops_at_the_plateau(start):
    answer, trials = search("throughput", 10**6, _Evidence(start, 10**6, 25), speed=lambda size: min(size, 33))
    assert answer == 32
    assert max(trial.size for trial in trials) == 4 * max(32, start)


@pytest.mark.parametrize("disturbed", [32, 64, 128])
def test_throughput_is_not_swayed_by_one_slow_reading(disturbed):
    slow = [disturbed]

    def speed(size):
        return min(size, 64) * (0.75 if size in slow and slow.pop() else 1)

    assert search("throughput", 10**6, _Evidence(2, 10**6, 25), speed=speed)[0] == 64
