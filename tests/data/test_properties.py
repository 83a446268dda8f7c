import copy
import json
import random
import warnings
from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detlight.data.dataset import DetectionDataset
from detlight.data.images import read_image
from detlight.data.settings import Augmentation, ImageSize, Rotation
from detlight.data.sources import read_data
from detlight.errors import UserError
from tests.data.writers import (
    HEIGHT,
    OBJECTS,
    WIDTH,
    coco,
    cvat,
    exif,
    labelme,
    objects_of,
    voc,
    write_coco,
    write_image,
    write_json,
    write_tree,
    write_voc,
    yolo,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def spans(length):
    """Quarter pixels, which both formats hold exactly; at least three pixels long."""
    starts = st.integers(0, 4 * (length - 3))
    return starts.flatmap(lambda start: st.integers(start + 12, 4 * length).map(lambda end: (start / 4, end / 4)))


names = st.text("aZ0é猫&<>'-_.", min_size=1, max_size=5)
boxes = st.tuples(spans(WIDTH), spans(HEIGHT)).map(lambda xy: [xy[0][0], xy[1][0], xy[0][1], xy[1][1]])
stems = st.from_regex(r"[a-cé猫0-2]([a-c0-2 ._&-]{0,5}[a-c0-2])?", fullmatch=True)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(stems, st.lists(st.tuples(names, boxes), max_size=4), min_size=1, max_size=3))
def test_a_set_reads_back_the_same_from_every_format(tmp_path_factory, images):
    folder, images = tmp_path_factory.mktemp("set"), dict(sorted(images.items()))
    as_coco = read_data(write_coco(folder / "coco", coco({f"{stem}.jpg": items for stem, items in images.items()})))
    as_voc = read_data(write_voc(folder / "voc", {stem: voc(items, f"{stem}.jpg") for stem, items in images.items()}))
    files = {"cvat.xml": cvat({f"name={quoteattr(stem + '.jpg')}": items for stem, items in images.items()})}
    files["yolo/data.yaml"] = json.dumps({"val": "images", "names": as_coco.classes}, ensure_ascii=False)
    for stem, items in images.items():
        files |= {f"images/{stem}.jpg": None, f"labelme/{stem}.json": labelme(items, f"../images/{stem}.jpg")}
        files |= {f"yolo/images/{stem}.jpg": None, f"yolo/labels/{stem}.txt": yolo(items, as_coco.classes)}
    write_tree(folder, files)
    assert objects_of(as_coco) == objects_of(as_voc) == list(images.values())
    assert as_voc.image_ids.tolist() == list(images)
    for other in (as_voc, *(read_data(folder / name) for name in ("cvat.xml", "labelme", "yolo"))):
        assert other.classes == as_coco.classes
        for index, file in enumerate(other.files.tolist()):
            own = list(images).index(Path(file).stem)
            rows, own_rows = other.rows(index), as_coco.rows(own)
            np.testing.assert_allclose(other.boxes[rows], as_coco.boxes[own_rows], atol=1e-4)
            np.testing.assert_allclose(other.areas[rows], as_coco.areas[own_rows], rtol=1e-4)
            np.testing.assert_array_equal(other.class_indices[rows], as_coco.class_indices[own_rows])
        np.testing.assert_array_equal(as_coco.sizes, other.sizes)


def is_usable(data):
    """True if sound samples come out, False for a one-line refusal; anything else fails the test."""
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            read_data(data, need_images=False)
            annotations = read_data(data)
            labels = "outline" if annotations.read_outlines else "ellipse"
            turning = Augmentation(rotation=Rotation(labels=labels, expand=False))
            dataset = DetectionDataset(annotations, ImageSize(32, 48), turning)
            samples = [dataset[0, index] for index in range(len(dataset))]
    except UserError as error:
        assert "\n" not in str(error)
        return False
    for image, target in samples:
        starts, ends = target["boxes"].split(2, dim=1)
        assert ((starts >= 0) & (starts < ends) & (ends <= max(image.shape))).all()
    return True


