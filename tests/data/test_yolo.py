import os
import subprocess
import sys

import numpy as np
import pytest

from detlight.data.sources import absolute_source, read_data, validation_source
from detlight.errors import UserError
from tests.data.writers import EXPECTED, OBJECTS, exif, objects_of, write_image, write_tree, yolo

NAMES = "names: [cat, dog]\n"
VAL = [OBJECTS[1:]]


def two_splits(train="images/train", val="images/val"):
    """Both have an image called a.jpg, so that a mix-up shows."""
    texts = {train: yolo(), val: yolo(VAL[0])}
    labels = {f"{folder.replace('images', 'labels')}/a.txt": text for folder, text in texts.items()}
    return labels | {f"{folder}/a.jpg": None for folder in texts}


ROBOFLOW = two_splits("train/images", "valid/images")
LISTS = {"train.txt": "data/images/train/a.jpg\n", "Validation.txt": "data/images/val/a.jpg\n"}
DATA_SETS = {
    "Ultralytics": two_splits()
    | {"data.yaml": "path: .\ntrain: images/train\nval: images/val\nnames:\n 1: dog\n 0: cat"},
    "a stale path": two_splits() | {"x.yml": f"path: ../datasets/x\ntrain: images/train\nval: images/val\n{NAMES}"},
    "from Colab": ROBOFLOW | {"data.yaml": f"train: /content/x/train/images\nval: D:\\x\\valid\\images\n{NAMES}"},
    "Roboflow": ROBOFLOW
    | {"data.yaml": f"train: ../train/images\nval: ../valid/images\ntest: ../test\nnc: 2\n{NAMES}"},
    "split folders": ROBOFLOW | {"data.yaml": f"train: train\nvalid: [valid]\ntest:\n{NAMES}"},
    "CVAT": two_splits() | LISTS | {"data.yaml": f"path: ./\nTrain: train.txt\nValidation: Validation.txt\n{NAMES}"},
    "CVAT's YOLO 1.1": two_splits("obj_train_data", "obj_valid_data")
    | {
        "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\nbackup = x/",
        "obj.names": "cat\r\ndog\r\n\r\n",
        "train.txt": "data/obj_train_data/a.jpg",
        "valid.txt": "data/obj_valid_data/a.jpg",
    },
    "only names": two_splits() | {"data.yaml": NAMES},
    "no yaml": two_splits() | {"classes.txt": "cat\ndog"},
    "Roboflow's Darknet": two_splits("train", "valid")
    | {f"{s}/_darknet.labels": "cat\ndog" for s in ("train", "valid")},
}


@pytest.mark.parametrize("layout", DATA_SETS)
def test_a_data_set_gives_the_split_that_is_meant(tmp_path, layout):
    root = write_tree(tmp_path / "set", DATA_SETS[layout])
    described = [root / name for name, text in DATA_SETS[layout].items() if "train" in (text or "") and "names" in text]
    for source in (root, *described):
        assert objects_of(read_data(source, split="train")) == objects_of(read_data(f"{source}:train")) == EXPECTED
        assert objects_of(read_data(source, need_images=False)) == VAL
        assert objects_of(read_data(validation_source(source), split="train")) == VAL


ONE = {"images/a.jpg": None, "labels/a.txt": yolo(), "classes.txt": "cat\ndog\n"}
BESIDE = {"a.jpg": None, "a.txt": yolo(), "classes.txt": "cat\ndog\n"}


