# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Batches that are filled up to a number of tokens."""

import random

from torch.utils.data import DataLoader

SAMPLES = 40


def tokens(indices):
    return sum(int(index) % 7 + 1 for index in indices)


def pack(order, budget):
    batches = [[]]
    for index in order:
        if batches[-1] and tokens([*batches[-1], index]) > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def packed(epoch, budget=12, samples=SAMPLES):
    return pack(random.Random(6 - epoch).sample(range(samples), samples), budget)


def loader(sampler, samples=SAMPLES, **options):
    return DataLoader(range(samples), batch_sampler=sampler, **options)
