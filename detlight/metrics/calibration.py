"""Whether predicted sigmas are as large as the errors that they describe."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import DetectionTable
from detlight.metrics.matching import Matches


@dataclass(frozen=True)
class Calibration:
    """Over the four edges of every true positive. Gaussian errors with the right sigmas give 0.683 and 0.954."""

    edges: int
    within_1_sigma: float
    within_2_sigma: float
    mean_sigma: float  # pixels
    mean_error: float  # pixels


def edge_errors(matches: Matches, table: DetectionTable) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each true positive's distances from its object's edges, and its sigmas: both [M, 4], or empty without sigmas."""
    if table.sigmas is None:
        return np.zeros((0, 4)), np.zeros((0, 4))
    rows, objects = matches.rows[matches.found], matches.objects[matches.found]
    return np.abs(table.boxes[rows] - matches.annotations.boxes[objects]), table.sigmas[rows]


def calibrate(matches: Matches, table: DetectionTable) -> Calibration | None:
    errors, sigmas = edge_errors(matches, table)
    if errors.size == 0:
        return None
    return Calibration(
        edges=errors.size,
        within_1_sigma=float(np.mean(errors <= sigmas)),
        within_2_sigma=float(np.mean(errors <= 2 * sigmas)),
        mean_sigma=float(sigmas.mean()),
        mean_error=float(errors.mean()),
    )
