"""From matches to precision and recall."""

from ctypes import c_int64
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detlight.annotations import Annotations
from detlight.metrics.matching import Matches
from detlight.metrics.protocols import Protocol
from detlight.native import plain_library


@dataclass(frozen=True)
class Curves:
    """For K classes, A area ranges and T thresholds; NaN where a class has no object in a range."""

    precision: NDArray[np.float64]  # [K, A, T, R] at the protocol's recall levels
    average_precision: NDArray[np.float64]  # [K, A, T]
    recall: NDArray[np.float64]  # [K, A, T]
    object_counts: NDArray[np.float64]  # [K, A]


def trace_curves(matches: Matches, image_counts: ArrayLike = 1) -> Curves:
    """`image_counts` says how many times each image counts, so that a bootstrap need not match again."""
    annotations = matches.annotations
    weights = np.broadcast_to(image_counts, len(annotations)).astype(np.int32)
    object_counts = count_objects(annotations, matches.counted, weights)
    return trace(
        matches.protocol, matches.class_indices, matches.outcomes, weights[matches.image_indices], object_counts
    )


def count_objects(annotations: Annotations, counted: NDArray[np.bool_], weights: np.ndarray) -> NDArray[np.float64]:
    """[K, A] from [N, A] flags, where each image counts `weights` times."""
    object_weights, classes = np.repeat(weights, np.diff(annotations.offsets)), len(annotations.classes)
    columns = [np.bincount(annotations.class_indices, object_weights * column, classes) for column in counted.T]
    return np.stack(columns, axis=1, dtype=np.float64)


def trace(
    protocol: Protocol,
    class_indices: NDArray[np.int32],
    outcomes: NDArray[np.int8],
    weights: NDArray[np.int32],
    object_counts: NDArray[np.float64],
) -> Curves:
    """From the contiguous [D, A, T] outcomes of detections that come class by class, best first."""
    classes, levels = len(object_counts), np.ascontiguousarray(protocol.recall_levels, np.float64)
    _, ranges, thresholds = outcomes.shape
    precision = np.empty((classes, ranges, thresholds, len(levels)))
    areas, recall = np.empty((2, classes, ranges, thresholds))
    plain_library().trace_curves(
        c_int64(classes),
        np.searchsorted(class_indices, np.arange(classes + 1, dtype=np.int32)).ctypes,
        outcomes.ctypes,
        weights.ctypes,
        object_counts.ctypes,
        c_int64(ranges),
        c_int64(thresholds),
        c_int64(len(levels)),
        levels.ctypes,
        precision.ctypes,
        areas.ctypes,
        recall.ctypes,
    )
    for values in (precision, areas, recall):
        values[object_counts == 0] = np.nan
    return Curves(precision, areas if protocol.all_points else precision.mean(axis=-1), recall, object_counts)
