"""The validation data that all runs were scored on, and their stored detections on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from detlight.annotations import Annotations, DetectionTable
from detlight.data.files import read_json
from detlight.data.results import read_detections
from detlight.data.rotation import rotated_test_set
from detlight.data.sources import align_classes, read_data
from detlight.errors import UserError
from detlight.metrics.protocols import COCO_CAP, detection_cap
from detlight.metrics.scoring import score
from detlight.studies.runs import Run, read_without_images, refuse_other_data, val_source

AP_TOLERANCE = 1e-5  # boxes are stored as x, y, width and height, whose rounding can tip a match


@dataclass(frozen=True)
class Validation:
    name: str
    whole: dict[float, Annotations]  # by angle, with the classes of all runs
    folds: list[dict[float, Annotations]]  # the parts of `whole`, in its order; without cross-validation, one
    cap: int  # of the detections per image and class
    missing_images: str | None  # why there can be no pictures

    def detections(self, runs: Sequence[Run], angle: float) -> DetectionTable:
        """Of one run for each fold, as one table on `whole`."""
        tables, first = [], 0
        for run, fold in zip(runs, self.folds, strict=True):
            table = _read_checked(run, fold[angle], angle)
            classes = np.array([self.whole[angle].classes.index(name) for name in run.results["per_class"]], np.int32)
            images, first = table.image_indices + first, first + len(fold[angle])
            tables.append(replace(table, image_indices=images, class_indices=classes[table.class_indices]))
        tables = [table for table in tables if len(table.scores)] or tables  # an empty file shows no sigmas
        names = [name for name, column in vars(tables[0]).items() if column is not None]
        return DetectionTable(**{name: np.concatenate([getattr(table, name) for table in tables]) for name in names})


def read_validation(
    seeds: Sequence[Sequence[Run]], angles: Sequence[float], moved: Sequence[str], images: str | None, pictures: bool
) -> Validation:
    """`seeds` holds each seed's runs, by fold. `moved` and `images` say where the data is, if not where it was."""
    folds, runs = list(zip(*seeds, strict=True)), [run for seed in seeds for run in seed]
    if moved and len(moved) != len(folds) > 1:
        raise UserError(f"--truth needs the data of each of the {len(folds)} folds, in their order")
    sources = [_listed(val_source(run.config)[0]) for run in seeds[0]]
    if moved:
        sources = [[name] for name in moved] if len(folds) > 1 else [list(moved)]
    names = [name for source in sources for name in source]
    folder, missing_images = images or (None if moved else val_source(runs[0].config)[1]), None
    try:
        whole = read_data(names, folder, need_images=pictures)
    except UserError as error:
        whole, missing_images = read_without_images(names), str(error)

    parts = [read_without_images(source) for source in sources] if len(folds) > 1 else [whole]
    for fold, part in zip(folds, parts, strict=True):
        refuse_other_data(fold, part, moved=bool(moved))
    counts = [run.results["images"] for run in seeds[0]]
    if len(folds) > 1 and sum(counts) != len(whole):
        raise UserError(f"the folds were scored on {sum(counts):,} images, and must cover each of {len(whole):,} once")
    # trainer.limit_val_batches leaves out the last images.
    whole, *parts = map(Annotations.first_images, [whole, *parts], [sum(counts), *counts])
    classes = dict.fromkeys([*whole.classes, *(name for run in runs for name in run.results["per_class"])])

    def by_angle(annotations: Annotations) -> dict[float, Annotations]:
        return {angle: rotated_test_set(annotations, angle) if angle else annotations for angle in angles}

    name = ", ".join(str(Path(*Path(name).parts[-2:])) for name in names)
    return Validation(
        f"{len(folds)} cross-validation folds" if len(folds) > 1 else name,
        by_angle(align_classes(whole, list(classes))),
        [by_angle(part) for part in parts],
        max(run.results.get("max_detections", 0) for run in runs) or detection_cap(whole),
        missing_images,
    )


def _listed(source: str | Sequence[str]) -> list[str]:
    return [source] if isinstance(source, str) else list(source)


def _read_checked(run: Run, ground_truth: Annotations, angle: float) -> DetectionTable:
    """With the run's own classes. They must score as they did, or the data has changed."""
    try:
        annotations = align_classes(ground_truth, list(run.results["per_class"]))
        table = read_detections(run.at(angle).detections, annotations)
    except UserError as error:
        raise UserError(f"{run.folder.path} was scored on different data, or its files have changed: {error}") from None
    stored = read_json(run.at(angle).results, dict, "a JSON object")
    now = score(annotations, table, max_detections=stored.get("max_detections", COCO_CAP)).summary["AP"] or 0
    if not abs(now - stored["AP"]) < AP_TOLERANCE:
        raise UserError(
            f"{run.at(angle).path} was scored on different data: its AP was {stored['AP']:.5f}, "
            f"and on the validation data as it is now it is {now:.5f}"
        )
    return table
