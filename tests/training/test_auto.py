"""`auto`: what is chosen from the data and the machine, and what a run says of settings that do not suit its data."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import detlight
from detlight import check, evaluate
from detlight import fit as command
from detlight.config.files import flatten, read_layers, read_yaml
from detlight.data.recipes import without_foreign_validation
from detlight.data.sources import read_data
from detlight.models.anchors import Anchors
from detlight.training.auto import choices
from detlight.training.auto.machine import Machine
from tests.training.support import fit, resolved, results, write_photos

LAPTOP, SERVER = Machine(has_gpu=False, has_bf16=False, cores=2), Machine(has_gpu=True, has_bf16=True, cores=16)
OFFLINE = ["--model.backbone.pretrained=false", "--wandb.mode=disabled", "--trainer.accelerator=cpu"]


def chosen_for(monkeypatch, annotations, machine=LAPTOP, **given):
    monkeypatch.setattr(choices, "this_machine", lambda _: machine)
    given = {"data.augmentation.vertical_flip": 0} | given  # its rule reads the images
    return choices.choose(resolved(["configs/auto.yaml", given], check_paths=False), annotations, None, {})


def test_one_command_holds_out_chooses_stores_and_resumes(tmp_path, monkeypatch, capsys):
    labels = write_photos(tmp_path / "photos", "scenes:count=20,seed=0,size=64")
    flags = ["--config", "configs/auto.yaml", "--data.train", str(labels), "--run_dir", str(tmp_path / "run"), *OFFLINE]
    monkeypatch.setattr(choices, "this_machine", lambda _: LAPTOP)
    assert command.main([*flags, "--trainer.max_steps=2", "--trainer.max_time=00:00:00:00"]) == 75
    assert "rpn.anchor_sizes=" in capsys.readouterr().out
    stored = read_yaml(tmp_path / "run/config.yaml")
    assert not [key for key, value in flatten(stored).items() if value == "auto" and key in choices.KEYS]
    monkeypatch.setattr(choices, "this_machine", lambda _: SERVER)
    assert command.main([*flags, "--trainer.max_steps=2"]) == 0
    assert read_yaml(tmp_path / "run/config.yaml")["model"] == stored["model"]
    train, val = (set(read_data(stored["data"][part]).files) for part in ("train", "val"))
    assert (len(train | val), len(train & val), results(tmp_path / "run")["images"]) == (20, 0, len(val))
    assert len(val) in (4, 5)  # a fifth, with every class
    capsys.readouterr()
    evaluate.main(["--checkpoint", str(tmp_path / "run/checkpoints/last.ckpt"), "--json"])
    found, own = json.loads(capsys.readouterr().out), results(tmp_path / "run")
    assert (found["detections"], found["AP50"]) == (own["detections"], pytest.approx(own["AP50"]))
    predictor = detlight.load(tmp_path / "run/checkpoints/last.ckpt")
    predictor.raise_caps(read_data(str(labels)))
    assert predictor.detector.rpn.test_proposals == stored["model"]["rpn"]["test_proposals"] < 1000
    assert check.main([str(labels), "--config", "configs/auto.yaml", "--out", str(tmp_path / "check")]) == 0


@pytest.mark.parametrize("seed", range(8))
def test_chosen_anchors_fit_boxes_of_any_size_and_shape(monkeypatch, seed):
    random, scenes = np.random.default_rng(seed), read_data("scenes:count=60,seed=0,size=64")
    side, count = int(random.integers(200, 3000)), len(scenes.boxes)
    areas = (side * np.exp(random.uniform(-3.5, -1.5) + random.uniform(0, 0.4) * random.normal(size=count))) ** 2
    ratios = np.exp(random.uniform(-1, 1) + random.uniform(0, 0.5) * random.normal(size=count))
    shapes = np.sqrt(np.column_stack([areas / ratios, areas * ratios]))
    data = replace(scenes, sizes=np.full_like(scenes.sizes, side), boxes=np.hstack([0 * shapes, shapes]))
    chosen = chosen_for(monkeypatch, data, (LAPTOP, SERVER)[seed % 2])
    half = torch.tensor(shapes * chosen["data.size.short_side"] / side).float() / 2
    anchors = Anchors(chosen["model.rpn.anchor_sizes"], chosen["model.rpn.aspect_ratios"]).shapes.flatten(0, 1)
    assert box_iou(torch.cat([-half, half], dim=1), anchors).amax(dim=1).quantile(0.05) > 0.5
    assert len(chosen["model.rpn.anchor_sizes"]) == len(chosen["model.backbone.strides"])


def test_choices_follow_the_machine_and_the_keys_that_are_given(monkeypatch):
    scenes = read_data("scenes:count=300,seed=0,size=640")
    machines = LAPTOP, SERVER, replace(SERVER, has_bf16=False), replace(LAPTOP, has_bf16=True)
    chosen = [chosen_for(monkeypatch, scenes, machine) for machine in machines]
    assert [each["trainer.precision"] for each in chosen] == ["32-true", "bf16-mixed", "16-mixed", "bf16-mixed"]
    assert chosen[0]["model.backbone.name"] != chosen[1]["model.backbone.name"]
    untrained = chosen_for(monkeypatch, scenes, **{"model.backbone.pretrained": False})
    assert [each["model.backbone.frozen_stride"] for each in (*chosen[:2], untrained)] == [8, None, None]
    small, large = (
        chosen_for(monkeypatch, scenes, **{"data.size.short_side": side, "model.backbone.strides": [16]})
        for side in (256, 512)
    )
    assert large["model.rpn.anchor_sizes"][0] == pytest.approx(
        [2 * each for each in small["model.rpn.anchor_sizes"][0]], abs=1
    )
    assert large["trainer.max_epochs"] < small["trainer.max_epochs"]


@pytest.mark.parametrize(
    ("source", "images", "flips"),
    [("bccd/ImageSets/Main/val.txt", 87, 0.5), ("bccd/ImageSets/Main/val.txt", 20, 0), ("chess/valid", 58, 0)],
)
def test_only_photos_that_surely_have_no_up_are_flipped_vertically(monkeypatch, real_data, source, images, flips):
    photos, key = read_data(str(real_data / source)).first_images(images), "data.augmentation.vertical_flip"
    assert chosen_for(monkeypatch, photos, **{key: "auto"})[key] == flips


def test_a_cpu_trains_longer_on_crops_around_small_objects(monkeypatch):
    large = read_data("scenes:count=300,seed=0,size=640")
    small, canvas = replace(large, boxes=large.boxes / 8), "data.augmentation.scale_jitter.canvas"
    cropped, whole = chosen_for(monkeypatch, small), chosen_for(monkeypatch, small, **{canvas: None})
    assert (cropped[canvas], cropped["data.augmentation.plain_share"]) == ([256, 256], 0)
    assert cropped["trainer.max_epochs"] > 2 * whole["trainer.max_epochs"]
    assert chosen_for(monkeypatch, large)[canvas] is chosen_for(monkeypatch, small, SERVER)[canvas] is None
    assert canvas not in chosen_for(monkeypatch, small, **{"data.augmentation": None})


@pytest.mark.parametrize(
    ("overrides", "val"),
    [
        ({}, "bccd:val"),
        ({"data.train": "bccd:trainval"}, "bccd:val"),
        ({"data.train": "mine.json"}, "auto"),
        ({"data": {"train": "voc2007:train"}}, "auto"),
        ({"data.val": "bccd:test", "data.train": "mine.json"}, "bccd:test"),
    ],
)
def test_a_recipes_validation_set_goes_only_with_its_own_training_set(overrides, val):
    layers = without_foreign_validation(read_layers(["configs/bccd/faster_rcnn.yaml"], overrides))
    assert resolved(layers, check_paths=False)["data"]["val"] == val


def test_a_run_says_when_its_anchors_or_its_size_do_not_suit_the_boxes(tmp_path, capsys):
    labels, quick = write_photos(tmp_path / "photos"), {"trainer.max_steps": 1, "data.val": "null"}
    assert fit(tmp_path / "far", quick | {"model.rpn.anchor_sizes": [[200], [400]]}) == 0
    assert "100% of the boxes match no anchor" in capsys.readouterr().err
    assert fit(tmp_path / "fitted", quick | {"model.rpn.anchor_sizes": "auto"}) == 0
    assert "warning" not in capsys.readouterr().err
    content = json.loads(labels.read_text())
    for annotation in content["annotations"]:
        annotation["bbox"][2:] = 3, 3
    labels.write_text(json.dumps(content))
    assert fit(tmp_path / "tiny", quick | {"data.train": labels}) == 0
    assert "100% of the boxes are under 6 pixels" in capsys.readouterr().err
