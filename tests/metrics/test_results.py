import json
from dataclasses import replace

import numpy as np
import pytest

from detlight.data.results import read_detections, write_coco_results, write_voc_results
from detlight.errors import UserError
from tests.metrics.cases import detections, random_case, truth

TRUTH = truth([(0, [10, 20, 50, 80])], [(1, [0, 0, 9, 9])], image_ids=[42, 0], category_ids=[0, 7])
ENTRY = {"image_id": 42, "category_id": 7, "bbox": [10, 20, 40, 60], "score": 0.5}
EXPECTED = [(0, 1, 10, 20, 50, 80, 0.5)]


def rows(table):
    columns = np.column_stack([table.image_indices, table.class_indices, table.boxes, table.scores])
    return sorted(map(tuple, columns.tolist()))


@pytest.fixture
def read_json(tmp_path):
    def read(content, annotations=TRUTH, encoding="utf-8"):
        (tmp_path / "found.json").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return read_detections(tmp_path / "found.json", annotations)

    return read


@pytest.fixture
def read_devkit(tmp_path):
    def read(encoding="utf-8", annotations=TRUTH, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.txt").write_bytes(text.encode(encoding))
        return read_detections(tmp_path, annotations)

    return read


@pytest.mark.parametrize("seed", range(3))
def test_both_formats_read_back_what_was_written(seed, tmp_path):
    objects, found = random_case(seed)
    ids = [f"фото {index:03}" for index in range(8)] if seed else [2**60 + index for index in range(8)]
    classes = ("light", "traffic_light", "../a/b: 50%", "猫")
    annotations = truth(*objects, classes=classes, image_ids=ids, category_ids=(90, 0, "x", 3))
    table = detections(*found, sigmas=np.random.default_rng(seed).random((len(found), 4)))
    write_coco_results(tmp_path / "found.json", table, annotations)
    write_voc_results(tmp_path / "devkit", table, annotations)
    assert rows(read_detections(tmp_path / "devkit", annotations)) == rows(table)
    again = read_detections(tmp_path / "found.json", annotations)
    assert rows(again) == rows(table)
    np.testing.assert_array_equal(again.sigmas, table.sigmas)


def test_written_files_follow_each_formats_convention(tmp_path):
    table = detections((0, 1, [10, 20, 50, 80], 0.5))
    write_coco_results(tmp_path / "found.json", table, TRUTH)
    write_voc_results(tmp_path, table, TRUTH)
    assert json.loads((tmp_path / "found.json").read_bytes()) == [ENTRY]
    assert (tmp_path / "comp4_det_test_dog.txt").read_text() == "42 0.5 11.0 21.0 50.0 80.0\n"
    assert (tmp_path / "comp4_det_test_cat.txt").read_text() == ""


@pytest.mark.parametrize(
    "change",
    [
        {"image_id": "42", "category_id": "7"},
        {"image_id": "0.png", "category_id": 0, "category": "dog"},
        {"image_id": 42.0, "category_id": 7.0},
        {"image_id": "000042", "category_id": "dog"},
        {"score": "0.5", "bbox": ["10", "20", "40.0", "6e1"]},
        {"id": 0, "segmentation": {"counts": "abc"}, "sigmas": None},
    ],
)
def test_other_spellings_mean_the_same(change, read_json):
    assert rows(read_json([ENTRY | change])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, read_json, read_devkit):
    assert rows(read_json([ENTRY], encoding=encoding)) == EXPECTED
    assert rows(read_devkit(encoding, dog="\r\n 42\t.5  11 21 50 80 \r\n\r\n", cat="")) == EXPECTED


def test_a_second_id_of_a_class_means_that_class(read_json):
    assert rows(read_json([ENTRY | {"category_id": 3}], replace(TRUTH, category_aliases={3: "dog"}))) == EXPECTED


@pytest.mark.parametrize(("ids", "further", "wrong"), [([0, 7], 9, 3), (["cat", "dog"], "sofa", 1)])
def test_a_models_further_class_is_left_out_but_shifted_ids_are_refused(ids, further, wrong, read_json, capsys):
    annotations = replace(TRUTH, category_ids=tuple(ids))

    def read(*categories):
        return read_json([ENTRY | {"category_id": category} for category in categories], annotations)

    assert read(ids[0], further, ids[1]).class_indices.tolist() == [0, 1]
    assert "1 detections are of classes that the ground truth lacks" in capsys.readouterr().err
    for categories in (ids[1], further), (*ids, wrong):
        with pytest.raises(UserError, match=f"category {categories[-1]!r} is not in the ground truth"):
            read(*categories)


def test_an_image_may_go_by_its_file_if_no_other_ends_alike(read_json):
    annotations = replace(TRUTH, files=np.array(["/data/day/a.jpg", "night\\a.jpg"]))
    entries = [ENTRY | {"image_id": name} for name in ("night/a.jpg", "day/a.jpg")]
    assert read_json(entries, annotations).image_indices.tolist() == [1, 0]
    with pytest.raises(UserError, match=r"image 'a\.jpg' is not in the ground truth"):
        read_json([ENTRY | {"image_id": "a.jpg"}], annotations)


@pytest.mark.parametrize(
    "references",
    [
        [{"image_id": 0, "file_name": "0.png"}, {"image_id": 1, "file_name": "1.png"}],  # ids made from the names
        [{"image_id": 9, "file_name": "D:\\val\\0.JPG"}, {"image_id": 9, "file_name": "./1.png"}],
        [{"image_id": 42, "file_name": "frame.png"}, {"image_id": 0, "file_name": "other.png"}],
        [{"image_id": 0}, {"image_id": 1}],
        [{"image_id": "0.png"}, {"image_id": 0}],
    ],
)
def test_images_go_by_file_name_before_id(references, read_json):
    assert read_json([ENTRY | reference for reference in references]).image_indices.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("second", "message"), [("5.png", "image '5.png' is not in"), ("train/0.png", "both 'val/0.png' and 'train/0.png'")]
)
def test_a_file_of_another_split_is_refused(second, message, read_json):
    with pytest.raises(UserError, match=f"entry 2: {message}"):
        read_json([ENTRY | {"file_name": name} for name in ("val/0.png", second)])


