# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Saves live objects, and restores them in place.

``walk`` finds all that an object holds, and ``copies`` copies each single object. Two things are built on those: a
``snapshot`` copies everything once, into a ``tensor_store``, and a ``tracker`` copies before each step only what steps
change. ``model``, ``data`` and ``rng`` say what to copy of each. For checkpoints, ``serialize`` encodes values as plain
data, ``records`` gives that data a version, and ``samplers`` applies both to a user's sampler.

"""
