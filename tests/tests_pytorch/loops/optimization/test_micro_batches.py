# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
import ctypes
import logging
import platform
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loops._micro_batches.plans import _even_size, _SizePolicy
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import MicroBatchWarning
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tests_pytorch.helpers.capped import MIB, cap_memory, in_child, needs_cpu_scaler, on_linux
from tests_pytorch.helpers.regression import Regression, Spending, Tokens, close_to, fitted
from tests_pytorch.helpers.traced import quiet_trainer

FLAGS = [{}, {"accumulate_grad_batches": 4, "gradient_clip_val": 0.5}]


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize(("size", "parts"), [(1, [1] * 16), (6, [4] * 4), (3, [2] * 8), (100, [16])])
def test_fixed_size_gives_the_whole_batchs_run(flags, size, parts):
    model = fitted(Regression(lambda _: size), micro_batch_size=size, **flags)
    assert model.outcome == close_to(fitted(Regression(), **flags).outcome)
    assert (model.sizes[: len(parts)], model.trainer.micro_batch_size) == (parts, size)


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("where", ["start", "forward", "backward"])
def test_failures_at_changing_sizes_leave_the_whole_batchs_run(flags, where):
    room = [16, 16, 5, 16, 3, 9, 16, 1, 16, 16, 2, 16]
    model = Regression(lambda m: room[m.trainer.fit_loop.total_batch_idx], where)
    assert fitted(model, micro_batch_size="auto", **flags).outcome == close_to(fitted(Regression(), **flags).outcome)


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_failed_attempts_leave_no_random_state_or_buffer_behind(flags, where):
    def run(size, fits):
        with pytest.warns(UserWarning, match="BatchNorm takes its statistics") as caught:
            model = fitted(
                Regression(lambda _: fits, where, 96, noisy=True), micro_batch_size=size, limit_val_batches=0, **flags
            )
        assert sum("BatchNorm" in str(warning.message) for warning in caught) == 1
        return model.outcome, torch.rand(1).item()

    assert run("auto", 4) == run(4, 16)


def test_earlier_batches_that_no_longer_fit_do_not_shrink_the_size_further():
    model = Regression(lambda m: 8 if m.trainer.fit_loop.batch_idx == 2 else 16, "backward", 48)
    fitted(model, micro_batch_size="auto", accumulate_grad_batches=3, max_epochs=1, limit_val_batches=0)
    assert (model.sizes, model.trainer.micro_batch_size) == ([16, 16, 8, 8], 8)
    assert model.outcome == close_to(
        fitted(Regression(samples=48), accumulate_grad_batches=3, max_epochs=1, limit_val_batches=0).outcome
    )


def test_replayed_batches_draw_the_same_random_numbers():
    class Knowing(Regression):
        def training_step(self, batch, batch_idx):
            self.batch_idx = batch_idx
            calls.append(batch_idx)
            return super().training_step(batch, batch_idx)

    def run(where):
        model = Knowing(lambda m: 8 if m.batch_idx == 2 else 16, where, 48, noisy=True)
        return fitted(model, micro_batch_size="auto", accumulate_grad_batches=3, max_epochs=1, limit_val_batches=0)

    calls = []
    replayed = run("backward")
    assert calls[-4:] == [0, 1, 2, 2]
    not_replayed = run("start")
    assert replayed.sizes == not_replayed.sizes == [16, 16, 8, 8]
    assert replayed.outcome == not_replayed.outcome


@pytest.mark.parametrize("precision", ["bf16", pytest.param("scaler", marks=needs_cpu_scaler)])
def test_mixed_precision(precision):
    def run(fits, **flags):
        scaler = torch.amp.GradScaler("cpu", 128) if precision == "scaler" else None
        plugin = MixedPrecision("16-mixed" if scaler else "bf16-mixed", "cpu", scaler)
        return fitted(Regression(lambda _: fits, "backward"), plugins=plugin, **FLAGS[1], **flags).outcome

    assert run(5, micro_batch_size="auto") == close_to(run(16))


