"""Runs the same random programs on stock Lightning and on the fork. `PROGRAMS=2000` runs more than the usual sample."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

import pytest

import upstream

PROGRAMS = int(os.environ.get("PROGRAMS", "100"))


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
    Rule("ends before its `len()`", lambda p: p["loader"] == "short stream", end_of_the_stream, changes_weights=True),
    Rule("goes on at its next sample", lambda program: True, without("__len__")),
    Rule("before it reads ahead", asks_for_states_early, without("state_dict")),
    Rule("act once on each value", ranks_checkpoints, NO_SAVES, changes_files=True),
    Rule("is written whenever", lambda program: saving(program, "save_last"), NO_SAVES, changes_files=True),
]
RESUMED_FROM_AN_EPOCHS_END = [
    Rule("is created when its epoch starts", lambda program: True, without("loader")),
    Rule("is created when its epoch starts", lambda p: p["extra"] == "swap", up_to("train"), changes_weights=True),
    Rule("ends with the average", lambda p: p["extra"] == "averaging" and not p["longer"], list, changes_weights=True),
]
RESUMED_ELSEWHERE = "goes on as the uninterrupted run"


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


@pytest.mark.timeout(180 + PROGRAMS)
def test_programs_run_as_on_stock(tmp_path, python, stock):
    def results(name, **variables):
        python(Path(__file__).with_name("programs.py"), 0, PROGRAMS, tmp_path / name, **variables)
        return json.loads((tmp_path / name).read_text())

    pairs = list(zip(results("stock.json", PYTHONPATH=stock), results("fork.json")))
    assert sum("resumed" in runs and not runs["resumed"]["error"] for (_, runs), _ in pairs) > PROGRAMS / 4
    for (program, on_stock), (_, on_fork) in pairs:
        try:
            check(program, on_stock, on_fork)
        except AssertionError as error:
            raise AssertionError(f"{program} differs") from error


def test_each_rule_is_in_the_changelog():
    changelog = " ".join((upstream.ROOT / "CHANGELOG.md").read_text().split())
    lines = [RESUMED_ELSEWHERE, *(rule.changelog for rule in FIRST_RUN + RESUMED_FROM_AN_EPOCHS_END)]
    assert [line for line in lines if line not in changelog] == []
