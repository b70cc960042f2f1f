# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The search against what the simulated device lacks: a cache that fragments, other processes, and spilling."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.tuner._trial.ranks import _Ranks
from lightning.pytorch.tuner._trial.run_state import _preserve_device_rng
from lightning.pytorch.utilities._state.rng import _RNGState
from tests_pytorch.helpers.capped import MIB, needs_cpu_scaler
from tests_pytorch.helpers.fake_device import FakeDevice, OnDevice
from tests_pytorch.helpers.searching import Limited, WithState, search
from tests_pytorch.helpers.traced import fit_on_ranks, quiet_trainer

pytestmark = pytest.mark.long

MODES = ["power", "binsearch", "estimate"]


@pytest.mark.parametrize(("total", "state"), [(500, 0), (500, 200), (100, 20), (2000, 100)])
def test_estimate_sees_past_the_optimizers_peak_and_beside_other_processes(total, state):
    def model():
        return OnDevice(FakeDevice((total + 64) * MIB, others=64 * MIB), state, samples=4000)

    exact, estimate = (search(model(), mode=mode) for mode in ("binsearch", "estimate"))
    assert 0.9 * exact.batch_size <= estimate.batch_size <= total - state
    assert len(estimate.trials) <= 7 < len(exact.trials)
    assert sum(not trial.passed for trial in estimate.trials) <= bool(state)  # the temporaries' segment fragments


def test_estimate_repeats_a_step_whose_cached_blocks_leave_no_room_to_spare():
    assert search(OnDevice(FakeDevice(100 * MIB)), mode="estimate", steps_per_trial=3).trials[-1].batches == 2


def test_batch_that_is_left_out_is_not_timed(monkeypatch):
    """The clock moves only in a step, by a second."""
    steps = []
    monkeypatch.setattr("lightning.pytorch.tuner._batch_size.stopwatch.perf_counter", steps.__len__)
    model = OnDevice(FakeDevice(500 * MIB))
    model.on_before_backward = lambda loss: steps.append(None)
    trial = search(model, mode="estimate", max_val=100).trials[-1]
    assert (trial.batches, trial.samples_per_second) == (1, 100)


@needs_cpu_scaler
@pytest.mark.parametrize("steps", [1, 3])
def test_steps_that_the_scaler_skips_do_not_hide_the_optimizers_state(steps):
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert search(WithState(64), {"plugins": precision}, steps_per_trial=steps).batch_size == 16


def test_one_step_a_trial_runs_with_the_optimizers_state():
    assert search(WithState(64), steps_per_trial=1, init_val=64).batch_size == 16


def cached_at_each_vote(model, cached, **flags):
    found, vote = [], _Ranks.vote

    def spy(self, attempt):
        return vote(self, lambda: (attempt(), found.append(cached()))[0])

    with mock.patch.object(_Ranks, "vote", spy):
        search(model, flags)
    return found


def test_cache_is_empty_at_each_vote():
    device = FakeDevice(100 * MIB)
    assert cached_at_each_vote(OnDevice(device), device.memory_reserved) == [0] * 7


def test_paged_state_is_made_once_and_let_go():
    device = FakeDevice(100 * MIB)
    model = OnDevice(device, state=20)
    with device.in_use():
        assert Tuner(quiet_trainer(limit_val_batches=0)).scale_batch_size(model) == 64
    assert (model.trainer.optimizers[0].page_mng.paged_tensors, device.memory_allocated()) == ([], 0)


def test_workspace_of_a_first_call_is_not_taken_for_growth():
    tries = mock.Mock(return_value=True)
    with mock.patch.multiple("lightning.pytorch.tuner._batch_size.meter", _uses_cudnn_benchmark=tries):
        report = search(OnDevice(FakeDevice(500 * MIB), workspace=0.9), mode="estimate")
    assert 450 <= report.batch_size < 500
    assert all(trial.passed for trial in report.trials)


