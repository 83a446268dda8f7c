"""A comparison's tables: in AP points for people, and unrounded for programs."""

import math
from collections.abc import Mapping, Sequence

from detlight.metrics.breakdown import ERRORS
from detlight.reports.tables import Cell, Table
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.multiplicity import Difference
from detlight.studies.analysis.quantities import DEFAULT_METRICS, PAIRED_IOU, SIZES, Quantity
from detlight.studies.analysis.results import Result, as_text
from detlight.studies.report.wording import decimals_for, points

Named = Mapping[str, Quantity]
# The heading of each, with its unit and its decimals.
COSTS = {
    "parameters": ("parameters (M)", 1e6, 2),
    "flops": ("GFLOPs", 1e9, 2),
    "latency_ms": ("latency (ms)", 1, 1),
    "train_seconds": ("training (min)", 60, 1),
}
SPREAD = "in points (AP times 100): mean ± standard deviation over seeds"


def parts(comparison: Comparison) -> dict[str, dict[str, Quantity]]:
    """The quantities that say why AP changed, for the sizes and classes that have objects."""
    found: dict[str, dict[str, Quantity]] = {
        "errors": {f"{name}: {meaning}": ("error", name) for name, meaning in ERRORS.items()},
        "sizes": {name: metric for metric, name in SIZES.items()},
        "classes": {name: ("class", name) for name in comparison.ground_truth.classes},
    }
    baseline = comparison.results[0]
    return {
        kind: {name: each for name, each in own.items() if math.isfinite(baseline.mean(each))}
        for kind, own in found.items()
    }


def tables(comparison: Comparison) -> dict[str, Table]:
    """All that have any rows, by a name that suits a file or a key."""
    baseline, *others = comparison.results
    decimals = decimals_for(comparison.difference(each, "AP") for each in others)
    change = f"from {baseline.label} in points, with {comparison.intervals}"

    def scores(title: str, named: Named) -> Table:
        rows: list[list[Cell]] = [
            [each.label, len(each.runs), *(_spread(each, quantity, decimals) for quantity in named.values())]
            for each in comparison.results
        ]
        return Table(title, ["variant", "seeds", *named], rows)

    def differences(title: str, named: Named) -> Table:
        rows = _intervals([[comparison.difference(each, quantity) for quantity in named.values()] for each in others])
        return Table(title, ["variant", *named], [[each.label, *row] for each, row in zip(others, rows, strict=True)])

    def breakdown(title: str, kind: str, named: Named) -> Table:
        by_variant = differences(title, named).rows
        rows: list[list[Cell]] = [
            [name, _spread(baseline, quantity, 1), *(row[column] for row in by_variant)]
            for column, (name, quantity) in enumerate(named.items() if others else (), 1)
        ]
        header = [kind, *(each.label for each in comparison.results)]
        return Table(f"{title}: the baseline's, then differences {change}", header, rows)

    metrics, why = {name: name for name in comparison.metrics}, parts(comparison)
    found = {
        "scores": scores(f"Scores {SPREAD}", metrics),
        "differences": differences(f"Differences {change}", metrics | {PAIRED_IOU: PAIRED_IOU}),
        "test_time": _test_time(comparison),
        "sweeps": _sweeps(comparison, decimals),
    }
    if len(angles := {f"{angle:g}°": angle for angle in comparison.angles}) > 1:
        found["angles"] = scores(f"AP by test angle {SPREAD}", angles)
        found["angle_differences"] = differences(f"Differences in AP by test angle {change}", angles)
    changes = [[each.label, key, *map(as_text, values)] for each in others for key, values in each.changes.items()]
    found |= {
        "cost": _cost(comparison),
        "changes": Table(f"What differs from {baseline.label}", ["variant", "key", "was", "is"], changes, labels=4),
        "errors": breakdown("AP50 lost to each kind of error (TIDE; lower is better)", "error", why["errors"]),
        "sizes": breakdown("AP by object size", "size", why["sizes"]),
        "classes": breakdown("AP by class", "class", why["classes"]),
    }
    return {name: table for name, table in found.items() if table.rows}


