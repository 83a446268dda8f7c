"""`predict --format`, and what `predict` says to a video."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO

import detlight
from detlight import check, predict
from detlight.data.images import find_images, load_image, read_image
from detlight.data.sources import read_data
from detlight.errors import UserError
from tests.inference.support import noise, save

CLASSES = ["no", "猫: <b> & #1"]
NAMES = {  # as the photos are called, and their copies
    "#1 a.b.JPG": "_1 a.b.jpg",
    "deep.tif": "deep.png",
    "rotated.jpg": "rotated.jpg",
    "sub/x.png": "sub_x.png",
    "sub_x.bmp": "sub_x_2.png",
    "sub_x.png.jpg": "sub_x_png.jpg",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/sub").mkdir(parents=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name, pixels in zip(NAMES, noise(len(NAMES), 50, 70), strict=True):
        pixels = pixels[..., 0].astype(np.uint16) * 16 if "deep" in name else pixels
        Image.fromarray(pixels).save(f"photos/{name}", **{"exif": exif} if "rotated" in name else {})
    save("model.ckpt", classes=CLASSES)
    return lambda *flags: predict.main(["--checkpoint", "model.ckpt", "photos", "--out", "photos/out", *flags])


@pytest.mark.parametrize("layout", ["coco", "voc", "yolo"])
def test_the_data_set_reads_back_as_the_detections_above_the_best_threshold(layout, run, tmp_path, monkeypatch):
    found = detlight.load("model.ckpt")([f"photos/{name}" for name in NAMES])
    least = float(np.median([float(each.scores[0]) for each in found]))  # which leaves some images without a label
    monkeypatch.setattr(
        "detlight.inference.predictor.Predictor.best_threshold", property(lambda _: least, lambda *_: None)
    )
    assert run("--format", layout) == run("--format", layout) == 0
    moved = shutil.move("photos/out", "moved")
    assert check.main([moved, "--out", "checked"]) == 0
    data = read_data(moved)
    indices = {file.rpartition("/")[2]: index for index, file in enumerate(data.files.tolist())}
    assert indices.keys() == set(NAMES.values())
    for (source, name), each in zip(NAMES.items(), found, strict=True):
        rows, kept = data.rows(indices[name]), each.scores >= least
        np.testing.assert_allclose(data.boxes[rows], each.boxes[kept], atol=0.011)
        assert [data.classes[index] for index in data.class_indices[rows]] == each.names[: len(rows)]
        copy, original = load_image(data, indices[name]), read_image(f"photos/{source}")
        assert np.array_equal(np.array(Image.open(data.files[indices[name]]).convert("RGB")), copy)
        assert copy.shape == original.shape == (70, 50, 3) if "rotated" in name else np.array_equal(copy, original)
    assert "Model-labelled" in (tmp_path / "moved/README.md").read_text()
    if layout == "coco":
        objects = COCO("moved/annotations/instances_train.json").anns.values()
        assert len(objects) == len(data.boxes)
        assert all(each["category_id"] > 0 and each["segmentation"] == [] for each in objects)  # CVAT needs both


def test_a_data_set_replaces_no_corrected_label_and_shares_no_folder(run, tmp_path):
    run("--format", "yolo", "--label_score", "0")
    with pytest.raises(UserError, match="folder of its own"):
        run("--format", "voc")
    (tmp_path / "photos/deep.tif").rename("deep.tif")
    with pytest.raises(UserError, match=r"folder of its own.*deep\.png"):
        run("--format", "yolo")
    (tmp_path / "photos/out/labels/rotated.txt").write_text("")
    with pytest.raises(UserError, match="changed after"):
        run("--format", "yolo")


def test_a_full_cap_is_pointed_out(run, capsys):
    run("--max_detections", "2", "--label_score", "0", "--no-pictures")
    assert "6 images may have more than 2 objects" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["clip.MP4", "clip.jpg"])
def test_a_video_is_called_a_video(name, run, tmp_path, capsys):
    (tmp_path / "clips").mkdir()
    (video := tmp_path / "clips" / name).write_bytes(b"\0\0\0\x1cftypisom\0\0\2\0isomiso2mp41" + bytes(99))
    assert predict.main(["--checkpoint", "model.ckpt", str(video), "photos/rotated.jpg", "--out", "out"]) == 2
    assert f"{name}: this is a video" in capsys.readouterr().err
    assert {row["image_id"] for row in json.loads((tmp_path / "out/detections.json").read_bytes())} == {
        "photos/rotated.jpg"
    }
    with pytest.raises(UserError, match="is a video"):
        read_image(*find_images(["clips"]))
