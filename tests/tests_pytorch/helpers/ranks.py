# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Real processes that find each other over loopback, as under ``torchrun``."""

import multiprocessing
import os
import traceback

import pytest
import torch.distributed.fsdp

from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from tests_pytorch.helpers.devices import DEVICE
from tests_pytorch.helpers.traced import TracedModel, quiet_trainer

needs_fsdp2 = pytest.mark.skipif(not hasattr(torch.distributed.fsdp, "fully_shard"), reason="needs torch 2.6")
if hasattr(torch.distributed.fsdp, "fully_shard") and not hasattr(torch.cpu.Stream, "record_event"):
    # lets the FSDP2 of older torch run on the CPU
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None


def run_rank(function, rank, port, sender):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    try:
        sender.send((function(rank), None))
    except BaseException:
        sender.send((None, traceback.format_exc()))


def on_ranks(count, function, seconds=100):
    """Returns ``function(rank)`` from each of ``count`` processes.

    On an accelerator they are spawned, so the function has to be one that can be pickled.

    """
    context = multiprocessing.get_context(DEVICE.start_method)
    port = str(find_free_network_port())
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    processes = [
        context.Process(target=run_rank, args=(function, rank, port, sender)) for rank, (_, sender) in enumerate(pipes)
    ]
    for process in processes:
        process.start()
    try:
        results, waiting = {}, [receiver for receiver, _ in pipes]
        while waiting:
            ready = multiprocessing.connection.wait(waiting, seconds)
            assert ready, "a rank hangs"
            results[ready[0]], error = ready[0].recv()
            assert error is None, error
            waiting.remove(ready[0])
        return [results[receiver] for receiver, _ in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def fit_as_ranks(count, model, ckpt_path=None, **flags):
    """Returns each rank's training batches."""

    def run(_):
        seed_everything(0, verbose=False)
        strategy = DDPStrategy() if count > 1 else "auto"
        quiet_trainer(devices=count, strategy=strategy, **{"max_epochs": 1, **flags}).fit(model, ckpt_path=ckpt_path)
        return model.batches()

    return on_ranks(count, run)


def orders_on_ranks(folder, loader, before, after, *callbacks):
    """The samples of three steps on ``before`` ranks, and of the rest of that epoch on ``after``."""
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=3)
    flags = {"callbacks": [saver, *callbacks], "enable_checkpointing": True}
    first = fit_as_ranks(before, TracedModel(loader=loader), max_steps=3, **flags)
    rest = fit_as_ranks(after, TracedModel(loader=loader), folder / "step=3.ckpt", **flags)
    return [sample for rank in first + rest for batch in rank for sample in batch]
