# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""The device shows the faults that the other tests look for, and the simulated one behaves as a GPU does in that."""

import pytest
import torch
import torch.distributed as dist

from tests_pytorch.helpers.capped import MIB
from tests_pytorch.helpers.devices import DEVICE, needs_accelerator, only_on
from tests_pytorch.helpers.ranks import on_ranks
from tests_pytorch.helpers.wide import Wide, fit

pytestmark = [pytest.mark.device, needs_accelerator]


def test_memory_runs_out_at_the_cap():
    DEVICE.run_capped(64 * MIB, lambda: torch.empty(32 * MIB, dtype=torch.uint8, device=DEVICE.name).shape)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        DEVICE.run_capped(64 * MIB, lambda: torch.empty(128 * MIB, dtype=torch.uint8, device=DEVICE.name))


def test_tensors_on_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, 2, device=DEVICE.name) @ torch.ones(2, 2)


def test_it_draws_from_a_generator_of_its_own():
    host, own = torch.get_rng_state(), DEVICE.module.get_rng_state()
    dropped = torch.nn.functional.dropout(torch.ones(64, device=DEVICE.name)).tolist()
    assert torch.equal(torch.get_rng_state(), host)
    DEVICE.module.set_rng_state(own)
    assert torch.nn.functional.dropout(torch.ones(64, device=DEVICE.name)).tolist() == dropped


def test_waits_are_counted():
    values = torch.ones(4, device=DEVICE.name)
    waiting = (values.cpu, values.nonzero, values[0].item, values.exp, lambda: values.to("cpu", non_blocking=True))
    assert list(map(DEVICE.synchronizations, waiting)) == [1, 1, 1, 0, 0]


@only_on("sim")
def test_non_blocking_copy_arrives_late():
    copy = torch.ones(4, device=DEVICE.name).to("cpu", non_blocking=True)
    assert copy.isnan().all()
    DEVICE.module.synchronize()
    assert copy.tolist() == [1] * 4


def reduce_a_host_tensor(_):
    fit(Wide(), ranks=DEVICE.ranks, max_steps=1)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))


def test_process_group_refuses_host_tensors():
    on_ranks(DEVICE.ranks, reduce_a_host_tensor)
