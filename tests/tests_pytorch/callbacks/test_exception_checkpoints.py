# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import os
import signal
from unittest import mock

import pytest
import torch

from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ExactResume, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from tests_pytorch.helpers.resumed import Learner, inexact_warnings
from tests_pytorch.helpers.traced import quiet_trainer


class Failing(Learner):
    """Fails once in its sixth batch, after ``place`` has done its work."""

    def __init__(self, place=None):
        super().__init__()
        self.place = place

    def fail(self, place):
        if (place, self.trainer.fit_loop.total_batch_idx) == (self.place, 5):
            raise InterruptedError

    def on_train_start(self):
        self.trainer.optimizers[0].register_step_post_hook(lambda *_: self.fail("optimizer"))

    def on_after_backward(self):
        self.fail("backward")

    def lr_scheduler_step(self, scheduler, metric):
        self.fail("scheduler")
        scheduler.step()

    def on_train_batch_end(self, *_):
        self.fail("batch end")
        self.w.data *= 0.9

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def job(folder, model, *callbacks):
    seed_everything(0, verbose=False)
    listed = [ExactResume(), OnExceptionCheckpoint(folder), *callbacks]
    quiet_trainer(max_epochs=2, enable_checkpointing=True, callbacks=listed).fit(model, ckpt_path="last")
    return model.weight


@pytest.mark.parametrize("place", ["backward", "optimizer", "scheduler", "batch end"])
def test_checkpoint_from_an_exception_says_that_it_is_not_exact(place):
    with pytest.raises(InterruptedError):
        job("stopped", Failing(place))
    with inexact_warnings() as caught:
        job("stopped", Failing())
    assert any("is not exact" in message for message in caught)


@pytest.mark.parametrize("place", ["optimizer", "scheduler", "batch end"])
def test_last_prefers_an_earlier_checkpoint_that_is_exact(place):
    def saver():
        return ModelCheckpoint("stopped", every_n_train_steps=3, save_last=True)

    with pytest.raises(InterruptedError):
        job("stopped", Failing(place), saver())
    with pytest.warns(UserWarning, match="takes .*last.ckpt, because .*on_exception.ckpt is not exact"):
        assert job("stopped", Failing(), saver()) == job("whole", Failing())


def test_sigterm_exits_with_143():
    terminate = LambdaCallback(on_train_batch_end=lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit) as caught:
        job("stopped", Failing(), terminate)
    assert caught.value.code == 143


@pytest.mark.parametrize(("code", "kills"), [(143, False), (1, True)])
def test_rank_that_stops_for_sigterm_lets_the_first_finish_its_save(code, kills):
    observer = _ChildProcessObserver(main_pid=0, child_processes=[mock.Mock(returncode=code)])
    with mock.patch.object(observer, "_terminate_all") as terminate:
        observer._run()
    assert terminate.called == kills
