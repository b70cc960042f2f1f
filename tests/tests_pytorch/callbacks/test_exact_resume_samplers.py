# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Users' samplers and streams under `ExactResume`: saving changes nothing, and a resume is exact or says so."""

import itertools
import random
import re

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
    WeightedRandomSampler,
    random_split,
)

from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ExactResume, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from tests_pytorch.helpers.capped import on_linux
from tests_pytorch.helpers.ranks import orders_on_ranks
from tests_pytorch.helpers.resumed import Learner, assert_resumes_exactly, fit, inexact_warnings
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = pytest.mark.long


class Unseeded(Sampler):
    def __len__(self):
        return 12

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(12), 12))


def test_sampler_that_the_system_seeds_resumes_from_its_list():
    whole = fit(Learner(lambda: DataLoader(range(12), 3, sampler=Unseeded())), ExactResume(), max_epochs=1)
    resumed = fit(Learner(lambda: DataLoader(range(12), 3, sampler=Unseeded())), ExactResume(), at=2, max_epochs=1)
    assert resumed.seen == whole.seen[2:]


class UnseededOneByOne(Unseeded):
    def __iter__(self):
        return (index for index in super().__iter__())


@pytest.mark.parametrize("holds_batches", [False, True])
def test_order_that_cannot_be_replayed_or_listed_resumes_with_the_unseen_samples(holds_batches):
    def loader():
        batches = (type("Own", (BatchSampler,), {}) if holds_batches else BatchSampler)(UnseededOneByOne(), 3, False)
        return DataLoader(range(12), batch_sampler=batches)

    whole = fit(Learner(loader), ExactResume(), max_epochs=1)
    with pytest.warns(UserWarning, match="not exact: .*continues with the unseen samples"):
        resumed = fit(Learner(loader), ExactResume(), at=2, max_epochs=1)
    assert sorted(sum(whole.seen[:2] + resumed.seen, [])) == list(range(12))


class Adapting(Unseeded):
    level = 0

    def __iter__(self):
        for _ in range(12):
            yield self.level


class DrawingAsItGoes(Unseeded):
    def __iter__(self):
        return (int(torch.randint(12, ())) for _ in range(12))


@pytest.mark.parametrize("kind", [Adapting, DrawingAsItGoes])
def test_saving_does_not_run_the_sampler_on(kind):
    class Rising(Learner):
        def on_train_batch_end(self, *_):
            self.trainer.train_dataloader.sampler.level = self.global_step

    def run(*callbacks):
        return fit(Rising(lambda: DataLoader(range(12), 3, sampler=kind())), *callbacks, max_epochs=1).seen

    assert run(ExactResume()) == run()


class Curriculum(Sampler):
    """Its state is a number, a list, a tensor and a helper object."""

    class Schedule:
        level = 0

    def __init__(self, samples=12, step=1):
        self.samples = samples
        self.step = step
        self.order = list(range(samples))
        self.counts = torch.zeros(samples)
        self.schedule = self.Schedule()
        self.offset = random.randrange(1000)

    def __len__(self):
        return self.samples

    def __iter__(self):
        self.schedule.level += self.step
        self.counts[self.order[0]] += 1
        random.Random(self.offset + self.schedule.level + int(self.counts.argmax())).shuffle(self.order)
        yield from self.order


class WithState(Sampler):
    def __init__(self):
        self._passes = iter(range(100))
        self.drawn = 0

    def __len__(self):
        return 12

    def __iter__(self):
        self.drawn += 1
        return iter(np.roll(np.arange(12), next(self._passes)))

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self._passes = iter(range(state["drawn"], 100))


class RefillsItsList:
    def __len__(self):
        return 4

    def __iter__(self):
        batch = []
        for index in np.random.permutation(12):
            batch.append(index)
            if len(batch) == 3:
                yield batch
                batch.clear()


class Pairs(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, key):
        return key[0] * key[1]


