"""The data's features through `fit`, `evaluate` and `predict`."""

import json

import cv2
import numpy as np
import torch
import yaml

import detlight
from detlight import evaluate, predict
from detlight.data.images import load_image
from detlight.data.sources import read_data
from detlight.training.datamodule import DetectionData
from tests.data.writers import objects_of, write_tree, yolo
from tests.training.support import fit, results


def write_grey(folder, offset=None):
    """Scenes in YOLO's layout: 8-bit, or the same pixels plus `offset` in 16 bits."""
    scenes = read_data("scenes:count=10,size=64")
    labels = {f"labels/{i}.txt": yolo(found, scenes.classes, (64, 64)) for i, found in enumerate(objects_of(scenes))}
    write_tree(folder, labels | {"classes.txt": "\n".join(scenes.classes), "images/.keep": ""})
    for index in range(len(scenes)):
        grey = load_image(scenes, index)[..., 0].copy()
        grey[:4, :4], grey[:4, 4:8] = 0, 255 if index % 2 else 200
        cv2.imwrite(folder / f"images/{index}.png", grey if offset is None else grey + np.uint16(offset))
    return folder


def test_narrow_16_bit_images_train_and_predict_as_their_8_bits_do(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    found = {}
    for name, offset in {"shallow": None, "deep": 7936}.items():
        write_grey(tmp_path / name, offset)
        data = {f"data.{part}": f"holdout:part={part}:{name}" for part in ("train", "val")}
        assert fit(tmp_path / f"{name}_run", data | {"trainer.max_epochs": 1}) == 0
        checkpoint = str(tmp_path / f"{name}_run/checkpoints/last.ckpt")
        predict.main([f"{name}/images/0.png", "--checkpoint", checkpoint, "--out", f"{name}_found", "--no-pictures"])
        rows = json.loads((tmp_path / f"{name}_found/detections.json").read_text())
        found[name] = [row["score"] for row in rows], detlight.load(checkpoint)(f"{name}/images/0.png").scores.tolist()
    assert found["deep"] == found["shallow"]
    assert found["deep"][0] == found["deep"][1] != []

    stored = yaml.safe_load((tmp_path / "deep_run/config.yaml").read_text())["data"]["val"]
    assert stored == f"holdout:part=val,share=0.2,seed=0:{tmp_path / 'deep'}"
    capsys.readouterr()
    evaluate.main(["--checkpoint", checkpoint, "--json", "--out", "report"])
    assert json.loads(capsys.readouterr().out)["AP"] == results(tmp_path / "deep_run")["AP"]
    scores = [
        json.loads((tmp_path / name / "detections.json").read_text())[0]["score"] for name in ("report", "shallow_run")
    ]
    np.testing.assert_allclose(*scores, rtol=1e-3)


def test_a_run_leaves_out_the_strong_augmentations_at_its_end(tmp_path, monkeypatch):
    sizes = []

    def record(self, batch, *_):
        sizes.extend([batch.images.shape[2]] if self.trainer.training else [])
        return batch

    monkeypatch.setattr(DetectionData, "transfer_batch_to_device", record)
    strong = {"scale_jitter": {"canvas": [96, 96]}, "mosaic": {}, "color_jitter": {}, "right_angles": True}
    assert fit(tmp_path, {"data.augmentation": strong | {"plain_share": 0.5}}) == 0
    assert sizes[-6:] == [96] * 3 + [64] * 3
    assert all(
        weight.isfinite().all() for weight in torch.load(tmp_path / "checkpoints/last.ckpt")["state_dict"].values()
    )
