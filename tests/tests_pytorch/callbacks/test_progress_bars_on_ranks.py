# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import json
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.spawn import ProcessException

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar, TQDMProgressBar
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.runif import RunIf

pytestmark = RunIf(linux_only=True)


def on_two_ranks(tmp_path, model, **flags):
    """Returns each rank's ``callback_metrics``, or the error that ended the run."""
    strategy = DDPStrategy(start_method="fork", timeout=timedelta(seconds=10))
    flags = {"max_epochs": 1, "limit_train_batches": 4, "limit_val_batches": 4, "logger": False, **flags}
    trainer = Trainer(
        default_root_dir=tmp_path, accelerator="cpu", devices=2, strategy=strategy, enable_checkpointing=False, **flags
    )
    try:
        trainer.fit(model)
    except ProcessException as error:
        return error
    return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]


class Reporting(BoringModel):
    def on_train_end(self):
        values = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
        Path(self.trainer.default_root_dir, f"{self.global_rank}.json").write_text(json.dumps(values))


class Gathering(Reporting):
    def training_step(self, batch, batch_idx):
        self.log("rank", float(self.global_rank), on_step=False, on_epoch=True, sync_dist=True, prog_bar=True)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.log("gathered", self.all_gather(torch.ones(3)).sum())


@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
def test_hook_at_the_end_of_an_epoch_may_gather(tmp_path, kind):
    class Bar(kind):
        def on_train_epoch_end(self, trainer, model):
            super().on_train_epoch_end(trainer, model)
            if self.is_enabled:
                assert self.get_metrics(trainer, model)["rank"] == 0.5

    earlier = LambdaCallback(on_train_epoch_end=lambda _, model: model.log("late", 2.0, sync_dist=True))
    results = on_two_ranks(tmp_path, Gathering(), max_epochs=2, callbacks=[earlier, Bar()])
    assert results == [{"rank": 0.5, "late": 2.0, "gathered": 6.0}] * 2
