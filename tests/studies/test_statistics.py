import numpy as np
import pytest
from scipy import stats

from benchmarks.intervals import World
from detlight.annotations import DetectionTable
from detlight.data.sources import read_data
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


@pytest.mark.parametrize("gain", [0, 0.2])
def test_covers_a_known_difference_in_ap(gain):
    truth, covered = World(gain, images=30).coverage(trials=80, samples=30)
    assert truth > 0.05 if gain else truth == 0
    assert covered >= 0.88  # three standard errors below 0.95


def test_without_image_noise_it_is_the_paired_t_interval():
    variant, baseline = np.array([0.41, 0.44, 0.42]), np.array([0.40, 0.41, 0.41])
    found = difference(*(np.tile(each[:, None], 20) for each in (variant, baseline)), True, IMAGES)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(variant, baseline).confidence_interval())


def test_luck_of_a_run_on_an_image_counts_once():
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
