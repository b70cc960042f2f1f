# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed import broadcast_object_list

from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities._compat import collectives
from tests_pytorch.helpers.capped import MIB, cap_memory, on_linux
from tests_pytorch.helpers.ranks import needs_fsdp2, on_ranks
from tests_pytorch.helpers.searching import at_hook, finder_at
from tests_pytorch.helpers.sharded import PLACES, Sharded, fit_sharded, strategy_for
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = [pytest.mark.long, on_linux, needs_fsdp2]
KINDS = [("fsdp1", 2), ("fsdp1 flat", 2), ("fsdp2", 2), ("tensor", 2), ("both", 4), ("zero", 2)]


def fail_at_every_place(kind, ranks, rank):
    flags = {"accumulate_grad_batches": 2}
    expected = fit_sharded(kind, ranks, flags=flags)[1]
    for index, place in enumerate(PLACES):
        options = {"mode": ("power", "binsearch", "estimate")[index // 4], "margin": 0, "init_val": 8}
        options.update(max_val=9, steps_per_trial=1)
        hook = ("on_fit_start", "on_train_batch_end", "on_train_batch_start")[index % 3]
        finder = finder_at(hook, lambda t, hook=hook: hook == "on_fit_start" or t.fit_loop.batch_idx == 3, **options)
        model, shards = fit_sharded(kind, ranks, finder, fails=place, flags=flags)
        assert (finder.optimal_batch_size, shards) == (8, expected), place
        assert model.failed == ({place} if rank == ranks - 1 else set())


@pytest.mark.parametrize(("kind", "ranks"), KINDS)
def test_failure_at_every_place_leaves_no_trace(kind, ranks):
    on_ranks(ranks, partial(fail_at_every_place, kind, ranks), 300)


@pytest.mark.parametrize(("kind", "ranks", "accumulation"), [("fsdp2", 4, 2), ("tensor", 2, 8), ("both", 4, 4)])
def test_effective_batch_size_counts_data_parallel_ranks(kind, ranks, accumulation):
    def run(_):
        model = fit_sharded(
            kind, ranks, BatchSizeFinder(effective_batch_size=64), batch_size=2, flags={"max_steps": 1}
        )[0]
        return model.batch_size, model.trainer.accumulate_grad_batches

    assert on_ranks(ranks, run) == [(8, accumulation)] * ranks


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2", "tensor", "zero"])
def test_tuner_before_a_fit(kind):
    def run(_):
        expected = fit_sharded(kind, 2, batch_size=8)[1]
        torch.manual_seed(0)
        model = Sharded(kind, batch_size=2)
        trainer = quiet_trainer(devices=2, strategy=strategy_for(kind, 2), max_steps=4, limit_val_batches=1)
        assert Tuner(trainer).scale_batch_size(model, mode="throughput", init_val=8, max_val=16) <= 8
        model.batch_size = 8
        trainer.fit(model)
        assert [getattr(p, "_local_tensor", p).tolist() for p in trainer.model.parameters()] == expected

    on_ranks(2, run)


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2", "tensor", "zero"])
def test_lr_find_has_real_losses_and_leaves_no_trace(kind):
    def run(_):
        finder = at_hook(LearningRateFinder, "lr_find", "on_train_batch_end", lambda t: t.global_step == 2)
        finder = finder(min_lr=1e-3, max_lr=0.1, num_training_steps=20, update_attr=False)
        assert fit_sharded(kind, 2, finder)[1] == fit_sharded(kind, 2)[1]
        losses = finder.optimal_lr.results["loss"]
        assert losses[-1] < losses[0]

    on_ranks(2, run)


class Wide(Sharded):
    def __init__(self, kind):
        super().__init__(kind, batch_size=2, fails="nowhere", width=64)

    def forward(self, x):
        return super().forward(x.repeat(512, 1))  # 128 KiB for each sample and layer

    def on_fit_start(self):
        if self.global_rank == 1:
            cap_memory(64 * MIB)


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2", "zero"])
def test_real_cap_on_one_rank(kind):
    class Late(BatchSizeFinder):
        on_fit_start, on_train_start = lambda *_: None, BatchSizeFinder.on_fit_start

    sizes = on_ranks(2, lambda _: fit_sharded(kind, 2, Late(), model_class=Wide)[0].batch_size)
    assert sizes[0] == sizes[1]
    assert 4 <= sizes[0] < 128


class Talkative(Sharded):
    def training_step(self, batch):
        import torch.distributed._functional_collectives as functional

        loss, rank, world, objects = super().training_step(batch), self.global_rank, dist.group.WORLD, [None, None]
        one, two = torch.ones(2), [torch.empty(2), torch.empty(2)]
        dist.all_gather(two, one)
        dist.all_gather_into_tensor(torch.empty(4), one)
        dist.gather(one, two if rank == 0 else None)
        dist.scatter(torch.empty(2), two if rank == 0 else None)
        dist.all_to_all_single(torch.empty(2), one)
        dist.broadcast(one, 0, async_op=True).wait()
        dist.recv(one, 0) if rank else dist.send(one, 1)
        dist.barrier()
        dist.all_gather_object(objects, "text")
        broadcast_object_list(objects)
        dist.scatter_object_list([None], objects if rank == 0 else None)
        dist.all_reduce(count := torch.ones(()))
        assert (objects, two[1].tolist()) == (["text"] * 2, [1, 1])
        assert count == 2 or torch.__version__ < "2.11"
        assert functional.all_reduce(torch.ones(1), "max", world).tolist() == [1]
        assert functional.all_gather_tensor(torch.ones(1), 0, world).tolist() == [1, 1]
        return loss


def test_any_collective_needs_no_guard():
    def run(_):
        found = fit_sharded("ddp", 2, BatchSizeFinder(), model_class=Talkative, batch_size=2)[1]
        assert found == fit_sharded("ddp", 2, model_class=Talkative)[1]

    on_ranks(2, run)


def test_what_cannot_be_local_is_named():
    class Listens(Sharded):
        def training_step(self, batch):
            if self.global_rank == 1:
                dist.recv(torch.empty(1))
            return super().training_step(batch)

    def run(_):
        with pytest.raises(NotImplementedError, match="recv_any_source_` cannot run in a trial.*on rank 1"):
            fit_sharded("ddp", 2, BatchSizeFinder(), model_class=Listens)

    on_ranks(2, run)


def test_older_torch_is_told_the_version(monkeypatch):
    monkeypatch.setattr(collectives, "_HAS_LOCAL_COLLECTIVES", False)
    with pytest.raises(ValueError, match="`ModelParallelStrategy`. That needs torch 2.6"):
        Tuner(quiet_trainer(devices=2, strategy=ModelParallelStrategy())).scale_batch_size(Sharded("fsdp2"))

    def run(_):
        assert fit_sharded("ddp", 2, BatchSizeFinder(), batch_size=2)[0].batch_size == 8
        with pytest.raises(Exception, match="`ZeroRedundancyOptimizer`. That needs torch 2.6"):
            fit_sharded("zero", 2, BatchSizeFinder())

    on_ranks(2, run)
