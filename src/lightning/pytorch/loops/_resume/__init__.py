# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Resumes ``fit`` from a checkpoint.

``migrate`` brings an older checkpoint up to date, and ``restart`` finds the point at which it was saved. ``changes``
lets the user take settings from the code instead. For ``ExactResume``, ``exact`` collects the state that ``logs``,
``model_state`` and ``savers`` describe, ``restore`` loads it, and ``compare`` names what still differs. ``seeds``
covers the random numbers of dataloader workers.

"""
