"""A comparison of variants, and the differences between them."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import Annotations
from detlight.studies.analysis.intervals import Contrast, Samples, contrast
from detlight.studies.analysis.multiplicity import Contest, Difference
from detlight.studies.analysis.quantities import PAIRED_IOU, Quantity
from detlight.studies.analysis.resampling import Counts
from detlight.studies.analysis.results import Result, Variant, at_its_best, candidates


@dataclass(frozen=True, eq=False)
class Comparison:
    name: str
    results: list[Variant]  # the first is the baseline
    unfinished: dict[str, dict[int, str]]  # the variants without any run: by seed, why
    data: str
    ground_truth: Annotations
    counts: Counts
    cap: int  # of the detections per image and class
    angle: float  # of the test images, in all but the figures by angle
    angles: list[float]  # at which every run was tested
    metrics: list[str]  # that the tables show
    margin: float  # a smaller difference in AP counts as equal
    scope: str | None  # what the verdicts cover
    pictures: bool  # whether the data's images may be drawn
    notes: list[str]
    _contrasts: dict[tuple[Result, Result, Quantity], Contrast | None] = field(default_factory=dict, init=False)

    @property
    def images(self) -> int:
        return len(self.counts)

    @property
    def description(self) -> str:
        rotated = f", rotated by {self.angle:g}°" if self.angle else ""
        cap = f"with up to {self.cap:,} detections per image and class"
        return f"Final weights on {self.images:,} images of {self.data}{rotated}, {cap}."

    @property
    def intervals(self) -> str:
        one_seed = any(len(result.runs) == 1 for result in self.results)
        return "95% intervals" + (" (one seed: images only)" if one_seed else "")

    @cached_property
    def points(self) -> list[Result]:
        return [point for variant in self.results for point in variant.points]

    def reuses(self) -> list[tuple[Variant, Variant]]:
        """Each test-time variant with the one whose weights it has, at that point, unless it is the baseline."""
        others = self.results[1:]
        return [
            (each, replace(at_its_best(other.name, [point], other.key), failed=other.failed))
            for each in others
            for other in others
            for point in other.points
            if point.name == each.source
        ]

    def difference(self, variant: Variant, quantity: Quantity, other: Variant | None = None) -> Difference | None:
        contest = self.contest(variant, quantity, other)
        return contest.difference() if contest else None

    def against_best(self, point: Result) -> Difference | None:
        """The AP of one point of a sweep less that of the baseline's best point, allowing for no choice."""
        found = self._contrast(point, self.results[0].best, "AP")
        return Contest([[found]]).difference() if found else None

    def contest(self, variant: Variant, quantity: Quantity, other: Variant | None = None) -> Contest | None:
        """Against the baseline, or against `other`; None if there is nothing to measure, such as no small object."""
        other = other or self.results[0]
        own, rivals = candidates(variant.points), candidates(other.points)
        if other.key and other not in self.results:  # one point of a sweep, which came with the variant's best
            own, tries = [variant.best], len(own)
        elif quantity in ("AP", self.angle):
            quantity, tries = "AP", 1
        else:
            own, rivals, tries = [variant.best], [other.best], len(own) * len(rivals)
        grid = [[found for rival in rivals if (found := self._contrast(each, rival, quantity))] for each in own]
        return Contest(grid, tries) if grid[0] else None

    def _contrast(self, result: Result, other: Result, quantity: Quantity) -> Contrast | None:
        def samples(each: Result) -> Samples:
            return self._paired_ious(each, other) if quantity == PAIRED_IOU else each.samples(quantity)

        if (key := (result, other, quantity)) not in self._contrasts:
            own = samples(result)
            theirs = np.zeros_like(own) if quantity == PAIRED_IOU else samples(other)
            paired = quantity == PAIRED_IOU or result.seeds == other.seeds
            pool = [each for each in map(samples, self._pool(result, other)) if np.isfinite(each[:, 0]).all()]
            defined = len(own) and np.isfinite(own[:, 0]).all()
            self._contrasts[key] = contrast(own, theirs, paired, self.images, pool) if defined else None
        return self._contrasts[key]

    def _pool(self, result: Result, other: Result) -> list[Result]:
        """The other trainings whose seeds tell of the noise between these two."""
        weights = result.source or result.name
        if result.seeds != other.seeds or weights == (other.source or other.name):
            return []
        trained = [each for each in self.points if each.source is None and each.name != weights]
        return [each for each in trained if each.seeds == result.seeds and not each.collapsed]

    def _paired_ious(self, result: Result, other: Result) -> Samples:
        """For each seed that both have, the mean difference in IoU on the objects that both of its runs find."""
        theirs = {run.seed: run.object_ious for run in other.runs}
        rows = [run.object_ious - theirs[run.seed] for run in result.runs if run.seed in theirs]
        changes = np.reshape(rows, (len(rows), len(self.ground_truth.boxes)))
        sums, objects = (self._resample_sums(each) for each in (np.nan_to_num(changes), np.isfinite(changes)))
        return sums / np.where(objects, objects, np.nan)

    def _resample_sums(self, by_object: np.ndarray) -> NDArray[np.float64]:
        totals = np.pad(by_object.cumsum(axis=1, dtype=float), ((0, 0), (1, 0)))
        return np.diff(totals[:, self.ground_truth.offsets]) @ self._weights

    @cached_property
    def _weights(self) -> NDArray[np.float64]:
        return self.counts.astype(float)
