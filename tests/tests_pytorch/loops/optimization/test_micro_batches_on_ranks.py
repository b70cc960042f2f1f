# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.capped import MIB, cap_memory, on_linux
from tests_pytorch.helpers.ranks import needs_fsdp2, on_ranks
from tests_pytorch.helpers.regression import Regression, Spending, Tokens, close_to, fitted
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = [on_linux, pytest.mark.timeout(120)]


def outcomes(model, strategy=DDPStrategy, **flags):
    class Note(Callback):
        def on_train_end(self, trainer, model):
            self.outcome = model.outcome

    def run(_):
        note = Note()
        fitted(model, devices=2, strategy=strategy(), callbacks=[note, *flags.pop("callbacks", [])], **flags)
        return note.outcome

    return [value for outcome in on_ranks(2, run) for value in outcome]


def tight_on_rank_one(model):
    return [16, 5, 16, 2, 16, 3][model.trainer.fit_loop.total_batch_idx] if model.global_rank else 16


@pytest.mark.parametrize(
    ("where", "options"),
    [
        ("start", {}),
        ("forward", {"gradient_as_bucket_view": True}),
        ("backward", {"find_unused_parameters": True}),
        ("backward", {"ddp_comm_hook": allreduce_hook}),
    ],
)
def test_one_rank_runs_out_alone(where, options):
    def model(*args):
        model = Regression(*args)
        model.register_buffer("constant", torch.ones(1))
        if "find_unused_parameters" in options:
            model.unused = torch.nn.Parameter(torch.ones(1))
        return model

    flags = {"strategy": lambda: DDPStrategy(**options), "accumulate_grad_batches": 2}
    assert outcomes(model(tight_on_rank_one, where), micro_batch_size="auto", **flags) == close_to(
        outcomes(model(), **flags)
    )


def test_communication_hook_runs_once_a_step():
    def run(_):
        calls, strategy = [], DDPStrategy()

        class Hooking(Callback):
            def on_fit_start(self, trainer, _):
                trainer.model.register_comm_hook(
                    None, lambda state, bucket: calls.append(1) or allreduce_hook(state, bucket)
                )

        flags = {"devices": 2, "strategy": strategy, "accumulate_grad_batches": 3, "callbacks": Hooking()}
        return fitted(Regression(), micro_batch_size=4, **flags).global_step, len(calls)

    assert on_ranks(2, run) == [(2, 2)] * 2


def test_real_cap_on_one_rank():
    class Capping(Callback):
        def on_train_start(self, trainer, _):
            if trainer.global_rank:
                cap_memory(80 * MIB)

    capped = outcomes(Spending(1), micro_batch_size="auto", accumulate_grad_batches=2, callbacks=[Capping()])
    assert capped == close_to(outcomes(Spending(1, scale=0), accumulate_grad_batches=2))


class Sharding:
    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for layer in (self.first, self.second):
                torch.distributed.fsdp.fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def fsdp2():
    return ModelParallelStrategy(2, 1)


@pytest.mark.parametrize("strategy", [DDPStrategy, pytest.param(fsdp2, marks=needs_fsdp2)])
def test_step_is_the_mean_over_the_tokens_of_all_ranks(strategy):
    whole = Tokens()
    whole.train_dataloader = lambda: DataLoader(whole.data, 88)
    model = type("Sharded", (Sharding, Tokens), {})()
    found = outcomes(model, strategy, micro_batch_size=3, accumulate_grad_batches=3, limit_val_batches=0)
    assert found == close_to(fitted(whole, limit_val_batches=0).outcome * 2)


@needs_fsdp2
def test_fixed_size_under_fsdp2():
    sharded = type("Sharded", (Sharding, Regression), {})
    assert outcomes(sharded(lambda _: 6), fsdp2, micro_batch_size=6) == close_to(outcomes(sharded(), fsdp2))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (lambda: {"strategy": DDPStrategy(static_graph=True)}, "static_graph"),
        (lambda: {"strategy": DDPStrategy(), "sync_batchnorm": True}, "Give a fixed size"),
        pytest.param(lambda: {"strategy": fsdp2()}, "Give a fixed size", marks=needs_fsdp2),
    ],
)
def test_refused(flags, reason):
    trainer = quiet_trainer(devices=2, micro_batch_size="auto", **flags())
    trainer.strategy.connect(Regression())
    with pytest.raises(MisconfigurationException, match=reason):
        trainer._micro_batches.check()
