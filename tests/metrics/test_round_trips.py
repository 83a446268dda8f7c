"""Whatever detlight writes, it reads back the same, however classes and images are named."""

import json
import os
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from detlight import predict
from detlight.annotations import id_array
from detlight.data.results import read_detections, write_coco_results, write_voc_results
from detlight.inference.predictor import Prediction
from tests.metrics.cases import detections, truth

CLASSES = ["0", "1", "2", "01", "1.0", "tube", "test_tube", "det_test_tube", "comp4_det_test_tube", "Cat", "cat", "CAT"]
CLASSES += ["a b", "a_b", "a%20b", "../x", "50%", "猫" * 90, "猫" * 90 + "s", "é", "É", "ß", "ss", ".", "a.txt"]
IDS = [0, 1, 2, 3, 7, 2**70, "1", "2", "3", "007", "7.0", "cat", "a.jpg", "A.jpg", "", " a", "a", "a ", "%20a", "a  b"]
IDS += ["a\nb", "a 1 2", "\ufeffa", "фото", "x" * 300, "caf\udce9"]
FILES = ["a.jpg", "A.jpg", "a.png", "1.jpg", "01.jpg", "2.jpg", "day/a.jpg", "Day/a.jpg", "night/day/a.jpg", "a b.jpg"]
FILES += ["a%20b.jpg", "a.jpg.png", "猫.jpg", "caf\u00e9.jpg", "cafe\u0301.jpg", "x" * 250 + ".jpg", "caf\udce9.jpg"]


def three(choices):
    return st.lists(st.sampled_from(choices), min_size=3, max_size=3, unique_by=str)


def rows(table):
    columns = np.column_stack([table.image_indices, table.class_indices, table.boxes, table.scores])
    return sorted(map(tuple, columns.tolist()))


def write_as_predict(path, table, annotations, model_classes, model_ids):
    files = [Path("photos", file) for file in annotations.files.tolist()]
    written = []
    for index, (file, name) in enumerate(zip(files, predict._short_names(files), strict=True)):
        own = table.image_indices == index
        names = [annotations.classes[label] for label in table.class_indices[own]]
        labels = torch.tensor([model_classes.index(name) + 1 for name in names])
        found = Prediction(torch.tensor(table.boxes[own]), torch.tensor(table.scores[own]), labels, names)
        written += predict._results(found, name, file, model_ids)
    path.write_text(json.dumps(written))
    return path


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(three(CLASSES), three(IDS), three(IDS), three(FILES), st.sets(st.integers(0, 8)))
@example(["0", "1", "2"], ["1", "2", "3"], [1, 2, 3], FILES[:3], set(range(9)))
@example(["tube", "test_tube", "cat"], [1, 2, 3], [1, 2, 3], FILES[:3], set(range(9)))
@example(CLASSES[:3], [1, 2, 3], ["A.jpg", "a.jpg", 7], FILES[:3], set(range(9)))
def test_every_format_reads_back(tmp_path_factory, classes, category_ids, image_ids, files, pairs):
    folder = tmp_path_factory.mktemp("results")
    annotations = truth(*[[(label, [0, 0, 9, 9])] for label in range(3)], classes=classes, category_ids=category_ids)
    annotations = replace(annotations, image_ids=id_array(image_ids), files=np.array(files))
    table = detections(*[(*divmod(pair, 3), [pair, 2.5, 30, 40.25], pair / 16) for pair in pairs])

    write_coco_results(folder / "coco.json", table, annotations)
    write_voc_results(folder / "devkit", table, annotations)
    write_as_predict(folder / "predict.json", table, annotations, classes[::-1], category_ids)
    for name in ("coco.json", "devkit", "predict.json"):
        assert rows(read_detections(folder / name, annotations)) == rows(table), name
    names = os.listdir(folder / "devkit")  # noqa: PTH208
    assert len({unicodedata.normalize("NFC", name).casefold() for name in names}) == 3, "apart on macOS and Windows too"


def test_a_class_that_only_the_model_knows_never_takes_the_id_of_another(tmp_path):
    wide = truth([(0, [0, 0, 9, 9])], classes=("0", "1", "2"))
    table = detections((0, 0, [0, 0, 9, 9], 0.5), (0, 2, [1, 1, 9, 9], 0.25))
    narrow = truth([(0, [0, 0, 9, 9]), (1, [0, 0, 9, 9])], classes=("0", "1"), category_ids=("1", "2"))
    found = read_detections(write_as_predict(tmp_path / "found.json", table, wide, wide.classes, (1, 2, 3)), narrow)
    assert rows(found) == rows(table)[:1]


@pytest.mark.parametrize("other", ["traffic_light", "Light"])
def test_a_devkit_file_is_not_taken_for_a_class_with_a_like_name(tmp_path, other):
    wide = truth([(0, [0, 0, 9, 9])], classes=("light", other))
    table = detections((0, 0, [0, 0, 9, 9], 0.5), (0, 1, [1, 1, 9, 9], 0.25))
    write_voc_results(tmp_path, table, wide)
    assert rows(read_detections(tmp_path, truth([(0, [0, 0, 9, 9])], classes=("light",)))) == rows(table)[:1]
