"""Samples for the detector. Every random choice comes from (seed, epoch, index), whichever worker makes it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from detlight.annotations import Annotations
from detlight.command import tune_process
from detlight.data.augment import shapes
from detlight.data.augment.sample import Sample
from detlight.data.augment.warping import rotated_size
from detlight.data.images import load_image, resized_size
from detlight.data.rotation import draw_angle, outlines_of
from detlight.data.settings import Augmentation, ImageSize, Rotation
from detlight.structures import Batch

MIN_SIDE = 0.25  # pixels; a thinner box is the sliver that a crop left

Example = tuple[Tensor, dict[str, Tensor]]


class DetectionDataset(Dataset[Example]):
    """`dataset[epoch, index]` is an image and its target, as `Batch.from_lists` takes them.

    Args:
        augmentation: Without it, images are only resized, as at test time.
        proposals: Stored [P, 4] boxes for each image, which then follow all its geometry.
    """

    def __init__(
        self,
        annotations: Annotations,
        size: ImageSize,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        proposals: Sequence[np.ndarray] | None = None,
    ) -> None:
        self.annotations, self.size, self.augmentation = annotations, size, augmentation
        self.seed, self.proposals = seed, proposals
        self.rotation = augmentation.rotation if augmentation else None
        self.outlines = self.transforms = None
        self.is_in_worker = False
        if self.rotation and self.rotation.labels == "outline":
            self.outlines = outlines_of(annotations, "rotation with `labels: outline`")
        if augmentation and augmentation.transforms:
            from detlight.data.augment.transforms import Transforms  # albumentations takes seconds to import

            self.transforms = Transforms(augmentation.transforms)

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, position: tuple[int, int]) -> Example:
        if not self.is_in_worker and get_worker_info():  # here, so that it holds for anybody's DataLoader
            self.is_in_worker = True
            tune_process()
        epoch, index = position
        annotations, random = self.annotations, np.random.default_rng([self.seed, epoch, index, 1])
        sampling_seed = random.integers(2**31)
        rows = annotations.rows(index)
        proposals = np.zeros((0, 4)) if self.proposals is None else np.asarray(self.proposals[index], np.float64)
        sample = Sample(load_image(annotations, index), annotations.boxes[rows], rows, proposals).clipped(0)
        if self.augmentation:
            sample, angle = self._augment(sample, self.augmentation, random)
        else:
            height, width = sample.size
            sample, angle = sample.resized(*resized_size(height, width, self.size.short_side, self.size.long_side)), 0.0
        sample = sample.clipped(MIN_SIDE)
        target = {
            "boxes": torch.from_numpy(sample.boxes).float(),
            "labels": torch.from_numpy(annotations.class_indices[sample.rows]).long() + 1,
            "iscrowd": torch.from_numpy(annotations.crowd[sample.rows] | annotations.difficult[sample.rows]),
            "angle": torch.tensor(angle),
            "seed": torch.tensor(sampling_seed),
            "index": torch.tensor(index),
            "original_size": torch.tensor(annotations.sizes[index].tolist()),
        }
        if self.proposals is not None:
            target["proposals"] = torch.from_numpy(sample.proposals).float()
        return torch.from_numpy(sample.image).permute(2, 0, 1), target

    def _augment(self, sample: Sample, augmentation: Augmentation, random: Generator) -> tuple[Sample, float]:
        # A stream for each kind of choice, so that an ablation of one leaves the others as they were.
        scaling, flipping, turning, transforming = random.spawn(4)
        angle = draw_angle(self.rotation, turning) if self.rotation else 0.0
        rotation = self.rotation if angle else None
        if rotation:
            sample = replace(sample, shapes=self._shapes(sample, rotation))
        if self.transforms:
            sample = self.transforms(sample, transforming)
        sample = sample.flipped(*flipping.random(2) < [augmentation.horizontal_flip, augmentation.vertical_flip])
        # It is the turned image that must fit the size, or memory would depend on the angle.
        canvas = rotated_size(sample.size, angle) if rotation and rotation.expand else sample.size
        short_side = int(scaling.choice(self.size.train_short_sides or [self.size.short_side]))
        scaled = resized_size(canvas[0], canvas[1], short_side, self.size.long_side)
        if not rotation:
            return sample.resized(*scaled), angle
        method: Literal["ellipse", "largest"] = "largest" if rotation.labels == "largest" else "ellipse"
        return sample.rotated(angle, scaled, min(np.divide(scaled, canvas)), method), angle

    def _shapes(self, sample: Sample, rotation: Rotation) -> np.ndarray | None:
        if self.outlines is not None:
            whole = shapes.outlined(sample.boxes, [self.outlines[row] for row in sample.rows])
            return shapes.cut(whole, np.array([0, 0, *sample.size[::-1]]))
        if rotation.expand and not (self.transforms and self.transforms.moves_pixels):
            return None  # nothing will be cut off
        return shapes.rectangles(sample.boxes) if rotation.labels == "largest" else shapes.ellipses(sample.boxes)


def collate(samples: Sequence[Example]) -> Batch:
    images, targets = zip(*samples, strict=True)
    return Batch.from_lists(images, targets)
