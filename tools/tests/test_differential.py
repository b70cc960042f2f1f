"""Runs the same random programs on stock Lightning and on the fork, on one rank and on two.

`PROGRAMS=2000` and `RANK_PROGRAMS=500` run more than the usual samples.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

import pytest

import rank_programs
import upstream

pytestmark = pytest.mark.long

PROGRAMS = int(os.environ.get("PROGRAMS", "100"))
RANK_PROGRAMS = int(os.environ.get("RANK_PROGRAMS", "40"))


@dataclass
class Rule:
    """A difference that is allowed. Where it ``applies`` to a program, only what ``keeps`` of a trace is compared."""

    changelog: str
    applies: Callable
    keeps: Callable
    changes_weights: bool = False
    changes_files: bool = False


def without(*names):
    return lambda trace: [event for event in trace if not any(name in str(event[:2]) for name in names)]


def up_to(*names):
    return lambda trace: trace[: next((i for i, e in enumerate(trace) if e[0] in names), len(trace))]


def validates_in_a_window(program):
    flags = program["flags"]
    return counts_steps(program) and "val_check_interval" in flags


def validates_apart(program):
    """Whether an epoch may end without a new value to monitor."""
    flags = program["flags"]
    is_cut = program["stop"] == "skip" or "max_steps" in flags
    return program["extra"] != "overwrite" and (
        is_cut or "check_val_every_n_epoch" in flags or "val_check_interval" in flags
    )


def monitors(program):
    return program["stop"] == "early" or program["scheduler"] == "plateau"


def end_of_the_stream(trace):
    return trace[: next((i for i, event in enumerate(trace) if event[0] == "train" and event[2] == 5), len(trace))]


def first_skipped_epoch(trace):
    """Ends the trace at the first batch that `on_train_batch_start` has kept from running."""
    starts = [i for i, event in enumerate(trace) if event[0] == "on_train_batch_start"]
    ends = [*starts[1:], len(trace)]
    skipped = (i for i, end in zip(starts, ends) if "train" not in [event[0] for event in trace[i:end]])
    return trace[: next(skipped, len(trace))]


def saving(program, name):
    return (program["saver"] or {}).get(name)


def ranks_checkpoints(program):
    return saving(program, "monitor") is not None


def counts_steps(program):
    return "accumulate_grad_batches" in program["flags"] or program["extra"] == "accumulation"


def asks_for_states_early(program):
    return program["loader"] == "custom unsized" or program["extra"] == "exceptions"


NO_SAVES = without("checkpoint", "state_dict")
FIRST_RUN = [
    Rule(
        "waits for the optimizer step",
        validates_in_a_window,
        without("validation", "checkpoint", "state_dict"),
        changes_files=True,
    ),
    Rule(
        "waits for the optimizer step",
        lambda program: validates_in_a_window(program) and monitors(program),
        up_to("train"),
        changes_weights=True,
    ),
    Rule("act once on each value", lambda p: monitors(p) and validates_apart(p), up_to("train"), changes_weights=True),
    Rule("ends with -1", lambda p: p["stop"] == "skip", first_skipped_epoch, changes_weights=True),
    Rule("ends before its `len()`", lambda p: p["loader"] == "short stream", end_of_the_stream, changes_weights=True),
    Rule("continues at its next sample", lambda program: True, without("__len__")),
    Rule("before it reads ahead", asks_for_states_early, without("state_dict")),
    Rule("act once on each value", ranks_checkpoints, NO_SAVES, changes_files=True),
    Rule("is written whenever", lambda program: saving(program, "save_last"), NO_SAVES, changes_files=True),
]
RESUMED_FROM_AN_EPOCHS_END = [
    Rule("is created when its epoch starts", lambda program: True, without("loader")),
    Rule("is created when its epoch starts", lambda p: p["extra"] == "swap", up_to("train"), changes_weights=True),
    Rule("ends with the average", lambda p: p["extra"] == "averaging" and not p["longer"], list, changes_weights=True),
]
RESUMED_ELSEWHERE = "continues as the uninterrupted run"


def compare(program, stock, fork, rules):
    traces, weights = [stock["trace"], fork["trace"]], [stock["weight"], fork["weight"]]
    for rule in rules:
        if rule.applies(program):
            traces, weights = list(map(rule.keeps, traces)), [0, 0] if rule.changes_weights else weights
    assert traces[1] == traces[0]
    assert weights[1] == weights[0]


def compare_what_is_left(program, stock, fork):
    rules = [rule for rule in FIRST_RUN if rule.applies(program)]
    assert (fork["output"], fork["keeps_data"]) == (stock["output"], stock["keeps_data"])
    if any(rule.changes_weights for rule in rules):
        return
    assert set(fork["warnings"]) <= set(stock["warnings"])
    if not any(rule.changes_files for rule in rules):
        assert fork["files"] == stock["files"]
    elif not (validates_in_a_window(program) or (counts_steps(program) and program["extra"] == "overwrite")):
        assert fork["files"].get("metrics.csv") == stock["files"].get("metrics.csv")
        assert fork["files"].get("last.ckpt", -1) >= stock["files"].get("last.ckpt", -1)
        ours, theirs = (
            {step for name, step in run["files"].items() if name.startswith("epoch")} for run in (fork, stock)
        )
        assert ours >= theirs if saving(program, "save_top_k") == -1 else bool(ours) >= bool(theirs)


def course(trace):
    """The batches and validation runs, without the samples, which a loader without a state starts again."""
    after_sanity_check = next((i for i, event in enumerate(trace) if event[0] == "on_sanity_check_end"), 0)
    return [event[:4] for event in trace[after_sanity_check:] if event[0] in ("train", "on_validation_end")]


def starts_an_epoch(trace):
    return any(event[0] == "on_train_epoch_start" for event in up_to("train")(trace))


def saving_hook(runs):
    return [event for event in runs["first"]["trace"][: runs["saved_at"]] if event[0] != "loader"][-2][0]


def check_resume(program, stock, fork):
    first, resumed = fork["first"]["trace"], fork["resumed"]["trace"]
    assert starts_an_epoch(resumed) or not starts_an_epoch(stock["resumed"]["trace"]) or not course(resumed)
    is_at_an_epochs_end = all(saving_hook(runs) == "on_train_epoch_end" for runs in (stock, fork))
    is_whole = "max_steps" not in program["flags"] and program["stop"] is None
    is_stateless = program["loader"] in ("plain", "uneven", "shuffled", "two", "stream", "long stream")
    if is_at_an_epochs_end and is_whole and is_stateless and not monitors(program):
        compare(program, stock["resumed"], fork["resumed"], FIRST_RUN + RESUMED_FROM_AN_EPOCHS_END)
    elif program["stop"] is None and not program["longer"] and "stream" not in program["loader"]:
        assert course(resumed) == course(first[fork["saved_at"] :]), RESUMED_ELSEWHERE


def check(program, stock, fork):
    if stock["first"]["error"]:
        return
    assert fork["first"]["error"] is None
    compare(program, stock["first"], fork["first"], FIRST_RUN)
    compare_what_is_left(program, stock["first"], fork["first"])
    if "resumed" in stock and "resumed" in fork and stock["checkpoint"] == fork["checkpoint"]:
        if not stock["resumed"]["error"]:
            assert fork["resumed"]["error"] is None
        if not (stock["resumed"]["error"] or fork["resumed"]["error"]):
            check_resume(program, stock, fork)


ORDER_IS_KEPT = "a sampler keeps its order"
EACH_SAMPLE_ONCE = "However the ranks are seeded"
LAST_FOLLOWS = "is written whenever"


def changes_batches(program, stage):
    """Whether stock shuffles the sampler's order, or loses some of its samples."""
    kind = program[stage]
    if stage == "train":
        return kind not in rank_programs.AS_ON_STOCK
    return kind in rank_programs.SHARDED or (kind in rank_programs.RANDOM and program["seeds_differ"])


