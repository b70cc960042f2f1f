# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Searches for the batch size.

``search`` asks a ``policy`` for the next size, until that has an answer. A policy sees only the ``evidence`` of earlier
trials, from which ``peak_model`` predicts the limit. ``trial`` runs one size, while ``meter`` reads its memory and
``stopwatch`` its speed. ``options`` checks the arguments, and ``saved`` keeps the answer in checkpoints.

"""