def test_names_alone_are_enough(read_json):
    entry = {key: ENTRY[key] for key in ("bbox", "score")}
    assert rows(read_json([entry | {"filename": "0.png", "category_name": "dog"}])) == EXPECTED
    for rest, message in ({"image_id": 42}, "category ''"), ({"category_id": 7}, "image ''"):
        with pytest.raises(UserError, match=f"entry 1: {message} is not in the ground truth"):
            read_json([entry | rest])


def test_results_written_as_a_data_set_have_their_own_ids(read_json):
    content = {
        "images": [{"id": 0, "file_name": "0.png"}],
        "categories": [{"id": 0, "name": "dog"}],
        "annotations": [ENTRY | {"image_id": 0, "category_id": 0}],
    }
    assert rows(read_json(content)) == rows(read_json({"annotations": [ENTRY]})) == EXPECTED


def test_numbers_are_all_ids_or_all_class_names(read_json):
    annotations = replace(TRUTH, classes=("0", "1"), category_ids=(1, 2))
    for categories in (1, 2), ("1", "2"), (0, 1), ("0", "1"):
        found = read_json([ENTRY | {"category_id": category} for category in categories], annotations)
        assert found.class_indices.tolist() == [0, 1]
    with pytest.raises(UserError, match="category 0 is not in the ground truth"):
        read_json([ENTRY | {"category_id": category} for category in range(3)], annotations)


def test_a_misspelt_class_name_is_refused(read_json):
    with pytest.raises(UserError, match="category 'Dog' is not in the ground truth"):
        read_json([ENTRY | {"category": name} for name in ("cat", "Dog")])


def test_an_empty_list_is_no_detections(read_json):
    assert read_json([]).boxes.shape == (0, 4)


