"""Plots of the differences from the baseline, with their intervals."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from detlight.reports.plots import shorten, show_names
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.quantities import PAIRED_IOU, Quantity
from detlight.studies.analysis.results import as_text
from detlight.studies.report.style import COLORS, WIDTH, error_bars, name_ticks, style, write
from detlight.studies.report.tables import parts

MOST_CLASSES = 30
PANELS = 4  # in a row
LOG_RANGE = 8  # values that span this factor get a logarithmic axis


def plot_differences(comparison: Comparison) -> Figure:
    """A row for each variant and a panel for each metric."""
    others, metrics = comparison.results[1:], [*comparison.metrics, PAIRED_IOU]
    figure, panels = _grid(len(metrics), 6, 0.7 + 0.36 * len(others), sharey=True)
    for axes, metric in zip(panels, metrics, strict=True):
        for row, result in enumerate(others):
            mean, reach = error_bars([comparison.difference(result, metric)])
            axes.errorbar(mean, row, xerr=reach, capsize=3, **style(row + 1))
        axes.set_title(metric, fontsize=11)
    panels[0].axvspan(-100 * comparison.margin, 100 * comparison.margin, color=COLORS[0], alpha=0.08, linewidth=0)
    return _finish(figure, panels, [each.label for each in others], comparison, "Difference")


def plot_errors(comparison: Comparison) -> Figure:
    return _plot_parts(comparison, parts(comparison)["errors"], "AP50 lost (lower is better): difference")


def plot_sizes(comparison: Comparison) -> Figure:
    return _plot_parts(comparison, parts(comparison)["sizes"], "AP by object size: difference")


def plot_classes(comparison: Comparison) -> Figure:
    """The most frequent classes first, with their numbers of objects."""
    ground_truth, named = comparison.ground_truth, parts(comparison)["classes"]
    objects = np.bincount(ground_truth.class_indices, minlength=len(ground_truth.classes)).tolist()
    counts = dict(zip(ground_truth.classes, objects, strict=True))
    shown = sorted(named, key=lambda name: -counts[name])[:MOST_CLASSES]
    return _plot_parts(
        comparison, {f"{name} ({counts[name]:,})": named[name] for name in shown}, "AP by class: difference"
    )


def _plot_parts(comparison: Comparison, named: Mapping[str, Quantity], label: str) -> Figure:
    """A panel for each variant and a row for each part."""
    others = comparison.results[1:]
    figure, panels = _grid(len(others), PANELS, 0.8 + 0.25 * len(named), sharex=True, sharey=True)
    for index, (axes, result) in enumerate(zip(panels, others, strict=True), 1):
        means, reach = error_bars([comparison.difference(result, each) for each in named.values()])
        axes.errorbar(means, range(len(named)), xerr=reach, linestyle="none", capsize=2, **style(index))
        write(axes.set_title("", fontsize=10), result.label, 80 // min(len(others), PANELS))
    return _finish(figure, panels, list(named), comparison, label, width=40)


def plot_sweeps(comparison: Comparison) -> Figure:
    """AP against the value. A bar is the interval of the difference from the baseline, whose AP is the dashed line."""
    swept = [(index, variant) for index, variant in enumerate(comparison.results) if variant.key]
    figure, panels = _grid(len(swept), 3, 3.2)
    baseline = comparison.results[0]
    for axes, (index, variant) in zip(panels, swept, strict=True):
        points = variant.points
        if numeric := all(point.is_numeric for point in points):
            points = sorted(points, key=lambda point: point.value)
        places = [point.value if numeric else place for place, point in enumerate(points)]
        _, reach = error_bars([comparison.against_best(point) for point in points])
        values = [100 * point.mean("AP") for point in points]
        axes.axhline(100 * baseline.mean("AP"), color=COLORS[0], linewidth=0.8, linestyle="--")
        axes.errorbar(places, values, reach, capsize=3, linestyle="-" if numeric else "none", **style(index))
        if numeric and 0 < LOG_RANGE * places[0] <= places[-1]:
            axes.set_xscale("log")
            axes.minorticks_off()
        name_ticks(axes, "x", places, [as_text(point.value) for point in points], 12)
        write(axes.set_title("", fontsize=10), variant.name, 30)
        write(axes.set_xlabel("", fontsize=9), str(variant.key), 36)
        axes.margins(x=0.12)
        axes.grid(alpha=0.3)
    figure.supylabel("AP (points)", fontsize=10)
    return figure


def _grid(count: int, most: int, height: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    """`count` panels in even rows of up to `most`, each row `height` inches high."""
    rows = -(-count // most)
    figure = Figure(figsize=(WIDTH if count > 1 else WIDTH * 2 / 3, 0.4 + rows * height), layout="constrained")
    panels = list(figure.subplots(rows, -(-count // rows), squeeze=False, **shared).flat)
    for axes in panels[count:]:
        axes.remove()
    return figure, panels[:count]


def _finish(
    figure: Figure, panels: list[Axes], rows: list[str], comparison: Comparison, label: str, width: int = 26
) -> Figure:
    for axes in panels:
        axes.axvline(0, color=COLORS[0], linewidth=0.8)
        axes.set(ylim=(len(rows) - 0.4, -0.6))
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.tick_params(labelsize=9, labelbottom=True)
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x", alpha=0.3)
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            name_ticks(axes, "y", range(len(rows)), rows, width)
    label += f" from {shorten(comparison.results[0].label)}"
    show_names([figure.supxlabel("", fontsize=10)], [f"{label} in points, with {comparison.intervals}"])
    return figure
