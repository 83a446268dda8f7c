"""A comparison of variants, and its tables and verdicts. AP is kept as a fraction, and shown in points."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import Annotations, DetectionTable
from detlight.metrics.protocols import PROTOCOLS
from detlight.reports.tables import Cell, Table
from detlight.studies.analysis.intervals import Samples, contrast
from detlight.studies.analysis.multiplicity import Contest, Difference, joint_tail

Quantity = str | float  # "AP", "GIoU AP" or one of THRESHOLDS; or an angle, for AP at that
METRICS = ("AP", "AP50", "AP75", "AP90", "GIoU AP")
THRESHOLDS = {f"AP{100 * each:.0f}": round(each, 2) for each in PROTOCOLS["coco"].thresholds.tolist()}
# What every run logs on the same scale, whatever its loss.
YARDSTICKS = {
    "val/AP": "Validation AP",
    "val/AP75": "Validation AP75",
    "val/edge_error": "Validation edge error (pixels)",
    "train/box_iou": "Training IoU of regressed boxes",
    "train/edge_error": "Training edge error (pixels)",
    "train/proposal_recall": "Training proposal recall",
}


@dataclass(frozen=True)
class Measured:
    """One run."""

    seed: int
    figures: dict[Quantity, NDArray[np.float64]]  # [samples]
    curves: dict[str, dict[int, float]]  # the YARDSTICKS by step
    within_sigmas: NDArray[np.float64] | None  # at each of SIGMA_MULTIPLES
    shown: DetectionTable  # on the comparison's `shown` images


@dataclass(frozen=True)
class Result:
    """One variant."""

    name: str
    runs: list[Measured]  # by rising seed
    changes: dict[str, tuple[Any, Any]]  # the baseline's value and its own, for each key in which they differ
    source: str | None  # the variant whose weights it tests in another way
    failed: dict[int, str]  # the seeds that are left out, and why

    @property
    def seeds(self) -> list[int]:
        return [run.seed for run in self.runs]

    @property
    def within_sigmas(self) -> NDArray[np.float64] | None:
        """[runs, multiples] of the runs that have sigmas and found something."""
        shares = [run.within_sigmas for run in self.runs if run.within_sigmas is not None]
        return np.stack(shares) if shares else None

    def samples(self, figure: Quantity) -> Samples:
        return np.stack([run.figures[figure] for run in self.runs])

    def values(self, figure: Quantity) -> NDArray[np.float64]:
        """[runs] on the test set as it is."""
        return self.samples(figure)[:, 0]


@dataclass(frozen=True)
class Comparison:
    name: str
    results: list[Result]  # the first is the baseline
    data: str
    truth: Annotations
    images: int
    cap: int  # of the detections per image and class
    angle: float  # of the test images, in all but the figures by angle
    angles: list[float]  # at which every run was tested
    shown: list[int]  # the images to draw
    notes: list[str]

    @property
    def scope(self) -> str:
        turned = f", turned by {self.angle:g}°" if self.angle else ""
        cap = f"with at most {self.cap} detections per image and class"
        return f"Final weights on {self.images:,} images of {self.data}{turned}, {cap}."

    @property
    def intervals(self) -> str:
        one_seed = any(len(result.runs) == 1 for result in self.results)
        return "95% intervals" + (" (one seed: images only)" if one_seed else "")

    def difference(self, result: Result, figure: Quantity, other: Result | None = None) -> Difference:
        return self.contest(result, figure, other).difference()

    def contest(self, result: Result, figure: Quantity, other: Result | None = None) -> Contest:
        """From the baseline, or from `other`."""
        other = other or self.results[0]
        return Contest(
            [[contrast(result.samples(figure), other.samples(figure), result.seeds == other.seeds, self.images)]]
        )

    def reuses(self) -> list[tuple[Result, Result]]:
        """Each test-time variant with the one whose weights it has, unless that is the baseline."""
        return [(each, other) for each in self.results[1:] for other in self.results[1:] if each.source == other.name]


def tables(comparison: Comparison) -> dict[str, Table]:
    """All that have any rows, by a name that suits a file or a key."""
    baseline, *others = comparison.results
    spread = "in points (AP times 100): mean ± standard deviation over seeds"
    change = f"from {baseline.name} in points, with {comparison.intervals}"

    def scores(title: str, figures: dict[str, Any]) -> Table:
        rows: list[list[Cell]] = [
            [each.name, len(each.runs), *(_spread(each.values(figure)) for figure in figures.values())]
            for each in comparison.results
        ]
        return Table(title, ["variant", "seeds", *figures], rows)

    def differences(title: str, figures: dict[str, Any]) -> Table:
        rows: list[list[Cell]] = [
            [each.name, *(_interval(comparison.difference(each, figure)) for figure in figures.values())]
            for each in others
        ]
        return Table(title, ["variant", *figures], rows)

    metrics, angles = {name: name for name in METRICS}, {f"{angle:g}°": angle for angle in comparison.angles}
    found = {
        "scores": scores(f"Scores {spread}", metrics),
        "differences": differences(f"Differences {change}", metrics),
    }
    reuses = [
        [each.name, other.name, *(_interval(comparison.difference(each, name, other)) for name in METRICS)]
        for each, other in comparison.reuses()
    ]
    title = f"Differences made at test time, on the same weights, with {comparison.intervals}"
    found["test_time"] = Table(title, ["variant", "against", *METRICS], reuses, labels=2)
    if len(angles) > 1:
        found["angles"] = scores(f"AP by test angle {spread}", angles)
        found["angle_differences"] = differences(f"Differences in AP by test angle {change}", angles)
    changes = [[each.name, key, *map(_setting, values)] for each in others for key, values in each.changes.items()]
    found["changes"] = Table(f"What differs from {baseline.name}", ["variant", "key", "was", "is"], changes, labels=4)
    return {name: table for name, table in found.items() if table.rows}


def numbers(comparison: Comparison) -> Table:
    """Every figure unrounded and as a fraction, one to a row."""
    figures: list[tuple[str, float, Quantity]] = [(name, comparison.angle, name) for name in METRICS]
    figures += [("AP", angle, angle) for angle in comparison.angles if angle != comparison.angle]
    rows: list[list[Cell]] = []
    for result in comparison.results:
        for metric, angle, figure in figures:
            values = result.values(figure)
            own: list[Cell] = [result.name, metric, angle, len(values), float(values.mean()), _deviation(values)]
            is_baseline = result is comparison.results[0]
            change = [None] * 5 if is_baseline else vars(comparison.difference(result, figure)).values()
            rows.append([*own, *change])
    header = ["variant", "metric", "angle", "seeds", "mean", "std", "difference", "low", "high"]
    return Table("All figures", [*header, "image_error", "seed_error"], rows)


def runs(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [result.name, run.seed, *(float(run.figures[name][0]) for name in METRICS)]
        for result in comparison.results
        for run in result.runs
    ]
    return Table("Each run, as fractions", ["variant", "seed", *METRICS], rows)


def verdicts(comparison: Comparison) -> list[str]:
    """On each variant's AP: against the baseline, against the same weights, and at the widest test angle."""
    baseline, *others = comparison.results
    pairs = [*((result, baseline) for result in others), *comparison.reuses()]
    questions = [(each, other, comparison.angle) for each, other in pairs]
    if (widest := max(comparison.angles, key=abs)) != comparison.angle:
        questions += [(each, baseline, widest) for each in others]
    contests = [comparison.contest(each, angle, other) for each, other, angle in questions]
    tail = joint_tail(contests)
    return [
        ("" if angle == comparison.angle else f"At {angle:g}°: ")
        + " ".join([_verdict(each.name, other.name, contest.difference(tail)), *_diverged(each), *_diverged(other)])
        for (each, other, angle), contest in zip(questions, contests, strict=True)
    ]


