"""`detlight.load`: images in, detections out."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from detlight.annotations import Annotations
from detlight.config.code import edited_classes
from detlight.data.images import read_image, resized_size, rgb_pixels
from detlight.data.pixels import FULL_RANGE, PixelRange
from detlight.data.selective_search import SelectiveSearch, selective_search
from detlight.data.settings import ImageSize
from detlight.errors import UserError
from detlight.inference.caps import automatic_caps, least_caps
from detlight.inference.switches import Options, split_switches
from detlight.inference.tiles import Found, detect_in_tiles
from detlight.inference.views import Source, detect_in_views, views_of
from detlight.memory import memory_explained
from detlight.models.checkpoints import read_checkpoint, rebuild
from detlight.models.compression import compress_head
from detlight.models.detector import Detector
from detlight.models.fast import accelerate
from detlight.models.regression import BoxRegressor
from detlight.precision import tf32
from detlight.structures import Batch, Detections

ImageLike = str | os.PathLike[str] | np.ndarray | Tensor | Image.Image

GROUP_IMAGES, GROUP_PIXELS = 16, 2**24  # how much is decoded at a time, and then sorted into batches
FAR_LARGER = 2  # times as much shrinking as any training image had

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """One image's N detections, best first, in its own pixels."""

    boxes: Tensor  # [N, 4] xyxy
    scores: Tensor  # [N]
    labels: Tensor  # [N] counted from 1
    names: list[str]
    sigmas: Tensor | None = None  # [N, 4] for a model trained with a variance


@dataclass
class Predictor:
    """A trained detector, with what it takes to prepare an image as in training."""

    detector: Detector
    trained_size: ImageSize
    category_ids: tuple[int | str, ...]
    search: SelectiveSearch | None = None  # for a detector without an RPN
    best_threshold: float | None = None  # the score with the best F1 in validation
    automatic_caps: Sequence[str] = ()  # those that rise with the data
    pixel_range: PixelRange | None = None  # of 16-bit images, from the training data
    largest_image: Sequence[int] | None = None  # height and width, in the training data
    options: Options = field(default_factory=Options)
    _has_warned: bool = field(default=False, init=False, repr=False)

    def raise_caps(self, annotations: Annotations) -> None:
        """Allow as many proposals and detections as this data calls for, where the user has set no number."""
        for key, cap in least_caps(annotations, tile=self.options.tile).items():
            part, _, name = key.partition(".")
            if key in self.automatic_caps:
                setattr(owner := getattr(self.detector, part), name, max(cap, getattr(owner, name)))

    @property
    def size(self) -> ImageSize:
        """At which the detector sees an image or a tile."""
        return self.options.image_size(self.trained_size)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.detector.classes

    @property
    def device(self) -> torch.device:
        return self.detector.device

    @overload
    def __call__(self, images: ImageLike) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Sequence[ImageLike]) -> list[Prediction]: ...
    def __call__(self, images: ImageLike | Sequence[ImageLike]) -> Prediction | list[Prediction]:
        """Detect in an image or a list of them: paths, PIL images, [H, W, 3] RGB arrays or [3, H, W] tensors."""
        if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
            return list(self.stream(images))  # type: ignore[arg-type]
        return next(self.stream([images]))  # type: ignore[list-item]

    def stream(self, images: Iterable[ImageLike]) -> Iterator[Prediction]:
        """As a call with a list, but for any number of images, since only a few are held at a time."""
        tile = self.options.tile
        for group in in_groups(_pixels(image, self.pixel_range) for image in images):
            self.warn_if_shrunk(pixels.shape[:2] for pixels in group)
            fits = [tile is None or max(pixels.shape[:2]) <= tile for pixels in group]
            whole = self._detect([pixels for pixels, fit in zip(group, fits, strict=True) if fit], self.size)
            for pixels, fit in zip(group, fits, strict=True):
                found = next(whole) if fit else self._detect_in_tiles(pixels)
                yield Prediction(names=[self.classes[label - 1] for label in found["labels"].tolist()], **found)

    def predict(self, batch: Batch) -> Detections:
        """For images that are resized already; without tiles and augmentation."""
        with self._running():
            return self.detector.predict(batch)

    def warn_if_shrunk(self, sizes: Iterable[Sequence[int]]) -> None:
        """Once, if an image is shrunk so much more than in training that its objects may be too small to find."""
        if self._has_warned or self.options.tile:
            return
        # Where the checkpoint does not say, training images are taken to have been shrunk to no less than half.
        trained = _shrinking(self.largest_image, self.trained_size) if self.largest_image else 2
        for height, width in sizes:
            if (factor := _shrinking((height, width), self.size)) > max(1, FAR_LARGER * trained):
                largest = self.largest_image and "{1} x {0}".format(*self.largest_image)
                log.warning(
                    f"An image of {width} x {height} pixels is shrunk {factor:.1f} times, so small objects may be lost"
                    + (f"; the largest image in training had {largest}" if largest else "")
                    + f". Try --tile {round(trained * self.trained_size.short_side)} (in Python, tile=), or --size."
                )
                self._has_warned = True
                return

    def required_search(self) -> SelectiveSearch:
        if self.search is None:
            raise UserError("this model has no RPN, and was trained on proposals that it cannot make for new images")
        return self.search

    def _detect(self, images: Sequence[NDArray[np.uint8]], size: ImageSize) -> Iterator[Found]:
        search = self.required_search() if self.detector.rpn is None else None
        sources = [Source(pixels, selective_search(pixels, search) if search else None) for pixels in images]
        with self._running():
            return iter(detect_in_views(self.detector, sources, views_of(size, self.options)))

    def _detect_in_tiles(self, pixels: NDArray[np.uint8]) -> Found:
        assert self.options.tile is not None
        side = min(self.size.short_side, self.size.long_side)
        square = ImageSize(side, side)  # the tiles of a narrow strip are scaled as much as square ones

        def detect(crops: Iterable[NDArray[np.uint8]]) -> Iterator[Found]:
            return (found for group in in_groups(crops) for found in self._detect(group, square))

        return detect_in_tiles(detect, pixels, self.options.tile)

    @contextmanager
    def _running(self) -> Iterator[None]:
        precision = torch.autocast(self.device.type, torch.bfloat16, enabled=self.options.precision == "bf16")
        with precision, tf32(False), memory_explained("prediction", "lower --size (in Python, size=)"):
            yield


