# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import os
import signal
import time
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    BatchSizeScheduler,
    ExactResume,
    LambdaCallback,
    OnExceptionCheckpoint,
)
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import RebatchedLoader
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.resumed import Learner, fit, inexact_warnings

pytestmark = [pytest.mark.long, on_linux, pytest.mark.timeout(120)]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(range(self.samples))


class Overstated(Stream):
    def __len__(self):
        return 30


class Validating(Learner):
    def on_fit_start(self):
        self.validated = []

    def validation_step(self, batch, batch_idx):
        self.log("val", self.w.float(), sync_dist=True, batch_size=1)
        self.validated += [self.global_step] * (batch_idx == 0)

    def val_dataloader(self):
        return DataLoader(range(6))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


LOADERS = {
    "stream": lambda samples: DataLoader(Stream(samples), 2),
    "indexed": lambda samples: DataLoader(range(samples), 2),
    "overstated length": lambda samples: DataLoader(Overstated(samples), 2),
    "rebatched": lambda samples: RebatchedLoader(DataLoader(Stream(samples), 3), 2),
    "two": lambda samples: [DataLoader(range(samples), 2), DataLoader(range(4), 2)],
}


@pytest.mark.parametrize("micro_batch_size", [None, "auto"])
@pytest.mark.parametrize(("ranks", "accumulation"), [(2, 1), (3, 2)])
def test_uneven_data_gives_the_run_of_the_shortest_ranks_length(ranks, accumulation, micro_batch_size):
    def run(rank):
        def outcome(loader, samples, **flags):
            model = Validating(lambda: LOADERS[loader](samples))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                strategy = DDPStrategy()
                flags.update(devices=ranks, strategy=strategy, use_distributed_sampler=False, max_epochs=2)
                fit(model, accumulate_grad_batches=accumulation, micro_batch_size=micro_batch_size, **flags)
            said = [str(w.message) for w in caught if "batch(es)" in str(w.message) or "promised" in str(w.message)]
            return (model.validated, model.trainer.optimizers[0].param_groups[0]["lr"], model.weight), said

        for loader in LOADERS:
            for flags in ({}, {"val_check_interval": 0.5}) if loader == "indexed" else ({},):
                found, said = outcome(loader, [14, 10, 12][rank], **flags)
                assert found == outcome(loader, 10, **flags)[0], loader
                assert len(found[0]) >= 2
                assert len(said) == (rank == 0), said

    on_ranks(ranks, run)


def test_reload_on_ranks_of_uneven_length():
    def run(rank):
        model = Validating(lambda: DataLoader(range(12 + 12 * rank), model.batch_size))
        flags = {"devices": 2, "strategy": DDPStrategy(), "use_distributed_sampler": False, "val_check_interval": 0.5}
        return fit(model, BatchSizeScheduler({1: 1}), max_epochs=1, **flags).validated

    assert on_ranks(2, run) == [[5, 10]] * 2


@pytest.mark.parametrize(
    ("loader", "flags"),
    [
        ("rebatched", {}),
        ("stream", {"micro_batch_size": "auto"}),
        ("indexed", {"micro_batch_size": "auto", "use_distributed_sampler": False}),
        ("indexed", {"micro_batch_size": 1, "accumulate_grad_batches": 2}),
    ],
)
def test_a_batch_has_one_vote_and_micro_batches_add_one_reduction(loader, flags):
    def run(_):
        def count(steps):
            names = ("all_reduce", "broadcast", "all_gather", "barrier", "all_gather_object", "broadcast_object_list")
            calls = Counter()
            with mock.patch.multiple(dist, **{name: counted(calls, name) for name in names}):
                trainer = Trainer(accelerator="cpu", devices=2, strategy=DDPStrategy(), max_steps=steps, **quiet)
                trainer.fit(Learner(lambda: LOADERS[loader](100)))
            return calls

        return count(9) - count(4)

    def counted(calls, name):
        original = getattr(dist, name)
        return lambda *args, **kwargs: calls.update([name]) or original(*args, **kwargs)

    quiet = {"barebones": True, **flags}
    per_batch = 2 if "micro_batch_size" in flags else 1
    assert on_ranks(2, run) == [{"all_reduce": 5 * flags.get("accumulate_grad_batches", 1) * per_batch}] * 2


