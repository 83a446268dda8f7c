"""Studies with a known answer, judged by `compare`'s own code."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.random import Generator

from detlight.annotations import Annotations, DetectionTable, offsets_of
from detlight.metrics.matching import match
from detlight.metrics.protocols import PROTOCOLS
from detlight.studies.analysis.comparison import Comparison
from detlight.studies.analysis.resampling import Counts, mean_over_classes, resample_ap
from detlight.studies.analysis.results import Measured, Result, at_its_best

MARGIN = 0.005
ANGLE = 30.0
OBJECTS, CLASSES, SIDE = 4, 5, 40  # per image, in all, and in pixels


@dataclass(frozen=True)
class Design:
    """A study whose AP is a mean of per-image scores. Each noise is a standard deviation of one run's AP, in points."""

    variants: int = 4  # the baseline included
    seeds: int = 5
    training_noise: float = 0.08  # a run is better or worse on all images
    interaction: float = 0.08  # a run is better or worse on some images
    image_noise: float = 0.07  # some images suit a variant, in all of its runs
    noisier: float = 1  # a factor on the last variant's training noise
    values: int = 1  # in the sweep of each variant but the baseline
    baseline_values: int = 1
    extras: bool = False  # a second test angle, and a test-time variant for each variant but the baseline

    def study(self, random: Generator, counts: Counts, gain: float) -> Comparison:
        """The first variant after the baseline is better by `gain` points at its first value; all else is equal."""
        weights, angles = counts / np.float32(np.sqrt(len(counts))), [0.0, ANGLE][: 1 + self.extras]

        def on_images(noise: float, *rows: int) -> np.ndarray:
            return noise * random.standard_normal((*rows, len(counts)), np.float32) @ weights

        def runs(training_noise: float, share: float = 1) -> np.ndarray:
            """[angles, seeds, samples]"""
            by_image = on_images(self.image_noise, len(angles), 1) + on_images(
                self.interaction, len(angles), self.seeds
            )
            return share * (by_image + random.normal(0, training_noise, (self.seeds, 1)))

        shared = 25 + random.normal(0, self.training_noise, (self.seeds, 1))  # a seed's order of the images
        points: dict[str, list[Result]] = {}
        for number in range(self.variants):
            name, noise = str(number), self.training_noise * (self.noisier if number == self.variants - 1 else 1)
            values = self.values if number else self.baseline_values
            # The points of a sweep share half of their variance.
            family = runs(noise, 0.5**0.5)
            own = [
                shared + family + runs(noise, 0.5**0.5) + gain * ((number, value) == (1, 0)) for value in range(values)
            ]
            points[name] = [_result(f"{name}/{value}", angles, each / 100) for value, each in enumerate(own)]
            if self.extras and number:
                points[f"{name}+"] = [_result(f"{name}+", angles, (own[0] + runs(noise, 0.2)) / 100, f"{name}/0")]
        return _comparison(points, counts, angles)


@dataclass(frozen=True)
class Detectors:
    """Boxes whose edges are off by a Gaussian error, scored by the real evaluator. The variants are equally good."""

    variants: int = 4
    seeds: int = 3
    training_noise: float = 0.03  # standard deviations of the error's logarithm
    image_noise: float = 0.3

    def study(self, random: Generator, counts: Counts, gain: float) -> Comparison:
        assert not gain, "the true difference in AP would be unknown"
        images, count = len(counts), len(counts) * OBJECTS
        corners = 100.0 * np.tile(np.arange(OBJECTS), images)[:, None]
        boxes, classes = corners + np.array([0, 0, SIDE, SIDE]), random.integers(0, CLASSES, count, np.int32)
        ids, none, areas = np.arange(images), np.zeros(count, bool), np.full(count, SIDE**2.0)
        layout = ids, ids.astype(str), np.full((images, 2), 100 * OBJECTS, np.int32), offsets_of([OBJECTS] * images)
        truth = Annotations(tuple("abcde"), tuple(range(CLASSES)), *layout, boxes, classes, areas, none, none)

        def run(log_errors: np.ndarray) -> np.ndarray:
            errors = random.normal(size=(count, 4)) * 2.5 * np.exp(log_errors).repeat(OBJECTS)[:, None]
            scores = random.normal(size=count) - abs(errors).mean(axis=1) / 2
            matches = match(
                truth, DetectionTable(truth.image_indices, classes, boxes + errors, scores), PROTOCOLS["coco"]
            )
            return mean_over_classes(resample_ap(matches, counts)).mean(axis=0)

        hardness, shared = random.normal(0, 0.3, images), random.normal(0, self.training_noise, self.seeds)
        points = {}
        for name in map(str, range(self.variants)):
            own = hardness + random.normal(0, self.image_noise, images)
            samples = [run(own + each + random.normal(0, self.training_noise)) for each in shared]
            points[name] = [_result(name, [0.0], np.array([samples]))]
        return _comparison(points, counts, [0.0])


def _partly(kind: Any, **given: Any) -> Any:
    """Without the fields that only the report reads."""
    return kind(**{field.name: None for field in fields(kind) if field.init} | given)


def _result(name: str, angles: list[float], samples: np.ndarray, source: str | None = None) -> Result:
    by_seed = [{"AP": own[0], **dict(zip(angles, own, strict=True))} for own in samples.swapaxes(0, 1)]
    runs = [_partly(Measured, seed=seed, figures=figures, cost={}) for seed, figures in enumerate(by_seed)]
    return Result(name, runs, source, None)


def _comparison(points: dict[str, list[Result]], counts: Counts, angles: list[float]) -> Comparison:
    variants = [at_its_best(name, own) for name, own in points.items()]
    return _partly(Comparison, results=variants, counts=counts, angle=0.0, angles=angles, margin=MARGIN)
