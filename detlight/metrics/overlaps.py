"""IoU between all pairs of two sets of boxes."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pycocotools.mask import iou

from detlight.annotations import Annotations, DetectionTable


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> NDArray[np.float64]:
    """[M, N] for M and N xyxy boxes."""
    return _iou(_with_sizes(first), _with_sizes(second))


def image_overlaps(annotations: Annotations, table: DetectionTable) -> Iterator[tuple[np.ndarray, slice, np.ndarray]]:
    """For each image that has both: the rows of its M detections, the slice of its N objects, and their [M, N] IoUs."""
    order = np.argsort(table.image_indices, kind="stable")
    starts = np.searchsorted(table.image_indices[order], np.arange(len(annotations) + 1)).tolist()
    detected, annotated = _with_sizes(table.boxes[order]), _with_sizes(annotations.boxes)
    offsets = annotations.offsets.tolist()
    for rows, objects in zip(map(slice, starts, starts[1:]), map(slice, offsets, offsets[1:]), strict=True):
        if rows.start < rows.stop and objects.start < objects.stop:
            yield order[rows], objects, _iou(detected[rows], annotated[objects])


def _iou(first: np.ndarray, second: np.ndarray) -> NDArray[np.float64]:
    return np.reshape(iou(first, second, [False] * len(second)), (len(first), len(second)))


def _with_sizes(boxes: np.ndarray) -> NDArray[np.float64]:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dtype=np.float64)
