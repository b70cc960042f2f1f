# Copyright The Lightning AI team.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
"""A model that changes its batch size at given steps, and a stream that can say where it is."""

from torch.utils.data import IterableDataset, get_worker_info

from tests_pytorch.helpers.traced import TracedModel


class Resizing(TracedModel):
    """Sets ``changes[global_step]`` as its batch size from ``hook``, once."""

    def __init__(self, changes, hook="on_train_batch_end", **kwargs):
        super().__init__(**kwargs)
        self.changes, self.lengths = dict(changes), []
        setattr(self, hook, self.change)

    def change(self, *_):
        if not self.trainer.sanity_checking and self.global_step in self.changes:
            self.batch_size = self.changes.pop(self.global_step)
            self.trainer.reload_dataloaders()

    def training_step(self, batch, batch_idx):
        self.lengths.append(self.trainer.num_training_batches)
        return super().training_step(batch, batch_idx)


class StatefulStream(IterableDataset):
    def __init__(self, samples):
        self.samples, self.start, self.position = samples, 0, 0

    def __iter__(self):
        worker = get_worker_info()
        own = range(self.samples)[worker.id :: worker.num_workers] if worker else range(self.samples)
        self.position, self.start = self.start, 0
        return (self.count(sample) for sample in own[self.position :])

    def count(self, sample):
        self.position += 1
        return sample

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class SizedStatefulStream(StatefulStream):
    def __len__(self):
        return self.samples
