import json

import numpy as np
import pytest
from pycocotools import mask as run_lengths

from detlight.data.sources import align_classes, read_data
from detlight.errors import UserError
from tests.data.writers import EXPECTED, OBJECTS, coco, objects_of, write_coco, write_image, write_json

TWO = {"a.jpg": OBJECTS, "b.jpg": [("dog", [1, 2, 9, 12])]}


@pytest.mark.parametrize("ids", [[0, 1], [7, 900], [2**63 + 1, 2**70], ["007", "ab"], [3, "x"], [-5, 2**53 + 1]])
def test_any_ids_come_back_unchanged(tmp_path, ids):
    content = coco(TWO)
    for image, category, new in zip(content["images"], content["categories"], ids, strict=True):
        image["id"] = category["id"] = new
    for item in content["annotations"]:
        item.update(id=0, image_id=ids[item["image_id"]], category_id=ids[item["category_id"] - 1])
    annotations = read_data(write_coco(tmp_path, content))
    assert objects_of(annotations) == list(TWO.values())
    assert annotations.image_ids.tolist() == list(annotations.category_ids) == ids


def test_numbers_may_be_strings_or_floats(tmp_path):
    content = coco()
    content["images"][0].update(width="64", height=48.0)
    content["annotations"][0].update(image_id="0", category_id=1.0, bbox=["10", "5.0", "20", 20], iscrowd="0")
    content["annotations"][1].update(iscrowd=True, area="7.5")
    annotations = read_data(write_coco(tmp_path, content))
    assert objects_of(annotations) == EXPECTED
    assert annotations.crowd.tolist() == [False, True]
    assert annotations.areas.tolist() == [400, 7.5]


@pytest.mark.parametrize("nothing", [None, 0, float("nan")])
def test_placeholders_for_optional_fields(tmp_path, nothing):
    content = coco()
    content["images"][0].update(width=nothing, height=nothing)
    content["annotations"][0].update(area=nothing, iscrowd=nothing, segmentation=None)
    annotations = read_data(write_coco(tmp_path, content))
    assert objects_of(annotations) == EXPECTED
    assert (annotations.sizes.tolist(), annotations.areas.tolist()) == ([[48, 64]], [400, 625])
    assert not annotations.crowd.any()


def test_images_are_sorted_by_id_and_objects_keep_their_order(tmp_path):
    content = coco(TWO)
    content["images"].reverse()
    content["annotations"].reverse()
    assert objects_of(read_data(write_coco(tmp_path, content))) == [OBJECTS[::-1], TWO["b.jpg"]]


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_roboflows_parent_category_is_no_class(tmp_path, parent):
    content = coco()
    for category in content["categories"]:
        category["supercategory"] = parent
    content["categories"].insert(0, {"id": 0, "name": parent, "supercategory": "none"})
    annotations = read_data(write_coco(tmp_path, content))
    assert (annotations.classes, annotations.category_ids) == (("cat", "dog"), (1, 2))
    assert objects_of(annotations) == EXPECTED


def test_a_repeated_category_is_one_class_and_an_unused_one_stays(tmp_path):
    content = coco()
    content["categories"] += [{"id": 1, "name": "cat"}, {"id": 9, "name": "cat "}, {"id": 12, "name": "owl"}]
    content["annotations"].append({"image_id": 0, "category_id": 9, "bbox": [1, 1, 5, 5]})
    annotations = read_data(write_coco(tmp_path, content))
    assert (annotations.classes, annotations.category_aliases) == (("cat", "dog", "owl"), {9: "cat"})
    assert objects_of(annotations) == [[*OBJECTS, ("cat", [1, 1, 6, 6])]]


