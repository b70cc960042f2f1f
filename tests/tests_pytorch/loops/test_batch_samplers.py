# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A batch sampler of the user's own is shared among ranks, tuned, reloaded and resumed as a plain one is."""

import itertools
import random
import warnings
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning.pytorch.callbacks import BasePredictionWriter, BatchSizeScheduler, ExactResume, TQDMProgressBar
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from tests_pytorch.helpers.packing import SAMPLES, loader, packed, tokens
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.resumed import Learner, assert_resumes_exactly, fit, inexact_warnings
from tests_pytorch.helpers.searching import finder_at
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Buckets:
    def __init__(self, budget=12, samples=SAMPLES):
        self.budget = budget
        self.samples = samples
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(packed(self.epoch, self.budget, self.samples))

    def __iter__(self):
        return iter(packed(self.epoch, self.budget, self.samples))


class Shuffling:
    """Keeps its batches, and shuffles them with a generator of its own in each pass."""

    def __init__(self, seed=0):
        self.batches = packed(0)
        self.random = random.Random(seed)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.random.shuffle(self.batches)
        yield from self.batches


class Unsized:
    def __iter__(self):
        return iter(packed(0))


def budgeted(samples=SAMPLES, **options):
    model = TracedModel(loader=lambda m: loader(Buckets(m.max_tokens, samples), samples, **options))
    model.max_tokens = 12
    return model


def ddp(ranks, **flags):
    return {"devices": ranks, "strategy": DDPStrategy(), **flags}


def in_turns(shares):
    return [batch for row in itertools.zip_longest(*shares) for batch in row if batch is not None]


def padded(batches, ranks):
    return batches + batches[: -len(batches) % ranks]


def test_progress_bar_follows_the_length():
    totals = []

    class Bar(TQDMProgressBar):
        def on_train_epoch_end(self, trainer, model):
            totals.append((self.train_progress_bar.n, self.train_progress_bar.total))

    quiet_trainer(max_epochs=5, callbacks=Bar(), enable_progress_bar=True).fit(budgeted())
    assert totals == [(len(packed(epoch)),) * 2 for epoch in range(5)]


@pytest.mark.parametrize("plan", [lambda trainer: trainer.estimated_stepping_batches, lambda _: 5 * len(packed(0))])
def test_schedule_that_was_planned_from_the_first_epoch_does_not_end_the_run(plan):
    def configure_optimizers():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, plan(model.trainer), anneal_strategy="linear")
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model = budgeted()
    model.configure_optimizers = configure_optimizers
    rates = []
    model.on_before_optimizer_step = lambda optimizer: rates.append(optimizer.param_groups[0]["lr"])
    with pytest.warns(UserWarning, match="The epochs differ in length"):
        quiet_trainer(max_epochs=5).fit(model)
    assert model.batches() == [batch for epoch in range(5) for batch in packed(epoch)]
    assert rates[-1] == min(rates) > 0


def test_one_cycle_that_the_step_advances_is_held_at_its_end():
    def configure_optimizers():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 5 * len(packed(0)))]

    def training_step(batch):
        model.optimizers().step()
        model.lr_schedulers().step()

    model = budgeted()
    model.automatic_optimization = False
    model.configure_optimizers = configure_optimizers
    model.training_step = training_step
    trainer = quiet_trainer(max_epochs=5)
    with pytest.warns(UserWarning, match="The epochs differ in length"):
        trainer.fit(model)
    assert trainer.global_step == sum(len(packed(epoch)) for epoch in range(5))