@pytest.mark.parametrize(
    ("files", "source", "images"),
    [
        (ONE | {"notes.json": '{"categories": []}'}, ".", None),  # Label Studio
        (ONE, "images", None),
        (ONE, "labels", None),
        (BESIDE, ".", None),  # labelImg
        (BESIDE | {"list.txt": "# all\na.jpg\n\na.jpg\n"}, "list.txt", None),
        (two_splits() | {"data.yaml": NAMES}, "images/train", None),
        (two_splits() | {"data.yaml": NAMES, "splits/train.txt": "a.jpg"}, "splits/train.txt", None),
        (ROBOFLOW | {"data.yaml": NAMES}, "train", None),
        ({f"set/{name}": text for name, text in ONE.items()} | {"x/y.txt": "../set/images/a.jpg"}, "x/y.txt", None),
        ({f"set/{name}": text for name, text in ONE.items()} | {"x/y.txt": "a.jpg"}, "x/y.txt", "set"),
        ({"photos/a.jpg": None, "x/A.TXT": yolo(), "x/classes.txt": "cat\ndog"}, "x", "photos"),
        (
            {"photos/a.jpg": None, "x/labels/train/a.txt": yolo(), "x/data.yaml": f"train: train.txt\n{NAMES}"}
            | {"x/train.txt": LISTS["train.txt"]},
            "x/data.yaml",
            "photos",
        ),
    ],
)
def test_a_folder_or_a_list(tmp_path, files, source, images):
    annotations = read_data(write_tree(tmp_path, files) / source, images and str(tmp_path / images))
    assert objects_of(annotations) == EXPECTED
    assert (annotations.category_ids, annotations.image_ids.tolist()) == ((0, 1), ["a"])


def read_labels(folder, text, config=NAMES):
    return read_data(write_tree(folder, ONE | {"labels/a.txt": text, "data.yaml": f"val: images\n{config}"}))


@pytest.mark.parametrize(
    ("text", "config"),
    [
        ("1 0.5 0.5 0.5 0.25", NAMES),
        ("\ufeff\r\n1.0\t.5  5e-1 0.5 0.25 \r\n# done\r\n", NAMES),
        ("1 0,5 0,5 0,5 0,25", NAMES),
        ("1,0.5,0.5,0.5,0.25", NAMES),
        ("1, 0.5, 0.5, 0.5, 0.25", NAMES),
        ("1 0.5 0.5 0.5 0.25 17", NAMES),  # a track
        ("1 0.5 0.5 -0.5 0.25", NAMES),
        ("1 0.25 0.375 0.75 0.4 0.5 0.625", NAMES),
        ("1 0.25 0.5 0.5 0.375 0.75 0.5 0.5 0.625", NAMES),  # an oriented box
        ("1 0.5 0.5 0.5 0.25 0.1 0.1 2 0.9 0.9 2", f"kpt_shape: [2, 3]\n{NAMES}"),
        ("2 0.5 0.5 0.5 0.25", "names: [cat, dog, dog]"),
    ],
)
def test_lines(tmp_path, text, config):
    assert objects_of(read_labels(tmp_path, text, config)) == [[("dog", [16, 18, 48, 30])]]


def test_a_polygon_is_an_outline(tmp_path):
    outlines = read_labels(tmp_path, yolo() + "1 0.25 0.5 0.75 0.5 0.5 1").read_outlines()
    assert outlines.present.tolist() == [False, False, True]
    np.testing.assert_array_equal(outlines[2], [[[16, 24], [48, 24], [32, 48]]])


def test_names_stay_text_and_may_be_absent(tmp_path):
    assert read_labels(tmp_path, yolo(), "names: [no, 007, 1.10, null]").classes == ("no", "007", "1.10", "null")
    assert read_labels(tmp_path, "3 0.5 0.5 0.5 0.5", "nc: 5").classes == ("3",)


def test_shares_are_of_the_upright_image(tmp_path):
    write_tree(tmp_path, ONE | {"labels/a.txt": "0 0.5 0.75 1 0.5"})
    write_image(tmp_path / "images/a.jpg", exif=exif(6))
    annotations = read_data(tmp_path)
    assert (annotations.boxes.tolist(), annotations.sizes.tolist()) == ([[0, 32, 48, 64]], [[64, 48]])


def test_every_file_is_used_or_counted(tmp_path):
    others = {"images/b.jpg": None, "images/c.heic": "x", "labels/d.txt": yolo(), "labels/README.txt": "Hello"}
    write_tree(tmp_path / "set", ONE | others)
    write_tree(tmp_path / "more", ONE)
    for kind in ("images", "labels"):
        (tmp_path / "set" / kind / "linked").symlink_to(tmp_path / "more" / kind)
    annotations = read_data(tmp_path / "set")
    assert dict(zip(annotations.image_ids.tolist(), objects_of(annotations), strict=True)) == {
        "a": OBJECTS,
        "b": [],
        "linked/a": OBJECTS,
    }
    assert annotations.repairs == {
        "images without a label file, taken as background": 1,
        "label files without an image, left out (such as d.txt)": 1,
        "files in a format that is not read, left out (such as c.heic)": 1,
    }


