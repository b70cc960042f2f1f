# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A device whose allocator caches, fragments and refuses as CUDA's does, for a model that really runs on the CPU."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from lightning.pytorch.utilities._memory import gauge
from tests_pytorch.helpers.capped import MIB
from tests_pytorch.helpers.searching import Limited

SEGMENT = 2 * MIB


class FakeDevice:
    """Has the functions of ``torch.cuda`` that a gauge calls.

    Memory is reserved in segments, and a freed block stays in its segment. A block is cut from the smallest gap that
    holds it. Only a wholly free segment can go back, which happens on request or before giving up.

    """

    def __init__(self, total, others=0, spills=False, has_statistics=True):
        self.total, self.others, self.spills, self.has_statistics = total, others, spills, has_statistics
        self.segments, self.peak, self.most_reserved = [], 0, 0

    def allocate(self, size):
        gaps = [(length, id(s), s, start) for s in self.segments for start, length in self._gaps(s) if length >= size]
        segment, start = min(gaps, key=lambda gap: gap[:2])[2:] if gaps else (self._reserve(size), 0)
        segment.blocks[start] = size
        self.peak = max(self.peak, self._allocated())
        return Block(segment, start)

    def _gaps(self, segment):
        edges = [0, *(edge for at in sorted(segment.blocks) for edge in (at, at + segment.blocks[at])), segment.size]
        return [(start, end - start) for start, end in zip(edges[::2], edges[1::2])]

    def _reserve(self, size):
        size = -(-size // SEGMENT) * SEGMENT
        if size > self.mem_get_info()[0]:
            self.empty_cache()
        if size > self.mem_get_info()[0] and not self.spills:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        self.segments.append(SimpleNamespace(size=size, blocks={}))
        self.most_reserved = max(self.most_reserved, self.memory_reserved())
        return self.segments[-1]

    def _allocated(self):
        return sum(sum(segment.blocks.values()) for segment in self.segments)

    def _statistic(self, value):
        if not self.has_statistics:
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
        return value

    def memory_allocated(self, _=None):
        return self._statistic(self._allocated())

    def max_memory_allocated(self, _=None):
        return self._statistic(self.peak)

    def reset_peak_memory_stats(self, _=None):
        self.peak = self._statistic(self._allocated())

    def memory_reserved(self, _=None):
        return sum(segment.size for segment in self.segments)

    def mem_get_info(self, _=None):
        return max(self.total - self.others - self.memory_reserved(), 0), self.total

    def empty_cache(self):
        self.segments = [segment for segment in self.segments if segment.blocks]

    def synchronize(self, _=None):
        pass

    def get_device_properties(self, _=None):
        return SimpleNamespace(is_integrated=self.spills)

    @contextmanager
    def in_use(self):
        with mock.patch.object(gauge, "_gauge_for", lambda device, _: gauge._accelerator_gauge(self, device)):
            yield


class Block:
    def __init__(self, segment, start):
        self.segment, self.start = segment, start

    def __del__(self):
        del self.segment.blocks[self.start]


class Layer(torch.autograd.Function):
    """Holds a block from its forward pass to its backward pass."""

    @staticmethod
    def forward(ctx, value, device, size):
        ctx.block = device.allocate(size)
        return value + 0

    @staticmethod
    def backward(ctx, gradient):
        del ctx.block
        return gradient + 0, None, None


class OnDevice(Limited):
    """Takes a MiB a sample in four layers.

    Its optimizer's state and its step's temporaries take ``state`` MiB each.

    """

    def __init__(self, device, state=0, workspace=0, **kwargs):
        super().__init__(10**9, **kwargs)
        self.fake, self.state, self.workspace, self.shapes = device, state, workspace, set()

    def loss(self, batch):
        loss = super().loss(batch)
        if self.workspace and len(batch) not in self.shapes:  # as cuDNN does, it takes what it can get
            self.shapes.add(len(batch))
            self.fake.allocate(int(self.workspace * self.fake.mem_get_info()[0]))
            self.fake.empty_cache()
        for _ in range(4):
            loss = Layer.apply(loss, self.fake, len(batch) * MIB // 4)
        return loss

    def configure_optimizers(self):
        model = self

        class Stateful(torch.optim.SGD):
            page_mng = SimpleNamespace(paged_tensors=[])

            def step(self, closure=None):
                loss, state = super().step(closure), self.state[model.layer.weight]
                if model.state and "block" not in state:
                    state["block"] = model.fake.allocate(model.state * MIB)
                    self.page_mng.paged_tensors.append(state["block"])
                temporary = model.fake.allocate(model.state * MIB + 1)
                torch.ones(1)
                del temporary
                return loss

        return Stateful(self.parameters(), lr=0.01)
