"""Labels that are probably wrong, ranked by how firmly a detector disagrees with them.

The constants were chosen with benchmarks/labels.py.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from detlight.annotations import Annotations, DetectionTable
from detlight.metrics.matching import match
from detlight.metrics.overlaps import image_overlaps, pairwise_iou
from detlight.metrics.protocols import PROTOCOLS

KINDS = ("missing", "class", "edge")
MISSING, CLASS, EDGE = range(len(KINDS))
SAME_OBJECT_IOU, RELATED_IOU = 0.5, 0.3
LEAST_SCORE = 0.005  # stands in for the score of a class that was not detected at all
LEAST_FIT = 0.001  # stands in for the fit of a right label that no detection agrees with
LEAST_SIGMAS = 3  # an edge that lies closer is never a suspect
USUAL_SIGMA = 0.04  # as a share of the box's side
PRIOR_LOG_ODDS = np.array([-2.3, -3.7, -4.5])  # of each kind, so that all three can share one ranking


@dataclass(frozen=True)
class Suspects:
    """S suspects, the likeliest first. A label appears at most once."""

    kinds: NDArray[np.int64]  # [S] into KINDS
    objects: NDArray[np.int64]  # [S] the label, or -1 where it is missing
    rows: NDArray[np.int64]  # [S] the detection that disagrees with it
    log_odds: NDArray[np.float64]  # [S] for ranking; they are not calibrated
    sigmas: NDArray[np.float64]  # [S, 4] of the detection, fitted to this data


@dataclass(frozen=True)
class _Pairs:
    """Every detection and label that overlap."""

    rows: NDArray[np.int64]
    objects: NDArray[np.int64]
    ious: NDArray[np.float64]
    same_class: NDArray[np.bool_]
    scores: NDArray[np.float64]


def rank_suspects(annotations: Annotations, table: DetectionTable) -> Suspects:
    """Crowd and difficult labels are never suspects, but they explain the detections on them."""
    frames = np.tile(annotations.sizes[table.image_indices, ::-1], 2)
    boxes = table.boxes.clip(0, np.where(frames > 0, frames, np.inf))
    table = replace(table, boxes=boxes, scores=table.scores.clip(1e-4, 1 - 1e-4))
    sigmas, pairs = fit_sigmas(annotations, table), _pair_up(annotations, table)

    # Each pair is a candidate for a wrong class and for a wrong edge, and each detection for a missing label.
    ordinary = ~(annotations.crowd | annotations.difficult)[pairs.objects]
    parts = (
        _missing_evidence(annotations, table, pairs),
        _class_evidence(pairs) * ordinary,
        _edge_evidence(annotations, table, pairs, sigmas) * ordinary,
    )
    evidence, kinds = np.concatenate(parts), np.repeat(np.arange(len(KINDS)), [len(part) for part in parts])
    rows = np.concatenate([np.arange(len(boxes)), pairs.rows, pairs.rows])
    objects = np.concatenate([np.full(len(boxes), -1), pairs.objects, pairs.objects])
    log_odds = np.log(evidence.clip(1e-300)) + PRIOR_LOG_ODDS[kinds]

    order = np.argsort(-log_odds, kind="stable")[: np.count_nonzero(evidence)]
    is_first = objects[order] < 0
    is_first[np.unique(objects[order], return_index=True)[1]] = True
    order = order[is_first]
    return Suspects(kinds[order], objects[order], rows[order], log_odds[order], sigmas[rows[order]])


def fit_sigmas(annotations: Annotations, table: DetectionTable) -> NDArray[np.float64]:
    """[D, 4] how far each edge usually lies from a right label's, in pixels.

    It starts from the learned sigmas, or without them from a share of the box's side. A regression on the true
    positives corrects those by score and size, so an overconfident model raises no more alarms than an honest one.
    """
    sides = _sides(table.boxes)
    start = USUAL_SIGMA * sides if table.sigmas is None else table.sigmas.clip(1e-3)
    matches = match(annotations, table, PROTOCOLS["voc12"])
    rows, objects = matches.rows[matches.found], matches.objects[matches.found]
    if len(rows) == 0:
        return start
    errors = np.abs(table.boxes[rows] - annotations.boxes[objects])
    features = np.stack(np.broadcast_arrays(logit(table.scores)[:, None], np.log(sides), np.log(start)), axis=-1)
    features -= features[rows].mean(axis=(0, 1))
    known, targets = features[rows].reshape(-1, 3), np.log(errors / start[rows] + 0.25).ravel()
    weights = np.linalg.solve(known.T @ known + 10 * np.eye(3), known.T @ targets)  # a ridge, for small data sets
    sigmas = start * np.exp(features @ weights)
    # The median is not moved by the wrong labels. Labels are rarely finer than a pixel.
    return (1.48 * np.median(errors / sigmas[rows]) * sigmas).clip(0.5)


def _pair_up(annotations: Annotations, table: DetectionTable) -> _Pairs:
    parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    for image_rows, image_objects, overlaps in image_overlaps(annotations, table):
        down, across = np.nonzero(overlaps > 0)
        parts.append((image_rows[down], image_objects.start + across, overlaps[down, across]))
    rows, objects, ious = map(np.concatenate, zip(*parts, strict=True))
    return _Pairs(
        rows, objects, ious, table.class_indices[rows] == annotations.class_indices[objects], table.scores[rows]
    )


def _missing_evidence(annotations: Annotations, table: DetectionTable, pairs: _Pairs) -> NDArray[np.float64]:
    """[D] the odds of a detection's score, less what a label explains: the same object, or one that it is part of."""
    detected, labelled = _areas(table.boxes)[pairs.rows], _areas(annotations.boxes)[pairs.objects]
    inside = pairs.ious * (detected + labelled) / (1 + pairs.ious) / detected
    as_object = np.minimum(pairs.ious / np.where(pairs.same_class, 0.7, 0.8), 1) ** 4
    as_part = pairs.same_class * np.where(annotations.crowd[pairs.objects], inside > 0.5, 0.9 * inside**4)
    chances = table.scores.copy()
    for explained in (as_object, as_part):
        chances *= 1 - _largest(explained, pairs.rows, len(chances))
    chances[chances < 0.05] = 0
    return _without_repeats(table, chances / (1 - chances))