def _test_time(comparison: Comparison) -> Table:
    pairs, metrics = comparison.reuses(), [*comparison.metrics, PAIRED_IOU]
    cells = _intervals([[comparison.difference(each, name, other) for name in metrics] for each, other in pairs])
    rows = [[each.label, other.label, *row] for (each, other), row in zip(pairs, cells, strict=True)]
    title = f"Differences made at test time, on the same weights, with {comparison.intervals}"
    return Table(title, ["variant", "against", *metrics], rows, labels=2)


def _sweeps(comparison: Comparison, decimals: int) -> Table:
    rows: list[list[Cell]] = [
        [each.name, each.key, as_text(point.value), len(point.runs), _spread(point, "AP", decimals)]
        for each in comparison.results
        for point in (each.points if each.key else ())
    ]
    return Table(f"AP at each swept value {SPREAD}", ["variant", "key", "value", "seeds", "AP"], rows, labels=3)


def _cost(comparison: Comparison) -> Table:
    def cell(result: Result, key: str) -> Cell:
        (_, unit, decimals), value = COSTS[key], result.cost(key)
        return None if value is None else f"{value / unit:.{decimals}f}"

    keys = [key for key in COSTS if any(each.cost(key) is not None for each in comparison.results)]
    rows = [[each.label, *(cell(each, key) for key in keys)] for each in comparison.results if keys]
    title = "Cost, as the median over seeds; FLOPs and latency are per image"
    return Table(title, ["variant", *(COSTS[key][0] for key in keys)], rows)


def numbers(comparison: Comparison) -> Table:
    """Every metric unrounded and as a fraction, one to a row."""
    figures: list[tuple[str, float, Quantity]] = [(name, comparison.angle, name) for name in _stored(comparison)]
    figures += [("AP", angle, angle) for angle in comparison.angles if angle != comparison.angle]
    return _numbers(comparison, figures)


def breakdown_numbers(comparison: Comparison) -> Table:
    """As `numbers`, for the paired IoU and for each kind of error, size and class."""
    quantities = [PAIRED_IOU, *(each for own in parts(comparison).values() for each in own.values())]
    names = (" ".join(each) if isinstance(each, tuple) else str(each) for each in quantities)
    return _numbers(comparison, [(name, comparison.angle, each) for name, each in zip(names, quantities, strict=True)])


def _numbers(comparison: Comparison, figures: Sequence[tuple[str, float, Quantity]]) -> Table:
    rows: list[list[Cell]] = []
    for result in comparison.results:
        for metric, angle, quantity in figures:
            own = (None, None) if quantity == PAIRED_IOU else _moments(result, quantity)
            change = None if result is comparison.results[0] else comparison.difference(result, quantity)
            rows.append(
                [result.name, metric, angle, len(result.runs), *own, *(vars(change).values() if change else [None] * 5)]
            )
    header = ["variant", "metric", "angle", "seeds", "mean", "std", "difference", "low", "high"]
    return Table("All figures", [*header, "image_error", "seed_error"], rows)


def runs(comparison: Comparison) -> Table:
    metrics = _stored(comparison)
    rows: list[list[Cell]] = [
        [point.name, run.seed, *(_defined(run.figures[name][0]) for name in metrics)]
        for point in comparison.points
        for run in point.runs
    ]
    return Table("Each run, as fractions", ["variant", "seed", *metrics], rows)


def _stored(comparison: Comparison) -> list[str]:
    """A script finds the same columns and rows, whichever metrics are chosen."""
    return list(dict.fromkeys([*DEFAULT_METRICS, *comparison.metrics]))


def _defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _moments(result: Result, quantity: Quantity) -> tuple[float | None, float | None]:
    values = result.values(quantity)
    return _defined(values.mean()), _defined(float(values.std(ddof=1))) if len(values) > 1 else None


def _spread(result: Result, quantity: Quantity, decimals: int) -> Cell:
    return " ± ".join(f"{100 * each:.{decimals}f}" for each in _moments(result, quantity) if each is not None) or None


def _intervals(rows: Sequence[Sequence[Difference | None]]) -> list[list[Cell]]:
    """A column has two decimals if any of its intervals is that fine."""

    def cell(change: Difference | None, decimals: int) -> Cell:
        if change is None:
            return None
        return f"{points(change.mean, decimals)} [{points(change.low, decimals)}, {points(change.high, decimals)}]"

    decimals = [decimals_for(column) for column in zip(*rows, strict=True)]
    return [list(map(cell, row, decimals)) for row in rows]