@pytest.mark.parametrize(
    ("text", "config", "message"),
    [
        ("0 32 24 20 10", NAMES, r"a\.txt, line 1: coordinates must be shares"),
        ("0 0.5 nan 0.1 0.1", NAMES, "line 1: coordinates must be shares"),
        ("\n2 0.5 0.5 0.1 0.1", NAMES, "line 2: the class 2 is not one of the 2"),
        ("0.5 0.5 0.1 0.1", NAMES, "got 4 numbers"),
        ("0 0.5 0.5 0.1 0.1 0.93", NAMES, "confidence"),
        ("0 0.5 0.5 0.1 0.1 0.2 0.2 2 0.3 0.3 2", NAMES, "kpt_shape"),
        ("cat 0.5 0.5 0.1 0.1", NAMES, "line 1: expected 'class x y width height'"),
        ("0 0.1 0.1 0.5 0.6\n1 0.2 0.1 0.7 0.9", NAMES, "looks like corners"),
        (yolo(), f"nc: 3\n{NAMES}", "nc is 3, but there are 2 names"),
        (yolo(), "names: {0: cat, 0: dog}", "'0' is given twice"),
        (yolo(), f"```yaml\n{NAMES}```", "code fence"),
        (yolo(), "names: cat dog", "names must be a list"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, config, message):
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path, text, config)


def test_a_missing_split_is_never_replaced_by_another(tmp_path, caplog):
    root = write_tree(tmp_path, ONE | {"data.yaml": f"train: images\nval: valid/images\n{NAMES}"})
    assert validation_source(root) is None
    with pytest.raises(UserError, match=r"data\.yaml: there is no .*valid/images"):
        read_data(root)
    with pytest.raises(UserError, match=r"has no test split; write .*:train or .*:val"):
        read_data(f"{root}:test")
    (root / "data.yaml").write_text(f"train: images\nval: ./images\n{NAMES}")
    assert validation_source(root) is None, "scores on the training images would mislead"
    write_tree(root, {"list.txt": "images/a.jpg\nimages/gone.jpg"})
    with pytest.raises(UserError, match=r"'images/gone\.jpg'.*1 of 2 images are missing"):
        read_data(root / "list.txt", need_images=False)
    assert caplog.text.count("its val split is not used") == 1


def test_a_path_that_could_mean_two_folders_is_refused(tmp_path):
    write_tree(tmp_path, ROBOFLOW)
    root = write_tree(tmp_path / "set", DATA_SETS["Roboflow"])
    with pytest.raises(UserError, match="could mean"):
        read_data(root)
    (root / "data.yaml").write_text(DATA_SETS["Roboflow"]["data.yaml"] + "roboflow: {version: 1}")
    assert read_data(root).files[0].startswith(str(root))


def test_names_that_are_not_ascii_in_an_ascii_locale(tmp_path):
    write_tree(tmp_path, {"é.jpg": None, "é.txt": yolo(), "list.txt": "é.jpg"})
    code = "import sys, detlight.data.sources as s; print(ascii(s.read_data(sys.argv[1]).image_ids.tolist()))"
    locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "list.txt"], env=locale) == b"['\\xe9']\n"


def test_sources_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = ["set/data.yaml:test", "bccd:val", "scenes:count=3", "holdout:part=val:fold:part=train,fold=2:a:b"]
    inner = f"fold:part=train,fold=2,of=5,seed=0:{tmp_path}/a:b"
    assert absolute_source(given) == [
        f"{tmp_path}/{given[0]}",
        *given[1:3],
        f"holdout:part=val,share=0.2,seed=0:{inner}",
    ]
    assert absolute_source("x") == f"{tmp_path}/x"
