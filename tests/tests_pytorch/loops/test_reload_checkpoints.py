# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import BatchSizeScheduler, ModelCheckpoint
from lightning.pytorch.utilities import RebatchedLoader
from tests_pytorch.helpers.resizing import Resizing, SizedStatefulStream, StatefulStream
from tests_pytorch.helpers.traced import TracedModel, fit_on_ranks, quiet_trainer

pytestmark = pytest.mark.long

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

LOADERS = {
    "shuffled": lambda m: DataLoader(range(40), m.batch_size, shuffle=True),
    "generator": lambda m: DataLoader(range(40), m.batch_size, shuffle=True, generator=torch.Generator()),
    "subset": lambda m: DataLoader(range(40), m.batch_size, sampler=SubsetRandomSampler(range(3, 40)), drop_last=True),
    "listed": lambda m: DataLoader(range(40), m.batch_size, sampler=torch.randperm(40).tolist()),
    "workers": lambda m: DataLoader(range(40), m.batch_size, shuffle=True, num_workers=1),
    "stateful": lambda m: StatefulDataLoader(range(40), m.batch_size, shuffle=True),
    "stream": lambda m: StatefulDataLoader(StatefulStream(40), m.batch_size),
    "sized stream": lambda m: StatefulDataLoader(SizedStatefulStream(40), m.batch_size),
}


class Remembering(Resizing):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = (self.batch_size, self.changes)

    def on_load_checkpoint(self, checkpoint):
        self.batch_size, self.changes = checkpoint["own"]


def saver(folder):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


@pytest.mark.parametrize("kind", list(LOADERS))
def test_every_checkpoint_after_a_change_has_the_same_remaining_batches(tmp_path, kind):
    flags = {"max_epochs": 1, "val_check_interval": {"steps": 1}}
    control = Remembering({2: 5, 4: 7}, "on_validation_epoch_start", loader=LOADERS[kind])
    at_validation_end = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    quiet_trainer(enable_checkpointing=True, callbacks=at_validation_end, **flags).fit(control)
    for step in range(2, control.global_step + 1):
        model = Remembering({}, "on_validation_epoch_start", loader=LOADERS[kind])
        quiet_trainer(**flags).fit(model, ckpt_path=tmp_path / f"step={step}.ckpt", weights_only=True)
        assert model.events == control.events[2 * step :], step


@pytest.mark.parametrize("persistent", [False, True])
def test_two_ranks_with_a_worker_each_reload_again_and_again(tmp_path, persistent):
    def loader(model):
        return StatefulDataLoader(
            range(48), batch_size=model.batch_size, shuffle=True, num_workers=1, persistent_workers=persistent
        )

    model = Resizing({step: 2 + step % 3 for step in range(1, 16)}, batch_size=2, loader=loader)
    ranks = fit_on_ranks(model, tmp_path, max_epochs=2, callbacks=[saver(tmp_path)], enable_checkpointing=True)
    seen = [sample for rank in ranks for event in rank["events"] if event[0] == "train" for sample in event[-1]]
    assert sorted(seen) == sorted([*range(48)] * 2)


def test_rest_of_the_epoch_keeps_the_saved_size(tmp_path):
    control = Resizing({2: 5}, loader=LOADERS["shuffled"])
    quiet_trainer(max_epochs=2, enable_checkpointing=True, callbacks=saver(tmp_path)).fit(control)
    model = TracedModel(loader=LOADERS["shuffled"])
    quiet_trainer(max_epochs=2).fit(model, ckpt_path=tmp_path / "step=3.ckpt")
    assert model.batches(0) == control.batches(0)[3:]
    assert model.sizes(1) == [8] * 5
    state = torch.load(tmp_path / "step=3.ckpt")["loops"]["fit_loop"]["state_dict"]
    assert "indices" not in state["position"]["ranks"][0]["places"][0]


