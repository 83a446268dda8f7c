"""Scoring one seed's stored detections again, on the bootstrap samples that all runs share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import DetectionTable
from detlight.metrics.breakdown import ERRORS, break_down
from detlight.metrics.calibration import edge_errors
from detlight.metrics.matching import Matches, Outcome, match
from detlight.metrics.protocols import ALL_AREAS, PROTOCOLS
from detlight.reports.plots import shares_within
from detlight.runs.metrics_file import read_rows
from detlight.studies.analysis.quantities import CURVES, GIOU_AP, SIZES, THRESHOLDS, VOC_MAP, Quantity
from detlight.studies.analysis.resampling import Counts, mean_over_classes, resample_ap
from detlight.studies.analysis.results import Measured
from detlight.studies.analysis.validation import Validation
from detlight.studies.runs import Run

ERROR_SAMPLES = 100  # each costs ten times what one of AP does; the intervals allow for the smaller number
SECONDS = ("train_seconds", "validation_seconds")


def score_seed(
    runs: Sequence[Run], validation: Validation, counts: Counts, angle: float, metrics: Sequence[str]
) -> Measured:
    """`runs` has one run for each fold. All figures but those by angle are at `angle`."""

    def mean_ap(matches: Matches, area_range: int = 0) -> NDArray[np.float64]:
        return mean_over_classes(resample_ap(matches, counts, area_range)).mean(axis=0)

    coco = replace(PROTOCOLS["coco"], max_detections=validation.cap)
    any_size = replace(coco, area_ranges=ALL_AREAS)
    ground_truth, table = validation.whole[angle], validation.detections(runs, angle)
    matches = match(ground_truth, table, coco)
    by_class = resample_ap(matches, counts)
    by_threshold = mean_over_classes(by_class)
    gains = np.transpose([*map(break_down(ground_truth, table, validation.cap).gains, counts.T[: 1 + ERROR_SAMPLES])])

    figures: dict[Quantity, NDArray[np.float64]] = dict(zip(THRESHOLDS, by_threshold, strict=True))
    figures["AP"] = figures[angle] = by_threshold.mean(axis=0)
    figures[GIOU_AP] = mean_ap(match(ground_truth, table, any_size, "giou"))
    if VOC_MAP in metrics:
        figures[VOC_MAP] = mean_ap(match(ground_truth, table, PROTOCOLS["voc07"]))
    figures.update((name, mean_ap(matches, place)) for place, name in enumerate(SIZES, 1))
    figures.update(zip((("class", name) for name in ground_truth.classes), by_class.mean(axis=1), strict=True))
    figures.update(zip((("error", name) for name in ERRORS), gains, strict=True))
    for other, rotated in validation.whole.items():
        if other != angle:
            figures[other] = mean_ap(match(rotated, validation.detections(runs, other), any_size))

    errors, sigmas = edge_errors(matches, table)
    within = shares_within(errors, sigmas) if errors.size else None
    best, hits = _best_detections(matches, table)
    return Measured(runs[0].seed, figures, _object_ious(matches, table), best, hits, within, _curves(runs), _cost(runs))


def _object_ious(matches: Matches, table: DetectionTable) -> NDArray[np.float64]:
    """Each object's IoU with the detection that finds it at the lowest threshold."""
    objects = matches.objects[matches.found]
    boxes = np.stack([table.boxes[matches.rows[matches.found]], matches.annotations.boxes[objects]])
    shared = (boxes[..., 2:].min(axis=0) - boxes[..., :2].max(axis=0)).prod(axis=1)
    ious = np.full(len(matches.counted), np.nan)
    ious[objects] = shared / ((boxes[..., 2:] - boxes[..., :2]).prod(axis=2).sum(axis=0) - shared)
    return ious


def _best_detections(matches: Matches, table: DetectionTable) -> tuple[DetectionTable, NDArray[np.float64]]:
    """As many as each image has objects, since soft-NMS makes one score threshold unfair; and their hits by image."""
    order = np.lexsort((-table.scores[matches.rows], matches.image_indices))
    images, objects = matches.image_indices[order], np.diff(matches.annotations.offsets)
    kept = order[np.arange(len(order)) - np.searchsorted(images, images) < objects[images]]
    hits = (matches.outcomes[kept, 0] == Outcome.TRUE_POSITIVE).mean(axis=1)
    return table.take(matches.rows[kept]), np.bincount(matches.image_indices[kept], hits, len(objects)).astype(float)


def _curves(runs: Sequence[Run]) -> dict[str, dict[int, float]]:
    """Of the first fold, since folds differ in their steps."""
    rows = read_rows(runs[0].folder.metrics)
    return {key: {int(row["step"]): row[key] for row in rows if key in row} for key in CURVES} if rows else {}


def _cost(runs: Sequence[Run]) -> dict[str, float]:
    cost = {key: value for key, value in (runs[0].results.get("cost") or {}).items() if value is not None}
    return cost | {key: sum(run.results[key] for run in runs) for key in SECONDS if key in runs[0].results}
