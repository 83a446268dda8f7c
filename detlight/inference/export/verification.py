"""Running an exported file beside the checkpoint. A trace can fix a size or drop a branch without a word."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlight.data.images import resize_image, resize_to
from detlight.errors import UserError
from detlight.geometry import box_sizes
from detlight.inference.export.files import Run, cause_of
from detlight.inference.export.graph import batch_of
from detlight.inference.predictor import Predictor
from detlight.structures import Detections, pad_images

TOLERANCE = 0.005  # of a score, and of an edge or a sigma as a share of the box's side
MOST_UNMATCHED = 0.02  # rounding can tip a box over a threshold, and NMS then keeps another
NOT_WRITTEN = "nothing was written, since the exported model"


class Case(NamedTuple):
    images: Tensor  # uint8 [B, H, W, 3]
    expected: Detections


class Agreement(NamedTuple):
    detections: int  # the checkpoint's
    matched: int
    largest_shift: float  # of a matched edge, in pixels


def make_cases(predictor: Predictor, images: Sequence[NDArray[np.uint8]]) -> list[Case]:
    """Batches of 1 to 3: as they are, upright, as a narrow strip, and so large that they are shrunk by area."""
    first, short = images[0], predictor.size.short_side
    shapes = [
        first.shape[:2],
        (short * 9 // 8, short * 5 // 7),
        (short // 3 + 1, short * 3),
        (short * 7 // 3, short * 3),
    ]
    batches = [[image] for image in images]
    for count, shape in zip((3, 2, 1, 2), shapes, strict=True):
        batches.append([resize_to(images[-1 - place % len(images)], *shape) for place in range(count)])
    return [_case(predictor, np.stack(batch)) for batch in batches]


def compare(run: Run, cases: Sequence[Case]) -> Agreement:
    shifts, counts = [], []
    for images, expected in cases:
        try:
            found = Detections(**run(images))
        except Exception as error:  # the runtimes share no narrower type
            raise UserError(
                f"{NOT_WRITTEN} fails on images of shape {list(images.shape)}: {cause_of(error)}"
            ) from error
        for ours, theirs in zip(expected.to_lists(), found.to_lists(), strict=True):
            shifts += _shifts_of_matches(ours, theirs)
            counts.append((len(ours["scores"]), len(theirs["scores"])))
    total, in_file = np.sum(counts, axis=0).tolist()
    if len(shifts) < (1 - MOST_UNMATCHED) * max(total, in_file):
        raise UserError(
            f"{NOT_WRITTEN} gives {in_file:,} detections, of which {len(shifts):,} are among the checkpoint's {total:,}"
        )
    return Agreement(total, len(shifts), max(shifts, default=0.0))


def _case(predictor: Predictor, images: NDArray[np.uint8]) -> Case:
    """OpenCV's last bit depends on the processor, and may change which boxes NMS keeps. So both get the same pixels."""
    size, pixels = predictor.size, torch.from_numpy(images)
    batch = batch_of(pixels, size)
    resized = [torch.tensor(resize_image(image, size.short_side, size.long_side)).permute(2, 0, 1) for image in images]
    if (pad_images(resized).int() - batch.images).abs().max() > 1:
        raise UserError(f"the exported resizing differs from OpenCV's for an image of {images.shape[1:3]} pixels")
    return Case(pixels, predictor.predict(batch))


def _shifts_of_matches(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> list[float]:
    gaps = {name: (rows[:, None] - theirs[name]).abs() for name, rows in ours.items()}
    reach = TOLERANCE * box_sizes(ours["boxes"]).clamp(min=1).tile(2)[:, None]
    same = (gaps["labels"] == 0) & (gaps["scores"] <= TOLERANCE)
    for name in gaps.keys() & {"boxes", "sigmas"}:
        same &= (gaps[name] <= reach).all(-1)
    return [float(row[fits].amax(-1).min()) for row, fits in zip(gaps["boxes"], same, strict=True) if fits.any()]
