# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Searches for the learning rate.

``sweep`` takes one optimizer step at each learning rate, ``curve`` finds where the loss falls, and ``apply`` gives the
result to the optimizer and its schedulers.

"""