def test_closure_that_runs_several_times():
    class QuasiNewton(Regression):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

        def forward(self, x):
            return super().forward(x.clone())

    model = fitted(QuasiNewton(lambda _: 5, "backward"), micro_batch_size="auto", max_epochs=1)
    assert model.outcome == close_to(fitted(QuasiNewton(), max_epochs=1).outcome)


@pytest.mark.parametrize(("samples", "fits"), [(16, 6), (100, 37), (256, 100), (1000, 3)])
def test_size_settles_at_the_largest_that_fits_with_ever_rarer_probes(samples, fits):
    policy, sizes, failures = _SizePolicy(), [], []
    for step in range(2000):
        size = policy.propose(samples, may_probe=True)
        while size > fits:
            policy.failed(size)
            failures.append(step)
            size = policy.propose(samples, may_probe=False)
        policy.passed(size)
        sizes.append(size)
    assert set(sizes[5:]) == {_even_size(samples, fits)}
    late = [step for step in failures if step > 5]
    assert len(late) <= 8
    assert all(c - b > 1.5 * (b - a) for a, b, c in zip(late, late[1:], late[2:]))


def test_size_grows_back_is_shown_and_is_kept_in_checkpoints(tmp_path, caplog):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
    flags = {"micro_batch_size": "auto", "max_epochs": 5, "limit_val_batches": 0}
    with caplog.at_level(logging.INFO), mock.patch.object(logging.getLogger("lightning.pytorch"), "propagate", True):
        model = fitted(
            Regression(lambda m: 2 if m.global_step == 3 else 16), enable_checkpointing=True, callbacks=saver, **flags
        )
    shown = [
        r.getMessage().split()[-1]
        for r in {id(r): r for r in caplog.records}.values()
        if "micro-batch size" in r.getMessage()
    ]
    assert (shown, model.trainer.micro_batch_size, model.sizes[-2:]) == (["2.", "4.", "8.", "16."], 16, [16, 8])
    resumed = fitted(Regression(), tmp_path / "step=5.ckpt", **flags)
    assert max(resumed.sizes[:3]) == 2
    assert torch.load(tmp_path / "step=5.ckpt", weights_only=True)["loops"]["fit_loop"]["state_dict"][
        "micro_batch_size"
    ]["sizes"] == {"train": 2}


def test_hooks_for_the_batch_and_for_its_parts():
    class Counting(Callback):
        calls = Counter()

    class Model(Regression):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.sizes.append(f"transfer of {len(batch[0])}")
            return batch

    once = ("on_train_batch_start", "on_before_zero_grad", "on_before_optimizer_step", "on_train_batch_end")
    for hook in (*once, "on_before_backward", "on_after_backward"):
        setattr(Counting, hook, lambda self, *_, hook=hook: self.calls.update([hook]))
    model = fitted(Model(), micro_batch_size=8, max_steps=1, limit_val_batches=0, callbacks=Counting())
    assert Counting.calls == {
        **dict.fromkeys(once, 1),
        "on_before_backward": 2,
        "on_after_backward": 2,
    }
    assert (model.global_step, model.sizes) == (1, ["transfer of 16", *["transfer of 8", 8] * 2])


def test_each_stage_has_its_own_size():
    model = fitted(Regression(lambda m: 4 if m.training else 8), micro_batch_size="auto")
    assert model.trainer.micro_batch_size == 4
    model.trainer.validate(model, verbose=False)
    assert model.trainer.micro_batch_size == 8


@pytest.mark.parametrize("method", ["validate", "test"])
def test_evaluation_equals_the_whole_batchs(method):
    split, whole = Regression(lambda _: 5), Regression()
    (results,) = getattr(quiet_trainer(micro_batch_size="auto"), method)(split, verbose=False)
    assert results == close_to(getattr(quiet_trainer(), method)(whole, verbose=False)[0])
    assert split.outcome == close_to(whole.outcome)


@pytest.mark.parametrize("fits", [2, 5])
def test_predictions_are_joined_in_order(fits):
    split = quiet_trainer(micro_batch_size="auto").predict(Regression(lambda _: fits))
    for (values, names), (expected, expected_names) in zip(split, quiet_trainer().predict(Regression())):
        torch.testing.assert_close(values, expected)
        assert names == expected_names


