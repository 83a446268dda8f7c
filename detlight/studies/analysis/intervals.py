"""How sure one difference is, given that other seeds and other test images would have given another.

A run's figure is one row of samples: its value on the test set, then on each bootstrap sample of the images. All runs
share those samples, so that what is common to them, such as a hard image, cancels in a difference.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

TAIL = 0.025  # to either side of a 95% interval
MOST_BORROWED = 4  # degrees of freedom; more gives false verdicts when one variant is noisier than the rest
SAFEGUARD = 10  # a variant's own seeds, at a tail this much smaller, limit the harm of a noisy variant in the pool

Samples = NDArray[np.float64]  # [runs, 1 + bootstrap samples]


@dataclass(frozen=True)
class Variance:
    """An estimate of the variance of a mean."""

    value: float
    freedom: float


@dataclass(frozen=True, eq=False)
class Contrast:
    """The difference between two means over seeds, and the noise in it."""

    mean: float
    resampled: NDArray[np.float64]  # [bootstrap samples] less their mean
    bootstrap: Variance
    interaction: float  # the run-by-image variance, which is part of both `bootstrap` and `seeds`
    seeds: Variance | None  # with one seed there is none, and an interval covers only the choice of images
    others: Variance | None = None  # what the other variants' seeds lead one to expect of `seeds`

    @property
    def images(self) -> Variance:
        return replace(self.bootstrap, value=max(self.bootstrap.value - self.interaction, 0.0))

    @property
    def pooled(self) -> Variance | None:
        """The other variants can raise the seed variance but never lower it, and count less where it exceeds theirs."""
        own, others = self.seeds, self.others
        if own is None or others is None or others.value == 0:
            return own
        borrowed = min(others.freedom, MOST_BORROWED) * others.value / max(others.value, own.value)
        mixed = (own.freedom * own.value + borrowed * others.value) / (own.freedom + borrowed)
        return Variance(max(own.value, mixed), own.freedom + borrowed)

    @property
    def training_variance(self) -> float:
        """The part of the seed variance that the bootstrap does not see."""
        return max(self.pooled.value - self.interaction, 0.0) if self.pooled else 0.0

    def half_width(self, tail: float = TAIL) -> float:
        """The true difference lies this far above `mean`, or this far below, each with a probability of `tail`."""
        floor = _half_width([self.bootstrap], tail)  # seeds that happen to agree do not make the images surer
        if self.seeds is None or self.pooled is None:
            return floor
        own = _half_width([self.seeds, self.images], tail / SAFEGUARD)
        return max(floor, min(own, _half_width([self.pooled, self.images], tail)))

    def enlarged(self, seeds: float, images: float) -> Self:
        """As it would be with this many times the seeds and the images."""
        assert self.seeds is not None
        interaction = self.interaction / (seeds * images)
        bootstrap = Variance(self.images.value / images + interaction, self.bootstrap.freedom)
        own = Variance(self.training_variance / seeds + interaction, (self.seeds.freedom + 1) * seeds - 1)
        others = self.others and Variance(own.value, self.others.freedom * own.freedom / self.seeds.freedom)
        return replace(self, bootstrap=bootstrap, interaction=interaction, seeds=own, others=others)


def contrast(variant: Samples, baseline: Samples, paired: bool, images: int, pool: Sequence[Samples] = ()) -> Contrast:
    """The mean of `variant` less that of `baseline`. If `paired`, their rows are of the same seeds.

    `pool` holds other variants that were trained on those seeds, the baseline included.
    """
    groups = [variant - baseline] if paired else [variant, -baseline]
    means = np.sum([group.mean(axis=0) for group in groups], axis=0)
    defined = np.isfinite(means)  # a sample may have no object of a rare class
    resampled = np.where(defined[1:], means[1:] - means[defined][1:].mean(), 0)
    # The bootstrap's variance is that of a population, too small by a factor of (images - 1) / images.
    freedoms, unbias = (max(images - 1, 1), defined.sum() - 2), images / max(images - 1, 1)
    bootstrap = Variance(unbias * float(resampled @ resampled) / freedoms[1], 1 / sum(1 / each for each in freedoms))
    if min(map(len, groups)) == 1:
        return Contrast(float(means[0]), resampled, bootstrap, 0.0, None)

    variances, interactions = np.transpose([_seed_variances(group[:, defined]) for group in groups])
    parts = [Variance(value, len(group) - 1) for value, group in zip(variances, groups, strict=True)]
    # For two groups of few seeds, Satterthwaite's degrees of freedom are too many and the smaller group's too few.
    seeds = Variance(float(variances.sum()), (_satterthwaite(parts) + min(part.freedom for part in parts)) / 2)
    interaction = float(interactions.sum())
    others = _expected(np.stack(pool)[..., defined], interaction) if paired and len(pool) > 1 else None
    return Contrast(float(means[0]), resampled, bootstrap, unbias * interaction, seeds, others)


def _seed_variances(samples: NDArray[np.float64]) -> tuple[float, float]:
    """Of the mean over the seeds in [..., seeds, samples]: its variance, and the run-by-image part of that."""
    seeds = samples.shape[-2]
    deviations = samples - samples.mean(axis=-2, keepdims=True)
    sums = (deviations[..., 0] ** 2).sum(), deviations[..., 1:].var(axis=-1, ddof=1).sum()
    return float(sums[0]) / (seeds * (seeds - 1)), float(sums[1]) / (seeds * (seeds - 1))


def _expected(pool: NDArray[np.float64], interaction: float) -> Variance | None:
    """Variants share the ratio of seed variance to interaction, so a pair of similar variants keeps its small noise."""
    variants, seeds, _ = pool.shape
    variance, shared = _seed_variances(pool - pool.mean(axis=0))
    return Variance(variance / shared * interaction, (variants - 1) * (seeds - 1)) if shared > 0 else None


def _satterthwaite(parts: Sequence[Variance]) -> float:
    total = sum(part.value for part in parts)
    return 1 / sum((part.value / total) ** 2 / part.freedom for part in parts) if total else parts[0].freedom


def _half_width(parts: Sequence[Variance], tail: float) -> float:
    """With few seeds Satterthwaite's interval is too short and Banerjee's too long; this lies midway."""
    satterthwaite = -stdtrit(_satterthwaite(parts), tail) * sum(part.value for part in parts) ** 0.5
    banerjee = sum(stdtrit(part.freedom, tail) ** 2 * part.value for part in parts) ** 0.5
    return float(satterthwaite + banerjee) / 2
