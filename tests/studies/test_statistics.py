from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.intervals import SEEDS_ONLY, VOC, simulate
from benchmarks.simulation import Detectors
from detlight.annotations import DetectionTable
from detlight.data.sources import read_data
from detlight.metrics.curves import trace_curves
from detlight.metrics.scoring import score
from detlight.studies.analysis.intervals import contrast
from detlight.studies.analysis.multiplicity import Contest, joint_tail
from detlight.studies.analysis.resampling import draw_images, mean_over_classes, resample_ap

IMAGES = 50
COUNTS = draw_images(IMAGES, 200)


def difference(*arguments):
    return Contest([[contrast(*arguments)]]).difference()


def test_six_variants_that_do_not_differ_get_a_false_verdict_in_one_study_of_twenty():
    random, wrong = np.random.default_rng(0), []
    for _ in range(400):
        noise = random.normal(size=(7, 1, IMAGES)) + random.normal(size=(7, 3, IMAGES))
        baseline, *others = noise @ COUNTS / IMAGES + 0.1 * random.normal(size=(7, 3, 1))
        contests = [Contest([[contrast(each, baseline, True, IMAGES)]]) for each in others]
        found = [[each.difference(tail) for each in contests] for tail in (0.025, joint_tail(contests))]
        wrong.append([any(not each.low <= 0 <= each.high for each in own) for own in found])
    each_by_itself, together = np.mean(wrong, axis=0)
    assert each_by_itself > 0.1
    assert together <= 0.05


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize(
    ("seeds", "by_seed", "by_image", "by_both"),
    [(3, 1, 0, 0), (3, 0, 7, 0), (3, 1, 4, 4), (2, 1, 4, 4), (5, 0.3, 2, 7)],
)
def test_covers_a_known_mean_about_95_times_in_100(seeds, by_seed, by_image, by_both, paired):
    """The figure is a mean over images here, which is cheap enough for many trials."""
    random, covered = np.random.default_rng(0), []

    def runs(level):
        noise = by_seed * random.normal(size=(seeds, 1)) + by_image * random.normal(size=IMAGES)
        return (level + noise + by_both * random.normal(size=(seeds, IMAGES))) @ COUNTS / IMAGES

    for trial in range(800):
        truth = 2 * (trial % 2)
        found = difference(runs(truth), runs(0), paired, IMAGES)
        covered.append(found.low <= truth <= found.high)
    assert 0.925 <= np.mean(covered) <= (0.985 if paired and seeds > 2 else 0.995)


@pytest.mark.parametrize(
    "design",
    [replace(VOC, values=3, extras=True, variants=3), replace(SEEDS_ONLY, noisier=3, variants=4), Detectors(2)],
    ids=["sweeps, test-time variants and an angle", "one noisy variant", "the real evaluator"],
)
def test_few_simulated_studies_have_a_false_verdict(design):
    found = simulate(design, gain=0, studies=80)
    assert found["false"] <= 0.1  # two standard errors above 0.05
    assert found["covered"] >= 0.9


def test_half_a_point_is_found_with_the_noise_of_voc():
    found = simulate(VOC, gain=0.5, studies=80)
    assert found["better"] > 0.8
    assert found["half_width"] < 0.27


def independent(count):
    """Variants with image noise alone, and so with the normal distribution's critical values."""
    counts = draw_images(1000, 4000)
    return np.repeat(np.random.default_rng(0).normal(size=(count, 1, 1000)) @ counts, 2, axis=1)


def test_variants_that_share_a_baseline_get_dunnetts_critical_value():
    baseline, *others = independent(7)
    tail = joint_tail([Contest([[contrast(each, baseline, True, 1000)]]) for each in others])
    assert stats.norm.isf(tail) == pytest.approx(2.57, abs=0.025)  # Dunnett's table; Bonferroni's is 2.64


def test_a_sweep_is_widened_only_on_the_side_that_its_choice_flatters():
    baseline, *points = independent(4)
    points[0][:, 0] += 1000  # far the best
    swept, chosen = (
        Contest([[contrast(each, baseline, True, 1000)] for each in points]),
        contrast(points[0], baseline, True, 1000),
    )
    found, error = swept.difference(), chosen.bootstrap.value**0.5
    assert found.mean == chosen.mean
    assert [found.mean - found.low, found.high - found.mean] == pytest.approx(
        error * stats.norm.isf([0.025 / 3, 0.025]), rel=0.003
    )
    mirrored = Contest([[contrast(baseline, each, True, 1000) for each in points]]).difference()
    assert (mirrored.mean, mirrored.low, mirrored.high) == pytest.approx((-found.mean, -found.high, -found.low))


