# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Runs the model on throw-away loops in the middle of a run, and leaves the run as it was.

A ``session`` saves the ``run_state`` once, and gives each trial its own loops and ``data``. ``ranks`` lets each process
run its trial alone, and then has them vote. ``tuner_run`` undoes what starting the Trainer for a ``Tuner`` changes, and
``hyperparameters`` tells the loggers the result.

"""
