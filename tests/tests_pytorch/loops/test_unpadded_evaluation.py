# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import threading
import warnings

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler
from torchmetrics import CatMetric, MeanSquaredError, Metric, SpearmanCorrCoef
from torchmetrics.retrieval import RetrievalMAP

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader, RebatchedLoader
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import needs_fsdp2, on_ranks
from tests_pytorch.helpers.resumed import Learner
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = [pytest.mark.long, on_linux, pytest.mark.timeout(120)]


class Correlation(SpearmanCorrCoef):
    def update(self, preds, target):
        super().update(preds, target)
        # torchmetrics 0.7 keeps a batch of one sample as a scalar, and then cannot gather it
        self.preds[-1] = torch.atleast_1d(self.preds[-1])
        self.target[-1] = torch.atleast_1d(self.target[-1])


class Measuring(Learner):
    def __init__(self, *sizes):
        super().__init__()
        self.sizes = sizes
        self.errors = torch.nn.ModuleList(MeanSquaredError() for _ in sizes)
        self.correlations = torch.nn.ModuleList(Correlation() for _ in sizes)
        self.all = CatMetric()
        self.register_buffer("offset", torch.ones(()))

    def val_dataloader(self):
        return [DataLoader(torch.arange(float(size)), 2) for size in self.sizes]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", batch.mean(), sync_dist=True)
        self.log("unsynced", batch.square().mean())
        self.log("largest", batch.max(), reduce_fx="max", sync_dist=True)
        self.log("count", float(len(batch)), reduce_fx="sum", sync_dist=True)
        self.errors[dataloader_idx].update(batch, batch % 3)
        self.correlations[dataloader_idx].update(batch, batch % 3)
        self.log("error", self.errors[dataloader_idx])
        self.log("correlation", self.correlations[dataloader_idx])
        self.all.update(1 + batch[:, None].expand(-1, 2))

    def on_validation_epoch_end(self):
        self.log("samples", float(len(self.all.compute())))
        self.all.reset()

    test_dataloader = val_dataloader
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end


def unpadded(ranks, **flags):
    return quiet_trainer(**{
        "devices": ranks,
        "strategy": DDPStrategy(),
        "use_distributed_sampler": "unpadded",
        **flags,
    })


@pytest.mark.parametrize("ranks", [2, 3])
def test_values_equal_one_devices(ranks):
    cases = [("validate", (size,)) for size in (1, 2, 5, 6, 7)] + [("test", (1, 7, 2))]
    expected = [getattr(quiet_trainer(), method)(Measuring(*sizes), verbose=False) for method, sizes in cases]

    def run(_):
        return [getattr(unpadded(ranks), method)(Measuring(*sizes), verbose=False) for method, sizes in cases]

    for found in on_ranks(ranks, run):
        assert found == [[pytest.approx(values) for values in case] for case in expected]


@pytest.mark.parametrize(
    "flags", [{}, {"val_check_interval": 1, "micro_batch_size": "auto", "enable_progress_bar": True}]
)
def test_fit_with_a_rank_that_has_no_validation_batch(flags):
    def run(_):
        def outcome(sampler, size):
            torch.manual_seed(0)
            model = Measuring(size)
            callbacks = [ModelCheckpoint(monitor="mean"), EarlyStopping("mean", patience=9)]
            options = {"max_epochs": 2, "num_sanity_val_steps": 1, "enable_checkpointing": True, **flags}
            unpadded(3, use_distributed_sampler=sampler, callbacks=callbacks, **options).fit(model)
            return model.seen, float(callbacks[0].best_model_score)

        assert outcome("unpadded", 2) == (outcome(True, 3)[0], 0.5)

    on_ranks(3, run)


class Stepping(Learner):
    """Calls ``step(self, batch)`` in the step, and notes the samples."""

    def __init__(self, step=lambda *_: None):
        super().__init__()
        self.step = step
        self.error = MeanSquaredError()
        self.samples = []

    def validation_step(self, batch, batch_idx):
        self.samples += (batch[0] if isinstance(batch, list) else batch).reshape(-1).tolist()
        self.step(self, batch)


class Pairs(BatchSampler):
    pass


