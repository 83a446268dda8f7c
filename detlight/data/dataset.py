"""Samples for the detector. Every random choice comes from (seed, epoch, index), whichever worker makes it."""

import math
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
from detlight.data.augment.canvas import fit_to_cell, mosaic_cells, paste
from detlight.data.augment.color import jitter_colors
from detlight.data.augment.sample import Sample
from detlight.data.augment.warping import rotated_size
from detlight.data.batches import canvas_sizes
from detlight.data.images import load_image, resized_size
from detlight.data.rotation import draw_angle, outlines_of
from detlight.data.settings import Augmentation, ImageSize, Rotation
from detlight.errors import UserError
from detlight.structures import Batch

MIN_SIDE = 0.25  # pixels; a thinner box is the sliver that a crop left

Example = tuple[Tensor, dict[str, Tensor]]


class _Streams:
    """A generator for each kind of choice, so that an ablation of one leaves the others as they were."""

    KINDS = ("scaling", "flipping", "rotating", "transforming", "transposing", "mixing", "placing", "coloring")

    def __init__(self, entropy: list[int]) -> None:
        self.entropy = entropy

    def __getattr__(self, kind: str) -> Generator:
        """Each is made on first use, since most samples need only two."""
        seeds = np.random.SeedSequence(self.entropy, spawn_key=[self.KINDS.index(kind)])
        return vars(self).setdefault(kind, np.random.default_rng(seeds))


