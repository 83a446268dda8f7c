"""What a score threshold gives: precision, recall and F1 over all classes together, and each image's mistakes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import DetectionTable
from detlight.metrics.matching import Matches, Outcome

DEFAULT_THRESHOLD = 0.5  # where the best one is not known


@dataclass(frozen=True)
class ThresholdCurve:
    """At each distinct score, falling, for the detections that score at least as much. Matches are at IoU 0.5."""

    score: NDArray[np.float64]
    precision: NDArray[np.float64]
    recall: NDArray[np.float64]
    f1: NDArray[np.float64]

    def best(self) -> dict[str, float] | None:
        """The highest score that gives the best F1, or None if no detection is right."""
        if not self.f1.any():
            return None
        return {name: float(values[self.f1.argmax()]) for name, values in vars(self).items()}


@dataclass(frozen=True)
class Mistakes:
    found: NDArray[np.bool_]  # [N] objects
    missed: NDArray[np.bool_]  # [N] objects; a crowd or a difficult one is neither
    false_alarms: NDArray[np.int64]  # rows of the table


def sweep_threshold(matches: Matches, table: DetectionTable) -> ThresholdCurve:
    judged = matches.outcomes[:, 0, 0] != Outcome.IGNORED
    negated, places = np.unique(-table.scores[matches.rows[judged]], return_inverse=True)
    kept, hits = np.bincount(places).cumsum(), np.bincount(places, matches.found[judged]).cumsum()
    objects = matches.counted[:, 0].sum()
    return ThresholdCurve(-negated, hits / kept, hits / max(objects, 1), 2 * hits / (kept + objects))


def find_mistakes(matches: Matches, table: DetectionTable, min_score: float) -> Mistakes:
    kept = table.scores[matches.rows] >= min_score
    found = np.zeros(len(matches.counted), bool)
    found[matches.objects[kept & matches.found]] = True
    false_alarms = matches.rows[kept & (matches.outcomes[:, 0, 0] == Outcome.FALSE_POSITIVE)]
    return Mistakes(found, matches.counted[:, 0] & ~found, false_alarms)
