# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import ctypes
import json
import logging
import platform
import warnings
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities._memory import host
from tests_pytorch.helpers.capped import MIB, cap_memory, in_child, on_linux
from tests_pytorch.helpers.searching import Hungry, Limited, finder_at
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = pytest.mark.long


def search_then_train(model, **options):
    tuner = Tuner(quiet_trainer(max_steps=20, limit_val_batches=1, accelerator=options.pop("accelerator", "cpu")))
    tuner.scale_batch_size(model, **options)
    model.trainer.fit(model)
    return tuner.batch_size_report, model.trainer.global_step


@on_linux
def test_modes_under_a_real_cap():
    def run(mode):
        search_then_train(Hungry(), max_trials=1)  # imports what a search needs
        cap_memory(200 * MIB)
        return search_then_train(Hungry(), mode=mode)

    (exact, steps), (estimate, more_steps) = (in_child(lambda m=mode: run(m)) for mode in ("binsearch", "estimate"))
    assert steps == more_steps == 20
    assert 170 < exact.batch_size < 200
    assert "out of memory" in [trial.outcome for trial in exact.trials]
    assert estimate.batch_size >= 0.9 * exact.batch_size
    assert len(estimate.trials) <= 6 < len(exact.trials)


@on_linux
def test_estimate_sees_memory_that_the_forward_pass_frees_itself():
    def run():
        search_then_train(Hungry(), max_trials=1)
        cap_memory(100 * MIB)
        return search_then_train(Hungry(), mode="estimate", init_val=32)[0]

    report = in_child(run)
    assert all(trial.passed for trial in report.trials)
    assert report.batch_size > 80


@on_linux
def test_saved_state_takes_no_memory_from_the_search():
    class Heavy(Hungry):
        def __init__(self, weight):
            super().__init__()
            self.register_buffer("ballast", torch.ones(weight * MIB, dtype=torch.uint8))

    def run(weight):
        search_then_train(Hungry(), max_trials=1)
        model = Heavy(weight)
        cap_memory(100 * MIB)
        return Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(model, mode="binsearch", steps_per_trial=1)

    assert in_child(lambda: run(150)) >= 0.8 * in_child(lambda: run(0)) > 60