class DetectionDataset(Dataset[Example]):
    """`dataset[epoch, index]` is an image and its target, as `Batch.from_lists` takes them.

    Args:
        augmentation: Without it, images are only resized, as at test time.
        proposals: Stored [P, 4] boxes for each image, which then follow all its geometry.
        epochs: The length of the run, of which `augmentation.plain_share` is a share.
    """

    def __init__(
        self,
        annotations: Annotations,
        size: ImageSize,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        proposals: Sequence[np.ndarray] | None = None,
        epochs: float | None = None,
    ) -> None:
        self.annotations, self.size, self.augmentation = annotations, size, augmentation
        self.seed, self.proposals = seed, proposals
        self.is_repeat, self.is_ignored = annotations.repeats(), annotations.ignored
        self.rotation = augmentation.rotation if augmentation else None
        self.outlines = self.transforms = None
        self.is_in_worker = False
        self.strong_epochs = math.inf
        if augmentation is None:
            return
        if augmentation.plain_share:
            if epochs is None:
                raise UserError("data.augmentation.plain_share needs the number of epochs of the run")
            self.strong_epochs = epochs * (1 - augmentation.plain_share)
        if augmentation.scale_jitter:
            self.canvases = canvas_sizes(annotations, size)
            self.canvases[:] = augmentation.scale_jitter.canvas or self.canvases
        if self.rotation and self.rotation.labels == "outline":
            self.outlines = outlines_of(annotations, "rotation with `labels: outline`")
        if augmentation.transforms:
            from detlight.data.augment.transforms import Transforms  # albumentations takes seconds to import

            self.transforms = Transforms(augmentation.transforms)

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, position: tuple[int, int]) -> Example:
        if not self.is_in_worker and get_worker_info():  # here, so that it holds for anybody's DataLoader
            self.is_in_worker = True
            tune_process()
        epoch, index = position
        annotations, (sampling_seed, streams) = self.annotations, self._draw(epoch, index)
        if augmentation := self.augmentation:
            if epoch + 0.5 > self.strong_epochs:
                augmentation = replace(augmentation, scale_jitter=None, mosaic=None, color_jitter=None)
            angle = draw_angle(self.rotation, streams.rotating) if self.rotation else 0.0
            sample = self._augmented(index, angle, augmentation, streams)
        else:
            sample, angle = self._load(index), 0.0
            sample = sample.resized(*resized_size(*sample.size, self.size.short_side, self.size.long_side))
        sample = sample.clipped(MIN_SIDE)
        ignored = self.is_ignored[sample.rows]
        target = {
            "boxes": torch.from_numpy(sample.boxes).float(),
            "labels": torch.from_numpy(annotations.class_indices[sample.rows]).long() + 1,
            "iscrowd": torch.from_numpy(ignored if sample.slivers is None else ignored | sample.slivers),
            "angle": torch.tensor(angle),
            "seed": torch.tensor(sampling_seed),
            "index": torch.tensor(index),
            "original_size": torch.tensor(annotations.sizes[index].tolist()),
        }
        if self.proposals is not None:
            target["proposals"] = torch.from_numpy(sample.proposals).float()
        return torch.from_numpy(sample.image).permute(2, 0, 1), target

    def seed_and_flips(self, epoch: int, index: int) -> tuple[int, tuple[bool, ...]]:
        """All that is random about a sample whose only augmentation is flipping."""
        seed, streams = self._draw(epoch, index)
        return seed, tuple(_flips(self.augmentation, streams).tolist()) if self.augmentation else (False, False)

    def _draw(self, epoch: int, index: int) -> tuple[int, _Streams]:
        entropy = [self.seed, epoch, index, 1]
        return int(np.random.default_rng(entropy).integers(2**31)), _Streams(entropy)

    def _load(self, index: int) -> Sample:
        rows = self.annotations.rows(index)
        rows = rows[~self.is_repeat[rows]]
        proposals = np.zeros((0, 4)) if self.proposals is None else np.asarray(self.proposals[index], np.float64)
        return Sample(load_image(self.annotations, index), self.annotations.boxes[rows], rows, proposals).clipped(0)

    def _augmented(self, index: int, angle: float, augmentation: Augmentation, streams: _Streams) -> Sample:
        def colored(sample: Sample) -> Sample:
            if augmentation.color_jitter is None:
                return sample
            return replace(sample, image=jitter_colors(sample.image, augmentation.color_jitter, streams.coloring))

        jitter, mosaic = augmentation.scale_jitter, augmentation.mosaic
        mosaic = mosaic if mosaic and streams.mixing.random() < mosaic.probability else None
        short_side = int(streams.scaling.choice(self.size.train_short_sides or [self.size.short_side]))
        if (zooms := mosaic or jitter) is None:
            sample, scaled = self._oriented(index, angle, short_side, 1, augmentation, streams)
            return colored(sample.resized(*scaled))

        height, width = self.annotations.sizes[index].tolist()
        usual = resized_size(height, width, short_side, self.size.long_side)
        canvas = self.canvases[index].tolist() if jitter else usual
        indices, cells = [index], np.array([[0, 0, *canvas[::-1]]])
        if mosaic and min(canvas) > 1:
            indices += streams.mixing.integers(len(self), size=3).tolist()
            cells = streams.mixing.permutation(mosaic_cells(canvas, streams.mixing))
        pieces = []
        for each, (x1, y1, x2, y2) in zip(indices, cells.tolist(), strict=True):
            zoom = math.exp(streams.placing.uniform(*np.log(zooms.range)))
            sample, scaled = self._oriented(each, angle, short_side, zoom, augmentation, streams)
            pieces.append(colored(fit_to_cell(sample, scaled, (y2 - y1, x2 - x1), streams.placing)))
        return paste(pieces, cells, canvas, streams.placing)

    def _oriented(
        self, index: int, angle: float, short_side: int, zoom: float, augmentation: Augmentation, streams: _Streams
    ) -> tuple[Sample, tuple[int, int]]:
        """An image after its transforms, flips and rotation, and the size that it is to have."""
        sample, rotation = self._load(index), self.rotation if angle else None
        if rotation:
            sample = replace(sample, shapes=self._shapes(sample, rotation))
        if self.transforms:
            sample = self.transforms(sample, streams.transforming, str(self.annotations.files[index]))
        flips = _flips(augmentation, streams)
        if augmentation.right_angles:
            quarters = streams.transposing.integers(4)
            sample = sample.transposed() if quarters % 2 else sample
            flips ^= [quarters in (2, 3), quarters in (1, 2)]
        sample = sample.flipped(*flips)
        # It is the rotated image that must fit the size, or memory would depend on the angle.
        canvas = rotated_size(sample.size, angle) if rotation and rotation.expand else sample.size
        height, width = resized_size(*canvas, short_side, self.size.long_side)
        scaled = max(1, round(height * zoom)), max(1, round(width * zoom))
        if not rotation:
            return sample, scaled
        method: Literal["ellipse", "largest"] = "largest" if rotation.labels == "largest" else "ellipse"
        return sample.rotated(angle, scaled, min(np.divide(scaled, canvas)), method).clipped(0), scaled

    def _shapes(self, sample: Sample, rotation: Rotation) -> np.ndarray | None:
        if self.outlines is not None:
            whole = shapes.outlined(sample.boxes, [self.outlines[row] for row in sample.rows])
            return shapes.cut(whole, np.array([0, 0, *sample.size[::-1]]))
        if rotation.expand and not (self.transforms and self.transforms.moves_pixels):
            return None  # nothing will be cut off
        return shapes.rectangles(sample.boxes) if rotation.labels == "largest" else shapes.ellipses(sample.boxes)


def _flips(augmentation: Augmentation, streams: _Streams) -> np.ndarray:
    return streams.flipping.random(2) < [augmentation.horizontal_flip, augmentation.vertical_flip]


def collate(samples: Sequence[Example]) -> Batch:
    images, targets = zip(*samples, strict=True)
    return Batch.from_lists(images, targets)
