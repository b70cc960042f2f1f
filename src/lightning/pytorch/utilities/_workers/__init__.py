# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Keeps dataloader workers from ending or hanging a run.

``signals`` gives a dataloader processes that outlive a SIGTERM to their rank. On older versions of Python, ``forks``
also starts such a process again if it hangs as it is forked.

"""
