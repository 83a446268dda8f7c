"""Plots of one evaluation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from detlight.metrics.calibration import edge_errors
from detlight.metrics.confusion import confusion_matrix
from detlight.metrics.curves import trace_curves
from detlight.metrics.protocols import OVERLAPS
from detlight.metrics.scoring import Scores
from detlight.reports.fonts import font_for
from detlight.storage import write_atomically

MAX_CURVES = 20  # as many as can be told apart
MAX_MATRIX_CLASSES = 30
MAX_NAME_LENGTH = 28
SIGMA_MULTIPLES = np.linspace(0, 4, 81)


def save_plots(folder: Path, scores: Scores, confusion_score: float = 0.5) -> None:
    annotations, table = scores.matches.annotations, scores.detections
    counts = confusion_matrix(annotations, table, confusion_score, scores.overlap)
    save_figure(folder / "precision_recall.png", plot_precision_recall(scores))
    save_figure(folder / "confusion.png", plot_confusion(counts, annotations.classes, confusion_score))
    if scores.calibration:
        save_figure(folder / "calibration.png", plot_calibration(*edge_errors(scores.matches, table)))


def save_figure(path: str | Path, figure: Figure, dpi: int = 130) -> None:
    with write_atomically(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:], dpi=dpi)


def show_names(labels: Iterable[Text], names: Iterable[str]) -> None:
    """Put users' names into labels, in a font that has their script and with `$` as a plain sign."""
    for label, name in zip(labels, names, strict=True):
        font, text = font_for(name)
        label.set(text=text, parse_math=False, fontproperties=FontProperties(fname=font, size=label.get_fontsize()))


def plot_precision_recall(scores: Scores) -> Figure:
    """Each class at the lowest threshold and, if the protocol has several, the mean over classes at each."""
    protocol, curves, overlap = scores.matches.protocol, scores.curves, OVERLAPS[scores.overlap]
    levels, thresholds = np.linspace(0, 1, 101), protocol.thresholds  # VOC07's own eleven levels make a coarse plot
    precision = trace_curves(replace(scores.matches, protocol=replace(protocol, recall_levels=levels))).precision
    present = np.flatnonzero(curves.object_counts[:, 0])
    shown = _most_frequent(curves.object_counts[:, 0], MAX_CURVES)
    panels = 1 + (len(thresholds) > 1)
    figure = Figure(figsize=(6.8 * panels, 4.6), layout="constrained")
    figure.suptitle(scores.title)
    axes = figure.subplots(1, panels, squeeze=False)[0]

    names = []
    for place, index in enumerate(shown):
        axes[0].plot(levels, precision[index, 0, 0], color=f"C{place % 10}", linestyle=("-", "--")[place // 10])
        names.append(
            f"{shorten(scores.matches.annotations.classes[index])}  {curves.average_precision[index, 0, 0]:.3f}"
        )
    _finish_curves(axes[0], f"{overlap} {thresholds[0]:.2f}{_selection(shown, present)}", "class and AP", names)

    if panels == 2:
        names = []
        for step, (threshold, value) in enumerate(scores.by_threshold.items()):
            if value is not None:
                color = colormaps["viridis"](step / len(thresholds))
                axes[1].plot(levels, precision[present, 0, step].mean(axis=0), color=color)
                names.append(f"{threshold}  {value:.3f}")
        _finish_curves(axes[1], "Mean over classes", f"{overlap} and AP", names)
    return figure


def _finish_curves(axes: Axes, title: str, legend_title: str, names: Sequence[str]) -> None:
    axes.set(title=title, xlabel="Recall", ylabel="Interpolated precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    legend = axes.legend(
        axes.lines, [""] * len(names), title=legend_title, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8
    )
    legend.set_frame_on(False)
    show_names(legend.get_texts(), names)


def plot_confusion(counts: np.ndarray, classes: Sequence[str], min_score: float) -> Figure:
    """`counts` as `confusion_matrix` gives them. The colour is each cell's share of its row."""
    totals = (counts.sum(axis=0) + counts.sum(axis=1))[:-1]
    chosen = _most_frequent(totals, MAX_MATRIX_CLASSES)
    shown = [*chosen, len(classes)]
    names = [*(shorten(classes[index]) for index in chosen), "background"]
    shares = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[np.ix_(shown, shown)]
    cells = counts[np.ix_(shown, shown)]

    side = 4.5 + 0.3 * len(shown)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="Share of the row", shrink=0.7)
    for row, column in np.argwhere(cells):
        color = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, str(cells[row, column]), ha="center", va="center", fontsize=8, color=color)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    plain = [font_for(name)[1] for name in names]
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticklabels(plain)  # a tick's text is set again when it is drawn
        show_names(axis.get_ticklabels(), names)
    title = f"Detections scoring {min_score:g} or more{_selection(chosen, np.flatnonzero(totals))}"
    axes.set(title=title, xlabel="Detected class", ylabel="True class")
    return figure


def plot_calibration(errors: np.ndarray, sigmas: np.ndarray) -> Figure:
    """The share of edges within each multiple of their sigma, beside what Gaussian errors would give."""
    figure = Figure(figsize=(5.5, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(SIGMA_MULTIPLES, shares_within(errors, sigmas), label="Measured")
    frame_calibration(axes, f"Sigma calibration, {errors.size:,} edges")
    axes.legend(loc="lower right")
    return figure


def shares_within(errors: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    return np.array([np.mean(errors <= multiple * sigmas) for multiple in SIGMA_MULTIPLES])


def frame_calibration(axes: Axes, title: str) -> None:
    """Add the Gaussian curve and the labels."""
    axes.plot(SIGMA_MULTIPLES, [math.erf(each / math.sqrt(2)) for each in SIGMA_MULTIPLES], "k--", label="Gaussian")
    axes.set(title=title, xlim=(0, SIGMA_MULTIPLES[-1]), ylim=(0, 1.02))
    axes.set(xlabel="Multiple of the predicted sigma", ylabel="Share of edges with a smaller error")
    axes.grid(alpha=0.3)


def _most_frequent(counts: np.ndarray, limit: int) -> np.ndarray:
    """Up to `limit` classes that occur, in their own order."""
    return np.sort(np.argsort(-counts, kind="stable")[: min(limit, np.count_nonzero(counts))])


def _selection(shown: np.ndarray, present: np.ndarray) -> str:
    return f", the {len(shown)} most frequent of {len(present)} classes" if len(shown) < len(present) else ""


def shorten(name: str, length: int = MAX_NAME_LENGTH) -> str:
    return name if len(name) <= length else f"{name[: length - 9]}…{name[-8:]}"
