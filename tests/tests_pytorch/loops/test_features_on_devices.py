# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Exact resumes and micro-batches with the device as a parameter, so that each body also runs without a GPU."""

import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import ExactResume, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.activations import Spread, images
from tests_pytorch.helpers.capped import needs_cpu_scaler, needs_cuda, on_linux
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.traced import quiet_trainer

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
PRECISIONS = ["32-true", "bf16-mixed", pytest.param("16-mixed", marks=needs_cpu_scaler)]


class Net(LightningModule):
    """Its last rank runs out of memory in the backward pass of more than ``fits`` samples."""

    def __init__(self, dropout=0.0, fits=16, stop_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 1))
        self.data = TensorDataset(torch.randn(96, 8), torch.randn(96, 1))
        self.initial = self.weights
        self.mean = MeanMetric()
        self.fits = fits
        self.stop_at = stop_at
        self.predictions = []

    @property
    def weights(self):
        return torch.cat([parameter.detach().cpu().flatten() for parameter in self.parameters()])

    def on_train_batch_start(self, *_):
        if self.trainer.fit_loop.total_batch_idx == self.stop_at:
            signal.raise_signal(signal.SIGTERM)

    def training_step(self, batch):
        prediction = self.net(batch[0])
        if len(prediction) > self.fits and self.global_rank == self.trainer.world_size - 1:
            prediction.register_hook(run_out_of_memory)
        errors = (prediction.float() - batch[1]).square()
        self.mean.update(errors.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return {"loss": errors.mean(), "prediction": prediction.detach()}

    def on_train_batch_end(self, outputs, *_):
        self.predictions += outputs["prediction"].flatten().tolist()

    def train_dataloader(self):
        return DataLoader(self.data, 16, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def run_out_of_memory(_):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory.")


def fit(model, device, precision="32-true", ranks=None, seed=0, ckpt_path=None, **flags):
    seed_everything(seed, verbose=False)
    if precision == "16-mixed":  # the Trainer would take bfloat16 on a CPU, and with it no scaler
        flags["plugins"] = MixedPrecision(precision, device, torch.amp.GradScaler(device, init_scale=256))
    else:
        flags["precision"] = precision
    if ranks is not None:
        flags.update(devices=ranks, strategy=DDPStrategy())
    quiet_trainer(accelerator=device, max_epochs=2, accumulate_grad_batches=2, **flags).fit(model, ckpt_path=ckpt_path)
    return model


def assert_same_training(found, expected, tolerance):
    update = expected.weights - expected.initial
    assert (found.weights - expected.weights).norm() <= tolerance * update.norm()
    assert found.predictions == pytest.approx(expected.predictions, abs=tolerance)


def check_exact_resume(device, precision="32-true", micro_batch_size=None, ranks=None):
    """Stops inside an accumulation window of the second epoch."""

    def run(seed, stop_at=None, ckpt_path=None):
        model = Net(dropout=0.5, fits=16 if micro_batch_size is None else 4, stop_at=stop_at)
        callbacks = [ExactResume(), OnExceptionCheckpoint(".", f"stop{stop_at}")]
        flags = {"callbacks": callbacks, "enable_checkpointing": True, "micro_batch_size": micro_batch_size}
        fit(model, device, precision, ranks, seed, ckpt_path, **flags)
        return model.weights.tolist(), float(model.trainer.callback_metrics["mean"])

    stop_at = 6 // (ranks or 1)
    expected = run(seed=0)
    with pytest.raises(SystemExit):
        run(seed=0, stop_at=stop_at)
    assert run(seed=1, ckpt_path=f"stop{stop_at}.ckpt") == expected


@on_each_device
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("micro_batch_size", [None, "auto"])
def test_exact_resume(device, precision, micro_batch_size):
    check_exact_resume(device, precision, micro_batch_size)


@on_each_device
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("size", [4, "auto"])
def test_micro_batches_with_mixed_precision(device, precision, size):
    found = fit(Net(fits=4), device, precision, micro_batch_size=size)
    assert_same_training(found, fit(Net(), device, precision), 1e-4 if precision == "32-true" else 0.03)


@on_each_device
@pytest.mark.parametrize("size", [4, "auto"])
def test_micro_batches_with_a_compiled_model(device, size):
    torch._dynamo.reset()
    model = Net(fits=4)
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}  # CUDA graphs
    model.net = torch.compile(model.net, **options)
    assert_same_training(fit(model, device, micro_batch_size=size), fit(Net(), device), 1e-4)


def check_ddp(device, ranks, _):
    for precision in ("32-true", "bf16-mixed"):
        expected = fit(Net(), device, precision, ranks)
        for size in (4, "auto"):
            found = fit(Net(fits=4), device, precision, ranks, micro_batch_size=size)
            assert_same_training(found, expected, 1e-4 if precision == "32-true" else 0.03)
    check_exact_resume(device, micro_batch_size="auto", ranks=ranks)
    return found.weights.tolist()


@on_linux
@on_each_device
def test_micro_batches_and_exact_resume_under_ddp(device):
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    weights = on_ranks(ranks, partial(check_ddp, device, ranks), start_method="spawn")
    assert weights[0] == weights[-1]


def test_resumed_run_goes_on_offloading(tmp_path):
    def run(ckpt_path=None):
        model = Spread(8)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        flags = {"callbacks": [ExactResume(), saver], "enable_checkpointing": True, "limit_val_batches": 0}
        trainer = quiet_trainer(micro_batch_size="whole", max_epochs=1, **flags)
        trainer.fit(model, images(4), ckpt_path=ckpt_path)
        return model.weights, trainer._micro_batches._states["train"].retries

    assert run() == run(tmp_path / "step=2.ckpt")
