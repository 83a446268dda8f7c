"""labelme and CVAT, the fields that change a label's meaning in any format, and the formats that are not read."""

import json

import numpy as np
import pytest

from detlight.data.sources import read_data, validation_source
from detlight.errors import UserError
from tests.data.writers import EXPECTED, OBJECTS, coco, cvat, labelme, objects_of, voc, write_coco, write_tree


def read_files(folder, files, source=".", **options):
    return read_data(write_tree(folder, {"a.jpg": None} | files) / source, **options)


def shape(kind, *points, **more):
    return {"label": "cat", "shape_type": kind, "points": points, **more}


@pytest.mark.parametrize(
    ("shapes", "box"),
    [
        ([shape("rectangle", [30, 25], [10, 5])], [10, 5, 30, 25]),
        ([shape("rectangle", [10, 5], [30, 5], [30, 25], [10, 25])], [10, 5, 30, 25]),
        ([shape(None, [10, 9], [30, 5], [20, 25])], [10, 5, 30, 25]),
        ([shape("circle", [20, 15], [26, 23])], [10, 5, 30, 25]),
        ([shape("mask", [10, 5], [29, 24])], [10, 5, 30, 25]),
        (
            [shape("polygon", [1, 1], [5, 1], [3, 4], group_id=0), shape("rectangle", [8, 8], [9, 9], group_id=0)],
            [1, 1, 9, 9],
        ),
        ([shape("point", [1, 1]), shape("rectangle", [1, 2], [3, 4]), shape("line", [1, 1], [9, 9])], [1, 2, 3, 4]),
    ],
)
def test_labelme_shapes(tmp_path, shapes, box):
    annotations = read_files(tmp_path, {"a.json": labelme([], "C:\\old\\b.png", shapes)})
    assert objects_of(annotations) == [[("cat", box)]]
    assert sum(annotations.repairs.values()) == len(shapes) - 1


@pytest.mark.parametrize(
    ("inside", "box"),
    [
        ('<box label="cat" xtl="10" ytl="18" xbr="40" ybr="22" rotation="90.00"/>', [23, 5, 27, 35]),
        ('<box label="cat" xtl="20" ytl="10" xbr="40" ybr="30" rotation="45"/>', [15.858, 5.858, 44.142, 34.142]),
        ('<ellipse label="cat" cx="30" cy="20" rx="12" ry="4" rotation="270"/>', [26, 8, 34, 32]),
        ('<polygon label="cat" points="10.5,9;30,5;20,25"/><tag label="day"/>', [10.5, 5, 30, 25]),
        ('<mask label="cat" rle="0, 400" left="10" top="5" width="20" height="20"/>', [10, 5, 30, 25]),
        (
            '<polygon label="cat" points="1,1;5,1;3,4" group_id="2"/><polygon label="cat" points="8,8;9,8;9,9" '
            'group_id="2"/><box label="cat" xtl="1" ytl="1" xbr="60" ybr="40" outside="1"/>',
            [1, 1, 9, 9],
        ),
    ],
)
def test_cvat_shapes(tmp_path, inside, box):
    annotations = read_files(tmp_path, {"annotations.xml": cvat({'name="a.jpg"': []}, inside)})
    np.testing.assert_allclose(annotations.boxes, [box], atol=1e-3)


def test_a_cvat_box_rotates_clockwise(tmp_path):
    inside = '<box label="cat" xtl="10" ytl="19" xbr="50" ybr="21" rotation="30"/>'
    [corners] = read_files(tmp_path, {"x.xml": cvat({'name="a.jpg"': []}, inside)}, "x.xml").read_outlines()[0]
    assert corners[corners[:, 0].argmax(), 1] > 20, "the right end is lower"


@pytest.mark.parametrize(
    "files",
    [
        {
            "annotations.xml": cvat({'name="a.jpg" subset="Train"': OBJECTS, 'name="a.jpg" subset="Validation"': []}),
            **dict.fromkeys(["images/Train/a.jpg", "images/Validation/a.jpg"]),
        },
        {"train/a.json": labelme(), "train/a.jpg": None, "val/a.json": labelme([]), "val/a.jpg": None},
        {"train/a.xml": voc(), "train/a.jpg": None, "valid/a.xml": voc([]), "valid/a.jpg": None},
        {
            "annotations/instances_train2017.json": json.dumps(coco()),
            "annotations/instances_val2017.json": json.dumps(coco({"a.jpg": []})),
            **dict.fromkeys(["train2017/a.jpg", "val2017/a.jpg"]),
        },
    ],
)
def test_a_whole_data_set_in_any_format_has_splits(tmp_path, files):
    root = write_tree(tmp_path / "set", files)
    train, val = read_data(root, split="train"), read_data(validation_source(root))
    assert (objects_of(train), objects_of(val)) == (EXPECTED, [[]])
    assert "train" in train.files[0].removeprefix(str(root)).lower()
    assert "val" in val.files[0].removeprefix(str(root)).lower()
    with pytest.raises(UserError, match="give the"):
        read_data(tmp_path)


