"""Real tools' files, against counts taken without the reader."""

import json
import re
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from detlight import check
from detlight.data.results import read_detections
from detlight.data.sources import inspect_data, read_data
from detlight.data.survey import decode_all, describe
from detlight.metrics.scoring import score
from tests.data.writers import coco, objects_of, write_json, write_tree, yolo

WITHOUT_PHOTOS = ("coco100", "COCO_seg", "makesense", "voc_dataset2", "PascalVOC", "voc07")


def find(real_data, pattern):
    return [path for name in ("bccd", "chess", "coco100", "exports") for path in (real_data / name).rglob(pattern)]


def assert_read(source, images, names):
    annotations, problems = inspect_data(source)
    for read in (annotations, read_data(source, need_images=False)):
        assert (len(read), +Counter(describe(read)["class_counts"])) == (images, Counter(names)), source
    if any(folder in str(source) for folder in WITHOUT_PHOTOS):
        assert len(problems) == 1
        assert f"{images} of {images} images are missing" in problems[0]
    else:
        assert problems + decode_all(annotations, threads=2).problems == []


def names_in(files):
    return [name for file in files for name in re.findall(r"<object>\s*<name>(.*?)</name>", file.read_text())]


def test_every_coco_file(real_data):
    files = [file for file in find(real_data, "*.json") if file.name != "detections.json"]
    assert len(files) >= 16
    for file in files:
        content = json.loads(file.read_text())
        names = {category["id"]: category["name"] for category in content["categories"]}
        assert_read(file, len(content["images"]), [names[item["category_id"]] for item in content["annotations"]])


def test_every_voc_folder(real_data):
    folders = {file.parent for file in find(real_data, "*.xml")}
    assert len(folders) >= 8
    for folder in folders:
        files = list(folder.glob("*.xml"))
        assert_read(folder, len(files), names_in(files))


def test_every_voc_split(real_data):
    splits = find(real_data, "ImageSets/Main/*.txt")
    assert len(splits) >= 9
    for split in splits:
        stems = re.findall(r"^ *([\w@]+)", split.read_text(), re.MULTILINE)
        files = [split.parents[2] / f"Annotations/{stem}.xml" for stem in stems]
        assert_read(split, len(stems), names_in(file for file in files if file.exists()))


def test_the_same_boxes_score_the_same_in_every_format(real_data, tmp_path):
    original = read_data(real_data / "bccd/ImageSets/Main/test.txt")
    images = dict(zip((Path(file).name for file in original.files), objects_of(original), strict=True))
    files = {"coco.json": json.dumps(coco(images, (640, 480))), "classes.txt": "\n".join(original.classes)}
    files |= {
        f"labels/{name[:-4]}.txt": yolo(objects, original.classes, (640, 480)) for name, objects in images.items()
    }
    write_tree(tmp_path, files | {"list.txt": "\n".join(f"images/{name}" for name in images)})
    (tmp_path / "images").symlink_to(real_data / "bccd/JPEGImages")
    random = np.random.default_rng(0)
    found = [
        {"image_id": name, "category_id": label, "bbox": [x1 + shift, y1, x2 - x1, y2 - y1], "score": random.random()}
        for name, objects in images.items()
        for label, (x1, y1, x2, y2) in objects
        for shift in random.integers(-20, 20, 2).tolist()  # whole pixels, so that IoUs tie with the thresholds
    ]
    detections = write_json(tmp_path / "found/found.json", found)
    summaries = [
        score(data, read_detections(detections, data)).summary
        for data in (original, read_data(tmp_path / "coco.json"), read_data(tmp_path / "list.txt"))
    ]
    assert summaries[0] == summaries[1] == summaries[2]
    assert 0.1 < summaries[0]["AP"] < 0.9


def test_voc2007(real_data, tmp_path):
    with tarfile.open(real_data / "voc07.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    split = tmp_path / "voc07/ImageSets/Main/test.txt"
    assert_read(split, 4952, names_in(tmp_path.rglob("*.xml")))
    assert (~read_data(split, need_images=False).difficult).sum() == 12_032  # the challenge's published count


@pytest.mark.parametrize(
    ("data", "status", "counts"),
    [("chess/valid", 0, (58, 386, 13)), ("bccd", 0, (364, 4888, 3)), ("coco100/truth.json", 2, (100, 839, 80))],
)
def test_check(real_data, tmp_path, capsys, data, status, counts):
    assert check.main([str(real_data / data), "--json", "--out", str(tmp_path)]) == status
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert (report["images"], report["boxes"], len(report["classes"])) == counts
    assert ("images are missing" in output.err) == bool(status)
