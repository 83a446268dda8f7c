import json
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from detlight import check
from detlight.data.dataset import DetectionDataset, collate
from detlight.data.images import read_image
from detlight.data.settings import Augmentation, ImageSize
from detlight.data.sources import REPEATED_BOXES, read_data
from detlight.data.trainable import read_training_data
from detlight.errors import UserError
from detlight.models.anchors import Anchors
from detlight.reports.anchor_coverage import best_overlaps
from tests.data.writers import OBJECTS, coco, write_coco, write_image, write_json, write_tree, yolo


@pytest.fixture
def run(tmp_path, capsys):
    def run(*arguments):
        status = check.main([*map(str, arguments), "--json", "--out", str(tmp_path / "out")])
        return status, json.loads(capsys.readouterr().out)

    return run


def test_counts_and_sizes(tmp_path, run):
    status, report = run(write_coco(tmp_path, coco({"a.jpg": [*OBJECTS * 2, ("cat", [5, 5, 5, 9])], "b.jpg": []})))
    assert (status, report["problems"]) == (0, [])
    assert (report["images"], report["empty_images"], report["boxes"], report["classes"]) == (2, 1, 4, ["cat", "dog"])
    assert (report["class_counts"], report["box_areas"]) == (
        {"cat": 2, "dog": 2},
        {"small": 4, "medium": 0, "large": 0},
    )
    assert report["sizes"]["box_width"] == {"least": 20, "5%": 20, "median": 22.5, "95%": 25, "most": 25}
    assert report["repairs"] == {"boxes with no area, dropped": 1, REPEATED_BOXES: 2}
    assert read_image(report["contact_sheet"]).shape == (312, 818, 3)


