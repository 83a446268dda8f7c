import json

import numpy as np
import pytest

from detlight.data.results import read_detections
from detlight.data.sources import read_data
from detlight.errors import UserError
from detlight.metrics.curves import trace_curves
from detlight.metrics.protocols import detection_cap
from detlight.metrics.scoring import score
from detlight.reports.tables import print_scores
from tests.metrics.cases import COCO_STATISTICS, as_coco, detections, pycocotools_on, random_case, truth

BOX = [10, 10, 50, 50]
CLASSES = ("a", "b", "c", "never labelled")


def assert_agrees(scores, oracle):
    expected = {name: None if value == -1 else value for name, value in zip(COCO_STATISTICS, oracle.stats, strict=True)}
    assert {name: scores.summary[name] for name in COCO_STATISTICS} == pytest.approx(expected, abs=1e-9)
    at_90 = oracle.eval["precision"][8, :, :, 0, 2]
    assert scores.summary["AP90"] == pytest.approx(at_90[at_90 >= 0].mean(), abs=1e-9)


def test_coco_sample_scores_as_published_and_as_in_pycocotools(real_data):
    files = real_data / "coco100/truth.json", real_data / "coco100/detections.json"
    annotations = read_data(str(files[0]), need_images=False)
    scores = score(annotations, read_detections(files[1], annotations))
    assert_agrees(scores, pycocotools_on(*(json.loads(file.read_bytes()) for file in files)))
    headline = [scores.summary[name] for name in ("AP", "AP50", "AP75")]
    assert headline == pytest.approx([0.5045806987, 0.6969727247, 0.5729816670], abs=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_crowds_ties_and_the_cap_match_pycocotools(seed):
    objects, rows = random_case(seed, most=600 if seed % 10 == 0 else 40)
    ids = np.random.default_rng(seed).permutation(200)[: len(objects)]
    annotations = truth(*objects, classes=CLASSES, image_ids=ids.astype(str) if seed % 2 else ids)
    scores, oracle = score(annotations, detections(*rows)), pycocotools_on(*as_coco(annotations, detections(*rows)))
    assert_agrees(scores, oracle)
    precision = oracle.eval["precision"][..., 2].transpose(2, 3, 0, 1)
    np.testing.assert_allclose(np.nan_to_num(scores.curves.precision, nan=-1), precision, atol=1e-12)
    assert scores.per_class["b"]["AP50"] == pytest.approx(precision[1, 0, 0].mean())
    assert scores.per_class["never labelled"]["AP"] is None


def test_a_higher_cap_keeps_the_headline():
    objects, rows = random_case(0, images=3, most=900)
    annotations, table = truth(*objects, classes=CLASSES), detections(*rows)
    scores, oracle = score(annotations, table, max_detections=300), pycocotools_on(*as_coco(annotations, table), 300)
    assert scores.matches.ranks.max() > 100
    assert scores.summary["AP"] == pytest.approx(oracle.eval["precision"][:, :, :3, 0, 2].mean(), abs=1e-12)
    assert scores.summary["AR300"] == pytest.approx(oracle.stats[8], abs=1e-12)
    assert scores.summary["AR100"] == score(annotations, table).summary["AR100"]


@pytest.mark.parametrize("protocol", ["coco", "voc07", "voc12"])
@pytest.mark.parametrize("seed", range(3))
def test_counting_an_image_twice_equals_copying_it(protocol, seed):
    objects, rows = random_case(seed)
    rng = np.random.default_rng(seed)
    rows = [(*row[:3], rng.random()) for row in rows]
    drawn = rng.integers(len(objects), size=len(objects))
    copies = [(place, *row[1:]) for place, image in enumerate(drawn) for row in rows if row[0] == image]
    copied = score(truth(*(objects[image] for image in drawn), classes=CLASSES), detections(*copies), protocol)
    matches = score(truth(*objects, classes=CLASSES), detections(*rows), protocol).matches
    weighted = trace_curves(matches, np.bincount(drawn, minlength=len(objects)))
    np.testing.assert_allclose(weighted.average_precision, copied.curves.average_precision, atol=1e-12)


def test_giou_is_stricter_where_the_hull_has_empty_corners():
    # IoU = 81 / 119 = 0.681 passes four thresholds. GIoU = IoU - 2 / 121 = 0.664 passes the same four,
    # but for the second pair IoU = 72.25 / 127.75 = 0.566 passes two and GIoU = IoU - 4.5 / 132.25 = 0.532 one.
    annotations = truth([(0, [0, 0, 10, 10]), (1, [0, 0, 10, 10])])
    table = detections((0, 0, [1, 1, 11, 11], 1), (0, 1, [1.5, 1.5, 11.5, 11.5], 1))
    assert [row["AP"] for row in score(annotations, table).per_class.values()] == pytest.approx([0.4, 0.2])
    assert [row["AP"] for row in score(annotations, table, overlap="giou").per_class.values()] == pytest.approx(
        [0.4, 0.1]
    )


@pytest.mark.parametrize("protocol", ["coco", "voc07", "voc12"])
@pytest.mark.parametrize("overlap", ["iou", "giou"])
def test_crowds_and_difficult_objects_count_neither_way(protocol, overlap):
    annotations = truth([(0, [0, 0, 200, 200], "crowd"), (0, BOX), (0, [300, 300, 350, 350], "difficult")])
    distractions = [(0, 0, box, 0.9) for box in ([100, 100, 120, 120], [300, 300, 350, 350]) * 2]
    scores = score(annotations, detections(*distractions, (0, 0, [10, 10, 50, 51], 0.5)), protocol, overlap)
    assert scores.per_class["cat"]["AP"] == 1
    assert scores.per_class["cat"]["objects"] == 1


def test_nothing_found_is_zero_and_nothing_to_find_is_undefined():
    assert score(truth([(0, BOX)]), detections()).summary["AP"] == 0
    assert score(truth([(0, BOX)]), detections()).summary["APl"] is None
    empty = score(truth([]), detections((0, 0, BOX, 1)))
    assert set(empty.summary.values()) == {None}
    assert json.loads(json.dumps(empty.to_json(), allow_nan=False))["AP"] is None


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((0, 0, [np.nan] * 4, 1), "image 1 has a box that is not finite"),
        ((0, 0, BOX, np.inf), "score that is not finite"),
        ((1, 0, BOX, 1), "image index"),
        ((0, -1, BOX, 1), "class index"),
    ],
)
def test_a_broken_detection_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        score(truth([(0, BOX)]), detections(row))


