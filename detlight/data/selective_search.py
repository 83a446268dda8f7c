"""Selective search (Uijlings et al., 2013): over-segment an image several ways, then merge alike neighbours."""

from ctypes import c_int32
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from detlight.errors import UserError
from detlight.native import plain_library

ALGORITHM_VERSION = 1  # raise it with any change to the proposals, so that cached ones are made again
COLOR_SPACES = {"hsv": cv2.COLOR_RGB2HSV_FULL, "lab": cv2.COLOR_RGB2Lab, "ycrcb": cv2.COLOR_RGB2YCrCb, "rgb": None}
SIMILARITIES = ("color", "texture", "size", "fill")
GRADIENT_STRENGTHS = (4, 16, 48)  # Sobel magnitudes that part a texture histogram's four bins


@dataclass(frozen=True)
class SelectiveSearch:
    """One hierarchy is built for each colour space, scale and strategy. Sizes are in pixels of the reduced image.

    Args:
        max_proposals: For each image.
        long_side: Larger images are reduced to this first.
        color_spaces: Any of hsv, lab, rgb and ycrcb.
        scales: Felzenszwalb's k. A higher one gives larger segments.
        sigma: Smoothing before segmentation.
        min_segment: Smaller segments join a neighbour.
        strategies: The similarities that each hierarchy adds up.
        min_side: Narrower boxes are dropped.
    """

    max_proposals: int = 2000
    long_side: int = 256
    color_spaces: tuple[str, ...] = ("hsv", "lab")
    scales: tuple[float, ...] = (25.0,)
    sigma: float = 0.8
    min_segment: int = 20
    strategies: tuple[str, ...] = ("color+texture+size+fill", "texture+size+fill", "color+fill", "fill")
    min_side: int = 6

    def __post_init__(self) -> None:
        if not (self.color_spaces and self.scales and self.strategies):
            raise UserError("selective search needs at least one colour space, one scale and one strategy")
        if min(self.max_proposals, self.long_side, *self.scales) <= 0:
            raise UserError("selective search: max_proposals, long_side and scales must be positive")
        if min(self.sigma, self.min_segment, self.min_side) < 0:
            raise UserError("selective search: sigma, min_segment and min_side cannot be negative")
        for names, known in (self.color_spaces, COLOR_SPACES), ("+".join(self.strategies).split("+"), SIMILARITIES):
            if unknown := [name for name in names if name not in known]:
                raise UserError(f"selective search: {unknown[0]!r} is not one of {', '.join(known)}")


def selective_search(image: NDArray[np.uint8], settings: SelectiveSearch | None = None) -> NDArray[np.float32]:
    """[P, 4] xyxy proposals for an [H, W, 3] RGB image, likeliest first."""
    settings = settings or SelectiveSearch()
    size = np.array(image.shape[1::-1])
    reduced_size = np.maximum(1, np.round(size * min(1, settings.long_side / size.max()))).astype(int)
    reduced = cv2.resize(image, reduced_size.tolist(), interpolation=cv2.INTER_AREA)

    hierarchies: list[np.ndarray] = []
    for name in settings.color_spaces:
        conversion = COLOR_SPACES[name]
        colors = reduced if conversion is None else cv2.cvtColor(reduced, conversion)
        textures = texture_bins(colors)
        for scale in settings.scales:
            hierarchies.extend(group_segments(_segment(colors, scale, settings), colors, textures, settings.strategies))
    boxes = _rank(hierarchies, np.minimum(settings.min_side, reduced_size))[: settings.max_proposals]
    return (boxes * np.tile(size / reduced_size, 2)).astype(np.float32)


def _segment(colors: np.ndarray, scale: float, settings: SelectiveSearch) -> np.ndarray:
    try:
        from skimage.segmentation import felzenszwalb
    except ImportError as error:
        raise UserError("selective search needs scikit-image: pip install '.[rcnn]' in the checkout") from error
    return felzenszwalb(colors, scale=scale, sigma=settings.sigma, min_size=settings.min_segment)


def texture_bins(colors: np.ndarray) -> NDArray[np.uint8]:
    """For each pixel and channel, one of 32 bins: 8 directions of the smoothed gradient times 4 strengths."""
    smooth = cv2.GaussianBlur(colors.astype(np.float32), (0, 0), 1)
    strength, angle = cv2.cartToPolar(cv2.Sobel(smooth, cv2.CV_32F, 1, 0), cv2.Sobel(smooth, cv2.CV_32F, 0, 1))
    bins = ((angle * (4 / np.pi) + 0.5).astype(np.uint8) & 7) * 4
    for limit in GRADIENT_STRENGTHS:
        bins += strength > limit
    return bins


def group_segments(
    labels: np.ndarray, colors: np.ndarray, textures: np.ndarray, strategies: tuple[str, ...]
) -> np.ndarray:
    """[strategies, 2n - 1, 4]: the boxes of the n segments that `labels` numbers from 0, then of each union in turn."""
    count = int(labels.max()) + 1
    weights = np.array([[name in strategy.split("+") for name in SIMILARITIES] for strategy in strategies], np.float32)
    boxes = np.empty((len(strategies), 2 * count - 1, 4), np.int32)
    plain_library().group_segments(
        *map(c_int32, labels.shape),
        np.ascontiguousarray(labels, np.int32).ctypes,
        c_int32(count),
        np.ascontiguousarray(colors, np.uint8).ctypes,
        np.ascontiguousarray(textures, np.uint8).ctypes,
        c_int32(len(strategies)),
        weights.ctypes,
        boxes.ctypes,
    )
    return boxes


def _rank(hierarchies: list[np.ndarray], min_sides: np.ndarray) -> np.ndarray:
    """Distinct boxes by the paper's priority: depth below the top of the hierarchy times a random number."""
    boxes = np.concatenate(hierarchies)
    depths = np.concatenate([np.arange(len(hierarchy), 0, -1) for hierarchy in hierarchies])
    boxes = boxes[np.argsort(depths * np.random.default_rng(0).random(len(depths)))]
    boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= min_sides).all(axis=1)]
    _, firsts = np.unique(boxes.view("V16"), return_index=True)  # a row as one value sorts far faster than axis=0
    return boxes[np.sort(firsts)]