def sending(number, rank, hook, batch):
    def send(trainer, *_):
        if (trainer.global_rank, trainer.fit_loop.total_batch_idx) == (rank, batch):
            os.kill(os.getpid(), number)

    return LambdaCallback(**{hook: send})


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 3}, {"micro_batch_size": "auto"}])
@pytest.mark.parametrize("loader", [lambda: DataLoader(range(24), 3, shuffle=True), lambda: DataLoader(Stream(12), 3)])
def test_preempted_run_resumes_bit_for_bit(loader, options):
    def run(_):
        def outcome(*callbacks, at=None):
            model = Validating(loader)
            flags = {"devices": 2, "strategy": DDPStrategy(), **options}
            fit(model, ExactResume(), OnExceptionCheckpoint("saved", "stop"), *callbacks, at=at, **flags)
            return model.weight

        whole = outcome()
        moments = [
            (0, "on_before_backward", 1),
            (1, "on_train_batch_end", 3),
            (1, "on_validation_batch_start", 7),
            (0, "on_train_epoch_start", 3),
        ]
        for moment in moments:
            with inexact_warnings() as caught:
                with pytest.raises(SIGTERMException):
                    outcome(sending(signal.SIGTERM, *moment))
                assert outcome(at="stop") == whole, moment
            assert caught == []

    on_ranks(2, run)


class Branching(Learner):
    """Uses one parameter only in the first batch of each window of two."""

    def __init__(self):
        super().__init__()
        self.branch = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss if batch_idx % 2 else loss + self.branch * batch.sum()


def test_resumed_window_reduces_a_gradient_that_only_its_earlier_batches_have():
    def run(_):
        def outcome(*callbacks, at=None):
            model = Branching()
            flags = {"devices": 2, "strategy": DDPStrategy(find_unused_parameters=True), "accumulate_grad_batches": 2}
            fit(model, ExactResume(), OnExceptionCheckpoint("saved", "stop"), *callbacks, at=at, **flags)
            return model.weight, model.branch.item()

        whole = outcome()
        with pytest.raises(SIGTERMException):
            outcome(sending(signal.SIGTERM, 0, "on_train_batch_end", 0))
        assert outcome(at="stop") == whole

    on_ranks(2, run)


class Fetching(Validating):
    def training_step(self, dataloader_iter):
        first, *_ = next(dataloader_iter)
        second, *_ = next(dataloader_iter)
        return super().training_step([first, second], 0)


@pytest.mark.parametrize("samples", [(8, 12), (14, 10, 12)])
def test_a_step_that_fetches_from_an_uneven_rebatched_loader(samples):
    def run(rank):
        def outcome(count):
            torch.manual_seed(0)
            model = Fetching(lambda: LOADERS["rebatched"](count))
            fit(model, devices=len(samples), strategy=DDPStrategy())
            return model.weight, model.seen, model.validated

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert outcome(samples[rank]) == outcome(min(samples))
        return sum("ran out of training batches first" in str(warning.message) for warning in caught)

    assert on_ranks(len(samples), run, seconds=30) == [1] + [0] * (len(samples) - 1)


def test_batch_that_an_uneven_epoch_left_out_does_not_begin_the_resumed_one():
    def run(rank):
        def outcome(*callbacks, at=None):
            model = Learner(lambda: DataLoader(Stream([23, 5][rank]), 2))
            flags = {"devices": 2, "strategy": DDPStrategy(), "max_epochs": 2}
            fit(model, ExactResume(), OnExceptionCheckpoint("saved", "stop"), *callbacks, at=at, **flags)
            return model.seen[-3:], model.weight

        whole = outcome()
        with pytest.raises(SIGTERMException):
            outcome(sending(signal.SIGTERM, 0, "on_before_backward", 2))
        assert outcome(at="stop") == whole

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("hook", "batches"), [("on_before_backward", 2), ("on_train_batch_end", 2), ("on_validation_batch_start", 2)]
)
def test_where_micro_batches_stop_after_a_signal(hook, batches):
    def run(_):
        model = Validating(lambda: LOADERS["indexed"](40))
        flags = {"devices": 2, "strategy": DDPStrategy(), "val_check_interval": 2 if "validation" in hook else 8}
        with pytest.raises(SIGTERMException):
            fit(model, sending(signal.SIGTERM, 1, hook, 1), micro_batch_size="auto", **flags)
        return model.global_step

    assert on_ranks(2, run) == [batches] * 2