@on_linux
@pytest.mark.parametrize("margin", [0, 0.05])
def test_answer_fits_beside_what_later_trials_left_behind(margin):
    kernels = {}

    class Caching(Hungry):
        def check(self, stage, batch, fits):
            if len(batch) not in kernels:
                kernels[len(batch)] = torch.ones(2 * MIB, dtype=torch.uint8)
            super().check(stage, batch, fits)

    def run():
        search_then_train(Hungry(), max_trials=1)
        cap_memory(70 * MIB + MIB // 2)
        return search_then_train(Caching(samples=2000), mode="binsearch", init_val=64, margin=margin)

    report, steps = in_child(run)
    assert report.trials[0].passed
    assert 35 < report.batch_size < (60 if margin else 64)
    assert steps == 20


@on_linux
def test_failed_trial_leaves_the_memory_to_training():
    libc = ctypes.CDLL(None)

    class Fragmenting(Limited):
        def loss(self, batch):
            torch.ones(80 * MIB, dtype=torch.uint8)  # too large for a hole in the heap
            activations = []
            for index in range(len(batch)):
                activations.append(torch.ones(MIB, dtype=torch.uint8))
                if index % 8 == 0 and len(batch) > 64:
                    libc.malloc(120_000)  # outlives the trial, as a cached kernel does
            return super().loss(batch)

    def run():
        search_then_train(Hungry(), max_trials=1)
        cap_memory(110 * MIB)
        libc.mallopt(-3, 32 * MIB)  # where glibc's own threshold ends up once large tensors were freed
        report, steps = search_then_train(Fragmenting(10**6), init_val=16)
        return report.batch_size, steps

    assert in_child(run) == (64, 20)


@on_linux
@pytest.mark.parametrize(
    ("cap", "environment"),
    [
        (None, {}),
        (2**50, {}),
        (500 * MIB, {"MALLOC_MMAP_THRESHOLD_": "33554432"}),
        (500 * MIB, {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=33554432"}),
    ],
)
def test_allocator_is_left_alone_without_a_binding_cap_or_on_request(cap, environment):
    def run():
        if cap:
            cap_memory(cap)
        with (
            mock.patch.dict("os.environ", environment),
            mock.patch("lightning.pytorch.utilities._memory.cleanup._glibc") as library,
        ):
            return search_then_train(Hungry(), max_trials=1)[1], library.return_value.mallopt.call_count

    assert in_child(run) == (20, 0)


@on_linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN compiles its kernels in this way on x86")
@pytest.mark.skipif(torch.__version__ < "2.2", reason="the oneDNN of torch 2.1 crashes instead of raising")
def test_training_goes_on_after_onednn_ran_out_of_memory():
    class Convolving(Limited):
        def loss(self, batch):
            import resource

            images, weight = torch.ones(len(batch), 16, 7, len(batch)), torch.ones(16, 16, 3, 3)
            if len(batch) > 40:
                torch.ones(2**60 if not torch.backends.mkldnn.enabled else 1, dtype=torch.uint8)
                self.pin = [bytearray(50_000) for _ in range(400)][-1]  # leaves room in the heap, and none for code
                cap_memory(0)
            try:
                torch.conv2d(images, weight, padding=1)
            finally:
                resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
            return super().loss(batch)

    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            report, steps = search_then_train(Convolving(10**6), mode="binsearch")
        return report.batch_size, steps, any("oneDNN ran out of memory" in str(each.message) for each in caught)

    def stays_broken():
        """The oneDNN of torch 2.16 recovers by itself."""
        with pytest.raises(RuntimeError, match="could not create a primitive"):
            Convolving(10**6).loss(torch.ones(64))
        try:
            Convolving(10**6).loss(torch.ones(37))
        except RuntimeError:
            return True
        return False

    assert in_child(run) == (38, 20, in_child(stays_broken))


@on_linux
@pytest.mark.parametrize("mode", ["power", "binsearch", "estimate"])
def test_search_stays_within_a_limit_that_would_kill(mode):
    def run():
        search_then_train(Hungry(), max_trials=1)
        cap_memory(2**40)
        total = host._process_status()["VmRSS"] + 120 * MIB
        host._system_headroom = lambda: total - host._process_status()["VmRSS"]
        return search_then_train(Hungry(), mode=mode)[0]

    report = in_child(run)
    assert 60 < max(trial.batch_size for trial in report.trials) <= 120
    # a prediction can be a sample too high. That trial runs into the reserve, and counts as failed
    best = max(trial.batch_size for trial in report.trials if trial.outcome == "passed")
    assert "predicted" in report.stop_reason or report.stop_reason == f"size {best + 1} failed"


@pytest.mark.parametrize(
    ("entry", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "900", "a/memory.current": "500"}),
        ("4:memory:/host/path", {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "500"}),
    ],
)
def test_cgroup_limit(tmp_path, monkeypatch, entry, files):
    stat = {
        f"{name.rsplit('/', 1)[0]}/memory.stat": "\n".join(
            f"{t}{i}active_file 50" for t in ("", "total_") for i in ("", "in")
        )
        for name in files
    }
    for name, text in {**files, **stat, "self/cgroup": entry, "meminfo": "MemAvailable: 7 kB"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    assert host._system_headroom() == 500


def test_estimate_bisects_where_memory_cannot_be_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_PROC", tmp_path)
    report, _ = search_then_train(Limited(41), mode="estimate", margin=0)
    assert (report.batch_size, report.trials[0].peak_memory) == (41, None)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_throughput_counts_loading_and_leaves_out_warm_up(accumulate):
    clock = [0.0]

    def collate(samples):
        clock[0] += max(len(samples), 16) / 1000
        return torch.tensor(samples)

    class Compiling(Limited):
        def on_train_batch_start(self, batch, batch_idx):
            clock[0] += len(batch) * (batch_idx < 2)

    model = Compiling(10**6, 4096, loader=lambda m: DataLoader(range(4096), m.batch_size, collate_fn=collate))
    tuner = Tuner(quiet_trainer(max_epochs=1, accumulate_grad_batches=accumulate))
    with mock.patch("lightning.pytorch.tuner._batch_size.stopwatch.perf_counter", side_effect=lambda: clock[0]):
        assert tuner.scale_batch_size(model, mode="throughput") == 16
    speeds = {trial.batch_size: round(trial.samples_per_second) for trial in tuner.batch_size_report.trials}
    assert speeds == {2: 125, 4: 250, 8: 500, 16: 1000, 32: 1000, 64: 1000}


class Padded(Limited):
    """Its memory goes with the number of tokens, and the longest sample comes last."""

    def __init__(self):
        def pad(lengths):
            return torch.ones(len(lengths), max(lengths))

        super().__init__(400, loader=lambda m: DataLoader([1, 1, 2, 2] * 200 + [50], m.batch_size, collate_fn=pad))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch.flatten(), batch_idx)


def test_varying_shapes_warn_and_worst_case_mends():
    with pytest.warns(UserWarning, match="shapes of the batches varied.*worst_case"):
        assert Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(Padded()) == 128
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*shapes of the batches")
        assert (
            Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(Padded(), worst_case=lambda n: torch.ones(n, 50)) == 8
        )
        assert Tuner(quiet_trainer(max_epochs=1)).scale_batch_size(Limited(20, 50)) == 16


def test_report_and_output(caplog):
    class Nagging(Limited):
        def on_train_start(self):
            if self.trainer.tuning:
                warnings.warn("the same again", stacklevel=1)

    finder = finder_at("on_fit_start")
    with caplog.at_level(logging.INFO), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with (
            mock.patch("gc.collect") as collect,
            mock.patch.object(logging.getLogger("lightning.pytorch"), "propagate", True),
        ):
            quiet_trainer(max_steps=1, callbacks=finder).fit(Nagging(8))
    assert collect.call_count == 2  # before the first trial and after the last
    assert [str(warning.message) for warning in caught].count("the same again") == 1
    messages = [record.getMessage() for record in {id(r): r for r in caplog.records}.values()]
    assert sum("`Trainer.fit` stopped" in message for message in messages) == 1
    assert messages.count(str(finder.report)) == 1
    assert str(finder.report).endswith("The power search stopped because size 16 failed.")

    data = json.loads(json.dumps(finder.report.to_dict()))
    assert [(t["batch_size"], t["outcome"], t["batches"]) for t in data["trials"]] == [
        (2, "passed", 3),
        (4, "passed", 3),
        (8, "passed", 3),
        (16, "out of memory", 1),
    ]
    pytest.importorskip("matplotlib").use("agg")
    _, speed = finder.report.plot().axes
    assert speed.lines[0].get_xydata().tolist() == [
        [t["batch_size"], t["samples_per_second"]] for t in data["trials"][:3]
    ]


@on_linux
@pytest.mark.parametrize("mode", ["power", "binsearch", "estimate"])
def test_room_is_left_for_the_kernels_of_shapes_that_only_training_has(mode):
    kernels = {}

    class Caching(Hungry):
        def check(self, stage, batch, fits):
            if len(batch) not in kernels:
                kernels[len(batch)] = torch.ones(12 * MIB, dtype=torch.uint8)
            super().check(stage, batch, fits)

    def run():
        search_then_train(Hungry(), max_trials=1)
        cap_memory(240 * MIB)
        return search_then_train(Caching(samples=1003), mode=mode, init_val=8)

    report, steps = in_child(run)
    assert (report.batch_size >= 64, steps) == (True, 20)
