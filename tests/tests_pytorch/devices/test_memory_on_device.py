# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Running out of memory does not end a run, and until then the fork costs the device nothing."""

from unittest import mock

import pytest
import torch
from torch import nn

from lightning.pytorch.callbacks import ExactResume, LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loops._micro_batches.offload import _Offload
from lightning.pytorch.utilities import MicroBatchWarning
from lightning.pytorch.utilities._state.copies import _ArrayCopy
from tests_pytorch.helpers.activations import ROOMY, Spread, images
from tests_pytorch.helpers.capped import MIB, on_linux
from tests_pytorch.helpers.devices import DEVICE, PRECISIONS, needs_accelerator, only_on
from tests_pytorch.helpers.traced import quiet_trainer
from tests_pytorch.helpers.wide import BYTES_PER_SAMPLE, ROOM_FOR_FIVE, Ballast, Wide, assert_same_training, fit

pytestmark = [
    pytest.mark.device,
    on_linux,
    pytest.mark.filterwarnings("error::lightning.pytorch.utilities.MicroBatchWarning"),
]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("size", [4, "auto"])
def test_micro_batches_under_a_cap(precision, size):
    def run():
        with pytest.raises(RuntimeError, match="memory"):
            fit(Wide(BYTES_PER_SAMPLE), precision)
        return fit(Wide(BYTES_PER_SAMPLE), precision, micro_batch_size=size).weights.tolist()

    expected = fit(Wide(), precision)
    assert_same_training(DEVICE.run_capped(ROOM_FOR_FIVE, run), expected, 1e-4 if precision == "32-true" else 0.03)


@only_on("cpu", "cuda")
def test_micro_batches_with_a_compiled_model():
    torch._dynamo.reset()
    model = Wide()
    options = {"mode": "reduce-overhead"} if DEVICE.name == "cuda" else {"backend": "aot_eager"}  # CUDA graphs
    model.net = torch.compile(model.net, **options)
    assert_same_training(fit(model, micro_batch_size=4).weights, fit(Wide()))


def test_logged_values_outlast_a_micro_batch_that_overwrites_them():
    class Graphed(Wide):
        """Logs a value that lies in one place for all micro-batches, as the output of a CUDA graph does."""

        def training_step(self, batch):
            output = outputs.setdefault("target", torch.zeros((), device=self.device))
            self.log("target", output.copy_(batch[1].mean()), on_step=False, on_epoch=True)
            return super().training_step(batch)

    outputs = {}
    model = fit(Graphed(), micro_batch_size=4, max_epochs=1)
    assert float(model.trainer.callback_metrics["target"]) == pytest.approx(float(model.data.tensors[1].mean()), 1e-4)


@pytest.mark.parametrize("has_blocks", [False, True])
def test_batch_that_stays_whole_under_a_cap(has_blocks):
    def run(size):
        model = Spread(ROOMY, has_blocks, layers=60)
        torch.manual_seed(0)
        quiet_trainer(micro_batch_size=size, max_epochs=1).fit(model, images(2, rows=8192))
        return model.weights

    def capped():
        with pytest.raises(RuntimeError, match="memory"):
            run(None)
        return run("auto")

    expected = run(None)
    assert DEVICE.run_capped(100 * MIB, capped) == expected


class Remembering(Wide):
    """Holds 16 MiB in a way that ``kind`` names."""

    def __init__(self, kind, ballast=0, samples=512):
        super().__init__(ballast, samples=samples)
        self.kind = kind
        for index in range(4):
            self.register_buffer(f"bank{index}", torch.zeros(MIB))

    def training_step(self, batch):
        total = batch[1].sum()
        for name, bank in list(self.named_buffers()):
            if self.kind == "written":
                bank[:8].add_(total)
            elif self.kind == "written unseen":
                bank.data[:8].add_(total)
            elif self.kind == "replaced":
                setattr(self, name, bank + total)
        del bank
        return super().training_step(batch)


KINDS = ["constant", "written", "written unseen", "replaced"]


