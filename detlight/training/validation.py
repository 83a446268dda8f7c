"""Validation over all ranks: each image counts once, and the first rank alone scores."""

from dataclasses import dataclass

import torch
from torch import Tensor

from detlight.annotations import Annotations, DetectionTable
from detlight.inference.datasets import join_tables, to_table
from detlight.metrics.scoring import Scores, score
from detlight.models.detector import Detector
from detlight.runs.metrics_file import Row
from detlight.structures import Batch


@dataclass(frozen=True)
class ValidatedBatch:
    first_image: int
    means: dict[str, tuple[float, float]]  # of each loss term and yardstick, with the count behind it
    terms: list[str]
    detections: DetectionTable | None


@dataclass(frozen=True)
class Validation:
    figures: Row
    scores: Scores | None = None
    detections: DetectionTable | None = None


def validate_batch(detector: Detector, batch: Batch) -> ValidatedBatch:
    report = detector.measure(batch)
    means = {name: (float(term), float(report.counts[name])) for name, term in report.terms.items()}
    means |= {name: (float(value), len(batch.images)) for name, value in report.metrics.items()}
    detections = None if detector.head is None else to_table(detector.predict(batch), batch.indices)
    return ValidatedBatch(int(batch.indices[0]), means, list(report.terms), detections)


def summarize(shares: list[list[ValidatedBatch]], annotations: Annotations) -> Validation:
    """Join the batches of all ranks, in an order that does not depend on how many ranks there are."""
    batches = sorted((batch for share in shares for batch in share), key=lambda batch: batch.first_image)
    means = {
        name: _weighted_mean(torch.tensor([batch.means[name] for batch in batches], dtype=torch.float64))
        for name in batches[0].means
    }
    figures = {"loss": sum(means[term] for term in batches[0].terms)} | means
    tables = [batch.detections for batch in batches if batch.detections is not None]
    if not tables:
        return Validation(figures)
    detections = join_tables(tables)
    scores = score(annotations, detections)
    defined = {name: value for name, value in scores.summary.items() if value is not None}
    return Validation(defined | figures, scores, detections)


def _weighted_mean(pairs: Tensor) -> float:
    values, counts = pairs[pairs[:, 0].isfinite()].unbind(1)
    return float((values * counts).sum() / counts.sum().clamp(min=1))
