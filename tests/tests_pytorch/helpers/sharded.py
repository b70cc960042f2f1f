# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A model that is sharded in each way that torch offers, and runs out of memory on its last rank."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from tests_pytorch.helpers.traced import quiet_trainer

PLACES = [*(f"{way} {layer}" for way in ("forward", "backward") for layer in range(4)), "step", "validation"]


class FSDPOnAnyDevice(FSDPStrategy):
    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def strategy_for(kind, ranks):
    if kind.startswith("fsdp1"):
        return FSDPOnAnyDevice(auto_wrap_policy={nn.Linear}, use_orig_params=kind == "fsdp1")
    data_parallel = {"fsdp2": ranks, "tensor": 1, "both": ranks // 2}.get(kind)
    return DDPStrategy() if data_parallel is None else ModelParallelStrategy(data_parallel, ranks // data_parallel)


class Sharded(LightningModule):
    """``fails`` is a place, or maps each size beyond 8 to one."""

    def __init__(self, kind, batch_size=8, fails="forward 2", width=8):
        super().__init__()
        self.kind, self.batch_size, self.fails, self.lr, self.failed = kind, batch_size, fails, 0.01, set()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.data = torch.randn(256, width)

    def configure_model(self):
        if self.kind in ("tensor", "both") and not hasattr(self.layers[0].weight, "to_local"):
            from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

            plan = {str(i): (ColwiseParallel, RowwiseParallel)[i % 2]() for i in range(4)}
            parallelize_module(self.layers, self.device_mesh["tensor_parallel"], plan)
        if self.kind in ("fsdp2", "both") and not hasattr(self, "reshard"):
            # on the CPU, torch 2.6 cannot gather the weights again for the backward pass
            options = {"reshard_after_forward": False} if torch.__version__ < "2.7" else {}
            for module in (*self.layers, self):
                torch.distributed.fsdp.fully_shard(module, mesh=self.device_mesh["data_parallel"], **options)

    def trip(self, place):
        wanted = self.fails if isinstance(self.fails, str) else self.fails(self.batch_size)
        if place == wanted and self.batch_size > 8 and self.global_rank == self.trainer.world_size - 1:
            self.failed.add(place)
            raise torch.cuda.OutOfMemoryError

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x).tanh()
            self.trip(f"forward {index}")
            if x.requires_grad:
                x.register_hook(lambda _, index=index: self.trip(f"backward {index}"))
        return x

    def training_step(self, batch):
        return nn.functional.dropout(self(batch) - 0.5).square().mean()

    def validation_step(self, batch):
        self.log("val", self(batch).mean(), sync_dist=True)
        self.trip("validation")

    def on_before_optimizer_step(self, optimizer):
        self.trip("step")

    def configure_optimizers(self):
        if self.kind == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=self.lr)
        return torch.optim.Adam(self.trainer.model.parameters(), self.lr)

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size)

    val_dataloader = train_dataloader


def fit_sharded(kind, ranks, *callbacks, model_class=Sharded, flags=None, **options):
    """Returns the model, and this rank's shards after the run."""
    seed_everything(0, verbose=False)
    model, flags = model_class(kind, **options), {"max_steps": 4, "limit_val_batches": 1, **(flags or {})}
    trainer = quiet_trainer(devices=ranks, strategy=strategy_for(kind, ranks), callbacks=list(callbacks), **flags)
    trainer.fit(model)
    return model, [(p.to_local() if hasattr(p, "to_local") else p).tolist() for p in trainer.model.parameters()]