@needs_accelerator
@pytest.mark.parametrize("kind", KINDS)
def test_auto_peaks_as_a_plain_run_does(kind):
    def peak(**flags):
        model = Remembering(kind, ballast=MIB // 8)
        return DEVICE.peak_memory(lambda: fit(model, max_steps=2, accumulate_grad_batches=8, **flags))

    held = 16 * MIB if kind == "replaced" else 0  # until the first forward pass has ended
    assert peak(micro_batch_size="auto", callbacks=[ExactResume()]) < 1.02 * peak() + held


class Collecting(BoringModel):
    """Keeps the outputs of one kind of step until its epoch ends."""

    def __init__(self, stage):
        super().__init__()
        self.layer = nn.Linear(32, 8192)
        self.stage = stage
        self.outputs = []

    def step(self, batch):
        output = self(batch)
        if self.trainer.state.stage == self.stage:
            self.outputs.append(output.detach())
        return self.loss(output)

    def on_train_epoch_end(self):
        self.outputs.clear()


@needs_accelerator
@pytest.mark.parametrize("stage", ["train", "validate"])
def test_outputs_that_a_hook_has_dropped_leave_the_device(stage):
    def peak(**flags):
        trainer = quiet_trainer(max_epochs=3, limit_val_batches=1.0, **flags)
        return DEVICE.peak_memory(lambda: trainer.fit(Collecting(stage)))

    assert peak(micro_batch_size="auto") < 1.02 * peak()


@needs_accelerator
@pytest.mark.parametrize("interval", [1.0, 2])
def test_validation_does_not_hold_a_queue_that_training_replaces(interval):
    class Queued(BoringModel):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(MIB))

        def training_step(self, batch):
            self.queue = torch.cat([self.queue[32:], batch[0]])
            return self.step(batch)

    def peak(**flags):
        trainer = quiet_trainer(max_epochs=2, limit_val_batches=2, val_check_interval=interval, **flags)
        return DEVICE.peak_memory(lambda: trainer.fit(Queued()))

    assert peak(micro_batch_size="auto") < 1.02 * peak()


@needs_accelerator
def test_earlier_batches_of_a_window_leave_the_device_with_a_batch_hook_too():
    def peak(**flags):
        model = Spread(ROOMY, layers=2)
        hook = LambdaCallback(on_train_batch_start=lambda *_: None)
        trainer = quiet_trainer(max_steps=1, accumulate_grad_batches=16, callbacks=[hook], **flags)
        return DEVICE.peak_memory(lambda: trainer.fit(model, images(16)))

    assert peak(micro_batch_size="auto") < 1.02 * peak()


@only_on("sim")
def test_queue_that_the_step_replaces_fits_where_a_plain_run_does():
    def run(**flags):
        model = fit(Remembering("replaced", ballast=2 * MIB), max_steps=2, accumulate_grad_batches=1, **flags)
        return model.weights.tolist(), model.bank0[0].item()

    room = DEVICE.peak_memory(run) + MIB
    assert DEVICE.run_capped(room, lambda: run(micro_batch_size="whole")) == run()


@pytest.mark.parametrize("kind", KINDS[1:])
def test_large_buffers_are_restored_for_a_window_that_runs_again(kind):
    class Failing(Remembering):
        def training_step(self, batch):
            loss = super().training_step(batch) + self.bank0[0] * self.net[0].bias.sum() / 1000
            if self.trainer.fit_loop.total_batch_idx == 10 and next(failures, False):
                loss.register_hook(lambda _: torch.empty(2**50, dtype=torch.uint8, device=self.device))
            return loss

    def outcome(**flags):
        model = fit(Failing(kind), max_steps=3, accumulate_grad_batches=4, **flags)
        return model.weights.tolist(), model.bank3[:9].tolist()

    failures = iter([True])
    with mock.patch("lightning.pytorch.loops._micro_batches.auto._AutoRunner._remove_cause", return_value=True):
        found = outcome(micro_batch_size="whole")
    assert (found, list(failures)) == (outcome(), [])


@only_on("sim")
def test_constant_buffers_stop_being_copied():
    class Waiting(Remembering):
        def on_train_batch_end(self, *_):
            DEVICE.module.synchronize()  # a real device finishes its copies unasked
            moved.append(DEVICE.counters.bytes_to_host)

    moved = []
    fit(Waiting("constant"), max_steps=5, micro_batch_size="auto")
    assert moved[-1] - moved[-4] < MIB


def test_copy_that_does_not_fit_does_not_end_the_run():
    def refuse_large_copies(tensor, *args, **kwargs):
        if tensor.numel() == MIB and (DEVICE.name == "cpu" or kwargs.get("non_blocking")):
            refused.append(tensor.shape)
            raise RuntimeError("CUDA error: out of memory")
        return original(tensor, *args, **kwargs)

    refused = []
    name = "clone" if DEVICE.name == "cpu" else "to"
    original = getattr(torch.Tensor, name)
    with mock.patch.object(torch.Tensor, name, refuse_large_copies):
        found = fit(Remembering("written"), micro_batch_size="auto", max_steps=2)
    assert refused
    assert torch.equal(found.weights, fit(Remembering("written"), max_steps=2).weights)


