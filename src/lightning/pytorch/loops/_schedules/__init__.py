# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Decides when the training loop steps the optimizer and the schedulers, and when it validates.

``accumulation`` knows which batches make up an optimizer step, and ``validation`` counts intervals in those steps.
``early_end`` catches up on both when an epoch ends before its announced length. ``learning_rate`` keeps a schedule in
line with a run whose number of steps has changed.

"""
