import numpy as np
import pytest

from detlight.metrics.confusion import confusion_matrix
from detlight.metrics.recall import proposal_recall
from detlight.metrics.scoring import score
from tests.metrics.cases import detections, truth

A, B, C, D = ([left, 0, left + 40, 40] for left in (0, 100, 200, 300))


@pytest.mark.parametrize(("factor", "expected"), [(1, (0.683, 0.954)), (0.5, (0.383, 0.683))])
def test_calibration_of_gaussian_errors(factor, expected):
    rng = np.random.default_rng(0)
    sigmas = rng.uniform(0.1, 1.5, (3000, 4))
    rows = [(image, 0, A + rng.normal(0, sigma), rng.random()) for image, sigma in enumerate(sigmas)]
    found = score(truth(*[[(0, A)]] * 3000), detections(*rows, sigmas=factor * sigmas)).to_json()["calibration"]
    assert (found["within_1_sigma"], found["within_2_sigma"]) == pytest.approx(expected, abs=0.015)
    assert found["edges"] == 12000


def test_calibration_sees_only_true_positives():
    annotations = truth([(0, A), (0, B, "crowd")])
    rows = (0, 0, C, 0.9), (0, 0, B, 0.8), (0, 0, [0.5, 1.5, 42.5, 40], 0.7), (0, 0, A, 0.6)
    found = score(annotations, detections(*rows, sigmas=np.ones((4, 4)))).calibration
    assert (found.edges, found.within_1_sigma, found.within_2_sigma, found.mean_error) == (4, 0.5, 0.75, 1.125)
    assert "calibration" not in score(annotations, detections(*rows)).to_json()


def test_confusion_counts_mistakes_misses_and_ghosts():
    annotations = truth([(0, A), (0, B), (1, C), (1, D, "difficult")], [])
    right, mistaken, too_weak, ignored = (0, 0, A, 0.9), (0, 1, B, 0.8), (0, 1, C, 0.3), (0, 1, D, 0.9)
    table = detections(right, mistaken, too_weak, ignored, (0, 0, A, 0.7), (1, 0, A, 0.6))
    assert confusion_matrix(annotations, table).tolist() == [[1, 1, 0], [0, 0, 1], [2, 0, 0]]
    assert confusion_matrix(annotations, table, 0.2)[1].tolist() == [0, 1, 0]


def test_recall_grows_with_the_count_and_falls_with_the_overlap():
    annotations = truth([(0, A), (1, B), (0, C, "crowd")], [(0, A)], [])
    first = np.array([[0, 0, 40, 24], *[D] * 10, B], np.float32)  # IoU 0.6 with A; B comes twelfth
    table = proposal_recall(annotations, [first, np.zeros((0, 4), np.float32), first])
    assert table[10] == pytest.approx({"recall50": 1 / 3, "recall70": 0, "recall90": 0, "mean_best_iou": 0.2})
    assert table[12] == pytest.approx(
        {"recall50": 2 / 3, "recall70": 1 / 3, "recall90": 1 / 3, "mean_best_iou": 1.6 / 3}
    )