def check_each_sample_once(program, fork, stage):
    kind, samples = program[stage], program[f"{stage}_samples"]
    expected = rank_programs.subset(samples) if kind.startswith(("subset", "listed")) else range(samples)
    expected = range(samples - 3) if kind == "distributed subset in batches" else expected
    passes = list(zip(*(rank[stage] for rank in fork["ranks"])))
    for first, second in passes[program["flags"]["num_sanity_val_steps"] if stage == "val" else 0 :]:
        seen = [sample for batch in first + second for sample in batch]
        assert (set(seen), len(seen)) == (set(expected), len(expected) + len(expected) % 2), EACH_SAMPLE_ONCE
        assert list(map(len, first)) == list(map(len, second))
        if kind == "listed":
            assert [sample for batch in first for sample in batch] == expected[::-2], ORDER_IS_KEPT


def check_ranks(program, stock, fork):
    changed = [stage for stage in ("train", "val") if changes_batches(program, stage)]
    if stock["error"] or (fork["error"] and "val" in changed and "at least two samples" in fork["error"][0]):
        return  # the right samples may leave R2Score a batch of one, as they would on one device
    assert fork["error"] is None
    for stage in changed:
        check_each_sample_once(program, fork, stage)
    for ours, theirs in zip(fork["ranks"], stock["ranks"]):
        assert set(ours["warnings"]) <= set(theirs["warnings"])
        assert ours["predicted"] == theirs["predicted"]
        if not changed:
            assert ours == {**theirs, "warnings": ours["warnings"]}
        elif changed == ["train"] and program["val"] not in rank_programs.RANDOM:  # which follow the steps' draws
            assert (ours["val"], ours["after_validate"]) == (theirs["val"], theirs["after_validate"])
        elif changed == ["val"] and program["train"] != "stream":
            assert ours["train"][0] == theirs["train"][0]
    if not changed:
        assert fork["csv"] == stock["csv"]
        last = [run["checkpoints"].pop("last.ckpt", 0) for run in (fork, stock)]
        assert last[0] >= last[1], LAST_FOLLOWS
        assert fork["checkpoints"] == stock["checkpoints"]