def test_other_variants_narrow_an_interval_from_two_seeds_unless_its_own_are_far_noisier():
    random = np.random.default_rng(0)
    baseline, variant, *others = random.normal(size=(6, 2, IMAGES)) @ COUNTS / IMAGES + random.normal(size=(6, 2, 1))

    def narrowing(own):
        alone, pooled = (contrast(own, baseline, True, IMAGES, pool).half_width() for pool in ([], [baseline, *others]))
        return pooled / alone

    assert narrowing(np.add(variant, [[1], [-1]])) < 0.5
    assert narrowing(np.add(variant, [[100], [-100]])) > 0.98


def test_without_image_noise_it_is_the_paired_t_interval():
    variant, baseline = np.array([0.41, 0.44, 0.42]), np.array([0.40, 0.41, 0.41])
    found = difference(*(np.tile(each[:, None], 20) for each in (variant, baseline)), True, IMAGES)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(variant, baseline).confidence_interval())


def test_a_larger_study_is_foreseen_as_the_textbook_does_it():
    by_seed, nothing = np.array([0.01, 0.03, 0.08]), np.zeros((3, 201))
    larger = contrast(nothing + by_seed[:, None], nothing, True, IMAGES).enlarged(seeds=4, images=9)
    assert larger.half_width() == pytest.approx(stats.t.isf(0.025, 11) * by_seed.std(ddof=1) / 12**0.5)
    by_image = contrast(nothing + np.random.default_rng(0).normal(size=IMAGES) @ COUNTS, nothing, True, IMAGES)
    assert by_image.enlarged(seeds=4, images=9).half_width() == pytest.approx(by_image.half_width() / 3)


def test_the_run_by_image_interaction_counts_once():
    random = np.random.default_rng(0)
    found = [
        difference(random.normal(size=(4, IMAGES)) @ COUNTS / IMAGES, np.zeros((4, 201)), True, IMAGES)
        for _ in range(400)
    ]
    variance = np.mean([each.seed_error**2 + each.image_error**2 for each in found])
    assert variance == pytest.approx(1 / (4 * IMAGES), rel=0.15)


def test_one_seed_is_judged_on_the_images_alone():
    variant = (10 + np.random.default_rng(0).normal(size=(1, IMAGES))) @ COUNTS / IMAGES
    found = difference(variant, np.zeros_like(variant), True, IMAGES)
    assert found.low > 9
    assert found.seed_error is None


def test_a_sample_scores_as_a_data_set_of_those_images_does():
    truth, random = read_data("scenes:count=8,seed=0,size=64"), np.random.default_rng(0)
    boxes = truth.boxes + random.normal(0, 1.5, truth.boxes.shape)
    table = DetectionTable(truth.image_indices, truth.class_indices, boxes, random.random(len(boxes)))
    kept = truth.image_indices < 5
    part = DetectionTable(*(column[kept] for column in vars(table).values() if column is not None))
    found = mean_over_classes(
        resample_ap(score(truth, table).matches, np.array([[1] * 8, [2] * 5 + [0] * 3, [0] * 8]).T)
    ).T
    assert found[0].mean() == pytest.approx(score(truth, table).summary["AP"])
    assert found[1].mean() == pytest.approx(score(truth.keep_objects(kept), part).summary["AP"])
    assert np.isnan(found[2]).all()


@pytest.mark.parametrize("protocol", ["coco", "voc07"])
def test_all_samples_at_once_score_as_each_does_alone(protocol):
    truth, random = read_data("scenes:count=12,seed=0,size=128"), np.random.default_rng(0)
    truth = replace(truth, crowd=random.random(len(truth.boxes)) < 0.1, difficult=random.random(len(truth.boxes)) < 0.1)
    rows = random.integers(0, len(truth.boxes), 200)
    boxes = truth.boxes[rows] + random.normal(0, 1.5, (200, 4))
    table = DetectionTable(truth.image_indices[rows], truth.class_indices[rows], boxes, random.random(200).round(1))
    matches, counts = score(truth, table, protocol, max_detections=5).matches, draw_images(12, 20)
    expected = np.stack([trace_curves(matches, column).average_precision for column in counts.T], axis=-1)
    for area_range in range(expected.shape[1]):
        np.testing.assert_allclose(resample_ap(matches, counts, area_range), expected[:, area_range], atol=1e-12)
