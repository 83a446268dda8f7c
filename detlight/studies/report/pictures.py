"""Images of the validation data, with the ground truth and the variants' detections."""

from itertools import product
from typing import Any

import numpy as np
from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from detlight.annotations import Annotations, DetectionTable
from detlight.data.images import load_image, resize_image
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.results import Measured, Variant
from detlight.studies.report.style import WIDTH, add_legend, write

CLASS_COLORS = ("#FF2020", "#00B0FF", "#00D040", "#FFC000", "#FF40FF", "#8020FF", "#00FFE0", *color_sequences["tab10"])
PICTURE_SIDE = 480  # pixels
QUANTILES = (0.3, 0.5, 0.7, 0.9)  # of the number of objects; no run has a say in which images are the examples
EXTREMES = 2  # the images on which a variant gains most, and as many on which it loses most
GROUND_TRUTH: dict[str, Any] = {"fill": False, "edgecolor": "white", "linestyle": (0, (3, 2)), "linewidth": 0.8}
GROUND_TRUTH["path_effects"] = [withStroke(linewidth=1.6, foreground="black")]


def plot_examples(comparison: Comparison) -> Figure:
    """A column for each image; the ground truth on top, and then a row for each variant's first seed."""
    ground_truth, results = comparison.ground_truth, comparison.results
    with_objects, objects = np.unique(ground_truth.image_indices, return_counts=True)
    places = (len(objects) * np.array(QUANTILES)).astype(int)
    shown = np.unique(with_objects[np.argsort(objects, kind="stable")[places]]).tolist()
    tables: list[Any] = [ground_truth, *(result.runs[0].best for result in results)]
    shapes = ground_truth.sizes[shown, 1] / ground_truth.sizes[shown, 0]
    height = min((WIDTH - 0.6) / shapes.sum(), 3.0)
    figure = Figure(figsize=(WIDTH, (height + 0.03) * len(tables) + 0.4), layout="compressed")
    grid = figure.subplots(len(tables), len(shapes), squeeze=False, width_ratios=shapes.tolist())
    colors: dict[int, Any] = {}
    for column, index in zip(grid.T, shown, strict=True):
        _show_image(list(column), ground_truth, index)
        for axes, table in zip(column, tables, strict=True):
            _draw_boxes(axes, table, index, colors)
    for axes, name in zip(grid[:, 0], ["Ground truth", *(result.label for result in results)], strict=True):
        write(axes.set_ylabel("", fontsize=9), name, max(12, int(13 * height)))
    add_legend(figure, *_class_keys(ground_truth, colors))
    return figure


def most_different(variant: Variant, baseline: Variant, ground_truth: Annotations) -> dict[int, float]:
    """The images with the largest gains and losses, and by how many objects, as a mean over seeds and thresholds."""
    changes = _hits(variant).mean(axis=0) - _hits(baseline).mean(axis=0)
    # Without this, the most crowded images would always win by chance.
    order = np.argsort(-changes / np.sqrt(np.diff(ground_truth.offsets).clip(min=1)), kind="stable").tolist()
    gains, losses = (
        [each for each in own[:EXTREMES] if sign * changes[each] > 1e-9]
        for sign, own in ((1, order), (-1, order[::-1]))
    )
    return {index: float(changes[index]) for index in (*gains, *losses)}


def compared_images(comparison: Comparison) -> dict[Variant, dict[int, float]]:
    baseline, *others = comparison.results
    return {each: images for each in others if (images := most_different(each, baseline, comparison.ground_truth))}


def plot_largest_differences(comparison: Comparison) -> Figure:
    """A pair of rows for each variant: the baseline above it, on the images where they differ most."""
    ground_truth, baseline, chosen = comparison.ground_truth, comparison.results[0], compared_images(comparison)
    sizes = ground_truth.sizes[[index for images in chosen.values() for index in images]]
    height = (WIDTH - 0.6) / (2 * EXTREMES) * min(float(np.median(sizes[:, 0] / sizes[:, 1])), 1.5)
    figure = Figure(figsize=(WIDTH, (2 * height + 0.55) * len(chosen) + 0.6), layout="constrained")
    grid = figure.subplots(2 * len(chosen), 2 * EXTREMES, squeeze=False)
    colors: dict[int, Any] = {}
    for rows, (variant, images) in zip(np.split(grid, len(chosen)), chosen.items(), strict=True):
        for column, (index, change) in zip(rows.T, images.items(), strict=False):
            _show_image(list(column), ground_truth, index)
            write(
                column[0].set_title("", fontsize=8), f"Image {ground_truth.image_ids[index]}: {change:+.1f} objects", 36
            )
            for axes, run in zip(column, _typical_runs(baseline, variant, index, change), strict=True):
                for box in ground_truth.boxes[ground_truth.rows(index)]:
                    axes.add_patch(Rectangle(box[:2], *(box[2:] - box[:2]), **GROUND_TRUTH))
                _draw_boxes(axes, run.best, index, colors)
        for axes in rows[:, len(images) :].flat:
            axes.set_axis_off()
        for axes, result in zip(rows[:, 0], (baseline, variant), strict=True):
            write(axes.set_ylabel("", fontsize=9), result.label, max(12, int(13 * height)))
    keys, names = _class_keys(ground_truth, colors)
    add_legend(figure, [Rectangle((0, 0), 1, 1, **GROUND_TRUTH), *keys], ["ground truth", *names])
    return figure


def _typical_runs(baseline: Variant, variant: Variant, index: int, change: float) -> tuple[Measured, Measured]:
    """Of the pairs of runs that differ on this image by at least the mean `change`, the least extreme."""

    def share(pair: tuple[Measured, Measured]) -> float:
        return (pair[1].hits[index] - pair[0].hits[index]) / change

    return min((pair for pair in product(baseline.runs, variant.runs) if share(pair) > 0.999), key=share)


def _hits(variant: Variant) -> np.ndarray:
    return np.stack([run.hits for run in variant.runs])


def _show_image(panels: list[Axes], ground_truth: Annotations, index: int) -> None:
    image = resize_image(load_image(ground_truth, index), PICTURE_SIDE, PICTURE_SIDE)
    bottom, right = ground_truth.sizes[index]
    for axes in panels:
        axes.imshow(image, extent=(0, right, bottom, 0))
        axes.set(xticks=[], yticks=[], xlim=(0, right), ylim=(bottom, 0), frame_on=False)


def _draw_boxes(axes: Axes, table: Annotations | DetectionTable, index: int, colors: dict[int, Any]) -> None:
    rows = table.image_indices == index
    for box, label in zip(table.boxes[rows], table.class_indices[rows].tolist(), strict=True):
        color = colors.setdefault(label, CLASS_COLORS[len(colors) % len(CLASS_COLORS)])
        axes.add_patch(Rectangle(box[:2], *(box[2:] - box[:2]), fill=False, edgecolor=color, linewidth=0.9))


def _class_keys(ground_truth: Annotations, colors: dict[int, Any]) -> tuple[list[Rectangle], list[str]]:
    keys = [Rectangle((0, 0), 1, 1, fill=False, edgecolor=color, linewidth=1.5) for color in colors.values()]
    return keys, [ground_truth.classes[label] for label in colors]