def test_every_problem_is_listed_and_the_rest_is_still_counted(tmp_path, run):
    train = write_coco(tmp_path / "train", coco(dict.fromkeys(("a.jpg", "cut.jpg", "gone.jpg", "small.jpg"), OBJECTS)))
    val = write_coco(tmp_path / "val", coco({"copy.jpg": [("Dog", [1, 1, 9, 9])]}))
    cut = train.with_name("cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-200])
    train.with_name("gone.jpg").unlink()
    write_image(train.with_name("small.jpg"), 60, 45, seed=9)
    status, report = run(train, "--val", val)
    assert (status, report["images"], report["val"]["boxes"]) == (2, 4, 1)
    wanted = ["1 of 4 images are missing", "but the image is 60 x 45", "the class 'Dog'", "cut.jpg: damaged"]
    assert all(words in problem for words, problem in zip(wanted, report["problems"], strict=True))
    assert report["in_train_and_val"] == [[str(train.with_name("a.jpg")), str(val.with_name("copy.jpg"))]]


def test_a_config_supplies_data_anchors_and_augmentation(tmp_path, run):
    config = tmp_path / "turned.yaml"
    config.write_text("extends: configs/instant.yaml\ndata.augmentation.rotation: {range: [45, 45]}\n")
    status, report = run("--config", config)
    anchors = report["anchors"]
    assert (status, report["images"], report["val"]["images"]) == (0, 48, 15)
    assert anchors["matched"] + anchors["weakly_matched"] + anchors["unmatched"] == report["boxes"]
    assert anchors["matched"] > anchors["unmatched"] == 0
    assert not read_image(report["contact_sheet"])[10:40, 10:40].any(), "a turned picture has black corners"
    config.write_text("model.rpn.anchor_sizes: [[2000]]\n")
    _, report = run("scenes:count=3", "--config", config)
    assert report["anchors"]["unmatched"] == report["boxes"]
    config.write_text("data.augmentation.rotaton: {}\n")
    with pytest.raises(UserError, match="Did you mean 'rotation'"):
        run("scenes:count=3", "--config", config)


def test_best_overlaps_equal_a_search_of_all_anchors(tmp_path):
    random = np.random.default_rng(0)
    corners = np.sort(random.uniform(0, [64, 48], (200, 2, 2)), axis=1).reshape(-1, 4)
    annotations = read_data(write_coco(tmp_path, coco({"a.jpg": [("thing", box) for box in corners.tolist()]})))
    size, anchors = ImageSize(150, 400), Anchors([[16, 24], [32, 48], [64, 96], [128, 160]], [0.5, 1, 2])
    assert collate([DetectionDataset(annotations, size)[0, 0]]).images.shape[2:] == (160, 224)
    everywhere = torch.cat(anchors((160, 224), [(20, 28), (10, 14), (5, 7), (3, 4)]))
    expected = box_iou(torch.tensor(corners * 150 / 48), everywhere).amax(dim=1)
    np.testing.assert_allclose(best_overlaps(annotations, size, (8, 16, 32), anchors), expected, atol=1e-5)


def test_the_command_imports_no_torch_and_prints_names_as_text(tmp_path):
    data = write_coco(tmp_path, coco({"a.jpg": [("[red]\x1b[2J", [1, 2, 30, 40])]}))
    command = [sys.executable, "-X", "importtime", "-m", "detlight.check", data, "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(check.__file__).parents[1], check=True)
    assert "[red]\\x1b[2J" in done.stdout
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "lightning", "albumentations"}


def crowded():
    content = coco()
    for item in content["annotations"]:
        item["iscrowd"] = 1
    return content


SELDOM = {"OneOf": {"p": 0.01, "transforms": [{"RandomCrop": {"height": 40, "width": 40}}]}}


@pytest.mark.parametrize(
    ("train", "val", "augmentation", "message"),
    [
        (crowded(), coco(), {}, "data.train has no objects to learn from.*all 2 are marked as a crowd"),
        (coco() | {"annotations": []}, coco(), {}, "data.train has no objects to learn from"),
        (coco(), crowded(), {}, "data.val has no objects to score"),
        (None, coco(), {"transforms": [SELDOM]}, r"failed on an image of 64 x 30, .*17\.jpg"),
        (coco(), coco(), {"transforms": ["Mosaic"]}, "Mosaic needs inputs.*use data.augmentation.mosaic"),
        (coco(), coco(), {"transforms": [{"OneOf": ["Blur", "FDA"]}]}, "FDA needs inputs"),
        (coco(), coco(), {"transforms": ["MaskDropout"]}, "MaskDropout needs inputs"),
        (coco(), coco(), {"rotation": {"labels": "outline"}}, "needs outlines"),
    ],
)
def test_check_and_training_refuse_the_same(tmp_path, run, train, val, augmentation, message):
    many = coco({f"{index}.jpg": [OBJECTS[0], ("dog", [1, 1, 9, 9])] for index in range(30)}, size=(0, 0))
    train, val = write_coco(tmp_path / "train", train or many), write_coco(tmp_path / "val", val)
    write_image(train.with_name("17.jpg"), 64, 30)
    config = write_json(tmp_path / "config.yaml", {"data": {"augmentation": augmentation}})
    status, report = run(train, "--val", val, "--config", config)
    with pytest.raises(UserError, match=message) as refusal:
        read_training_data(train, val, augmentation=msgspec.convert(augmentation, Augmentation))
    assert (status, report["problems"]) == (2, [str(refusal.value)])


def test_a_data_yaml_is_checked_whole_and_odd_images_are_listed(tmp_path, run):
    files = {f"labels/{name}.txt": yolo() for name in ("train/a", "train/b", "train/c", "val/a")}
    write_tree(tmp_path, files | {"data.yaml": "train: images/train\nval: images/val\nnames: [cat, dog]"})
    a, b, c, _ = (str(write_image(tmp_path / name.replace("labels", "images").replace("txt", "png"))) for name in files)
    Image.new("RGB", (64, 48), "red").save(c)
    status, report = run(tmp_path / "data.yaml")
    assert (status, report["images"], report["val"]["images"], len(report["in_train_and_val"])) == (0, 3, 1, 1)
    assert (report["identical_images"], report["blank_images"]) == ([[a, b]], [c])
