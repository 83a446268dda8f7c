"""How often `compare`'s interval covers a known difference in AP, for simulated detectors and the real evaluator.

python -m benchmarks.intervals
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from detlight.annotations import Annotations, DetectionTable, offsets_of
from detlight.metrics.matching import Matches, match
from detlight.metrics.protocols import PROTOCOLS
from detlight.reports.tables import Cell, print_table
from detlight.studies.analysis.intervals import contrast
from detlight.studies.analysis.multiplicity import Contest, Difference
from detlight.studies.analysis.resampling import draw_images, resample_ap

OBJECTS, SIDE = 4, 40  # on each image, and in pixels


@dataclass(frozen=True)
class World:
    """Two detectors whose edges are off by a Gaussian error. Each noise is a standard deviation of its logarithm."""

    gain: float = 0.0  # by how much the second is more exact
    seed_noise: float = 0.05  # a run is lucky or not
    image_noise: float = 0.3  # an image suits a variant or not, in all of its runs
    images: int = 60
    seeds: int = 3

    def matches(self, random: Generator, images: int, seeds: int) -> list[list[Matches]]:
        """For both variants and each seed, on a new test set."""
        count = images * OBJECTS
        corners = 100.0 * np.tile(np.arange(OBJECTS), images)[:, None]
        boxes, classes = corners + np.array([0, 0, SIDE, SIDE]), random.integers(0, 2, count, np.int32)
        ids, none = np.arange(images), np.zeros(count, bool)
        sizes, offsets = np.full((images, 2), 100 * OBJECTS, np.int32), offsets_of([OBJECTS] * images)
        areas = np.full(count, SIDE**2.0)
        truth = Annotations(("a", "b"), (1, 2), ids, ids.astype(str), sizes, offsets, boxes, classes, areas, none, none)
        hardness, shared_luck = random.normal(0, 0.3, images), random.normal(0, self.seed_noise, seeds)

        def run(log_errors: np.ndarray) -> Matches:
            errors = random.normal(size=(count, 4)) * 2.5 * np.exp(log_errors).repeat(OBJECTS)[:, None]
            scores = random.normal(size=count) - abs(errors).mean(axis=1) / 2
            return match(truth, DetectionTable(truth.image_indices, classes, boxes + errors, scores), PROTOCOLS["coco"])

        suitabilities = [hardness + random.normal(0, self.image_noise, images) - gain for gain in (0, self.gain)]
        return [[run(own + luck + random.normal(0, self.seed_noise)) for luck in shared_luck] for own in suitabilities]

    def interval(self, random: Generator, samples: int) -> Difference:
        counts = draw_images(self.images, samples)
        baseline, variant = (
            np.stack([resample_ap(run, counts).mean(axis=(0, 1)) for run in runs])
            for runs in self.matches(random, self.images, self.seeds)
        )
        return Contest([[contrast(variant, baseline, paired=True, images=self.images)]]).difference()

    def true_difference(self, random: Generator, runs: int) -> float:
        """The mean over many runs, each with a large test set of its own."""
        if not self.gain:
            return 0.0
        once = np.ones((500, 1), np.int16)
        scores = [[resample_ap(run, once).mean() for (run,) in self.matches(random, 500, 1)] for _ in range(runs)]
        return float(np.diff(scores).mean())

    def coverage(self, trials: int, samples: int) -> tuple[float, float]:
        """The true difference, and the share of intervals that hold it."""
        random = np.random.default_rng(0)
        truth = self.true_difference(random, 2 * trials)
        intervals = [self.interval(random, samples) for _ in range(trials)]
        return truth, float(np.mean([each.low <= truth <= each.high for each in intervals]))


def main() -> None:
    noises = {"mostly seeds": (0.15, 0.0), "both": (0.05, 0.3), "mostly images": (0.0, 0.6)}
    rows: list[list[Cell]] = [
        [name, seeds, *World(gain, *noise, seeds=seeds).coverage(trials=400, samples=50)]
        for name, noise in noises.items()
        for seeds, gain in ((2, 0.1), (3, 0.0), (3, 0.1))
    ]
    print_table("400 studies each, on 60 images", ["noise", "seeds", "true difference", "covered"], rows)


if __name__ == "__main__":
    main()
