# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""What we assume of private names.

`make matrix` runs this on the oldest and the newest torch and torchdata.

"""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning.pytorch.utilities._compat import loaders as internals
from tests_pytorch.helpers.resizing import StatefulStream
from tests_pytorch.helpers.traced import Stream

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("workers", "in_flight"), [(0, 0), (1, 2)])
def test_undrawn_indices_can_be_taken_and_given_back(kind, workers, in_flight, drop_last):
    iterator = iter(kind(range(11), 2, num_workers=workers, drop_last=drop_last))
    next(iterator)
    assert internals._batches_in_flight(iterator) == in_flight
    undrawn = list(internals._undrawn_indices(iterator, is_batched=True))
    assert undrawn == list(range(2 + 2 * in_flight, 11))
    internals._set_undrawn(iterator, BatchSampler(undrawn, 2, False))
    assert sum(lists(iterator), []) == list(range(2, 11))
    assert internals._undrawn_indices(iter([]), is_batched=True) is None


def test_iterator_draws_one_seed():
    generator, twin = torch.Generator(), torch.Generator()
    iter(DataLoader(range(2), generator=generator))
    internals._draw_worker_seed(twin)
    assert torch.equal(generator.get_state(), twin.get_state())


def test_persistent_workers_take_one_pass_from_elsewhere_and_can_be_stopped():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    assert lists(loader) == [[0, 1], [2, 3]]
    with internals._indices_from(loader, BatchSampler([3], 2, False), torch.Generator()):
        iterator = iter(loader)
    assert [next(iterator).tolist(), next(iterator, None), lists(loader)] == [[3], None, [[0, 1], [2, 3]]]
    internals._stop_workers(internals._cached_iterator(loader))
    assert not any(worker.is_alive() for worker in iterator._workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdatas_state(workers):
    loader = StatefulDataLoader(range(10), 3, shuffle=True, num_workers=workers)
    next(iter(loader))
    state = loader.state_dict()
    batches, samples, shuffle = internals._sampler_progress(state)
    assert (batches, samples, shuffle.dtype, internals._pass_has_ended(state)) == (1, 3, torch.uint8, False)
    fresh = StatefulDataLoader(range(10), 5, num_workers=workers)
    fresh.load_state_dict(internals._without_order(state))
    assert sum(lists(fresh), []) == list(range(10))


@pytest.mark.parametrize(("stream", "expected"), [(Stream(4), True), (StatefulStream(4), False)])
def test_state_of_a_stream(stream, expected):
    assert internals._counts_batches_only(StatefulDataLoader(stream).state_dict()) == expected
