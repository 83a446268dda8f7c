"""The one adapter to albumentations: transforms named in YAML, applied to a sample and all its labels."""

import inspect
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import shapely

from detlight.data.augment.sample import Sample
from detlight.data.augment.shapes import cut
from detlight.errors import UserError, did_you_mean

with patch.dict(os.environ, NO_ALBUMENTATIONS_UPDATE="1"):  # or importing it asks the package index for news
    import albumentations

KEY = "data.augmentation.transforms"
DONE_BY_THE_MODEL = ("Normalize", "ToFloat", "ToTensorV2", "ToTensor")
KNOWN = {
    name: kind
    for name, kind in vars(albumentations).items()
    if isinstance(kind, type) and issubclass(kind, albumentations.BasicTransform | albumentations.BaseCompose)
}


class Transforms:
    """Each entry is `Name` or `{Name: {argument: value}}`; `OneOf` and its like take a list as `transforms`."""

    def __init__(self, entries: Sequence[Any]) -> None:
        transforms = [_build(entry) for entry in entries]
        self.moves_pixels = any(map(_moves_pixels, transforms))
        self.pipeline = albumentations.Compose(transforms)
        if self.moves_pixels:
            self.pipeline = albumentations.Compose(
                transforms,
                bbox_params=albumentations.BboxParams("pascal_voc", clip=True, filter_invalid_bboxes=True),
                keypoint_params=albumentations.KeypointParams("xy", remove_invisible=False),
                additional_targets={"proposals": "bboxes"},
            )

    def __call__(self, sample: Sample, generator: np.random.Generator) -> Sample:
        # Seeding would give all transforms the same draws; this shares one stream among them.
        self.pipeline.set_random_state(generator, random.Random(int(generator.integers(2**63))))
        if not self.moves_pixels:
            return replace(sample, image=self._run(image=sample.image)["image"])
        points = np.zeros((0, 2)) if sample.shapes is None else shapely.get_coordinates(sample.shapes)
        result = self._run(
            image=sample.image,
            bboxes=np.column_stack([sample.boxes, np.arange(len(sample.boxes))]),  # small enough for its float32
            proposals=sample.proposals,
            keypoints=points - 0.5,  # it counts from the first pixel's centre
        )
        boxes = np.asarray(result["bboxes"], np.float64).reshape(-1, 5)
        kept, shapes = boxes[:, 4].astype(int), None
        # A mirrored border multiplies the objects, and their shapes can then no longer be told apart.
        if sample.shapes is not None and len(result["keypoints"]) == len(points) and len(set(kept)) == len(kept):
            moved = np.asarray(result["keypoints"], np.float64).reshape(-1, 2) + 0.5
            # Its boxes were clipped after every step, so they know what each crop removed.
            shapes = cut(shapely.set_coordinates(sample.shapes.copy(), moved)[kept], boxes[:, :4])
        proposals = np.asarray(result["proposals"], np.float64).reshape(-1, 4)
        return Sample(result["image"], boxes[:, :4], sample.rows[kept], proposals, shapes)

    def _run(self, **data: np.ndarray) -> dict[str, Any]:
        try:
            result = self.pipeline(**data)
        except Exception as error:  # such as a crop that is larger than the image
            height, width = data["image"].shape[:2]
            raise UserError(f"{KEY} failed on an image of {width} x {height}: {_one_line(error)}") from None
        image = result["image"]
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise UserError(f"{KEY} must leave three 8-bit channels, not {image.dtype} of shape {image.shape}")
        return result | {"image": np.ascontiguousarray(image)}


def _build(entry: Any) -> Any:
    if not (isinstance(entry, str) or (isinstance(entry, dict) and len(entry) == 1)):
        raise UserError(f"{KEY}: write each as `- Name: {{argument: value}}`, not {entry!r}")
    name, given = (entry, None) if isinstance(entry, str) else next(iter(entry.items()))
    if name in DONE_BY_THE_MODEL:
        raise UserError(f"{KEY}: leave out {name}, since the detector converts and normalises its input itself")
    if name not in KNOWN:
        raise UserError(f"{KEY}: albumentations has no transform {name!r}.{did_you_mean(str(name), KNOWN)}")
    arguments = {"transforms": given} if isinstance(given, list) else {} if given is None else given
    if not isinstance(arguments, dict):
        raise UserError(f"{KEY}: {name} takes arguments by name, as in `{name}: {{p: 0.5}}`, not {given!r}")
    parameters = inspect.signature(KNOWN[name].__init__).parameters  # type: ignore[misc]
    for argument in arguments:
        if argument not in parameters:  # albumentations would only warn
            raise UserError(f"{KEY}: {name} has no argument {argument!r}.{did_you_mean(str(argument), parameters)}")
    if isinstance(arguments.get("transforms"), list):
        arguments = arguments | {"transforms": [_build(inner) for inner in arguments["transforms"]]}
    try:
        return KNOWN[name](**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{KEY}: {name}: {_one_line(error)}") from None


def _moves_pixels(transform: Any) -> bool:
    if isinstance(transform, albumentations.BaseCompose):
        return any(map(_moves_pixels, transform.transforms))
    return not isinstance(transform, albumentations.ImageOnlyTransform)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).partition("[type=")[0].split())