def test_validation_classes_are_matched_by_name_and_keep_their_ids(tmp_path):
    val = read_data(write_coco(tmp_path))
    aligned = align_classes(val, ("owl", "dog", "cat"))
    assert objects_of(aligned) == EXPECTED
    assert aligned.category_ids == (3, 2, 1)
    with pytest.raises(UserError, match=r"a\.jpg: the class 'dog' .* Did you mean 'Dog'"):
        align_classes(val, ("cat", "Dog"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_windows_encodings_and_names_in_any_script(tmp_path, encoding):
    images = {"größe 猫.jpg": [("Кошка", [1.25, 2.5, 30.75, 40])]}
    path = write_coco(tmp_path, coco(images))
    path.write_bytes(json.dumps(coco(images), ensure_ascii=False, indent=1).replace("\n", "\r\n").encode(encoding))
    assert objects_of(read_data(path)) == list(images.values())


def test_an_unnamed_code_page_is_not_guessed(tmp_path):
    path = tmp_path / "truth.json"
    path.write_bytes(json.dumps(coco({"a.jpg": [("café", [1, 2, 3, 4])]}), ensure_ascii=False).encode("cp1252"))
    with pytest.raises(UserError, match="line 1 is not UTF-8"):
        read_data(path)


LAYOUTS = {  # the annotations, the name in them, and the image
    "COCO": ("annotations/instances_val2017.json", "a.jpg", "val2017/a.jpg"),
    "CVAT": ("annotations/instances_default.json", "day/a.jpg", "images/day/a.jpg"),
    "Datumaro": ("annotations/instances_val.json", "a.jpg", "images/val/a.jpg"),
    "Roboflow": ("valid/_annotations.coco.json", "a.jpg", "valid/a.jpg"),
    "Label Studio": ("result.json", "../../label-studio/media/upload/3/1f-a.jpg", "images/1f-a.jpg"),
    "labelme": ("annotations.json", "JPEGImages\\a.jpg", "JPEGImages/a.jpg"),
    "FiftyOne": ("labels.json", "a.jpg", "data/a.jpg"),
    "another computer": ("truth.json", "C:\\Users\\me\\Photos\\a.jpg", "a.jpg"),
    "another case": ("truth.json", "Images\\A.JPG", "images/a.jpg"),
    "converted": ("truth.json", "a.png", "a.jpg"),
    "from a URL": ("truth.json", "my%20a.jpg", "my a.jpg"),
    "macOS accents": ("truth.json", "caf\u00e9.jpg", "cafe\u0301.jpg"),
    "far up": ("x/y/truth.json", "../../photos/a.jpg", "photos/a.jpg"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_images_are_found(tmp_path, layout):
    truth, name, image = LAYOUTS[layout]
    write_image(tmp_path / image)
    annotations = read_data(write_json(tmp_path / truth, coco({name: OBJECTS})))
    assert (tmp_path / image).samefile(annotations.files[0])
    assert objects_of(annotations) == EXPECTED


def test_the_images_option_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_coco(tmp_path / "labels")
    image = write_image(tmp_path / "far/away/a.jpg")
    assert read_data("~/labels/truth.json", "~/far/away").files.tolist() == [str(image)]


def test_a_missing_image_is_never_replaced_by_a_namesake(tmp_path):
    write_image(tmp_path / "a.jpg")
    path = write_json(tmp_path / "truth.json", coco({"a.jpg": OBJECTS, "night/a.jpg": OBJECTS}))
    with pytest.raises(UserError, match=r"truth\.json: image 1 \('night/a\.jpg'\).*1 of 2 images are missing"):
        read_data(path)
    assert len(read_data(path, need_images=False)) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
@pytest.mark.parametrize("form", ["polygon", "flat polygon", "runs", "packed runs"])
def test_an_object_without_a_box_gets_its_outlines(tmp_path, form):
    mask = np.zeros((48, 64), np.uint8, order="F")
    mask[5:25, 10:30] = 1
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=1))
    content = coco()
    content["annotations"][0]["bbox"] = []
    content["annotations"][0]["segmentation"] = {
        "polygon": [[10, 5, 20, 5, 15, 9], [30, 25, 20, 25, 25, 20]],
        "flat polygon": [10, 5, 30, 5, 30, 25],
        "runs": {"size": [48, 64], "counts": np.diff(changes, prepend=0).tolist()},
        "packed runs": {"size": [48, 64], "counts": run_lengths.encode(mask)["counts"].decode()},
    }[form]
    annotations = read_data(write_coco(tmp_path, content))
    assert objects_of(annotations) == EXPECTED
    assert annotations.read_outlines().present.tolist() == [True, False]


def test_outlines_stay_with_their_objects_through_sorting_dropping_and_unions(tmp_path):
    content = coco({"a.jpg": [("cat", [3, 3, 3, 9]), *OBJECTS], "b.jpg": TWO["b.jpg"]})
    for item in content["annotations"]:
        x, y, width, height = item["bbox"]
        item["segmentation"] = [[x, y, x + width, y, x, y + height]]
    content["annotations"].reverse()
    annotations = read_data(["scenes:count=2", write_coco(tmp_path, content)])
    outlines = annotations.read_outlines()
    bounds = [[*outlines[row][0].min(axis=0), *outlines[row][0].max(axis=0)] for row in range(len(outlines))]
    np.testing.assert_allclose(bounds, annotations.boxes)


def test_a_union_matches_classes_by_name_and_keeps_clashing_images_apart(tmp_path):
    first = write_coco(tmp_path / "one")
    second = write_coco(tmp_path / "two", coco({"a.jpg": [("dog", [1, 2, 9, 12]), ("owl", [4, 4, 8, 8])]}))
    annotations = read_data([first, second])
    assert objects_of(annotations) == [OBJECTS, [("dog", [1, 2, 9, 12]), ("owl", [4, 4, 8, 8])]]
    assert (annotations.image_ids.tolist(), annotations.category_ids) == (["1/0", "2/0"], (1, 2, 3))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file["images"].append(file["images"][0]), "2 images have the id '0'"),
        (lambda file: file["categories"].append({"id": 1, "name": "owl"}), "both 'cat' and 'owl'"),
        (lambda file: file["annotations"][1].update(image_id=5), r"annotations\[1\] has the image_id 5"),
        (lambda file: file["annotations"][1].update(category_id=0), r"annotations\[1\] has the category_id 0"),
        (lambda file: file["annotations"][1].update(bbox=[1, 2, 3]), r"annotations\[1\] needs a bbox of four"),
        (lambda file: file["annotations"][1].update(bbox=[1, 2, 3, float("nan")]), r"annotations\[1\].*NaN"),
        (lambda file: file["annotations"][1].pop("image_id"), r"`image_id` - at `\$\.annotations\[1\]`"),
        (lambda file: file.pop("images"), "not a COCO annotation file"),
    ],
)
def test_a_broken_entry_is_named(tmp_path, spoil, message):
    content = coco()
    spoil(content)
    with pytest.raises(UserError, match=rf"truth\.json: .*{message}"):
        read_data(write_json(tmp_path / "truth.json", content), need_images=False)
