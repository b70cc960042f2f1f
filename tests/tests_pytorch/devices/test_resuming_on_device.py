# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Exact resumes and checkpoints, on one device and on ranks."""

from functools import partial
from unittest import mock

import pytest
import torch

from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    ExactResume,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from tests_pytorch.helpers.activations import Spread, images
from tests_pytorch.helpers.capped import MIB, on_linux
from tests_pytorch.helpers.devices import DEVICE, PRECISIONS, needs_accelerator
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.traced import quiet_trainer
from tests_pytorch.helpers.wide import BYTES_PER_SAMPLE, ROOM_FOR_FIVE, Wide, assert_same_training, fit

pytestmark = [pytest.mark.device, on_linux]


def check_exact_resume(precision="32-true", micro_batch_size=None, ranks=None):
    """Stops inside an accumulation window of the second epoch."""

    def run(seed, stop_at=None, ckpt_path=None):
        model = Wide(BYTES_PER_SAMPLE * (micro_batch_size is not None), dropout=0.5, stop_at=stop_at)
        callbacks = [ExactResume(), OnExceptionCheckpoint(".", f"stop{stop_at}")]
        flags = {"callbacks": callbacks, "enable_checkpointing": True, "micro_batch_size": micro_batch_size}
        fit(model, precision, seed, ckpt_path, ranks=ranks, **flags)
        return model.weights.tolist(), float(model.trainer.callback_metrics["mean"])

    stop_at = 6 // (ranks or 1)
    expected = run(seed=0)
    with pytest.raises(SystemExit):
        run(seed=0, stop_at=stop_at)
    assert run(seed=1, ckpt_path=f"stop{stop_at}.ckpt") == expected


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("micro_batch_size", [None, "auto"])
def test_exact_resume(precision, micro_batch_size):
    fit(Wide(), precision, max_steps=1)  # so that the cap does not count what the first run loads
    DEVICE.run_capped(ROOM_FOR_FIVE, partial(check_exact_resume, precision, micro_batch_size))


def test_checkpoint_from_after_fit_resumes_with_its_metrics_on_the_device():
    flags = {"accumulate_grad_batches": 1, "callbacks": [ExactResume()]}
    expected = fit(Wide(), max_steps=5, **flags).errors.compute().tolist()
    fit(Wide(), max_steps=3, **flags).trainer.save_checkpoint("after.ckpt")
    assert fit(Wide(), ckpt_path="after.ckpt", max_steps=5, **flags).errors.compute().tolist() == expected


@needs_accelerator
def test_list_that_a_metric_keeps_on_the_host_stays_there():
    def run(**flags):
        model = Wide()
        model.errors.compute_on_cpu = True
        check = LambdaCallback(
            on_train_batch_start=lambda *_: devices.update(v.device.type for v in model.errors.value)
        )
        saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
        fit(model, max_steps=2, callbacks=[ExactResume(), saver, check], enable_checkpointing=True, **flags)

    devices = set()
    run()
    run(ckpt_path="step=1.ckpt")
    assert devices == {"cpu"}


def test_resumed_run_goes_on_offloading(tmp_path):
    def run(ckpt_path=None):
        model = Spread(8)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        flags = {"callbacks": [ExactResume(), saver], "enable_checkpointing": True, "limit_val_batches": 0}
        trainer = quiet_trainer(micro_batch_size="whole", max_epochs=1, **flags)
        trainer.fit(model, images(4), ckpt_path=ckpt_path)
        return model.weights, trainer._micro_batches._states["train"].retries

    assert run() == run(tmp_path / "step=2.ckpt")


def new_group(*_, **__):
    raise RuntimeError("gloo cannot connect")


def train_search_and_resume(_):
    def under_the_cap():
        for size in (4, "auto"):
            assert_same_training(fit(Wide(BYTES_PER_SAMPLE), ranks=ranks, micro_batch_size=size).weights, expected)
        check_exact_resume(micro_batch_size="auto", ranks=ranks)
        return fit(Wide(BYTES_PER_SAMPLE), ranks=ranks, callbacks=[BatchSizeFinder(margin=0)]).batch_size

    ranks = DEVICE.ranks
    expected = fit(Wide(), ranks=ranks)
    with mock.patch("torch.distributed.new_group", new_group), DEVICE.capped(ROOM_FOR_FIVE):
        return under_the_cap()


def test_micro_batches_search_and_exact_resume_under_ddp():
    assert on_ranks(DEVICE.ranks, train_search_and_resume) == [4] * DEVICE.ranks


def save_an_open_window(_):
    def save(trainer, *_):
        peaks.append(DEVICE.peak_memory(lambda: trainer.save_checkpoint("window.ckpt")))

    peaks = []
    model = Wide()
    model.table = torch.nn.Parameter(torch.zeros(8 * MIB))
    model.net.register_forward_hook(lambda _, __, output: output + model.table[model.global_rank])
    fit(model, ranks=DEVICE.ranks, max_steps=1, callbacks=[ExactResume(), LambdaCallback(on_train_batch_end=save)])
    return peaks[0]


@needs_accelerator
def test_gradients_of_an_open_window_do_not_pile_up_on_a_device():
    assert max(on_ranks(DEVICE.ranks, save_an_open_window)) < 12 * MIB  # each rank has 32 MiB of them