def mutated(data, chance):
    start = chance.randrange(len(data))
    end = start + chance.choice([0, 1, 1, 2, 8, 60])
    filling = [b"", chance.randbytes(1), bytes([chance.choice(b'-09e.,"<>/&{[\n\0')]), data[start:end] * 2]
    return data[:start] + chance.choice(filling) + data[end:]


def outlined():
    content = coco({"a.jpg": OBJECTS, "b.jpg": OBJECTS})
    content["annotations"][0].update(segmentation=[[10, 5, 30, 5, 20, 25]], area=200, iscrowd=0)
    content["annotations"][1].update(segmentation={"size": [48, 64], "counts": [1700, 20, 28, 20, 1304]}, iscrowd=1)
    content["categories"][0]["supercategory"] = "none"
    return content


@pytest.mark.parametrize("file", ["truth.json", "Annotations/a.xml", "ImageSets/Main/train.txt"])
def test_mutated_bytes_give_a_result_or_a_clear_error(tmp_path, file):
    split, truth = write_voc(tmp_path, {"a": voc(), "b": voc()}), write_coco(tmp_path, outlined())
    original, chance, outcomes = (tmp_path / file).read_bytes(), random.Random(0), set()
    for _ in range(250):
        (tmp_path / file).write_bytes(mutated(original, chance))
        outcomes.add(is_usable(truth if file == truth.name else split))
    assert outcomes == {True, False}


POLYGON = {"label": "cat", "points": [[1, 2], [30, 4], [9, 40]], "group_id": 1, "flags": {"difficult": False}}
OTHER_FORMATS = {
    "yolo/data.yaml": "path: .\ntrain: images\nval: list.txt\nnc: 2\nnames: {0: cat, 1: dog}\n",
    "yolo/list.txt": "./images/a.jpg\n",
    "yolo/labels/a.txt": yolo() + "0 0.1 0.1 0.5 0.1 0.3 0.9\n",
    "labelme/a.json": labelme(shapes=[POLYGON, POLYGON]),
    "cvat/a.xml": cvat(inside='<polygon label="cat" points="1,2;30,4;9,40" group_id="1" rotation="5"/>'),
}


@pytest.mark.parametrize("file", OTHER_FORMATS)
def test_mutated_bytes_in_the_other_formats(tmp_path, file):
    write_tree(tmp_path, OTHER_FORMATS | dict.fromkeys(["yolo/images/a.jpg", "labelme/a.jpg", "cvat/a.jpg"]))
    original, chance, outcomes = (tmp_path / file).read_bytes(), random.Random(0), set()
    for _ in range(120):
        (tmp_path / file).write_bytes(mutated(original, chance))
        outcomes.add(is_usable(tmp_path / file.partition("/")[0]))
    assert outcomes == {True, False}


def places_in(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places_in(value[key], (*path, key))


ODD = [None, True, -1, 0.5, 1e300, 10**30, float("nan"), float("inf"), "", "x\0\n", "/" + "y" * 300, [], [[]], {}]


def test_any_odd_value_anywhere_gives_a_result_or_a_clear_error(tmp_path):
    clean, outcomes = outlined(), set()
    path = write_coco(tmp_path, clean)
    for *parents, key in places_in(clean):
        if parents[:2] in (["annotations", 2], ["annotations", 3]):
            continue
        for odd in ODD:
            holder = content = copy.deepcopy(clean)
            for parent in parents:
                holder = holder[parent]
            holder[key] = odd
            outcomes.add(is_usable(write_json(path, content)))
    assert outcomes == {True, False}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp"])
def test_mutated_images_give_pixels_or_a_clear_error(tmp_path, suffix):
    path = write_image(tmp_path / f"a.{suffix}", 16, 12, exif=exif(6))
    original, chance = path.read_bytes(), random.Random(0)
    for _ in range(150):
        path.write_bytes(mutated(original, chance))
        try:
            assert read_image(path).shape[2] == 3
        except UserError as error:
            assert str(error).startswith(str(path))
