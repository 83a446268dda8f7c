"""A few validation images with the final detections drawn on them."""

from dataclasses import dataclass

import numpy as np

from detlight.annotations import Annotations, DetectionTable
from detlight.data.images import load_image
from detlight.reports.drawing import draw_boxes, save_image
from detlight.runs.folder import PICTURES, RunFolder

SHOWN_SCORE = 0.5
UNSURE_SHOWN = 5  # if no score is that high, as after a short run


@dataclass(frozen=True)
class Example:
    image: np.ndarray
    classes: tuple[str, ...]
    boxes: np.ndarray
    class_indices: np.ndarray
    scores: np.ndarray
    sigmas: np.ndarray | None


def choose_examples(annotations: Annotations, table: DetectionTable) -> list[Example]:
    """Evenly spaced images, the same for every run on this data."""
    examples = []
    for index in np.unique(np.linspace(0, len(annotations) - 1, PICTURES).astype(int)).tolist():
        own = np.flatnonzero(table.image_indices == index)  # best first
        shown = own[: int((table.scores[own] >= SHOWN_SCORE).sum()) or UNSURE_SHOWN]
        sigmas = None if table.sigmas is None else table.sigmas[shown]
        found = table.boxes[shown], table.class_indices[shown], table.scores[shown], sigmas
        examples.append(Example(load_image(annotations, index), annotations.classes, *found))
    return examples


def save_pictures(folder: RunFolder, examples: list[Example]) -> None:
    for path, example in zip(folder.picture_files(), examples, strict=False):
        names = [example.classes[index] for index in example.class_indices]
        save_image(path, draw_boxes(example.image, example.boxes, names, example.scores, example.sigmas))