def test_schedule_goes_on_where_reloads_make_the_epochs_grow():
    def configure_optimizers():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        planned = model.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step / planned))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model = TracedModel(loader=lambda model: DataLoader(range(2 + 2 * model.current_epoch)))
    model.configure_optimizers = configure_optimizers
    trainer = quiet_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1)
    trainer.fit(model)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 * 0.5**2)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_take_turns_from_one_order(ranks):
    def run(rank):
        def batches(sampler, epochs=3, **options):
            model = TracedModel(loader=lambda _: loader(sampler, **options))
            quiet_trainer(max_epochs=epochs, **ddp(ranks)).fit(model)
            assert len(model.val_steps) == epochs
            return [model.batches(epoch) for epoch in range(epochs)]

        own = [[index] for index in range(rank, SAMPLES - SAMPLES % ranks, ranks)]
        named = Shuffling()
        named.num_replicas = ranks
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = {
                "buckets": batches(Buckets()),
                "workers": batches(Buckets(), num_workers=1, persistent_workers=True),
                "listed": batches(packed(0), 1),
                "unseeded": batches(Shuffling(seed=rank)),
                "unsized": batches(Unsized(), 1),
            }
        assert batches(own, 1) == [own]
        assert len(batches(named, 1)[0]) == len(padded(packed(0), ranks)) / ranks  # its attributes are no evidence
        assert rank or sum("`Unsized` has no `len()`" in str(warning.message) for warning in caught) == 1
        return found

    shares = on_ranks(ranks, run)
    orders = {name: [in_turns(epoch) for epoch in zip(*(own[name] for own in shares))] for name in shares[0]}
    assert orders["buckets"] == orders["workers"] == [padded(packed(epoch), ranks) for epoch in range(3)]
    assert orders["listed"] == orders["unsized"] == [padded(packed(0), ranks)]
    control = Shuffling()
    assert orders["unseeded"] == [padded(list(control), ranks) for _ in range(3)]


class Evaluated(TracedModel):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def validation_step(self, batch, batch_idx):
        self.val_seen += batch.tolist()
        self.mean.update(batch)
        self.log("metric", self.mean)
        self.log("value", batch.double().mean(), sync_dist=True, batch_size=len(batch))

    def predict_step(self, batch, batch_idx):
        return batch.tolist()


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("epoch")

    def write_on_epoch_end(self, trainer, model, predictions, indices):
        self.indices = indices


@pytest.mark.parametrize("make", [Buckets, Unsized, lambda: packed(0)])
def test_unpadded_evaluation_and_prediction_count_each_sample_once(make):
    assert len(packed(0)) % 4

    def run(_):
        models = {mode: Evaluated() for mode in (True, "unpadded")}
        for mode, model in models.items():
            trainer = quiet_trainer(use_distributed_sampler=mode, **ddp(4))
            (values,) = trainer.validate(model, loader(make()), verbose=False)
            samples = list(itertools.chain(*(packed(0) if mode == "unpadded" else padded(packed(0), 4))))
            assert values == pytest.approx(dict.fromkeys(("metric", "value"), sum(samples) / len(samples)))
        writer = Writer()
        predicted = quiet_trainer(callbacks=writer, **ddp(4)).predict(model, loader(make()))
        assert writer.indices == [predicted]
        return models["unpadded"].val_seen, predicted

    seen, predicted = zip(*on_ranks(4, run))
    assert (sorted(itertools.chain(*seen)), in_turns(predicted)) == (list(range(SAMPLES)), packed(0))


def test_prediction_on_one_device_keeps_the_batches():
    assert quiet_trainer().predict(Evaluated(), loader(Buckets())) == packed(0)


@pytest.mark.parametrize("mode", ["power", "binsearch", "estimate"])
def test_search_finds_a_budget_and_reports_the_samples(mode):
    def loss(batch):
        if tokens(batch) > 300:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return TracedModel.loss(model, batch)

    model = budgeted(samples=200)
    model.loss = loss
    tuner = Tuner(quiet_trainer(limit_val_batches=0))
    found = tuner.scale_batch_size(model, mode=mode, batch_arg_name="max_tokens", init_val=16, margin=0)
    assert 256 <= found <= 306
    report = tuner.batch_size_report
    trial = next(trial for trial in report.trials if trial.batch_size == found)
    assert found / 8 < trial.samples_per_batch < found / 3
    assert "samples/batch" in str(report)


def test_trials_in_a_later_epoch_are_as_long_as_in_the_first():
    def trial_batches(epoch):
        def loss(batch):
            counts[model.max_tokens] += model.trainer.tuning
            return TracedModel.loss(model, batch)

        counts = Counter()
        model = budgeted()
        model.loss = loss
        options = {"batch_arg_name": "max_tokens", "init_val": 50, "max_val": 100, "steps_per_trial": 5, "margin": 0}
        finder = finder_at("on_train_epoch_start", lambda trainer: trainer.current_epoch == epoch, **options)
        quiet_trainer(max_epochs=3, limit_val_batches=0, callbacks=finder).fit(model)
        assert model.batches(2) == packed(2, 100)
        return counts[50], counts[100]

    assert trial_batches(1) == trial_batches(0) == (5, 5)


