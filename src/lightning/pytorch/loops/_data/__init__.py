# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Tracks where training stands in its data, so that another dataloader can continue from there.

``epoch`` holds one ``position`` for each training dataloader. That is ``indexed`` for a map-style dataset, with the
sampler's ``order``, and ``iterable`` for any other. Each reports a place, as described in ``record``, and can seek one.
``reload`` hands the places to new dataloaders of this run, and ``checkpoint`` hands them to a resumed run.

"""
