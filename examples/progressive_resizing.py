"""Trains on scikit-learn's digits by steps, and lowers the batch size in mid-epoch as the resolution rises."""

from collections import Counter

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning as L

STAGES = {0: (8, 128), 5: (16, 64), 15: (32, 32)}  # from this step on: (resolution, batch size)


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.resolution, self.batch_size = STAGES[0]
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, 10)
        )
        digits = load_digits()
        self.images = torch.tensor(digits.images).float()[:, None] / 16
        self.labels = torch.tensor(digits.target)
        self.seen: Counter[int] = Counter()

    def train_dataloader(self) -> DataLoader:
        images = nn.functional.interpolate(self.images, self.resolution, mode="bilinear")
        dataset = TensorDataset(images, self.labels, torch.arange(len(images)))
        return DataLoader(dataset, batch_size=self.batch_size, shuffle=True)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels, indices = batch
        self.seen.update(indices.tolist())
        if self.global_step in STAGES:
            print(f"step {self.global_step}: {len(images)} images of {images.shape[-1]} pixels a side")
        return nn.functional.cross_entropy(self.net(images), labels)

    def on_train_batch_end(self, *_: object) -> None:
        if self.global_step in STAGES:
            self.resolution, self.batch_size = STAGES[self.global_step]
            self.trainer.reload_dataloaders()

    def on_train_epoch_end(self) -> None:
        once = sum(count == 1 for count in self.seen.values())
        print(f"epoch {self.current_epoch}: {once} of {len(self.labels)} samples seen exactly once")
        self.seen.clear()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


if __name__ == "__main__":
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(devices=1, max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Classifier())
