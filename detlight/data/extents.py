"""How large a data set's training batches get, known before any image is read."""

from bisect import bisect_left
from typing import Any

import numpy as np

from detlight.data.dataset import DetectionDataset
from detlight.data.images import resized_size
from detlight.structures import ROW_MULTIPLE, SIZE_MULTIPLE, Batch, Extent, round_up

MOST_SIDES = 8  # that CoarsePadding pads to


def largest_extent(dataset: DetectionDataset) -> Extent:
    """A square, since an upright image and a wide one may share a batch."""
    side = int(_padded_shapes(dataset).max())
    return Extent(side, side, *_most_rows(dataset))


def extents_vary(dataset: DetectionDataset) -> bool:
    shapes, augmentation = _padded_shapes(dataset), dataset.augmentation
    reshapes = augmentation and (augmentation.rotation or augmentation.right_angles) and not augmentation.scale_jitter
    return bool(reshapes or (shapes != shapes[0, 0]).any() or max(_most_rows(dataset)) > ROW_MULTIPLE)


class CoarsePadding:
    """Pads batches further, to one of a few shapes, since each shape needs CUDA graphs of its own."""

    def __init__(self, dataset: DetectionDataset) -> None:
        shares = np.arange(1, MOST_SIDES + 1) / MOST_SIDES
        self.sides = np.unique(np.quantile(_padded_shapes(dataset), shares, method="higher")).tolist()
        self.objects, self.proposals = _most_rows(dataset)

    def __call__(self, batch: Any) -> Batch:
        return batch.padded(self.extent(batch.extent))

    def extent(self, own: Extent) -> Extent:
        height, width = ([*self.sides, side][bisect_left(self.sides, side)] for side in (own.height, own.width))
        return Extent(height, width, round_up(own.objects, self.objects), round_up(own.proposals, self.proposals or 1))


def _padded_shapes(dataset: DetectionDataset) -> np.ndarray:
    """[I, N, 2] the heights and widths that each image may have on its own, unless it is rotated or cropped."""
    size, augmentation = dataset.size, dataset.augmentation
    distinct, places = np.unique(dataset.annotations.sizes, axis=0, return_inverse=True)
    short_sides = size.train_short_sides or [size.short_side]
    resized = [[resized_size(h, w, side, size.long_side) for side in short_sides] for h, w in distinct.tolist()]
    shapes = np.array(resized)[places.ravel()]
    if augmentation and augmentation.scale_jitter:
        canvases = np.broadcast_to(dataset.canvases[:, None], shapes.shape)
        shapes = np.concatenate([canvases, shapes], axis=1) if augmentation.plain_share else canvases
    return -(-shapes // SIZE_MULTIPLE) * SIZE_MULTIPLE


def _most_rows(dataset: DetectionDataset) -> tuple[int, int]:
    objects = int(np.diff(dataset.annotations.offsets).max())
    proposals = max(map(len, dataset.proposals)) if dataset.proposals else 0
    return round_up(max(objects, 1), ROW_MULTIPLE), round_up(proposals, ROW_MULTIPLE)
