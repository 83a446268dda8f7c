"""From runs to a comparison: each run's stored detections are scored again, on the same samples of the same images."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import Annotations, DetectionTable
from detlight.data.files import read_json
from detlight.data.results import read_detections
from detlight.data.rotation import rotated_test_set
from detlight.data.sources import align_classes, read_data
from detlight.errors import UserError
from detlight.metrics.calibration import edge_errors
from detlight.metrics.curves import trace_curves
from detlight.metrics.matching import Matches, match
from detlight.metrics.protocols import COCO_CAP, PROTOCOLS, Protocol, detection_cap
from detlight.reports.plots import shares_within
from detlight.runs.metrics_file import read_rows
from detlight.studies.analysis.comparison import THRESHOLDS, YARDSTICKS, Comparison, Measured, Quantity, Result
from detlight.studies.analysis.resampling import Counts, draw_images, mean_over_classes, resample_ap
from detlight.studies.runs import (
    Found,
    Run,
    changes_from,
    read_without_images,
    refuse_other_data,
    val_source,
    weights_source,
)

COCO = PROTOCOLS["coco"]
SAMPLES = 400  # which gives a standard error to about 4%; above MANY_IMAGES, half as many give it to 5%
MANY_IMAGES = 1000
THREADS = min(8, os.cpu_count() or 1)  # each holds one run's detections
SHOWN_QUANTILES = (0.3, 0.5, 0.7, 0.9)  # of the number of objects; no run has a say in which images are drawn
FEW_IMAGES = 20
AP_TOLERANCE = 1e-5  # boxes are stored as x, y, width and height, whose rounding can tip a match


@dataclass(frozen=True)
class _Test:
    """What all runs are measured on."""

    truths: dict[float, Annotations]  # by angle
    angle: float
    protocol: Protocol
    image_counts: Counts
    shown: list[int]


def measure(
    found: Found, angle: float = 0.0, truth: Sequence[str] = (), images: str | None = None, pictures: bool = True
) -> Comparison:
    """`truth` and `images` say where the validation data is, if not where the runs' configs say."""
    runs, notes = [run for variant in found.variants.values() for run in variant], list(found.notes)
    source, folder = val_source(runs[0].config)
    source, folder = truth or source, images or (None if truth else folder)
    try:
        annotations = read_data(source, folder, need_images=pictures)
    except UserError as error:
        annotations, pictures = read_without_images(source), False
        notes.append(f"No pictures are shown. {error}")
    refuse_other_data(runs, annotations, moved=bool(truth))

    count = runs[0].results["images"]  # trainer.limit_val_batches leaves out the last ones
    annotations = annotations.first_images(count)
    angles = sorted(set.intersection(*(run.angles() for run in runs), *filter(None, [found.angles])))
    if angle not in angles:
        raise UserError(f"--angle {angle:g}: all runs were tested only at {', '.join(f'{each:g}' for each in angles)}")
    notes += _notes(found, angles, count)
    with_objects, objects = np.unique(annotations.image_indices, return_counts=True)
    places = (len(objects) * np.array(SHOWN_QUANTILES)).astype(int)
    shown = np.unique(with_objects[np.argsort(objects, kind="stable")[places]])
    cap = max(run.results.get("max_detections", 0) for run in runs) or detection_cap(annotations)
    test = _Test(
        {each: rotated_test_set(annotations, each) if each else annotations for each in angles},
        angle,
        replace(COCO, max_detections=cap),
        draw_images(count, SAMPLES // 2 if count > MANY_IMAGES else SAMPLES),
        shown.tolist() if pictures else [],
    )
    with ThreadPoolExecutor(THREADS) as pool:  # the evaluator's loops release the GIL
        measured = pool.map(lambda run: _measure_run(run, test), runs)
        results = [
            Result(
                name,
                [next(measured) for _ in variant],
                changes_from(runs[0], variant[0]),
                weights_source(variant, found),
                found.failed.get(name, {}),
            )
            for name, variant in found.variants.items()
        ]
    names = [source] if isinstance(source, str) else source
    data = ", ".join(str(Path(*Path(name).parts[-2:])) for name in names)
    return Comparison(found.name, results, data, test.truths[angle], count, cap, angle, angles, test.shown, notes)


def _measure_run(run: Run, test: _Test) -> Measured:
    figures: dict[Quantity, NDArray[np.float64]] = {}
    for angle in sorted(test.truths, key=lambda angle: angle == test.angle):  # the main one last, to go on with
        table, matches = _match(run, test.truths[angle], angle, test.protocol)
        by_threshold = mean_over_classes(resample_ap(matches, test.image_counts))
        figures[angle] = by_threshold.mean(axis=0)
        stored = read_json(run.at(angle).results, dict, "a JSON object")
        as_stored = replace(COCO, max_detections=stored.get("max_detections", COCO_CAP))
        now = np.nanmean(trace_curves(match(matches.annotations, table, as_stored)).average_precision[:, 0])
        if not abs(now - stored["AP"]) < AP_TOLERANCE:
            raise UserError(
                f"{run.at(angle).path} was scored on different data: its AP was {stored['AP']:.5f}, "
                f"and on the validation data as it is now it is {now:.5f}"
            )
    figures["AP"] = figures[test.angle]
    figures.update(zip(THRESHOLDS, by_threshold, strict=True))
    figures["GIoU AP"] = mean_over_classes(
        resample_ap(match(matches.annotations, table, test.protocol, "giou"), test.image_counts)
    ).mean(axis=0)
    errors, sigmas = edge_errors(matches, table)
    within = shares_within(errors, sigmas) if errors.size else None
    shown = _best_detections(table, matches.annotations, test.truths[test.angle], test.shown)
    return Measured(run.seed, figures, _curves(run), within, shown)


def _match(run: Run, truth: Annotations, angle: float, protocol: Protocol) -> tuple[DetectionTable, Matches]:
    try:
        annotations = align_classes(truth, list(run.results["per_class"]))
        table = read_detections(run.at(angle).detections, annotations)
    except UserError as error:
        raise UserError(f"{run.folder.path} was scored on different data, or its files have changed: {error}") from None
    return table, match(annotations, table, protocol)


def _best_detections(table: DetectionTable, own: Annotations, truth: Annotations, shown: list[int]) -> DetectionTable:
    """As many as each image has objects, since soft-NMS makes one score threshold unfair. Classes are `truth`'s."""
    classes = np.array([truth.classes.index(name) if name in truth.classes else -1 for name in own.classes])
    table = replace(table, class_indices=classes[table.class_indices])
    rows = []
    for index in shown:
        on_image = np.flatnonzero((table.image_indices == index) & (table.class_indices >= 0))
        rows += on_image[np.argsort(-table.scores[on_image], kind="stable")][: len(truth.rows(index))].tolist()
    return replace(table, **{name: column[rows] for name, column in vars(table).items() if column is not None})


def _curves(run: Run) -> dict[str, dict[int, float]]:
    if not run.folder.metrics.exists():
        return {}
    rows = read_rows(run.folder.metrics)
    return {key: {int(row["step"]): row[key] for row in rows if key in row} for key in YARDSTICKS}


def _notes(found: Found, angles: Sequence[float], images: int) -> list[str]:
    (baseline, seeds), *others = ((name, [run.seed for run in runs]) for name, runs in found.variants.items())
    notes = [
        f"{name} has the seeds {own} and {baseline} has {seeds}, so their runs are not paired."
        for name, own in others
        if own != seeds
    ]
    if missing := sorted((found.angles or set()) - set(angles)):
        notes.append(f"Not all runs were tested at {', '.join(f'{each:g}°' for each in missing)}; that is left out.")
    if images < FEW_IMAGES:
        notes.append(f"With fewer than {FEW_IMAGES} test images, the intervals themselves are rough.")
    if not others:
        notes.append("There is only one variant, and so nothing to compare it with.")
    return notes
