import numpy as np
import pytest
from PIL import Image

from detlight.data import files
from detlight.data.formats import flaws
from detlight.data.images import read_image
from detlight.data.sources import read_data
from detlight.errors import UserError
from tests.data import writers
from tests.data.writers import EXPECTED, OBJECTS, coco, objects_of, unscaled_sample, voc, write_coco, write_voc


def test_harmless_flaws_are_repaired_and_counted_in_one_line(tmp_path, caplog):
    flawed = [[-2, 30, 20, 49], [5, 5, 5, 9], [9, 9, 4, 20], [70, 5, 80, 9]]
    annotations = read_data(write_coco(tmp_path, coco({"a.jpg": OBJECTS * 2 + [("cat", box) for box in flawed]})))
    assert unscaled_sample(annotations)[1] == [box for _, box in OBJECTS] + [[0, 30, 20, 48], [4, 9, 9, 20]]
    assert len(annotations.boxes) == 6
    assert annotations.boxes[-2].tolist() == flawed[0], "scored as written, as pycocotools does"
    assert [record.getMessage().partition(": ")[2] for record in caplog.records] == [
        "boxes drawn backwards, put in order: 1; boxes with no area, dropped: 1; "
        "boxes wholly outside the image, dropped: 1; boxes partly outside the image, clipped for training: 1; "
        "repeated boxes, dropped for training and scored as written: 2"
    ]


def test_a_clean_set_is_read_in_silence(tmp_path, caplog):
    assert not read_data(write_coco(tmp_path)).repairs
    assert not caplog.records


@pytest.mark.parametrize("need_images", [True, False])
@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0.15, 0.1, 0.3, 0.4], [0.55, 0.4, 0.4, 0.5]], "looks normalised"),
        ([box for _, box in OBJECTS], "looks like corners"),
        ([[50, 40, 40, 30], [60, 30, 20, 40]], "has no area or lies mostly outside"),
    ],
)
def test_boxes_in_another_convention_are_refused(tmp_path, boxes, message, need_images):
    content = coco()
    for item, box in zip(content["annotations"], boxes, strict=True):
        item["bbox"] = box
    with pytest.raises(UserError, match=rf"truth\.json: annotations\[\d\] of 'a\.jpg' {message}"):
        read_data(write_coco(tmp_path, content), need_images=need_images)


def test_the_area_gives_away_corners_that_stay_inside_the_image(tmp_path):
    content = coco()
    for item in content["annotations"]:
        item.update(bbox=[5, 4, 20, 14], area=300)
    assert read_data(write_coco(tmp_path, content)).boxes[0].tolist() == [5, 4, 25, 18]
    for item in content["annotations"]:
        item["area"] = 150
    with pytest.raises(UserError, match="looks like corners"):
        read_data(write_coco(tmp_path, content))


def test_one_normalised_file_among_good_ones_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"b\.xml: object 1 looks normalised"):
        read_data(write_voc(tmp_path, {"a": voc(), "b": voc([("cat", [-0.8, -0.7, 0.6, 0.9])])}))


def test_sizes_written_as_voc_corners_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.xml: object 1 has no area"):
        read_data(write_voc(tmp_path, {"a": voc([("cat", [30, 20, 10, 10]), ("cat", [40, 30, 12, 9])])}))


@pytest.mark.parametrize("size", [(128, 96), (62, 46), (64, 64)])
def test_a_size_that_contradicts_the_image_is_refused(tmp_path, size):
    with pytest.raises(UserError, match=rf"'a\.jpg'\) gives the size {size[0]} x {size[1]}, but the image is 64 x 48"):
        read_data(write_coco(tmp_path, coco(size=size)))


@pytest.mark.parametrize("need_images", [True, False])
def test_a_size_that_its_own_boxes_contradict_is_stale(tmp_path, need_images):
    images = {"a.jpg": OBJECTS, "b.jpg": [("cat", [1, 1, 9, 9])]}
    annotations = read_data(write_coco(tmp_path, coco(images, size=(32, 24))), need_images=need_images)
    assert objects_of(annotations) == list(images.values())
    assert annotations.sizes[0].tolist() == [48, 64]


def photos(folder, orientations, size, objects):
    names = [f"{i}.jpg" for i in range(len(orientations))]
    for name, orientation in zip(names, orientations, strict=True):
        writers.write_image(folder / name, exif=writers.exif(orientation))
    return read_data(writers.write_json(folder / "truth.json", coco(dict.fromkeys(names, objects), size=size)))


CORNER = [("cat", [2, 3, 20, 21])]  # fits either way up


@pytest.mark.parametrize(
    ("orientations", "size", "objects", "upright"),
    [
        ([6], (48, 64), CORNER, True),
        ([6], (64, 48), CORNER, False),
        ([3], (64, 48), CORNER, True),
        ([3, 8], (64, 48), CORNER, False),  # the second photo shows that the tool ignored the tag
        ([6], (0, 0), CORNER, True),
        ([6], (0, 0), [("cat", [50, 3, 62, 21])], False),
        ([6], (64, 48), [("cat", [3, 50, 21, 62])], True),  # a browser showed it upright
    ],
)
def test_boxes_meet_the_pixels_that_they_were_drawn_on(tmp_path, orientations, size, objects, upright):
    pixels, boxes = unscaled_sample(photos(tmp_path, orientations, size, objects))
    stored = np.asarray(Image.open(tmp_path / "0.jpg"))
    turned = np.rot90(stored, {3: 2, 6: -1}[orientations[0]])
    np.testing.assert_allclose(pixels, turned if upright else stored, atol=2)
    np.testing.assert_allclose(read_image(tmp_path / "0.jpg"), turned, atol=2)
    assert boxes == [objects[0][1]]


def test_a_file_that_is_no_image_stops_the_run_before_training(tmp_path):
    path = write_coco(tmp_path)
    (tmp_path / "a.jpg").write_text("<html>404</html>")
    with pytest.raises(UserError, match=r"a\.jpg: damaged, or not an image"):
        read_data(path)
    assert objects_of(read_data(path, need_images=False)) == EXPECTED


def test_limits(tmp_path):
    crowded = coco({"a.jpg": OBJECTS[:1] * (flaws.MAX_BOXES + 1)})
    with pytest.raises(UserError, match=r"'a\.jpg'\) has more than the limit of 50,000 boxes"):
        read_data(write_coco(tmp_path, crowded))
    for name, limit, data in (("big.json", files.MAX_FILE_BYTES, "big.json"), ("big.xml", files.MAX_XML_BYTES, ".")):
        with (tmp_path / name).open("wb") as file:
            file.truncate(limit + 1)  # sparse
        with pytest.raises(UserError, match=f"{name}: .* the limit is"):
            read_data(tmp_path / data)
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("thruth.json", "no such file or folder. Did you mean 'truth.json'"),
        ("a.jpg", "expected a COCO .json file"),
        ("scenes:cuont=3", "Did you mean 'count'"),
        ("scenes:count=-3", "count must be a whole number from 1"),
        ("bccd:tset", "Did you mean 'bccd:test'"),
        ([], "no data was named"),
    ],
)
def test_a_mistyped_source(tmp_path, monkeypatch, data, message):
    monkeypatch.chdir(write_coco(tmp_path).parent)
    with pytest.raises(UserError, match=message):
        read_data(data)