@pytest.mark.parametrize("budget", [6, 24])
@pytest.mark.parametrize("workers", [0, 2])
def test_new_budget_goes_on_at_the_unseen_samples(budget, workers):
    model = budgeted(num_workers=workers)
    quiet_trainer(max_epochs=3, callbacks=BatchSizeScheduler({0: 12, 20: budget}, "max_tokens")).fit(model)
    before = 20 - len(packed(0))
    assert model.batches(1)[:before] == packed(1)[:before]
    assert sorted(model.order(1)) == list(range(SAMPLES))
    assert 0.75 * budget < max(map(tokens, model.batches(1)[before:])) <= max(budget, 7)
    assert (model.batches(2), len(model.val_steps)) == (packed(2, budget), 3)


def test_new_budget_on_ranks():
    def run(_):
        model = budgeted()
        quiet_trainer(max_epochs=2, callbacks=BatchSizeScheduler({0: 12, 3: 24}, "max_tokens"), **ddp(2)).fit(model)
        return model.batches(0), model.batches(1)

    first, second = (in_turns(epoch) for epoch in zip(*on_ranks(2, run)))
    once = [batch for index, batch in enumerate(first) if batch not in first[:index]]
    assert (sorted(itertools.chain(*once)), len(first) - len(once) <= 1) == (list(range(SAMPLES)), True)
    assert second == padded(packed(1, 24), 2)


def learner(make):
    return lambda: Learner(lambda: loader(make()))


@pytest.mark.parametrize("make", [Buckets, Shuffling, Unsized])
@pytest.mark.parametrize("at", [3, len(packed(0)), 20, 33])
def test_resumes_exactly(make, at):
    assert_resumes_exactly(learner(make), at)


@pytest.mark.parametrize("at", [4, 5, 7, 12])
def test_resumes_exactly_after_a_new_budget(at):
    def make():
        model = Learner(lambda: loader(Buckets(model.max_tokens)))
        model.max_tokens = 12
        return model

    assert_resumes_exactly(make, at, lambda: [BatchSizeScheduler({0: 12, 5: 24}, "max_tokens")])


@pytest.mark.parametrize("budget", [7, 24])
def test_resume_with_another_budget_takes_the_unseen_samples_in_its_batches(budget):
    whole = fit(learner(Buckets)(), ExactResume(), max_epochs=1)
    for at in (5, 7):  # the second checkpoint is the resumed run's
        with pytest.warns(UserWarning, match="`Buckets.budget` is not") if at == 5 else nullcontext():
            model = fit(learner(lambda: Buckets(budget))(), ExactResume(), at=at, max_epochs=1)
        whole.seen[at:] = model.seen
        assert sorted(itertools.chain(*whole.seen)) == list(range(SAMPLES))
        assert max(map(tokens, model.seen)) <= budget


@pytest.mark.parametrize("make", [Buckets, Shuffling])
def test_resumes_exactly_on_ranks(make):
    def run(_):
        whole = fit(learner(make)(), ExactResume(), **ddp(2))
        for at in (3, 8, 11, 16):
            with inexact_warnings() as said:
                model = fit(learner(make)(), ExactResume(), at=at, **ddp(2))
            assert (model.seen, model.weight, said) == (whole.seen[at:], whole.weight, []), at
        return whole.seen

    first, second = on_ranks(2, run)
    assert len(first) == len(second) > 16


def test_runs_in_micro_batches():
    models = [budgeted().double(), budgeted().double()]
    for model, size in zip(models, (None, 2)):
        model.loss = lambda batch, model=model: model.layer(batch.double().reshape(-1, 1) / 100).square().mean()
        quiet_trainer(max_epochs=2, micro_batch_size=size).fit(model)
    assert models[1].layer.weight.item() == pytest.approx(models[0].layer.weight.item(), rel=1e-12)