@pytest.mark.parametrize("ranks", [2, 3])
def test_random_orders_give_each_sample_once(ranks):
    data = torch.arange(11)
    odd = range(1, 11, 2)
    cases = [
        (range(11), lambda: DataLoader(data, 2, shuffle=True)),
        (range(11), lambda: RebatchedLoader(DataLoader(data, 3, shuffle=True), 2)),
        (odd, lambda: DataLoader(data, 2, sampler=SubsetRandomSampler(odd), num_workers=1)),
        (odd, lambda: DataLoader(data, batch_sampler=Pairs(SubsetRandomSampler(odd), 2, False))),
    ]

    def run(rank):
        torch.manual_seed(rank)
        models = [Stepping() for _ in cases]
        for model, (_, make_loader) in zip(models, cases):
            trainer = unpadded(ranks, max_epochs=2, num_sanity_val_steps=0)
            trainer.fit(model, model.train_dataloader(), make_loader())
        return [model.samples for model in models]

    for (samples, _), shares in zip(cases, zip(*on_ranks(ranks, run))):
        first = [sample for share in shares for sample in share[: len(share) // 2]]
        second = [sample for share in shares for sample in share[len(share) // 2 :]]
        assert sorted(first) == sorted(second) == list(samples)
        assert first != second


def test_a_batch_samplers_subset_holds_in_a_second_run():
    def run(_):
        model = Stepping()
        loaders = CombinedLoader(DataLoader(torch.arange(9), batch_sampler=Pairs([1, 3, 5], 2, False)), "sequential")
        for _ in range(2):
            unpadded(2).validate(model, loaders, verbose=False)
        return model.samples

    assert on_ranks(2, run) == [[1, 5, 1, 5], [3, 3]]


class LoggingInHooks(Callback):
    def on_validation_epoch_start(self, trainer, module):
        module.log("once", 1.0, reduce_fx="sum")

    def on_validation_batch_start(self, trainer, module, batch, batch_idx):
        module.log("before", batch.mean())

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.log("after", batch.sum(), reduce_fx="sum")


class Listing(Metric):
    """Keeps one tensor for each sample, as detection metrics do."""

    def __init__(self):
        super().__init__()
        self.add_state("rows", [], dist_reduce_fx=None)
        self.add_state("labels", [], dist_reduce_fx="cat")
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, batch):
        self.rows += [torch.ones(int(sample) + 1, 4) for sample in batch]
        self.labels.append(batch.long())
        self.total = self.total + batch.double().sum() * torch.arange(3)  # another shape and dtype than the default

    def compute(self):
        return self.total.sum() + sum(len(row) ** 2 for row in self.rows) / len(self.rows) + sum(self.labels).sum()


class Ranking(Callback):
    def __init__(self):
        self.metrics = {"precision": RetrievalMAP(), "listed": Listing()}

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.metrics["precision"].update(batch.sin(), batch % 3 == 0, indexes=batch.long() % 2)
        self.metrics["listed"].update(batch)

    def on_validation_epoch_end(self, trainer, module):
        for name, metric in self.metrics.items():
            module.log(name, metric.compute())
            metric.reset()


@pytest.mark.parametrize("ranks", [2, 3])
def test_what_callbacks_log_and_measure_equals_one_devices(ranks):
    def step(model, batch):
        model.log("both", batch.mean(), on_step=True, on_epoch=True)

    def outcomes(make_trainer):
        trainer = make_trainer(callbacks=[LoggingInHooks(), Ranking()])
        loaders = [DataLoader(torch.arange(float(size)), 1) for size in (1, 7, 2, 6)]
        return [trainer.validate(Stepping(step), loader, verbose=False)[0] for loader in loaders]

    expected = outcomes(quiet_trainer)
    sync = Metric._sync_dist

    def run(_):
        assert outcomes(lambda **flags: unpadded(ranks, **flags)) == [pytest.approx(values) for values in expected]
        assert Metric._sync_dist is sync

    on_ranks(ranks, run)


def test_a_fraction_of_the_batches_is_taken_of_the_longest_share():
    def run(_):
        model = Stepping()
        unpadded(2, limit_val_batches=0.5).validate(model, DataLoader(torch.arange(3)), verbose=False)
        return model.samples

    assert on_ranks(2, run) == [[0], [1]]


def compute_so_far(model, batch):
    model.error.update(batch, batch)
    model.error.compute()


class Reducing(Callback):
    def on_validation_batch_end(self, trainer, *_):
        trainer.strategy.barrier()


def test_communication_inside_a_batch_is_refused():
    loader = DataLoader(torch.arange(4.0))
    methods = dict(vars(torch.distributed.ProcessGroup))

    def run(_):
        for step in [
            lambda model, batch: model.log("mean", batch.mean(), sync_dist=True, on_step=True),
            lambda model, batch: model.all_gather(batch),
            lambda model, batch: model.trainer.strategy.reduce(batch),
            lambda model, batch: torch.distributed.all_reduce(batch),
            lambda model, batch: torch.distributed.broadcast_object_list([batch]),
            compute_so_far,
        ]:
            for size in (None, "auto"):
                with pytest.raises(MisconfigurationException, match="communicates with the other ranks"):
                    unpadded(2, micro_batch_size=size).validate(Stepping(step), loader)
        with pytest.raises(MisconfigurationException, match="`on_validation_batch_end` communicates"):
            unpadded(2, callbacks=Reducing()).validate(Stepping(), loader)
        assert dict(vars(torch.distributed.ProcessGroup)) == methods

    on_ranks(2, run)


def test_another_thread_may_communicate():
    """An asynchronous checkpoint does."""

    def run(_):
        total = torch.ones(())

        def step(*_):
            thread = threading.Thread(target=torch.distributed.all_reduce, args=(total,))
            thread.start()
            thread.join()

        unpadded(2).validate(Stepping(step), DataLoader(torch.arange(2.0)))
        return total.item()

    assert on_ranks(2, run) == [2, 2]


@needs_fsdp2
def test_setups_that_communicate_are_refused_at_the_start():
    def run(_):
        talking = Measuring(4)
        talking.errors[0].dist_sync_on_step = True
        sharded = type("Sharded", (Measuring,), {"configure_model": lambda self: None})(4)
        for model, flags, reason in [
            (talking, {}, "dist_sync_on_step"),
            (sharded, {"strategy": ModelParallelStrategy(2, 1)}, "`ModelParallelStrategy` has the ranks communicate"),
        ]:
            with pytest.raises(MisconfigurationException, match=reason):
                unpadded(2, **flags).validate(model)

    on_ranks(2, run)


class GatheringAtTheEnd(Stepping):
    def on_validation_epoch_end(self):
        self.gathered = self.all_gather({"samples": torch.tensor(self.samples)})["samples"].tolist()


def test_gathering_tensors_of_different_shapes_is_refused():
    def run(_):
        model = GatheringAtTheEnd()
        unpadded(2).validate(model, DataLoader(torch.arange(4)))
        assert model.gathered == [[0, 2], [1, 3]]
        with pytest.raises(
            MisconfigurationException, match=r"\[\(3,\)\] on rank 0 and \[\(2,\)\] on rank 1.*CatMetric"
        ):
            unpadded(2).validate(GatheringAtTheEnd(), DataLoader(torch.arange(5)))

    on_ranks(2, run)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def test_loaders_that_cannot_give_each_sample_once_are_reported():
    data = torch.arange(5.0)

    def run(rank):
        cases = [
            (True, DataLoader(data, sampler=DistributedSampler(data, 2, rank))),
            (True, DataLoader(data, 2, drop_last=True)),
            (True, RebatchedLoader(DataLoader(data), 2, drop_last=True)),
            (True, DataLoader(data[rank:])),
            (False, CombinedLoader([DataLoader(data), DataLoader(data)], "min_size")),
            (False, DataLoader(Stream(data[rank::2]), 2)),
            (False, DataLoader(torch.ones(5), 2)),
            (False, DataLoader(data[:4], sampler=DistributedSampler(data[:4], 2, rank))),
        ]
        for index, (is_reported, loader) in enumerate(cases):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                unpadded(2).validate(Stepping(), loader, verbose=False)
            count = sum("cannot give each sample once" in str(warning.message) for warning in caught)
            assert count == (is_reported and rank == 0), index

    on_ranks(2, run)


def test_other_text_is_reported():
    with pytest.warns(UserWarning, match="`use_distributed_sampler='false'` counts as `True`"):
        Trainer(use_distributed_sampler="false")
