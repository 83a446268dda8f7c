"""`detlight.load`: images in, detections out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from detlight.annotations import Annotations
from detlight.data.images import read_image, resize_image, rgb_pixels
from detlight.data.pixels import FULL_RANGE, PixelRange
from detlight.data.selective_search import SelectiveSearch, selective_search
from detlight.data.settings import ImageSize
from detlight.errors import UserError
from detlight.inference.caps import automatic_caps, caps_for
from detlight.models.checkpoints import read_checkpoint, rebuild
from detlight.models.compression import compress_head
from detlight.models.detector import Detector
from detlight.models.fast import accelerate, fix_weights
from detlight.structures import Batch

ImageLike = str | os.PathLike[str] | np.ndarray | Tensor | Image.Image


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
    size: ImageSize
    category_ids: tuple[int | str, ...]
    search: SelectiveSearch | None = None  # for a detector without an RPN
    best_threshold: float | None = None  # the score with the best F1 in validation
    automatic_caps: Sequence[str] = ()  # those that rise with the data
    pixel_range: PixelRange | None = None  # of 16-bit images, from the training data

    def raise_caps(self, annotations: Annotations) -> None:
        """Allow as many proposals and detections as this data calls for, where the user has set no number."""
        for key, cap in caps_for(annotations).items():
            part, _, name = key.partition(".")
            if key in self.automatic_caps:
                setattr(owner := getattr(self.detector, part), name, max(cap, getattr(owner, name)))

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
            return [self._detect(_pixels(image, self.pixel_range)) for image in images]  # type: ignore[union-attr]
        return self._detect(_pixels(images, self.pixel_range))

    def required_search(self) -> SelectiveSearch:
        if self.search is None:
            raise UserError("this model has no RPN, and was trained on proposals that it cannot make for new images")
        return self.search

    def _detect(self, pixels: NDArray[np.uint8]) -> Prediction:
        resized = resize_image(pixels, self.size.short_side, self.size.long_side)
        target = {"original_size": torch.tensor(pixels.shape[:2]), "seed": torch.tensor(0)}
        if self.detector.rpn is None:
            scale = torch.tensor([resized.shape[1] / pixels.shape[1], resized.shape[0] / pixels.shape[0]]).tile(2)
            target["proposals"] = torch.from_numpy(selective_search(pixels, self.required_search())) * scale
        batch = Batch.from_lists([torch.tensor(resized).permute(2, 0, 1)], [target])
        [found] = self.detector.predict(batch.to(self.device)).to("cpu").to_lists()
        return Prediction(names=[self.classes[label - 1] for label in found["labels"].tolist()], **found)


@torch.inference_mode(False)  # finding the short cuts needs a graph
def load(
    checkpoint: str | os.PathLike[str],
    device: str | torch.device | None = None,
    svd: Sequence[int] | None = None,
    trust_code: bool = False,
    fast: bool = True,
    **postprocess: Any,
) -> Predictor:
    """The predictor in a checkpoint, on a GPU if there is one.

    `svd` gives a rank for each hidden layer of the box head. `trust_code` allows importing the classes that the
    checkpoint names, if they are not detlight's. `fast=False` gives the plain model, without short cuts. Further
    keywords replace keys of `model.postprocess`, such as `nms="gaussian"` or `voting=True`.
    """
    description = read_checkpoint(os.fspath(checkpoint))["detlight"]
    detector = rebuild(description, trust_code, **postprocess).to(_usable_device(device))
    if svd is not None and detector.head is not None:
        compress_head(detector.head, svd)
    detector.requires_grad_(False)
    if fast:
        accelerate(detector)
        fix_weights(detector)
    search = description["search"] and SelectiveSearch(**description["search"])
    caps = [key for key in automatic_caps(description) if key.removeprefix("postprocess.") not in postprocess]
    size, category_ids = ImageSize(**description["size"]), tuple(description["category_ids"])
    pixel_range = FULL_RANGE if description["version"] == 1 else description.get("pixel_range")
    return Predictor(detector, size, category_ids, search, description.get("best_threshold"), caps, pixel_range)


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
