"""How sure a difference in AP is, given that other seeds and other test images would have given another.

A run's figure comes as one row of samples: its value on the test set, then on each bootstrap sample of the images.
All runs share those samples, so that what is common to them, such as a hard image, cancels in a difference.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from detlight.metrics.curves import trace_curves
from detlight.metrics.matching import Matches

QUANTILE = 0.975
Samples = NDArray[np.float64]  # [runs, 1 + bootstrap samples]


@dataclass(frozen=True)
class Difference:
    """A mean difference with its 95% interval, and the standard errors behind that."""

    mean: float
    low: float
    high: float
    image_error: float
    seed_error: float | None  # with one seed there is none, and the interval covers only the choice of images

    @property
    def clear(self) -> bool:
        return self.seed_error is not None and not self.low <= 0 <= self.high


def draw_images(images: int, samples: int) -> NDArray[np.int32]:
    """[1 + samples, images] how often each image counts: once in the first row, and then as drawn with replacement."""
    drawn = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), samples)
    return np.vstack([np.ones(images), drawn]).astype(np.int32)


def resample_ap(matches: Matches, image_counts: NDArray[np.int32]) -> NDArray[np.float64]:
    """[rows of `image_counts`, thresholds] AP over all sizes of object; NaN for a sample without any object."""
    all_sizes = replace(matches, outcomes=matches.outcomes[:, :1].copy(), counted=matches.counted[:, :1])
    by_class = np.stack([trace_curves(all_sizes, counts).average_precision[:, 0] for counts in image_counts])
    return np.ma.masked_invalid(by_class).mean(axis=1).filled(np.nan)


def difference(variant: Samples, baseline: Samples, paired: bool, images: int) -> Difference:
    """The mean of `variant` less that of `baseline`. If `paired`, their rows are of the same seeds."""
    groups = [variant - baseline] if paired else [variant, -baseline]
    groups = [group[:, np.isfinite(variant[0])] for group in groups]
    means = np.sum([group.mean(axis=0) for group in groups], axis=0)
    image_variance = means[1:].var(ddof=1)
    judged = min(map(len, groups)) > 1
    parts = []  # each a variance of the mean, and its degrees of freedom
    for group in groups if judged else ():
        parts.append((group[:, 0].var(ddof=1) / len(group), len(group) - 1))
        # Luck of one run on one image shows both between the seeds and between the samples. It must count once.
        image_variance -= group[:, 1:].var(axis=1, ddof=1).sum() / (len(group) * (len(group) - 1))
        image_variance += group[:, 1:].mean(axis=0).var(ddof=1) / (len(group) - 1)
    seed_error = float(np.sqrt(sum(variance for variance, _ in parts))) if judged else None
    # The bootstrap's variance is that of a population, too small by a factor of (images - 1) / images.
    freedom = max(images - 1, 1)
    image_variance = max(image_variance, 0) * images / freedom
    mean, margin = float(means[0]), _margin(*np.transpose([*parts, (image_variance, freedom)]))
    return Difference(mean, mean - margin, mean + margin, float(np.sqrt(image_variance)), seed_error)


def _margin(variances: np.ndarray, freedoms: np.ndarray) -> float:
    """Half of the interval. With few seeds Satterthwaite's is too short and Banerjee's too long; this lies midway."""
    if (total := variances.sum()) == 0:
        return 0.0
    satterthwaite = stdtrit(1 / ((variances / total) ** 2 / freedoms).sum(), QUANTILE) * np.sqrt(total)
    banerjee = np.sqrt((stdtrit(freedoms, QUANTILE) ** 2 * variances).sum())
    return float(satterthwaite + banerjee) / 2
