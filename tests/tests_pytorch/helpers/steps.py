# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""Training steps as people write them, each with whether it gives the whole batch's result in parts."""

import math
import random
import warnings
from copy import deepcopy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError, PearsonCorrCoef

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import MicroBatchWarning
from tests_pytorch.helpers.traced import quiet_trainer


class Stepping(LightningModule):
    """``step(model, batch)`` is its training, validation and prediction step."""

    def __init__(self, step, dropout=0.2, dtype=torch.float32, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 4))
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True)
        self.teacher = deepcopy(self.net).requires_grad_(False)
        self.norm = nn.BatchNorm1d(4).eval()
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("count", torch.zeros(()))
        self.error = MeanSquaredError()
        self.correlation = PearsonCorrCoef()
        self.step = step
        self.to(dtype)

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    validation_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1)

    @property
    def weights(self):
        return [x for value in self.state_dict().values() for x in value.flatten().tolist()]


class ByTokens(Stepping):
    def micro_batch_weight(self, batch):
        return (batch[1] != -100).sum()


def labelled(samples=32, seed=0, dtype=torch.float32):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return DataLoader(list(zip(x, x.argmax(1))), 16)


def pad(samples):
    x, y = zip(*samples)
    return pad_sequence(x, batch_first=True), pad_sequence(y, batch_first=True, padding_value=-100)


def texts(samples=32, seed=0, dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 12, (samples,), generator=generator).tolist()
    xs = [torch.randn(length, 4, generator=generator, dtype=dtype) for length in lengths]
    return DataLoader([(x, x.argmax(1)) for x in xs], 16, collate_fn=pad, **options)


def cross_entropy(model, batch, **options):
    return F.cross_entropy(model.net(batch[0]), batch[1], **options)


def squared_error(model, batch):
    return F.mse_loss(model.net(batch[0]), batch[0])


def token_mean(model, batch):
    hidden = model.attention(batch[0], src_key_padding_mask=batch[1] == -100)
    return F.cross_entropy(model.net(hidden).flatten(0, 1), batch[1].flatten())


def own_token_mean(model, batch):
    losses = F.cross_entropy(model.net(batch[0]).transpose(1, 2), batch[1], reduction="none")
    return losses.sum() / (batch[1] != -100).sum()


def sequence_mean(model, batch):
    losses = F.cross_entropy(model.net(batch[0]).transpose(1, 2), batch[1], reduction="none")
    return (losses.sum(1) / (batch[1] != -100).sum(1)).mean()


def variational(model, batch):
    mean = model.net(batch[0])
    sample = torch.distributions.Normal(mean, model.scale).rsample()
    return (sample - batch[0]).square().mean() + mean.square().mean()


def diffusion(model, batch):
    noise = torch.randn_like(batch[0])
    share = torch.randint(1, 100, (len(noise), 1), device=noise.device) / 100
    return F.mse_loss(model.net(batch[0] * (1 - share) + noise * share), noise)


def numpy_noise(model, batch):
    return squared_error(model, [batch[0] + batch[0].new_tensor(np.random.randn(len(batch[0]), 4))])


def gumbel(model, batch):
    return F.mse_loss(F.gumbel_softmax(model.net(batch[0])), batch[0])


def masked(model, batch):
    is_masked = torch.rand_like(batch[0]) < 0.3
    return ((model.net(batch[0] * ~is_masked) - batch[0]).square() * is_masked).mean()


def gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model.net(x).sum(), x, create_graph=True)
    return (gradient.norm(dim=1) - 1).square().mean()


def clamps_its_scale(model, batch):
    model.scale.data.clamp_(0, 5)
    return model.scale * cross_entropy(model, batch)


def logs_means_and_counts(model, batch):
    model.log("accuracy", (model.net(batch[0]).argmax(1) == batch[1]).float().mean())
    model.log("samples", float(len(batch[0])))
    model.log("largest", batch[0].max())
    model.error(model.net(batch[0]), batch[0])
    model.log("error", model.error)
    return cross_entropy(model, batch)


def contrastive(model, batch, encode=None):
    first, second = (F.normalize((encode or model.net)(x)) for x in (batch[0], batch[0] * 0.5))
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(first), device=first.device))


def dice(model, batch):
    found = model.net(batch[0]).sigmoid()
    return 1 - 2 * (found * (batch[0] > 0)).sum() / (found.sum() + (batch[0] > 0).sum())


def mixup(model, batch):
    share = np.random.beta(1, 1)
    return squared_error(model, [share * batch[0] + (1 - share) * batch[0].flip(0)])


def mixup_with_a_permutation(model, batch):
    share = torch.distributions.Beta(1.0, 1.0).sample()
    return squared_error(model, [torch.lerp(batch[0], batch[0][torch.randperm(len(batch[0]))], share)])


def normalised_advantage(model, batch):
    advantage = batch[0][:, 0]
    return -(model.net(batch[0])[:, 0] * (advantage - advantage.mean()) / advantage.std()).mean()


def batch_norm(model, batch):
    return F.cross_entropy(model.norm(model.net(batch[0])), batch[1])


def moving_average_teacher(model, batch):
    for teacher, student in zip(model.teacher.parameters(), model.net.parameters()):
        teacher.data = 0.99 * teacher.data + 0.01 * student.data
    return F.mse_loss(model.net(batch[0]), model.teacher(batch[0] * 0.5))


def counter(model, batch):
    model.count += 1
    return cross_entropy(model, batch)


def logs_r2(model, batch):
    error = squared_error(model, batch)
    model.log("r2", 1 - error / batch[0].var())
    return error


