# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import warnings
from datetime import timedelta

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import MicroBatchWarning
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers import steps
from tests_pytorch.helpers.blocks import deep, run_out_above, saves_activations
from tests_pytorch.helpers.capped import MIB, cap_memory, on_linux
from tests_pytorch.helpers.ranks import needs_fsdp2, on_ranks
from tests_pytorch.helpers.regression import Regression, Spending, Tokens, close_to, fitted
from tests_pytorch.helpers.sharded import strategy_for
from tests_pytorch.helpers.steps import Stepping, contrastive, cross_entropy, fit, labelled
from tests_pytorch.helpers.traced import quiet_trainer

pytestmark = [pytest.mark.long, on_linux, pytest.mark.timeout(120)]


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


@needs_fsdp2
@pytest.mark.parametrize("kind", ["fsdp1", "fsdp1 flat"])
def test_fixed_size_under_fsdp(kind):
    def weights(**flags):
        def run(_):
            model = Stepping(cross_entropy, dropout=0, dtype=torch.float64)
            del model.attention, model.teacher, model.norm, model.scale, model.error, model.correlation
            assert (
                fit(model, labelled(64, dtype=torch.float64), devices=2, strategy=strategy_for(kind, 2), **flags) == []
            )
            return [x for parameter in model.trainer.model.parameters() for x in parameter.flatten().tolist()]

        return sum(on_ranks(2, run), [])

    assert weights(size=5, accumulate_grad_batches=2) == close_to(weights(size=None, accumulate_grad_batches=2))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_step_is_the_mean_over_the_ranks_that_did_not_skip(accumulation):
    skipped = {(1, 0), (0, 2), (1, 2), (0, 3), (1, 3), (0, 5)}  # pairs of a rank and a batch

    def step(model, batch):
        if (model.global_rank, model.trainer.fit_loop.batch_idx) in skipped:
            return None
        model.log("loss", loss := cross_entropy(model, batch), sync_dist=True)
        return loss

    x, y = next(iter(DataLoader(labelled(48, dtype=torch.float64).dataset, 48)))
    batches = {
        (rank, index): (x[4 * (2 * index + rank) :][:4], y[4 * (2 * index + rank) :][:4])
        for rank in (0, 1)
        for index in range(6)
    }

    def run(rank):
        model = Stepping(step, dropout=0, dtype=torch.float64)
        loader = DataLoader([batches[rank, index] for index in range(6)], None)
        strategy = DDPStrategy(find_unused_parameters=True)
        fit(
            model,
            loader,
            "auto",
            devices=2,
            strategy=strategy,
            use_distributed_sampler=False,
            accumulate_grad_batches=accumulation,
        )
        return model.weights

    expected = Stepping(None, dropout=0, dtype=torch.float64)
    optimizer = expected.configure_optimizers()
    for window in range(6 // accumulation):
        optimizer.zero_grad()
        if ran := [batch for key, batch in batches.items() if key[1] // accumulation == window and key not in skipped]:
            (sum(cross_entropy(expected, batch) for batch in ran) / len(ran)).backward()
        optimizer.step()
    assert on_ranks(2, run) == [close_to(expected.weights)] * 2


def test_skipping_without_micro_batches_names_the_remedy():
    def run(_):
        with pytest.raises(RuntimeError, match="returning None.*micro_batch_size"):
            fit(Stepping(lambda *_: None), labelled(), None, devices=2, strategy=DDPStrategy())

    on_ranks(2, run)


def test_in_parts_with_embeddings_gathered_from_all_ranks():
    def step(model, batch):
        return contrastive(
            model, batch, lambda x: model.all_gather(model.in_parts(model.net, x), sync_grads=True).flatten(0, 1)
        )

    def run(size):
        model = Stepping(step, dropout=0, dtype=torch.float64)
        strategy = DDPStrategy(find_unused_parameters=True)
        return fit(model, labelled(dtype=torch.float64), size, devices=2, strategy=strategy), model.weights

    (found, weights), _ = on_ranks(2, lambda _: run(4))
    assert (found, weights) == ([], close_to(on_ranks(2, lambda _: run(None))[0][1]))


@pytest.mark.parametrize("in_parts", [False, True])
def test_auto_warns_before_a_step_that_communicates_runs_again(in_parts):
    def run(_, room):
        calls = []

        def step(model, batch):
            def encode(x):
                run_out_above(room, len(x))
                return model.net(x)

            hidden = model.in_parts(encode, batch[0]) if in_parts else encode(batch[0])
            model.trainer.strategy.reduce(hidden.detach().sum())
            calls.append(len(hidden))
            return hidden.square().mean()

        strategy = DDPStrategy(find_unused_parameters=True)
        trainer = quiet_trainer(
            micro_batch_size="auto", devices=2, strategy=strategy, max_epochs=1, limit_val_batches=0
        )
        with warnings.catch_warnings():
            warnings.simplefilter("error", MicroBatchWarning)
            try:
                trainer.fit(Stepping(step), labelled())
            except MicroBatchWarning as warning:
                return calls, "communicates with other ranks" in str(warning)
        return calls, False

    assert on_ranks(2, lambda rank: (run(rank, 16), run(rank, 8))) == [(([16], False), ([], True))] * 2


def test_one_rank_recomputes_alone():
    def run(rank, room):
        model = deep(cross_entropy, torch.nn.BatchNorm1d, room if rank else 10**9)
        strategy = DDPStrategy(find_unused_parameters=True)
        return fit(model, labelled(64, dtype=torch.float64), "auto", devices=2, strategy=strategy), model.weights

    assert on_ranks(2, lambda rank: run(rank, 200)) == on_ranks(2, lambda rank: run(rank, 10**9))


def test_reducer_is_handed_defined_gradients():
    """For an undefined one, autograd makes no stream wait."""

    def run(_):
        model = Regression()
        handed = []
        model.on_before_backward = lambda _: handed.clear()
        model.first.weight.register_hook(handed.append)
        fitted(model, devices=2, strategy=DDPStrategy(), micro_batch_size=8, max_steps=1, limit_val_batches=0)
        return [gradient is not None and bool(gradient.any()) for gradient in handed], handed[-1] is not None

    assert on_ranks(2, run) == [([True, False], True)] * 2


def test_memory_error_in_the_reduction_is_not_blamed_on_the_optimizer():
    def fail(state, bucket):
        raise RuntimeError("NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'")

    def run(_):
        hooking = LambdaCallback(on_fit_start=lambda trainer, _: trainer.model.register_comm_hook(None, fail))
        with pytest.raises(RuntimeError, match="Reducing the gradients across ranks ran out of memory"):
            fitted(Regression(), devices=2, strategy=DDPStrategy(), micro_batch_size=8, callbacks=hooking)

    on_ranks(2, run)


@pytest.mark.parametrize(("size", "gathers"), [("auto", False), (8, False), (8, True)])
def test_value_that_one_rank_logs_later(size, gathers):
    def step(model, batch):
        if gathers:
            model.all_gather(batch[0].sum())
        if model.global_rank == 1 and model.global_step == 2:
            model.log("spread", model.net(batch[0]).std())
        run_out_above(8, len(batch[0]))
        return cross_entropy(model, batch)

    def run(_):
        strategy = DDPStrategy(find_unused_parameters=True)
        return fit(Stepping(step), labelled(96), size, devices=2, strategy=strategy)

    first, (message,) = on_ranks(2, run)
    assert first == []
    assert "`self.log('spread')` " + ("could not be checked" if gathers else "differs") in message


def test_rank_that_checks_a_communicating_step_alone_adds_no_collective():
    def step(model, batch):
        if model.is_tight and model.global_rank and not saves_activations():
            run_out_above(4, len(batch[0]))
        torch.distributed.all_reduce(scale := torch.ones(1, dtype=torch.float64))
        return scale[0] * model.net(batch[0]).square().mean()

    def run(size):
        model = Stepping(step, dtype=torch.float64)
        model.is_tight = size is not None
        strategy = DDPStrategy(find_unused_parameters=True, timeout=timedelta(seconds=10))
        steps.fit(model, steps.labelled(dtype=torch.float64), size, devices=2, strategy=strategy)
        return model.weights

    for found, expected in on_ranks(2, lambda _: (run("auto"), run(None))):
        assert found == pytest.approx(expected, abs=1e-12)