class ScaledBatches:
    """Yields tuples, as multi-scale samplers do."""

    def __len__(self):
        return 4

    def __iter__(self):
        return iter([[(index, random.choice([1, 2])) for index in range(i, 12, 4)] for i in range(4)])


LOADERS = {
    "attributes": lambda: DataLoader(range(12), 3, sampler=Curriculum()),
    "short last batch": lambda: DataLoader(range(12), 5, sampler=Curriculum()),
    "drop_last": lambda: DataLoader(range(12), 5, sampler=Curriculum(), drop_last=True),
    "state_dict": lambda: DataLoader(range(12), 3, sampler=WithState()),
    "refilled": lambda: DataLoader(range(12), batch_sampler=RefillsItsList()),
    "tuples": lambda: DataLoader(Pairs(), batch_sampler=ScaledBatches()),
    "no batching": lambda: DataLoader(torch.arange(12), None, sampler=torch.arange(12).flip(0).split(3)),
    "no length": lambda: DataLoader(range(12), 3, sampler=type("Unsized", (Curriculum,), {"__len__": None})()),
    "cycled": lambda: [DataLoader(range(12), 3), DataLoader(range(12), 6, sampler=Curriculum())],
}


@pytest.mark.parametrize("at", [3, 4, 5])
@pytest.mark.parametrize("loader", LOADERS)
def test_later_epochs_get_their_orders(loader, at):
    assert_resumes_exactly(lambda: Learner(LOADERS[loader]), at)


@pytest.mark.parametrize("row", [list, np.array, torch.tensor])
def test_many_batches_keep_their_type(row):
    class Listed:
        def __len__(self):
            return 100

        def __iter__(self):
            return iter([row(random.SystemRandom().sample(range(12), 1 + index % 3)) for index in range(100)])

    def run(at=None):
        model = Learner(lambda: DataLoader(torch.arange(12), None, sampler=Listed()))
        return fit(model, ExactResume(), at=at, max_epochs=1, limit_train_batches=4).seen

    assert run()[2:] == run(at=2)


@on_linux
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1), (2, 3)])
def test_sampler_that_yields_one_by_one_resumes_on_another_number_of_ranks(tmp_path, before, after):
    class OneByOne(BatchSampler):
        pass

    def loader(_):
        return DataLoader(range(60), batch_sampler=OneByOne(RandomSampler(range(60)), 1, False))

    assert sorted(set(orders_on_ranks(tmp_path, loader, before, after, ExactResume()))) == list(range(60))


def test_weights_that_change_in_mid_epoch():
    class Reweighting(Learner):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.train_dataloader.sampler.weights[batch] /= 10

    def loader():
        return DataLoader(range(12), 3, sampler=WeightedRandomSampler(torch.ones(12), 12))

    assert_resumes_exactly(lambda: Reweighting(loader), at=6)


def test_search_leaves_a_samplers_array_alone():
    class InPlace(Sampler):
        def __init__(self):
            self.order = np.arange(12)

        def __len__(self):
            return 12

        def __iter__(self):
            np.random.shuffle(self.order)
            return iter(self.order)

    def last_batches(searches):
        seed_everything(0, verbose=False)
        loader = DataLoader(range(12), 3, sampler=InPlace())
        model = Learner(lambda: loader)
        trainer = quiet_trainer(max_epochs=2)
        if searches:
            Tuner(trainer).lr_find(model, num_training=6, update_attr=False)
        trainer.fit(model)
        return model.seen[-8:]

    assert last_batches(searches=True) == last_batches(searches=False)


class Cycling(Sampler):
    def __init__(self):
        self.indices = itertools.cycle(range(7))

    def __len__(self):
        return 12

    def __iter__(self):
        return itertools.islice(self.indices, 12)