def logs_a_correlation(model, batch):
    model.correlation(model.net(batch[0]).flatten().detach(), batch[0].flatten())
    model.log("correlation", model.correlation)
    return squared_error(model, batch)


def shuffled(model, batch):
    order = torch.randperm(len(batch[0]))
    return cross_entropy(model, (batch[0][order], batch[1][order]))


def layer_drop(model, batch):
    return cross_entropy(model, (batch[0] if random.random() < 0.5 else model.net(batch[0]), batch[1]))


def coin(model, batch):
    return contrastive(model, batch) if torch.rand(()) < 0.4 or len(batch[0]) > 4 else 0


def loop_over_samples(model, batch):
    return sum(F.cross_entropy(model.net(x), y) for x, y in zip(*batch)) / len(batch[0])


def penalty_on_each_parameter(model, batch):
    """Some of them start at zero, and so have no gradient yet."""
    parameters = (*model.net.parameters(), *model.attention.parameters())
    return squared_error(model, batch) + 0.01 * sum(parameter.square().sum() for parameter in parameters)


class Image(torch.Tensor):
    pass


SPLITTABLE = {
    "shuffled batch": shuffled,
    "cross-entropy": cross_entropy,
    "label smoothing": lambda model, batch: cross_entropy(model, batch, label_smoothing=0.1),
    "squared error": squared_error,
    "weight penalty": lambda model, batch: cross_entropy(model, batch) + model.net[0].weight.square().sum(),
    "VAE": variational,
    "diffusion": diffusion,
    "Gumbel softmax": gumbel,
    "masked inputs": masked,
    "layer drop": layer_drop,
    "gradient penalty": gradient_penalty,
    "clamped scale": clamps_its_scale,
    "logged means and counts": logs_means_and_counts,
    "mean over sequences": sequence_mean,
    "weighted token mean": token_mean,
    "token mean": token_mean,
    "sum": lambda model, batch: cross_entropy(model, batch, reduction="sum"),
    "mean times its count": lambda model, batch: squared_error(model, batch) * len(batch[0]),
    "sum times a reciprocal": lambda model, batch: cross_entropy(model, batch, reduction="sum") * (1 / len(batch[0])),
    "own token mean": own_token_mean,
    "means by dimension": lambda model, batch: model.net(batch[0]).square().mean(0).sum(),
    "stacked": lambda model, batch: torch.stack([
        cross_entropy(model, batch),
        squared_error(model, batch),
    ]).mean(),
    "loop over samples": loop_over_samples,
    "penalty on each parameter": penalty_on_each_parameter,
    "learned variance": lambda model, batch: squared_error(model, batch) / model.scale.exp() + model.scale,
    "tensor subclass": lambda model, batch: cross_entropy(model, (batch[0].as_subclass(Image), batch[1])),
    "multi-margin": lambda model, batch: F.multi_margin_loss(model.net(batch[0]), batch[1]),
    "class weights": lambda model, batch: cross_entropy(model, batch, weight=torch.arange(1.0, 5)),
}


def hardest_half(model, batch):
    losses = cross_entropy(model, batch, reduction="none")
    return losses.topk(math.ceil(len(losses) / 2)).values.mean()


NOT_SPLITTABLE = {
    "hardest half": hardest_half,
    "mean over some samples": lambda model, batch: model.net(batch[0][batch[1] != 0]).square().mean().nan_to_num(),
    "NumPy noise": numpy_noise,
    "small contrastive term": lambda model, batch: cross_entropy(model, batch) + 1e-6 * contrastive(model, batch),
    "term of weight 0": lambda model, batch: cross_entropy(model, batch) + 0 * contrastive(model, batch),
    "term behind a coin": lambda model, batch: cross_entropy(model, batch) + coin(model, batch),
    "hinge that is at rest": lambda model, batch: cross_entropy(model, batch) + (-model.net(batch[0]).std()).relu(),
    "sum with a penalty": lambda model, batch: cross_entropy(model, batch, reduction="sum") + model.scale.square(),
    "mean times a statistic": lambda model, batch: squared_error(model, batch) * batch[0].max(),
    "RMSE": lambda model, batch: squared_error(model, batch).sqrt(),
    "Dice": dice,
    "contrastive": contrastive,
    "mixup": mixup,
    "mixup with a permutation": mixup_with_a_permutation,
    "normalised advantage": normalised_advantage,
    "BatchNorm": batch_norm,
    "moving-average teacher": moving_average_teacher,
    "counter": counter,
}
WITH_WRONG_LOGS = {"logged R²": logs_r2, "logged correlation metric": logs_a_correlation}


def warnings_of(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **kwargs)
    return [str(warning.message) for warning in caught if issubclass(warning.category, MicroBatchWarning)]


def fit(model, loader, size, **flags):
    """Returns the run's `MicroBatchWarning`s."""
    trainer = quiet_trainer(micro_batch_size=size, **{"max_epochs": 1, "limit_val_batches": 0, **flags})
    return warnings_of(trainer.fit, model, loader)


def judge(name, seed=0, **flags):
    step = {**SPLITTABLE, **NOT_SPLITTABLE, **WITH_WRONG_LOGS}[name]
    model = (ByTokens if name == "weighted token mean" else Stepping)(step, seed=seed)
    model.norm.train(name == "BatchNorm")
    np.random.seed(seed)
    random.seed(seed)
    return fit(
        model, (texts if step in (token_mean, own_token_mean, sequence_mean) else labelled)(16, seed), 8, **flags
    )