def test_one_sample_that_does_not_fit():
    with pytest.raises(RuntimeError, match="One sample alone runs out of memory.*activation checkpointing"):
        fitted(Regression(lambda _: 0), micro_batch_size="auto")
    with pytest.raises(RuntimeError, match="Micro-batches of 8 ran out of memory. Lower"):
        fitted(Regression(lambda _: 4), micro_batch_size=8)


def test_optimizer_step_that_does_not_fit():
    model = Regression(lambda _: 0, "step")
    model.on_before_optimizer_step = lambda _: model.trip("step", 1)
    with pytest.raises(RuntimeError, match="optimizer's step ran out of memory.*less state"):
        fitted(model, micro_batch_size="auto")


def test_other_errors_are_not_tried_again():
    model = Regression(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fitted(model, micro_batch_size="auto")
    assert float(model.count.compute()) == 16


class Manual(Regression):
    automatic_optimization = False


class Fetching(Regression):
    def validation_step(self, dataloader_iter):
        pass


@pytest.mark.parametrize(("model", "reason"), [(Manual, "manual optimization"), (Fetching, "`dataloader_iter`")])
def test_refused_at_the_start(model, reason):
    with pytest.raises(MisconfigurationException, match=f"cannot be used with {reason}.*or leave it out"):
        fitted(model(), micro_batch_size=4)


@pytest.mark.parametrize("value", [0, -1, 2.5, True, "8", "false", "none", [4]])
def test_bad_value(value):
    with pytest.raises(MisconfigurationException, match="must be a positive int, 'auto', 'whole' or `None`"):
        Trainer(micro_batch_size=value)


@pytest.mark.parametrize(("typed", "size"), [("4", 4), ("auto", 1), ("null", None)])
def test_command_line(typed, size):
    pytest.importorskip("jsonargparse")
    arguments = ["fit", f"--trainer.micro_batch_size={typed}", "--trainer.fast_dev_run=1", "--trainer.accelerator=cpu"]
    with mock.patch("sys.argv", ["train.py"]):
        assert LightningCLI(BoringModel, args=arguments, save_config_callback=None).trainer.micro_batch_size == size


@pytest.mark.parametrize("size", [1, 5, "auto"])
def test_step_is_the_mean_over_the_windows_tokens(size):
    whole = Tokens()
    whole.train_dataloader = lambda: DataLoader(whole.data, 64)
    model = Tokens(lambda m: 5 if m.trainer.fit_loop.batch_idx == 2 else 16, "backward")
    fitted(model, micro_batch_size=size, accumulate_grad_batches=4, limit_val_batches=0)
    assert model.outcome == close_to(fitted(whole, limit_val_batches=0).outcome)


@on_linux
@pytest.mark.parametrize("seed", range(6))
def test_real_memory_errors_at_random_points(seed):
    flags = {"accumulate_grad_batches": 1 + seed % 3, "val_check_interval": 0.5}

    def capped():
        whole = fitted(Spending(seed, scale=0), **flags).outcome
        cap_memory(40 * MIB)
        model = fitted(Spending(seed, scale=MIB // 2), micro_batch_size="auto", **flags)
        return whole, model.outcome, model.sizes

    whole, outcome, sizes = in_child(capped)
    assert outcome == close_to(whole)
    assert min(sizes) < 8


@on_linux
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's heap")
def test_failed_attempt_leaves_room_for_the_optimizers_step():
    class Embedding(LightningModule):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.zeros(10 * MIB))

        def training_step(self, batch):
            activations = []
            for _ in batch:
                activations.append(torch.ones(MIB, dtype=torch.uint8))
                ctypes.CDLL(None).malloc(120_000)  # outlives the attempt, as a cached kernel does
            return self.table.sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def capped():
        model, trainer = Embedding(), quiet_trainer(max_steps=1, micro_batch_size="auto")
        model.configure_optimizers()  # imports what an optimizer needs
        cap_memory(330 * MIB)
        ctypes.CDLL(None).mallopt(-3, 32 * MIB)  # where glibc's own threshold ends up once large tensors were freed
        trainer.fit(model, DataLoader(range(400), 400))
        return trainer.global_step, trainer.micro_batch_size

    assert in_child(capped) == (1, 200)


TRANSFERS = {
    "new batch": lambda batch: [batch[0] / 2, batch[1]],
    "in place": lambda batch: (batch[0].div_(2), batch)[1],
    "new item": lambda batch: (batch.__setitem__(0, batch[0] / 2), batch)[1],
}


@pytest.mark.parametrize(("size", "where"), [(4, "start"), ("auto", "none"), ("auto", "forward"), ("auto", "backward")])
@pytest.mark.parametrize("edits", [False, True])
@pytest.mark.parametrize("transfer", TRANSFERS)
def test_batch_hooks_get_what_a_plain_run_gives_them(transfer, edits, size, where):
    class Model(Regression):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return TRANSFERS[transfer](batch)

        def forward(self, x):
            return super().forward(x.clone())

        def on_train_batch_start(self, batch, batch_idx):
            self.seen += batch[0].add_(edits).flatten().tolist() if edits else batch[0].flatten().tolist()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen += batch[0].flatten().tolist()

    model = Model(lambda m: 4 if m.trainer.fit_loop.total_batch_idx % 4 else 16, where)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MicroBatchWarning)
        fitted(model, micro_batch_size=size, accumulate_grad_batches=2)
    assert model.outcome == close_to(fitted(Model(), accumulate_grad_batches=2).outcome)


def test_replayed_batch_gets_the_same_augmentation():
    class Augmenting(Regression):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + torch.rand(()), batch[1]

        def training_step(self, batch, batch_idx):
            self.batch_idx = batch_idx
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            pass

    def run(where):
        model = Augmenting(lambda m: 8 if m.batch_idx else 16, where, 32)
        return fitted(model, micro_batch_size="auto", accumulate_grad_batches=2, max_epochs=1, limit_val_batches=0)

    assert run("backward").outcome == run("start").outcome


def test_batch_that_does_not_fit_on_the_device_as_a_whole():
    class Moving(Regression):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            self.trip("transfer", len(batch[0]))
            return batch

    with pytest.warns(MicroBatchWarning, match="the batch hooks get it before its transfer"):
        model = fitted(Moving(lambda _: 4, "transfer"), micro_batch_size="auto")
    assert model.outcome == close_to(fitted(Regression()).outcome)


class Pairing(Regression):
    """Needs a multiple of ``unit`` samples, as timm's Mixup does."""

    unit = 2

    def forward(self, x):
        assert len(x) % self.unit == 0, "Batch size should be even"
        return super().forward(x)

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=96)