@pytest.mark.parametrize(("suffix", "text"), [("xml", voc()), ("json", labelme())])
@pytest.mark.parametrize(("lines", "images"), [("a\nb", "set"), ("a\nb", "set/images"), ("{0}/a.jpg\n{0}/b.jpg", None)])
def test_a_split_file_may_lie_anywhere(tmp_path, suffix, text, lines, images):
    files = {f"set/Annotations/{name}.{suffix}": text for name in "ac"} | {
        f"set/images/{name}.jpg": None for name in "abc"
    }
    write_tree(tmp_path, files | {"x/y/z/val.txt": lines.format(tmp_path / "set/images")})
    assert sorted(objects_of(read_data(tmp_path / "x/y/z/val.txt", images and str(tmp_path / images)))) == [[], OBJECTS]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.xml": voc(), "b.jpg": None}, "images without an XML file, left out (such as b.jpg; to use them as back"),
        ({"a.xml": voc(), "more/b.xml": voc()}, ".xml files in subfolders, left out (such as b.xml"),
        ({"a.json": labelme(), "b.jpg": None}, "images without a JSON file, left out (such as b.jpg"),
        ({"a.json": labelme(), "coco.json": json.dumps(coco())}, "not labelme's, left out (such as coco.json)"),
    ],
)
def test_no_file_is_passed_over_without_a_word(tmp_path, caplog, files, words):
    assert objects_of(read_files(tmp_path, files)) == EXPECTED
    assert words in caplog.text


def test_a_label_that_was_typed_in_two_ways_is_pointed_out(tmp_path, caplog):
    assert len(read_files(tmp_path, {"a.json": labelme().replace("dog", "Cat.")}).classes) == 2
    assert "kept apart (such as 'Cat.' and 'cat'): 2" in caplog.text


def with_fields(**fields):
    content = coco()
    content["annotations"][0] |= fields
    return {"a.json": json.dumps(content)}


def voc_with(inside):
    return {"a.xml": voc().replace("<object>", f"<object>{inside}", 1)}


def attribute(name, value):
    return f"<attributes><attribute><name>{name}</name><value>{value}</value></attribute></attributes>"


@pytest.mark.parametrize(
    ("files", "column"),
    [
        (with_fields(ignore=1), "difficult"),
        (with_fields(difficult="true"), "difficult"),
        (with_fields(attributes={"occluded": True, "is_crowd": True}), "crowd"),
        (voc_with("<ignore>1</ignore>"), "difficult"),
        (voc_with(attribute("iscrowd", "True")), "crowd"),
        ({"a.json": labelme().replace('"label"', '"flags": {"Ignore": true}, "label"', 1)}, "difficult"),
        ({"a.json": labelme().replace('"label"', '"difficult": true, "label"', 1)}, "difficult"),
        ({"a.json": labelme().replace("cat", "__ignore__")}, "crowd"),
        ({"a.xml": cvat().replace("/>", '><attribute name="difficult">true</attribute></box>', 1)}, "difficult"),
    ],
)
def test_a_flag_to_ignore_an_object_is_honoured(tmp_path, files, column):
    annotations = read_files(tmp_path, files)
    assert getattr(annotations, column).tolist() == annotations.ignored.tolist() == [True, False]


@pytest.mark.parametrize(
    "files",
    [
        with_fields(bbox=[12, 5, 16, 20], attributes={"rotation": 0.0}, ignore=0, angle="0"),
        with_fields(bbox=[10, 7, 20, 16], segmentation=[], attributes={"rotation": 90.0}),
        with_fields(bbox=[12, 5, 16, 20], segmentation=[[12, 5, 28, 5, 20, 25]], attributes={"rotation": 90.0}),
        with_fields(bbox=[12, 5, 28, 25], bbox_mode=0),
        with_fields(bbox=[28, 25, -16, -20]),
        with_fields(bbox=[0, 0, 0, 0], segmentation=[[12, 5, 28, 5, 20, 25]]),
        with_fields(bbox=[12, 5, None, float("nan")], segmentation=[[12, 5, 28, 5, 20, 25]]),
        {"a.xml": voc([("cat", [10, 7, 30, 23])], inside=attribute("rotation", 270))},
        {"a.xml": voc([("cat", [27, 5, 13, 25]), OBJECTS[1]])},
    ],
)
def test_a_box_with_one_sensible_reading_gets_it(tmp_path, files):
    annotations = read_files(tmp_path, files)
    assert (annotations.boxes[0].tolist(), annotations.areas[0]) == ([12, 5, 28, 25], 320)


