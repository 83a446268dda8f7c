"""Intervals that allow for looking more than once: at each value of a sweep, and at each verdict of a study."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from detlight.studies.analysis.intervals import TAIL, Contrast

DRAWS = 20_000  # which gives the width of an interval to about 0.4%


@dataclass(frozen=True)
class Difference:
    """A mean difference with its interval, and the standard errors behind that."""

    mean: float
    low: float
    high: float
    image_error: float
    seed_error: float | None  # with one seed there is none


@dataclass(frozen=True)
class Contest:
    """One variant at its best value against another at its best. Without a sweep, each has one value.

    The best of several values looks better than it is. So the lower bound allows for each of the variant's values, and
    the upper bound for each of the other's.
    """

    contrasts: Sequence[Sequence[Contrast]]  # [the variant's values][the other's values]
    tries: int = 1  # among how many these were chosen by some other figure

    @property
    def best(self) -> tuple[int, int]:
        means = np.array([[each.mean for each in row] for row in self.contrasts])
        return int(means[:, 0].argmax()), int(means[0].argmin())

    @property
    def chosen(self) -> Contrast:
        row, column = self.best
        return self.contrasts[row][column]

    def tails(self, tail: float) -> tuple[float, float]:
        """The share of `tail` for each contrast's lower bound, and for its upper bound."""
        rows, columns = len(self.contrasts), len(self.contrasts[0])
        return min(tail / (rows * self.tries), TAIL), min(tail / (columns * self.tries), TAIL)

    def difference(self, tail: float = TAIL) -> Difference:
        below, above = self.tails(tail)
        lows = np.array([[each.mean - each.half_width(below) for each in row] for row in self.contrasts])
        highs = np.array([[each.mean + each.half_width(above) for each in row] for row in self.contrasts])
        chosen = self.chosen
        bounds = float(lows.max(axis=0).min()), float(highs.min(axis=1).max())
        seed_error = chosen.seeds.value**0.5 if chosen.seeds else None
        return Difference(chosen.mean, *bounds, chosen.images.value**0.5, seed_error)


def joint_tail(contests: Sequence[Contest]) -> float:
    """The tail at which all these intervals hold together 95 times in 100.

    As in Dunnett's test, it is larger than Bonferroni's where the differences share their noise.
    """
    contests = [each for each in contests if each.chosen.seeds and each.chosen.half_width()]  # others cannot err
    if len(contests) < 2:
        return TAIL
    contrasts: list[Contrast] = []
    sides = []  # for each bound: its sign, its rows in `contrasts`, and by how much it divides the tail
    for contest in contests:
        row, column = contest.best
        for sign, rivals in ((1, [each[column] for each in contest.contrasts]), (-1, contest.contrasts[row])):
            contrasts += [each for each in rivals if each not in contrasts]
            sides.append((sign, [contrasts.index(each) for each in rivals], len(rivals) * contest.tries))
    errors = _draw_errors(contrasts)
    extremes: dict[int, NDArray[np.float32]] = {}
    for sign, rows, divisor in sides:
        extremes[divisor] = np.maximum(extremes.get(divisor, 0), (sign * errors[rows]).max(axis=0))
    smallest = np.min([divisor * ndtr(-extreme) for divisor, extreme in extremes.items()], axis=0)
    return float(np.clip(np.quantile(smallest, 2 * TAIL), TAIL / len(contests), TAIL))


def _draw_errors(contrasts: Sequence[Contrast]) -> NDArray[np.float32]:
    """[contrasts, DRAWS] standard normal errors. Training noise is taken as independent, to be on the safe side."""
    resampled = np.stack([each.resampled for each in contrasts])
    covariance = resampled @ resampled.T / resampled.shape[1] + np.diag([each.training_variance for each in contrasts])
    deviations = np.sqrt(covariance.diagonal()).clip(min=np.finfo(np.float32).tiny)
    values, vectors = np.linalg.eigh(covariance / np.outer(deviations, deviations))
    return (vectors * np.sqrt(values.clip(min=0)) @ vectors.T).astype(np.float32) @ _normals(len(contrasts))


@cache
def _normals(rows: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((rows, DRAWS), np.float32)
