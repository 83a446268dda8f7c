"""Which classes a detector takes for which."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import Annotations, DetectionTable
from detlight.metrics.matching import Outcome, match
from detlight.metrics.protocols import PROTOCOLS


def confusion_matrix(
    annotations: Annotations, table: DetectionTable, min_score: float = 0.5, overlap: str = "iou"
) -> NDArray[np.int64]:
    """Counts by [true class, detected class], with background last: missed objects and detections of nothing.

    Detections that reach `min_score` take objects of any class, best first, at an overlap of 0.5.
    """
    matches = match(
        replace(annotations, class_indices=np.zeros_like(annotations.class_indices)),
        replace(table, class_indices=np.zeros_like(table.class_indices)),
        replace(PROTOCOLS["voc12"], voc_matching=False),
        overlap,
    )
    background = len(annotations.classes)
    judged = (table.scores[matches.rows] >= min_score) & (matches.outcomes[:, 0, 0] != Outcome.IGNORED)
    objects = matches.objects[judged]
    true_classes = np.append(annotations.class_indices, background)  # an object of -1 is the background
    missed = np.setdiff1d(np.flatnonzero(matches.counted[:, 0]), objects)
    counts = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(counts, (true_classes[objects], table.class_indices[matches.rows[judged]]), 1)
    counts[:, background] = np.bincount(true_classes[missed], minlength=background + 1)
    return counts