@pytest.mark.parametrize("bbox", [[np.inf, np.inf, -np.inf, -np.inf], [None] * 4, [], None])
def test_an_empty_shape_is_dropped_alone(tmp_path, bbox):
    annotations = read_files(tmp_path, with_fields(bbox=bbox, segmentation=[]))
    assert (objects_of(annotations), annotations.repairs) == ([OBJECTS[1:]], {"boxes with no area, dropped": 1})


@pytest.mark.parametrize(("given", "areas"), [((1, 0.4), [2400, 0.4]), ((100, 100), [2400, 16]), ((30, 9), [30, 9])])
def test_a_placeholder_area_is_replaced(tmp_path, given, areas):
    content = coco({"a.jpg": [("cat", [0, 0, 60, 40]), ("cat", [1, 1, 5, 5])]})
    for item, area in zip(content["annotations"], given, strict=True):
        item["area"] = area
    annotations = read_data(write_coco(tmp_path, content))
    assert (annotations.areas.tolist(), bool(annotations.repairs)) == (areas, list(given) != areas)


def test_images_may_lie_in_two_usual_places_that_share_no_name(tmp_path):
    files = {"t.json": json.dumps(coco(dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"], OBJECTS))), "b.jpg": None}
    assert read_files(tmp_path, files | {"images/c.jpg": None}).files[2] == str(tmp_path / "images/c.jpg")
    with pytest.raises(UserError, match="1 of 3 images are missing"):
        read_files(tmp_path, {"images/a.jpg": None})


def test_an_image_that_is_listed_twice(tmp_path):
    same, other = coco({"a.jpg": OBJECTS, "./a.jpg": OBJECTS[::-1]}), coco({"a.jpg": OBJECTS, "./a.jpg": OBJECTS[1:]})
    write_tree(
        tmp_path / "set",
        {"a.jpg": None, "a.xml": voc(), "same.json": json.dumps(same), "other.json": json.dumps(other)},
    )
    write_tree(tmp_path / "set", {"less.json": json.dumps(coco({"a.jpg": OBJECTS[1:]}))})
    (tmp_path / "link").symlink_to(tmp_path / "set")
    for data in (tmp_path / "set/same.json", [tmp_path / "set/a.xml", tmp_path / "link/same.json"]):
        annotations = read_data(data, split="train")
        assert (objects_of(annotations), list(annotations.repairs)) == (EXPECTED, ["repeated images, counted once"])
    assert read_data(tmp_path / "set/same.json").repairs == {"repeated images, scored as written": 1}
    for data in (tmp_path / "set/other.json", [tmp_path / "set/a.xml", tmp_path / "link/less.json"]):
        with pytest.raises(UserError, match=r"a\.jpg: the images .* are this one file, with different boxes"):
            read_data(data)


LVIS = coco()
LVIS["images"][0] |= {"neg_category_ids": [], "not_exhaustive_category_ids": []}
REFUSED = {
    "unit and centre are unknown": with_fields(angle=0.3),
    "the angle '30', whose": voc_with("<angle>30</angle>"),
    "bbox_mode 4": with_fields(bbox_mode=4),
    "ignore must be 0 or 1": with_fields(ignore=-1),
    "LVIS's rules": {"a.json": json.dumps(LVIS)},
    "the file is empty": {"a.json": " \n"},
    "code fence": {"a.json": f"Here it is:\n```json\n{json.dumps(coco())}\n```"},
    "line 2 has a comment": {"a.json": json.dumps(coco()).replace("{", "{\n// by hand\n", 1)},
    "JSON Lines": {"a.json": '{"images": []}\n{"images": []}'},
    "a 'cuboid' with 2 points": {"a.json": labelme(shapes=[shape("cuboid", [1, 1], [5, 5])])},
    "line 6: a <cuboid> is not read": {"a.xml": cvat(inside='<cuboid label="cat"/>')},
    "line 4: xtl must be a number": {"a.xml": cvat().replace('xtl="10"', 'xtl="1,0"')},
    "CVAT for video": {"a.xml": '<annotations><track label="cat"/></annotations>'},
    "Create ML": {"a.json": '[{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {"x": 1}}]}]'},
    "Label Studio": {"a.json": '[{"annotations": [{"result": [{"value": {"rectanglelabels": ["cat"]}}]}]}]'},
    "VGG Image Annotator": {"a.json": '{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}'},
    "KITTI": {"a.txt": "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"},
    "DOTA": {"a.txt": "gsd:0.1\n1 1 9 1 9 9 1 9 small-vehicle 0\n"},
    "VisDrone": {"annotations/a.txt": "684,8,273,116,0,0,0,0\n"},
    "TensorFlow's CSV": {"_annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n"},
    "TFRecord": {"cats.tfrecord": ""},
    "found images, but no labels": {},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause(tmp_path, message):
    with pytest.raises(UserError, match=message):
        read_files(tmp_path, REFUSED[message])
