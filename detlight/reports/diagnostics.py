"""What to look at after training: which score threshold to use, and the images with the most mistakes."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from detlight.annotations import Annotations
from detlight.data.images import load_image
from detlight.metrics.scoring import Scores
from detlight.metrics.thresholds import DEFAULT_THRESHOLD, Mistakes, find_mistakes
from detlight.reports.drawing import GREEN, GREY, RED, YELLOW, Mark, draw_marks, save_image
from detlight.reports.plots import save_figure

PLOT = "threshold.png"
WORST_IMAGES = tuple(f"worst_{rank}.jpg" for rank in range(1, 9))
FILES = (PLOT, *WORST_IMAGES)


def save_diagnostics(folder: Path, scores: Scores) -> list[Path]:
    """Write the threshold plot and the worst images, under names from `FILES`, and return their paths."""
    return [save_threshold_plot(folder, scores), *save_worst_images(folder, scores, scores.matches.annotations)]


def save_threshold_plot(folder: Path, scores: Scores) -> Path:
    curve, title = scores.threshold_curve, "No detection is right"
    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.subplots()
    for label, values, width in (("Precision", curve.precision, 1), ("Recall", curve.recall, 1), ("F1", curve.f1, 2.5)):
        axes.step(curve.score, values, where="post", label=label, linewidth=width)
    if best := scores.best_threshold:
        axes.axvline(best["score"], color="black", linestyle=":")
        title = "Best F1 {f1:.3f} at {score:.3g}: precision {precision:.3f}, recall {recall:.3f}".format(**best)
    axes.set(title=title, xlabel="Score threshold", ylabel="All classes, at an overlap of 0.5", ylim=(0, 1.02))
    axes.set_xlim(curve.score.min(initial=0), curve.score.max(initial=1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower center")
    save_figure(folder / PLOT, figure)
    return folder / PLOT


def save_worst_images(folder: Path, scores: Scores, images: Annotations) -> list[Path]:
    """The images with the most misses and false alarms at the best threshold. `images` tells where their files are."""
    annotations, table = scores.matches.annotations, scores.detections
    threshold = scores.best_threshold["score"] if scores.best_threshold else DEFAULT_THRESHOLD
    mistakes = find_mistakes(scores.matches, table, threshold)
    misses = np.bincount(annotations.image_indices[mistakes.missed], minlength=len(annotations))
    alarms = np.bincount(table.image_indices[mistakes.false_alarms], minlength=len(annotations))
    worst = np.argsort(-(misses + alarms), kind="stable")[: np.count_nonzero(misses + alarms)]
    paths = []
    for name, index in zip(WORST_IMAGES, worst.tolist(), strict=False):
        caption = [
            (f"found: {mistakes.found[annotations.rows(index)].sum()}", GREEN),
            (f"missed: {misses[index]}", YELLOW),
            (f"false alarms scoring {threshold:.3g} or more: {alarms[index]}", RED),
            (Path(images.files[index]).name, GREY),
        ]
        save_image(folder / name, draw_marks(load_image(images, index), _marks(scores, mistakes, index), caption))
        paths.append(folder / name)
    return paths


def _marks(scores: Scores, mistakes: Mistakes, index: int) -> list[Mark]:
    """Only mistakes get a label, so that they stand out in a crowded image."""
    annotations, table, marks = scores.matches.annotations, scores.detections, []
    for row in mistakes.false_alarms[table.image_indices[mistakes.false_alarms] == index]:
        marks.append(
            Mark(table.boxes[row], f"{annotations.classes[table.class_indices[row]]} {table.scores[row]:.2f}", RED)
        )
    for row in sorted(annotations.rows(index), key=lambda row: not mistakes.missed[row]):
        if mistakes.missed[row]:
            marks.append(Mark(annotations.boxes[row], annotations.classes[annotations.class_indices[row]], YELLOW))
        else:
            marks.append(Mark(annotations.boxes[row], "", GREEN if mistakes.found[row] else GREY))
    return marks