@pytest.mark.parametrize("mode", MODES)
def test_allocator_without_statistics(mode):
    report = search(OnDevice(FakeDevice(64 * MIB, has_statistics=False)), mode=mode, margin=0)
    assert (report.batch_size, report.trials[0].peak_memory) == (64, None)


@pytest.mark.parametrize("mode", [*MODES, "throughput"])
@pytest.mark.parametrize("state", [0, 40])
def test_device_that_spills_to_the_host_is_not_overrun(mode, state):
    device = FakeDevice(100 * MIB, spills=True)
    # every batch takes equally long, so the largest size is the fastest
    with mock.patch("lightning.pytorch.tuner._batch_size.stopwatch.perf_counter", side_effect=itertools.count()):
        report = search(OnDevice(device, state), mode=mode)
    assert max(trial.peak_memory for trial in report.trials) <= 100 * MIB
    assert report.batch_size >= (100 - state) * (0.5 if mode in ("power", "throughput") else 0.85)


def test_start_that_spills_comes_down():
    assert search(OnDevice(FakeDevice(100 * MIB, spills=True)), init_val=256).batch_size == 64


@pytest.mark.parametrize(
    "message",
    [
        "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, but got false.",
        "input tensor must fit into 32-bit index math",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
        "unable to write to file </torch_4021_1187_0>: No space left on device (28)",
    ],
)
def test_error_that_depends_on_the_size_bounds_the_search(message):
    class Failing(Limited):
        def check(self, stage, batch, fits):
            if len(batch) > fits:
                raise RuntimeError(message)

    assert search(Failing(8)).batch_size == 8


def test_compiled_trials_keep_static_shapes():
    inputs = []

    def backend(graph, examples):
        inputs.extend(examples)
        return graph

    torch._dynamo.reset()
    model = Limited(16)
    model.layer = torch.compile(torch.nn.Sequential(model.layer), backend=backend)
    Tuner(quiet_trainer(limit_val_batches=0)).scale_batch_size(model, mode="estimate", max_val=16)
    assert not any(isinstance(value, torch.SymInt) for value in inputs)
    assert {2, 4, 16} <= {len(value) for value in inputs}


def test_trials_neither_move_nor_reseed_cudnns_dropout():
    class Generator:
        """Has no ``set_state``, after which CUDA's would have cuDNN seed its dropout anew."""

        state = [0]

        def graphsafe_get_state(self):
            return self.state

        def graphsafe_set_state(self, state):
            self.state = state

        def clone_state(self):
            return list(self.state)

    generator, rnn = Generator(), torch.nn.LSTM(2, 2, 2, dropout=0.5)
    trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("cuda:0")), lightning_module=rnn)
    with mock.patch("torch.cuda.default_generators", [generator]), _preserve_device_rng(trainer):
        generator.state[0] += 4
        assert rnn.dropout == 0
    assert (generator.state, rnn.dropout) == ([0], 0.5)


def test_mps_state_is_read_as_torch_2_1_asks():
    states = []
    with mock.patch.multiple(torch.mps, get_rng_state=lambda: torch.ones(1), set_rng_state=states.append):
        _RNGState(torch.device("mps", 0)).restore()
    assert states == [1]


@pytest.mark.parametrize(("as_views", "blocks"), [(False, 8), (True, 1)])
def test_gradients_that_are_views_of_buckets_take_no_second_copy(tmp_path, as_views, blocks):
    class Deep(Limited):
        def on_before_optimizer_step(self, _):
            if self.trainer.tuning:
                self.blocks = len({parameter.grad.untyped_storage().data_ptr() for parameter in self.parameters()})

    model = Deep(8)
    model.layer = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(4)))
    strategy = DDPStrategy(start_method="fork", gradient_as_bucket_view=as_views)
    ranks = fit_on_ranks(
        model, tmp_path, names=["blocks"], callbacks=[BatchSizeFinder()], strategy=strategy, max_steps=2
    )
    assert [rank["blocks"] for rank in ranks] == [blocks] * 2
