"""Validation over all ranks: each image counts once, and the first rank alone scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detlight.annotations import Annotations, DetectionTable
from detlight.inference.datasets import join_tables, to_table
from detlight.inference.features import stored_inputs
from detlight.losses.state import state_kept
from detlight.memory import memory_explained
from detlight.metrics.scoring import Scores, score
from detlight.models.detector import Detector
from detlight.precision import tf32
from detlight.runs.metrics_file import Row
from detlight.structures import Batch


@dataclass(frozen=True)
class ValidatedBatch:
    images: list[int]
    means: dict[str, tuple[float, float]]  # of each loss term and metric, with the count behind it
    terms: list[str]
    detections: DetectionTable | None


@dataclass(frozen=True)
class Validation:
    figures: Row
    scores: Scores | None = None
    detections: DetectionTable | None = None


def validate_batch(
    detector: Detector, batch: Batch, progress: Tensor, stored: dict[str, Any] | None = None
) -> ValidatedBatch:
    """In true float32 whatever the precision of training, as `evaluate` and a study's test-time variants are."""
    advice = "lower data.val_batch_size" if len(batch.sizes) > 1 else "lower data.size"
    float32 = torch.autocast(batch.images.device.type, enabled=False)
    with float32, tf32(False), state_kept(detector), memory_explained("validation", advice):
        inputs = stored or stored_inputs(detector, batch) or {"features": detector.features(batch)}
        report = detector.measure(batch, progress, **inputs)
        detections = None if detector.head is None else to_table(detector.predict(batch, **inputs), batch.indices)
    means = {name: (float(term), float(report.counts[name])) for name, term in report.terms.items()}
    means |= {name: (float(value), len(batch.indices)) for name, value in report.metrics.items()}
    return ValidatedBatch(batch.indices.tolist(), means, list(report.terms), detections)


def summarize(shares: list[list[ValidatedBatch]], annotations: Annotations) -> Validation:
    """Join the batches of all ranks, in an order that does not depend on how many ranks there are."""
    distinct = {batch.images[0]: batch for share in shares for batch in share}
    batches = [distinct[first] for first in sorted(distinct)]
    # Images that a plain Trainer's limit_val_batches has left out are no misses.
    annotations = annotations.keep_objects(np.isin(annotations.image_indices, [i for b in batches for i in b.images]))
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