def test_an_id_that_could_mean_two_images_must_be_exact(read_json):
    annotations = truth([], [], image_ids=["042", "0042"], category_ids=[0, 7])
    assert read_json([ENTRY | {"image_id": "0042"}], annotations).image_indices.tolist() == [1]
    with pytest.raises(UserError, match="image 42 is not in the ground truth"):
        read_json([ENTRY], annotations)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([ENTRY, ENTRY | {"image_id": 5}], "entry 2: image 5 is not in the ground truth"),
        ([ENTRY | {"category_id": 1}], "entry 1: category 1 is not in the ground truth, which has 0, 7"),
        ([ENTRY, ENTRY | {"bbox": [0, float("nan"), 1, 1]}], "entry 2: a number is not finite"),
        ([ENTRY | {"score": float("-inf")}], "entry 1: a number is not finite"),
        ([ENTRY | {"score": "nan"}], "entry 1: a number is not finite"),
        ([ENTRY | {"bbox": [10, 20, -4, 60]}], "entry 1: the box has a negative side"),
        ([ENTRY | {"bbox": [0.1, 0.2, 0.4, 0.5]}], "look normalised"),
        ([ENTRY, ENTRY | {"bbox": [300, 300, 350, 390]}], "look like corners"),
        ([ENTRY | {"bbox": [1, 2, 3]}], r"length 4.*\[0\].bbox"),
        ([{"image_id": 42, "category_id": 7, "bbox": [1, 2, 3, 4]}], "missing required field `score`"),
        ([ENTRY | {"sigmas": [1, 1, 1, 1]}, ENTRY], "entry 2: it has no sigmas"),
        ([ENTRY | {"sigmas": [1, -1, 1, 1]}], "sigma is negative"),
        ({"detections": [ENTRY]}, "not COCO results, a list"),
        (json.dumps([ENTRY])[:-9], "not valid JSON"),
        ("", "not valid JSON"),
    ],
)
def test_faults_in_coco_results_are_named(content, message, read_json):
    with pytest.raises(UserError, match=f"found.json.*{message}"):
        read_json(content)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dog": "\n42 0.5 11 21 50"}, r"dog.txt, line 2: expected 'image score"),
        ({"dog": "42 0,5 11 21 50 80"}, "line 1: expected"),
        ({"dog": "42 nan 11 21 50 80"}, "line 1: a number is not finite"),
        ({"dog": "42 0.5 60 21 50 80"}, "line 1: the box has a negative side"),
        ({"dog": "42 0.5 0.1 0.2 0.5 0.8"}, "look normalised"),
        ({"cat": "0 1 1 1 9 9", "dog": "43 0.5 11 21 50 80"}, "dog.txt, line 1: image '43' is not in the ground truth"),
        ({"cat": "", "comp4_det_test_Dog": ""}, "no file is for the class 'dog'.*Did you mean"),
        ({"comp3_det_test_dog": "", "comp4_det_test_dog": ""}, "both comp3"),
        ({"000042": "dog 0.5 11 21 50 80"}, "no devkit file"),
    ],
)
def test_faults_in_devkit_files_are_named(files, message, read_devkit):
    with pytest.raises(UserError, match=message):
        read_devkit(**files)


def test_a_class_that_the_truth_lacks_is_left_out_with_a_note(read_devkit, capsys):
    assert rows(read_devkit(cat="", dog="42 0.5 11 21 50 80", sofa="42 1 1 1 9 9")) == EXPECTED
    assert "no class for 'sofa.txt'" in capsys.readouterr().err


def test_a_damaged_file_gives_a_result_or_a_user_error(tmp_path):
    rng, refused = np.random.default_rng(0), 0
    for name, content in ("found.json", json.dumps([ENTRY] * 2)), ("dog.txt", "42 0.5 11 21 50 80\n" * 2):
        for _ in range(200):
            damaged = bytearray(content.encode())
            damaged[rng.integers(len(damaged))] = rng.choice(list(b'\0\xff\n -.e9"{[,'))
            (tmp_path / name).write_bytes(damaged)
            try:
                table = read_detections(tmp_path / name if name == "found.json" else tmp_path, TRUTH)
                assert np.isfinite(table.boxes).all()
            except UserError:
                refused += 1
    assert 200 < refused < 400