@pytest.fixture
def run_both(tmp_path, python, stock):
    """Returns each program of a script with its results on stock and on the fork."""

    def results(script, count, name, **variables):
        python(Path(__file__).with_name(script), 0, count, tmp_path / name, **variables)
        return json.loads((tmp_path / name).read_text())

    def run(script, count):
        pairs = zip(results(script, count, "stock.json", PYTHONPATH=stock), results(script, count, "fork.json"))
        return [(program, on_stock, on_fork) for (program, on_stock), (_, on_fork) in pairs]

    return run


def check_all(check_one, runs):
    for program, on_stock, on_fork in runs:
        try:
            check_one(program, on_stock, on_fork)
        except AssertionError as error:
            raise AssertionError(f"{program} differs") from error


@pytest.mark.timeout(180 + PROGRAMS)
def test_programs_run_as_on_stock(run_both):
    runs = run_both("programs.py", PROGRAMS)
    assert sum("resumed" in on_stock and not on_stock["resumed"]["error"] for _, on_stock, _ in runs) > PROGRAMS / 4
    check_all(check, runs)


@pytest.mark.timeout(180 + 5 * RANK_PROGRAMS)
def test_programs_on_two_ranks_run_as_on_stock(run_both):
    runs = run_both("rank_programs.py", RANK_PROGRAMS)
    assert sum(not on_stock["error"] for _, on_stock, _ in runs) > RANK_PROGRAMS * 3 / 4
    check_all(check_ranks, runs)


def test_each_rule_is_in_the_changelog():
    changelog = " ".join((upstream.ROOT / "CHANGELOG.md").read_text().split())
    lines = [RESUMED_ELSEWHERE, ORDER_IS_KEPT, EACH_SAMPLE_ONCE, LAST_FOLLOWS]
    lines += [rule.changelog for rule in FIRST_RUN + RESUMED_FROM_AN_EPOCHS_END]
    assert [line for line in lines if line not in changelog] == []
