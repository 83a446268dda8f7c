import json
import tarfile

import numpy as np
import pytest

from detlight.data.results import read_detections
from detlight.data.sources import read_data
from detlight.metrics.scoring import score
from tests.metrics.cases import detections, random_case, truth


def overlap(a, b, generalised):
    def area(x1, y1, x2, y2):
        return max(0, x2 - x1) * max(0, y2 - y1)

    shared = area(*np.maximum(a, b)[:2], *np.minimum(a, b)[2:])
    either, hull = area(*a) + area(*b) - shared, area(*np.minimum(a, b)[:2], *np.maximum(a, b)[2:])
    return shared / either - generalised * (hull - either) / hull


def devkit_ap(objects, rows, label, generalised):
    """The devkit's procedure, one detection at a time: 11-point and all-point AP."""
    taken, hits = set(), []
    for image, _, box, _ in sorted((row for row in rows if row[1] == label), key=lambda row: (-row[3], row[0])):
        own = [entry for entry in objects[image] if entry[0] == label]
        overlaps = [overlap(box, entry[1], generalised) for entry in own]
        if max(overlaps, default=0) <= 0.5:
            hits.append(False)
        elif own[best := np.argmax(overlaps)][2] != "difficult":
            hits.append((image, best) not in taken)
            taken.add((image, best))
    wanted = sum(entry[0] == label and entry[2] != "difficult" for image in objects for entry in image)
    recall, precision = np.cumsum(hits) / wanted, np.cumsum(hits) / np.arange(1, len(hits) + 1)
    eleven = np.mean([precision[recall >= level].max(initial=0) for level in np.arange(0, 1.1, 0.1)])
    return eleven, np.sum(np.diff(recall, prepend=0) * np.maximum.accumulate(precision[::-1])[::-1])


@pytest.mark.parametrize("kind", ["iou", "giou"])
@pytest.mark.parametrize("seed", range(10))
def test_both_voc_protocols_follow_the_devkit(seed, kind):
    objects, rows = random_case(seed, "difficult")
    annotations, table = truth(*objects, classes="abcd"), detections(*rows)
    expected = np.array([devkit_ap(objects, rows, label, kind == "giou") for label in range(3)])
    for protocol, column in zip(("voc07", "voc12"), expected.T, strict=True):
        scores = score(annotations, table, protocol, kind)
        assert [scores.per_class[name]["AP"] for name in "abc"] == pytest.approx(column, abs=1e-12)
        assert scores.summary == pytest.approx({"mAP": column.mean()}, abs=1e-12)


def test_an_overlap_of_exactly_one_half_matches_in_coco_but_not_in_voc():
    annotations, table = truth([(0, [0, 0, 10, 10])]), detections((0, 0, [0, 0, 10, 5], 1))
    assert score(annotations, table).summary["AP50"] == 1
    assert score(annotations, table, "voc12").summary["mAP"] == 0


def test_yolo_on_voc2007_scores_as_published(real_data, tmp_path):
    with tarfile.open(real_data / "voc07.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    annotations = read_data(str(tmp_path / "voc07/ImageSets/Main/test.txt"), need_images=False)
    scores = score(annotations, read_detections(tmp_path / "voc07/detections", annotations), "voc07")
    expected = json.loads((tmp_path / "voc07/expected_ap.json").read_bytes())
    assert {name: row["AP"] for name, row in scores.per_class.items()} == pytest.approx(expected, abs=1e-9)
    assert scores.summary["mAP"] == pytest.approx(0.7213806028, abs=1e-9)
