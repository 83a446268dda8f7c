"""Large-scale jitter and mosaic: scaled images, cropped or padded to fill the cells of a canvas of a fixed size."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from detlight.data.augment.sample import Sample
from detlight.data.augment.warping import Size

PADDING = 114  # near the mean of photos, so that it normalises to about 0
MOSAIC_CENTER = (0.3, 0.7)  # where the four cells meet, as a share of each side
LEAST_VISIBLE, LEAST_SIDE = 0.3, 2  # of a cut object's box: a share of its area, and pixels


def mosaic_cells(canvas: Size, random: Generator) -> np.ndarray:
    """[4, 4] xyxy."""
    height, width = canvas
    x, y = np.ceil(random.uniform(*MOSAIC_CENTER, 2) * [width - 1, height - 1]).astype(int)
    return np.array([[0, 0, x, y], [x, 0, width, y], [0, y, x, height], [x, y, width, height]])


def fit_to_cell(sample: Sample, scaled: Size, cell: Size, random: Generator) -> Sample:
    """As much of the sample, were it resized to `scaled`, as a cell holds. The part shown has one of its objects."""
    size, sides = np.array(sample.size[::-1]), np.array(cell[::-1])
    scale = np.array(scaled[::-1]) / size
    window = (sides / scale).round().clip(1, size).astype(int)
    box = sample.boxes[random.integers(len(sample.boxes))] if len(sample.boxes) else np.array([0, 0, *size])
    first, last = np.sort([box[:2], box[2:] - window], axis=0).clip(0, size - window).round().astype(int)
    start = random.integers(first, last + 1)
    # Cropping comes first, so that an enlarged image costs no more than its cell.
    width, height = np.where(window < size, sides, np.minimum(sides, scaled[::-1])).tolist()
    moved = sample.cropped(start, start + window).resized(height, width)

    inside = moved.boxes.clip(0, [width, height] * 2)
    whole, left = (boxes[:, 2:] - boxes[:, :2] for boxes in (moved.boxes, inside))
    is_thin = ((left < LEAST_SIDE) & (left < whole / 2)).any(axis=1)
    return replace(moved, slivers=is_thin | (left.prod(axis=1) < LEAST_VISIBLE * whole.prod(axis=1))).clipped(0)


def paste(pieces: Sequence[Sample], cells: np.ndarray, canvas: Size, random: Generator) -> Sample:
    """Each piece anywhere in its cell."""
    image = np.full((*canvas, 3), PADDING, np.uint8)
    boxes, proposals = [], []
    for piece, cell in zip(pieces, cells, strict=True):
        height, width = piece.size
        x, y = random.integers(cell[:2], cell[2:] - [width, height] + 1)
        image[y : y + height, x : x + width] = piece.image
        boxes.append(piece.boxes + np.array([x, y, x, y]))
        proposals.append(piece.proposals + np.array([x, y, x, y]))
    best_first = np.argsort(np.concatenate([np.arange(len(some)) for some in proposals]), kind="stable")
    rows, slivers = (np.concatenate([getattr(piece, name) for piece in pieces]) for name in ("rows", "slivers"))
    return Sample(image, np.concatenate(boxes), rows, np.concatenate(proposals)[best_first], slivers=slivers)
