"""One rule for each key that can be `auto`. A rule may ask for other keys, whether these are given or chosen."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from detlight.annotations import Annotations
from detlight.config.files import Config
from detlight.config.schema import AUTO
from detlight.inference.caps import caps_for, least_caps
from detlight.structures import SIZE_MULTIPLE, round_up
from detlight.training.auto.anchors import fit_anchor_sizes, fit_aspect_ratios
from detlight.training.auto.machine import Machine
from detlight.training.auto.upright import may_be_upright

CPU_BACKBONE, GPU_BACKBONE = "convnext_atto.d2_in1k", "convnext_tiny.in12k_ft_in1k"
SMALL_OBJECT = 24  # pixels that nine objects in ten should have along a side, after resizing
CPU_SIDES, GPU_SIDES = (320, 576), (640, 1024)  # the least and the most for an image's shorter side
LEAST_CROP = 256  # pixels along a side
CANVAS = "data.augmentation.scale_jitter.canvas"
# Seconds of one core for a training image, measured with AVX2: for each of its pixels, and for each of its RoIs.
PIXEL_SECONDS, ROI_SECONDS = 0.85e-6, 3.2e-4


class Rules:
    """`rules[key]` is the value that the config gives, or the one that its rule chooses."""

    def __init__(
        self, settings: Config, train: Annotations, val: Annotations | None, machine: Machine, open_keys: list[str]
    ) -> None:
        self.fits_proposals = "model.rpn.train_proposals" in open_keys
        self.settings, self.train, self.machine = dict(settings), train, machine
        self.data_sets = [train, *filter(None, [val])]

    def __getitem__(self, key: str) -> Any:
        if self.settings[key] == AUTO:
            self.settings[key] = RULES[key](self)
        return self.settings[key]

    @cached_property
    def shapes(self) -> np.ndarray:
        """[N, 2] the width and height of each object that training learns from, in its image's own pixels."""
        boxes = self.train.boxes[~self.train.ignored]
        return boxes[:, 2:] - boxes[:, :2]

    @cached_property
    def image_sizes(self) -> np.ndarray:
        """[N, 2] the shorter and the longer side of each object's image."""
        return np.sort(self.train.sizes[self.train.image_indices[~self.train.ignored]], axis=1)

    @cached_property
    def scales(self) -> np.ndarray:
        """[N] the factor by which each object's image is resized."""
        return ([self["data.size.short_side"], self["data.size.long_side"]] / self.image_sizes).min(axis=1)

    @cached_property
    def sides(self) -> np.ndarray:
        """[N] the square root of each object's area, as the detector sees it."""
        return np.sqrt(self.shapes.prod(axis=1)) * self.scales

    @cached_property
    def suits_crops(self) -> bool:
        """A CPU learns more in its time from crops around sparse objects than from whole images."""
        covered = (self.shapes.prod(axis=1) / self.image_sizes.prod(axis=1)).sum() / len(self.train)
        return covered < 1 / 4 and not self.machine.has_gpu

    @property
    def pixels(self) -> int:
        return self["data.size.short_side"] * self["data.size.long_side"]

    @property
    def crop(self) -> list[int] | None:
        """The canvas that training uses, if it has one."""
        return self[CANVAS] if CANVAS in self.settings else None

    @cached_property
    def crowd(self) -> int:
        """Objects in an image that has more of them than nineteen in twenty."""
        return max(1, round(float(np.quantile(np.diff(self.train.offsets), 0.95))))

    def short_side(self) -> int:
        """Large enough for the small objects. Images are enlarged only for their sake."""
        least, most = GPU_SIDES if self.machine.has_gpu else CPU_SIDES
        small = np.quantile(np.sqrt(self.shapes.prod(axis=1)) / self.image_sizes[:, 0], 0.1)
        own = float(np.median(self.image_sizes[:, 0]))
        large = np.quantile(self.shapes.max(axis=1) / self.image_sizes[:, 0], 0.99)
        if self.settings.get(CANVAS) and self.suits_crops and large < 1 / 3:
            most = GPU_SIDES[1]  # crops cost the same at any size
        return _in_steps(min(max(min(least, own), SMALL_OBJECT / small), most, 2 * own))

    def long_side(self) -> int:
        stretch = np.quantile(self.image_sizes[:, 1] / self.image_sizes[:, 0], 0.75)
        return _in_steps(self["data.size.short_side"] * min(stretch, 4))

    def canvas(self) -> list[int] | None:
        """Large enough for the large objects, if that is still much less than an image."""
        side = max(LEAST_CROP, _in_steps(np.quantile(self.shapes.max(axis=1) * self.scales, 0.99)))
        pays = self.suits_crops and side <= self["data.size.short_side"] and side**2 <= self.pixels / 2
        return [side, side] if pays else None

    def plain_share(self) -> float:
        """After crops, whole images cost more and gain nothing."""
        return 0.0 if self.crop else 0.15

    def strides(self) -> list[int]:
        """An object should span two cells of the finest map. The deepest one knows best what an object is."""
        needs_finest = self.machine.has_gpu or np.quantile(self.sides, 0.25) < 14
        return [8, 16, 32] if not needs_finest else [4, 8, 16, 32]

    def frozen_stride(self) -> int | None:
        """On a CPU, one more frozen stage saves a sixth of the time, which is better spent on more epochs."""
        is_usual = self["model.backbone.name"] == CPU_BACKBONE and self["model.backbone.pretrained"]
        return 8 if is_usual and not self.machine.has_gpu else None

    def canonical_side(self) -> int:
        """RoIs are read from the map on which they span about as many cells as the head pools."""
        return 16 * self.settings.get("model.head.size", 7)

    def proposals(self, per_object: int, least: int) -> int:
        return max(least * (4 if self.machine.has_gpu else 1), round_up(per_object * self.crowd, 50))

    def cap(self, key: str) -> int:
        return caps_for(*self.data_sets)[key]

    def test_proposals(self, key: str, per_object: int, least: int) -> int:
        """COCO's usual number, unless the number for training is chosen from the data too."""
        if not self.fits_proposals:
            return self.cap(key)
        return max(self.proposals(per_object, least), least_caps(*self.data_sets)[key])

    def batch_size(self) -> int:
        """Small data sets learn more from many small steps."""
        return int(np.clip(2 ** round(math.log2(math.sqrt(len(self.train)) / 6)), 2, 16))

    def epochs(self) -> int:
        """On a CPU, what about six minutes of two cores allow for 200 images, and more for more images or cores."""
        images = len(self.train)
        most = max(12, round(100 * (200 / max(images, 200)) ** 0.4))
        if self.machine.has_gpu:
            return most
        core_seconds = 520 * min(max(images, 200) / 200, 3 * (images / 600) ** 0.5) * math.sqrt(self.machine.cores / 2)
        pixels = math.prod(self.crop) if self.crop else self.pixels
        seconds = PIXEL_SECONDS * pixels + ROI_SECONDS * self["model.head.samples"]
        return int(np.clip(core_seconds / (seconds * images), 3, most))

    def precision(self) -> str:
        return "bf16-mixed" if self.machine.has_bf16 else "16-mixed" if self.machine.has_gpu else "32-true"