@pytest.mark.filterwarnings("error::lightning.pytorch.utilities.MicroBatchWarning")
@pytest.mark.parametrize(("unit", "size", "largest"), [(2, "auto", 32), (8, 44, 32), (8, "auto", 32)])
def test_parts_keep_the_batchs_divisibility(unit, size, largest):
    models = [Pairing(lambda _: 44, samples=96 * 12), Pairing(samples=96 * 12)]
    models[0].unit = unit
    fitted(models[0], micro_batch_size=size, limit_val_batches=0)
    assert models[0].outcome == close_to(fitted(models[1], limit_val_batches=0).outcome)
    assert max(models[0].sizes) == largest


def test_size_that_the_step_rejects_gives_way_to_one_that_worked():
    class Picky(Pairing):
        def forward(self, x):
            assert len(x) != 32
            return super().forward(x)

    model = fitted(Picky(lambda _: 44, samples=96 * 4), micro_batch_size="auto", limit_val_batches=0)
    assert (model.global_step, set(model.sizes)) == (8, {24})


@pytest.mark.parametrize("size", ["auto", 32])
def test_error_says_that_it_came_from_a_part(size):
    model = Pairing(lambda _: 44, samples=96)
    model.unit = 96
    with pytest.raises(AssertionError, match="(?s)should be even.*came from a micro-batch of"):
        fitted(model, micro_batch_size=size, limit_val_batches=0)