def test_a_mistyped_protocol_gets_a_hint():
    with pytest.raises(UserError, match="Did you mean 'voc07'"):
        score(truth([]), detections(), "voc7")


@pytest.mark.parametrize(("objects", "cap"), [(0, 100), (93, 100), (94, 200), (196, 400), (1001, 2100)])
def test_the_cap_rises_with_the_most_crowded_image(objects, cap):
    assert detection_cap(truth([(0, [0, 0, 9, 9])] * objects, [(1, [0, 0, 9, 9])])) == cap


def test_a_perfect_detector_scores_1_on_crowded_images_unless_a_cap_is_given(capsys):
    boxes = [[x, y, x + 9, y + 9] for x in range(0, 140, 10) for y in range(0, 140, 10)]
    case = truth([(0, box) for box in boxes]), detections(*[(0, 0, box, 0.9) for box in boxes])
    result = score(*case).to_json()
    assert (result["AP"], result["AR400"], result["max_detections"]) == (1, 1, 400)
    capped = score(*case, max_detections=100).to_json()
    assert (capped["AP"], capped["max_detections"]) == (pytest.approx(52 / 101), 100)
    assert score(*case, "voc12").to_json()["max_detections"] is None
    print_scores(score(*case))
    assert "up to 400 detections" in capsys.readouterr().out