class Stream(IterableDataset):
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        return (index + random.random() / 2 for index in self.shuffle(range(12), 12))


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (lambda: DataLoader(range(12), 3), lambda: DataLoader(range(15), 3), r"lengths were \[12\], and are \[15\]"),
        (lambda: DataLoader(range(12), 3, shuffle=True), lambda: DataLoader(range(12), 3), "could not be replayed"),
        (LOADERS["attributes"], lambda: DataLoader(range(12), 3, sampler=Curriculum(step=2)), "Curriculum.step"),
        (lambda: DataLoader(range(12), 3, sampler=DrawingAsItGoes()), None, "gave another order"),
        (lambda: DataLoader(random_split(range(24), [12, 12])[0], 3), None, "a `Subset` has other indices"),
        (lambda: DataLoader(range(12), 3, sampler=Cycling()), None, "`Cycling.indices` is an iterator"),
        (lambda: DataLoader(Stream(random.SystemRandom().sample), 3), None, "led to another batch"),
    ],
)
def test_one_warning_says_what_differs(first, second, reason):
    fit(Learner(first), ExactResume())
    with inexact_warnings() as caught:
        fit(Learner(second or first), ExactResume(), at=6)
    (message,) = caught
    assert re.match(f"The resumed run is not exact: .*{reason}", message)


def test_stream_with_random_augmentation_is_no_false_alarm():
    assert_resumes_exactly(lambda: Learner(lambda: DataLoader(Stream(random.sample), 3)), at=6)


def test_stream_whose_epoch_a_hook_has_ended():
    class Impatient(Learner):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    def run(at=None):
        saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, enable_version_counter=False)
        return fit(Impatient(lambda: DataLoader(Stream(random.sample), 2)), ExactResume(), saver, at=at)

    whole = run()
    resumed = run(at="epoch=0")
    assert (resumed.seen, resumed.weight) == (whole.seen[2:], whole.weight)


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return float(np.sum(index)) + (random.random() + np.random.rand() + torch.rand(1).item()) / 4


@pytest.mark.parametrize(
    "make",
    [
        lambda **workers: DataLoader(Noisy(), 3, shuffle=True, **workers),
        lambda **workers: DataLoader(Subset(Noisy(), range(12)), 3, sampler=Curriculum(), **workers),
        lambda **workers: DataLoader(Noisy(), batch_sampler=[[0, 1], [2], [3, 4, 5], [6]], **workers),
        lambda **workers: DataLoader(Noisy(), None, sampler=[0, 1, 2, 3], **workers),
    ],
)
@pytest.mark.filterwarnings("error:.*inside dataloader workers")
def test_seeded_samples_are_the_same_with_any_workers(make):
    whole = fit(Learner(lambda: make(num_workers=2, persistent_workers=True)), ExactResume(seed_samples=True))
    samples = [sample for batch in whole.seen for sample in batch]
    assert len({sample % 1 for sample in samples}) == len(samples)
    for workers in (0, 1):
        resumed = fit(Learner(lambda: make(num_workers=workers)), ExactResume(seed_samples=True), at=6)  # noqa: B023
        assert (resumed.seen, resumed.weight) == (whole.seen[6:], whole.weight)


def test_a_samples_seed_does_not_depend_on_the_batch_size():
    def samples(size, seed=0):
        model = Learner(lambda: DataLoader(Noisy(), size))
        fit(model, ExactResume(seed_samples=True), max_epochs=1, seed=seed)
        return sum(model.seen, [])

    assert samples(3) == samples(5) != samples(5, seed=1)


def test_seed_samples_as_text_is_refused():
    with pytest.raises(ValueError, match="`seed_samples` must be `True` or `False`"):
        ExactResume(seed_samples="false")


def test_hugging_face_stream_has_whole_epochs_after_the_resumed_one():
    datasets = pytest.importorskip("datasets")
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    def loader():
        stream = datasets.Dataset.from_dict({"x": range(12)}).to_iterable_dataset(num_shards=2)
        return loaders.StatefulDataLoader(stream, 3, collate_fn=lambda rows: torch.tensor([row["x"] for row in rows]))

    for at in (2, 4):
        assert_resumes_exactly(lambda: Learner(loader), at)
