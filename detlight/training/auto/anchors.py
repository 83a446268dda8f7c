"""Anchors that fit a data set's boxes."""

import numpy as np

SIZES_PER_LEVEL = 2


def fit_anchor_sizes(sides: np.ndarray, strides: list[int]) -> list[list[int]]:
    """Evenly spaced in their logarithm over nearly all of `sides`, the square roots of the boxes' areas."""
    count = SIZES_PER_LEVEL * len(strides) + (len(strides) == 1)
    low, high = np.log(np.quantile(sides, [0.01, 0.99]))
    spare = max(0.0, np.log(1.15) * count - (high - low)) / 2  # boxes of one size still get distinct anchors
    edges = np.linspace(low - spare, high + spare, count + 1)
    return np.exp((edges[:-1] + edges[1:]) / 2).round().clip(min=2).astype(int).reshape(len(strides), -1).tolist()


def fit_aspect_ratios(ratios: np.ndarray) -> list[float]:
    """Height over width: one for each factor of two that the boxes span, and at least three."""
    low, high = np.log2(np.quantile(ratios, [0.02, 0.98]))
    count = int(np.clip(round(high - low), 3, 5))
    spare = max(0.0, 0.5 * count - (high - low)) / 2
    edges = np.linspace(low - spare, high + spare, count + 1)
    return np.exp2((edges[:-1] + edges[1:]) / 2).round(2).clip(min=0.01).tolist()