@needs_accelerator
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "flags", [{"micro_batch_size": "auto"}, {"callbacks": [ExactResume()], "micro_batch_size": "auto"}]
)
def test_auto_waits_for_the_device_as_often_as_a_plain_run(kind, flags):
    def waits(steps, **flags):
        model = Remembering(kind)
        model.errors.update = lambda _: None  # its list is copied as `fit` ends, which is no part of a step
        return DEVICE.synchronizations(lambda: fit(model, max_steps=steps, **flags))

    assert waits(8, **flags) - waits(2, **flags) == waits(8) - waits(2)


@needs_accelerator
@pytest.mark.parametrize("size", [None, "auto"])
def test_step_that_asks_for_nothing_waits_for_nothing(size):
    """Nor does it on stock."""

    def waits(steps):
        trainer = quiet_trainer(micro_batch_size=size, max_steps=steps)
        model = Spread(ROOMY, has_blocks=True, layers=2)
        return DEVICE.synchronizations(lambda: trainer.fit(model, images(8)))

    assert waits(8) == waits(2)


@needs_accelerator
def test_recomputing_and_offloading_wait_for_nothing():
    def waits(steps):
        trainer = quiet_trainer(micro_batch_size="whole", max_steps=steps)
        model = Spread(8, has_blocks=True)
        return DEVICE.synchronizations(lambda: trainer.fit(model, images(6)))

    assert waits(6) == waits(3)


@only_on("sim")
def test_pinned_memory_stays_within_the_budget_for_any_shapes(tmp_path):
    DEVICE.empty_pinned_cache()
    before = DEVICE.counters.pinned
    offload = _Offload(torch.device("sim:0"), str(tmp_path), 1)
    offload._budget = 32 * MIB
    for size in (5 * MIB, MIB, 3 * MIB, 11 * MIB, MIB // 3, 5 * MIB):
        with offload.applied():
            value = torch.ones(1, device="sim", requires_grad=True)
            for _ in range(5):
                value = Ballast.apply(value, size)
            value.sum().backward()
    assert DEVICE.counters.pinned - before <= 32 * MIB
    assert offload.moved_bytes >= 10 * MIB


def test_mps_neither_offloads_nor_copies_to_the_host(tmp_path):
    assert not _Offload(torch.device("mps"), str(tmp_path), 1).is_usable
    target = torch.ones(4)
    with (
        mock.patch.object(torch.Tensor, "device", torch.device("mps")),
        mock.patch.object(torch.Tensor, "to") as to,
        mock.patch.object(torch.Tensor, "copy_") as copy,
    ):
        saved = _ArrayCopy(target)
        target.add_(1)
        saved.restore()
    assert (to.called, copy.call_args.kwargs) == (False, {"non_blocking": False})


class Spreading(Wide):
    """Couples its samples by a term that is too small to show at TF32's precision."""

    def training_step(self, batch):
        prediction = self(batch[0])
        return nn.functional.mse_loss(prediction, batch[1]) + 0.003 * (1 - prediction.std()).relu()


@pytest.mark.filterwarnings("default::lightning.pytorch.utilities.MicroBatchWarning")
def test_check_is_as_strict_on_each_device():
    with pytest.warns(MicroBatchWarning, match="whole batch"):
        fit(Spreading(), max_steps=1, micro_batch_size=4)


@pytest.mark.parametrize("is_new_api", [False, True])
def test_tf32_is_off_during_the_check_alone(is_new_api):
    def read():
        if is_new_api:
            return matmul.fp32_precision == "tf32", torch.backends.cudnn.conv.fp32_precision == "tf32"
        return matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    matmul = torch.backends.cuda.matmul
    if is_new_api and not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("needs torch 2.9")
    seen = []
    model = Wide()
    model.net.register_forward_hook(lambda *_: seen.append(read()))
    setattr(matmul, *(("fp32_precision", "tf32") if is_new_api else ("allow_tf32", True)))
    try:
        fit(model, max_steps=1, accumulate_grad_batches=1, micro_batch_size=4)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (set(seen[:-4]), seen[-4:]) == ({(False, False)}, [(True, True)] * 4)


def test_out_of_memory_on_a_mig_slice():
    class Sliced(Wide):
        def training_step(self, batch):
            if len(batch[0]) > 8:
                raise RuntimeError(
                    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":1154'
                )
            return super().training_step(batch)

    assert_same_training(fit(Sliced(), micro_batch_size="auto").weights, fit(Wide()))
