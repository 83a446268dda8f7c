"""The bootstrap of the test images: AP on each sample, without matching again."""

from ctypes import c_int64
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from detlight.metrics.matching import Matches
from detlight.native import plain_library

Counts = NDArray[np.int16]  # [images, 1 + samples] how often each image counts


def draw_images(images: int, samples: int) -> Counts:
    """Each image once in the first column, and then as drawn with replacement."""
    drawn = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), samples)
    return np.ascontiguousarray(np.vstack([np.ones(images), drawn]).T, np.int16)


def resample_ap(matches: Matches, counts: Counts, area_range: int = 0) -> NDArray[np.float64]:
    """[classes, thresholds, 1 + samples] AP at the protocol's recall levels; NaN where a class has no object."""
    annotations, levels = matches.annotations, np.ascontiguousarray(matches.protocol.recall_levels, np.float64)
    classes, (_, ranges, thresholds), samples = len(annotations.classes), matches.outcomes.shape, counts.shape[1]
    counts, counted = np.ascontiguousarray(counts, np.int16), matches.counted[:, area_range]
    owners, labels = annotations.image_indices[counted], annotations.class_indices[counted]
    ap = np.full((classes, thresholds, samples), np.nan)
    for label, (start, end) in enumerate(pairwise(np.searchsorted(matches.class_indices, np.arange(classes + 1)))):
        objects = counts[owners[labels == label]].sum(axis=0, dtype=np.int32)
        plain_library().resample_class(
            c_int64(end - start),
            matches.outcomes[start:end, area_range].ctypes,
            c_int64(ranges * thresholds),
            c_int64(thresholds),
            matches.image_indices[start:end].ctypes,
            counts.ctypes,
            objects.ctypes,
            c_int64(samples),
            levels.ctypes,
            c_int64(len(levels)),
            ap[label].ctypes,
        )
        ap[label][:, objects == 0] = np.nan
    return ap


def mean_over_classes(by_class: NDArray[np.float64]) -> NDArray[np.float64]:
    """Over those that have objects; NaN where none has."""
    return np.ma.masked_invalid(by_class).mean(axis=0).filled(np.nan)
