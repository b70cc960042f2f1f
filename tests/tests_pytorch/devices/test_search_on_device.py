# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The batch size search, against the device's own allocator."""

from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import seed_everything
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.tuner._trial.ranks import _Ranks
from lightning.pytorch.utilities import RebatchedLoader
from tests_pytorch.helpers.capped import MIB, on_linux
from tests_pytorch.helpers.devices import DEVICE, needs_accelerator, only_on
from tests_pytorch.helpers.searching import Limited, WithState, finder_at, search
from tests_pytorch.helpers.traced import quiet_trainer
from tests_pytorch.helpers.wide import Ballast, Wide, fit

pytestmark = [pytest.mark.device, on_linux]


@pytest.mark.parametrize("mode", ["power", "binsearch", "estimate"])
def test_search_under_a_cap(mode):
    search(Limited(4), mode=mode)  # so that the cap does not count what the first search loads
    assert 256 <= DEVICE.run_capped(400 * MIB, lambda: search(Heavy(), steps=20, mode=mode).batch_size) < 400


@needs_accelerator
def test_estimate_reads_the_devices_memory():
    exact, estimate = (
        DEVICE.run_capped(300 * MIB, lambda mode=mode: search(Wide(MIB, samples=1000), mode=mode))
        for mode in ("binsearch", "estimate")
    )
    assert 0.9 * exact.batch_size <= estimate.batch_size < 300
    assert len(estimate.trials) <= 7 < len(exact.trials)
    assert estimate.trials[-1].peak_memory >= estimate.batch_size * MIB


def test_search_in_mid_training_leaves_the_run_as_it_was():
    finder = finder_at(
        "on_train_batch_end", lambda trainer: trainer.fit_loop.total_batch_idx == 2, max_val=16, margin=0
    )
    searched, plain = (fit(Wide(dropout=0.5), callbacks=callbacks) for callbacks in ([finder], []))
    assert (finder.runs, searched.weights.tolist()) == (1, plain.weights.tolist())
    assert searched.errors.compute().tolist() == plain.errors.compute().tolist()


class Heavy(Limited):
    """Takes a MiB for each sample, and keeps half as much until its next step if ``keeps_output``."""

    def __init__(self, keeps_output=False, **kwargs):
        super().__init__(10**9, **kwargs)
        self.keeps_output = keeps_output

    def loss(self, batch):
        loss = Ballast.apply(super().loss(batch), len(batch) * MIB)
        self.output = loss.new_empty(self.keeps_output * len(batch) * MIB // 2, dtype=torch.uint8)
        return loss


def confirming_trial(model, room, **options):
    return DEVICE.run_capped(room * MIB, lambda: search(model, mode="estimate", **options)).trials[-1]


@only_on("sim")  # CUDA's cache decides whether a step has room to spare
@pytest.mark.parametrize(("steps", "max_val", "batches"), [(1, 999, 1), (3, 40, 1), (6, 40, 4)])
def test_estimate_leaves_out_two_steps_that_repeat_one_with_room_to_spare(steps, max_val, batches):
    assert confirming_trial(Heavy(), 100, steps_per_trial=steps, max_val=max_val).batches == batches


@needs_accelerator
def test_estimate_runs_a_later_batch_with_other_shapes():
    class LongerThird(Heavy):
        def train_dataloader(self):
            return DataLoader([torch.ones(self.batch_size, width) for width in (1, 1, 2, 1)], batch_size=None)

        def loss(self, batch):
            return super().loss(batch.flatten())

    with pytest.warns(UserWarning, match="shapes of the batches varied"):
        assert 150 <= confirming_trial(LongerThird(), 400).batch_size <= 200


@needs_accelerator
def test_estimate_repeats_a_step_whose_output_the_model_keeps():
    assert 150 <= confirming_trial(Heavy(keeps_output=True), 400).batch_size <= 200


@needs_accelerator
def test_cache_is_empty_at_each_vote():
    def spy(self, attempt):
        return vote(self, lambda: (attempt(), reserved.append(DEVICE.module.memory_reserved()))[0])

    reserved = []
    vote = _Ranks.vote
    with mock.patch.object(_Ranks, "vote", spy), DEVICE.capped(400 * MIB):
        before = DEVICE.module.memory_reserved()
        search(Heavy())
    assert max(reserved) < before + 50 * MIB


@needs_accelerator
def test_pinned_memory_stays_pinned():
    batches = list(RebatchedLoader(DataLoader(range(20), batch_size=3, pin_memory=True), 2))
    assert [batch.is_pinned() for batch in batches] == [True] * 10


@only_on("cuda")
@pytest.mark.parametrize("steps", [1, 3])
def test_steps_that_the_scaler_skips_do_not_hide_the_optimizers_state(steps):
    assert search(WithState(64), {"precision": "16-mixed"}, steps_per_trial=steps).batch_size == 16


@only_on("cuda")
def test_paged_state_is_let_go():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = Limited(16)
    model.layer = torch.nn.Sequential(torch.nn.Linear(1, 512), torch.nn.Linear(512, 512))
    model.configure_optimizers = lambda: bitsandbytes.optim.PagedAdamW(model.parameters())
    assert Tuner(quiet_trainer()).scale_batch_size(model) == 16
    assert model.trainer.optimizers[0].page_mng.paged_tensors == []


@only_on("cuda")
def test_benchmark_mode():
    class Convolving(Limited):
        def loss(self, batch):
            return self.layer(torch.ones(len(batch), 64, 64, 64, device=self.device)).mean()

    def size(mode):
        model = Convolving(10**9, 4000)
        model.layer = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(3)))
        with DEVICE.capped(1000 * MIB), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return search(model, mode=mode).batch_size

    assert size("estimate") >= 0.8 * size("binsearch")


@only_on("cuda")
def test_index_limit():
    class Padding(Limited):
        def loss(self, batch):
            rows = torch.zeros(1, 1, 1, 1, device=self.device).expand(len(batch), 2**4, 2**12, 2**12)
            torch.nn.functional.pad(rows.to(torch.float16), (1, 1, 1, 1), mode="reflect")
            return super().loss(batch)

    assert search(Padding(10**9)).batch_size < 1000


@only_on("cuda")
def test_rnn_dropout_is_as_without_a_search():
    class Recurrent(Limited):
        def loss(self, batch):
            return self.layer(batch.float().reshape(1, -1, 1))[0].mean()

    def weights(*callbacks):
        seed_everything(0)
        model = Recurrent(8, 64, 8)
        model.layer = torch.nn.LSTM(1, 8, 2, dropout=0.5)
        quiet_trainer(max_epochs=1, callbacks=list(callbacks)).fit(model)
        return [parameter.tolist() for parameter in model.parameters()]

    assert weights(finder_at("on_train_batch_end", lambda trainer: trainer.global_step == 2)) == weights()