def _in_steps(side: float) -> int:
    return max(2, round(side / SIZE_MULTIPLE)) * SIZE_MULTIPLE


RULES: dict[str, Callable[[Rules], Any]] = {
    "data.size.short_side": Rules.short_side,
    "data.size.long_side": Rules.long_side,
    "data.augmentation.vertical_flip": lambda rules: 0.0 if may_be_upright(rules.train) else 0.5,
    CANVAS: Rules.canvas,
    "data.augmentation.plain_share": Rules.plain_share,
    "data.batch_size": Rules.batch_size,
    "trainer.max_epochs": Rules.epochs,
    "trainer.precision": Rules.precision,
    "model.backbone.name": lambda rules: GPU_BACKBONE if rules.machine.has_gpu else CPU_BACKBONE,
    "model.backbone.strides": Rules.strides,
    "model.backbone.frozen_stride": Rules.frozen_stride,
    "model.backbone.fpn_channels": lambda rules: 256 if rules.machine.has_gpu else 64,
    "model.rpn.anchor_sizes": lambda rules: fit_anchor_sizes(rules.sides, rules["model.backbone.strides"]),
    "model.rpn.aspect_ratios": lambda rules: fit_aspect_ratios(rules.shapes[:, 1] / rules.shapes[:, 0]),
    "model.rpn.train_candidates": lambda rules: 2 * rules["model.rpn.train_proposals"],
    "model.rpn.train_proposals": lambda rules: rules.proposals(10, 150),
    "model.rpn.test_candidates": lambda rules: rules.test_proposals("rpn.test_candidates", 20, 300),
    "model.rpn.test_proposals": lambda rules: rules.test_proposals("rpn.test_proposals", 10, 100),
    "model.head.canonical_side": Rules.canonical_side,
    "model.head.samples": lambda rules: int(
        np.clip(round_up(4 * rules.crowd, 16), 128 if rules.machine.has_gpu else 32, 512)
    ),
    "model.postprocess.max_detections": lambda rules: rules.cap("postprocess.max_detections"),
}
