"""Turning decoded samples into 8-bit RGB without losing what they show: 16-bit ranges, and transparency."""

from collections.abc import Sequence

import cv2
import numpy as np

PixelRange = tuple[int, int]  # the 16-bit values that become black and white
FULL_RANGE = (0, 65_535)
LEAST_CONTRAST = 1 / 16  # the share of a common range that an image must span
HIDDEN_SHARE = 0.1  # of what is opaque; past this, the colours alone do not show the picture


def to_rgb(samples: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """uint8 or uint16 [H, W, C] grey or RGB, each with or without alpha -> uint8 [H, W, 3]."""
    colors = _colors(samples)
    if samples.dtype == np.uint16:
        if pixel_range is None or colors.min() >= pixel_range[1] or colors.max() <= pixel_range[0]:
            pixel_range = _usual(own_range(samples))
        low, high = pixel_range
        colors = ((np.arange(65_536) - low) * 256 // (high - low + 1)).clip(0, 255).astype(np.uint8)[colors]
    if colors.shape[2] < samples.shape[2]:
        colors = _flattened(colors, (samples[..., -1] >> 8 * (samples.itemsize - 1)).astype(np.uint8))
    return np.repeat(colors, 3, axis=2) if colors.shape[2] == 1 else colors


def own_range(samples: np.ndarray) -> PixelRange:
    """The values that a 16-bit image uses, apart from single hot pixels and borders that mean "no data"."""
    values = cv2.medianBlur(np.ascontiguousarray(_colors(samples)), 3)
    if values.min() == values.max():
        values = _colors(samples)
    low, high = int(values.min()), int(values.max())
    measured = values[(values > FULL_RANGE[0]) & (values < FULL_RANGE[1])]
    if measured.size and 0 < (span := int(np.ptp(measured))) < LEAST_CONTRAST * (high - low):
        return max(low, int(measured.min()) - span // 8), min(high, int(measured.max()) + span // 8)
    return low, high


def common_range(ranges: Sequence[PixelRange]) -> PixelRange | None:
    """One range for all these images, or None if it would leave some nearly flat, so that each needs its own."""
    if not ranges:
        return None
    lows, highs = np.array(ranges).T
    low, high = _usual((int(lows.min()), int(highs.max())))
    return (low, high) if np.quantile(highs - lows, 0.1) >= LEAST_CONTRAST * (high - low) else None


def _usual(used: PixelRange) -> PixelRange:
    """All of 8 or 16 bits if a good part of that is used, so that an ordinary picture keeps its brightness."""
    for limit in (255, FULL_RANGE[1]):
        if used[1] <= limit and used[1] - used[0] >= limit / 4:
            return 0, limit
    return used if used[0] < used[1] else FULL_RANGE


def _colors(samples: np.ndarray) -> np.ndarray:
    return samples[..., : 1 if samples.shape[2] < 3 else 3]


def _flattened(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Alpha is dropped, unless it is what shows the picture, as with black ink on transparent black."""
    least, most, place, _ = cv2.minMaxLoc(alpha)
    if least == most:
        return colors
    hidden = colors[place[::-1]].astype(np.float64)
    opacity = alpha - np.uint8(least)
    alike = cv2.inRange(np.ascontiguousarray(colors), hidden - 2, hidden + 2)
    if opacity[alike > 0].sum() <= HIDDEN_SHARE * opacity.sum():
        return colors
    paper, cover = 255 if hidden.mean() < 128 else 0, alpha[..., None].astype(np.uint16)
    return ((colors * cover + paper * (255 - cover) + 127) // 255).astype(np.uint8)
