# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import json
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from torch.multiprocessing.spawn import ProcessException

from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")


class Reporting(TracedModel):
    def on_validation_end(self):
        self.events.append(("logged at", self.trainer.fit_loop.epoch_loop._batches_that_stepped))

    def on_train_epoch_end(self):
        self.events.append(("epoch end", self.global_step))

    def teardown(self, stage):
        course = [event[:-1] if event[0] in ("train", "val") else event for event in self.events]
        Path(f"{self.global_rank}.json").write_text(json.dumps(course))


def courses(ranks, hook, step, stopping, **flags):
    """Returns what each rank has run, in epochs of four batches."""

    def stop(trainer, *_):
        if trainer.global_step == step and trainer.global_rank in stopping:
            trainer.should_stop = True

    strategy = DDPStrategy(start_method="fork", timeout=timedelta(seconds=10)) if ranks > 1 else "auto"
    trainer = quiet_trainer(
        devices=ranks, strategy=strategy, max_epochs=3, callbacks=LambdaCallback(**{hook: stop}), **flags
    )
    try:
        trainer.fit(Reporting(samples=32 * ranks))
    except ProcessException as error:
        return error
    return [json.loads(Path(f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("stopping", [[1], [0, 1]])
@pytest.mark.parametrize(
    ("hook", "step", "flags"),
    [
        ("on_train_batch_end", 3, {}),
        ("on_train_batch_end", 4, {"val_check_interval": 3}),
        ("on_train_batch_end", 2, {"val_check_interval": 2}),
        ("on_train_batch_end", 1, {"min_steps": 6}),
        ("on_before_backward", 1, {"accumulate_grad_batches": 2}),
        ("on_validation_end", 2, {"val_check_interval": 2}),
        ("on_train_epoch_start", 4, {}),
        ("on_train_epoch_end", 4, {}),
        ("on_train_start", 0, {}),
    ],
)
def test_ranks_stop_as_one_device_does(hook, step, flags, stopping):
    assert courses(2, hook, step, stopping, **flags) == courses(1, hook, step, [0], **flags) * 2
