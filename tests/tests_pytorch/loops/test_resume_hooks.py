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
from torch.utils.data import DataLoader

from lightning.pytorch.callbacks import Callback, LambdaCallback, ModelCheckpoint
from tests_pytorch.helpers.traced import Stream, TracedModel, quiet_trainer


class Collecting(TracedModel):
    def on_train_epoch_start(self):
        self.outputs = []

    def training_step(self, batch, batch_idx):
        self.outputs.append(super().training_step(batch, batch_idx))
        return self.outputs[-1]

    def on_train_epoch_end(self):
        self.events.append(("end", self.current_epoch, len(torch.stack(self.outputs))))


class Averaging(Callback):
    def on_validation_start(self, trainer, model):
        self.mean = sum(model.outputs) / len(model.outputs)

    on_train_epoch_end = on_validation_start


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
        "Averaging.on_validation_start",
        "Averaging.on_train_epoch_end",
        "Collecting.on_train_epoch_end",
    ]
    assert (ended, model.events[-1]) == ([0, 1], ("end", 1, 8))


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_validation_end"])
def test_error_from_a_hook_that_has_had_its_batches_is_raised(tmp_path, hook):
    def guard(*_):
        raise ValueError("the validation loss is NaN")

    saving(tmp_path, every_n_train_steps=8).fit(TracedModel())
    with pytest.raises(ValueError, match="is NaN"):
        saving(tmp_path, LambdaCallback(**{hook: guard})).fit(TracedModel(), ckpt_path=tmp_path / "step=8.ckpt")


def test_error_after_a_batch_has_run_is_raised(tmp_path):
    saving(tmp_path, every_n_train_steps=7).fit(TracedModel())
    with pytest.raises(ZeroDivisionError):
        saving(tmp_path, LambdaCallback(on_train_epoch_end=lambda *_: 1 / 0)).fit(
            TracedModel(), ckpt_path=tmp_path / "step=7.ckpt"
        )


@pytest.mark.parametrize(
    "error", [OSError("No space left on device"), RuntimeError("[enforce fail] unexpected pos"), MemoryError()]
)
def test_error_that_no_missing_batch_explains_is_raised(tmp_path, error):
    def export(*_):
        raise error

    saving(tmp_path, every_n_train_steps=8).fit(TracedModel())
    with pytest.raises(type(error)):
        saving(tmp_path, LambdaCallback(on_train_epoch_end=export)).fit(
            TracedModel(), ckpt_path=tmp_path / "step=8.ckpt"
        )


@pytest.mark.parametrize("collect", [torch.stack, torch.cat, lambda outputs: torch.tensor(outputs).max(), max])
def test_reduction_over_no_outputs_is_forgiven(tmp_path, collect):
    saving(tmp_path, every_n_train_steps=8).fit(TracedModel())
    reduce = LambdaCallback(on_train_epoch_end=lambda trainer, _: trainer.current_epoch or collect([]))
    with pytest.warns(UserWarning, match="training goes on"):
        saving(tmp_path, reduce).fit(TracedModel(), ckpt_path=tmp_path / "step=8.ckpt")


def test_dataloader_iter_on_a_stream_does_not_repeat_its_epoch(tmp_path):
    class Fetching(TracedModel):
        def training_step(self, dataloader_iter):
            return super().training_step(*next(dataloader_iter)[:2])

    def model():
        return Fetching(loader=lambda _: DataLoader(Stream(8), 2))

    saving(tmp_path, save_on_train_epoch_end=True).fit(model())
    resumed = model()
    saving(tmp_path).fit(resumed, ckpt_path=tmp_path / "step=4.ckpt")
    assert (resumed.order(0), resumed.order(1)) == ([], list(range(8)))


def test_epoch_that_was_cut_short_is_announced_again(tmp_path):
    stop = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step == 2))
    saving(tmp_path, stop).fit(Collecting())
    model = Collecting()
    quiet_trainer(max_epochs=2).fit(model, ckpt_path=tmp_path / "step=2.ckpt")
    assert [event for event in model.events if event[0] == "end"] == [("end", 0, 6), ("end", 1, 8)]
