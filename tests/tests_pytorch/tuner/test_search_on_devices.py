# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Each behaviour of a device against a fake one, and again on CUDA where there is a GPU."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.tuner._trial.ranks import _Ranks
from lightning.pytorch.tuner._trial.run_state import _preserve_device_rng
from lightning.pytorch.utilities._state.rng import _RNGState
from tests_pytorch.helpers.capped import MIB, cuda_cap, needs_cpu_scaler, needs_cuda
from tests_pytorch.helpers.fake_device import FakeDevice, OnDevice
from tests_pytorch.helpers.searching import Hungry, Limited, finder_at
from tests_pytorch.helpers.traced import fit_on_ranks, quiet_trainer

MODES = ["power", "binsearch", "estimate"]


def search(model, flags=None, steps=3, **options):
    """Returns the report, after training has gone on at the size found."""
    trainer = quiet_trainer(**{"max_steps": steps, "limit_val_batches": 0, **(flags or {})})
    tuner = Tuner(trainer)
    with model.fake.in_use() if hasattr(model, "fake") else contextlib.nullcontext():
        tuner.scale_batch_size(model, **options)
    trainer.fit(model)
    return tuner.batch_size_report


@pytest.mark.parametrize(("total", "state"), [(500, 0), (500, 200), (100, 20), (2000, 100)])
def test_estimate_sees_past_the_optimizers_peak_and_beside_other_processes(total, state):
    def model():
        return OnDevice(FakeDevice((total + 64) * MIB, others=64 * MIB), state, samples=4000)

    exact, estimate = (search(model(), mode=mode) for mode in ("binsearch", "estimate"))
    assert 0.9 * exact.batch_size <= estimate.batch_size <= total - state
    assert len(estimate.trials) <= 7 < len(exact.trials)
    assert sum(not trial.passed for trial in estimate.trials) <= bool(state)  # the temporaries' segment fragments


def confirming_batches(model, **options):
    report = search(model, mode="estimate", **options)
    return report.batch_size, report.trials[-1].batches


@pytest.mark.parametrize(("steps", "max_val", "batches"), [(1, 999, 1), (3, 999, 2), (3, 40, 1), (6, 40, 4)])
def test_estimate_leaves_out_two_steps_that_repeat_one_with_room_to_spare(steps, max_val, batches):
    assert confirming_batches(OnDevice(FakeDevice(100 * MIB)), steps_per_trial=steps, max_val=max_val)[1] == batches


def test_estimate_runs_a_later_batch_with_other_shapes():
    class LongerThird(OnDevice):
        def train_dataloader(self):
            return DataLoader([torch.ones(self.batch_size, width) for width in (1, 1, 2, 1)], batch_size=None)

        def loss(self, batch):
            return super().loss(batch.flatten())

    with pytest.warns(UserWarning, match="shapes of the batches varied"):
        assert 40 <= confirming_batches(LongerThird(FakeDevice(100 * MIB)))[0] <= 50


def test_batch_that_is_left_out_is_not_timed(monkeypatch):
    """The clock moves only in a step, by a second."""
    steps = []
    monkeypatch.setattr("lightning.pytorch.tuner._batch_size.stopwatch.perf_counter", steps.__len__)
    model = OnDevice(FakeDevice(500 * MIB))
    model.on_before_backward = lambda loss: steps.append(None)
    trial = search(model, mode="estimate", max_val=100).trials[-1]
    assert (trial.batches, trial.samples_per_second) == (1, 100)


