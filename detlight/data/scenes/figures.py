"""The things in generated scenes. No two are alike, so a hidden tip cannot be inferred from the visible ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator


@dataclass(frozen=True)
class Kind:
    """A class of figures, drawn in a frame of its own that reaches from about -1 to 1."""

    name: str
    outline: Callable[[Generator], np.ndarray]
    pattern: Callable[[np.ndarray, np.ndarray], np.ndarray]  # x, y -> where the second colour shows
    colors: tuple[tuple[int, int, int], tuple[int, int, int]]


def _polar(angles: np.ndarray, radii: np.ndarray | float) -> np.ndarray:
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1)


def _rounded(corners: np.ndarray, cut: float = 0.25) -> np.ndarray:
    """Chaikin's corner cutting, twice."""
    for share in (cut, 0.25):
        step = share * (np.concatenate([corners[1:], corners[:1]]) - corners)
        corners = np.stack([corners + step, corners + step / share - step], axis=1).reshape(-1, 2)
    return corners


def _mirrored(upper_half: list[tuple[float, float]], random: Generator, jitter: float) -> np.ndarray:
    corners = np.array(upper_half + [(x, -y) for x, y in upper_half[-2:0:-1]])
    return corners + random.uniform(-jitter, jitter, corners.shape)


def _arrow(random: Generator) -> np.ndarray:
    tip, barb, tail = random.uniform([0.8, 0.6, -1.1], [1.15, 0.85, -0.7])
    half = [(tip, 0.0), (0.05, barb), (0.15, 0.3), (tail, 0.4), (tail + 0.25, 0.0)]
    return _rounded(_mirrored(half, random, 0.05), 0.06)


def _fish(random: Generator) -> np.ndarray:
    belly, tail, length = random.uniform([0.5, 0.5, 1.0], [0.66, 0.8, 1.25])
    half = [(1.15, 0.0), (0.8, 0.7 * belly), (0.35, belly), (-0.1, 0.8 * belly), (-0.55, 0.1), (-length, tail)]
    return _rounded(_mirrored([*half, (0.25 - length, 0.0)], random, 0.04), 0.2)


def _leaf(random: Generator) -> np.ndarray:
    half = [(1.15, 0.0), (0.7, 0.3), (0.4, 0.28), (0.55, 0.85), (0.1, 0.72), (-0.08, 0.48), (-0.45, 0.85)]
    corners = _mirrored([*half, (-0.62, 0.45), (-0.5, 0.12), (-0.9, 0.0)], random, 0.06)
    return _rounded(corners * random.uniform(0.88, 1.12, (len(corners), 1)), 0.12)


def _moon(random: Generator) -> np.ndarray:
    first, last, depth = random.uniform([0.75, 0.75, 0.45], [1.3, 1.3, 0.7])
    back = _polar(np.linspace(first, 2 * np.pi - last, 32), 1.0)
    along = np.linspace(0, 1, 18)[1:-1, None]
    hollow = back[-1] + along * (back[0] - back[-1]) - np.array([depth, 0]) * np.sin(np.pi * along) ** 0.8
    return np.concatenate([back, hollow]) + np.array([0.2, 0])


def _star(random: Generator) -> np.ndarray:
    radii = random.uniform([0.8, 0.42], [1.25, 0.55], (5, 2)).ravel()
    return _rounded(_polar((np.arange(10) + random.uniform(-0.2, 0.2, 10)) * np.pi / 5, radii), 0.12)


def _pebble(random: Generator) -> np.ndarray:
    return _rounded(_polar(np.arange(7) * 2 * np.pi / 7, random.uniform(0.85, 1.2, 7)))


def _scales_and_eye(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (np.sin(13 * (x + 0.6 * y * y)) > 0.45) & (x < 0.5) | (np.hypot(x - 0.68, y - 0.1) < 0.09)


def _veins(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (abs(y) < 0.05) | (np.sin(12 * (x - abs(y))) > 0.8)


KINDS = (
    Kind("arrow", _arrow, lambda x, y: np.sin(11 * (x + abs(y))) > 0.4, ((222, 52, 48), (255, 150, 125))),
    Kind("fish", _fish, _scales_and_eye, ((30, 120, 225), (165, 225, 255))),
    Kind("leaf", _leaf, _veins, ((40, 160, 65), (170, 230, 120))),
    Kind("moon", _moon, lambda x, y: np.sin(8 * x) * np.sin(8 * y) > 0.45, ((165, 85, 225), (230, 195, 255))),
    Kind("star", _star, lambda x, y: np.cos(12 * x) + np.cos(12 * y) > 1, ((252, 208, 40), (225, 130, 15))),
)
PEBBLE = Kind("pebble", _pebble, lambda x, y: np.sin(4 * x + 3 * y * y) > 0.7, ((150, 146, 140), (126, 122, 118)))
