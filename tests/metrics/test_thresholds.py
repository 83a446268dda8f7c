from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from detlight.metrics.scoring import score
from detlight.reports.diagnostics import FILES, save_diagnostics
from detlight.reports.drawing import GREEN, RED, YELLOW
from tests.metrics.cases import as_coco, detections, pycocotools_on, random_case, truth

A, B, C = ([left, 100, left + 80, 300] for left in (20, 140, 260))


@pytest.mark.parametrize("seed", range(4))
def test_the_best_threshold_is_the_best_of_all_that_pycocotools_scores(seed):
    objects, rows = random_case(seed)
    annotations, trials = truth(*objects, classes="abcd"), []
    for threshold in sorted({row[3] for row in rows}, reverse=True):
        oracle = pycocotools_on(*as_coco(annotations, detections(*(row for row in rows if row[3] >= threshold))))
        images = [image for image in oracle.evalImgs if image and image["aRng"] == [0, 1e10]]
        hits = np.concatenate([image["dtMatches"][0][~image["dtIgnore"][0].astype(bool)] > 0 for image in images])
        precision, recall = hits.mean(), hits.sum() / (~annotations.crowd).sum()
        f1 = 2 * precision * recall / (precision + recall)
        trials.append({"score": threshold, "precision": precision, "recall": recall, "f1": f1})
    expected = max(trials, key=lambda trial: trial["f1"])
    assert score(annotations, detections(*rows)).to_json()["best_threshold"] == pytest.approx(expected)


@pytest.mark.parametrize(("objects", "rows"), [([], []), ([(0, A)], []), ([], [(0, 0, A, 0.9)])])
def test_there_is_no_threshold_without_a_right_detection(objects, rows):
    assert score(truth(objects), detections(*rows)).to_json()["best_threshold"] is None


def test_scoring_alone_computes_no_diagnostics():
    assert not {"errors", "threshold_curve"} & vars(score(truth([(0, A)]), detections((0, 0, A, 1)))).keys()


def test_the_worst_images_show_found_and_missed_objects_and_false_alarms(tmp_path):
    Image.new("RGB", (400, 400)).save(tmp_path / "black.png")
    annotations = truth([(0, A)], [(0, A), (0, B)], [(0, A), (0, B)], [(0, A)])
    annotations = replace(annotations, files=np.array([str(tmp_path / "black.png")] * 4))
    hits = [(image, 0, A, 0.3) for image in range(4)]  # the best threshold, which leaves out the last detection
    scores = score(annotations, detections(*hits, (2, 1, C, 0.9), (1, 1, C, 0.1)))
    paths = save_diagnostics(tmp_path, scores)
    assert paths == [tmp_path / name for name in FILES[:3]]

    def colors(path):  # on the left edges of A, B and C, in a picture that is 900 / 400 times as large
        return np.array(Image.open(path))[480, [46, 316, 586]].astype(int)

    palette = np.array([GREEN, YELLOW, RED, (0, 0, 0)])
    closest = [np.abs(colors(path)[:, None] - palette).sum(axis=2).argmin(axis=1).tolist() for path in paths[1:]]
    assert closest == [[0, 1, 2], [0, 1, 3]]
