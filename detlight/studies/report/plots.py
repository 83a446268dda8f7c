"""The plots of a comparison. A variant keeps its colour and marker in all of them."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import color_sequences
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from detlight.data.images import load_image, resize_image
from detlight.reports.fonts import font_for
from detlight.reports.plots import SIGMA_MULTIPLES, frame_calibration, shorten, show_names
from detlight.studies.analysis.comparison import METRICS, THRESHOLDS, YARDSTICKS, Comparison, Result
from detlight.studies.analysis.multiplicity import Difference

# Okabe and Ito's colours, which colour-blind readers can tell apart. The markers also survive printing in grey.
COLORS = ("#333333", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP<X>*h"
CLASS_COLORS = ("#FF2020", "#00B0FF", "#00D040", "#FFC000", "#FF40FF", "#8020FF", "#00FFE0", *color_sequences["tab10"])
WIDTH = 9.0  # inches
NAME_LENGTH = 44
PICTURE_SIDE = 480  # pixels
MOST_MARKERS = 12  # on one curve


def plot_differences(comparison: Comparison) -> Figure:
    """A row for each variant and a panel for each metric."""
    baseline, *others = comparison.results
    figure = Figure(figsize=(WIDTH, 1.2 + 0.36 * len(others)), layout="constrained")
    panels = figure.subplots(1, len(METRICS), sharey=True)
    for axes, metric in zip(panels, METRICS, strict=True):
        axes.axvline(0, color=COLORS[0], linewidth=0.8)
        for row, result in enumerate(others):
            change = comparison.difference(result, metric)
            axes.errorbar(100 * change.mean, row, xerr=_margins([change]), capsize=3, **_style(row + 1))
        axes.set(title=metric, ylim=(len(others) - 0.4, -0.6))
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x", alpha=0.3)
    names = [_wrap(result.name, 26) for result in others]
    panels[0].set_yticks(range(len(others)), names)  # a tick's text is set again when it is drawn
    for label, result in zip(panels[0].get_yticklabels(), others, strict=True):
        _write(label, result.name, 26)
    label = f"Difference from {shorten(baseline.name)} (points), with {comparison.intervals}"
    show_names([figure.supxlabel("", fontsize=10)], [label])
    return figure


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
            changes = [comparison.difference(result, key) for key in keys]
            means = [100 * change.mean for change in changes]
            panels[1].errorbar(places + shifts[index], means, _margins(changes), elinewidth=0.8, **_style(index))
    panels[0].set(ylabel="AP (points)")
    panels[0].set_title("Mean and range over seeds", fontsize=10)
    for axes in panels[1:]:
        axes.axhline(0, color=COLORS[0], linewidth=0.8)
        axes.set(ylabel="AP less the baseline's (points)")
        axes.set_title(f"Difference, with {comparison.intervals}", fontsize=10)
    for axes in panels:
        axes.set(xlabel=label, xticks=places[:: 1 + len(places) // 10])
        axes.grid(alpha=0.3)
    _name_variants(figure, comparison, comparison.results)
    return figure


def plot_training(comparison: Comparison) -> Figure:
    """Test-time variants have no training of their own, and are left out."""
    figure = Figure(figsize=(WIDTH, 5.4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(2, 3, sharex=True).flat, YARDSTICKS.items(), strict=True):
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
    _name_variants(figure, comparison, [result for result in comparison.results if result.runs[0].curves])
    return figure


def plot_calibrations(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(WIDTH * 2 / 3, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, result in enumerate(comparison.results):
        if result.within_sigmas is not None:
            _draw_seeds(axes, SIGMA_MULTIPLES, result.within_sigmas, index)
    frame_calibration(axes, "Sigma calibration")
    axes.legend(loc="lower right", frameon=False)
    _name_variants(figure, comparison, [result for result in comparison.results if result.within_sigmas is not None])
    return figure


def plot_examples(comparison: Comparison) -> Figure:
    """A column for each image; the truth on top, and then a row for each variant's first seed."""
    truth, results = comparison.truth, comparison.results
    tables: list[Any] = [truth, *(result.runs[0].shown for result in results)]
    shapes = truth.sizes[comparison.shown, 1] / truth.sizes[comparison.shown, 0]
    height = min((WIDTH - 0.6) / shapes.sum(), 3.0)
    figure = Figure(figsize=(WIDTH, (height + 0.03) * len(tables) + 0.4), layout="compressed")
    grid = figure.subplots(len(tables), len(shapes), squeeze=False, width_ratios=shapes.tolist())
    colors: dict[int, Any] = {}
    for column, index in zip(grid.T, comparison.shown, strict=True):
        image = resize_image(load_image(truth, index), PICTURE_SIDE, PICTURE_SIDE)
        bottom, right = truth.sizes[index]
        for axes, table in zip(column, tables, strict=True):
            axes.imshow(image, extent=(0, right, bottom, 0))
            rows = table.image_indices == index
            for (x1, y1, x2, y2), label in zip(table.boxes[rows], table.class_indices[rows].tolist(), strict=True):
                color = colors.setdefault(label, CLASS_COLORS[len(colors) % len(CLASS_COLORS)])
                axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=color, linewidth=0.9))
            axes.set(xticks=[], yticks=[], xlim=(0, right), ylim=(bottom, 0), frame_on=False)
    for axes, name in zip(grid[:, 0], ["Truth", *(result.name for result in results)], strict=True):
        _write(axes.set_ylabel("", fontsize=9), name, max(12, int(13 * height)))
    keys = [Rectangle((0, 0), 1, 1, fill=False, edgecolor=color, linewidth=1.5) for color in colors.values()]
    _add_legend(figure, keys, [truth.classes[label] for label in colors])
    return figure


def _style(index: int) -> dict[str, Any]:
    marker = MARKERS[index % len(MARKERS)]
    return {"color": COLORS[index % len(COLORS)], "marker": marker, "markersize": 4, "linewidth": 1.3}


def _draw_seeds(axes: Axes, places: np.ndarray, values: np.ndarray, index: int) -> None:
    """The mean of [seeds, places] values, in a band from the lowest to the highest."""
    style = _style(index)
    axes.plot(places, values.mean(axis=0), markevery=-(-len(places) // MOST_MARKERS), **style)
    low, high = values.min(axis=0), values.max(axis=0)
    if len(places) > 1:
        axes.fill_between(places, low, high, color=style["color"], alpha=0.13, linewidth=0)
    else:
        axes.vlines(places, low, high, color=style["color"], alpha=0.4)


def _margins(changes: Sequence[Difference]) -> list[float]:
    return [100 * (change.high - change.mean) for change in changes]


def _name_variants(figure: Figure, comparison: Comparison, shown: Sequence[Result]) -> None:
    order = [result.name for result in comparison.results]
    names = [result.name for result in shown]
    _add_legend(figure, [Line2D([], [], **_style(order.index(name))) for name in names], names)


def _add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    names = [shorten(name, NAME_LENGTH) for name in names]
    inches = [0.7 + 0.072 * len(name) for name in names]
    columns = len(names) if sum(inches) < figure.get_figwidth() else max(1, int(figure.get_figwidth() / max(inches)))
    legend = figure.legend(handles, [""] * len(names), loc="outside lower center", ncols=columns, fontsize=9)
    legend.set_frame_on(False)
    show_names(legend.get_texts(), names)


def _wrap(name: str, width: int) -> str:
    return textwrap.fill(font_for(shorten(name, NAME_LENGTH))[1], width)


def _write(label: Any, name: str, width: int) -> None:
    show_names([label], [name])
    label.set_text(_wrap(name, width))
