"""What was measured: on one seed, on the seeds of one config, and on a variant. AP is kept as a fraction."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import DetectionTable
from detlight.metrics.scoring import LEARNED
from detlight.studies.analysis.intervals import Samples
from detlight.studies.analysis.quantities import Quantity


@dataclass(frozen=True)
class Measured:
    """One seed: one run, or in cross-validation the runs of all folds."""

    seed: int
    figures: dict[Quantity, NDArray[np.float64]]  # [1 + bootstrap samples]
    object_ious: NDArray[np.float64]  # [objects] NaN where the object was not found
    best: DetectionTable  # on each image, as many of its best detections as it has objects
    hits: NDArray[np.float64]  # [images] the true positives among `best`, as a mean over the IoU thresholds
    within_sigmas: NDArray[np.float64] | None  # at each of SIGMA_MULTIPLES
    curves: dict[str, dict[int, float]]  # CURVES by step
    cost: dict[str, float]  # those of parameters, flops, latency_ms, train_seconds and validation_seconds that it has


@dataclass(frozen=True, eq=False)
class Result:
    """The seeds of one config: a variant, or one point of a sweep."""

    name: str
    runs: list[Measured]  # by rising seed
    source: str | None  # the result whose weights it tests in another way
    value: Any  # of the swept key

    @property
    def seeds(self) -> list[int]:
        return [run.seed for run in self.runs]

    @property
    def is_numeric(self) -> bool:
        return type(self.value) in (int, float)

    @property
    def within_sigmas(self) -> NDArray[np.float64] | None:
        """[runs, multiples] of the runs that have sigmas and found something."""
        shares = [run.within_sigmas for run in self.runs if run.within_sigmas is not None]
        return np.stack(shares) if shares else None

    @property
    def collapsed(self) -> dict[int, float]:
        """The AP of each seed that reached less than half of what another did."""
        values = self.values("AP")
        limit = values.max() / 2 if values.max() >= LEARNED else 0
        return {seed: value for seed, value in zip(self.seeds, values.tolist(), strict=True) if value < limit}

    def samples(self, quantity: Quantity) -> Samples:
        return np.stack([run.figures[quantity] for run in self.runs])

    def values(self, quantity: Quantity) -> NDArray[np.float64]:
        """[runs] on the test set as it is."""
        return np.array([run.figures[quantity][0] for run in self.runs])

    def mean(self, quantity: Quantity) -> float:
        return float(self.values(quantity).mean())

    def cost(self, key: str) -> float | None:
        """The median over seeds."""
        known = [run.cost[key] for run in self.runs if key in run.cost]
        return float(np.median(known)) if known else None


@dataclass(frozen=True, eq=False)
class Variant(Result):
    """Under the variant's name, the figures of its best point. Without a sweep it has one point."""

    best: Result
    points: list[Result]
    key: str | None  # that is swept
    changes: dict[str, tuple[Any, Any]]  # the baseline's value and its own, for each key in which they differ
    failed: dict[str, dict[int, str]]  # by point and seed, why a run is left out

    @property
    def label(self) -> str:
        return self.name if self.key is None else f"{self.name} ({self.key.split('.')[-1]}={as_text(self.value)})"


def at_its_best(name: str, points: list[Result], key: str | None = None) -> Variant:
    best = max(candidates(points), key=lambda point: point.mean("AP"))
    return Variant(name, best.runs, best.source, best.value, best, points, key, changes={}, failed={})


def candidates(points: list[Result]) -> list[Result]:
    """The points that can be a sweep's best: one whose noise is unknown cannot, if there are others."""
    return [point for point in points if len(point.runs) > 1] or points


def as_text(setting: Any) -> str:
    return setting if isinstance(setting, str) else json.dumps(setting, ensure_ascii=False)
