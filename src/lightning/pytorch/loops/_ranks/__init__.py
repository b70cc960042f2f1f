# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps ranks that have different numbers of batches from waiting for each other.

In training, ``uneven`` ends the epoch on all ranks as soon as one runs out of data. In evaluation, ``unpadded`` lets
each rank run its own number of batches, and syncs the results afterwards.

"""
