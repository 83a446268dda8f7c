"""The training and validation data, and each rank's share of them."""

import math
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from detlight.annotations import Annotations
from detlight.data.batches import evaluation_batches, training_batches
from detlight.data.dataset import DetectionDataset, collate
from detlight.data.selective_search import SelectiveSearch
from detlight.data.settings import Augmentation, ImageSize
from detlight.data.sources import align_classes, read_data
from detlight.errors import UserError
from detlight.runs.signals import shield_worker
from detlight.structures import Batch
from detlight.training import ranks
from detlight.training.proposals import find_proposals
from detlight.training.trainer import Trainer

MOST_WORKERS = 8
Key = tuple[int, int]  # epoch and image


class DetectionData(LightningDataModule):
    """The `data` section of a config; docs/configs.md explains each key."""

    trainer: Trainer

    def __init__(
        self,
        train: str | list[str],
        val: str | list[str] | None = None,
        images: str | None = None,
        val_images: str | None = None,
        batch_size: int = 16,
        max_images_per_device: int | None = None,
        val_batch_size: int = 4,
        num_workers: int | None = None,
        size: ImageSize = ImageSize(),
        augmentation: Augmentation | None = Augmentation(),
        proposals: SelectiveSearch | str | None = None,
        val_proposals: str | None = None,
    ) -> None:
        super().__init__()
        for key, value in {
            "batch_size": batch_size,
            "val_batch_size": val_batch_size,
            "max_images_per_device": max_images_per_device,
        }.items():
            if value is not None and value < 1:
                raise UserError(f"data.{key} must be at least 1, not {value}")
        if num_workers is not None and num_workers < 0:
            raise UserError(f"data.num_workers must not be negative, not {num_workers}")
        self.train_source, self.val_source = (train, images), (val, val_images or images)
        self.batch_size, self.val_batch_size = batch_size, val_batch_size
        self.max_images_per_device = max_images_per_device or batch_size
        self.num_workers = num_workers
        self.size, self.augmentation = size, augmentation
        self.proposals = SelectiveSearch() if proposals == "selective_search" else proposals
        self.val_proposal_source = val_proposals or self.proposals
        self.train_proposals: Sequence[np.ndarray] | None = None
        self.val_proposals: Sequence[np.ndarray] | None = None
        self.val: Annotations | None = None

    def load(self, trainer: Trainer, seed: int) -> None:
        """Read the annotations, and from them plan the run."""
        self.trainer, self.seed = trainer, seed
        self.train = read_data(*self.train_source)
        if not len(self.train.boxes):
            raise UserError(f"data.train has no objects to learn from: {self.train_source[0]}")
        val, val_images = self.val_source
        if val is not None and trainer.limit_val_batches:
            self.val = align_classes(read_data(val, val_images), self.train.classes)
        else:
            trainer.limit_val_batches = 0
        steps = len(training_batches(self.train, self.batch_size, seed, 0))
        trainer.plan(
            steps,
            choose_accumulation(
                self.batch_size, ranks.count(), self.max_images_per_device, trainer.accumulate_grad_batches
            ),
        )

    def load_proposals(self, cache: Path) -> None:
        if self.proposals is not None:
            self.train_proposals = find_proposals(
                self.proposals, self.train, cache / "train.npz", self.trainer.strategy.root_device
            )
        if self.val_proposal_source is not None and self.val is not None:
            self.val_proposals = find_proposals(
                self.val_proposal_source, self.val, cache / "val.npz", self.trainer.strategy.root_device
            )

    def fingerprints(self) -> dict[str, int]:
        """Checksums that change when a file is edited under the same name."""
        sets = {"data.train": self.train, "data.val": self.val}
        return {key: _checksum(annotations) for key, annotations in sets.items() if annotations is not None}

    def train_dataloader(self) -> DataLoader:
        dataset = DetectionDataset(
            self.train,
            self.size,
            self.augmentation or Augmentation(horizontal_flip=0.0),
            self.seed,
            self.train_proposals,
        )
        return self._loader(dataset, TrainingBatches(self))

    def unaugmented_dataloader(self) -> DataLoader:
        """Every training image once, as at test time."""
        batches = evaluation_batches(self.train, self.size, self.val_batch_size)
        return self._loader(
            DetectionDataset(self.train, self.size, None, self.seed, self.train_proposals), _keys(batches)
        )

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        if self.val is None:
            return []
        # A limit shortens the data set itself, or the images left out would count as misses.
        limit, self.trainer.limit_val_batches = self.trainer.limit_val_batches, 1.0
        self.val = self.val.first_images(
            limit * self.val_batch_size if isinstance(limit, int) else math.ceil(limit * len(self.val))
        )
        batches = evaluation_batches(self.val, self.size, self.val_batch_size)
        share = batches[ranks.rank() :: ranks.count()]
        self.has_val_share = bool(share)  # a rank without any still needs a batch, or Lightning skips its hooks
        return self._loader(
            DetectionDataset(self.val, self.size, None, 0, self.val_proposals), _keys(share or batches[:1])
        )

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch.to(device, non_blocking=True)

    def _loader(self, dataset: DetectionDataset, batches: Any) -> DataLoader:
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        workers = self.num_workers
        if workers is None:  # on a CPU, the model needs every core
            cores = len(os.sched_getaffinity(0)) if on_gpu else 0
            workers = min(MOST_WORKERS, cores // self.trainer.num_devices)
        return DataLoader(
            dataset,
            batch_sampler=batches,
            collate_fn=collate,
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=shield_worker,
            pin_memory=on_gpu,
        )


class TrainingBatches:
    """This rank's part of what is left of the current epoch. The trainer's step alone says where that is."""

    def __init__(self, data: DetectionData) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.trainer.steps_per_epoch * self.data.trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[list[Key]]:
        data, trainer = self.data, self.data.trainer
        epoch, done = divmod(trainer.global_step, trainer.steps_per_epoch)
        for batch in training_batches(data.train, data.batch_size, data.seed, epoch)[done : trainer.steps_per_epoch]:
            for part in np.split(batch, trainer.accumulate_grad_batches):
                yield [(epoch, index) for index in part[ranks.rank() :: ranks.count()].tolist()]


def choose_accumulation(batch_size: int, devices: int, most_per_device: int, at_least: int) -> int:
    """The fewest equal parts of a batch that fit the devices and leave none of them idle."""
    for parts in range(at_least, batch_size // devices + 1):
        if batch_size % parts == 0 and math.ceil(batch_size / parts / devices) <= most_per_device:
            return parts
    raise UserError(
        f"data.batch_size {batch_size} is the total of a step, and cannot be split into {at_least} or more equal parts"
        f" that give each of {devices} devices from 1 to {most_per_device} images"
    )


def _keys(batches: Sequence[Sequence[int]]) -> list[list[Key]]:
    return [[(0, int(index)) for index in batch] for batch in batches]


def _checksum(annotations: Annotations) -> int:
    checksum = zlib.crc32(repr(annotations.classes).encode())
    for name in ("sizes", "offsets", "boxes", "class_indices", "crowd", "difficult"):
        checksum = zlib.crc32(np.ascontiguousarray(getattr(annotations, name)).data, checksum)
    return checksum
