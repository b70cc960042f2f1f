"""Fine-tunes a small network on scikit-learn's digits under a real memory cap.

The backbone is frozen at first. Unfreezing it takes more memory for each sample, so the batch size is found again.
"""

import sys

import torch
from memory_cap import cap_memory
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import lightning as L
from lightning.pytorch.callbacks import BackboneFinetuning, BatchSizeFinder

CAP = 160  # MiB beyond what is in use when training starts
UNFREEZE_AT = 2
EPOCHS = 8


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.batch_size = 2
        layers: list[nn.Module] = [nn.Upsample(size=32, mode="bilinear")]
        for channels in (1, 32, 32):
            layers += [nn.Conv2d(channels, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.GELU()]
        self.backbone = nn.Sequential(*layers, nn.AvgPool2d(8), nn.Flatten())
        self.head = nn.Linear(32 * 4 * 4, 10)
        digits = load_digits()
        data = TensorDataset(torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target))
        self.train_set, self.val_set = random_split(data, [0.8, 0.2])

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(filter(lambda p: p.requires_grad, self.parameters()), lr=3e-3)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, batch_size=self.batch_size)


class AtEachStage(BatchSizeFinder):
    """Searches at the first epoch, and again once the backbone is unfrozen."""

    def on_fit_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        self.sizes: list[int] = []
        model(torch.zeros(64, 1, 8, 8, device=model.device))  # starts the threads
        cap_memory(CAP, model.device.type)
        print(f"Memory is capped at {CAP} MiB more than is in use now.")

    def on_train_epoch_start(self, trainer: L.Trainer, model: L.LightningModule) -> None:
        if trainer.current_epoch in (0, UNFREEZE_AT):
            print(f"\nEpoch {trainer.current_epoch}: backbone {'unfrozen' if trainer.current_epoch else 'frozen'}")
            self.scale_batch_size(trainer, model)
            self.sizes.append(model.batch_size)


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    torch.set_num_threads(2)
    finder = AtEachStage(init_val=8)
    trainer = L.Trainer(
        devices=1,
        max_epochs=EPOCHS,
        callbacks=[BackboneFinetuning(UNFREEZE_AT, backbone_initial_ratio_lr=1.0), finder],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier())
    print(f"\nBatch size: {finder.sizes[0]} frozen, {finder.sizes[1]} unfrozen")
    print(f"Validation accuracy: {trainer.callback_metrics['accuracy']:.1%}")
    if finder.sizes[1] > finder.sizes[0]:
        sys.exit("The search is wrong: a larger size cannot fit once the backbone is unfrozen.")