def test_stateful_loader_goes_on_exactly_in_the_next_epoch(tmp_path):
    control = Remembering({2: 7}, loader=LOADERS["stateful"])
    quiet_trainer(max_epochs=2, enable_checkpointing=True, callbacks=saver(tmp_path)).fit(control)
    for step in (3, 6):
        model = Remembering({}, loader=LOADERS["stateful"])
        quiet_trainer(max_epochs=2).fit(model, ckpt_path=tmp_path / f"step={step}.ckpt")
        assert model.batches() == control.batches()[step:]


def test_each_rank_replays_its_own_order_and_one_process_can_take_over(tmp_path):
    flags = {"max_epochs": 1, "enable_checkpointing": True}
    make = LOADERS["shuffled"]
    control = fit_on_ranks(Remembering({1: 3}, loader=make), tmp_path, callbacks=[saver(tmp_path)], **flags)
    ranks = fit_on_ranks(Remembering({}, loader=make), tmp_path, ckpt_path=tmp_path / "step=2.ckpt", **flags)
    assert [rank["events"] for rank in ranks] == [rank["events"][2:] for rank in control]
    alone = Remembering({}, loader=make)
    quiet_trainer(max_epochs=1).fit(alone, ckpt_path=tmp_path / "step=2.ckpt")
    assert {*alone.order(), *(i for rank in control for event in rank["events"][:2] for i in event[-1])} == set(
        range(40)
    )


def test_sampler_with_another_seed_finishes_the_epoch_in_the_saved_order(tmp_path):
    def model(seed):
        sampler = DistributedSampler(range(40), 1, 0, seed=seed)
        return Remembering({2: 5}, loader=lambda m: DataLoader(range(40), m.batch_size, sampler=sampler))

    control = model(0)
    quiet_trainer(max_epochs=1, enable_checkpointing=True, callbacks=saver(tmp_path)).fit(control)
    resumed = model(1)
    quiet_trainer(max_epochs=1).fit(resumed, ckpt_path=tmp_path / "step=3.ckpt")
    assert resumed.batches(0) == control.batches(0)[3:]


@pytest.mark.parametrize("workers", [0, 2])
def test_resume_keeps_held_samples(tmp_path, workers):
    def make(_):
        return RebatchedLoader(StatefulDataLoader(StatefulStream(22), 4, num_workers=workers), 5)

    control, saver = TracedModel(loader=make), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet_trainer(max_epochs=2, enable_checkpointing=True, callbacks=saver).fit(control)
    for step in range(1, 6):
        model = TracedModel(loader=make)
        quiet_trainer(max_epochs=2).fit(model, ckpt_path=tmp_path / f"step={step}.ckpt", weights_only=True)
        assert model.batches() == control.batches()[step:]


def test_reload_carries_held_samples():
    model = TracedModel(loader=lambda m: RebatchedLoader(StatefulDataLoader(StatefulStream(25), 5), m.batch_size))
    quiet_trainer(max_epochs=1, callbacks=BatchSizeScheduler({2: 3})).fit(model)
    assert (model.sizes(), model.order()) == ([8, 8, 3, 3, 3], list(range(25)))


@pytest.mark.parametrize("kind", ["stateful", "stream", "sized stream"])
def test_resume_at_every_step_of_a_schedule_keeps_later_epochs_too(tmp_path, kind):
    def run(seed, step=None):
        seed_everything(seed, verbose=False)
        model, callbacks = (
            TracedModel(loader=LOADERS[kind]),
            [BatchSizeScheduler({2: 4, 4: 6}), saver(tmp_path / str(seed))],
        )
        quiet_trainer(max_epochs=3, enable_checkpointing=True, callbacks=callbacks).fit(
            model, ckpt_path=step and tmp_path / "0" / f"step={step}.ckpt"
        )
        return model.batches()

    whole = run(0)
    for step in range(1, 10):
        assert run(step, step) == whole[step:], step