def test_micro_batches_on_a_dataset_that_shrinks_on_one_rank():
    def run(rank):
        def outcome(samples):
            data = list(range(20))

            def shrink(*_):
                del data[samples:]

            model = Validating(lambda: DataLoader(data, 2))
            flags = {"devices": 2, "strategy": DDPStrategy(), "use_distributed_sampler": False, "max_epochs": 2}
            return fit(model, LambdaCallback(on_train_epoch_end=shrink), micro_batch_size="auto", **flags).weight

        assert outcome(10 + 4 * rank) == outcome(10)

    on_ranks(2, run, seconds=30)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_micro_batches_do_not_trust_the_length_of_a_batch_sampler(accumulation):
    class Buckets:
        def __init__(self, batches):
            self.batches = batches

        def __len__(self):
            return 10

        def __iter__(self):
            return ([index, index + 1] for index in range(self.batches))

    def run(rank):
        def outcome(batches):
            model = Validating(lambda: DataLoader(range(20), batch_sampler=Buckets(batches)))
            flags = {"devices": 2, "strategy": DDPStrategy(), "use_distributed_sampler": False, "max_epochs": 2}
            fit(model, micro_batch_size="auto", accumulate_grad_batches=accumulation, **flags)
            return model.validated, model.weight

        assert outcome(5 + 2 * rank) == outcome(5)

    on_ranks(2, run)


def test_no_rank_resumes_from_the_checkpoint_of_an_exception_after_the_run_has_ended():
    class SlowDisk(TorchCheckpointIO):
        def remove_checkpoint(self, path):
            time.sleep(0.5)
            super().remove_checkpoint(path)

    def run(_):
        def outcome(*callbacks):
            flags = {"devices": 2, "strategy": DDPStrategy(), "plugins": SlowDisk(), "max_epochs": 1}
            return fit(Learner(), ExactResume(), OnExceptionCheckpoint("saved", "stop"), *callbacks, **flags)

        with pytest.raises(SIGTERMException):
            outcome(sending(signal.SIGTERM, 0, "on_before_backward", 0))
        return len(outcome().seen), len(outcome().seen)  # rank 1 begins the second while the file is still there

    assert [after_the_end - resumed for resumed, after_the_end in on_ranks(2, run)] == [1, 1]


def test_requeued_run_resumes_bit_for_bit():
    def run(rank):
        def outcome(*callbacks):
            flags = {"devices": 2, "strategy": DDPStrategy(), "plugins": SLURMEnvironment(), "default_root_dir": "job"}
            return fit(Learner(), ExactResume(), *callbacks, **flags)

        os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_ID="7", SLURM_NODEID="0")
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
        with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0):
            whole = outcome(sending(signal.SIGUSR1, 1, "on_before_backward", 2))
        resumed = outcome()
        assert (resumed.seen, resumed.weight) == (whole.seen[3:], whole.weight)

    on_ranks(2, run)


@pytest.mark.parametrize("during", ["search", "retry"])
def test_signal_during_a_search_or_a_retry(during):
    class Interrupted(Learner):
        def forward(self, x):
            if self.global_rank == 1 and len(x) > 2:
                os.kill(os.getpid(), signal.SIGTERM)
                raise torch.cuda.OutOfMemoryError
            return x

    class Late(BatchSizeFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, model):
            self.scale_batch_size(trainer, model)

    def run(_):
        model = Interrupted()
        options = {"micro_batch_size": "auto"} if during == "retry" else {}
        with pytest.raises(SIGTERMException):
            fit(model, *[Late()] * (during == "search"), devices=2, strategy=DDPStrategy(), **options)
        return model.global_step

    assert on_ranks(2, run) == [int(during == "retry")] * 2