def test_estimate_repeats_a_step_whose_output_the_model_keeps():
    class Keeping(OnDevice):
        def loss(self, batch):
            loss = super().loss(batch)
            self.output = self.fake.allocate(len(batch) * MIB // 2)  # the last one lives until here
            return loss

    model = Keeping(FakeDevice(200 * MIB))
    assert 80 <= confirming_batches(model)[0] <= 100


class WithState(Limited):
    """Fits 64 samples until its optimizer has state, and 16 from then on.

    Its first gradients overflow.

    """

    def loss(self, batch):
        self.check("train", batch, 16 if self.trainer.optimizers[0].state else 64)
        return 1e36 * super().loss(batch + 100)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@needs_cpu_scaler
@pytest.mark.parametrize("steps", [1, 3])
def test_steps_that_the_scaler_skips_do_not_hide_the_optimizers_state(steps):
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert search(WithState(64), {"plugins": precision}, steps_per_trial=steps).batch_size == 16


def test_one_step_a_trial_runs_with_the_optimizers_state():
    assert search(WithState(64), steps_per_trial=1, init_val=64).batch_size == 16


@needs_cuda
@pytest.mark.parametrize("steps", [1, 3])
def test_cuda_scaler(steps):
    assert (
        search(WithState(64), {"accelerator": "cuda", "precision": "16-mixed"}, steps_per_trial=steps).batch_size == 16
    )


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


@needs_cuda
def test_cuda_cache_is_empty_at_each_vote():
    with cuda_cap(400 * MIB):
        assert max(cached_at_each_vote(Hungry(), torch.cuda.memory_reserved, accelerator="cuda")) < 100 * MIB


def test_paged_state_is_made_once_and_let_go():
    device = FakeDevice(100 * MIB)
    model = OnDevice(device, state=20)
    with device.in_use():
        assert Tuner(quiet_trainer(limit_val_batches=0)).scale_batch_size(model) == 64
    assert (model.trainer.optimizers[0].page_mng.paged_tensors, device.memory_allocated()) == ([], 0)


@needs_cuda
def test_cuda_paged_state_is_let_go():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = Limited(16)
    model.layer = torch.nn.Sequential(torch.nn.Linear(1, 512), torch.nn.Linear(512, 512))
    model.configure_optimizers = lambda: bitsandbytes.optim.PagedAdamW(model.parameters())
    assert Tuner(quiet_trainer(accelerator="cuda")).scale_batch_size(model) == 16
    assert model.trainer.optimizers[0].page_mng.paged_tensors == []


def test_workspace_of_a_first_call_is_not_taken_for_growth():
    tries = mock.Mock(return_value=True)
    with mock.patch.multiple("lightning.pytorch.tuner._batch_size.meter", _uses_cudnn_benchmark=tries):
        report = search(OnDevice(FakeDevice(500 * MIB), workspace=0.9), mode="estimate")
    assert 450 <= report.batch_size < 500
    assert all(trial.passed for trial in report.trials)


@needs_cuda
def test_cuda_benchmark_mode():
    class Convolving(Limited):
        def loss(self, batch):
            return self.layer(torch.ones(len(batch), 64, 64, 64, device=self.device)).mean()

    def size(mode):
        model = Convolving(10**9, 4000)
        model.layer = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(3)))
        with cuda_cap(1000 * MIB), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return search(model, {"accelerator": "cuda"}, mode=mode).batch_size

    assert size("estimate") >= 0.8 * size("binsearch")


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


@needs_cuda
def test_cuda_index_limit():
    class Padding(Limited):
        def loss(self, batch):
            rows = torch.zeros(1, 1, 1, 1, device=self.device).expand(len(batch), 2**4, 2**12, 2**12)
            torch.nn.functional.pad(rows.to(torch.float16), (1, 1, 1, 1), mode="reflect")
            return super().loss(batch)

    assert search(Padding(10**9), {"accelerator": "cuda"}).batch_size < 1000


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_compiled_trials_keep_static_shapes(accelerator):
    inputs = []

    def backend(graph, examples):
        inputs.extend(examples)
        return graph

    torch._dynamo.reset()
    model = Limited(16)
    model.layer = torch.compile(torch.nn.Sequential(model.layer), backend=backend)
    Tuner(quiet_trainer(limit_val_batches=0, accelerator=accelerator)).scale_batch_size(
        model, mode="estimate", max_val=16
    )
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


@needs_cuda
def test_cuda_rnn_dropout_is_as_without_a_search():
    class Recurrent(Limited):
        def loss(self, batch):
            return self.layer(batch.float().reshape(1, -1, 1))[0].mean()

    def weights(*callbacks):
        seed_everything(0)
        model = Recurrent(8, 64, 8)
        model.layer = torch.nn.LSTM(1, 8, 2, dropout=0.5)
        quiet_trainer(accelerator="cuda", max_epochs=1, callbacks=list(callbacks)).fit(model)
        return [parameter.tolist() for parameter in model.parameters()]

    assert weights(finder_at("on_train_batch_end", lambda trainer: trainer.global_step == 2)) == weights()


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


@needs_cuda
@pytest.mark.parametrize("mode", MODES)
def test_cuda_with_a_memory_fraction(mode):
    with cuda_cap(400 * MIB):
        assert 256 <= search(Hungry(), {"accelerator": "cuda"}, steps=20, mode=mode).batch_size < 400
