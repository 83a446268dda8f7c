"""Which kinds of error cost how much AP50: TIDE (Bolya et al., 2020), computed as its `tidecv` package does."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detlight.annotations import Annotations, DetectionTable
from detlight.metrics.curves import count_objects, trace
from detlight.metrics.matching import Matches, Outcome, match
from detlight.metrics.overlaps import image_overlaps
from detlight.metrics.protocols import Protocol, detection_cap

ERRORS = {
    "Cls": "wrong class",
    "Loc": "poorly placed",
    "Both": "wrong class and poorly placed",
    "Dupe": "duplicate",
    "Bkg": "on the background",
    "Miss": "missed object",
}
CLS, LOC, BOTH, DUPE, BKG, MISS = range(len(ERRORS))
NO_ERROR = -1
FOREGROUND_IOU, BACKGROUND_IOU = 0.5, 0.1
TIDE = Protocol("TIDE", np.array([FOREGROUND_IOU]), recall_levels=np.arange(101) / 100)


@dataclass(frozen=True)
class _Ranking:
    """D detections, class by class and best first, and N objects, in V versions of one result."""

    class_indices: NDArray[np.int32]  # [D]
    image_indices: NDArray[np.int64]  # [D]
    outcomes: NDArray[np.int8]  # [D, V]
    counted: NDArray[np.bool_]  # [N, V]

    def mean_ap(self, annotations: Annotations, image_weights: NDArray[np.int32]) -> NDArray[np.float64]:
        """[V]. Unlike in COCO's mean, a class that has detections but no objects takes part, with an AP of 0."""
        weights, objects = image_weights[self.image_indices], count_objects(annotations, self.counted, image_weights)
        curves = trace(TIDE, self.class_indices, self.outcomes[..., None], weights, objects)
        present = objects > 0
        starts = np.searchsorted(self.class_indices, np.arange(len(objects) + 1, dtype=np.int32))
        for index in np.flatnonzero(~present.all(axis=1)):
            rows = slice(starts[index], starts[index + 1])
            present[index] |= weights[rows] @ (self.outcomes[rows] != Outcome.IGNORED.value) > 0
        return np.nansum(curves.average_precision[..., 0], axis=0) / np.maximum(present.sum(axis=0), 1)


@dataclass(frozen=True)
class Breakdown:
    annotations: Annotations
    counts: NDArray[np.int64]  # [6] in the order of ERRORS
    original: _Ranking
    corrected: _Ranking  # one version for each kind of error

    def gains(self, image_counts: ArrayLike = 1) -> NDArray[np.float64]:
        """[6] dAP: the AP50 gained by correcting each kind of error alone, as a fraction and never below 0.

        `image_counts` says how many times each image counts, so that a bootstrap need not match again.
        """
        weights = np.broadcast_to(image_counts, len(self.annotations)).astype(np.int32)
        before, after = (ranking.mean_ap(self.annotations, weights) for ranking in (self.original, self.corrected))
        return np.maximum(after - before, 0)

    def to_json(self) -> dict[str, dict[str, float]]:
        rows = zip(ERRORS, self.counts.tolist(), self.gains().tolist(), strict=True)
        return {name: {"count": count, "dAP": gain} for name, count, gain in rows}


def break_down(annotations: Annotations, table: DetectionTable, max_detections: int | None = None) -> Breakdown:
    """Sort the errors of each image's best `max_detections` (by default `detection_cap`) into TIDE's six kinds."""
    table = _best_per_image(table, max_detections or detection_cap(annotations))
    matches = match(annotations, table, TIDE)
    outcomes = np.empty(len(matches.rows), np.int8)
    outcomes[matches.rows] = matches.outcomes[:, 0, 0]
    kinds, targets = _classify(matches, table)

    # The best Cls or Loc error on an object that nothing found becomes a hit when it is corrected.
    unfound = np.setdiff1d(np.flatnonzero(matches.counted), matches.objects)
    claims = np.flatnonzero(np.isin(kinds, (CLS, LOC)) & np.isin(targets, unfound))
    claimed, first = np.unique(targets[claims], return_index=True)
    rescued, missed = claims[first], np.setdiff1d(unfound, claimed)

    versions = np.where(kinds[:, None] == np.arange(len(ERRORS)), Outcome.IGNORED.value, outcomes[:, None])
    hits = np.full((len(rescued), len(ERRORS)), Outcome.IGNORED.value)
    hits[np.arange(len(rescued)), kinds[rescued]] = Outcome.TRUE_POSITIVE
    counted = matches.counted.repeat(len(ERRORS), axis=1)
    counted[missed, MISS] = False

    def ranking(
        rows: np.ndarray, classes: np.ndarray, results: np.ndarray, flags: np.ndarray, ties: np.ndarray
    ) -> _Ranking:
        order = np.lexsort((ties, -table.scores[rows], classes))
        return _Ranking(
            classes[order].astype(np.int32), table.image_indices[rows[order]], results[order].astype(np.int8), flags
        )

    rows = np.arange(len(kinds))
    original = ranking(rows, table.class_indices, outcomes[:, None], matches.counted, ties=rows)
    rows, classes = np.append(rows, rescued), np.append(table.class_indices, annotations.class_indices[claimed])
    errors_first = rows + len(kinds) * (kinds[rows] == NO_ERROR)  # how tidecv ranks equal scores after a correction
    corrected = ranking(rows, classes, np.vstack([versions, hits]), counted, ties=errors_first)
    counts = np.append(np.bincount(kinds[kinds != NO_ERROR], minlength=MISS), len(missed))
    return Breakdown(annotations, counts, original, corrected)


def _best_per_image(table: DetectionTable, cap: int) -> DetectionTable:
    """Image by image, best first."""
    order = np.lexsort((-table.scores, table.image_indices))
    images = table.image_indices[order]
    return table.take(order[np.arange(len(order)) - np.searchsorted(images, images) < cap])


def _classify(matches: Matches, table: DetectionTable) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's kind of error, and for Cls and Loc the object that it was meant for."""
    annotations, ordinary = matches.annotations, matches.counted[:, 0]
    ious, closest = _find_closest(annotations.keep_objects(ordinary), table)
    own, other = ious
    # tidecv counts a detection on a crowd as an error that costs nothing. It knows no difficult objects.
    excused = np.zeros(len(own), bool)
    excused[matches.rows] = matches.found | np.append(annotations.difficult, False)[matches.objects]
    rules = {
        NO_ERROR: excused,
        LOC: (own >= BACKGROUND_IOU) & (own <= FOREGROUND_IOU),
        CLS: other >= FOREGROUND_IOU,
        DUPE: own >= FOREGROUND_IOU,
        BKG: np.maximum(own, other) <= BACKGROUND_IOU,
    }
    kinds = np.select(list(rules.values()), list(rules), BOTH)
    return kinds, np.append(np.flatnonzero(ordinary), -1)[np.where(kinds == CLS, closest[1], closest[0])]


def _find_closest(annotations: Annotations, table: DetectionTable) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Each detection's best IoU, and that object. Both are [2, D]: in its own class, and in any other."""
    best, closest = np.zeros((2, len(table.scores))), np.full((2, len(table.scores)), -1)
    for rows, objects, ious in image_overlaps(annotations, table):
        same_class = table.class_indices[rows, None] == annotations.class_indices[objects]
        split = np.array([same_class, ~same_class]) * ious
        best[:, rows], closest[:, rows] = split.max(axis=2), objects.start + split.argmax(axis=2)
    return best, closest
