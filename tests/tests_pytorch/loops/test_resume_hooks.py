# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Hooks that count on an epoch's batches, when those ran before the checkpoint was saved."""

import pytest
import torch

from lightning.pytorch.callbacks import Callback, LambdaCallback, ModelCheckpoint
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer


class Collecting(TracedModel):
    def on_train_epoch_start(self):
        self.outputs = []

    def training_step(self, batch, batch_idx):
        self.outputs.append(super().training_step(batch, batch_idx))
        return self.outputs[-1]

    def on_train_epoch_end(self):
        self.events.append(("end", self.current_epoch, len(torch.stack(self.outputs))))


class Averaging(Callback):
    def on_validation_end(self, trainer, model):
        self.mean = sum(model.outputs) / len(model.outputs)

    on_train_epoch_end = on_validation_end


def saving(tmp_path, *callbacks, **options):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **options)
    return quiet_trainer(max_epochs=2, enable_checkpointing=True, callbacks=[saver, *callbacks])


def test_hooks_that_miss_the_epochs_batches_warn_and_the_others_run(tmp_path):
    saving(tmp_path, every_n_train_steps=8).fit(Collecting())
    model, ended = Collecting(), []
    note = LambdaCallback(on_train_epoch_end=lambda trainer, _: ended.append(trainer.current_epoch))
    with pytest.warns(UserWarning, match="raised AttributeError.*training goes on") as caught:
        quiet_trainer(max_epochs=2, callbacks=[Averaging(), note]).fit(model, ckpt_path=tmp_path / "step=8.ckpt")
    assert [str(w.message).split("`")[1] for w in caught if "goes on" in str(w.message)] == [
        "Averaging.on_validation_end",
        "Averaging.on_train_epoch_end",
        "Collecting.on_train_epoch_end",
    ]
    assert (ended, model.events[-1]) == ([0, 1], ("end", 1, 8))


def test_error_after_a_batch_has_run_is_raised(tmp_path):
    saving(tmp_path, every_n_train_steps=7).fit(TracedModel())
    with pytest.raises(ZeroDivisionError):
        saving(tmp_path, LambdaCallback(on_train_epoch_end=lambda *_: 1 / 0)).fit(
            TracedModel(), ckpt_path=tmp_path / "step=7.ckpt"
        )


def test_epoch_that_was_cut_short_is_announced_again(tmp_path):
    stop = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step == 2))
    saving(tmp_path, stop).fit(Collecting())
    model = Collecting()
    quiet_trainer(max_epochs=2).fit(model, ckpt_path=tmp_path / "step=2.ckpt")
    assert [event for event in model.events if event[0] == "end"] == [("end", 0, 6), ("end", 1, 8)]
