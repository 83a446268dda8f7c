"""What the plots share. A variant keeps its colour and marker in all of them, and a name stays the text that it is."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from detlight.reports.fonts import font_for
from detlight.reports.plots import shorten, show_names
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.multiplicity import Difference
from detlight.studies.analysis.results import Variant

# Okabe and Ito's colours, which colour-blind readers can tell apart. The markers also survive printing in grey.
COLORS = ("#333333", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP<X>*h"
WIDTH = 9.0  # inches
NAME_LENGTH = 44


def style(index: int) -> dict[str, Any]:
    marker = MARKERS[index % len(MARKERS)]
    return {"color": COLORS[index % len(COLORS)], "marker": marker, "markersize": 4, "linewidth": 1.3}


def error_bars(changes: Sequence[Difference | None]) -> tuple[np.ndarray, np.ndarray]:
    """In points: [N] means, and [2, N] how far their intervals reach below and above."""
    rows = [(each.mean, each.mean - each.low, each.high - each.mean) if each else (np.nan,) * 3 for each in changes]
    columns = 100 * np.transpose(rows)
    return columns[0], columns[1:].clip(min=0)


def name_variants(figure: Figure, comparison: Comparison, shown: Sequence[Variant]) -> None:
    handles = [Line2D([], [], **style(comparison.results.index(each))) for each in shown]
    add_legend(figure, handles, [each.label for each in shown])


def add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    names = [shorten(name, NAME_LENGTH) for name in names]
    inches = [0.7 + 0.072 * len(name) for name in names]
    columns = len(names) if sum(inches) < figure.get_figwidth() else max(1, int(figure.get_figwidth() / max(inches)))
    legend = figure.legend(handles, [""] * len(names), loc="outside lower center", ncols=columns, fontsize=9)
    legend.set_frame_on(False)
    show_names(legend.get_texts(), names)


def name_ticks(axes: Axes, axis: str, places: Sequence[float], names: Sequence[str], width: int) -> None:
    ticks = getattr(axes, f"{axis}axis")
    ticks.set_ticks(places, [_wrap(name, width) for name in names])  # a tick's text is set again when it is drawn
    for label, name in zip(ticks.get_ticklabels(), names, strict=True):
        write(label, name, width)


def write(label: Text, name: str, width: int) -> None:
    show_names([label], [name])
    label.set_text(_wrap(name, width))


def _wrap(name: str, width: int) -> str:
    return textwrap.fill(font_for(shorten(name, max(NAME_LENGTH, width)))[1], width)
