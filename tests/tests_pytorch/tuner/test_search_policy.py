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

from lightning.pytorch.tuner._batch_size.policy import _Evidence, _Try
from lightning.pytorch.tuner._batch_size.search import _POLICIES
from lightning.pytorch.tuner.report import BatchSizeTrial

given = pytest.importorskip("hypothesis").given
settings = pytest.importorskip("hypothesis").settings
st = pytest.importorskip("hypothesis.strategies")

MIB = 2**20
quick = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def search(mode, fits, evidence, peak=None, speed=lambda size: size, budget=None, activations=None):
    for _ in range(200):
        decision = _POLICIES[mode](evidence)
        if not isinstance(decision, _Try):
            return decision.size, evidence.trials
        size = decision.size
        if size > fits:
            trial = BatchSizeTrial(size, "out of memory")
        else:
            trial = BatchSizeTrial(size, "passed", peak and int(peak(size)), budget, speed(size))
        evidence = replace(evidence, trials=[*evidence.trials, trial])
        if trial.passed and activations:
            evidence = replace(evidence, activations=activations * size)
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
)
def test_answer_ran_and_is_within_the_caps(mode, fits, start, max_val, length, max_trials, claimed):
    evidence = _Evidence(start, max_val, max_trials, length=length, floor=0)
    memory = {"peak": lambda size: size * MIB, "budget": claimed * MIB} if claimed else {}
    answer, trials = search(mode, fits, evidence, **memory)
    cap = min(max_val, length or max_val)
    assert all(1 <= trial.batch_size <= cap for trial in trials)
    assert sum(trial.passed for trial in trials) <= max_trials
    if fits == 0:
        assert (answer, trials[-1].batch_size) == (None, 1)
        return
    assert answer in {trial.batch_size for trial in trials if trial.passed}
    if max_trials == 50 and (mode == "binsearch" or (mode == "estimate" and not claimed)):
        assert answer == min(fits, cap)
    if max_trials == 50 and mode == "power":
        assert answer == cap if fits >= cap else 2 * answer >= fits


@quick
@given(fits=st.integers(50, 2500), fixed=st.integers(0, 2000), seed=st.integers(0, 9))
def test_estimate_is_cheap_and_close_on_noisy_readings(fits, fixed, seed):
    rng, per_sample = random.Random(seed), 1000 / fits

    def peak(size):
        return (fixed + per_sample * size + rng.uniform(0, 5)) * MIB

    evidence = _Evidence(2, 8192, 25, floor=fixed * MIB, overrun_is_fatal=True)
    answer, trials = search("estimate", fits, evidence, peak, budget=(fixed + 1000) * MIB)
    assert all(trial.passed for trial in trials)
    assert len(trials) <= 6
    assert sum(trial.batch_size for trial in trials) <= 2 * answer
    assert answer >= 0.9 * fits


@pytest.mark.parametrize(("fits", "least"), [(40, 40), (500, 500), (700, 630), (950, 860)])
def test_estimate_recovers_from_a_wrong_prediction(fits, least):
    answer, _ = search("estimate", fits, _Evidence(2, 8192, 25, floor=0), lambda size: size * MIB, budget=1000 * MIB)
    assert least <= answer <= fits


@pytest.mark.parametrize(
    ("fits", "is_fatal", "activations"),
    # 9 is left out where the search leaps, and overshoots. The next test has that case
    [case for case in product([40, 110, 1000], [False, True], [9, 10.5]) if case != (40, False, 9)],
)
def test_estimate_is_not_misled_while_the_optimizer_makes_the_peak(fits, is_fatal, activations):
    evidence = _Evidence(2, 8192, 25, floor=0, overrun_is_fatal=is_fatal)
    memory = {"peak": lambda size: max(180, 11 * size) * MIB, "budget": 11 * fits * MIB}
    answer, trials = search("estimate", fits, evidence, activations=activations * MIB, **memory)
    assert all(trial.passed for trial in trials)
    assert len(trials) <= 6
    assert answer >= 0.9 * fits


@pytest.mark.parametrize(("per_sample", "most_trials"), [(10.5, 2), (11, 4), (12.2, 8), (16, 8)])
def test_estimate_goes_by_the_activations_when_the_optimizer_takes_much_of_the_room(per_sample, most_trials):
    fits = int(420 / per_sample)
    memory = {"peak": lambda size: max(180, per_sample * size) * MIB, "budget": 420 * MIB, "activations": 10 * MIB}
    answer, trials = search("estimate", fits, _Evidence(2, 8192, 25, floor=0), **memory)
    assert len(trials) <= most_trials
    assert 0.9 * fits <= answer <= fits


@pytest.mark.parametrize("start", [2, 512])
def test_throughput_stops_at_the_plateau(start):
    answer, trials = search("throughput", 10**6, _Evidence(start, 10**6, 25), speed=lambda size: min(size, 33))
    assert answer == 32
    assert max(trial.batch_size for trial in trials) == 4 * max(32, start)


@pytest.mark.parametrize("disturbed", [32, 64, 128])
def test_throughput_is_not_swayed_by_one_slow_reading(disturbed):
    slow = [disturbed]

    def speed(size):
        return min(size, 64) * (0.75 if size in slow and slow.pop() else 1)

    assert search("throughput", 10**6, _Evidence(2, 10**6, 25), speed=speed)[0] == 64
