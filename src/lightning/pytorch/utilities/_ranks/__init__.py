# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Shards data across ranks, so that an epoch has each sample once.

``samplers`` has all ranks shard one order of a user's sampler, and ``batch_samplers`` does the same for whole batches.
Both compare the ranks' indices through ``collectives``, which also notices when a user's code communicates.

"""
