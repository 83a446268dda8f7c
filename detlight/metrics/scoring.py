"""The numbers that a benchmark reports."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from detlight.annotations import Annotations, DetectionTable
from detlight.errors import UserError
from detlight.metrics.breakdown import break_down
from detlight.metrics.calibration import Calibration, calibrate
from detlight.metrics.curves import Curves, trace_curves
from detlight.metrics.matching import Matches, Outcome, match
from detlight.metrics.protocols import OVERLAPS, PROTOCOLS, Protocol, check_choice
from detlight.metrics.thresholds import ThresholdCurve, sweep_threshold

RESULTS_VERSION = 1
NAMED_THRESHOLDS = (50, 75, 90)
RECALL_CAPS = (1, 10, 100)
LEARNED = 0.05  # below this AP, a model has hardly learned


@dataclass(frozen=True)
class Scores:
    """Fractions, or None where there was no object to find."""

    protocol: str
    overlap: str
    summary: dict[str, float | None]
    per_class: dict[str, dict[str, Any]]
    calibration: Calibration | None
    matches: Matches
    curves: Curves
    detections: DetectionTable

    @property
    def title(self) -> str:
        return f"{self.matches.protocol.title} AP, matched by {OVERLAPS[self.overlap]}"

    @property
    def by_threshold(self) -> dict[str, float | None]:
        columns = zip(self.matches.protocol.thresholds, self.curves.average_precision[:, 0].T, strict=True)
        return {f"{threshold:.2f}": _mean(column) for threshold, column in columns}

    # The diagnostics are computed when first read, since validation during training needs none of them.
    @cached_property
    def errors(self) -> dict[str, dict[str, float]]:
        return break_down(self.matches.annotations, self.detections, self.matches.protocol.max_detections).to_json()

    @cached_property
    def threshold_curve(self) -> ThresholdCurve:
        return sweep_threshold(self.matches, self.detections)

    @property
    def best_threshold(self) -> dict[str, float] | None:
        """The `score` threshold with the best `f1`, and the `precision` and `recall` there."""
        return self.threshold_curve.best()

    def to_json(self) -> dict[str, Any]:
        return {
            "version": RESULTS_VERSION,
            "protocol": self.protocol,
            "overlap": self.overlap,
            "max_detections": self.matches.protocol.max_detections,
            "images": len(self.matches.annotations),
            "detections": len(self.matches.rows),
            **self.summary,
            "AP_by_threshold": self.by_threshold,
            "per_class": self.per_class,
            "errors": self.errors,
            "best_threshold": self.best_threshold,
            **({"calibration": vars(self.calibration)} if self.calibration else {}),
        }


def score(
    annotations: Annotations,
    table: DetectionTable,
    protocol: str = "coco",
    overlap: str = "iou",
    max_detections: int | None = None,
) -> Scores:
    """Score detections by `protocol` (coco, voc07, voc12), matching by `overlap` (iou, giou).

    `max_detections` replaces the cap for each image and class: `detection_cap` for COCO, none for VOC.
    """
    check_choice("protocol", protocol, PROTOCOLS)
    if max_detections is not None and max_detections < 1:
        raise UserError(f"max_detections must be at least 1, got {max_detections}")
    rules = replace(PROTOCOLS[protocol], max_detections=max_detections)
    matches = match(annotations, table, rules, overlap)
    curves = trace_curves(matches)

    per_class = {
        name: {"objects": int(curves.object_counts[index, 0]), **_precisions(rules, curves.average_precision[index])}
        for index, name in enumerate(annotations.classes)
    }
    if rules.voc_matching:
        summary = {"mAP": _mean(curves.average_precision)}
    else:
        summary = _precisions(rules, curves.average_precision) | _recalls(matches, curves)
    return Scores(protocol, overlap, summary, per_class, calibrate(matches, table), matches, curves, table)


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return float(defined.sum() / defined.size) if defined.size else None


def _precisions(rules: Protocol, values: np.ndarray) -> dict[str, float | None]:
    """AP, then at the named thresholds, then by area, from [..., A, T]."""
    result = {"AP": _mean(values[..., 0, :])}
    percents = [round(100 * threshold) for threshold in rules.thresholds.tolist()]
    if len(percents) > 1:
        result |= {f"AP{percent}": _mean(values[..., 0, percents.index(percent)]) for percent in NAMED_THRESHOLDS}
    return result | {f"AP{size}": _mean(values[..., index, :]) for index, size in enumerate(rules.area_ranges) if size}


def _recalls(matches: Matches, curves: Curves) -> dict[str, float | None]:
    """Average recall with at most 1, 10 and 100 detections for each image and class, then by area."""
    rules = matches.protocol
    assert rules.max_detections is not None
    totals = np.where(curves.object_counts[:, 0] > 0, curves.object_counts[:, 0], np.nan) * len(rules.thresholds)
    hits = np.einsum("dt->d", matches.outcomes[:, 0] == Outcome.TRUE_POSITIVE.value, dtype=np.int8)  # a fast row sum
    caps = [cap for cap in RECALL_CAPS if cap < rules.max_detections] + [rules.max_detections]
    result = {
        f"AR{cap}": _mean(np.bincount(matches.class_indices, hits * (matches.ranks < cap), len(totals)) / totals)
        for cap in caps
    }
    return result | {
        f"AR{size}": _mean(curves.recall[:, index]) for index, size in enumerate(rules.area_ranges) if size
    }