def _without_repeats(table: DetectionTable, evidence: np.ndarray) -> NDArray[np.float64]:
    """One object may be detected as several classes."""
    order = np.lexsort((-evidence, table.image_indices))
    order = order[evidence[order] > 0]
    for rows in np.split(order, np.flatnonzero(np.diff(table.image_indices[order])) + 1):
        repeats = np.tril(pairwise_iou(table.boxes[rows], table.boxes[rows]) >= SAME_OBJECT_IOU, -1).any(axis=1)
        evidence[rows[repeats]] = 0
    return evidence


def _class_evidence(pairs: _Pairs) -> NDArray[np.float64]:
    """How many times better another class is supported than the label's own, by a detection that has no label."""
    support = pairs.scores * pairs.ious**2 * (pairs.ious >= RELATED_IOU)
    own = _largest(support * pairs.same_class, pairs.objects)[pairs.objects]
    has_label = _largest(pairs.ious * pairs.same_class, pairs.rows)[pairs.rows] >= SAME_OBJECT_IOU
    ratios = support / (own + LEAST_SCORE)
    return ratios * (~pairs.same_class & ~has_label & (pairs.ious >= SAME_OBJECT_IOU) & (ratios > 1))


def _edge_evidence(
    annotations: Annotations, table: DetectionTable, pairs: _Pairs, sigmas: np.ndarray
) -> NDArray[np.float64]:
    """How many times better a confident detection fits three of the label's edges than all detections fit four."""
    distances = np.abs(annotations.boxes[pairs.objects] - table.boxes[pairs.rows]) / sigmas[pairs.rows]
    fits = (1 + (distances / 2) ** 2) ** -1.5  # Student's t, since a detector's errors have heavy tails
    fit = fits.prod(axis=1) * (pairs.same_class & (pairs.ious >= RELATED_IOU))
    all_four = np.bincount(pairs.objects, fit)[pairs.objects]
    ownership = pairs.ious / _largest(pairs.ious * pairs.same_class, pairs.rows)[pairs.rows].clip(RELATED_IOU)
    best_three = fit / fits.min(axis=1) * pairs.scores**2 * ownership**4
    ratios = best_three / (all_four + LEAST_FIT)
    return ratios * ((distances.max(axis=1) >= LEAST_SIGMAS) & (ratios > 1))


def _largest(values: np.ndarray, groups: np.ndarray, count: int = 0) -> NDArray[np.float64]:
    largest = np.zeros(max(count, groups.max(initial=-1) + 1))
    np.maximum.at(largest, groups, values)
    return largest


def _sides(boxes: np.ndarray) -> NDArray[np.float64]:
    """[N, 4] the side along which each edge can move, of at least a pixel."""
    return np.tile((boxes[:, 2:] - boxes[:, :2]).clip(1), 2)


def _areas(boxes: np.ndarray) -> NDArray[np.float64]:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
