"""Plots with one curve for each variant."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from detlight.reports.plots import SIGMA_MULTIPLES, frame_calibration
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.quantities import CURVES, THRESHOLDS
from detlight.studies.report.style import COLORS, WIDTH, error_bars, name_variants, style

MOST_MARKERS = 12  # on one curve


def plot_thresholds(comparison: Comparison) -> Figure:
    return _against(comparison, list(THRESHOLDS), np.array([*THRESHOLDS.values()]), "IoU threshold")


def plot_angles(comparison: Comparison) -> Figure:
    return _against(comparison, comparison.angles, np.array(comparison.angles), "Rotation of the test images (degrees)")


def _against(comparison: Comparison, keys: Sequence[str | float], places: np.ndarray, label: str) -> Figure:
    """AP at each place, and beside it the difference, which is often too small to see there."""
    figure = Figure(figsize=(WIDTH, 4.0), layout="constrained")
    count = len(comparison.results)
    panels = figure.subplots(1, min(2, count), squeeze=False)[0]
    shifts = np.diff(places).min() * min(0.6, 0.08 * count) * (np.arange(count) / count - 0.5)
    for index, result in enumerate(comparison.results):
        _draw_seeds(panels[0], places, 100 * np.column_stack([result.values(key) for key in keys]), index)
        if index:
            means, reach = error_bars([comparison.difference(result, key) for key in keys])
            panels[1].errorbar(places + shifts[index], means, reach, elinewidth=0.8, **style(index))
    panels[0].set(ylabel="AP (points)")
    panels[0].set_title("Mean and range over seeds", fontsize=10)
    for axes in panels[1:]:
        axes.axhline(0, color=COLORS[0], linewidth=0.8)
        axes.set(ylabel="AP less the baseline's (points)")
        axes.set_title(f"Difference, with {comparison.intervals}", fontsize=10)
    for axes in panels:
        axes.set(xlabel=label, xticks=places[:: 1 + len(places) // 10])
        axes.grid(alpha=0.3)
    name_variants(figure, comparison, comparison.results)
    return figure


def plot_training(comparison: Comparison) -> Figure:
    """Test-time variants have no training of their own, and are left out."""
    figure = Figure(figsize=(WIDTH, 5.4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(2, 3, sharex=True).flat, CURVES.items(), strict=True):
        scale, title = (100, f"{title} (points)") if "/AP" in key else (1, title)
        for index, result in enumerate(comparison.results):
            curves = [run.curves.get(key, {}) for run in result.runs]
            if steps := sorted(set.intersection(*map(set, curves))):
                values = np.array([[curve[step] for step in steps] for curve in curves])
                _draw_seeds(axes, np.array(steps), scale * values, index)
        axes.set_title(title, fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid(alpha=0.3)
    for axes in figure.axes[3:]:
        axes.set(xlabel="Optimiser step")
    name_variants(figure, comparison, [result for result in comparison.results if result.runs[0].curves])
    return figure


def plot_calibrations(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(WIDTH * 2 / 3, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, result in enumerate(comparison.results):
        if result.within_sigmas is not None:
            _draw_seeds(axes, SIGMA_MULTIPLES, result.within_sigmas, index)
    frame_calibration(axes, "Sigma calibration")
    axes.legend(loc="lower right", frameon=False)
    name_variants(figure, comparison, [result for result in comparison.results if result.within_sigmas is not None])
    return figure


def _draw_seeds(axes: Axes, places: np.ndarray, values: np.ndarray, index: int) -> None:
    """The mean of [seeds, places] values, in a band from the lowest to the highest."""
    own = style(index)
    axes.plot(places, values.mean(axis=0), markevery=-(-len(places) // MOST_MARKERS), **own)
    low, high = values.min(axis=0), values.max(axis=0)
    if len(places) > 1:
        axes.fill_between(places, low, high, color=own["color"], alpha=0.13, linewidth=0)
    else:
        axes.vlines(places, low, high, color=own["color"], alpha=0.4)
