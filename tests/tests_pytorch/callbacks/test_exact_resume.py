# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import multiprocessing
import os
import random
import signal
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning.pytorch.callbacks import ExactResume, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.exact_runs import case, fit
from tests_pytorch.helpers.ranks import orders_on_ranks
from tests_pytorch.helpers.traced import Stream, TracedModel, quiet_trainer


def plain_case(loader="shuffled", **flags):
    flags = {"accumulate_grad_batches": 3, "val_check_interval": 3, **flags}
    return {
        **case(0),
        "loader": loader,
        "workers": {},
        "ranks": 1,
        "schedule": None,
        "finder": False,
        "weights": False,
        "seed_samples": False,
        "saving": {"every_n_train_steps": 1},
        "flags": flags,
    }


def fail_at(hook, batches, action):
    def fail(trainer, *_):
        if trainer.fit_loop.total_batch_idx == batches:
            action()

    return LambdaCallback(**{hook: fail})


@pytest.mark.parametrize("loader", ["shuffled", "generator", "stateful", "stream", "stateful stream"])
@pytest.mark.parametrize(
    ("hook", "batches"),
    [
        ("on_train_batch_start", 8),
        ("on_before_backward", 11),
        ("on_train_batch_start", 12),
        ("on_validation_batch_start", 10),
        ("on_validation_epoch_end", 10),
    ],
)
def test_checkpoint_from_sigterm(tmp_path, loader, hook, batches):
    stop = [OnExceptionCheckpoint(tmp_path), fail_at(hook, batches, lambda: signal.raise_signal(signal.SIGTERM))]
    fit(plain_case(loader), tmp_path, 1, callbacks=stop)
    (resumed,) = fit(plain_case(loader), tmp_path, 2, tmp_path / "on_exception.ckpt")
    assert resumed["end"] == fit(plain_case(loader), tmp_path / "whole", 1)[0]["end"]


@on_linux
def test_checkpoint_from_sigterm_in_an_open_window(tmp_path):
    stop = [
        OnExceptionCheckpoint(tmp_path),
        fail_at("on_train_batch_start", 9, lambda: os.kill(os.getpid(), signal.SIGTERM)),
    ]
    fit(plain_case(), tmp_path, 1, callbacks=stop)
    path = tmp_path / "on_exception.ckpt"
    assert torch.load(path, weights_only=True)["loops"]["fit_loop"]["state_dict"]["position"]["ranks"][0]["run"][
        "gradients"
    ]
    assert fit(plain_case(), tmp_path, 2, path)[0]["end"] == fit(plain_case(), tmp_path / "whole", 1)[0]["end"]


@on_linux
def test_process_that_is_killed(tmp_path):
    kill = fail_at("on_train_batch_start", 13, lambda: os.kill(os.getpid(), signal.SIGKILL))
    process = multiprocessing.get_context("fork").Process(target=fit, args=(plain_case(), tmp_path, 1, None, [kill]))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    latest = max((tmp_path / "all").iterdir())
    assert fit(plain_case(), tmp_path, 2, latest)[0]["end"] == fit(plain_case(), tmp_path / "whole", 1)[0]["end"]


def test_gradients_that_hold_half_a_batch_are_reported(tmp_path):
    def interrupt():
        raise InterruptedError

    crash = [OnExceptionCheckpoint(tmp_path), fail_at("on_after_backward", 1, interrupt)]
    (first,) = fit(plain_case(), tmp_path, 1, callbacks=crash)
    (resumed,) = fit(plain_case(), tmp_path, 2, tmp_path / "on_exception.ckpt")
    assert [["saved on an exception" in message for message in run["inexact"]] for run in (first, resumed)] == [
        [True]
    ] * 2


def run(tmp_path, loader, *callbacks, ckpt_path=None, **flags):
    model, saver = (
        TracedModel(loader=lambda _: loader),
        ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1),
    )
    quiet_trainer(max_epochs=1, enable_checkpointing=True, callbacks=[saver, *callbacks], **flags).fit(
        model, ckpt_path=ckpt_path
    )
    return model


@pytest.mark.parametrize("size", [3, 8, 16])
def test_skipping_loads_no_sample_whatever_the_new_size(tmp_path, size):
    class Noting(Dataset):
        loaded = []

        def __len__(self):
            return 64

        def __getitem__(self, index):
            self.loaded.append(index)
            return index

    whole = run(tmp_path, DataLoader(Noting(), 8, shuffle=True), ExactResume()).order()
    Noting.loaded.clear()
    resumed = run(tmp_path, DataLoader(Noting(), size, shuffle=True), ExactResume(), ckpt_path=tmp_path / "step=5.ckpt")
    assert resumed.order() == Noting.loaded == whole[40:]
    assert resumed.sizes()[0] == size


def test_saving_leaves_the_order_of_a_short_dataset_alone(tmp_path):
    def order(*callbacks):
        model = TracedModel(loader=lambda _: DataLoader(range(6), shuffle=True, generator=torch.Generator()))
        quiet_trainer(max_epochs=3, callbacks=list(callbacks), enable_checkpointing=bool(callbacks)).fit(model)
        return model.order()

    assert order(ExactResume(), ModelCheckpoint(tmp_path, every_n_train_steps=4)) == order()


def test_stream_is_read_forward_with_progress_shown(tmp_path, capsys):
    run(tmp_path, DataLoader(Stream(64), 8), ExactResume())
    options = {"ckpt_path": tmp_path / "step=5.ckpt", "enable_progress_bar": True}
    assert run(tmp_path, DataLoader(Stream(64), 8), ExactResume(), **options).order() == list(range(40, 64))
    assert "Reading up to the checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize("draw", [None, random.random, lambda: torch.rand(())])
def test_workers_get_a_warning_with_the_remedy_if_they_draw_random_numbers(tmp_path, draw):
    def collate(samples):
        draw and draw()
        return torch.tensor(samples)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(tmp_path, DataLoader(range(8), 8, num_workers=1, collate_fn=collate), ExactResume())
    said = [str(warning.message) for warning in caught if "inside dataloader workers" in str(warning.message)]
    assert len(said) == (draw is not None)
    assert all("seed a generator in `__getitem__`" in message for message in said)


def test_checkpoint_saved_without_it_resumes_as_before_with_one_warning(tmp_path):
    run(tmp_path, DataLoader(range(64), 8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = run(tmp_path, DataLoader(range(64), 8), ExactResume(), ckpt_path=tmp_path / "step=5.ckpt")
    assert sum("ExactResume" in str(warning.message) for warning in caught) == 1
    assert resumed.events == run(tmp_path, DataLoader(range(64), 8), ckpt_path=tmp_path / "step=5.ckpt").events


@on_linux
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3)])
@pytest.mark.parametrize("sampler", ["shuffled", "subset"])
def test_plain_loader_goes_on_among_another_number_of_ranks(tmp_path, before, after, sampler):
    options = (
        {"shuffle": True} if sampler == "shuffled" else {"sampler": torch.utils.data.SubsetRandomSampler(range(60))}
    )
    orders = orders_on_ranks(tmp_path, lambda _: DataLoader(range(60), 2, **options), before, after, ExactResume())
    assert sorted(orders) == list(range(60))