@torch.inference_mode(False)  # finding the short cuts needs a graph
def load(
    checkpoint: str | os.PathLike[str],
    device: str | torch.device | None = None,
    svd: Sequence[int] | None = None,
    trust_code: bool = False,
    fast: bool = True,
    **switches: Any,
) -> Predictor:
    """The predictor in a checkpoint, on a GPU if there is one.

    `svd` gives a rank for each hidden layer of the box head. `trust_code` allows importing the classes that the
    checkpoint names, if they are not detlight's. `fast=False` gives the plain model, without short cuts. Further
    keywords are `size`, `tile`, `tta`, `tta_scales`, `tta_flips` and `precision`, or they replace keys of
    `model.postprocess`, such as `nms="gaussian"` or `voting=True`.
    """
    options, postprocess = split_switches(switches)
    stored = read_checkpoint(os.fspath(checkpoint))
    description = stored["detlight"]
    detector = rebuild(description, trust_code, **postprocess).to(_usable_device(device))
    for name in edited_classes(stored.get("code", {}), detector.modules()):
        log.warning("%s has been edited since %s was trained", name, checkpoint)
    if svd is not None and detector.head is not None:
        compress_head(detector.head, svd)
    if options.tta and "voting" not in postprocess and _has_sigmas(detector):
        detector.postprocess.voting = True
    detector.requires_grad_(False)
    if fast:
        accelerate(detector)
    search = description["search"] and SelectiveSearch(**description["search"])
    caps = [key for key in automatic_caps(description) if key.removeprefix("postprocess.") not in postprocess]
    size, category_ids = ImageSize(**description["size"]), tuple(description["category_ids"])
    pixel_range = FULL_RANGE if description["version"] == 1 else description.get("pixel_range")
    threshold, largest = description.get("best_threshold"), description.get("largest_image")
    return Predictor(detector, size, category_ids, search, threshold, caps, pixel_range, largest, options)


def _has_sigmas(detector: Detector) -> bool:
    parts = detector.head.modules() if detector.head else ()
    return any(isinstance(part, BoxRegressor) and part.log_variances is not None for part in parts)


def _shrinking(shape: Sequence[int], size: ImageSize) -> float:
    return max(shape) / max(resized_size(shape[0], shape[1], size.short_side, size.long_side))


def in_groups(images: Iterable[NDArray[np.uint8]]) -> Iterator[list[NDArray[np.uint8]]]:
    group = []
    for pixels in images:
        group.append(pixels)
        if len(group) == GROUP_IMAGES or sum(each.size for each in group) >= 3 * GROUP_PIXELS:
            yield group
            group = []
    if group:
        yield group


def _usable_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    if device.type not in ("cpu", "cuda"):
        raise UserError(f"detlight has kernels for cpu and cuda, not for {device.type}")
    return device


def _pixels(image: Any, pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    if isinstance(image, str | os.PathLike):
        return read_image(os.fspath(image), pixel_range=pixel_range)
    if isinstance(image, Image.Image):
        return rgb_pixels(image, pixel_range)
    if isinstance(image, Tensor) and image.ndim == 3:
        image = image.detach().movedim(0, -1).cpu().numpy()
    if not isinstance(image, np.ndarray) or image.ndim != 3 or image.shape[2] != 3 or image.size == 0:
        raise UserError("an image must be a path, a PIL image, an [H, W, 3] RGB array or a [3, H, W] tensor")
    if image.dtype.kind == "f" and image.min() >= 0 and image.max() <= 1:
        image = (image * 255).round().astype(np.uint8)
    if image.dtype != np.uint8:
        raise UserError(f"an image must be uint8, or floating point from 0 to 1; this {image.dtype} one is neither")
    return np.ascontiguousarray(image)