def _diverged(result: Result) -> list[str]:
    values = result.values("AP")
    return [f"Seed {seed} of {result.name} is left out ({why})." for seed, why in result.failed.items()] + [
        f"Seed {seed} of {result.name} collapsed to an AP of {100 * value:.1f}."
        for seed, value in zip(result.seeds, values, strict=True)
        if value < values.max() / 2
    ]


def _verdict(name: str, baseline: str, change: Difference) -> str:
    interval = f"{_points(change.low)} to {_points(change.high)}"
    if change.seed_error is None:
        return (
            f"{name} differs from {baseline} by {_points(change.mean)} AP points. With one seed, training noise "
            f"cannot be judged: the interval, {interval}, covers only the choice of test images. "
            "Run three seeds or more."
        )
    figures = f"{_points(change.mean)} AP points, with a study-wide 95% interval of {interval}"
    if not change.low <= 0 <= change.high:
        return f"{name} is {'better' if change.mean > 0 else 'worse'} than {baseline}: {figures}."
    if change.low == change.high:
        return f"{name} has exactly the AP of {baseline} in every run. Does the change take effect?"
    # Few seeds widen an interval by more than their standard error shows, so the advice errs on their side.
    remedy = "test images" if change.image_error > 2 * change.seed_error else "seeds"
    return f"These runs cannot tell {name} from {baseline}: {figures}. More {remedy} would narrow it most."


def _deviation(values: np.ndarray) -> float | None:
    return float(values.std(ddof=1)) if len(values) > 1 else None


def _spread(values: np.ndarray) -> str:
    deviation = _deviation(values)
    return f"{100 * values.mean():.1f}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")


def _interval(change: Difference) -> str:
    return f"{_points(change.mean)} [{_points(change.low)}, {_points(change.high)}]"


def _points(fraction: float) -> str:
    """With a second decimal near zero, where the sign of a bound decides the verdict."""
    return f"{100 * fraction:+.{2 if 0 < abs(fraction) < 0.001 else 1}f}"


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
