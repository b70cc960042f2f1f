# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Implements ``Trainer(micro_batch_size=...)``.

The loops hand each batch to `connector`. A `runner` then tries the batch's plans in order, and rolls back each attempt
that fails. `fixed`, `auto`, `sharded` and `manual` each hold one kind of runner, and `plans` remembers what has fitted.
`batch` and `split` take a batch apart, and `recompute` and `offload` make a whole one fit. Before the first split,
`checker` has `check` compare the step on a few samples, whole and in halves. That gives the laws of the loss (`terms`),
and the rules by which `outputs`, `logs` and `metrics` join the micro-batches' values. `training` adds up the gradients.

"""
