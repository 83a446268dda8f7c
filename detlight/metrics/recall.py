"""How many objects a list of proposals covers, whatever their class."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import Annotations
from detlight.metrics.overlaps import pairwise_iou

COUNTS = (10, 100, 300, 1000, 2000)
THRESHOLDS = (0.5, 0.7, 0.9)


def best_overlaps(
    annotations: Annotations, proposals: Sequence[np.ndarray], counts: Sequence[int]
) -> NDArray[np.float64]:
    """[counts, objects]: each object's highest IoU with its image's first proposals; no crowd or difficult objects."""
    best = np.zeros((len(counts), len(annotations.boxes)))
    for start, stop, boxes in zip(annotations.offsets[:-1], annotations.offsets[1:], proposals, strict=True):
        if stop > start and len(boxes):
            overlaps = pairwise_iou(boxes, annotations.boxes[start:stop])
            best[:, start:stop] = [overlaps[:count].max(axis=0) for count in counts]
    return best[:, ~(annotations.crowd | annotations.difficult)]


def proposal_recall(annotations: Annotations, proposals: Sequence[np.ndarray]) -> dict[int, dict[str, float | None]]:
    """By the number of proposals per image, up to all of them: recall at each IoU, and the mean best IoU."""
    most = max([1, *map(len, proposals)])
    counts = [*(count for count in COUNTS if count < most), most]
    table = {}
    for count, best in zip(counts, best_overlaps(annotations, proposals, counts), strict=True):
        columns = {f"recall{round(100 * limit)}": best >= limit for limit in THRESHOLDS} | {"mean_best_iou": best}
        table[count] = {name: float(values.mean()) if best.size else None for name, values in columns.items()}
    return table
