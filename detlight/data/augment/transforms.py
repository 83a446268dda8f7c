"""The one adapter to albumentations: transforms named in YAML, applied to a sample and all its labels."""

import copy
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
NEED_MASKS = ("CropNonEmptyMaskIfExists", "MaskDropout")
TRIES = 8
KNOWN = {
    name: kind
    for name, kind in vars(albumentations).items()
    if isinstance(kind, type) and issubclass(kind, albumentations.BasicTransform | albumentations.BaseCompose)
}


class Transforms:
    """Each entry is `Name` or `{Name: {argument: value}}`; `OneOf` and its like take a list as `transforms`."""

    def __init__(self, entries: Sequence[Any]) -> None:
        transforms = [_build(entry) for entry in entries]
        self.pipeline = albumentations.Compose(transforms)
        plain = albumentations.ImageOnlyTransform | albumentations.BaseCompose
        self.moves_pixels = not all(isinstance(transform, plain) for transform in _flattened(self.pipeline))
        if self.moves_pixels:
            self.pipeline = albumentations.Compose(
                transforms,
                bbox_params=albumentations.BboxParams("pascal_voc", clip=True, filter_invalid_bboxes=True),
                keypoint_params=albumentations.KeypointParams("xy", remove_invisible=False),
                additional_targets={"proposals": "bboxes"},
            )

    def __call__(self, sample: Sample, generator: np.random.Generator, file: str) -> Sample:
        """`file` is the image's, for messages."""
        # Seeding would give all transforms the same draws; this shares one stream among them.
        self.pipeline.set_random_state(generator, random.Random(int(generator.integers(2**63))))
        if not self.moves_pixels:
            return replace(sample, image=self._run(file, image=sample.image)["image"])
        points = np.zeros((0, 2)) if sample.shapes is None else shapely.get_coordinates(sample.shapes)
        result = self._run(
            file,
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

    def try_on(self, sample: Sample, file: str) -> None:
        """Raises what training would, also for a transform that is seldom drawn."""
        eager = copy.deepcopy(self)
        for transform in _flattened(eager.pipeline):
            transform.p = float(transform.p > 0)
        for seed in range(TRIES if self.moves_pixels else 1):
            for transforms in (self, eager):
                transforms(sample, np.random.default_rng(seed), file)

    def _run(self, file: str, **data: np.ndarray) -> dict[str, Any]:
        try:
            result = self.pipeline(**data)
        except Exception as error:  # such as a crop that is larger than the image
            height, width = data["image"].shape[:2]
            raise UserError(f"{KEY} failed on an image of {width} x {height}, {file}: {_one_line(error)}") from None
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
    needs_more = {"metadata_key", "cropping_bbox_key"} & parameters.keys() or name in NEED_MASKS
    if needs_more or issubclass(KNOWN[name], albumentations.Transform3D):
        instead = "; use data.augmentation.mosaic" * (name == "Mosaic")
        raise UserError(f"{KEY}: {name} needs inputs besides one image and its boxes{instead}")
    for argument in arguments:
        if argument not in parameters:  # albumentations would only warn
            raise UserError(f"{KEY}: {name} has no argument {argument!r}.{did_you_mean(str(argument), parameters)}")
    if isinstance(arguments.get("transforms"), list):
        arguments = arguments | {"transforms": [_build(inner) for inner in arguments["transforms"]]}
    try:
        return KNOWN[name](**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"{KEY}: {name}: {_one_line(error)}") from None


def _flattened(transform: Any) -> list[Any]:
    """A transform and all those inside it."""
    inner = transform.transforms if isinstance(transform, albumentations.BaseCompose) else []
    return [transform, *(each for one in inner for each in _flattened(one))]


def _one_line(error: Exception) -> str:
    return " ".join(str(error).partition("[type=")[0].split())
